"""Buckets as files in a directory that the hosts share."""

import contextlib
import itertools
import os
import re
import stat
from collections.abc import Iterator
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
from qexport.transport.tempdir import FOLDER_NAME, TempFolder

_CPU = torch.device("cpu")
_FILE_NAME = re.compile(r"bucket-[0-9]{1,20}")


class Directory(Transport):
    name = "directory"

    def __init__(self, root: Path) -> None:
        self._folder = TempFolder(root)
        self._numbers = itertools.count()
        self._last: Path | None = None

    def address(self) -> Address:
        return {"folder": str(self._folder.path)}

    def place(self, data: Tensor) -> Handle:
        self.release()
        # A name is never used twice, since another host may have cached what it held.
        self._last = self._folder.path / f"bucket-{next(self._numbers)}"
        try:
            with open(self._folder.create(self._last.name), "wb") as file:
                file.write(pinned.moved(data, _CPU).numpy().data)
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
    """Reads bucket files from one temporary folder, and nothing else."""

    def __init__(self, address: Address, worker: WorkerInfo) -> None:
        self._folder = Path(str(address.get("folder")))
        if not self._folder.is_absolute() or not FOLDER_NAME.fullmatch(self._folder.name):
            raise TransferError(
                f"{str(self._folder)!r:.200} is not a temporary folder of qexport's."
            )

    def fetch(self, handle: Handle, nbytes: int, seconds: float) -> Tensor:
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
