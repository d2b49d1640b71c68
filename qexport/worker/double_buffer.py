"""An export's bytes in host memory, where a group is replaced without losing the old one."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from qexport.formats.dtypes import dtype_named
from qexport.transport.mapping import MappedMemory
from qexport.wire.bucket import aligned
from qexport.wire.index import Bytes, PlanIndex
from qexport.wire.plan import TensorSpec
from qexport.worker.kept_views import ReusedViews

NamedTensors = list[tuple[str, Tensor]]
Numbers = Sequence[int] | NDArray[np.int64]

_HUGE_PAGE = 2 << 20


class DoubleBuffer:
    """Has two places for each group, of which only the one in use takes memory.

    A table at the start says which that is, so a process that maps the same `file` reads the same.

    Attributes:
        bytes: All of it, in which `places` count.
    """

    def __init__(self, index: PlanIndex, file: Path | None = None, *, writer: bool = True) -> None:
        self.index = index
        table, self._span = (size + -size % _HUGE_PAGE for size in (index.groups, index.nbytes))
        self._origin = table
        self._memory = MappedMemory(table + 2 * self._span, file, writer=writer)
        if writer:
            self._memory.reserve(0, index.groups)
        self.bytes = self._memory.bytes
        self._sides = self.bytes[: index.groups]
        self._views: dict[tuple[int, int], ReusedViews] = {}  # by load and side
        with torch.inference_mode(False):
            self._flat = torch.from_numpy(self.bytes)

    def block(self, number: int) -> Bytes:
        group, start, stop = self.index.blocks[number]
        shift = self._shift(int(self._sides[group]))
        return self.bytes[shift + start : shift + stop]

    def places(self, blocks: Numbers) -> NDArray[np.int64]:
        """Where each block starts."""
        sides = self._sides[self.index.block_groups[blocks]].astype(np.int64)
        return self._origin + sides * self._span + self.index.starts[blocks]

    def runs(self, groups: Numbers) -> Iterator[tuple[int, Tensor]]:
        """The bytes of ascending groups, with neighbours joined, and their starts in the export."""
        for shift, start, stop in self._joined(groups):
            yield start, self._flat[shift + start : shift + stop]

    def write(self, name: str, data: Tensor) -> None:
        """`data`: a tensor's bytes."""
        start, nbytes = self._start(name), len(data)
        self._flat[start : start + nbytes].copy_(data)
        self.bytes[start + nbytes : start + aligned(nbytes)] = 0

    def tensors(self, specs: Iterable[TensorSpec] | None = None) -> Iterator[tuple[str, Tensor]]:
        """Views, valid until the buffer is next written."""
        for spec in self.index.plan.tensors if specs is None else specs:
            start = self._start(spec.name)
            data = self._flat[start : start + spec.nbytes]
            yield spec.name, data.view(dtype_named(spec.dtype)).view(spec.shape)

    def views(self, load: int) -> NamedTensors:
        """The same for one of `index.loads`. The views are kept while they are intact."""
        groups = self.index.loads[load][0]
        sides = self._sides[groups.start : groups.stop]
        if sides.min() == sides.max():
            return self._views_of(load, int(sides[0]))
        tensors = self.index.tensors_of(groups)
        chosen = self._sides[self.index.group_of[tensors.start : tensors.stop]].tolist()
        both = self._views_of(load, 0), self._views_of(load, 1)
        return [both[side][number] for number, side in enumerate(chosen)]

    def require_room(self) -> None:
        """Raise unless every group could be replaced now."""
        self._memory.require_room(self.index.nbytes)

    def reserve_spares(self, groups: Numbers) -> None:
        runs = list(self._joined(groups, spare=True))
        self._memory.require_room(sum(stop - start for _, start, stop in runs))
        for shift, start, stop in runs:
            self._memory.reserve(shift + start, shift + stop)

    def swap(self, groups: list[int]) -> None:
        """Put each group's spare place in use, and make the one in use the spare."""
        self._sides[groups] ^= 1

    def release_spares(self) -> None:
        for shift, start, stop in self._joined(np.arange(self.index.groups), spare=True):
            self._memory.release(shift + start, shift + stop)

    def _views_of(self, load: int, side: int) -> NamedTensors:
        if (load, side) not in self._views:
            groups, layout = self.index.loads[load]
            start = self._shift(side) + self.index.bounds[groups.start]
            self._views[load, side] = ReusedViews(layout.view_maker, self._flat[start:])
        return self._views[load, side].named()

    def _start(self, name: str) -> int:
        number = self.index.numbers[name]
        side = int(self._sides[self.index.group_of[number]])
        return self._shift(side) + self.index.offsets[number]

    def _shift(self, side: int) -> int:
        return self._origin + side * self._span

    def _joined(self, groups: Numbers, spare: bool = False) -> Iterator[tuple[int, int, int]]:
        """For each run of neighbours on one side: its shift, and its bounds in the export."""
        if not len(groups):
            return
        sides, bounds = self._sides[groups], self.index.bounds
        breaks = np.flatnonzero((np.diff(groups) != 1) | (sides[1:] != sides[:-1])) + 1
        for first, last in itertools.pairwise([0, *breaks.tolist(), len(groups)]):
            shift = self._shift(int(sides[first]) ^ spare)
            yield shift, bounds[groups[first]], bounds[groups[last - 1] + 1]
