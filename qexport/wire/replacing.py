"""Puts a new export into a folder, so that no loader finds a mix of it and the earlier one.

A folder that exists is never renamed: it may be a mount point, and has permissions and files that
are not qexport's. Its files are replaced one by one, while its index names a shard that no loader
can read.
"""

import contextlib
import glob
import logging
import os
import secrets
import stat
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from qexport.errors import printable
from qexport.transport.lock import locked
from qexport.wire import adapter, disk, ownership
from qexport.wire.disk import TokenizerFiles
from qexport.wire.ownership import ANY, LOCK_FILE, PURPOSE, UNKNOWN, Journal, Treatment, Written
from qexport.wire.plan import Plan
from qexport.wire.saved_files import (
    HASHES_FILE,
    INDEX_FILE,
    JOURNAL_FILE,
    SHARDS,
    VERSION_FILE,
    FileHashes,
    config_files,
    is_weights,
    json_bytes,
)

log = logging.getLogger(__name__)

UNFINISHED_FILE = "unfinished-save.safetensors"
SET_ASIDE_FOLDER = "qexport/replaced"

_UNFINISHED = {
    UNFINISHED_FILE: b"A save to this folder was cut short, or is under way. Save again.\n",
    INDEX_FILE: json_bytes({"metadata": {}, "weight_map": {"unfinished": UNFINISHED_FILE}}),
}


@contextlib.contextmanager
def drafting(
    target: Path, plan: Plan, files: TokenizerFiles, timeout: float, inherit: bool = False
) -> Iterator["ExportDraft"]:
    """It has the config and `files`, and takes the weights. It then becomes `target`.

    Another save to `target` waits meanwhile. Raises `OSError`.

    Args:
        inherit: The earlier export's tokenizer files are this one's too.
    """
    files = {**files, **config_files(plan)}
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        with locked(target.with_name(f".{target.name}{LOCK_FILE}"), timeout, optional=True):
            if not target.exists():
                with _beside(target) as folder:
                    draft = ExportDraft(folder, files)
                    yield draft
                    disk.write_files(folder, {HASHES_FILE: _listed(draft.hashes())})
                    folder.rename(target)
                return
    with locked(target / LOCK_FILE, timeout, optional=True), _inside(target) as work:
        replacement = _Replacement(target, work, plan, files, inherit)
        yield replacement
        replacement.finish()


@contextlib.contextmanager
def _beside(target: Path) -> Iterator[Path]:
    for left in target.parent.glob(f".{glob.escape(target.name)}.{'[0-9a-f]' * 8}.partial"):
        with contextlib.suppress(OSError):  # as `disk.sweep`, under a name that is found again
            disk.delete(left.rename(_partial(target)))
    draft = _partial(target)
    try:
        draft.mkdir()
        yield draft
    finally:
        disk.delete(draft)


def _partial(target: Path) -> Path:
    return target.with_name(f".{target.name}.{secrets.token_hex(4)}.partial")


@contextlib.contextmanager
def _inside(target: Path) -> Iterator[Path]:
    disk.sweep(target.glob(disk.hidden_pattern(PURPOSE)), PURPOSE)
    work = target / disk.hidden_name(PURPOSE)
    try:
        work.mkdir(0o700)  # the files get their permissions only at the end
        yield work
    finally:
        disk.delete(work)


def _listed(hashes: dict[str, str]) -> bytes:
    files = {name: it for name, it in sorted(hashes.items()) if name != VERSION_FILE}
    return json_bytes(FileHashes(files=files).model_dump())


class ExportDraft:
    """An export being written, under a hidden name."""

    def __init__(self, folder: Path, files: TokenizerFiles) -> None:
        self.folder, self._hash_of = folder, disk.HashCache()
        disk.write_files(folder, files)

    def added(self, shard: Path) -> None:
        """Hashes it while it is still in the page cache."""
        self._hash_of(shard)

    def hashes(self) -> dict[str, str]:
        return {name: self._hash_of(self.folder / name) for name in disk.names_in(self.folder)}


class _Replacement(ExportDraft):
    """Making one refuses what can be known before the weights are written."""

    def __init__(
        self, target: Path, work: Path, plan: Plan, files: TokenizerFiles, inherit: bool
    ) -> None:
        self._work, self._target = work, target
        self._is_adapter = plan.is_adapter
        self._written, inferred_from = ownership.written_in(target)
        ownership.require_same_kind(target, self._written, plan)
        users = ownership.users_among(target, self._written, files)
        super().__init__(work / "new", {name: files[name] for name in files if name not in users})
        self._earlier = sorted(it for it in target.glob(SHARDS) if it.name in self._written)
        self._unread = (it for it in self._earlier if ANY not in self._written[it.name])
        new = self.hashes()
        self._inherited = self._tokenizer_hashes(new) if inherit else {}
        self._inherited |= {
            name: min(self._written[name]) for name in users if name in self._written
        }
        if inferred_from is not None:
            plans = inferred_from, plan
            self._written = ownership.without_added(target, self._written, plans, new)
        self._treatments(new, weights=False)

    def added(self, shard: Path) -> None:
        """Its share of `finish`, for which the other ranks wait no longer than for a shard."""
        super().added(shard)
        disk.sync(shard)
        if earlier := next(self._unread, None):
            self._hash_of(earlier)

    def finish(self) -> None:
        target, work = self._target, self._work
        new = self.hashes()
        treatments = self._treatments(new, weights=True)
        moving = [name for name in new if treatments[name] is not Treatment.KEEP]
        self._prepare(new, moving)
        last = adapter.WEIGHTS_FILE if self._is_adapter else INDEX_FILE

        os.replace(work / JOURNAL_FILE, target / JOURNAL_FILE)
        disk.sync((target / JOURNAL_FILE).parent)
        self._close(last, treatments.pop(last))
        disk.sync(target)
        treatments.pop(UNFINISHED_FILE, None)
        for name, treatment in treatments.items():
            if treatment is Treatment.KEEP:
                log.warning("%s was edited, so it is left as it is.", printable(target / name))
            elif treatment is Treatment.SET_ASIDE:
                self._set_aside(name)
            elif name not in new:
                (target / name).unlink(missing_ok=True)
        # The hashes after the rest, so that a reader who has the new ones finds no old file.
        for name in (*(it for it in moving if it != last), HASHES_FILE):
            os.replace(self.folder / name, target / name)
        disk.sync(*{(target / name).parent for name in moving})
        os.replace(self.folder / last, target / last)
        (target / UNFINISHED_FILE).unlink(missing_ok=True)
        disk.sync(target)
        (target / JOURNAL_FILE).unlink()

    def _tokenizer_hashes(self, new: dict[str, str]) -> dict[str, str]:
        found = {}
        for name, hashes in self._written.items():
            path = self._target / name
            if name not in new and not is_weights(name) and ANY not in hashes and path.is_file():
                now = disk.hash_of(path)
                found[name] = now if hashes & {now, UNKNOWN} else min(hashes)
        return found

    def _treatments(self, new: dict[str, str], *, weights: bool) -> dict[str, Treatment]:
        ownership.require_own_weights(self._target, self._written)
        return {
            name: ownership.judge(
                self._target,
                name,
                self._written,
                self.folder / name if name in new else None,
                self._hash_of,
            )
            for name in sorted({*self._written, *new} - self._inherited.keys())
            if weights or not is_weights(name)
        }

    def _prepare(self, new: dict[str, str], moving: list[str]) -> None:
        """All that takes room, so that a full disk leaves the earlier export as it is."""
        target, work = self._target, self._work
        unfinished = {} if self._is_adapter else _UNFINISHED
        both: Written = {name: set(hashes) for name, hashes in self._written.items()}
        for name, it in (*new.items(), *((n, disk.hash_of(it)) for n, it in unfinished.items())):
            both.setdefault(name, set()).add(it)
        journal = Journal(files={name: sorted(hashes) for name, hashes in both.items()})
        disk.write_files(work, {**unfinished, JOURNAL_FILE: json_bytes(journal.model_dump())})
        disk.write_files(self.folder, {HASHES_FILE: _listed(new | self._inherited)})
        disk.sync(*(path for path in work.rglob("*") if path.is_file()))
        for name in (*moving, HASHES_FILE):
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            earlier = (
                self._earlier[0] if self._earlier and fnmatchcase(name, SHARDS) else target / name
            )
            _copy_permissions(earlier, self.folder / name)
        if unfinished:
            _copy_permissions(target / INDEX_FILE, work / INDEX_FILE)

    def _close(self, last: str, treatment: Treatment) -> None:
        """From here until `last` is back, every loader refuses the folder."""
        target, work = self._target, self._work
        if not self._is_adapter:  # first, since some loaders take every shard if there is no index
            os.replace(work / UNFINISHED_FILE, target / UNFINISHED_FILE)
        if treatment is Treatment.SET_ASIDE:
            self._set_aside(last)
        if self._is_adapter:
            (target / last).unlink(missing_ok=True)
        else:
            os.replace(work / last, target / last)

    def _set_aside(self, name: str) -> None:
        path = self._target / name
        place = self._target / SET_ASIDE_FOLDER / f"{path.name}.{disk.hash_of(path)[:16]}"
        place.parent.mkdir(exist_ok=True)
        os.replace(path, place)
        log.warning(
            "%s is damaged, or may not be what qexport wrote. It was moved to %s.",
            printable(path),
            printable(place),
        )


def _copy_permissions(earlier: Path, new: Path) -> None:
    """As far as this user and this file system allow."""
    with contextlib.suppress(OSError):
        had = earlier.stat()
        new.chmod(stat.S_IMODE(had.st_mode))
        os.chown(new, -1, had.st_gid)
        os.chown(new, had.st_uid, -1)
