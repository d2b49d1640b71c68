"""Drives a sender through one update, with a deadline on every call."""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any

import torch

from qexport.errors import QExportError, TransferError
from qexport.wire.bucket import Bucket
from qexport.wire.plan import Plan
from qexport.wire.sender import Receipt, Sender

log = logging.getLogger(__name__)

DEFAULT_TIMEOUT = 600.0


class Update:
    """One call is in flight at a time, so the caller can fill a bucket while the last travels.

    Attributes:
        seconds: The sender's time in each stage.
    """

    def __init__(self, sender: Sender, timeout: float) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self.bytes_sent = 0
        self._sender, self._timeout = sender, timeout
        self._cuda_device = torch.cuda.current_device() if torch.cuda.is_initialized() else None
        self._pending: tuple[str, Future[Any]] | None = None
        self._buckets = 0

    def begin(self, plan: Plan, version: int) -> None:
        if limit_waits := getattr(self._sender, "limit_waits", None):
            limit_waits(self._timeout)
        self._start("begin", "the start of the update", self._sender.begin, plan, version)
        self.wait()

    def send(self, bucket: Bucket) -> None:
        """Wait for the previous bucket, and return as soon as this one is on its way."""
        self.wait()
        self._buckets += 1
        self.bytes_sent += bucket.data.numel()
        self._start("send", f"bucket {self._buckets}", self._sender.send, bucket)

    def send_all(self, buckets: Iterable[Bucket]) -> float:
        """Returns the seconds that it took to make the buckets."""
        making, start = 0.0, time.perf_counter()
        for bucket in buckets:
            making += time.perf_counter() - start
            self.send(bucket)
            start = time.perf_counter()
        return making

    def commit(self) -> Receipt:
        self.wait()
        self._start("commit", "the commit", self._sender.commit)
        receipt = self.wait()
        return receipt if isinstance(receipt, Receipt) else Receipt()

    def abort(self, error: BaseException) -> None:
        """Tell the sender, and note on `error` if that fails too."""
        try:
            self.wait()
        except QExportError as other:
            log.debug("The call in flight during an abort failed: %s", other)
        self._start("abort", "the abort", self._sender.abort, error)
        try:
            self.wait()
        except QExportError as other:
            error.add_note(str(other))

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

    def _start(self, stage: str, what: str, call: Callable[..., Any], *args: Any) -> None:
        future: Future[Any] = Future()

        def run() -> None:
            start = time.perf_counter()
            try:
                if self._cuda_device is not None:
                    torch.cuda.set_device(self._cuda_device)
                with torch.no_grad():
                    result = call(*args)
            except BaseException as error:
                future.set_exception(error)
            else:
                self.seconds[stage] += time.perf_counter() - start
                future.set_result(result)

        self._pending = (what, future)
        # A daemon, so that a call that never returns cannot keep the trainer from exiting.
        threading.Thread(target=run, name=f"qexport-{stage}", daemon=True).start()
