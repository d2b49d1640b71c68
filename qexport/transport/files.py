"""Buckets as files: mapped from memory on one host, or written to a directory that hosts share."""

import contextlib
import itertools
import mmap
import os
import re
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qexport.errors import TransferError
from qexport.transport.base import BufferTransport, Handle, Reader, Slot, Transport, WorkerInfo
from qexport.transport.tempdir import FOLDER_NAME, TempFolder

SHARED_MEMORY = Path("/dev/shm")
_FILE_NAME = re.compile(r"bucket-[0-9]{1,20}")


def shared_memory_free() -> int:
    return shutil.disk_usage(SHARED_MEMORY).free if SHARED_MEMORY.is_dir() else 0


class SharedMemory(BufferTransport):
    name = "shared-memory"

    def __init__(self) -> None:
        super().__init__()
        self._folder = TempFolder(SHARED_MEMORY)
        self._numbers = itertools.count()

    def address(self) -> Handle:
        return {"folder": str(self._folder.path)}

    def ticket(self, place: tuple[Slot, int], readers: int) -> Handle:
        return {"file": place[0].handle.name, "offset": place[1]}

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
        return Slot(memory, path)

    def _free(self, slot: Slot) -> None:
        slot.handle.unlink(missing_ok=True)


class Directory(Transport):
    name = "directory"

    def __init__(self, root: Path) -> None:
        self._folder = TempFolder(root)
        self._numbers = itertools.count()
        self._last: Path | None = None

    def address(self) -> Handle:
        return {"folder": str(self._folder.path)}

    def place(self, data: Tensor) -> Handle:
        self.release()
        # A name is never used twice, since another host may have cached what it held.
        self._last = self._folder.path / f"bucket-{next(self._numbers)}"
        try:
            with open(self._folder.create(self._last.name), "wb") as file:
                file.write(data.cpu().numpy().data)
        except OSError as error:
            raise TransferError(f"Cannot write {self._last}: {error.strerror}.") from error
        return {"file": self._last.name, "offset": 0}

    def release(self) -> None:
        if self._last is not None:
            self._last.unlink(missing_ok=True)
            self._last = None

    def close(self) -> None:
        self._folder.close()


class DirectoryReader(Reader):
    """Reads bucket files from one staging folder, and nothing else."""

    def __init__(self, address: Handle, worker: WorkerInfo) -> None:
        self._folder = Path(str(address.get("folder")))
        if not self._folder.is_absolute() or not FOLDER_NAME.fullmatch(self._folder.name):
            raise TransferError(f"{str(self._folder)!r:.200} is not a staging folder of qexport's.")

    def fetch(self, ticket: Handle, nbytes: int, seconds: float) -> Tensor:
        with self._open(ticket, nbytes) as descriptor:
            data = torch.empty(nbytes, dtype=torch.uint8, device="cpu")
            with open(descriptor, "rb", closefd=False) as file:
                file.seek(ticket["offset"])
                file.readinto(data.numpy().data)
        return data

    @contextlib.contextmanager
    def _open(self, ticket: Handle, nbytes: int) -> Iterator[int]:
        name: Any = ticket.get("file")
        offset = ticket.get("offset")
        if not isinstance(name, str) or not _FILE_NAME.fullmatch(name):
            raise TransferError(f"{name!r:.200} is not a bucket in the staging folder.")
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
        with contextlib.ExitStack() as stack:
            try:
                folder = os.open(self._folder, flags | os.O_DIRECTORY)
                stack.callback(os.close, folder)
                descriptor = os.open(name, flags, dir_fd=folder)
                stack.callback(os.close, descriptor)
            except OSError as error:
                raise TransferError(
                    f"The engine cannot open {self._folder / name}: {error.strerror}."
                ) from None
            found = os.fstat(descriptor)
            fits = type(offset) is int and 0 <= offset <= found.st_size - nbytes
            if not stat.S_ISREG(found.st_mode) or not fits:
                raise TransferError(f"{name} has no {nbytes:,} bytes at offset {offset!r:.50}.")
            yield descriptor


class SharedMemoryReader(DirectoryReader):
    def fetch(self, ticket: Handle, nbytes: int, seconds: float) -> Tensor:
        with self._open(ticket, nbytes) as descriptor:
            if not nbytes:
                return torch.empty(0, dtype=torch.uint8, device="cpu")
            # Copy on write: a loader that works in place must not change what other ranks read.
            memory = mmap.mmap(descriptor, ticket["offset"] + nbytes, access=mmap.ACCESS_COPY)
        return torch.frombuffer(memory, dtype=torch.uint8, offset=ticket["offset"])
