"""A lock between processes, in a folder that is left as it was."""

import contextlib
import errno
import functools
import logging
from collections.abc import Iterator
from pathlib import Path

import filelock

from qexport.errors import printable

log = logging.getLogger(__name__)

_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


@contextlib.contextmanager
def locked(file: Path, timeout: float, *, optional: bool = False) -> Iterator[None]:
    """Raises `OSError`, or its subclass `filelock.Timeout`. Any thread may leave it.

    Args:
        optional: Go on without it where the file system has no locks, as some shared ones do not.
    """
    with contextlib.ExitStack() as stack:
        try:
            # The trainer and the job that prunes its directory may be two users'.
            lock = filelock.FileLock(file, timeout=timeout, mode=0o666, thread_local=False)
            stack.enter_context(lock)
        except (OSError, NotImplementedError) as error:  # older filelock raises the latter
            number = error.errno if isinstance(error, OSError) else errno.ENOSYS
            if number not in _NO_LOCKS:
                raise
            if not optional:
                file.unlink(missing_ok=True)
                raise OSError(number, "it has no file locks") from error
            _warn(file.parent)
        stack.callback(_remove, file)
        yield


@functools.lru_cache(maxsize=64)
def _warn(folder: Path) -> None:
    log.warning("%s has no file locks, so other processes are not kept out.", printable(folder))


def _remove(file: Path) -> None:
    with contextlib.suppress(OSError):  # the work is done, and the next holder can use this file
        file.unlink()
