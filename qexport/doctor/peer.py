"""An engine's worker in a child process: the real handler, around a model that only hashes."""

import hashlib
import threading
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from qexport.doctor.child import Child, serve
from qexport.transport.base import WorkerInfo
from qexport.wire.plan import Plan
from qexport.worker.handler import UpdateHandler


def hashes(tensors: Iterable[tuple[str, Tensor]]) -> dict[str, str]:
    return {name: hashlib.sha256(it.cpu().numpy().tobytes()).hexdigest() for name, it in tensors}


class PeerEngine:
    """Has the methods of a `vllm.LLM` that `connect` calls."""

    is_remote = True

    def __init__(self, device: torch.device, timeout: float) -> None:
        self._child, self._timeout = Child("qexport.doctor.peer"), timeout
        self._version, self._turn = "default", threading.Lock()
        self._child.ask({"device": str(device)}, timeout)

    def loaded(self) -> dict[str, str]:
        """The hash of each tensor of the last update."""
        return self._child.ask({}, self._timeout)

    def close(self) -> None:
        self._child.close()

    def collective_rpc(self, method: str, args: tuple[str]) -> list[Any]:
        with self._turn:  # the lease is renewed from another thread
            return [self._child.ask({"message": args[0]}, self._timeout)]

    def reset_prefix_cache(self, *flags: bool) -> bool:
        return True

    def wake_up(self, tags: list[str]) -> bool:
        return True

    def get_weight_version(self) -> str:
        return self._version

    def update_weight_version(self, version: str) -> None:
        self._version = version


class _HashingWorker:
    """Its handler's `Loader`."""

    def answer(self, request: dict[str, str]) -> Any:
        if "message" in request:
            return self._handler.handle(request["message"])
        if "device" in request:
            device = torch.device(request["device"])
            if device.type == "cuda":
                torch.cuda.set_device(device)
            self._handler: UpdateHandler = UpdateHandler(self, WorkerInfo(0, device))
            self.open()
        return self._loaded

    def check(self, plan: Plan) -> list[str]:
        return []

    def open(self) -> None:
        self._loaded: dict[str, str] = {}

    def load(self, tensors: list[tuple[str, Tensor]]) -> None:
        self._loaded |= hashes(tensors)

    def seal(self) -> None:
        """Each tensor was hashed as it came."""


if __name__ == "__main__":
    serve(_HashingWorker().answer)
