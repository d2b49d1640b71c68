"""Checkpoints for SGLang to load from disk."""

import contextlib
import itertools
import shutil
from collections.abc import Iterator
from pathlib import Path

from safetensors import SafetensorError

from qexport.errors import TransferError
from qexport.transport.tempdir import TempFolder
from qexport.wire.bucket import Bucket
from qexport.wire.checkpoint import ShardWriter
from qexport.wire.plan import Plan


class Checkpoints:
    """One is written at a time. The last one loaded stays, since SGLang rolls back to it."""

    def __init__(self, root: Path) -> None:
        self._folder = TempFolder(root)
        self._numbers = itertools.count(1)
        self._kept: ShardWriter | None = None
        self._open: ShardWriter | None = None

    def start(self, plan: Plan) -> None:
        self.discard()
        self._open = ShardWriter(self._folder.path / str(next(self._numbers)), plan)
        with self._writing() as writer:
            writer.folder.mkdir()

    def add(self, bucket: Bucket) -> None:
        with self._writing() as writer:
            writer.add(bucket)

    def finish(self) -> Path:
        with self._writing() as writer:
            writer.finish()
        return writer.folder

    def keep(self) -> None:
        self._kept, self._open = self._open, self._kept
        self.discard()

    def discard(self) -> None:
        if self._open is not None:
            shutil.rmtree(self._open.folder, ignore_errors=True)
            self._open = None

    def close(self) -> None:
        self._folder.close()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[ShardWriter]:
        assert self._open is not None
        try:
            yield self._open
        except (OSError, SafetensorError) as error:
            raise TransferError(f"Cannot write to {self._open.folder}: {error}") from error
