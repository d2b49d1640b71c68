"""An export's bytes in host memory, where a group is replaced without losing the old one."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from qexport.formats.dtypes import dtype_named
from qexport.transport.mapping import MappedMemory
from qexport.wire.bucket import aligned
from qexport.wire.index import Bytes, PlanIndex
from qexport.wire.plan import TensorSpec

_HUGE_PAGE = 2 << 20


class DoubleBuffer:
    """Has two places for each group, of which only the one in use takes memory.

    A table at the start says which that is, so a process that maps the same `file` reads the same.
    """

    def __init__(self, index: PlanIndex, file: Path | None = None, *, writer: bool = True) -> None:
        self.index = index
        table, self._span = (size + -size % _HUGE_PAGE for size in (index.groups, index.nbytes))
        self._origin = table
        self._memory = MappedMemory(table + 2 * self._span, file, writer=writer)
        if writer:
            self._memory.reserve(0, index.groups)
        self._sides = self._memory.bytes[: index.groups]
        with torch.inference_mode(False):
            self._flat = torch.from_numpy(self._memory.bytes)

    def block(self, number: int) -> Bytes:
        group, start, stop = self.index.blocks[number]
        shift = self._shift(group)
        return self._memory.bytes[shift + start : shift + stop]

    def write(self, name: str, data: Tensor) -> None:
        """`data`: a tensor's bytes, on any device."""
        start, nbytes = self._start(name), len(data)
        self._flat[start : start + nbytes].copy_(data)
        self._memory.bytes[start + nbytes : start + aligned(nbytes)] = 0

    def tensors(self, specs: Iterable[TensorSpec] | None = None) -> Iterator[tuple[str, Tensor]]:
        """Views, valid until the buffer is next written."""
        for spec in self.index.plan.tensors if specs is None else specs:
            start = self._start(spec.name)
            data = self._flat[start : start + spec.nbytes]
            yield spec.name, data.view(dtype_named(spec.dtype)).view(spec.shape)

    def reserve_spares(self, groups: list[int]) -> None:
        for start, stop in self._spares(groups):
            self._memory.reserve(start, stop)

    def swap(self, groups: list[int]) -> None:
        """Put each group's spare place in use, and make the one in use the spare."""
        self._sides[groups] ^= 1

    def release_spares(self) -> None:
        for start, stop in self._spares(range(self.index.groups)):
            self._memory.release(start, stop)

    def _start(self, name: str) -> int:
        number = self.index.numbers[name]
        return self._shift(self.index.group_of[number]) + self.index.offsets[number]

    def _shift(self, group: int, spare: bool = False) -> int:
        return self._origin + (int(self._sides[group]) ^ spare) * self._span

    def _spares(self, groups: Iterable[int]) -> Iterator[tuple[int, int]]:
        """The spare places of ascending groups, with neighbours joined."""
        places = ((self._shift(group, True), group - n, group) for n, group in enumerate(groups))
        for (shift, _), members in itertools.groupby(places, lambda place: place[:2]):
            run = [place[2] for place in members]
            yield shift + self.index.bounds[run[0]], shift + self.index.bounds[run[-1] + 1]
