"""A sender that writes each version to a directory, as a snapshot or as a delta."""

import contextlib
import logging
import os
import threading
from collections.abc import Iterator
from pathlib import Path

import torch

from qexport.arguments import OptionalCount, validated
from qexport.errors import InputError, TransferError
from qexport.versions import stored
from qexport.versions.stored import Draft, Manifest, StoredVersion
from qexport.wire.bucket import Bucket
from qexport.wire.checkpoint import TokenizerFiles
from qexport.wire.index import PlanIndex, hash_block
from qexport.wire.patch import Patch
from qexport.wire.plan import Plan
from qexport.wire.sender import Held, Receipt
from qexport.wire.target import Replay, Target, why_no_patches

log = logging.getLogger(__name__)

_PURPOSE = "sending"


class VersionDirectory(Target):
    """A `Sender` that keeps versions on disk. `rebuild_version` makes a checkpoint of any.

    A full update becomes a snapshot, and one with `delta=True` a delta. Each appears whole or not
    at all. One trainer writes to a directory at a time, while any number of processes read it.

    Args:
        snapshot_every: Start a new snapshot every so many versions, which bounds a rebuild's work.
    """

    device = torch.device("cpu")

    @validated
    def __init__(
        self, directory: str | os.PathLike[str], *, snapshot_every: OptionalCount = None
    ) -> None:
        self.path = Path(directory).expanduser().absolute()
        self._snapshot_every = snapshot_every
        self._tokenizer_files: TokenizerFiles = {}
        self._update: _OpenVersion | None = None
        self._index: PlanIndex | None = None
        self._lock = threading.Lock()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"Versions cannot be kept in {directory}: {error.strerror}.") from None

    @property
    def version(self) -> int | None:
        """The version written last."""
        found = stored.scan(self.path)
        return found[-1].version if found else None

    def __enter__(self) -> "VersionDirectory":
        """So that it can stand in for what `connect` returns."""
        return self

    def __exit__(self, *exception: object) -> None:
        self.abort()

    def __repr__(self) -> str:
        return f"<VersionDirectory: {self.path}>"

    def take_companions(self, files: TokenizerFiles) -> None:
        """The tokenizer files for the snapshots to come. `Export.send` calls this."""
        self._tokenizer_files = files

    def begin_update(self, plan: Plan, version: int, base: Held | None) -> str | None:
        found = stored.scan(self.path)
        why_snapshot = None if base is None else self._why_snapshot(found, base)
        delta_base = None if why_snapshot else base
        self.abort()
        stored.sweep(self.path, _PURPOSE)
        number = found[-1].number + 1 if found else 1
        entry = StoredVersion.at(self.path, number, version, snapshot=delta_base is None)
        with self._reporting():
            draft = Draft(entry, _PURPOSE)
        if self._index is None or self._index.plan is not plan:
            self._index = PlanIndex(plan)
        self._update = _OpenVersion(draft, self._index, delta_base, hashing=base is None)
        return why_snapshot

    def send(self, bucket: Bucket) -> None:
        with self._writing() as update:
            update.add_bucket(bucket)

    def send_patch(self, patch: Patch) -> None:
        with self._writing() as update:
            update.draft.add(None, patch.data)

    def commit_update(self, expected: str | None = None, replay: Replay | None = None) -> Receipt:
        with self._writing() as update:
            return self._publish(update, expected or update.hash())

    def abort(self, error: BaseException | None = None) -> None:
        with self._lock:
            update, self._update = self._update, None
        if update is not None:
            update.draft.discard()

    def _why_snapshot(self, found: list[StoredVersion], base: Held) -> str | None:
        chain = stored.chain(found, found[-1]) if found else []
        try:
            held = chain[-1].manifest().held if chain and chain[0].snapshot else Held(None)
        except InputError as error:
            log.warning("%s", error)
            held = Held(None)
        due = self._snapshot_every is not None and len(chain) >= self._snapshot_every
        return why_no_patches(held, base) or ("a snapshot was due" if due else None)

    def _publish(self, update: "_OpenVersion", found: str) -> Receipt:
        draft, base = update.draft, update.base or Held(None)
        files = self._tokenizer_files if draft.entry.snapshot else {}
        if draft.entry.snapshot:
            draft.describe(update.index.plan, files)
        draft.seal(
            Manifest(
                version=draft.entry.version,
                hash=found,
                base_version=base.version,
                base_hash=base.hash,
                files=sorted(files),
            )
        )
        with self._lock:
            if self._update is not update:
                raise TransferError("This update was given up.")
            if any(entry.number >= draft.entry.number for entry in stored.scan(self.path)):
                raise TransferError(
                    f"Another trainer wrote to {self.path} during this update. Give each trainer a"
                    " directory of its own."
                )
            draft.publish()
            self._update = None
        return Receipt()

    @contextlib.contextmanager
    def _writing(self) -> Iterator["_OpenVersion"]:
        if (update := self._update) is None:
            raise TransferError("This update was given up, or never started.")
        with self._reporting():
            yield update

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise TransferError(
                f"The version cannot be written to {self.path}: {error.strerror}. The versions"
                " there are untouched. If the disk is full, prune them, and send again."
            ) from error


class _OpenVersion:
    """Unless `hashing`, the sender of the delta hashes the version and sees that it is complete."""

    def __init__(self, draft: Draft, index: PlanIndex, base: Held | None, hashing: bool) -> None:
        self.draft, self.index, self.base = draft, index, base
        self._hashes = index.new_hashes() if hashing else None
        self._groups: list[int] = []

    def add_bucket(self, bucket: Bucket) -> None:
        index, data = self.index, bucket.data.detach().cpu().numpy()
        groups = index.groups_in(bucket)
        self.draft.add(groups, data)
        self._groups += groups
        if self._hashes is not None:
            origin = index.bounds[groups.start]
            for number in index.blocks_of(groups):
                _, start, stop = index.blocks[number]
                self._hashes[number] = hash_block(data[start - origin : stop - origin])

    def hash(self) -> str:
        if self._hashes is None or sorted(self._groups) != list(range(self.index.groups)):
            raise TransferError(
                "The update lacks a bucket, or has one twice. It was not committed."
            )
        return self.index.hash(self._hashes)
