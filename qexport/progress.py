"""Lets a caller watch buckets being filled, without a parameter on every call in between."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar

_watcher: ContextVar[Callable[[int, int], object] | None] = ContextVar("watcher", default=None)


@contextlib.contextmanager
def watching(watcher: Callable[[int, int], object]) -> Iterator[None]:
    """`watcher` gets the bytes done and the bytes in all."""
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)


def report(done: int, total: int) -> None:
    if (watcher := _watcher.get()) is not None:
        watcher(done, total)
