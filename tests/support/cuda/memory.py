"""Marks on GPU and pinned storages, their addresses, and the allocator's accounts.

A GPU address is `DEVICE_BIT | number << OFFSET_BITS | offset`. The host faults on it. Numbers are
never reused, so an address of freed memory stays illegal.
"""

import dataclasses
import itertools
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from tests.support.cuda.state import CPU, gpu

DEVICE_BIT, OFFSET_BITS = 1 << 62, 34
_BLOCK = 512  # torch's allocator rounds up to this
_RAW: Any = torch._C.StorageBase
_numbers = itertools.count(1)
_addressed: dict[int, StorageWeakRef] = {}


@dataclasses.dataclass
class Account:
    """Freed memory stays reserved, as in torch's cache, until `empty_cache`."""

    allocated: int = 0
    peak: int = 0
    reserved: int = 0
    peak_reserved: int = 0


accounts: defaultdict[torch.device, Account] = defaultdict(Account)


class Memory:
    """The mark on GPU memory, or on pinned host memory. It lives as long as its storage."""

    def __init__(self, device: torch.device, stream: Any = None) -> None:
        self.stream, self.recorded = stream, {stream}
        self.device, self.nbytes, self.number = device, 0, 0
        self.account = accounts[device]
        self.expandable = False
        self.uses: dict[tuple[Any, bool], tuple[int, str]] = {}

    def resize(self, nbytes: int) -> None:
        """As on a GPU, a storage that changes size moves."""
        account, nbytes = self.account, -(-nbytes // _BLOCK) * _BLOCK
        allocated = account.allocated + nbytes - self.nbytes
        if nbytes > self.nbytes and allocated > gpu.total_memory and self.device is not CPU:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {nbytes} bytes.")
        account.allocated, self.nbytes = allocated, nbytes
        account.peak = max(account.peak, allocated)
        account.reserved = max(account.reserved, allocated)
        account.peak_reserved = max(account.peak_reserved, allocated)
        _addressed.pop(self.number, None)
        self.number = 0

    def __del__(self, addressed: Any = _addressed) -> None:  # bound early, for the process's exit
        self.account.allocated -= self.nbytes
        addressed.pop(self.number, None)
        self._free()

    def _free(self) -> None:
        """Tell the stream that allocated it of the uses that the allocator does not know of."""
        for (other, _), (when, there) in self.uses.items() if self.stream else ():
            if other.needs_recording and other not in self.recorded:
                self.stream.freed.append((other, when, there))


PAGEABLE = Memory(CPU)


def allocate(storage: Any, device: torch.device, stream: Any = None) -> None:
    """Mark `storage` as allocated on a `stream` of `device`, or as pinned if that is the CPU."""
    if stream is not None:
        stream.allocating()
    mark = Memory(device, stream)
    mark.expandable = "expandable_segments:True" in torch._C._accelerator_getAllocatorSettings()
    mark.resize(storage.nbytes())
    storage.mark = mark


def memory(tensor: Tensor) -> Memory:
    with torch._C.DisableTorchFunction():
        if type(tensor) is Tensor:
            return getattr(tensor.untyped_storage(), "mark", PAGEABLE)
        tensor = getattr(tensor, "_local_tensor", tensor)
        plain = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
        return getattr(tensor.untyped_storage(), "mark", PAGEABLE) if plain else PAGEABLE


def on_gpu(tensor: Tensor) -> bool:
    return memory(tensor).device is not CPU


def address(storage: Any) -> int:
    """`UntypedStorage.data_ptr`."""
    mark, real = getattr(storage, "mark", PAGEABLE), _RAW.data_ptr(storage)
    if mark.device is CPU or not real:
        return real
    if not mark.number:
        mark.number = next(_numbers)
        _addressed[mark.number] = StorageWeakRef(storage)
    return DEVICE_BIT | mark.number << OFFSET_BITS


def storage_at(pointer: int) -> Any:
    """The live storage that a GPU address belongs to, or None."""
    found = _addressed.get((pointer ^ DEVICE_BIT) >> OFFSET_BITS)
    return found and torch.UntypedStorage._new_with_weak_ptr(found.cdata)


def resize(storage: Any, nbytes: int) -> Any:
    """`UntypedStorage.resize_`, with which FSDP2 and offloading trainers free memory."""
    if hasattr(storage, "mark"):
        if not nbytes:
            storage.mark._free()
            storage.mark.uses.clear()
        storage.mark.resize(nbytes)
    return _RAW.resize_(storage, nbytes)
