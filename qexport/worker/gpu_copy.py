"""The host copy's twin on the engine's GPU, with which only a delta's changes cross PCIe."""

import logging

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from qexport.transport import gpu_memory, pinned
from qexport.wire import patch
from qexport.wire.bucket import ALIGNMENT, Bucket
from qexport.wire.digest import METHODS
from qexport.wire.index import PlanIndex, in_parallel
from qexport.wire.sender import Held
from qexport.worker.double_buffer import DoubleBuffer, NamedTensors
from qexport.worker.kept_views import ReusedViews

log = logging.getLogger(__name__)

_LARGEST_SHARE = 1 / 20  # of the GPU's memory, of which an engine leaves about a tenth


class GpuCopy:
    """Takes the buckets and patches that the host copy takes, on any stream.

    What it could not take, it gets from the host copy. It has no way back, so it must be dropped
    with an update that is given up.
    """

    def __init__(self, index: PlanIndex, device: torch.device) -> None:
        self._index = index
        self._bytes = gpu_memory.empty(index.nbytes, device)
        self._reused = [
            ReusedViews(layout.view_maker, self._bytes[index.bounds[groups.start] :])
            for groups, layout in index.loads
        ]
        self._views: list[NamedTensors] = []
        self._arrived = np.zeros(index.groups, bool)
        self._held: Held | None = None
        self._as_verified: bytes | None = None
        self._last_use = torch.cuda.current_stream(device).record_event()

    def begin(self) -> None:
        self._arrived[:] = False

    def put(self, payload: Bucket | patch.Patch) -> None:
        """It does not wait, so a bucket on a GPU is still being read when it returns."""
        self._follow_last_use()
        try:
            if isinstance(payload, patch.Patch):
                self._put_patch(payload)
            elif groups := self._index.slice_of(payload):
                self._put_bytes(self._index.bounds[groups.start], payload.data.detach())
                self._arrived[groups.start : groups.stop] = True
        except torch.OutOfMemoryError:
            log.debug("No GPU memory to apply a patch in. Its part comes from the host copy.")
        finally:
            self._note_use()

    def complete(self, buffer: DoubleBuffer) -> None:
        """Upload what has not arrived, and make the views."""
        self._follow_last_use()
        for start, data in buffer.runs(np.flatnonzero(~self._arrived)):
            self._put_bytes(start, data)
        self._note_use()
        self._arrived[:], self._as_verified = True, self._checksum()
        self._views = [each.named() for each in self._reused]

    def views(self) -> list[NamedTensors]:
        """For the current stream. Call `wait` on it once they have been read."""
        self._follow_last_use()
        return self._views

    def wait(self) -> None:
        self._follow_last_use()
        pinned.wait(self._bytes.device)

    def keep(self, held: Held) -> None:
        """A loader that worked in place has made it useless as a base."""
        intact = self._as_verified is not None and self._checksum() == self._as_verified
        self._held = held if intact else None

    def _checksum(self) -> bytes | None:
        """Eight bytes, made on the GPU. torch's count of writes would miss those to a view."""
        try:
            word = METHODS["mixed-sums"](self._bytes)
        except torch.OutOfMemoryError:
            return None
        return pinned.downloaded(word.view(torch.uint8)).numpy().tobytes()

    def _put_bytes(self, start: int, data: Tensor) -> None:
        out = self._bytes[start : start + len(data)]
        if data.is_cuda:
            out.copy_(data)
        else:
            pinned.upload(data, out)

    def _put_patch(self, payload: patch.Patch) -> None:
        index = self._index
        header, sections = patch.read(payload, index)
        arrived = self._arrived[header.groups.start : header.groups.stop]
        if header.base != self._held or arrived.any():
            return
        flips = in_parallel(lambda it: patch.expand(it, index, index.starts[it.blocks]), sections)
        if any(len(it.bits) for it in flips):
            positions = self._uploaded([it.positions for it in flips]).view(torch.int64)
            self._bytes[positions] ^= self._uploaded([it.bits for it in flips])
        if whole := [block for section in sections for block in section.whole]:
            blocks = (index.blocks[number] for it in sections for number in it.whole_blocks)
            lines = [np.arange(it.start // ALIGNMENT, it.stop // ALIGNMENT) for it in blocks]
            rows, new = (
                it.view(torch.int64).view(-1, ALIGNMENT // 8)
                for it in (self._bytes, self._uploaded(whole))
            )
            rows.index_copy_(0, self._uploaded(lines).view(torch.int64), new)
        arrived[:] = True

    def _uploaded(self, arrays: list[NDArray[np.int64]] | list[NDArray[np.uint8]]) -> Tensor:
        data = torch.from_numpy(np.concatenate(arrays).view(np.uint8))
        out = gpu_memory.empty(len(data), self._bytes.device)
        pinned.upload(data, out)
        return out

    def _follow_last_use(self) -> None:
        torch.cuda.current_stream(self._bytes.device).wait_event(self._last_use)

    def _note_use(self) -> None:
        self._last_use = torch.cuda.current_stream(self._bytes.device).record_event()


def where_memory_allows(
    held: GpuCopy | None, index: PlanIndex, device: torch.device
) -> GpuCopy | None:
    """The copy for the next update: the one that is `held`, a new one, or none."""
    asked, why = gpu_memory.asked_device(), None
    if asked == "auto":
        why = gpu_memory.why_no_room(device, index.nbytes, _LARGEST_SHARE, held=held is not None)
    if why is not None:
        log.info("Weights are reloaded from host memory: %s.", why)
    elif asked != "cpu":
        try:
            return held or GpuCopy(index, device)
        except torch.OutOfMemoryError:
            log.warning("Weights are reloaded from host memory: %s has no room for a copy.", device)
    return None
