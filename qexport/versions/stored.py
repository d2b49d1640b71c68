"""The files of a version directory. docs/deltas.md describes them."""

import contextlib
import errno
import json
import os
import re
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import numpy as np
import pydantic

from qexport.arguments import DEFAULT_TIMEOUT
from qexport.errors import InputError
from qexport.transport.lock import locked
from qexport.wire import disk
from qexport.wire.disk import Hash, RelativeName, TokenizerFiles
from qexport.wire.index import Bytes, PlanIndex
from qexport.wire.plan import Plan
from qexport.wire.sender import Held
from qexport.wire.versioned import OtherVersionError, UnreadableError, read_versioned

FORMAT_VERSION = 1
MANIFEST, DATA, PLAN, FILES = "manifest.json", "data.bin", "plan.json", "files"
SENDING, PRUNING = "sending", "pruning"
LARGEST_VERSION = 2**64 - 1
NO_ROOM = (errno.ENOSPC, errno.EDQUOT)

_NAME = re.compile(r"([0-9]{8,20})-v([0-9]{1,20})\.(snapshot|delta)")
_HIDDEN = re.compile(rf"\.({SENDING}|{PRUNING})-[0-9a-f]{{16}}")
_RECORD = struct.Struct("<IIQ")  # a whole bucket's groups from and to, or zeros for a patch; bytes


class Manifest(pydantic.BaseModel, strict=True):
    """The first release wrote neither of the last two fields, and ignores them.

    Attributes:
        hash: Of the version's weights, which covers `DATA`.
        files: The names in `FILES`, but for those in a folder there.
        file_hashes: Of `PLAN`, and of everything under `FILES`, by its path in the entry.
    """

    format_version: int = FORMAT_VERSION
    version: int
    hash: Hash
    base_version: int | None = None
    base_hash: Hash | None = None
    files: list[Annotated[str, pydantic.Field(pattern=r"^[^/\\.\x00][^/\\\x00]*$")]] = []
    file_hashes: dict[RelativeName, Hash] | None = None
    data_size: int | None = None

    @property
    def held(self) -> Held:
        return Held(self.version, self.hash)

    @property
    def file_names(self) -> list[str]:
        hashed = (name for name in self.file_hashes or () if name != PLAN)
        return sorted({*self.files, *(name.removeprefix(f"{FILES}/") for name in hashed)})


@dataclass(frozen=True, slots=True)
class StoredVersion:
    """One version in a directory.

    Attributes:
        number: Counts the updates written. A delta's base is the entry numbered one less.
        snapshot: It is complete in itself.
    """

    number: int
    version: int
    snapshot: bool
    path: Path

    @classmethod
    def at(cls, root: Path, number: int, version: int, *, snapshot: bool) -> "StoredVersion":
        name = f"{number:08}-v{version}.{'snapshot' if snapshot else 'delta'}"
        return cls(number, version, snapshot, root / name)

    @property
    def nbytes(self) -> int:
        """The size of its weights or changes on disk."""
        with self.reading():
            return (self.path / DATA).stat().st_size

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            raise self.damaged(error) from None

    def damaged(self, cause: object) -> InputError:
        return InputError(
            f"{self.path} is damaged or incomplete: {str(cause).rstrip('.')}. Copy it again, or"
            " send a full update to start a new snapshot."
        )

    def manifest(self) -> Manifest:
        with self.reading():
            text = disk.read_listing(self.path / MANIFEST)
        try:
            manifest = read_versioned(text, Manifest.model_validate, FORMAT_VERSION)
        except OtherVersionError as error:
            raise InputError(
                f"{self.path / MANIFEST} {error}. Use the qexport release that wrote it."
            ) from None
        except UnreadableError as error:
            raise self.damaged(f"{MANIFEST} {error}") from None
        if manifest.version != self.version:
            raise self.damaged(f"its {MANIFEST} is that of version {manifest.version}")
        return manifest

    def plan(self) -> Plan:
        text = self._read(PLAN, self.manifest())
        try:
            return Plan.from_json(text)
        except InputError as error:
            raise self.damaged(error) from None

    def files(self) -> dict[str, bytes]:
        manifest = self.manifest()
        return {name: self._read(f"{FILES}/{name}", manifest) for name in manifest.file_names}

    def check(self) -> None:
        """Refuse one that is damaged, as far as that shows without reading its weights."""
        manifest = self.manifest()
        if manifest.data_size not in (None, self.nbytes):
            raise self.damaged(f"{DATA} does not have the size that it was written with")
        if self.snapshot:
            self._read(PLAN, manifest)
            self.files()

    def records(self, index: PlanIndex) -> Iterator[tuple[range | None, Bytes]]:
        """Each whole bucket with its groups, and each patch with `None`."""
        with self.reading(), open(self.path / DATA, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            while head := file.read(_RECORD.size):
                first, last, nbytes = _RECORD.unpack(head.ljust(_RECORD.size))
                if nbytes > size - file.tell():
                    raise ValueError(f"{DATA} is cut short")
                whole = first < last <= index.groups
                if not (
                    nbytes == index.bounds[last] - index.bounds[first]
                    if whole
                    else first == last == 0
                ):
                    raise ValueError(f"{DATA} has a record that does not fit the plan")
                data = np.empty(nbytes, np.uint8)
                file.readinto(data.data)
                yield range(first, last) if whole else None, data

    def _read(self, name: str, manifest: Manifest) -> bytes:
        with self.reading():
            content = (self.path / name).read_bytes()
        if manifest.file_hashes is not None:
            if disk.hash_of(content) != manifest.file_hashes.get(name):
                raise self.damaged(f"{name} does not have the hash that it was written with")
        elif name.endswith(".json"):
            try:
                json.loads(content)
            except (ValueError, RecursionError) as error:
                raise self.damaged(f"{name} is not valid JSON: {error}") from None
        return content


def scan(root: Path) -> list[StoredVersion]:
    """Oldest first. Where a version is there as a snapshot and as a delta, the snapshot is last."""
    return scan_all(root, ())[0]


def scan_all(root: Path, known: Iterable[StoredVersion]) -> tuple[list[StoredVersion], list[Path]]:
    """The entries, and the hidden folders of writers and pruners.

    Args:
        known: From an earlier scan, which saves most of the work.
    """
    by_name, found, hidden = {entry.path.name: entry for entry in known}, [], []
    try:
        with os.scandir(root) as items:
            for item in items:
                if entry := by_name.get(item.name):
                    found.append(entry)
                elif (it := _NAME.fullmatch(item.name)) and item.is_dir():
                    is_snapshot = it[3] == "snapshot"
                    found.append(StoredVersion(int(it[1]), int(it[2]), is_snapshot, root / it[0]))
                elif _HIDDEN.fullmatch(item.name):
                    hidden.append(root / item.name)
    except OSError as error:
        raise InputError(f"The versions in {root} cannot be listed: {error.strerror}.") from None
    return sorted(found, key=lambda entry: (entry.number, entry.snapshot, entry.version)), hidden


def chain(entries: list[StoredVersion], last: StoredVersion) -> list[StoredVersion]:
    """`last` and the entries before it, back to a snapshot or to the first gap. Oldest first."""
    found = [last]
    for entry in reversed(entries):
        if found[-1].snapshot:
            break
        if entry.number == found[-1].number - 1:
            found.append(entry)
    return found[::-1]


def renaming(
    root: Path, timeout: float = DEFAULT_TIMEOUT
) -> contextlib.AbstractContextManager[None]:
    """The lock under which entries appear and vanish. It is held for no long work."""
    return locked(root / ".renaming.lock", timeout, optional=True)


def how_to_make_room(entries: list[StoredVersion]) -> str:
    """Pruning needs none only if the oldest version that it keeps is a snapshot."""
    last = chain(entries, entries[-1]) if entries else []
    if last and last[0].snapshot and entries[0].number < last[0].number:
        return (
            f"Prune with keep={len(last)}, which needs no room: it deletes the versions before the"
            " last snapshot."
        )
    return (
        "Free some room on that disk. Pruning would first need room for another snapshot, unless"
        " the directory has several, as with snapshot_every."
    )


class Draft:
    """An entry being written, under a hidden name. It raises `OSError`."""

    def __init__(self, root: Path, purpose: str) -> None:
        self._folder = root / disk.hidden_name(purpose)
        self._hashes: dict[str, str] = {}
        self._folder.mkdir()

    def add(self, groups: range | None, data: Bytes) -> None:
        """A whole bucket with its groups, or a patch."""
        groups = groups or range(0)
        with open(self._folder / DATA, "ab") as file:
            file.write(_RECORD.pack(groups.start, groups.stop, len(data)))
            file.write(data.data)

    def describe(self, plan: Plan, files: TokenizerFiles) -> None:
        """What a snapshot needs to become a checkpoint."""
        (self._folder / FILES).mkdir()
        contents = {f"{FILES}/{name}": it for name, it in files.items()}
        contents[PLAN] = plan.to_json().encode()
        disk.write_files(self._folder, contents)
        self._hashes = {name: disk.hash_of(self._folder / name) for name in sorted(contents)}

    def seal(self, held: Held, base: Held | None = None) -> None:
        """Make it durable, so that a power cut cannot leave a visible entry without its data."""
        fields = {
            "version": held.version,
            "hash": held.hash,
            "base_version": base and base.version,
            "base_hash": base and base.hash,
            "files": [Path(name).name for name in self._hashes if name.count("/") == 1],
            "file_hashes": self._hashes,
            "data_size": (self._folder / DATA).stat().st_size,
        }
        text = Manifest.model_validate(fields).model_dump_json(indent=2) + "\n"
        (self._folder / MANIFEST).write_text(text, "utf-8")
        disk.sync(*self._folder.rglob("*"), self._folder)

    def publish(self, entry: StoredVersion) -> None:
        self._folder.rename(entry.path)

    def discard(self) -> None:
        disk.delete(self._folder)
