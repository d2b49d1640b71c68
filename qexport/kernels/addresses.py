"""Where a model's tensors are, so that a table planned on views of them can follow them."""

import functools
import operator
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from qexport.kernels.table import Int64s, Operand

_ADDRESS, _CONTIGUOUS = operator.methodcaller("data_ptr"), operator.methodcaller("is_contiguous")
_NBYTES, _DTYPE, _DEVICE = map(operator.attrgetter, ("nbytes", "dtype", "device"))


class Addresses:
    """Those of `tensors` on `device`, at one moment. It keeps them alive, so drop it after use.

    Attributes:
        values: Each tensor's address, for `Table.run`. 0 for one that no kernel can read.
        layout: While this compares equal, what `locate` gave holds, although the tensors move.
    """

    def __init__(self, tensors: list[Tensor], device: torch.device) -> None:
        self._tensors, self.device, count = tensors, device, len(tensors)
        self._all = np.fromiter(map(_ADDRESS, tensors), np.int64, count)
        usable = np.fromiter(map(device.__eq__, map(_DEVICE, tensors)), np.bool_, count)
        usable &= np.fromiter(map(_CONTIGUOUS, tensors), np.bool_, count)
        self.values: Int64s = self._all * usable
        sizes = np.fromiter(map(_NBYTES, tensors), np.int64, count) * (self.values != 0)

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
            list(map(_DTYPE, tensors)),
            sizes.tobytes(),
            distances.tobytes(),
        )

    def locate(self, view: Tensor) -> Operand | None:
        """`None` unless it is contiguous, and lies within one of the tensors."""
        if view.device != self.device or not view.is_contiguous() or not view.numel():
            return None
        start = view.data_ptr()
        index = int(self._starts.searchsorted(start, "right")) - 1
        if index < 0 or start + view.nbytes > self._reach[index]:
            return None
        base = self._furthest[index]
        return Operand(base, start - int(self.values[base]), view.dtype)

    def moved(self, bases: Int64s) -> bool:
        """Whether one of these tensors has been given other memory since."""
        tensors = map(self._tensors.__getitem__, bases.tolist())
        return list(map(_ADDRESS, tensors)) != self._all[bases].tolist()

    @functools.cached_property
    def _furthest(self) -> list[int]:
        """In the order of addresses: the tensor that reaches furthest of those so far."""
        return self._order[self._reach.searchsorted(self._reach)].tolist()


class Tracker:
    """Looks a model's tensors up anew for each pass."""

    def __init__(self, tensors: Callable[[], list[Tensor]]) -> None:
        self._tensors = tensors
        self._layout: object = None

    def addresses(self, device: torch.device) -> Addresses:
        """If their layout equals the last one's, it is the same object: compare with `is`."""
        found = Addresses(self._tensors(), device)
        if found.layout == self._layout:
            found.layout = self._layout
        self._layout = found.layout
        return found
