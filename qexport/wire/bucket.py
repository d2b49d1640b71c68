"""Flat byte buffers that hold many tensors, and where in them each tensor goes."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypedDict

import torch
from torch import Tensor

from qexport.formats.dtypes import dtype_named
from qexport.wire.plan import TensorSpec

ALIGNMENT = 64
DEFAULT_BUCKET_SIZE = 256 << 20


class Entry(TypedDict):
    """Where a tensor lies in a bucket. `offset` and `nbytes` count bytes."""

    name: str
    dtype: str
    shape: list[int]
    offset: int
    nbytes: int


@dataclass(frozen=True, slots=True, eq=False)
class Bucket:
    """Tensors laid end to end in `data`, a flat `uint8` tensor. The gaps between them are zero."""

    data: Tensor
    entries: list[Entry]

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Each tensor's name, and a view of it in `data`."""
        for entry in self.entries:
            raw = self.data[entry["offset"] : entry["offset"] + entry["nbytes"]]
            yield entry["name"], raw.view(dtype_named(entry["dtype"])).view(entry["shape"])

    def __repr__(self) -> str:
        return f"<Bucket: {len(self.entries)} tensors, {self.data.numel():,} bytes>"


class BucketLayout:
    """The layout of one bucket: a run of whole groups from a plan's tensors."""

    def __init__(self, specs: Sequence[TensorSpec]) -> None:
        self.specs = specs
        self.offsets = list(itertools.accumulate((aligned(s.nbytes) for s in specs), initial=0))
        self.nbytes = self.offsets.pop()
        self._entries: list[Entry] = []
        tails = []
        for spec, offset in zip(specs, self.offsets, strict=True):
            nbytes = spec.nbytes
            self._entries.append(
                Entry(name=spec.name, dtype=spec.dtype, shape=[], offset=offset, nbytes=nbytes)
            )
            if nbytes % ALIGNMENT:
                tails.append((offset + nbytes) // ALIGNMENT)
        self._tails = torch.tensor(tails, dtype=torch.int64, device="cpu")

    def zero_gaps(self, buffer: Tensor) -> None:
        """Before the tensors are written: this clears the end of each too."""
        if len(self._tails):
            data = buffer[: self.nbytes]
            data.view(-1, ALIGNMENT).index_fill_(0, self._tails.to(data.device), 0)

    def open(self, buffer: Tensor) -> list[Tensor]:
        """Zero the gaps in `buffer`, and give the view to write each tensor to."""
        self.zero_gaps(buffer)
        return [view for _, view in self.bucket(buffer).tensors()]

    def bucket(self, buffer: Tensor) -> Bucket:
        """The bucket that `buffer` holds. Its entries are the caller's to keep or change."""
        entries: list[Entry] = [
            {**entry, "shape": list(spec.shape)}
            for entry, spec in zip(self._entries, self.specs, strict=True)
        ]
        return Bucket(buffer[: self.nbytes], entries)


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
