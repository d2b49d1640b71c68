"""Buckets in files under /dev/shm, which workers on the same host map."""

import itertools
import mmap
import os
import shutil
from pathlib import Path

import torch
from torch import Tensor

from qexport.transport.base import Address, BufferTransport, Handle, Slot
from qexport.transport.directory import DirectoryReader
from qexport.transport.page_lock import PageLock
from qexport.transport.room import NoRoomError, require_host_memory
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
        require_host_memory(nbytes, f"A bucket in {SHARED_MEMORY}", "Lower `bucket_size`.")
        try:
            # Reserved now, a full /dev/shm is an error. Found out on a write, it is SIGBUS.
            with open(self._folder.create(path.name), "wb") as file:
                os.posix_fallocate(file.fileno(), 0, nbytes)
        except OSError as error:
            path.unlink(missing_ok=True)
            raise NoRoomError(
                f"{SHARED_MEMORY} has no room for a bucket of {nbytes:,} bytes ({error.strerror}):"
                f" {shared_memory_free():,} are free. Enlarge it, as Docker's --shm-size does,"
                ' lower `bucket_size`, or connect with transport="broadcast".'
            ) from error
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
