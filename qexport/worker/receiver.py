"""The engine's side of an update: buckets are checked against the plan, then loaded."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from qexport.wire.bucket import Bucket
from qexport.wire.config import check_same_plan
from qexport.wire.plan import Plan
from qexport.wire.sender import Held
from qexport.worker.checker import BucketChecker
from qexport.worker.kept_views import KeptViews

LoadWeights = Callable[[list[tuple[str, Tensor]]], object]


class Receiver:
    """Hands the tensors of each sound bucket to `load_weights`, in one call.

    It is a `Sender` too, so an export in the same process can send straight to it. The tensors are
    views of the bucket: `load_weights` must copy what it keeps. `send` waits for the work that it
    has left on the current stream. Calls from several threads take turns, so a load that outlives
    its update ends before the next begins.

    Attributes:
        version: The last committed version, or `None` before the first.
        mixed: An update failed after some of it was loaded. The engine must not serve until
            another commits.
    """

    def __init__(self, plan: Plan | str, load_weights: LoadWeights) -> None:
        self.plan = plan if isinstance(plan, Plan) else Plan.from_json(plan)
        self.version: int | None = None
        self.mixed = False
        self._load_weights = load_weights
        self._checker, self._views = BucketChecker(self.plan), KeptViews()
        self._accepted: str | None = plan if isinstance(plan, str) else None
        self._incoming: int | None = None
        self._turn, self._ended = threading.RLock(), 0

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_turn": None, "_views": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _turn=threading.RLock(), _views=KeptViews())

    def begin(self, plan: Plan | str | None = None, version: int | None = None) -> Held:
        """Start an update afresh. A `plan` other than the receiver's is refused."""
        if isinstance(plan, Plan):
            check_same_plan(self.plan, plan)
        elif plan is not None and plan != self._accepted:
            check_same_plan(self.plan, Plan.from_json(plan))
            self._accepted = plan
        with self._turn:
            self._end()
            self._incoming = (self.version or 0) + 1 if version is None else version
            return Held(self.version)

    def send(self, bucket: Bucket) -> None:
        """Load a bucket. Nothing of it is loaded unless all of it is as planned."""
        with self._turn:
            ended, layout = self._ended, self._checker.check(bucket)
            tensors = self._views.of(layout, bucket.data)
            self.mixed = True
            try:
                self._load_weights(tensors)
            finally:
                _wait_for_readers(bucket.data)
            if ended == self._ended:
                self._checker.add(layout)

    def commit(self) -> None:
        with self._turn:
            self._checker.require_all()
            self.version = self._incoming if self._incoming is not None else (self.version or 0) + 1
            self.mixed = False
            self._end()

    def abort(self, error: BaseException | None = None) -> None:
        """It does not wait for a load that is under way."""
        self._end()

    def _end(self) -> None:
        self._ended += 1
        self._checker.begin()
        self._incoming = None


def _wait_for_readers(data: Tensor) -> None:
    """A GPU may read its own memory, or pinned memory, after the call that asked it to."""
    if data.is_cuda:
        torch.cuda.current_stream(data.device).synchronize()
    elif torch.cuda.is_initialized() and data.is_pinned():
        torch.cuda.current_stream().synchronize()
