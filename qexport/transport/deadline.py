"""Deadlines for waits that have none of their own, and the threads that such waits run on."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

import torch

from qexport.errors import TransferError

T = TypeVar("T")


class Deadline:
    """The time left for one step of an update. Every wait in the step draws on it."""

    def __init__(self, seconds: float) -> None:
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

    def expired(self, what: str) -> TransferError:
        return TransferError(f"No answer to {what} within {self.seconds:.3g} s.")

    def wait(self, future: "Future[T]", what: str) -> T:
        if not future.done():
            try:
                future.exception(self.left(what))
            except TimeoutError:
                raise self.expired(what) from None
        return future.result()


def in_background(call: Callable[..., T], *args: Any) -> "Future[T]":
    """Run `call` on a thread that cannot keep the process from exiting."""
    future: Future[T] = Future()
    cuda_device = torch.cuda.current_device() if torch.cuda.is_initialized() else None

    def run() -> None:
        try:
            if cuda_device is not None:
                torch.cuda.set_device(cuda_device)
            future.set_result(call(*args))
        except BaseException as error:  # noqa: BLE001  (the future carries it)
            future.set_exception(error)

    threading.Thread(target=run, name="qexport", daemon=True).start()
    return future
