"""Runs a target's calls on another thread, so that each has a deadline and overlaps encoding."""

import time
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from typing import Any

import torch

from qexport.errors import QExportError, TransferError
from qexport.transport.deadline import Deadline, in_background
from qexport.wire.target import Target


class SenderThread:
    """One call is in flight at a time. On a rank without a target, none is.

    Attributes:
        seconds: The target's time in each stage.
        stage: That of the latest call.
    """

    def __init__(self, target: Target | None, timeout: float) -> None:
        self.seconds: dict[str, float] = {}
        self.stage: str | None = None
        self._target, self._timeout = target, timeout
        self._pending: tuple[str, Future[Any]] | None = None
        self._latest: tuple[Future[None], Deadline] | None = None

    def start(self, stage: str, what: str, function: Callable[..., object], *args: object) -> None:
        """Wait for the previous call, and return once `function(target, *args)` is under way."""
        ended: Future[None] = Future()

        def timed() -> object:
            if not ended.set_running_or_notify_cancel():
                return None
            started = time.perf_counter()
            try:
                with torch.no_grad():
                    result = function(self._target, *args)
            finally:
                ended.set_result(None)
            self.seconds[stage] += time.perf_counter() - started
            return result

        self.wait()
        self.seconds.setdefault(stage, 0.0)
        if self._target is not None:
            # First, since Ctrl-C may come between the thread's start and the next line.
            self.stage, self._latest = stage, (ended, Deadline(self._timeout))
            self._pending = what, in_background(timed)

    def wait(self) -> Any:
        """The result of the call in flight, if there is one."""
        if self._pending is None:
            return None
        (what, future), self._pending = self._pending, None
        try:
            error = future.exception(self._timeout)
        except TimeoutError:
            raise TransferError(
                f"The engine did not answer {what} within {self._timeout:g} s. Check that it is"
                " alive, or raise `timeout`, and send again."
            ) from None
        if error is None:
            return future.result()
        if isinstance(error, QExportError) or not isinstance(error, Exception):
            raise error
        raise TransferError(
            f"The update failed at {what}: {type(error).__name__}: {error}"
        ) from error

    def interrupt(self) -> None:
        """Ask the call in flight to stop where that is safe. It does not wait."""
        if self._target is not None and self.stage is not None:
            self._target.interrupt()

    def give_up(self, *, wait: bool) -> bool:
        """Drop the latest call's result. Returns whether that call has ended, or will never begin.

        Args:
            wait: For its end, until its own deadline.
        """
        self._pending = None
        if self._latest is None or self._latest[0].cancel():
            return True
        ended, deadline = self._latest
        futures.wait([ended], max(deadline.remaining(), 0) if wait else 0)
        return ended.done()
