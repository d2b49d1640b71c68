"""One update at a time among a user's trainers on one host, for an engine that keeps no lease."""

import contextlib
import fcntl
import hashlib
import logging
import os
import socket
import tempfile
from pathlib import Path
from typing import BinaryIO

import pydantic

from qexport.engines.lease import this_trainer
from qexport.wire.messages import Holder
from qexport.worker.lease import LeaseHeldError

log = logging.getLogger(__name__)

_LONGEST_RECORD = 4096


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
            log.warning("Other trainers are not kept from %s: %s", self._name, error)

    def confirm(self) -> None:
        """Nobody can take it away."""

    def release(self) -> None:
        held, self._held = self._held, None
        if held is not None:
            path, file = held
            with file, contextlib.suppress(OSError):
                path.unlink(missing_ok=True)  # so a child that was forked meanwhile locks nothing

    def _lock(self, path: Path, holder: Holder) -> None:
        with contextlib.ExitStack() as stack:
            flags = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
            file = stack.enter_context(open(os.open(path, flags, 0o600), "r+b", buffering=0))
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise LeaseHeldError(_holder_of(file), "One that ends frees it at once.") from None
            if not os.fstat(file.fileno()).st_nlink:  # its holder has just released it
                return
            self._held = path, file
            stack.pop_all()
        with contextlib.suppress(OSError):  # on a full disk, a rival is refused without a name
            file.truncate()
            file.write(holder.model_dump_json().encode())


def _holder_of(file: BinaryIO) -> str:
    try:
        return str(Holder.model_validate_json(file.read(_LONGEST_RECORD)))
    except pydantic.ValidationError:  # it is about to write
        return "Another trainer on this host"


def _key(name: str) -> str:
    """Containers may share a temporary folder, and each mean another server by one URL."""
    scope = [socket.gethostname(), os.getuid(), None if "://" in name else os.getpid()]
    with contextlib.suppress(OSError):
        scope.append(Path("/proc/self/ns/net").stat().st_ino)
    name = name.replace("://localhost:", "://127.0.0.1:")
    return hashlib.sha256(repr([scope, name]).encode()).hexdigest()[:32]
