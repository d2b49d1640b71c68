# ruff: noqa: SLF001  (torch shares CUDA memory through private calls only)
"""Buckets that stay on the trainer's GPU, where workers on the same host map them."""

import base64
import contextlib
import re
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from qexport.errors import TransferError
from qexport.transport.base import Address, BufferTransport, Handle, Reader, Slot, WorkerInfo

_EXPANDABLE = re.compile(r"expandable_segments\s*:\s*True")
_SETTINGS = threading.Lock()
# A handle is a version byte, a kind and CUDA's own 64 bytes. torch 2.11 reads versions up to 2.
_PLAIN_KIND, _PLAIN_LENGTH, _OLD_VERSION = b"c", 66, 2


class CudaIpc(BufferTransport):
    name = "cuda-ipc"

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device

    def place(self, data: Tensor) -> tuple[Slot, int]:
        place = super().place(data)
        torch.cuda.current_stream(self.device).synchronize()
        return place

    def handle(self, place: tuple[Slot, int], readers: int) -> Handle:
        # torch counts one reader for each handle, and frees the memory once all have let go.
        storage = place[0].memory.untyped_storage()
        shared = (for_older_torch(storage._share_cuda_()[1:]) for _ in range(readers))
        handles = [[_to_json(part) for part in parts] for parts in shared]
        return {"handles": handles, "offset": place[1]}

    def release(self) -> None:
        """GPU memory goes back between updates: a colocated engine needs it."""
        self.close()
        torch.cuda.ipc_collect()

    def _new(self, nbytes: int) -> Slot:
        with _plain_segments():
            return Slot(torch.empty(nbytes, dtype=torch.uint8, device=self.device))


class CudaIpcReader(Reader):
    def __init__(self, address: Address, worker: WorkerInfo) -> None:
        if worker.device.type != "cuda":
            raise TransferError(f"The engine runs on {worker.device.type}, which has no CUDA IPC.")
        self._worker = worker

    def fetch(self, handle: Handle, nbytes: int, seconds: float) -> Tensor:
        rank, device = self._worker.rank, self._worker.device
        # The two processes may number GPUs differently, so the handle is opened on the worker's
        # own. CUDA reaches another GPU's memory from there by peer access.
        index = torch.cuda.current_device() if device.index is None else device.index
        parts = [_from_json(part) for part in handle["handles"][rank]]
        storage = torch.UntypedStorage._new_shared_cuda(index, *parts)
        offset = handle["offset"]
        if type(offset) is not int or not 0 <= offset <= storage.nbytes() - nbytes:
            raise TransferError(f"The GPU buffer has no {nbytes:,} bytes at offset {offset!r:.50}.")
        empty = torch.empty(0, dtype=torch.uint8, device=storage.device)
        return empty.set_(storage, offset, (nbytes,), (1,))


def shareable(data: Tensor) -> Tensor:
    """`data`, or a copy if it may lie in an expandable segment."""
    if not data.is_cuda:
        return data
    with _plain_segments() as were_expandable:
        if not were_expandable:
            return data
        data = data.clone()
    torch.cuda.current_stream(data.device).synchronize()
    return data


def for_older_torch(parts: tuple[Any, ...]) -> tuple[Any, ...]:
    """What torch shares of a storage, such that an engine with an older torch opens it.

    A reader refuses any later version byte, though only expandable segments have changed.
    """

    def lowered(part: Any) -> Any:
        if isinstance(part, bytes) and len(part) == _PLAIN_LENGTH and part[1:2] == _PLAIN_KIND:
            return bytes([min(part[0], _OLD_VERSION)]) + part[1:]
        return part

    return tuple(map(lowered, parts))


@contextlib.contextmanager
def _plain_segments() -> Iterator[bool]:
    """Allocate outside expandable segments, and yield whether they were on.

    Another process opens those with `pidfd_getfd`, which containers deny, and SGLang ends then.
    """
    with _SETTINGS:
        settings = _allocator_settings()
        if not _EXPANDABLE.search(settings):
            yield False
            return
        change = torch._C._accelerator_setAllocatorSettings
        change(_EXPANDABLE.sub("expandable_segments:False", settings))
        try:
            yield True
        finally:
            change(settings)


def _allocator_settings() -> str:
    """As they are now: RL frameworks change them while they run."""
    if read := getattr(torch._C, "_accelerator_getAllocatorSettings", None):
        return str(read())
    return str(torch.cuda.memory._snapshot()["allocator_settings"]["PYTORCH_CUDA_ALLOC_CONF"])


def _to_json(part: object) -> object:
    return base64.b64encode(part).decode() if isinstance(part, bytes) else part


def _from_json(part: object) -> object:
    return base64.b64decode(part, validate=True) if isinstance(part, str) else part
