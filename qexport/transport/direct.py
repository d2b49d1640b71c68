"""Buckets for an engine that runs in the trainer's own process."""

import secrets

from torch import Tensor

from qexport.errors import TransferError
from qexport.transport.base import Address, Handle, Reader, Transport, WorkerInfo

_PLACED: dict[str, Tensor] = {}


class Direct(Transport):
    name = "direct"

    def __init__(self) -> None:
        self._key = secrets.token_hex(16)

    def place(self, data: Tensor) -> Handle:
        _PLACED[self._key] = data
        return {"key": self._key}

    def release(self) -> None:
        _PLACED.pop(self._key, None)


class DirectReader(Reader):
    def __init__(self, address: Address, worker: WorkerInfo) -> None:
        pass

    def fetch(self, handle: Handle, nbytes: int, seconds: float) -> Tensor:
        data = _PLACED.get(str(handle.get("key")))
        if data is None:
            raise TransferError("The engine's worker is not in the trainer's process.")
        return data
