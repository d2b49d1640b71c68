"""The version that a connection last sent, for replicas that did not get it then."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from qexport.errors import TransferError
from qexport.wire.bucket import Bucket, with_data
from qexport.wire.plan import Plan
from qexport.wire.target import Replay


@dataclass(eq=False)
class SentVersion:
    """One version, and how it is sent.

    Attributes:
        hashed: It is a delta, or may become the base of one.
        buffers: The bytes of each buffer that its buckets are encoded into, if they are known.
        hash: That of its weights, if it is `hashed`. It is known from the commit on.
        holders: The names of the replicas that it was committed on.
    """

    plan: Plan
    number: int
    timeout: float
    staged: bool
    hashed: bool
    replay: Replay | None
    buffers: Sequence[int] | None
    hash: str | None = None
    holders: set[str] = field(default_factory=set)

    def buckets(self) -> Iterator[Bucket]:
        if self.replay is None:
            raise TransferError("This process holds no whole copy of it.")
        return iter(self.replay())


class BucketCopies:
    """A `Replay` from host memory."""

    def __init__(self) -> None:
        self._buckets: list[Bucket] = []

    def add(self, bucket: Bucket) -> None:
        self._buckets.append(with_data(bucket, bucket.data.detach().to("cpu", copy=True)))

    def __call__(self) -> list[Bucket]:
        return self._buckets
