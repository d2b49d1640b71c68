"""CUDA IPC, over shared memory."""

import os
from typing import Any

import torch

from tests.support.cuda.memory import Memory
from tests.support.cuda.state import native


def _share(storage: Any) -> tuple[Any, ...]:
    """Like CUDA's, the handle opens only in another process."""
    with native():
        return storage.mark.device.index, os.getpid(), *storage._share_filename_cpu_()


def _open(index: int, owner: int, *handle: Any) -> Any:
    if owner == os.getpid():
        raise RuntimeError("CUDA error: invalid device context")
    with native():
        storage: Any = torch.UntypedStorage._new_shared_filename_cpu(*handle)
    storage.mark = Memory(torch.device("cuda", index))
    return storage


def install() -> None:
    torch.UntypedStorage._share_cuda_ = _share  # type: ignore[method-assign]
    torch.UntypedStorage._new_shared_cuda = staticmethod(_open)  # type: ignore[method-assign]
