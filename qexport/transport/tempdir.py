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
import weakref
from pathlib import Path

from qexport.errors import TransferError

FOLDER_NAME = re.compile(r"qexport-[0-9a-f]{8}-[0-9a-f]{16}")
_LOCK = "lock"


class TempFolder:
    """A folder under `root` that only this user can enter.

    A shell waits on a pipe from this process and removes the folder when the pipe closes, which
    covers SIGKILL. If the shell dies too, the next folder made here sweeps this one away.
    """

    def __init__(self, root: Path) -> None:
        prefix = f"qexport-{hashlib.sha256(socket.gethostname().encode()).hexdigest()[:8]}-"
        self.path = root.resolve() / (prefix + secrets.token_hex(8))
        try:
            root.mkdir(parents=True, exist_ok=True)
            _sweep(root, prefix)
            self.path.mkdir(mode=0o700)
            # The lock gets its name only once it is held, or a sweep could take it first.
            lock = self.create("unlocked")
            with contextlib.suppress(OSError):  # some shared file systems have no locks
                fcntl.flock(lock, fcntl.LOCK_EX)
            (self.path / "unlocked").rename(self.path / _LOCK)
        except OSError as error:
            raise TransferError(f"Cannot make a temporary folder in {root}: {error}") from error
        cleaner = subprocess.Popen(
            ["/bin/sh", "-c", 'trap "" HUP INT TERM; read _; rm -rf -- "$0"', self.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self.close = weakref.finalize(self, _remove, os.getpid(), self.path, lock, cleaner)

    def create(self, name: str) -> int:
        """A descriptor for a new file that only this user can open."""
        return os.open(self.path / name, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)


def _remove(owner: int, path: Path, lock: int, cleaner: "subprocess.Popen[bytes]") -> None:
    if os.getpid() != owner:  # a forked data loader must leave its parent's folder alone
        return
    os.close(lock)
    shutil.rmtree(path, ignore_errors=True)
    cleaner.kill()
    cleaner.communicate()


def _sweep(root: Path, prefix: str) -> None:
    """Remove the folders of dead processes. Locks are trusted only within one host."""
    for folder in root.glob(f"{prefix}*"):
        if FOLDER_NAME.fullmatch(folder.name) and not folder.is_symlink():
            with contextlib.suppress(OSError), open(folder / _LOCK, "r+b") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder)
