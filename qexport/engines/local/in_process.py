"""Staged updates for a model in the trainer's own process, with a lock in place of a pause."""

import contextlib
import logging
import threading
import time
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping

import torch
from torch import Tensor

from qexport.errors import TransferError
from qexport.wire.bucket import Bucket
from qexport.wire.config import check_same_plan
from qexport.wire.patch import Patch
from qexport.wire.plan import Plan
from qexport.wire.sender import Held, Receipt
from qexport.wire.target import Replay, Target, why_no_patches
from qexport.worker.staged import StagedWeights

log = logging.getLogger(__name__)


class InProcessEngine(Target):
    """Takes full updates and deltas into host memory while it serves, then pauses to load them.

    Attributes:
        version: 0 for the tensors that it started from, then that of the last update.
    """

    version: int = 0

    def __init__(
        self, plan: Plan, tensors: Iterable[tuple[str, Tensor]], device: torch.device | None = None
    ) -> None:
        self.plan = plan
        self._model_lock = threading.RLock()  # held while the model runs, or is loaded
        self._staging_lock = threading.Lock()
        self._mixed = True
        self._attempts = self._incoming = 0
        self._staged = StagedWeights(_AllAtOnce(lambda tensors: self._load(tensors)), device=device)
        self._staged.stage(plan, 0, hashed=False)
        self._staged.put_all(tensors)
        self.commit_update()

    @abstractmethod
    def _check(self, tensors: Mapping[str, Tensor]) -> None:
        """Refuse values that `_load` could not take."""

    @abstractmethod
    def _load(self, tensors: Mapping[str, Tensor]) -> None:
        """Copy all the tensors of an export into the model."""

    def _check_plan(self, plan: Plan) -> None:
        check_same_plan(self.plan, plan)

    def begin(self, plan: Plan, version: int) -> Held:
        self.begin_update(plan, version, None)
        return self._held

    def begin_update(self, plan: Plan, version: int, base: Held | None) -> str | None:
        self._check_plan(plan)
        with self._staging_lock:
            self._attempts, self._incoming = self._attempts + 1, version
            self._staged.stage(plan, version, hashed=base is not None)
            return None if base is None else why_no_patches(self._held, base)

    def send(self, bucket: Bucket) -> None:
        with self._staging_lock:
            self._staged.put(bucket)

    def send_patch(self, patch: Patch) -> None:
        with self._staging_lock:
            self._staged.put(patch)

    def commit_update(self, expected: str | None = None, replay: Replay | None = None) -> Receipt:
        with self._staging_lock:
            self._staged.verify(expected)
            self._check(dict(self._staged.tensors()))
            attempt = self._attempts
        with self._model_lock, self._staging_lock:
            paused = time.perf_counter()
            if attempt != self._attempts:  # while a generation ran
                raise TransferError("This update was given up.")
            self._mixed = True
            try:
                self._staged.load()
            except Exception:
                self._put_back()
                raise
            self._mixed, self.version = False, self._incoming
            self._staged.keep()
        return Receipt(paused_seconds=time.perf_counter() - paused)

    def abort(self, error: BaseException | None = None) -> None:
        with self._staging_lock:
            self._attempts += 1
            self._staged.roll_back()

    @property
    def mixed(self) -> bool:
        """It is being loaded, or a load failed and could not be undone. It does not serve."""
        return self._mixed

    @property
    def _held(self) -> Held:
        return self._staged.held or Held(None)

    @contextlib.contextmanager
    def _serving(self) -> Iterator[None]:
        """Inside, the model is one whole version."""
        with self._model_lock:
            if self._mixed:
                raise TransferError(
                    "The last update failed while it was being loaded, and the version before it"
                    " could not be put back, so the engine is paused. Send another."
                )
            yield

    def _put_back(self) -> None:
        try:
            self._staged.undo()
            self._staged.restore()
        except Exception:
            log.exception("Version %d could not be put back.", self.version)
        else:
            self._mixed = False


class _AllAtOnce:
    """A `Loader` for a model that needs every tensor in one call."""

    def __init__(self, load: Callable[[Mapping[str, Tensor]], None]) -> None:
        self._load = load
        self._tensors: dict[str, Tensor] = {}

    def check(self, plan: Plan) -> list[str]:
        return []

    def open(self) -> None:
        self._tensors = {}

    def load(self, tensors: list[tuple[str, Tensor]]) -> None:
        self._tensors.update(tensors)

    def seal(self) -> None:
        tensors, self._tensors = self._tensors, {}
        self._load(tensors)
