"""One host copy for all of an engine's workers on a host: where it is, and which of them writes."""

import os
import socket
from pathlib import Path

import xxhash

from qexport.errors import TransferError
from qexport.transport.lock import locked
from qexport.transport.shared_memory import SHARED_MEMORY
from qexport.transport.tempdir import TempFolder

DIRECTORY_VARIABLE = "QEXPORT_STAGING_DIR"


class CopyFolder:
    """The first worker to open it becomes its writer. The others map its files.

    Workers take each step of an update together, so none reads while the writer writes.

    Args:
        name: The same for all workers of one engine, and for no other's.
    """

    def __init__(self, root: Path, name: str, seconds: float) -> None:
        marker = "copy-" + xxhash.xxh3_128_hexdigest(f"{socket.gethostname()} {name}".encode())
        self._own: TempFolder | None = None
        try:
            root.mkdir(parents=True, exist_ok=True)
            with locked(root / f".qexport-{marker}.lock", seconds):
                if found := next(root.glob(f"qexport-*/{marker}"), None):
                    self.path = found.parent
                else:
                    self._own = TempFolder(root)
                    os.close(self._own.create(marker))
                    self.path = self._own.path
        except OSError as error:
            raise TransferError(
                f"The engine cannot keep a copy of its weights in {root}:"
                f" {error.strerror or 'its lock was not released'}. Start it with"
                f" {DIRECTORY_VARIABLE} set to a local directory with file locks and room for them."
            ) from error

    @property
    def is_writer(self) -> bool:
        return self._own is not None


def open_folder(name: str, seconds: float, *, alone: bool) -> CopyFolder | None:
    """`None` for a worker that is `alone` in its engine, and so can use its own memory."""
    root = os.environ.get(DIRECTORY_VARIABLE) or (None if alone else SHARED_MEMORY)
    return None if root is None else CopyFolder(Path(root), name, seconds)
