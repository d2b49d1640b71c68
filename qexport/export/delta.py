"""Turns an export's buckets into a delta, on their way to a sender."""

import dataclasses
import weakref
from typing import Any

import torch
from torch import Tensor

from qexport.export.baseline import Baseline
from qexport.wire import patch
from qexport.wire.bucket import Bucket
from qexport.wire.plan import Plan
from qexport.wire.sender import Held, Receipt, Sender
from qexport.wire.target import DeltaTarget

# A patch is copied once more than a bucket on each side, so it must save something to be worth it.
_LARGEST_SHARE = 7 / 8


class Deltas:
    """An export's baselines: one for each sender in use, since each may be at another version.

    A new sender inherits the baseline of one that is closed or gone, as it often leads to the same
    engines. An update withdraws its baseline while it writes to it, so that neither a failure nor
    a call that outlives its deadline can leave a mixed one here.
    """

    def __init__(self) -> None:
        self._owners: dict[Baseline, weakref.ref[DeltaTarget]] = {}

    def wrap(self, sender: Sender, bucket_size: int) -> Sender:
        """A sender for one update, which gives `sender` a delta or says in its receipt why not."""
        if not isinstance(sender, DeltaTarget):
            return _Full(sender, f"a {type(sender).__name__} takes no deltas")
        reason = sender.why_no_deltas()
        return DeltaSender(sender, self, bucket_size) if reason is None else _Full(sender, reason)

    def find(self, target: DeltaTarget, plan: Plan) -> Baseline:
        """Frees those that nobody will use again."""
        owners = {baseline: owner() for baseline, owner in list(self._owners.items())}
        unused = [b for b, it in owners.items() if it is None or getattr(it, "closed", False)]
        choices = [*unused, *(baseline for baseline, it in owners.items() if it is target)]
        chosen = choices[-1] if choices and choices[-1].index.fits(plan) else None
        for baseline in choices:
            if baseline is not chosen:
                self.withdraw(baseline)
        return chosen or Baseline(plan)

    def withdraw(self, baseline: Baseline) -> None:
        self._owners.pop(baseline, None)

    def deposit(self, baseline: Baseline, target: DeltaTarget) -> None:
        self._owners[baseline] = weakref.ref(target)


class DeltaSender:
    """Compares each bucket with the last version that `target` was sent."""

    device = torch.device("cpu")

    def __init__(self, target: DeltaTarget, deltas: Deltas, bucket_size: int) -> None:
        self._target, self._deltas, self._bucket_size = target, deltas, bucket_size
        self._bytes_sent = 0
        if torch.cuda.is_initialized():
            self.allocate = _pinned
        self.limit_waits = getattr(target, "limit_waits", None)

    def begin(self, plan: Plan, version: int) -> None:
        self._baseline, self._version = self._deltas.find(self._target, plan), version
        self._why_full = self._target.begin_delta(plan, version, self._baseline.held)

    def send(self, bucket: Bucket) -> None:
        self._deltas.withdraw(self._baseline)
        base, listing = self._baseline.held, self._why_full is None
        groups, sections = self._baseline.advance(bucket, listing=listing)
        if listing and patch.size(sections) < _LARGEST_SHARE * len(bucket.data):
            data = patch.write(patch.Header(base, self._version, groups), sections)
            self._target.send_patch(data)
            self._bytes_sent += len(data)
        else:
            self._target.send(bucket)
            self._bytes_sent += len(bucket.data)

    def commit(self) -> Receipt:
        baseline = self._baseline
        changed = baseline.finish(self._version)
        assert baseline.held.hash is not None
        try:
            receipt = self._target.commit_delta(
                baseline.held.hash, lambda: baseline.buckets(self._bucket_size)
            )
        finally:  # after a failure too: some replicas may have committed
            self._deltas.deposit(baseline, self._target)
        return dataclasses.replace(
            _noted(receipt, self._why_full),
            bytes_sent=self._bytes_sent,
            bytes_saved=baseline.index.nbytes - self._bytes_sent,
            changed=changed,
        )

    def abort(self, error: BaseException) -> None:
        self._target.abort(error)


class _Full:
    """Passes an update on as it is, and notes why."""

    def __init__(self, sender: Sender, reason: str) -> None:
        self._sender, self._reason = sender, reason

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sender, name)

    def begin(self, plan: Plan, version: int) -> Held | None:
        return self._sender.begin(plan, version)

    def send(self, bucket: Bucket) -> None:
        self._sender.send(bucket)

    def commit(self) -> Receipt:
        receipt = self._sender.commit()
        return _noted(receipt if isinstance(receipt, Receipt) else Receipt(), self._reason)

    def abort(self, error: BaseException) -> None:
        self._sender.abort(error)


def _noted(receipt: Receipt, why_full: str | None) -> Receipt:
    if why_full is None:
        return receipt
    return dataclasses.replace(receipt, notes=(f"Sent in full: {why_full}.", *receipt.notes))


def _pinned(nbytes: int) -> Tensor:
    """Memory that a GPU copies into at full speed. torch keeps it for the next update."""
    with torch.inference_mode(False):
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)
