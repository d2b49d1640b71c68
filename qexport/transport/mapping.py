"""Host memory that takes room only where it is written: a process's own, or a mapped file."""

import contextlib
import mmap
import os
import shutil
import sys
from pathlib import Path

import numpy as np

from qexport.transport.room import NoRoomError, disk_lacks, require_host_memory

# Linux refuses a mapping larger than its memory, however little is used, without MAP_NORESERVE.
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)
_PRIVATE = mmap.MAP_PRIVATE | _NO_RESERVE
_REMEDY = "Make room there, or send without deltas and staging."
_IN_MEMORY = Path("/dev/shm")


class MappedMemory:
    """Zeros at first. Processes that name the same `file` share it, and one of them writes."""

    def __init__(self, nbytes: int, file: Path | None = None, *, writer: bool = True) -> None:
        self._file, nbytes = file, max(nbytes, 1)
        try:
            if file is None:
                self._map = mmap.mmap(-1, nbytes, flags=_PRIVATE)
                self._advise("MADV_HUGEPAGE", 0, nbytes)
            else:
                flags = os.O_RDWR | os.O_CREAT | os.O_EXCL if writer else os.O_RDONLY
                with open(os.open(file, flags | os.O_NOFOLLOW, 0o600), "rb") as opened:
                    if writer:
                        os.ftruncate(opened.fileno(), nbytes)
                    # A reader's writes, such as a loader's that works in place, stay its own.
                    sharing = mmap.MAP_SHARED if writer else _PRIVATE
                    self._map = mmap.mmap(opened.fileno(), nbytes, flags=sharing)
        except (OSError, ValueError) as error:
            raise self._no_room(error) from error
        self.bytes = np.frombuffer(self._map, np.uint8)

    def require_room(self, nbytes: int) -> None:
        """Raise unless that many more bytes could be written now."""
        if self._file is None or self._file.is_relative_to(_IN_MEMORY):
            require_host_memory(nbytes, "A copy of the weights", _REMEDY)
        if self._file is not None and disk_lacks(self._file, nbytes):
            free = shutil.disk_usage(self._file).free
            raise self._no_room(f"it takes {nbytes:,} more bytes, and {free:,} are free")

    def reserve(self, start: int, stop: int) -> None:
        """Call before writing. A full disk is an error here, and SIGBUS on a write."""
        if self._file is not None and stop > start:
            try:
                with open(self._file, "r+b") as opened:
                    os.posix_fallocate(opened.fileno(), start, stop - start)
            except OSError as error:
                raise self._no_room(error) from error

    def release(self, start: int, stop: int) -> None:
        """Give back the whole pages in a range. What they hold afterwards is unspecified."""
        start, stop = start + -start % mmap.PAGESIZE, stop - stop % mmap.PAGESIZE
        if stop > start:
            self._advise("MADV_REMOVE" if self._file else "MADV_DONTNEED", start, stop - start)

    def _advise(self, advice: str, start: int, nbytes: int) -> None:
        with contextlib.suppress(AttributeError, OSError):  # not every system has each
            self._map.madvise(getattr(mmap, advice), start, nbytes)

    def _no_room(self, error: object) -> NoRoomError:
        return NoRoomError(
            f"A copy of the weights cannot be kept in {self._file or 'host memory'}: {error}."
            f" {_REMEDY}"
        )
