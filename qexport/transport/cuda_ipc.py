# ruff: noqa: SLF001  (torch shares CUDA memory through private calls only)
"""Buckets that stay on the trainer's GPU, where workers on the same host map them."""

import base64
from typing import Any

import torch
from torch import Tensor

from qexport.errors import TransferError
from qexport.transport import pinned
from qexport.transport.base import Address, BufferTransport, Handle, Reader, Slot, WorkerInfo
from qexport.transport.ipc_memory import IpcMemory
from qexport.transport.room import NoRoomError

# A handle is a version byte, a kind and CUDA's own 64 bytes. torch 2.11 reads versions up to 2.
_PLAIN_KIND, _PLAIN_LENGTH, _OLD_VERSION = b"c", 66, 2
_NO_COUNTER = b"/qexport-uncounted"


class CudaIpc(BufferTransport):
    """A buffer is freed once the update is over and the last view of it is gone."""

    name = "cuda-ipc"

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self._handles: dict[int, list[object]] = {}

    def place_and_wait(self, data: Tensor) -> tuple[Slot, int]:
        place = self.place(data)
        pinned.wait(self.device)
        return place

    def handle(self, place: tuple[Slot, int], readers: int) -> Handle:
        """Call it on the stream of `place`. Who wrote to memory from `allocate` must wait for that.

        A copy into a spare slot needs no wait. That slot is shared anew each time, whereby torch
        records an event on the current stream, for which the reader's stream waits.
        """
        slot, offset = place
        # A spare slot may be freed when it must grow, so no worker may keep it mapped.
        keep, address = not self._is_spare(slot), slot.memory.data_ptr()
        if (parts := self._handles.get(address)) is None:
            shared = shareable(slot).untyped_storage()._share_cuda_()
            parts = list(map(_to_json, for_older_torch(uncounted(shared[1:]))))
            if keep:
                self._handles[address] = parts
        return {"handles": [parts] * readers, "offset": offset, "keep": keep}

    def take_back(self) -> None:
        super().take_back()
        self._handles.clear()  # their events are of the past

    def release(self) -> None:
        """GPU memory goes back between updates: a colocated engine needs it."""
        self.close()

    def close(self) -> None:
        self._handles.clear()
        super().close()

    def _new(self, nbytes: int) -> Slot:
        try:
            owner = IpcMemory(nbytes, self.device)
        except torch.OutOfMemoryError:
            free = torch.cuda.mem_get_info(self.device)[0]
            raise NoRoomError(
                f"{self.device} has no room for a bucket of {nbytes:,} bytes: {free:,} are free."
                ' Lower `bucket_size`, or connect with transport="shared-memory".'
            ) from None
        return Slot(owner.lend(), owner=owner)


class CudaIpcReader(Reader):
    """Mapping a buffer costs more than filling it, so it stays mapped until the update ends."""

    def __init__(self, address: Address, worker: WorkerInfo) -> None:
        if worker.device.type != "cuda":
            raise TransferError(f"The engine runs on {worker.device.type}, which has no CUDA IPC.")
        # The two processes may number GPUs differently, so a handle is opened on the worker's
        # own. CUDA reaches another GPU's memory from there by peer access.
        index = worker.device.index
        self._device = torch.device("cuda", torch.cuda.current_device() if index is None else index)
        self._rank = worker.rank
        self._mapped: dict[tuple[object, ...], Tensor] = {}

    def fetch(self, handle: Handle, nbytes: int, seconds: float) -> Tensor:
        parts = tuple(map(_from_json, handle["handles"][self._rank]))
        if (memory := self._mapped.get(parts)) is None:
            storage = torch.UntypedStorage._new_shared_cuda(self._device.index, *parts)
            memory = torch.empty(0, dtype=torch.uint8, device=self._device).set_(storage)
            if handle.get("keep"):
                self._mapped[parts] = memory
        offset = handle["offset"]
        if type(offset) is not int or not 0 <= offset <= len(memory) - nbytes:
            raise TransferError(f"The GPU buffer has no {nbytes:,} bytes at offset {offset!r:.50}.")
        return memory[offset : offset + nbytes]

    def release(self) -> None:
        self._mapped.clear()


def shareable(slot: Slot) -> Tensor:
    """The slot's memory as torch can share it. Do not keep it longer than the slot."""
    assert isinstance(slot.owner, IpcMemory)
    return slot.owner.tensor


def uncounted(parts: tuple[Any, ...]) -> tuple[Any, ...]:
    """What torch shares of a storage, without its count of readers.

    torch keeps the memory until each handle has been opened and dropped once, so one request that
    is refused, or one worker that dies, would keep it for good. The workers' answers say when
    they are done instead. A reader passes over a counter that does not exist.
    """
    *memory, counter, place, event, waits = parts
    torch.UntypedStorage._release_ipc_counter_cuda(counter, place)
    return (*memory, _NO_COUNTER, 0, event, waits)


def for_older_torch(parts: tuple[Any, ...]) -> tuple[Any, ...]:
    """What torch shares of a storage, such that an engine with an older torch opens it.

    A reader refuses any later version byte, though only expandable segments have changed.
    """

    def lowered(part: Any) -> Any:
        if isinstance(part, bytes) and len(part) == _PLAIN_LENGTH and part[1:2] == _PLAIN_KIND:
            return bytes([min(part[0], _OLD_VERSION)]) + part[1:]
        return part

    return tuple(map(lowered, parts))


def _to_json(part: object) -> object:
    return base64.b64encode(part).decode() if isinstance(part, bytes) else part


def _from_json(part: object) -> object:
    return base64.b64decode(part, validate=True) if isinstance(part, str) else part
