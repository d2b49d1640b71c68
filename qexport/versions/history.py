"""Lists, rebuilds and prunes the versions that a `VersionDirectory` wrote."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path

import torch

from qexport.arguments import DEFAULT_TIMEOUT, ByteCount, Count, validated
from qexport.errors import InputError, QExportError, TransferError
from qexport.transport.lock import locked
from qexport.versions import stored
from qexport.versions.stored import Draft, Manifest, StoredVersion
from qexport.wire import checkpoint
from qexport.wire.bucket import DEFAULT_BUCKET_SIZE, Bucket, bucket_layouts
from qexport.wire.index import PlanIndex
from qexport.wire.patch import Patch
from qexport.wire.sender import Held
from qexport.worker.host_copy import HostCopy

# In a rebuilt checkpoint: the manifest of the version that it is.
VERSION_FILE = "qexport/version.json"

_PURPOSE = "pruning"

PathLike = str | os.PathLike[str]


def list_versions(directory: PathLike) -> list[StoredVersion]:
    """What a directory holds, oldest first. Each has `version`, `snapshot`, `nbytes` and `path`."""
    found = stored.scan(Path(directory).expanduser())
    return list({entry.number: entry for entry in found}.values())


@validated
def rebuild_version(
    directory: PathLike,
    out: PathLike,
    version: int | None = None,
    *,
    shard_size: ByteCount = checkpoint.DEFAULT_SHARD_SIZE,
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
    found = _some_versions(root)
    chain = stored.chain(found, _find(root, found, version))
    host_copy, files = _resume(target, chain), {}  # other files that are in `out` stay
    if host_copy is None:
        host_copy, files = _replay(chain), chain[0].files()
    files[VERSION_FILE] = chain[-1].manifest().model_dump_json(include={"version", "hash"}).encode()
    checkpoint.write(target, host_copy.index.plan, _buckets(host_copy, shard_size), files)
    return chain[-1].version


@validated
def prune_versions(directory: PathLike, keep: Count) -> list[int]:
    """Delete all but the last `keep` versions. A trainer may go on writing meanwhile.

    The oldest one kept first becomes a snapshot, which takes room for one more. Nothing is deleted
    unless that succeeds. A second call on the same directory waits for the first.

    Returns:
        The versions deleted.
    """
    root = Path(directory).expanduser()
    if not root.is_dir():  # the lock would make it
        raise InputError(f"The versions in {root} cannot be listed: there is no such folder.")
    try:
        with locked(root / f".{_PURPOSE}.lock", DEFAULT_TIMEOUT, optional=True):
            return _prune(root, keep)
    except OSError as error:
        cause = error.strerror or "another process is still pruning it, or it cannot be locked"
        raise InputError(
            f"{root} could not be pruned: {cause}. The last {keep} versions are untouched."
        ) from error


def _prune(root: Path, keep: int) -> list[int]:
    found = _some_versions(root)
    oldest = found[-keep:][0]
    stored.sweep(root, _PURPOSE)
    if len(found) > keep:
        chain = stored.chain(found, oldest)
        host_copy = _replay(chain)  # of a snapshot too: it is about to be the only way back
        if not oldest.snapshot:
            oldest = _write_snapshot(host_copy, chain)
    # Newest first, so that a run that is cut short leaves no delta without its base.
    for entry in reversed(stored.scan(root)):
        if entry.number <= oldest.number and entry != oldest:
            stored.remove(entry, _PURPOSE)
    return [entry.version for entry in found[:-keep]]


def _some_versions(root: Path) -> list[StoredVersion]:
    if found := list_versions(root):
        return found
    raise InputError(f"{root} holds no versions. Send an export to a VersionDirectory first.")


def _find(root: Path, found: list[StoredVersion], version: int | None) -> StoredVersion:
    matches = [entry for entry in found if version in (None, entry.version)]
    if not matches:
        versions = [entry.version for entry in found]
        raise InputError(
            f"{root} has no version {version!r}. It has {len(found)}, from {min(versions)} to"
            f" {max(versions)}."
        )
    return matches[-1]


def _replay(chain: list[StoredVersion]) -> HostCopy:
    if not chain[0].snapshot:
        raise InputError(
            f"Version {chain[-1].version} cannot be rebuilt: the entry before {chain[0].path} is"
            " missing. Copy it again, or send a full update to start a new snapshot."
        )
    host_copy = HostCopy(PlanIndex(chain[0].plan()))
    for entry in chain:
        _apply(host_copy, entry)
    return host_copy


def _resume(checkpoint_folder: Path, chain: list[StoredVersion]) -> HostCopy | None:
    """The last version of `chain`, made from an earlier one's checkpoint if that is sound."""
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError, QExportError):
        stated = json.loads((checkpoint_folder / VERSION_FILE).read_bytes())
        held = Held(stated["version"], stated["hash"])
        for position in reversed(range(len(chain))):
            manifest = chain[position].manifest()
            if held in (manifest.held, (manifest.base_version, manifest.base_hash)):
                host_copy = HostCopy(PlanIndex(checkpoint.read_plan(checkpoint_folder)))
                host_copy.begin(stated["version"])
                host_copy.put_all(checkpoint.read_tensors(checkpoint_folder, host_copy.index.plan))
                host_copy.check(held.hash or "")
                host_copy.keep()
                for entry in chain[position + 1 if held == manifest.held else position :]:
                    _apply(host_copy, entry)
                return host_copy
    return None


def _apply(host_copy: HostCopy, entry: StoredVersion) -> None:
    manifest = entry.manifest()
    if not entry.snapshot and (manifest.base_version, manifest.base_hash) != host_copy.held:
        raise entry.damaged(
            f"it was made from other weights than version {host_copy.held.version}, the entry"
            " before it"
        )
    try:
        host_copy.begin(entry.version)
        for groups, data in entry.records(host_copy.index):
            if groups is None:
                host_copy.put(Patch(data))
            else:
                host_copy.put(host_copy.index.bucket(groups, torch.from_numpy(data)))
        host_copy.check(manifest.hash)
    except TransferError as error:
        raise entry.damaged(str(error).removesuffix(" It was not committed.")) from None
    host_copy.keep()


def _write_snapshot(host_copy: HostCopy, chain: list[StoredVersion]) -> StoredVersion:
    last, files = chain[-1], chain[0].files()
    entry = StoredVersion.at(last.path.parent, last.number, last.version, snapshot=True)
    draft = Draft(entry, _PURPOSE)
    try:
        for bucket in _buckets(host_copy, DEFAULT_BUCKET_SIZE):
            draft.add(host_copy.index.groups_in(bucket), bucket.data.numpy())
        draft.describe(host_copy.index.plan, files)
        draft.seal(Manifest(version=last.version, hash=last.manifest().hash, files=sorted(files)))
        draft.publish()
    finally:
        draft.discard()
    return entry


def _buckets(host_copy: HostCopy, bucket_size: int) -> Iterator[Bucket]:
    found = bucket_layouts(host_copy.index.plan.tensors, bucket_size)
    buffer = torch.empty(max(layout.nbytes for layout in found), dtype=torch.uint8, device="cpu")
    for layout in found:
        for out, (_, held) in zip(
            layout.open(buffer), host_copy.buffer.tensors(layout.specs), strict=True
        ):
            out.copy_(held)
        yield layout.bucket(buffer)
