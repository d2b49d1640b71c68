"""What one Triton launch may reach: its arguments, and GPU addresses that it loads from a table."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from tests.support.cuda.memory import DEVICE_BIT, OFFSET_BITS, Memory, memory, storage_at
from tests.support.cuda.state import CPU


def host_address(tensor: Tensor) -> int:
    return torch._C.TensorBase.data_ptr(tensor)


def _extent(tensor: Tensor) -> int:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size() if tensor.numel() else 0


def _illegal(why: str) -> RuntimeError:
    return RuntimeError(f"CUDA error: an illegal memory access was encountered ({why})")


class Reach:
    """An argument arrives as its host address, so a GPU address is known to come from a table."""

    def __init__(self, device: torch.device, arguments: list[Tensor]) -> None:
        self.device = device
        self.spans = [(at := host_address(t), at + _extent(t), memory(t)) for t in arguments]
        self.uses: set[tuple[Memory, bool]] = {(mark, False) for _, _, mark in self.spans}
        self.pinned = {"h2d": 0, "d2h": 0}
        """The bytes that crossed PCIe, to or from arguments in pinned memory."""

    def access(self, pointers: np.ndarray, mask: np.ndarray, size: int, writes: bool) -> np.ndarray:
        """Check and note one load or store of `size` bytes a lane. Returns host addresses."""
        mask = np.broadcast_to(mask, pointers.shape)
        live = pointers[mask]
        if not live.size:
            return pointers
        if int(np.bitwise_or.reduce(live)) % size:
            raise RuntimeError("CUDA error: misaligned address")
        low, high = int(live.min()), int(live.max())
        if low >> OFFSET_BITS == high >> OFFSET_BITS:
            shift = self._locate(low, high + size, live.size * size, writes)
            return pointers - np.uint64(shift) if shift else pointers
        moved, regions = pointers.copy(), pointers >> np.uint64(OFFSET_BITS)
        for region in np.unique(regions[mask]):  # each lane may have a storage of its own
            lanes = mask & (regions == region)
            low, high = int(pointers[lanes].min()), int(pointers[lanes].max())
            moved[lanes] -= np.uint64(
                self._locate(low, high + size, int(lanes.sum()) * size, writes)
            )
        return moved

    def _locate(self, start: int, end: int, nbytes: int, writes: bool) -> int:
        """How far the bytes from `start` to `end` are above their place on the host."""
        if not start & DEVICE_BIT:
            for first, last, mark in self.spans:
                if first <= start and end <= last:
                    self.uses.add((mark, writes))
                    if mark.device is CPU:
                        self.pinned["d2h" if writes else "h2d"] += nbytes
                    return 0
            raise _illegal("host memory, or outside the arguments")
        storage: Any = storage_at(start)
        if storage is None:
            raise _illegal("freed memory")
        if storage.mark.device != self.device:
            raise _illegal(f"memory of {storage.mark.device}")
        base = start >> OFFSET_BITS << OFFSET_BITS
        if end - base > storage.nbytes():
            raise _illegal("outside a storage")
        self.uses.add((storage.mark, writes))
        return base - torch._C.StorageBase.data_ptr(storage)
