"""Lists and rebuilds the versions that a `VersionDirectory` wrote."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path

import torch

from qexport.arguments import ByteCount, user_path, validated
from qexport.errors import InputError, QExportError, TransferError
from qexport.versions import stored
from qexport.versions.stored import StoredVersion
from qexport.wire import checkpoint
from qexport.wire.bucket import Bucket, bucket_layouts
from qexport.wire.disk import read_listing
from qexport.wire.index import PlanIndex
from qexport.wire.patch import Patch
from qexport.wire.saved_files import VERSION_FILE
from qexport.wire.sender import Held
from qexport.worker.host_copy import HostCopy

PathLike = str | os.PathLike[str]


def list_versions(directory: PathLike) -> list[StoredVersion]:
    """What a directory holds, oldest first. Each has `version`, `snapshot`, `nbytes` and `path`."""
    found = stored.scan(user_path(directory))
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
    root, target = user_path(directory), user_path(out)
    if Path(os.path.realpath(root)).is_relative_to(os.path.realpath(target)):
        raise InputError(f"{out} holds the versions themselves. Rebuild into another folder.")
    chain = _chain_to(root, version)
    checkpoint.require_replaceable(target)
    while True:
        try:
            host_copy = _resume(target, chain) or replay(chain)
            files = chain[0].files() if chain[0].snapshot else {}
            manifest = chain[-1].manifest()
            break
        except InputError:
            if all(entry.path.exists() for entry in chain):
                raise
            chain = _chain_to(root, version)  # it was pruned meanwhile
    files[VERSION_FILE] = manifest.model_dump_json(include={"version", "hash"}).encode()
    plan, inherit = host_copy.index.plan, not chain[0].snapshot
    checkpoint.write(target, plan, buckets(host_copy, shard_size), files, inherit=inherit)
    return manifest.version


def some_versions(root: Path) -> list[StoredVersion]:
    if found := list_versions(root):
        return found
    raise InputError(f"{root} holds no versions. Send an export to a VersionDirectory first.")


def _chain_to(root: Path, version: int | None) -> list[StoredVersion]:
    found = some_versions(root)
    matches = [entry for entry in found if version in (None, entry.version)]
    if not matches:
        versions = [entry.version for entry in found]
        raise InputError(
            f"{root} has no version {version!r:.100}. It has {len(found)}, from {min(versions)} to"
            f" {max(versions)}."
        )
    return stored.chain(found, matches[-1])


def replay(chain: list[StoredVersion]) -> HostCopy:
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
    with contextlib.suppress(
        OSError, ValueError, TypeError, KeyError, RecursionError, QExportError
    ):
        stated = json.loads(read_listing(checkpoint_folder / VERSION_FILE))
        held = Held(stated["version"], stated["hash"])
        for position in reversed(range(len(chain))):
            manifest = chain[position].manifest()
            if held in (manifest.held, (manifest.base_version, manifest.base_hash)):
                first = chain[0]
                plan = first.plan() if first.snapshot else checkpoint.read_plan(checkpoint_folder)
                # The version's own hash covers them.
                read = checkpoint.tensor_reader(checkpoint_folder, plan, hashed=False)
                host_copy = HostCopy(PlanIndex(plan))
                host_copy.begin(stated["version"])
                host_copy.put_all((spec.name, read(spec)) for spec in plan.tensors)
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


def buckets(host_copy: HostCopy, bucket_size: int) -> Iterator[Bucket]:
    found = bucket_layouts(host_copy.index.plan.tensors, bucket_size)
    buffer = torch.empty(max(layout.nbytes for layout in found), dtype=torch.uint8, device="cpu")
    for layout in found:
        for out, (_, held) in zip(
            layout.open(buffer), host_copy.buffer.tensors(layout.specs), strict=True
        ):
            out.copy_(held)
        yield layout.bucket(buffer)
