"""Where a model's tensors are, so that a table planned on views of them can follow them."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qexport.kernels.table import Int64s, Operand

_NBYTES, _DTYPE, _IS_CPU = map(operator.attrgetter, ("nbytes", "dtype", "is_cpu"))
_CACHED = 256  # tensors whose headers stay in a CPU's cache while each property is read in turn


class Addresses:
    """Those of `tensors` on `device`, at one moment. It keeps them alive, so drop it after use.

    Attributes:
        values: Each tensor's address, for `Table.run`. 0 for one that no kernel can read.
        layout: While this compares equal, what `locate` gave holds, although the tensors move.
    """

    def __init__(self, tensors: list[Tensor], device: torch.device) -> None:
        self._tensors, self.device, count = tensors, device, len(tensors)
        place, here = (_IS_CPU, True) if device.type == "cpu" else (Tensor.get_device, device.index)
        readers = Tensor.data_ptr, _NBYTES, Tensor.is_contiguous, place, _DTYPE
        columns: list[list[Any]] = [[] for _ in readers]
        for first in range(0, count, _CACHED):
            some = tensors[first : first + _CACHED]
            for column, read in zip(columns, readers, strict=True):
                column += map(read, some)
        self._all, sizes, dense, places = (np.fromiter(it, np.int64, count) for it in columns[:4])
        self.values: Int64s = self._all * dense * (places == here)
        sizes *= self.values != 0

        # Tensors that overlap cannot be told apart by address, so they must keep their distances.
        self._order = np.argsort(self.values, kind="stable")
        self._starts = self.values[self._order]
        self._reach = np.maximum.accumulate(self._starts + sizes[self._order])
        overlaps = np.flatnonzero(self._starts[1:] < self._reach[:-1])
        distances = np.full((2, count), -1)
        distances[:, self._order[overlaps + 1]] = (
            self._order[overlaps],
            np.diff(self._starts)[overlaps],
        )
        self.layout: object = (
            device,
            columns[4],
            sizes.tobytes(),
            distances.tobytes(),
        )

    def locate(self, view: Tensor) -> Operand | None:
        """`None` unless it is contiguous, and lies within one of the tensors."""
        if view.device != self.device or not view.is_contiguous() or not view.numel():
            return None
        return self._within(view, view.nbytes)

    def locate_matrix(self, view: Tensor) -> Operand | None:
        """As `locate`, but it may also be some rows of a contiguous matrix's transpose."""
        if view.is_contiguous() or view.ndim != 2 or view.stride(0) != 1:
            return self.locate(view)
        (rows, cols), stride = view.shape, view.stride(1)
        if view.device != self.device or stride < rows:
            return None
        found = self._within(view, ((cols - 1) * stride + rows) * view.element_size())
        return found and found._replace(stride=stride)

    def _within(self, view: Tensor, nbytes: int) -> Operand | None:
        start = view.data_ptr()
        index = int(self._starts.searchsorted(start, "right")) - 1
        if index < 0 or start + nbytes > self._reach[index]:
            return None
        base = self._furthest[index]
        return Operand(base, start - int(self.values[base]), view.dtype)

    def hold(self, bases: Int64s) -> list[torch.UntypedStorage] | None:
        """The memory of these tensors, or `None` if one has been given other memory since."""
        tensors = list(map(self._tensors.__getitem__, bases.tolist()))
        held = list(map(Tensor.untyped_storage, tensors))
        return held if list(map(Tensor.data_ptr, tensors)) == self._all[bases].tolist() else None

    @functools.cached_property
    def _furthest(self) -> list[int]:
        """In the order of addresses: the tensor that reaches furthest of those so far."""
        return self._order[self._reach.searchsorted(self._reach)].tolist()


class Tracker:
    """Looks a model's tensors up anew for each pass."""

    def __init__(self, tensors: Callable[[], list[Tensor]]) -> None:
        self._tensors = tensors
        self._layouts: dict[torch.device, object] = {}

    def addresses(self, device: torch.device) -> Addresses:
        """A layout that equals the last one on `device` is that object, so compare with `is`."""
        found = Addresses(self._tensors(), device)
        if found.layout == (last := self._layouts.get(device)):
            found.layout = last
        self._layouts[device] = found.layout
        return found
