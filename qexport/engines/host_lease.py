"""One update at a time among a user's trainers on one host, for an engine that keeps no lease."""

import contextlib
import fcntl
import functools
import logging
import os
import socket
import tempfile
import weakref
from pathlib import Path
from typing import BinaryIO

import pydantic

from qexport.engines.hosts import server_key
from qexport.engines.lease import this_trainer
from qexport.wire.messages import Holder
from qexport.worker.lease import LeaseHeldError

log = logging.getLogger(__name__)

_LONGEST_RECORD = 4096
_FILES: weakref.WeakSet[BinaryIO] = weakref.WeakSet()


class HostLease:
    """A lock on a temporary file that names its holder. It ends with its process, and no sooner.

    Args:
        name: A server's URL. Any other name counts within this process only.
    """

    token: int | None = None
    lost = False

    def __init__(self, name: str) -> None:
        self._name = name
        self._held: tuple[Path, BinaryIO] | None = None

    def claim(self, version: int | None) -> None:
        self.release()
        try:
            path = Path(tempfile.gettempdir(), f".qexport-lease-{_key(self._name)}")
            while self._held is None:
                self._lock(path, this_trainer(version))
        except OSError as error:
            _warn(self._name, str(error))

    def confirm(self) -> None:
        """Nobody can take it away."""

    def release(self) -> None:
        held, self._held = self._held, None
        if held is not None and not held[1].closed:  # as it is in a forked child
            path, file = held
            with file, contextlib.suppress(OSError):
                path.unlink(missing_ok=True)

    def _lock(self, path: Path, holder: Holder) -> None:
        with contextlib.ExitStack() as stack:
            flags = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
            file = stack.enter_context(open(os.open(path, flags, 0o600), "r+b", buffering=0))
            _FILES.add(file)
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise LeaseHeldError(_holder_of(file), "One that ends frees it at once.") from None
            if not _is_at(path, file):  # its holder has just released it
                return
            self._held = path, file
            stack.pop_all()
        with contextlib.suppress(OSError):  # on a full disk, a rival is refused without a name
            file.truncate()
            file.write(holder.model_dump_json().encode())


def _close_inherited() -> None:
    """A forked child shares the locks, and would keep them after its trainer is killed."""
    for file in _FILES:
        file.close()


os.register_at_fork(after_in_child=_close_inherited)


@functools.lru_cache(maxsize=64)
def _warn(name: str, error: str) -> None:
    log.warning("Other trainers are not kept from %s: %s", name, error)


def _is_at(path: Path, file: BinaryIO) -> bool:
    """The count of links would not tell: NFS renames an open file in place of removing it."""
    try:
        return os.path.samestat(path.stat(), os.fstat(file.fileno()))
    except FileNotFoundError:
        return False


def _holder_of(file: BinaryIO) -> str:
    try:
        return str(Holder.model_validate_json(file.read(_LONGEST_RECORD)))
    except pydantic.ValidationError:  # it is about to write
        return "Another trainer on this host"


def _key(name: str) -> str:
    return server_key(name, socket.gethostname(), None if "://" in name else os.getpid())[:32]
