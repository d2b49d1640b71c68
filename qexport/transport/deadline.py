"""Deadlines for waits that have none of their own, and the threads that such waits run on."""

import contextlib
import copy
import functools
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

import torch

from qexport.errors import TransferError

T = TypeVar("T")


class Deadline:
    """The time left for one step of an update. Every wait in the step draws on it.

    Attributes:
        check: Raises if the update was given up. A long wait that is safe to leave calls it.
    """

    def __init__(self, seconds: float) -> None:
        self.check: Callable[[], None] = lambda: None
        self.restart(seconds)

    def restart(self, seconds: float) -> None:
        self.seconds, self._end = seconds, time.monotonic() + seconds

    def remaining(self) -> float:
        return self._end - time.monotonic()

    def left(self, what: str) -> float:
        """The seconds that remain for `what`. Raises if none do."""
        seconds = self.remaining()
        if seconds <= 0:
            raise self.expired(what)
        return seconds

    def frozen(self, what: str) -> "Deadline":
        """A copy for one wait, which a restart of this one does not move. Raises if it is over."""
        self.left(what)
        return copy.copy(self)

    @contextlib.contextmanager
    def shortened(self, share: float) -> Iterator[None]:
        """Inside, only that share of the remaining time is left: the rest is for another try."""
        whole = self.seconds, self._end
        self.restart(share * self.remaining())
        try:
            yield
        finally:
            self.seconds, self._end = whole

    @contextlib.contextmanager
    def checking(self, check: Callable[[], None]) -> Iterator[None]:
        before, self.check = self.check, check
        try:
            yield
        finally:
            self.check = before

    def expired(self, what: str) -> TransferError:
        return TransferError(f"No answer to {what} within {self.seconds:.3g} s.")

    def wait(self, future: "Future[T]", what: str) -> T:
        if not future.done():
            try:
                future.exception(self.left(what))
            except TimeoutError:
                raise self.expired(what) from None
        try:
            return future.result()
        finally:
            del future  # see `in_background`


def in_background(call: Callable[..., T], *args: Any) -> "Future[T]":
    """Run `call` on the caller's streams, on a thread that cannot keep the process from exiting."""
    future: Future[T] = Future()
    # An error's frames must not hold its future: only the collector would then free their buckets.
    work, pending = [functools.partial(on_callers_streams(call), *args)], [future]

    def run() -> None:
        try:
            result = work.pop()()  # so that it lets go of its arguments before the caller goes on
        except BaseException as error:  # noqa: BLE001  (the future carries it)
            pending.pop().set_exception(error)
        else:
            pending.pop().set_result(result)

    if not _starts(threading.Thread(target=run, name="qexport", daemon=True)):
        run()
    return future


def _starts(thread: threading.Thread) -> bool:
    """None can while the interpreter exits, when a `__del__` or `atexit` may still close things."""
    if sys.is_finalizing():  # Python 3.11 would wait for it for ever
        return False
    try:
        thread.start()
    except RuntimeError:
        if threading.main_thread().is_alive():
            raise
        return False
    return True


def on_callers_streams(call: Callable[..., T]) -> Callable[..., T]:
    """`call`, for a new thread, which would start on the first GPU and the default streams.

    What it queues is then in order with the caller's work, without a wait or `record_stream`.
    """
    if not torch.cuda.is_initialized():
        return call
    device = torch.cuda.current_device()
    streams = map(torch.cuda.current_stream, range(torch.cuda.device_count()))
    # Setting a stream selects its GPU, which would make a context on one that is not in use.
    chosen = [each for each in streams if each != torch.cuda.default_stream(each.device)]

    def run(*args: Any) -> T:
        torch.cuda.set_device(device)
        with contextlib.ExitStack() as stack:
            for stream in chosen:
                stack.enter_context(torch.cuda.stream(stream))
            torch.cuda.set_device(device)
            return call(*args)

    return run
