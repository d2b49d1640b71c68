"""CUDA IPC over shared memory, with torch's count of readers, its pools, and pinning in place."""

import contextlib
import gc
import json
import math
import os
import sys
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.cuda.memory import Memory, accounts, storage_at
from tests.support.cuda.state import CPU, gpu, native, resolve

_RAW: Any = torch._C.StorageBase
_limbo: dict[int, Any] = {}
"""Shared storages by their counter: a file that gets a byte from each reader that lets go."""


def _share(storage: Any) -> tuple[Any, ...]:
    with native():
        descriptor, size = storage._share_fd_cpu_()
    counter = os.memfd_create("ipc-counter")
    _limbo[counter] = storage
    here = f"/proc/{os.getpid()}/fd"
    kind = b"\x02e" if storage.mark.expandable else b"\x02c"  # torch's version, and the segment's
    handle = kind + json.dumps([os.getpid(), descriptor, os.fstat(descriptor).st_ino]).encode()
    return storage.mark.device.index, handle, size, 0, f"{here}/{counter}".encode(), 0, b"", False


def _open(index: int, handle: bytes, size: int, offset: int, counter: bytes, *rest: Any) -> Any:
    """As in CUDA, a handle opens only in another process, and only while its memory is there."""
    owner, number, inode = json.loads(handle[2:])
    if owner == os.getpid():
        raise RuntimeError("CUDA error: invalid device context")
    with contextlib.suppress(OSError), open(f"/proc/{owner}/fd/{number}", "r+b") as file, native():
        if os.fstat(file.fileno()).st_ino == inode:
            storage: Any = torch.UntypedStorage._new_shared_fd_cpu(file.fileno(), size)
            storage.mark, storage.reader = Memory(torch.device("cuda", index)), _Reader(counter)
            return storage
    raise RuntimeError("CUDA error: invalid resource handle")


class _Reader:
    def __init__(self, counter: bytes) -> None:
        self._counter = counter

    def __del__(self) -> None:
        if not sys.is_finalizing():
            _let_go(self._counter, 0)


def _let_go(counter: bytes, offset: int) -> None:
    with (
        contextlib.suppress(OSError),
        open(os.open(counter, os.O_WRONLY | os.O_APPEND), "wb") as it,
    ):
        it.write(b".")
    _collect()


def _collect() -> None:
    """torch's counter has no sign, so one reader too many keeps the memory as well."""
    for counter in [each for each in list(_limbo) if os.fstat(each).st_size == 1]:
        del _limbo[counter]
        os.close(counter)


class MemPool:
    """It takes nothing from the cache. Its end gives back what has been freed by then."""

    def __init__(self) -> None:
        self.account = accounts[resolve()]
        self.blocks: list[tuple[StorageWeakRef, int]] = []

    def __del__(self, finalizing: Any = sys.is_finalizing) -> None:
        if not finalizing():
            freed = sum(nbytes for storage, nbytes in self.blocks if storage.expired())
            self.account.reserved = max(self.account.reserved - freed, self.account.allocated)


class _UsePool(TorchDispatchMode):
    _should_skip_dynamo = classmethod(lambda cls: False)

    def __init__(self, pool: MemPool) -> None:
        super().__init__()
        self._pool = pool

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        assert func is torch.ops.aten.empty.memory_format, f"{func} in a pool is not simulated"
        pool, reserved = self._pool, self._pool.account.reserved
        if reserved + math.prod(args[0]) * kwargs["dtype"].itemsize > gpu.total_memory:
            raise torch.OutOfMemoryError("CUDA out of memory. A pool does not empty the cache.")
        result = func(*args, **kwargs)
        storage = result.untyped_storage()
        with native():
            storage._share_fd_cpu_()  # now, since it moves the bytes
        pool.blocks.append((StorageWeakRef(storage), storage.mark.nbytes))
        pool.account.reserved = reserved + storage.mark.nbytes
        return result


def _as_tensor(data: Any, *args: Any, original: Any = torch.as_tensor, **kwargs: Any) -> Tensor:
    """With `__cuda_array_interface__`: a storage of its own, which keeps `data` alive."""
    if isinstance(data, Tensor) or not hasattr(type(data), "__cuda_array_interface__"):
        return original(data, *args, **kwargs)
    found = data.__cuda_array_interface__
    assert found["typestr"] == "|u1"
    whole, (size,) = storage_at(found["data"][0]), found["shape"]
    with native():
        alias: Any = torch._C._construct_storage_from_data_pointer(_RAW.data_ptr(whole), CPU, size)
        alias.mark, alias.owner = whole.mark, data
        return torch.empty(0, dtype=torch.uint8).set_(alias)


def _storage_at(pointer: int) -> Any:
    """Of a host tensor, which is most likely young."""
    for generation in (0, 1, None):
        for each in gc.get_objects(generation):
            if type(each) is Tensor and torch._C.TensorBase.data_ptr(each) == pointer:
                return each.untyped_storage()
    raise LookupError(f"No tensor starts at {pointer:#x}.")


def _register(pointer: int, nbytes: int, flags: int) -> int:
    with native():
        storage = _storage_at(pointer)
    if hasattr(storage, "mark"):
        return 712  # cudaErrorHostMemoryAlreadyRegistered
    storage.mark, registered[pointer] = Memory(CPU), storage
    return 0


def _unregister(pointer: int) -> int:
    del registered.pop(pointer).mark
    return 0


registered: dict[int, Any] = {}


def install() -> None:
    torch.UntypedStorage._share_cuda_ = _share  # type: ignore[method-assign]
    torch.UntypedStorage._new_shared_cuda = staticmethod(_open)  # type: ignore[method-assign]
    torch.UntypedStorage._release_ipc_counter_cuda = staticmethod(_let_go)  # type: ignore[method-assign]
    runtime = SimpleNamespace(cudaHostRegister=_register, cudaHostUnregister=_unregister)
    torch.cuda.cudart, torch.cuda.ipc_collect = lambda: runtime, _collect
    torch.cuda.MemPool, torch.cuda.use_mem_pool = MemPool, _UsePool
    torch.cuda.get_allocator_backend = lambda: "native"
    torch.as_tensor = _as_tensor
