"""Lists, rebuilds and prunes the versions that a `VersionDirectory` wrote."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path

import torch

from qexport import checkpoint
from qexport.delta import entries
from qexport.delta.entries import Draft, Entry, Manifest
from qexport.delta.store import Store
from qexport.errors import InputError, QExportError, TransferError
from qexport.transfer.bucket import DEFAULT_BUCKET_SIZE, Bucket, frames
from qexport.transfer.sender import Held

# In a rebuilt checkpoint: the manifest of the version that it is.
STAMP_FILE = "qexport/version.json"

_PURPOSE = "pruning"

PathLike = str | os.PathLike[str]


def list_versions(directory: PathLike) -> list[Entry]:
    """What a directory holds, oldest first. Each has `version`, `snapshot`, `nbytes` and `path`."""
    found = entries.scan(Path(directory).expanduser())
    return list({entry.number: entry for entry in found}.values())


def rebuild_version(
    directory: PathLike,
    out: PathLike,
    version: int | None = None,
    *,
    shard_size: int = checkpoint.DEFAULT_SHARD_SIZE,
) -> int:
    """Write a version as an ordinary checkpoint, which appears whole or not at all.

    If `out` holds an earlier version of the same run, only the deltas since then are read. It
    takes one copy of the export in memory.

    Args:
        version: By default, the one written last. Of two with this number, the later.

    Returns:
        The version.
    """
    root, target = Path(directory).expanduser(), Path(out).expanduser()
    if target.resolve() in (root.resolve(), *root.resolve().parents):
        raise InputError(f"{out} holds the versions themselves. Rebuild into another folder.")
    found = list_versions(root)
    chain = entries.chain(found, _find(root, found, version))
    store, files = _resume(target, chain), {}  # other files that are in `out` stay
    if store is None:
        store, files = _replay(chain), chain[0].files()
    files[STAMP_FILE] = chain[-1].manifest().model_dump_json(include={"version", "hash"}).encode()
    checkpoint.write(target, store.atlas.plan, _buckets(store, shard_size), files)
    return chain[-1].version


def prune_versions(directory: PathLike, keep: int) -> list[int]:
    """Delete all but the last `keep` versions. A trainer may go on writing meanwhile.

    The oldest one kept first becomes a snapshot, which takes room for one more. Nothing is deleted
    unless that succeeds.

    Returns:
        The versions deleted.
    """
    if type(keep) is not int or keep < 1:
        raise InputError(f"keep must be a whole number from 1 up, not {keep!r}.")
    root = Path(directory).expanduser()
    found = list_versions(root)
    _find(root, found, None)
    oldest = found[-keep:][0]
    try:
        entries.sweep(root, _PURPOSE)
        if len(found) > keep:
            chain = entries.chain(found, oldest)
            store = _replay(chain)  # of a snapshot too: it is about to be the only way back
            if not oldest.snapshot:
                oldest = _write_snapshot(store, chain)
        # Newest first, so that a run that is cut short leaves no delta without its base.
        for entry in reversed(entries.scan(root)):
            if entry.number <= oldest.number and entry != oldest:
                entries.remove(entry, _PURPOSE)
    except OSError as error:
        raise InputError(
            f"{root} could not be pruned: {error.strerror}. The last {keep} versions are untouched."
        ) from error
    return [entry.version for entry in found[:-keep]]


def _find(root: Path, found: list[Entry], version: int | None) -> Entry:
    if not found:
        raise InputError(f"{root} holds no versions. Send an export to a VersionDirectory first.")
    matches = [entry for entry in found if version in (None, entry.version)]
    if not matches:
        versions = [entry.version for entry in found]
        raise InputError(
            f"{root} has no version {version!r}. It has {len(found)}, from {min(versions)} to"
            f" {max(versions)}."
        )
    return matches[-1]


def _replay(chain: list[Entry]) -> Store:
    if not chain[0].snapshot:
        raise InputError(
            f"Version {chain[-1].version} cannot be rebuilt: the entry before {chain[0].path} is"
            " missing. Copy it again, or send a full update to start a new snapshot."
        )
    store = Store(chain[0].plan())
    for entry in chain:
        _apply(store, entry)
    return store


def _resume(checkpoint_folder: Path, chain: list[Entry]) -> Store | None:
    """The last version of `chain`, made from an earlier one's checkpoint if that is sound."""
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError, QExportError):
        stamp = json.loads((checkpoint_folder / STAMP_FILE).read_bytes())
        held = Held(stamp["version"], stamp["hash"])
        for index in reversed(range(len(chain))):
            manifest = chain[index].manifest()
            if held in (manifest.held, (manifest.base_version, manifest.base_hash)):
                store = Store(checkpoint.read_plan(checkpoint_folder))
                store.begin(stamp["version"])
                store.put_all(checkpoint.read_tensors(checkpoint_folder, store.atlas.plan))
                store.check(held.hash or "")
                store.keep()
                for entry in chain[index + (held == manifest.held) :]:
                    _apply(store, entry)
                return store
    return None


def _apply(store: Store, entry: Entry) -> None:
    manifest = entry.manifest()
    if not entry.snapshot and (manifest.base_version, manifest.base_hash) != store.held:
        raise entry.damaged(
            f"it was made from other weights than version {store.held.version}, the entry before it"
        )
    try:
        store.begin(entry.version)
        for groups, data in entry.records(store.atlas):
            if groups is None:
                store.apply(data)
            else:
                store.put(store.atlas.bucket(groups, torch.from_numpy(data)))
        store.check(manifest.hash)
    except TransferError as error:
        raise entry.damaged(str(error).removesuffix(" It was not committed.")) from None
    store.keep()


def _write_snapshot(store: Store, chain: list[Entry]) -> Entry:
    last, files = chain[-1], chain[0].files()
    entry = Entry.at(last.path.parent, last.number, last.version, snapshot=True)
    draft = Draft(entry, _PURPOSE)
    try:
        for bucket in _buckets(store, DEFAULT_BUCKET_SIZE):
            draft.add(store.atlas.groups_in(bucket), bucket.data.numpy())
        draft.describe(store.atlas.plan, files)
        draft.seal(Manifest(version=last.version, hash=last.manifest().hash, files=sorted(files)))
        draft.publish()
    finally:
        draft.discard()
    return entry


def _buckets(store: Store, bucket_size: int) -> Iterator[Bucket]:
    found = frames(store.atlas.plan.tensors, bucket_size)
    buffer = torch.empty(max(frame.nbytes for frame in found), dtype=torch.uint8, device="cpu")
    for frame in found:
        for out, (_, held) in zip(
            frame.open(buffer), store.image.tensors(frame.specs), strict=True
        ):
            out.copy_(held)
        yield frame.bucket(buffer)
