"""Gives a connection the buckets of a version again, or says why they are gone.

A connection keeps one of these for long, so they hold the export and its baseline only weakly.
"""

import weakref
from collections.abc import Iterator, Sequence

import torch

from qexport.errors import TransferError
from qexport.export.baseline import Baseline
from qexport.export.step_guard import StepGuard
from qexport.export.stream import Stream
from qexport.transport.buffers import Buffers, HostPool
from qexport.transport.ranks import SingleRank
from qexport.wire.bucket import Bucket, with_digest
from qexport.wire.digest import METHODS, digest
from qexport.wire.sender import Held

_DROPPED = "the export that sent it was dropped, or has planned again"


class BaselineReplay:
    """From the trainer's copy, until the next delta begins to overwrite that.

    Attributes:
        held: Set once the copy is complete.
    """

    def __init__(self, baseline: Baseline, bucket_size: int) -> None:
        self._baseline, self._bucket_size = weakref.ref(baseline), bucket_size
        self.held: Held | None = None

    def __call__(self) -> Iterator[Bucket]:
        baseline = self._intact()

        def buckets() -> Iterator[Bucket]:
            self._intact()
            for bucket in baseline.buckets(self._bucket_size):
                yield bucket
                self._intact()

        return buckets()

    def _intact(self) -> Baseline:
        if (baseline := self._baseline()) is None:
            raise _gone("the trainer's copy of it was dropped, with its export or after a failure")
        if not baseline.holds(self.held):
            raise _gone("a later update has overwritten the trainer's copy of it")
        return baseline


class ExportReplay:
    """Encodes the live weights again, and gives only buckets that hash as the version's did."""

    def __init__(
        self, stream: Stream, guard: StepGuard, rank: int, receivers: Sequence[int], size: int
    ) -> None:
        self._stream, self._spots = weakref.ref(stream), guard.spots
        self._rank, self._receivers, self._bucket_size = rank, receivers, size
        self._digests: list[str] = []
        self._device = torch.device("cpu")

    def record(self, bucket: Bucket) -> Bucket:
        """The bucket with its hash, which a connection then need not make."""
        self._digests.append(digest(bucket.data, METHODS))
        self._device = bucket.data.device
        return with_digest(bucket, self._digests[-1])

    def __call__(self) -> Iterator[Bucket]:
        if (stream := self._stream()) is None:
            raise _gone(_DROPPED)
        if stream.bound.source.changed():
            raise _gone("the model's layers or quantizers have changed since")
        stream.bound.source.require_storage()
        if name := stream.spots.compare(self._spots, or_written=False)():
            raise _gone(f"{name} has changed since")
        return self._buckets(stream)

    def _buckets(self, stream: Stream) -> Iterator[Bucket]:
        alone = SingleRank()
        alone.rank = self._rank  # whose routes need no other rank
        buffers = Buffers(HostPool().lease(self._device).allocate)
        buckets = stream.buckets(alone, self._receivers, self._bucket_size, buffers)
        for bucket, sent in zip(buckets, self._digests, strict=True):
            if digest(bucket.data, METHODS) != sent:
                raise _gone("the weights have changed since")
            yield with_digest(bucket, sent)


def _gone(cause: str) -> TransferError:
    return TransferError(
        f"That version cannot be sent again: {cause}. Send the next one. With delta=True, an"
        " export keeps a copy of the last."
    )
