"""Deletes a directory's old versions, and nothing else."""

import contextlib
import logging
import os
from pathlib import Path

import filelock

from qexport.arguments import DEFAULT_TIMEOUT, Count, user_path, validated
from qexport.errors import InputError, printable
from qexport.transport.lock import locked
from qexport.versions import history, stored
from qexport.versions.stored import PRUNING, Draft, StoredVersion
from qexport.wire import disk
from qexport.wire.bucket import DEFAULT_BUCKET_SIZE
from qexport.worker.host_copy import HostCopy

log = logging.getLogger(__name__)


@validated
def prune_versions(directory: str | os.PathLike[str], keep: Count) -> list[int]:
    """Delete all but the last `keep` versions. A trainer may go on writing meanwhile.

    Nothing is deleted unless the oldest one kept can be rebuilt. If that is a delta, it becomes a
    snapshot, which takes room for one more. A second call on the same directory waits for the
    first.

    Returns:
        The versions deleted.
    """
    root = user_path(directory)
    if not os.path.isdir(root):  # the lock would make it
        raise InputError(f"The versions in {root} cannot be listed: there is no such folder.")
    try:
        with locked(root / f".{PRUNING}.lock", DEFAULT_TIMEOUT, optional=True):
            return _prune(root, keep)
    except OSError as error:
        cause = "another process holds it" if isinstance(error, filelock.Timeout) else None
        advice = ""
        if error.errno in stored.NO_ROOM:
            advice = " " + stored.how_to_make_room(stored.scan(root))
        raise InputError(
            f"{root} could not be pruned: {cause or error.strerror}. The last {keep} versions are"
            f" untouched.{advice}"
        ) from error


def _prune(root: Path, keep: int) -> list[int]:
    disk.sweep(root.glob(disk.hidden_pattern(PRUNING)), PRUNING)
    with stored.renaming(root):
        found = history.some_versions(root)
    oldest = found[-keep:][0]
    chain = stored.chain(found, oldest)
    if len(found) > keep:
        host_copy = history.replay(chain)  # of a snapshot too: it is about to be the only way back
        files = chain[0].files()
        if not oldest.snapshot:
            _remove_before(chain[0])  # first, since that may make the room
            oldest = _write_snapshot(host_copy, oldest, files)
    _remove_before(oldest)
    return [entry.version for entry in found[:-keep]]


def _write_snapshot(
    host_copy: HostCopy, delta: StoredVersion, files: disk.TokenizerFiles
) -> StoredVersion:
    root = delta.path.parent
    entry = StoredVersion.at(root, delta.number, delta.version, snapshot=True)
    draft = Draft(root, PRUNING)
    try:
        for bucket in history.buckets(host_copy, DEFAULT_BUCKET_SIZE):
            draft.add(host_copy.index.groups_in(bucket), bucket.data.numpy())
        draft.describe(host_copy.index.plan, files)
        draft.seal(delta.manifest().held)
        with stored.renaming(root):
            draft.publish(entry)
        disk.sync(root)
    finally:
        draft.discard()
    return entry


def _remove_before(first: StoredVersion) -> None:
    """And the delta that `first` replaces, if it does."""
    root, hidden = first.path.parent, []
    older = [
        it for it in stored.scan(root) if (it.number, it.snapshot) < (first.number, first.snapshot)
    ]
    for entry in older:
        _move_out_users_files(entry)
    try:
        with stored.renaming(root):
            # Newest first, so that a run that is cut short leaves no delta without its base.
            for entry in reversed(older):
                hidden.append(entry.path.rename(root / disk.hidden_name(PRUNING)))
    finally:
        for folder in hidden:
            disk.delete(folder)


def _move_out_users_files(entry: StoredVersion) -> None:
    if entry.path.is_symlink():  # only the link goes
        return
    own = {stored.MANIFEST, stored.DATA, stored.PLAN}
    with contextlib.suppress(InputError):
        own |= {f"{stored.FILES}/{name}" for name in entry.manifest().file_names}
    kept = entry.path.with_name(f"{entry.path.name}.kept")
    for path in list(entry.path.rglob("*")):
        name = str(path.relative_to(entry.path))
        if name not in own and (path.is_symlink() or not path.is_dir()):
            place = kept / name
            while os.path.lexists(place):
                place = place.with_name(f"{place.name}~")
            place.parent.mkdir(parents=True, exist_ok=True)
            path.rename(place)
            log.warning("%s is not qexport's. It is now %s.", printable(path), printable(place))
