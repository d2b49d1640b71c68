"""What a trainer leaves for an SGLang server if it dies, and how the next one finds it."""

import contextlib
import fcntl
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from qexport.engines.hosts import server_key
from qexport.errors import TransferError
from qexport.transport.shared_memory import SHARED_MEMORY


def _prefix(server: str) -> str:
    return f"qexport.sglang-{server_key(server)[:16]}-"


class Links:
    """Names in /dev/shm under which one server maps buckets. Each lasts for one request.

    A name that a scheduler cannot open ends it. So one whose request was not answered stays, even
    if the trainer dies, until that server has answered a later request.
    """

    def __init__(self, server: str) -> None:
        self._prefix = _prefix(server)
        self.unanswered: list[Path] = []

    def add(self, segment: Path) -> str:
        # torch finds a mapping that is still alive by its name, so no other memory ever gets it.
        link = SHARED_MEMORY / f"{self._prefix}{segment.parent.name[-16:]}-{segment.name}"
        if link not in self.unanswered:
            self.unanswered.append(link)
        try:
            with contextlib.suppress(FileExistsError):
                link.hardlink_to(segment)
        except OSError as error:
            raise TransferError(
                f"Cannot link {segment} as {link}: {error.strerror}."
                ' Connect with transport="broadcast".'
            ) from error
        return f"/{link.name}"

    def remove(self) -> None:
        while self.unanswered:
            self.unanswered.pop().unlink(missing_ok=True)

    def sweep(self) -> None:
        """Those of any trainer. Call under the lease, once the schedulers have answered."""
        self.unanswered.clear()
        for link in SHARED_MEMORY.glob(f"{self._prefix}*"):
            with contextlib.suppress(OSError):
                link.unlink()


class GroupRecord:
    """A file that is named after the trainer's group, and locked while the trainer lives.

    SGLang keeps a group until it is asked by name to destroy it, and does not tell the names.
    """

    def __init__(self, server: str) -> None:
        self._prefix = _prefix(server)
        self._held: BinaryIO | None = None

    def add(self, group: str) -> None:
        self.abandon()
        with contextlib.suppress(OSError):  # then this one group may stay
            self._held = self._path(group).open("xb")
            fcntl.flock(self._held, fcntl.LOCK_EX)

    def remove(self, group: str) -> None:
        with contextlib.suppress(OSError):
            self._path(group).unlink()

    def abandon(self) -> None:
        """If the record is still there, it is left to the next trainer."""
        held, self._held = self._held, None
        if held is not None:
            held.close()

    def sweep(self, destroy: Callable[[str], object]) -> None:
        for path in self._path("").parent.glob(f"{self._prefix}*"):
            try:
                with path.open("rb") as file:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError:
                continue
            destroy(path.name.removeprefix(self._prefix))

    def _path(self, group: str) -> Path:
        return Path(tempfile.gettempdir(), f"{self._prefix}{group}")
