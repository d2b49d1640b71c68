# ruff: noqa: SLF001  (torch's allocator has its settings behind private calls)
"""GPU memory that other processes can map, and that goes back to the driver after its last use."""

import contextlib
import re
import threading
from collections.abc import Iterator
from typing import Any

import torch

_EXPANDABLE = re.compile(r"expandable_segments\s*:\s*True")
# For the settings, and since torch cannot empty one pool while a thread allocates from another.
_ALLOCATOR = threading.RLock()


class IpcMemory:
    """One allocation in a pool of its own. A pool's end frees it, and spares the trainer's cache.

    A pool that ends before its tensor would keep the memory until the next `empty_cache`. So
    whatever may outlive this object takes its tensor from `lend`, which keeps the object alive.

    Attributes:
        tensor: Flat `uint8`, as torch's allocator gave it. Only this one can be shared.
    """

    def __init__(self, nbytes: int, device: torch.device) -> None:
        with _ALLOCATOR, _plain_segments(), torch.cuda.device(device):
            self._pool = torch.cuda.MemPool()
            try:
                self.tensor = self._allocate(nbytes, device)
            except torch.OutOfMemoryError:
                # A pool cannot use the cache's blocks, and older torch frees none inside one.
                torch.cuda.empty_cache()
                self.tensor = self._allocate(nbytes, device)

    def _allocate(self, nbytes: int, device: torch.device) -> torch.Tensor:
        with torch.cuda.use_mem_pool(self._pool):
            return torch.empty(nbytes, dtype=torch.uint8, device=device)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        address = self.tensor.data_ptr(), False
        return {"shape": (len(self.tensor),), "typestr": "|u1", "data": address, "version": 2}

    def lend(self) -> torch.Tensor:
        with torch.inference_mode(False), torch.cuda.device(self.tensor.device):
            return torch.as_tensor(self, device=self.tensor.device)

    def __del__(self, lock: Any = _ALLOCATOR) -> None:  # bound early, for the process's exit
        with lock:
            vars(self).pop("tensor", None)
            vars(self).pop("_pool", None)


def why_not_shareable() -> str | None:
    backend = torch.cuda.get_allocator_backend()
    return None if backend == "native" else f"torch cannot share memory of the {backend} allocator"


@contextlib.contextmanager
def _plain_segments() -> Iterator[None]:
    """Allocate outside expandable segments.

    Another process opens those with `pidfd_getfd`, which containers deny, and SGLang ends then.
    """
    settings = _allocator_settings()
    if not _EXPANDABLE.search(settings):
        yield
        return
    change = torch._C._accelerator_setAllocatorSettings
    change(_EXPANDABLE.sub("expandable_segments:False", settings))
    try:
        yield
    finally:
        change(settings)


def _allocator_settings() -> str:
    """As they are now: RL frameworks change them while they run."""
    if read := getattr(torch._C, "_accelerator_getAllocatorSettings", None):
        return str(read())
    return str(torch.cuda.memory._snapshot()["allocator_settings"]["PYTORCH_CUDA_ALLOC_CONF"])
