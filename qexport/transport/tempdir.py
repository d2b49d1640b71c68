"""A private folder that goes away with the process that made it, however that process ends."""

import contextlib
import fcntl
import hashlib
import os
import re
import secrets
import shutil
import socket
import subprocess
import time
import weakref
from pathlib import Path

from qexport.errors import TransferError

FOLDER_NAME = re.compile(r"qexport-[0-9a-f]{8}-[0-9a-f]{16}")
RESERVED = "reserved"
"""A file that only holds room, during one update."""
_LOCK = "lock"
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_ABANDONED_SECONDS = 24 * 3600


class TempFolder:
    """A folder under `root` that only this user can enter.

    A shell waits on a pipe from this process and removes the folder when the pipe closes, which
    covers SIGKILL. If the shell dies too, the next folder made here sweeps this one away.

    Args:
        shared: Other hosts leave buckets under `root` too, and may never come back for them.
    """

    def __init__(self, root: Path, *, shared: bool = False) -> None:
        prefix = f"qexport-{hashlib.sha256(socket.gethostname().encode()).hexdigest()[:8]}-"
        self.path = root.resolve() / (prefix + secrets.token_hex(8))
        cleaner = subprocess.Popen(
            ["/bin/sh", "-c", 'trap "" HUP INT TERM; read _; rm -rf -- "$0"', self.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        locks: list[int] = []
        self.close = weakref.finalize(self, _remove, os.getpid(), self.path, locks, cleaner)
        try:
            root.mkdir(parents=True, exist_ok=True)
            _sweep(root, prefix, shared)
            self.path.mkdir(mode=0o700)
            # The lock gets its name only once it is held, or a sweep could take it first.
            locks.append(self.create("unlocked"))
            with contextlib.suppress(OSError):  # some shared file systems have no locks
                fcntl.flock(locks[0], fcntl.LOCK_EX)
                os.write(locks[0], _mount(locks[0]))
            (self.path / "unlocked").rename(self.path / _LOCK)
        except OSError as error:
            self.close()
            raise TransferError(f"Cannot make a temporary folder in {root}: {error}") from error

    def create(self, name: str) -> int:
        """A descriptor for a new file that only this user can open."""
        return os.open(self.path / name, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)


def _remove(owner: int, path: Path, locks: list[int], cleaner: "subprocess.Popen[bytes]") -> None:
    if os.getpid() != owner:  # a forked data loader must leave its parent's folder alone
        return
    for lock in locks:
        os.close(lock)
    shutil.rmtree(path, ignore_errors=True)
    cleaner.kill()
    cleaner.communicate()


def _mount(lock: int) -> bytes:
    """The same in all containers that see each other's locks, whatever their host names."""
    kernel = _BOOT_ID.read_text() if _BOOT_ID.exists() else socket.gethostname()
    return f"{kernel} {os.fstat(lock).st_dev}".encode()


def _sweep(root: Path, prefix: str, shared: bool) -> None:
    """Remove the folders of dead processes. Locks are trusted only within one mount."""
    for folder in root.glob("qexport-*"):
        if FOLDER_NAME.fullmatch(folder.name) and not folder.is_symlink():
            with contextlib.suppress(OSError), open(folder / _LOCK, "r+b") as lock:
                if folder.name.startswith(prefix) or lock.read(100) == _mount(lock.fileno()):
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(folder)
                elif shared:
                    _remove_old_buckets(folder)


def _remove_old_buckets(folder: Path) -> None:
    """Of another host, whose process may be alive. If it is, it needs a bucket for one request."""
    if time.time() - folder.stat().st_mtime > _ABANDONED_SECONDS:
        for file in (folder / RESERVED, *folder.glob("bucket-*")):
            file.unlink(missing_ok=True)
