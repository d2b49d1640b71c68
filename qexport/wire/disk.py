"""What saved exports and directories of versions both do on disk. All of it raises `OSError`."""

import contextlib
import hashlib
import os
import secrets
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated

import pydantic
import xxhash

TokenizerFiles = Mapping[str, Path | bytes]
"""What a checkpoint holds besides weights and config: a path or the content, by its name there."""

Hash = Annotated[str, pydantic.Field(pattern="^[0-9a-f]{32}$")]
RelativeName = Annotated[str, pydantic.Field(pattern=r"^([^/\\.\x00][^/\\\x00]*(/|$))+$")]
"""A path that cannot leave its folder."""

LARGEST_LISTING = 16 << 20
"""Bytes of a file that lists others. Ten thousand shards take 1 MiB."""
_WORTH_CACHING = 1 << 20


def hash_of(content: Path | bytes) -> str:
    """XXH3-128, as `xxh128sum` prints it."""
    if isinstance(content, bytes):
        return xxhash.xxh3_128_hexdigest(content)
    with open(content, "rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


class HashCache:
    """`hash_of`, which reads a file again only if it has changed. A rename is no change."""

    def __init__(self) -> None:
        self._known: dict[tuple[int, int, int, int], str] = {}

    def __call__(self, path: Path) -> str:
        stat = path.stat()
        if stat.st_size < _WORTH_CACHING:
            return hash_of(path)
        key = (stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns)
        if key not in self._known or not stat.st_ino:  # some file systems have no inodes
            self._known[key] = hash_of(path)
        return self._known[key]


def names_in(folder: Path) -> list[str]:
    return sorted(str(it.relative_to(folder)) for it in folder.rglob("*") if not it.is_dir())


def read_listing(path: Path) -> bytes:
    """Raises `ValueError` for one that is too large."""
    if path.stat().st_size > LARGEST_LISTING:
        raise ValueError(f"{path.name} is larger than {LARGEST_LISTING >> 20} MiB")
    return path.read_bytes()


def write_files(folder: Path, files: TokenizerFiles) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.read_bytes() if isinstance(content, Path) else content)


def sync(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError:
            if not path.is_dir():  # some shared file systems cannot sync a folder
                raise
        finally:
            os.close(descriptor)


def hidden_name(purpose: str) -> str:
    return f".{purpose}-{secrets.token_hex(8)}"


def hidden_pattern(purpose: str) -> str:
    return f".{purpose}-{'[0-9a-f]' * 16}"


def sweep(drafts: Iterable[Path], purpose: str) -> None:
    """Delete what killed processes left.

    Where the file system has no locks, a draft's writer may live. So each loses its name first,
    and cannot be published half deleted.
    """
    for draft in list(drafts):
        with contextlib.suppress(OSError):
            delete(draft.rename(draft.with_name(hidden_name(purpose))))


def delete(folder: Path) -> None:
    """Of a link, only the link. What cannot be deleted is left for `sweep`."""
    if folder.is_symlink():
        folder.unlink()
    shutil.rmtree(folder, ignore_errors=True)
