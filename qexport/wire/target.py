"""What a sender must add to `Sender` to take deltas."""

from collections.abc import Callable, Iterator
from typing import Protocol, runtime_checkable

from qexport.wire.bucket import Bucket
from qexport.wire.index import Bytes
from qexport.wire.plan import Plan
from qexport.wire.sender import Held, Receipt, Sender

Replay = Callable[[], Iterator[Bucket]]
"""Gives all the buckets of the new version once more, from host memory."""


@runtime_checkable
class DeltaTarget(Sender, Protocol):
    """Takes `begin_delta`, then `send_patch` or `send` for each bucket, then `commit_delta`.

    `abort` may come at any point, as for any `Sender`.
    """

    def why_no_deltas(self) -> str | None:
        """`None`, unless this one must get an ordinary update instead."""

    def begin_delta(self, plan: Plan, version: int, base: Held) -> str | None:
        """Returns `None` to get patches against `base`, or else why it needs every bucket whole.

        `base` has no hash when the trainer has nothing to compare with.
        """

    def send_patch(self, patch: Bytes) -> None:
        """The patch is the target's to keep."""

    def commit_delta(self, expected: str, replay: Replay) -> Receipt:
        """Commit if the weights have the hash `expected`."""


def mismatch(held: Held, base: Held) -> str | None:
    """Why a receiver that has `held` cannot take patches against `base`."""
    if base.hash is None:
        return "the trainer has no earlier version to compare with"
    if held.hash is None:
        return f"the receiver has no copy of version {base.version}"
    if held.version != base.version:
        return f"the receiver holds version {held.version}, not {base.version}"
    return None if held == base else f"the receiver's version {held.version} has other weights"
