"""Flat byte buffers that hold many tensors, and where in them each tensor goes."""

import functools
import itertools
import json
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypedDict

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor

from qexport.formats.dtypes import dtype_named
from qexport.wire.plan import TensorSpec
from qexport.wire.views import ViewMaker

ALIGNMENT = 64
DEFAULT_BUCKET_SIZE = 256 << 20
_HOST = torch.device("cpu")


class Entry(TypedDict):
    """Where a tensor lies in a bucket. `offset` and `nbytes` count bytes."""

    name: str
    dtype: str
    shape: list[int]
    offset: int
    nbytes: int


class _Known:
    """What qexport may know of a bucket that it made. These are no fields of the public class."""

    __slots__ = ("_digest", "_layout")


@dataclass(frozen=True, slots=True, eq=False)
class Bucket(_Known):
    """Tensors laid end to end in `data`, a flat `uint8` tensor. The gaps between them are zero."""

    data: Tensor
    entries: list[Entry]

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Each tensor's name, and a view of it in `data`."""
        if (layout := layout_of(self)) is not None:
            yield from layout.view_maker.named(self.data)
            return
        for entry in self.entries:
            raw = self.data[entry["offset"] : entry["offset"] + entry["nbytes"]]
            yield entry["name"], raw.view(dtype_named(entry["dtype"])).view(entry["shape"])

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> list[Entry]:
            """A layout's bucket gets its entries when they are first read."""
            if name != "entries":
                raise AttributeError(f"A Bucket has no attribute {name!r}.")
            entries = self._layout.entries()
            object.__setattr__(self, name, entries)
            return entries

    def __repr__(self) -> str:
        layout = layout_of(self)
        count = len(self.entries if layout is None else layout.specs)
        return f"<Bucket: {count} tensors, {self.data.numel():,} bytes>"


class BucketLayout:
    """The layout of one bucket: a run of whole groups from a plan's tensors."""

    def __init__(self, specs: Sequence[TensorSpec]) -> None:
        self.specs = specs
        self._sizes = [spec.nbytes for spec in specs]
        self.offsets = list(itertools.accumulate(map(aligned, self._sizes), initial=0))
        self.nbytes = self.offsets.pop()
        ends = map(operator.add, self.offsets, self._sizes)
        tails = [end // ALIGNMENT for end in ends if end % ALIGNMENT]
        self._tails = {_HOST: torch.tensor(tails, dtype=torch.int64, device=_HOST)}

    @functools.cached_property
    def offset_array(self) -> NDArray[np.int64]:
        return np.array(self.offsets, np.int64)

    @functools.cached_property
    def view_maker(self) -> ViewMaker:
        return ViewMaker(self.specs, self.offsets)

    @functools.cached_property
    def key(self) -> str:
        """Equal for two layouts whose entries are."""
        terms = [(spec.name, spec.dtype, spec.shape) for spec in self.specs]
        return xxhash.xxh3_64_hexdigest(json.dumps(terms).encode())

    def entries(self) -> list[Entry]:
        """A list of the caller's own."""
        return [
            {"name": it.name, "dtype": it.dtype, "shape": [*it.shape], "offset": at, "nbytes": size}
            for it, at, size in zip(self.specs, self.offsets, self._sizes, strict=True)
        ]

    def has_entries(self, entries: object) -> bool:
        return same_entries(entries, self._entries)

    def zero_gaps(self, buffer: Tensor) -> None:
        """Before the tensors are written: this clears the end of each too."""
        if len(self._tails[_HOST]):
            if buffer.device not in self._tails:  # this copy waits, so any stream may read it
                self._tails[buffer.device] = self._tails[_HOST].to(buffer.device)
            rows = buffer[: self.nbytes].view(-1, ALIGNMENT)
            rows.index_fill_(0, self._tails[buffer.device], 0)

    def open(self, buffer: Tensor) -> list[Tensor]:
        """Zero the gaps in `buffer`, and give the view to write each tensor to."""
        self.zero_gaps(buffer)
        return self.view_maker.views(buffer)

    def bucket(self, buffer: Tensor) -> Bucket:
        """The bucket that `buffer` holds. Its entries are the caller's to keep or change."""
        return _laid_out(buffer[: self.nbytes], self)

    @functools.cached_property
    def _entries(self) -> list[Entry]:
        return self.entries()


def layout_of(bucket: Bucket) -> BucketLayout | None:
    """The layout that made the bucket, unless its entries have been changed since."""
    layout: BucketLayout | None = getattr(bucket, "_layout", None)
    try:
        entries = object.__getattribute__(bucket, "entries")  # this does not make them
    except AttributeError:
        return layout
    return layout if layout is not None and layout.has_entries(entries) else None


def with_data(bucket: Bucket, data: Tensor) -> Bucket:
    """The same tensors in other memory, such as another device's."""
    layout = layout_of(bucket)
    return Bucket(data, bucket.entries) if layout is None else _laid_out(data, layout)


def with_digest(bucket: Bucket, digest: str) -> Bucket:
    """The bucket with the hash of its bytes as they are now, so that no sender makes it again."""
    hashed = with_data(bucket, bucket.data)
    object.__setattr__(hashed, "_digest", digest)
    return hashed


def digest_of(bucket: Bucket) -> str | None:
    """The one from `with_digest`."""
    found: str | None = getattr(bucket, "_digest", None)
    return found


def same_entries(entries: object, known: list[Entry]) -> bool:
    """`entries` may be anything."""
    try:
        return isinstance(entries, list) and entries == known
    except (ValueError, RuntimeError):  # an array or a tensor in place of a number
        return False


def _laid_out(data: Tensor, layout: BucketLayout) -> Bucket:
    bucket = object.__new__(Bucket)
    object.__setattr__(bucket, "data", data)
    object.__setattr__(bucket, "_layout", layout)
    return bucket


def bucket_layouts(specs: Sequence[TensorSpec], bucket_size: int) -> list[BucketLayout]:
    return [BucketLayout(run) for run in bucket_runs(specs, bucket_size)]


def bucket_runs(specs: Sequence[TensorSpec], bucket_size: int) -> list[list[TensorSpec]]:
    """Divide tensors into buckets, in order. A group above `bucket_size` gets one to itself."""
    runs: list[list[TensorSpec]] = []
    room = -1
    for _, members in itertools.groupby(specs, lambda spec: spec.group):
        group = list(members)
        size = sum(aligned(spec.nbytes) for spec in group)
        if size > room:
            runs.append([])
            room = bucket_size
        runs[-1] += group
        room -= size
    return runs


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT
