"""Buckets as files in a directory that the hosts share."""

import contextlib
import ctypes
import errno
import itertools
import os
import re
import shutil
import stat
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qexport.errors import TransferError
from qexport.transport import pinned
from qexport.transport.base import (
    Address,
    Handle,
    Reader,
    Transport,
    WorkerInfo,
)
from qexport.transport.deadline import Deadline, in_background
from qexport.transport.room import NoRoomError, disk_lacks
from qexport.transport.tempdir import FOLDER_NAME, RESERVED, TempFolder

_CPU = torch.device("cpu")
_FILE_NAME = re.compile(r"bucket-[0-9]{1,20}")
_FULL = (errno.ENOSPC, errno.EDQUOT)


class Directory(Transport):
    """During an update, a file named `reserved` holds the room that the present bucket leaves."""

    name = "directory"

    def __init__(self, root: Path) -> None:
        self._folder = TempFolder(root, shared=True)
        self._numbers = itertools.count()
        self._last: Path | None = None
        self._reserved, self._largest = self._folder.path / RESERVED, 0
        self._lock = threading.Lock()  # replicas reserve side by side

    def address(self) -> Address:
        return {"folder": str(self._folder.path)}

    def reserve(self, sizes: Sequence[int]) -> None:
        largest = max(sizes, default=0)
        with self._lock:
            try:
                self._hold(largest)
            except OSError as error:
                self._reserved.unlink(missing_ok=True)
                raise self._no_room(largest, error) from error
            self._largest = largest

    def place(self, data: Tensor) -> Handle:
        self._remove_last()
        with self._lock, contextlib.suppress(OSError):  # this bucket may fit all the same
            self._hold(self._largest - len(data))
        # A name is never used twice, since another host may have cached what it held.
        self._last = self._folder.path / f"bucket-{next(self._numbers)}"
        try:
            with open(self._folder.create(self._last.name), "wb") as file:
                file.write(pinned.moved(data, _CPU).numpy().data)
        except OSError as error:
            self._remove_last()
            raise self._no_room(len(data), error) from error
        return {"file": self._last.name, "offset": 0}

    def release(self) -> None:
        self._remove_last()
        self._largest = 0
        self._hold(0)

    def close(self) -> None:
        self._folder.close()

    def _remove_last(self) -> None:
        if self._last is not None:
            self._last.unlink(missing_ok=True)
            self._last = None

    def _hold(self, nbytes: int) -> None:
        if nbytes <= 0:
            self._reserved.unlink(missing_ok=True)
            return
        with open(os.open(self._reserved, os.O_RDWR | os.O_CREAT, 0o600), "wb") as file:
            held = os.fstat(file.fileno()).st_size
            if nbytes <= held:
                file.truncate(nbytes)
                return
            code = _allocate(file.fileno(), nbytes)
        if code in _FULL:
            raise OSError(code, os.strerror(code))
        if code and disk_lacks(self._reserved, nbytes):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def _no_room(self, nbytes: int, error: OSError) -> NoRoomError:
        root, free = self._folder.path.parent, ""
        with contextlib.suppress(OSError):
            free = f", with {shutil.disk_usage(root).free:,} bytes free"
        return NoRoomError(
            f"Cannot write a bucket of {nbytes:,} bytes to {root}: {error.strerror}{free}. Make"
            " room there, lower `bucket_size`, or name another `directory`."
        )


def _allocate(descriptor: int, nbytes: int) -> int:
    """Returns the errno, or 0. Where that is unsupported, `posix_fallocate` would write zeros."""
    fallocate = getattr(ctypes.CDLL(None, use_errno=True), "fallocate", None)
    if fallocate is None:
        return errno.EOPNOTSUPP
    failed = fallocate(descriptor, 0, ctypes.c_int64(0), ctypes.c_int64(nbytes))
    return ctypes.get_errno() if failed else 0


class DirectoryReader(Reader):
    """Reads bucket files from one temporary folder, and nothing else."""

    def __init__(self, address: Address, worker: WorkerInfo) -> None:
        self._folder = Path(str(address.get("folder")))
        if not self._folder.is_absolute() or not FOLDER_NAME.fullmatch(self._folder.name):
            raise TransferError(
                f"{str(self._folder)!r:.200} is not a temporary folder of qexport's."
            )
        self._ahead: tuple[object, Future[Tensor]] | None = None

    def prefetch(self, handle: Handle, nbytes: int, seconds: float) -> None:
        self._ahead = (handle, nbytes), in_background(self._read, handle, nbytes)

    def is_busy(self) -> bool:
        return self._ahead is not None and not self._ahead[1].done()

    def fetch(self, handle: Handle, nbytes: int, seconds: float) -> Tensor:
        ahead, self._ahead = self._ahead, None
        if ahead is None or ahead[0] != (handle, nbytes):
            return self._read(handle, nbytes)
        return Deadline(seconds).wait(ahead[1], f"the read from {self._folder}")

    def release(self) -> None:
        self._ahead = None

    def _read(self, handle: Handle, nbytes: int) -> Tensor:
        with self._open(handle, nbytes) as descriptor:
            data = torch.empty(nbytes, dtype=torch.uint8, device="cpu")
            with open(descriptor, "rb", closefd=False) as file:
                file.seek(handle["offset"])
                file.readinto(data.numpy().data)
        return data

    @contextlib.contextmanager
    def _open(self, handle: Handle, nbytes: int) -> Iterator[int]:
        name: Any = handle.get("file")
        offset = handle.get("offset")
        if not isinstance(name, str) or not _FILE_NAME.fullmatch(name):
            raise TransferError(f"{name!r:.200} is not a bucket in the temporary folder.")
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
