"""A baseline's twin on the GPU, with which only a bucket's changes cross PCIe."""

import importlib.util

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from qexport.transport import gpu_memory, pinned
from qexport.wire.bucket import ALIGNMENT
from qexport.wire.index import Bytes, PlanIndex
from qexport.wire.patch import RAW

_LARGEST_SHARE = 1 / 10  # of the GPU's memory


class GpuBaseline:
    """Brings buckets to the host. Without a copy of the last version, each comes whole.

    Every call ends with the device's work done, so the next may use any stream.

    Attributes:
        why_not: Why this update has no copy on the GPU, unless the user asked for none.
    """

    def __init__(self, index: PlanIndex) -> None:
        self.why_not: str | None = None
        self._index = index
        self._memory: tuple[Tensor, Tensor] | None = None  # the copy, and where its blocks start
        self._complete = False

    def begin(self, device: torch.device) -> None:
        """Decide anew, since the trainer's needs change."""
        asked, self.why_not = gpu_memory.asked_device(), None
        if self._memory is not None and self._memory[0].device != device:
            self.free()
        if device.type != "cuda" or asked == "cpu":
            self.free()
        elif why := self._why_no_copy(device, asked):
            self._give_up(why)
        elif self._memory is None:
            try:
                self._memory = self._allocate(device)
            except torch.OutOfMemoryError:
                self._give_up(f"{device} has no memory left for a copy of the export")

    def take(self, data: Tensor, blocks: range) -> tuple[Bytes, NDArray[np.int32]]:
        """A bucket as `kernels.cpu.diff` reads it, after one wait: its `data` and `counts`."""
        memory, start = self._memory, int(self._index.starts[blocks.start])
        if memory is not None and blocks:
            old = memory[0][start : start + len(data)]
            if not self._complete:
                old.copy_(data)
            elif found := self._changes(data, old, memory[1], blocks):
                return found
        host = pinned.downloaded(data) if data.is_cuda else data.cpu()
        return host.numpy(), np.full(len(blocks), RAW, np.int32)

    def finish(self) -> None:
        self._complete = self._memory is not None

    def free(self) -> None:
        self._memory, self._complete = None, False

    def _why_no_copy(self, device: torch.device, asked: str) -> str | None:
        if importlib.util.find_spec("triton") is None:
            return "Triton is missing. Install it with: pip install 'qexport[triton]'"
        if asked == "cuda":
            return None
        held = self._memory is not None
        return gpu_memory.why_no_room(device, self._index.nbytes, _LARGEST_SHARE, held=held)

    def _allocate(self, device: torch.device) -> tuple[Tensor, Tensor]:
        starts = torch.from_numpy(self._index.starts // ALIGNMENT).view(torch.uint8)
        copy, lines = (gpu_memory.empty(n, device) for n in (self._index.nbytes, len(starts)))
        pinned.upload(starts, lines)
        return copy, lines.view(torch.int64)

    def _changes(
        self, new: Tensor, old: Tensor, lines: Tensor, blocks: range
    ) -> tuple[Bytes, NDArray[np.int32]] | None:
        from qexport.kernels.cuda.diff import find_changes

        out, counts = pinned.empty(len(new)), pinned.empty(4 * len(blocks)).view(torch.int32)
        try:
            find_changes(new, old, lines, blocks.start, out, counts, RAW)
        except torch.OutOfMemoryError:
            self._give_up(f"{new.device} has no memory left for a bucket's changes")
            return None
        except BaseException:
            pinned.wait(new.device)  # torch does not know that a kernel writes to `out`
            raise
        pinned.wait(new.device)
        return out.numpy(), counts.numpy()

    def _give_up(self, why: str) -> None:
        self.free()
        self.why_not = why
