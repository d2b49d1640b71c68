"""A sender that writes each version to a directory, as a snapshot or as a delta."""

import contextlib
import logging
import os
import threading
from collections.abc import Iterator

import filelock
import torch

from qexport.arguments import DEFAULT_TIMEOUT, OptionalCount, user_path, validated
from qexport.errors import InputError, TransferError
from qexport.transport.lock import locked
from qexport.versions import stored
from qexport.versions.listing import CachedListing
from qexport.versions.stored import SENDING, Draft, StoredVersion
from qexport.wire import disk
from qexport.wire.bucket import Bucket
from qexport.wire.disk import TokenizerFiles
from qexport.wire.index import PlanIndex, hash_block
from qexport.wire.patch import Patch
from qexport.wire.plan import Plan
from qexport.wire.sender import Held, Receipt
from qexport.wire.target import Replay, Target, why_no_patches

log = logging.getLogger(__name__)

_ONE_TRAINER = "Give each trainer a directory of its own."


class VersionDirectory(Target):
    """A `Sender` that keeps versions on disk. `rebuild_version` makes a checkpoint of any.

    A full update becomes a snapshot, and one with `delta=True` a delta. Each appears whole or not
    at all. While one trainer writes an update, another is refused. Any number of processes may read
    the directory, and one prune it.

    Args:
        snapshot_every: Start a new snapshot every so many versions, which bounds a rebuild's work.
    """

    device = torch.device("cpu")

    @validated
    def __init__(
        self, directory: str | os.PathLike[str], *, snapshot_every: OptionalCount = None
    ) -> None:
        self.path = user_path(directory).absolute()
        self._snapshot_every = snapshot_every
        self._tokenizer_files: TokenizerFiles = {}
        self._update: _OpenVersion | None = None
        self._index: PlanIndex | None = None
        self._lock, self._listing = threading.Lock(), CachedListing(self.path)
        self._timeout = DEFAULT_TIMEOUT
        self._sound: object = None
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"Versions cannot be kept in {directory}: {error.strerror}.") from None

    @property
    def version(self) -> int | None:
        """The version written last."""
        found = self._listing.entries()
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

    def limit_waits(self, seconds: float) -> None:
        self._timeout = seconds / 2  # so that it gives up before the send does

    def begin_update(self, plan: Plan, version: int, base: Held | None) -> str | None:
        if not 0 <= version <= stored.LARGEST_VERSION:
            raise InputError(
                f"A directory keeps the versions from 0 to {stored.LARGEST_VERSION}. Pass send one"
                " of those as version=."
            )
        self.abort()
        if self._index is None or self._index.plan is not plan:
            self._index = PlanIndex(plan)
        with self._reporting(), contextlib.ExitStack() as stack:
            found = self._claim(stack)
            why_snapshot = None if base is None else self._why_snapshot(found, base)
            delta_base = None if why_snapshot else base
            number = found[-1].number + 1 if found else 1
            entry = StoredVersion.at(self.path, number, version, snapshot=delta_base is None)
            with self._listing.changing(folders=1):
                draft = Draft(self.path, SENDING)
            stack.callback(draft.discard)
            if entry.snapshot:
                draft.describe(plan, self._tokenizer_files)
            self._update = _OpenVersion(
                entry, draft, stack.pop_all(), self._index, delta_base, hashing=base is None
            )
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
            update.cleanup.close()

    def _claim(self, stack: contextlib.ExitStack) -> list[StoredVersion]:
        """Keep other writers out until `stack` is closed. Returns what the directory holds."""
        try:
            with self._listing.changing():
                stack.enter_context(locked(self.path / f".{SENDING}.lock", 0, optional=True))
        except filelock.Timeout:
            raise TransferError(
                f"Another trainer is writing to {self.path}. {_ONE_TRAINER}"
            ) from None
        found, pattern = self._listing.entries(), disk.hidden_pattern(SENDING)
        disk.sweep((it for it in self._listing.hidden if it.match(pattern)), SENDING)
        return found

    def _why_snapshot(self, found: list[StoredVersion], base: Held) -> str | None:
        chain = stored.chain(found, found[-1]) if found else []
        held = Held(None)
        try:
            if chain and chain[0].snapshot:
                self._check_snapshot(chain[0])
                if len(chain) > 1:
                    chain[-1].check()
                held = chain[-1].manifest().held
        except InputError as error:
            if (now := self._listing.entries()) != found:  # it was pruned meanwhile
                return self._why_snapshot(now, base)
            log.warning("%s", error)
        due = self._snapshot_every is not None and len(chain) >= self._snapshot_every
        return why_no_patches(held, base) or ("a snapshot was due" if due else None)

    def _check_snapshot(self, entry: StoredVersion) -> None:
        """No delta on a damaged one could be rebuilt. Files are read again only once changed."""
        with entry.reading():
            stats = {path: path.stat() for path in entry.path.rglob("*")}
        seen = {path: (it.st_size, it.st_ctime_ns) for path, it in stats.items()}
        if seen != self._sound:
            entry.check()
            self._sound = seen

    def _publish(self, update: "_OpenVersion", found: str) -> Receipt:
        entry, listing = update.entry, self._listing
        update.draft.seal(Held(entry.version, found), update.base)
        with contextlib.ExitStack() as stack:
            with listing.changing():
                stack.enter_context(stored.renaming(self.path, self._timeout))
            with self._lock:
                if self._update is not update:
                    raise TransferError("This update was given up.")
                # One of the first release, or any on a file system without locks.
                if any(it.number >= entry.number for it in listing.entries()[-1:]):
                    raise TransferError(
                        f"Another trainer wrote to {self.path} during this update. {_ONE_TRAINER}"
                    )
                with listing.changing(adds=entry):
                    update.draft.publish(entry)
                    self._update = None
                    stack.close()
                    update.cleanup.close()
        try:
            disk.sync(self.path)
        except OSError as error:  # the version is there, so the send must not fail
            return Receipt(notes=(f"{self.path} could not be synced: {error.strerror}.",))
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
            cause, advice = error.strerror, "Send again."
            if isinstance(error, filelock.Timeout):
                cause = "a process that prunes it has stalled"
            elif error.errno in stored.NO_ROOM:
                advice = f"{stored.how_to_make_room(self._listing.entries())} Then send again."
            raise TransferError(
                f"The version cannot be written to {self.path}: {cause}. The versions there are"
                f" untouched. {advice}"
            ) from error


class _OpenVersion:
    """Unless `hashing`, the sender of the delta hashes the version and sees that it is complete.

    Attributes:
        cleanup: Deletes the draft, and lets other writers in.
    """

    def __init__(
        self,
        entry: StoredVersion,
        draft: Draft,
        cleanup: contextlib.ExitStack,
        index: PlanIndex,
        base: Held | None,
        hashing: bool,
    ) -> None:
        self.entry, self.draft, self.cleanup = entry, draft, cleanup
        self.index, self.base = index, base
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
