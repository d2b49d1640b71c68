"""The files of a version directory. docs/deltas.md describes them."""

import contextlib
import os
import re
import secrets
import shutil
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import numpy as np
import pydantic

from qexport.errors import InputError
from qexport.wire.checkpoint import TokenizerFiles, write_files
from qexport.wire.index import Bytes, PlanIndex
from qexport.wire.plan import Plan
from qexport.wire.sender import Held
from qexport.wire.versioned import OtherVersionError, UnreadableError, read_versioned

FORMAT_VERSION = 1
MANIFEST, DATA, PLAN, FILES = "manifest.json", "data.bin", "plan.json", "files"

_NAME = re.compile(r"([0-9]{8,20})-v([0-9]{1,20})\.(snapshot|delta)")
_RECORD = struct.Struct("<IIQ")  # a whole bucket's groups from and to, or zeros for a patch; bytes
_Hash = Annotated[str, pydantic.Field(pattern="^[0-9a-f]{32}$")]


class Manifest(pydantic.BaseModel, strict=True):
    format_version: int = FORMAT_VERSION
    version: int
    hash: _Hash
    base_version: int | None = None
    base_hash: _Hash | None = None
    files: list[Annotated[str, pydantic.Field(pattern=r"^[^/\\.\x00][^/\\\x00]*$")]] = []

    @property
    def held(self) -> Held:
        return Held(self.version, self.hash)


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
            text = (self.path / MANIFEST).read_bytes()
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
        with self.reading():
            text = (self.path / PLAN).read_bytes()
        try:
            return Plan.from_json(text)
        except InputError as error:
            raise self.damaged(error) from None

    def files(self) -> dict[str, bytes]:
        with self.reading():
            return {name: (self.path / FILES / name).read_bytes() for name in self.manifest().files}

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


def scan(root: Path) -> list[StoredVersion]:
    """Oldest first. Where a version is there as a snapshot and as a delta, the snapshot is last."""
    try:
        names = [match for name in os.listdir(root) if (match := _NAME.fullmatch(name))]
    except OSError as error:
        raise InputError(f"The versions in {root} cannot be listed: {error.strerror}.") from None
    found = [
        StoredVersion(int(it[1]), int(it[2]), it[3] == "snapshot", root / it[0]) for it in names
    ]
    return sorted(found, key=lambda entry: (entry.number, entry.snapshot, entry.version))


def chain(entries: list[StoredVersion], last: StoredVersion) -> list[StoredVersion]:
    """`last` and the entries before it, back to a snapshot or to the first gap. Oldest first."""
    by_number, found = {entry.number: entry for entry in entries}, [last]
    while not found[-1].snapshot and found[-1].number - 1 in by_number:
        found.append(by_number[found[-1].number - 1])
    return found[::-1]


class Draft:
    """An entry being written, under a hidden name. It raises `OSError`."""

    def __init__(self, entry: StoredVersion, purpose: str) -> None:
        self.entry = entry
        self._folder = entry.path.with_name(f".{purpose}-{secrets.token_hex(8)}")
        self._folder.mkdir()

    def add(self, groups: range | None, data: Bytes) -> None:
        """A whole bucket with its groups, or a patch."""
        groups = groups or range(0)
        with open(self._folder / DATA, "ab") as file:
            file.write(_RECORD.pack(groups.start, groups.stop, len(data)))
            file.write(data.data)

    def describe(self, plan: Plan, files: TokenizerFiles) -> None:
        """What a snapshot needs to become a checkpoint."""
        (self._folder / PLAN).write_text(plan.to_json(), encoding="utf-8")
        (self._folder / FILES).mkdir()
        write_files(self._folder / FILES, files)

    def seal(self, manifest: Manifest) -> None:
        """Make it durable, so that a power cut cannot leave a visible entry without its data."""
        (self._folder / MANIFEST).write_text(manifest.model_dump_json(indent=2) + "\n", "utf-8")
        for path in (*self._folder.rglob("*"), self._folder):
            _sync(path)

    def publish(self) -> None:
        self._folder.rename(self.entry.path)
        _sync(self.entry.path.parent)

    def discard(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)


def remove(entry: StoredVersion, purpose: str) -> None:
    """It vanishes at once, however long its files take to delete."""
    hidden = entry.path.with_name(f".{purpose}-{secrets.token_hex(8)}")
    entry.path.rename(hidden)
    shutil.rmtree(hidden, ignore_errors=True)


def sweep(root: Path, purpose: str) -> None:
    """Remove what a process with the same purpose left when it was killed."""
    for folder in root.glob(f".{purpose}-{'[0-9a-f]' * 16}"):
        shutil.rmtree(folder, ignore_errors=True)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # some shared file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)
