"""What a directory of versions holds, for a writer that must not list it at every send."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from qexport.versions import stored
from qexport.versions.stored import StoredVersion


class _Stamp(NamedTuple):
    inode: int
    links: int
    changed: int


class CachedListing:
    """It lists again only after someone else has changed the directory.

    A directory's times are too coarse to tell that alone. But most file systems count its folders
    among its links, and every entry is a folder. On the others it lists each time, and so it does
    while a folder may vanish that would make up for a new one.

    Attributes:
        hidden: The drafts and half-deleted entries that it saw when it last listed.
    """

    def __init__(self, root: Path) -> None:
        self.hidden: list[Path] = []
        self._root = root
        self._entries: list[StoredVersion] = []
        self._stamp: _Stamp | None = None

    def entries(self) -> list[StoredVersion]:
        """As `stored.scan`."""
        now = self._now()
        if now is None or now != self._stamp or now.links < 2 + max(1, len(self._entries)):
            self._entries, self.hidden = stored.scan_all(self._root, self._entries)
            self._stamp = None if self.hidden else now
        return self._entries

    @contextlib.contextmanager
    def changing(self, folders: int = 0, adds: StoredVersion | None = None) -> Iterator[None]:
        """Around a short change of the writer's own, which makes so many more `folders`."""
        entries, known, before = self._entries, self._stamp, self._now()
        self._stamp = None
        yield
        after = self._now()
        is_ours = before and after and before == known and after.links == before.links + folders
        if is_ours and all(oldest.path.exists() for oldest in entries[:1]):
            self._entries, self._stamp = [*entries, adds] if adds else entries, after

    def _now(self) -> _Stamp | None:
        try:
            descriptor = os.open(self._root, os.O_RDONLY)  # NFS asks its server only then
        except OSError:
            return None  # and the scan says why
        try:
            stat = os.fstat(descriptor)
        finally:
            os.close(descriptor)
        return _Stamp(stat.st_ino, stat.st_nlink, stat.st_ctime_ns)
