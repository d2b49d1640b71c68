"""One store for all of an engine's workers on a host."""

import contextlib
import fcntl
import os
import socket
import time
from collections.abc import Iterator
from pathlib import Path

import xxhash

from qexport.errors import TransferError
from qexport.transport.files import SHARED_MEMORY
from qexport.transport.tempdir import TempFolder
from qexport.wire.index import PlanIndex
from qexport.wire.plan import Plan
from qexport.worker.double_buffer import DoubleBuffer
from qexport.worker.host_copy import HostCopy

DIRECTORY_VARIABLE = "QEXPORT_STAGING_DIR"


class SharedHostCopy:
    """The first worker to open it becomes its keeper, and alone writes. The others map its file.

    Workers take each step of an update together, so none reads while the keeper writes.

    Args:
        name: The same for all workers of one engine, and for no other's.
        alone: The engine has one worker, so no file is needed.

    Attributes:
        host_copy: The keeper's.
    """

    def __init__(self, name: str, *, alone: bool, seconds: float) -> None:
        self.host_copy: HostCopy | None = None
        self._index: PlanIndex | None = None
        self._folder: Path | None = None
        self._kept: TempFolder | None = None
        root = os.environ.get(DIRECTORY_VARIABLE) or (None if alone else SHARED_MEMORY)
        if root is not None:
            self._meet(Path(root), name, seconds)

    def open(self, plan: Plan) -> bool:
        """Make room for versions of `plan`. False if that meant starting empty."""
        if self._index is not None and self._index.fits(plan):
            return True
        self.empty()
        if self._folder is None or self._kept is not None:
            self.host_copy = HostCopy(plan, self._file())
        self._index = self.host_copy.index if self.host_copy else PlanIndex(plan)
        return False

    def buffer(self) -> DoubleBuffer:
        """What the store holds now."""
        assert self._index is not None
        return (
            self.host_copy.buffer
            if self.host_copy
            else DoubleBuffer(self._index, self._file(), writer=False)
        )

    def empty(self) -> None:
        self.host_copy = self._index = None
        if self._kept is not None:
            (self._kept.path / "image").unlink(missing_ok=True)

    def _file(self) -> Path | None:
        return self._folder and self._folder / "image"

    def _meet(self, root: Path, name: str, seconds: float) -> None:
        marker = "depot-" + xxhash.xxh3_128_hexdigest(f"{socket.gethostname()} {name}".encode())
        try:
            root.mkdir(parents=True, exist_ok=True)
            with _locked(root, seconds):
                if found := next(root.glob(f"qexport-*/{marker}"), None):
                    self._folder = found.parent
                else:
                    kept = TempFolder(root)
                    os.close(kept.create(marker))
                    self._kept, self._folder = kept, kept.path
        except OSError as error:
            raise TransferError(
                f"The engine cannot keep a copy of its weights in {root}: {error.strerror}. Start"
                f" it with {DIRECTORY_VARIABLE} set to a local directory with room for them."
            ) from error


@contextlib.contextmanager
def _locked(directory: Path, seconds: float) -> Iterator[None]:
    """A lock on the directory itself, which leaves no file behind."""
    descriptor, deadline = os.open(directory, os.O_RDONLY), time.monotonic() + seconds
    try:
        while True:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.005)
        yield
    finally:
        os.close(descriptor)
