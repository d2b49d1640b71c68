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
def locked(file: Path, timeout: float) -> Iterator[None]:
    """Raises `OSError`, or its subclass `TimeoutError`. Some shared file systems have no locks."""
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(filelock.FileLock(file, timeout=timeout))
        except (OSError, NotImplementedError) as error:
            if isinstance(error, OSError) and error.errno not in _NO_LOCKS:
                raise
            log.warning("%s has no file locks, so other processes are not kept out.", file.parent)
        stack.callback(file.unlink, missing_ok=True)
        yield
