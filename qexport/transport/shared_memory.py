"""Buckets in files under /dev/shm, which workers on the same host map."""

import itertools
import mmap
import os
import shutil
from pathlib import Path

import torch
from torch import Tensor

from qexport.errors import TransferError
from qexport.transport.base import Address, BufferTransport, Handle, Slot
from qexport.transport.directory import DirectoryReader
from qexport.transport.page_lock import PageLock
from qexport.transport.tempdir import TempFolder

SHARED_MEMORY = Path("/dev/shm")


def shared_memory_free() -> int:
    return shutil.disk_usage(SHARED_MEMORY).free if SHARED_MEMORY.is_dir() else 0


class SharedMemory(BufferTransport):
    name = "shared-memory"

    def __init__(self) -> None:
        super().__init__()
        self._folder = TempFolder(SHARED_MEMORY)
        self._numbers = itertools.count()

    def address(self) -> Address:
        return {"folder": str(self._folder.path)}

    def handle(self, place: tuple[Slot, int], readers: int) -> Handle:
        slot, offset = place
        assert slot.path is not None
        return {"file": slot.path.name, "offset": offset}

    def close(self) -> None:
        super().close()
        self._folder.close()

    def _new(self, nbytes: int) -> Slot:
        path = self._folder.path / f"bucket-{next(self._numbers)}"
        descriptor = self._folder.create(path.name)
        try:
            # Reserved now, a full /dev/shm is an error. Found out on a write, it is SIGBUS.
            os.posix_fallocate(descriptor, 0, nbytes)
        except OSError as error:
            path.unlink()
            raise TransferError(
                f"{SHARED_MEMORY} has no room for a bucket of {nbytes:,} bytes ({error.strerror})."
                ' Enlarge it, lower `bucket_size`, or connect with transport="broadcast".'
            ) from error
        finally:
            os.close(descriptor)
        memory = torch.from_file(str(path), True, nbytes, dtype=torch.uint8, device="cpu")
        return Slot(memory, path, PageLock(memory))


class SharedMemoryReader(DirectoryReader):
    def fetch(self, handle: Handle, nbytes: int, seconds: float) -> Tensor:
        with self._open(handle, nbytes) as descriptor:
            if not nbytes:
                return torch.empty(0, dtype=torch.uint8, device="cpu")
            # Copy on write: a loader that works in place must not change what other ranks read.
            memory = mmap.mmap(descriptor, handle["offset"] + nbytes, access=mmap.ACCESS_COPY)
        return torch.frombuffer(memory, dtype=torch.uint8, offset=handle["offset"])
