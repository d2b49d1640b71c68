"""Buckets that stay on the trainer's GPU, where workers on the same host map them."""

import base64

import torch
from torch import Tensor

from qexport.errors import TransferError
from qexport.transfer.transports.base import Pool, Reader, Seat, Slot, Ticket


class CudaIpc(Pool):
    name = "cuda-ipc"

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device

    def place(self, data: Tensor) -> tuple[Slot, int]:
        place = super().place(data)
        torch.cuda.current_stream(self.device).synchronize()
        return place

    def ticket(self, place: tuple[Slot, int], readers: int) -> Ticket:
        # torch counts one reader for each handle, and frees the memory once all have let go.
        storage = place[0].memory.untyped_storage()
        handles = [[_to_json(part) for part in storage._share_cuda_()[1:]] for _ in range(readers)]
        return {"handles": handles, "offset": place[1]}

    def release(self) -> None:
        """GPU memory goes back between updates: a colocated engine needs it."""
        self.close()
        torch.cuda.ipc_collect()

    def _new(self, nbytes: int) -> Slot:
        return Slot(torch.empty(nbytes, dtype=torch.uint8, device=self.device), None)


class CudaIpcReader(Reader):
    def __init__(self, address: Ticket, seat: Seat) -> None:
        if seat.device.type != "cuda":
            raise TransferError(f"The engine runs on {seat.device.type}, which has no CUDA IPC.")
        self._seat = seat

    def fetch(self, ticket: Ticket, nbytes: int, seconds: float) -> Tensor:
        rank, device = self._seat
        # The two processes may number GPUs differently, so the handle is opened on the worker's
        # own. CUDA reaches another GPU's memory from there by peer access.
        index = torch.cuda.current_device() if device.index is None else device.index
        handle = [_from_json(part) for part in ticket["handles"][rank]]
        storage = torch.UntypedStorage._new_shared_cuda(index, *handle)
        offset = ticket["offset"]
        if type(offset) is not int or not 0 <= offset <= storage.nbytes() - nbytes:
            raise TransferError(f"The GPU buffer has no {nbytes:,} bytes at offset {offset!r:.50}.")
        empty = torch.empty(0, dtype=torch.uint8, device=storage.device)
        return empty.set_(storage, offset, (nbytes,), (1,))


def _to_json(part: object) -> object:
    return base64.b64encode(part).decode() if isinstance(part, bytes) else part


def _from_json(part: object) -> object:
    return base64.b64decode(part, validate=True) if isinstance(part, str) else part
