"""A connection to `torch.distributed`'s store on which every call has a deadline.

The store's own timeouts are kept by its server. If the process that hosts that is frozen, a call
never returns, and Ctrl-C does not end it. So each runs on a thread that can be left behind.
"""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

import torch.distributed as dist

from qexport.errors import TransferError
from qexport.transport.deadline import in_background

T = TypeVar("T")

_KEYS_VERSION = 2  # of what the ranks write to the store
_HOST = "the process that hosts it (rank 0, or the launcher)"


class SilentStoreError(TransferError):
    """A call missed its deadline. It may still take effect."""


class BoundedStore:
    """One rank's connection. It makes another once a call has been left behind.

    Attributes:
        is_silent: The last call missed its deadline.
    """

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._first = in_background(_connect, group.get_group_store(), group.rank())
        self._connection: Future[Any] | None = self._first
        self.is_silent = False

    def ask(self, what: str, seconds: float, call: Callable[[Any], T]) -> T:
        """`call(store)`. With no `seconds` it is begun and left to itself."""
        first = self._first
        connection = self._connection or in_background(lambda: first.result().clone())
        self._connection = None  # a call that is left behind blocks it
        done = in_background(lambda: call(connection.result()))
        try:
            done.exception(seconds)
        except TimeoutError:
            self.is_silent = True
            raise SilentStoreError(
                f"The ranks' store did not answer at {what} within {seconds:g} s, so {_HOST} is"
                " frozen or cut off. Check that process, or raise `timeout`."
            ) from None
        self.is_silent = False
        if connection.exception() is None:
            self._connection = connection
        try:
            return done.result()
        except RuntimeError as error:
            raise TransferError(
                f"The ranks' store did not answer at {what}, so {_HOST} has probably died: {error}"
            ) from error
        finally:
            del done  # see `in_background`


def _connect(shared: Any, rank: int) -> Any:
    store = shared.clone()  # since waiting blocks a connection
    life = store.add(f"qexport/lives/{rank}", 1)  # the store may outlive a default group
    return dist.PrefixStore(f"qexport/{_KEYS_VERSION}/{life}", store)
