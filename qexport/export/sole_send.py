"""One send at a time to a sender, whose calls do not tell which update they belong to."""

import contextlib
import os
import threading
from collections.abc import Iterator

from qexport.errors import TransferError

_UNDER_WAY: dict[tuple[int, int], list[str]] = {}  # by process, since a fork copies it, and sender


@contextlib.contextmanager
def sole_send(sender: object) -> Iterator[None]:
    """A second send is refused before it calls `sender`: its `abort` would end the first."""
    if sender is None:
        yield
        return
    key, mine = (os.getpid(), id(sender)), [threading.current_thread().name]
    try:
        if (first := _UNDER_WAY.setdefault(key, mine)) is not mine:
            raise TransferError(
                f"This {type(sender).__name__} is taking another update, from the thread"
                f" {first[0]!r}, and this one has changed nothing. Send once that one has ended."
            )
        yield
    finally:
        if _UNDER_WAY.get(key) is mine:
            del _UNDER_WAY[key]
