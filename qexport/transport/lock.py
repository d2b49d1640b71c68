"""A lock between processes, in a folder that is left as it was."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import filelock


@contextlib.contextmanager
def locked(file: Path, timeout: float) -> Iterator[None]:
    """Raises `OSError`, or its subclass `TimeoutError`."""
    with filelock.FileLock(file, timeout=timeout):
        try:
            yield
        finally:
            file.unlink(missing_ok=True)
