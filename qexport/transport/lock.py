"""A lock between processes, in a folder that is left as it was."""

import contextlib
import errno
import logging
from collections.abc import Iterator
from pathlib import Path

import filelock

log = logging.getLogger(__name__)

_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


@contextlib.contextmanager
def locked(file: Path, timeout: float, *, optional: bool = False) -> Iterator[None]:
    """Raises `OSError`, or its subclass `TimeoutError`.

    Args:
        optional: Go on without it where the file system has no locks, as some shared ones do not.
    """
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(filelock.FileLock(file, timeout=timeout))
        except (OSError, NotImplementedError) as error:  # older filelock raises the latter
            number = error.errno if isinstance(error, OSError) else errno.ENOSYS
            if number not in _NO_LOCKS:
                raise
            if not optional:
                file.unlink(missing_ok=True)
                raise OSError(number, "it has no file locks") from error
            log.warning("%s has no file locks, so other processes are not kept out.", file.parent)
        stack.callback(file.unlink, missing_ok=True)
        yield
