"""A sender for an engine in this process that loads only whole, checked versions."""

import logging
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping

from torch import Tensor

from qexport.errors import TransferError
from qexport.wire.bucket import Bucket
from qexport.wire.index import Bytes
from qexport.wire.plan import Plan
from qexport.wire.sender import Held, Receipt
from qexport.wire.target import Replay, mismatch
from qexport.worker.host_copy import HostCopy
from qexport.worker.receiver import Receiver

log = logging.getLogger(__name__)


class StagedEngine(ABC):
    """Takes full updates and deltas into host memory while it serves, then pauses to load them.

    Attributes:
        version: 0 for the tensors that it started from, then that of the last update.
    """

    def __init__(self, plan: Plan, tensors: Iterable[tuple[str, Tensor]]) -> None:
        self.plan, self.version = plan, 0
        self._serving = threading.RLock()  # held while the model runs, or is loaded
        self._staging = threading.Lock()
        self._whole = False
        self._host_copy = self._next = HostCopy(plan)
        self._host_copy.begin(0, hashed=False)
        self._host_copy.put_all(tensors)
        self._commit(None)

    @abstractmethod
    def _check(self, tensors: Mapping[str, Tensor]) -> None:
        """Refuse values that `_load` could not take."""

    @abstractmethod
    def _load(self, tensors: Mapping[str, Tensor]) -> None:
        """Copy all the tensors of an export into the model."""

    def begin(self, plan: Plan, version: int) -> Held:
        return self._begin(plan, version, hashed=False)

    def why_no_deltas(self) -> str | None:
        return None

    def begin_delta(self, plan: Plan, version: int, base: Held) -> str | None:
        return mismatch(self._begin(plan, version, hashed=True), base)

    def send(self, bucket: Bucket) -> None:
        with self._staging:
            self._next.put(bucket)

    def send_patch(self, patch: Bytes) -> None:
        with self._staging:
            self._next.apply(patch)

    def commit(self) -> Receipt:
        return self._commit(None)

    def commit_delta(self, expected: str, replay: Replay) -> Receipt:
        return self._commit(expected)

    def abort(self, error: BaseException | None = None) -> None:
        with self._staging:
            self._roll_back()

    def _begin(self, plan: Plan, version: int, *, hashed: bool) -> Held:
        if self.plan.difference(plan):
            Receiver(self.plan, lambda tensors: None).begin(plan)  # raises, with the remedy
        with self._staging:
            self._roll_back()
            if not self._host_copy.index.fits(
                plan
            ):  # another trainer may order its tensors otherwise
                self._next = HostCopy(plan)
            self._next.begin(version, hashed=hashed)
            return self._host_copy.held

    def _commit(self, expected: str | None) -> Receipt:
        with self._staging:
            host_copy = self._next
            host_copy.check(expected)
            incoming, tensors = host_copy.require_checked(), dict(host_copy.buffer.tensors())
            self._check(tensors)
        with self._serving, self._staging:
            paused = time.perf_counter()
            if host_copy.require_checked() is not incoming:  # given up while a generation ran
                raise TransferError("This update was given up.")
            self._whole = False
            try:
                self._load(tensors)
            except Exception:
                self._put_back()
                raise
            assert incoming.version is not None
            self._whole, self._host_copy, self.version = True, host_copy, incoming.version
            host_copy.keep()
        return Receipt(paused_seconds=time.perf_counter() - paused)

    def _put_back(self) -> None:
        self._roll_back()
        try:
            if self._host_copy.intact():
                self._load(dict(self._host_copy.buffer.tensors()))
                self._whole = True
        except Exception:
            log.exception("Version %d could not be put back.", self.version)

    def _roll_back(self) -> None:
        self._next.roll_back()
        self._next = self._host_copy

    def _require_whole(self) -> None:
        if not self._whole:
            raise TransferError(
                "The last update failed while it was being loaded, and the version before it could"
                " not be put back, so the engine is paused. Send another."
            )
