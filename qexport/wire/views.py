"""Views of many tensors in one buffer, made in few calls to torch."""

import contextlib
import gc
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from qexport.compat.torch import untracked_views
from qexport.formats.dtypes import dtype_named
from qexport.wire.plan import TensorSpec

# The most tensors of one dtype and shape that an expert has, where each repeats at one distance.
_LONGEST_PERIOD = 12


class _Run(NamedTuple):
    """Like tensors at equal distances, as one tensor with a leading dimension more."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


class ViewMaker:
    """Makes the views of `specs` at `offsets`, which count bytes and are aligned for the dtypes.

    A view costs several calls by itself. A layer's experts repeat at one distance, so one strided
    view and its `unbind` give a tensor of every expert.
    """

    def __init__(self, specs: Sequence[TensorSpec], offsets: Sequence[int]) -> None:
        self.names = tuple(spec.name for spec in specs)
        alike: dict[tuple[str, tuple[int, ...]], list[int]] = defaultdict(list)
        for number, spec in enumerate(specs):
            alike[spec.dtype, spec.shape].append(number)
        self._runs: list[_Run] = []
        self._end = 0
        made: list[int] = []
        for (name, shape), numbers in alike.items():
            dtype = dtype_named(name)
            strides = torch.empty(shape, device="meta").stride()
            numbers.sort(key=offsets.__getitem__)
            starts = [offsets[number] // dtype.itemsize for number in numbers]
            self._end = max(self._end, (starts[-1] + math.prod(shape)) * dtype.itemsize)
            for run in _evenly_spaced(starts):
                first = starts[run[0]]
                step = starts[run[1]] - first if len(run) > 1 else 0
                self._runs.append(_Run(dtype, (len(run), *shape), (step, *strides), first))
                made += (numbers[index] for index in run)
        self._dtypes = {run.dtype for run in self._runs}
        self._order = sorted(range(len(made)), key=made.__getitem__)

    def views(self, data: Tensor) -> list[Tensor]:
        """In the order of the specs. `data`: flat `uint8`, at a multiple of 8 in its storage."""
        if len(data) < self._end:  # a strided view is checked against the storage only
            raise ValueError(f"The tensors end at byte {self._end} of a buffer of {len(data)}.")
        typed = {it: data[: len(data) - len(data) % it.itemsize].view(it) for it in self._dtypes}
        made: list[Tensor] = []
        with untracked_views():
            for dtype, shape, strides, offset in self._runs:
                flat = typed[dtype]
                made += flat.as_strided(shape, strides, flat.storage_offset() + offset).unbind()
        return list(map(made.__getitem__, self._order))

    def named(self, data: Tensor) -> list[tuple[str, Tensor]]:
        with _no_collections():
            return list(zip(self.names, self.views(data), strict=True))


@contextlib.contextmanager
def _no_collections() -> Iterator[None]:
    """Thousands of new objects would set off full collections, which cost more than the views."""
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def _evenly_spaced(starts: list[int]) -> Iterator[range]:
    """Divides the indices of ascending `starts` into runs, within which the distance is one."""
    gaps = [after - before for before, after in itertools.pairwise(starts)]
    at = 0
    while at < len(starts):
        period, stop = 1, _repeats_until(gaps, at, 1)
        for longer in range(2, _LONGEST_PERIOD + 1):
            if stop - at > 4 * _LONGEST_PERIOD:
                break
            if ((end := _repeats_until(gaps, at, longer)) - at) * period > (stop - at) * longer:
                period, stop = longer, end
        yield from (range(first, stop, period) for first in range(at, min(at + period, stop)))
        at = stop


def _repeats_until(gaps: list[int], at: int, period: int) -> int:
    """The end of the starts from `at` on whose gaps repeat with this period."""
    gap = at + period
    while gap < len(gaps) and gaps[gap] == gaps[gap - period]:
        gap += 1
    return min(gap, len(gaps)) + 1
