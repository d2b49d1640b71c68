"""The host copy of an export: the next version is put together beside the one being served."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from qexport.errors import TransferError
from qexport.transport import pinned
from qexport.wire import patch
from qexport.wire.bucket import Bucket
from qexport.wire.index import Bytes, PlanIndex, hash_block, in_parallel, sections
from qexport.wire.sender import Held
from qexport.worker.checker import BucketChecker
from qexport.worker.double_buffer import DoubleBuffer


class HostCopy:
    """Holds one version in host memory or in a mapped `file`. It is for one thread at a time.

    An update is `begin`, `put` for each bucket or patch, `check`, and `keep` once the engine has
    loaded `buffer`. Until then, `roll_back` brings the last version back.

    Attributes:
        held: The last version kept. It has no hash if it came without one.
    """

    def __init__(self, index: PlanIndex, file: Path | None = None) -> None:
        self.index = index
        self.buffer = DoubleBuffer(self.index, file)
        self.held = Held(None)
        self._checker = BucketChecker(index.plan)
        self._hashes = self.index.new_hashes()
        self._arrived = np.zeros(self.index.groups, bool)
        self._incoming: int | None = None
        self._checked: Held | None = None
        self._hashed = False
        self._swapped: list[int] = []
        self._patched: list[tuple[patch.Section, list[Bytes]]] = []

    def begin(self, version: int, *, hashed: bool = True) -> None:
        """Start afresh. Unless `hashed`, the update takes no patch and cannot be a delta's base."""
        self.roll_back()
        if not hashed or self.held.hash is None:  # it comes whole
            self.buffer.require_room()
        self._checker.begin()
        self._incoming, self._hashed = version, hashed

    def put(self, payload: Bucket | patch.Patch) -> None:
        """A patch must stay as it is until the update ends, since it is the way back."""
        self._require_open()
        if isinstance(payload, patch.Patch):
            self._put_patch(payload)
        else:
            self._put_bucket(payload)

    def check_bucket(self, bucket: Bucket) -> None:
        """Refuse one that is not as planned, ahead of `put`."""
        self._require_open()
        self._checker.check(bucket)

    def put_all(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        """Take every tensor of the plan, from a reader that has checked them against it."""
        self._require_open()
        with self._replacing(list(range(self.index.groups))):
            for name, tensor in tensors:
                self.buffer.write(name, tensor.reshape(-1).view(torch.uint8))

    def check(self, expected: str | None = None) -> None:
        """Refuse an update that is incomplete, or whose bytes do not have the hash `expected`."""
        version = self._require_open()
        if not self._arrived.all():
            missing = self._names(np.flatnonzero(~self._arrived).tolist())
            raise TransferError(
                f"The update lacks {len(missing)} of {len(self.index.numbers)} tensors,"
                f" {missing[0]} first. It was not committed."
            )
        found = self.index.hash(self._hashes) if self._hashed else None
        if expected is not None and found != expected:
            raise TransferError(
                f"Version {version} does not have the sender's hash: it was damaged on the way, or"
                " the receiver's copy was. It was not committed."
            )
        self._checked = Held(version, found)

    def keep(self) -> None:
        assert self._checked is not None
        self.held = self._checked
        self._end()

    def roll_back(self) -> None:
        """Give up the open update, if there is one."""
        while self._patched:
            section, replaced = self._patched.pop()
            self._write(section, replaced)
        self.buffer.swap(self._swapped)
        self._end()

    def intact(self) -> bool:
        """Between updates: whether it holds the last version, by its hash if it has one."""
        if self.held.hash is not None:
            in_parallel(self._hash, sections(range(len(self.index.blocks))))
            if self.index.hash(self._hashes) != self.held.hash:
                self.held = Held(None)
        return self.held.version is not None

    def _put_bucket(self, bucket: Bucket) -> None:
        self._checker.add(self._checker.check(bucket))
        index, data = self.index, bucket.data.detach()
        if (found := index.slice_of(bucket)) is not None:
            with self._replacing(list(found)):
                for start, out in self.buffer.runs(np.arange(found.start, found.stop)):
                    part = data[start - index.bounds[found.start] :][: len(out)]
                    if part.is_cuda:
                        pinned.download(part, out)
                    else:
                        out.copy_(part)
            return
        data, entries = pinned.downloaded(data) if data.is_cuda else data, bucket.entries
        with self._replacing(sorted({index.group_of[index.numbers[it["name"]]] for it in entries})):
            for entry in entries:
                self.buffer.write(entry["name"], data[entry["offset"] :][: entry["nbytes"]])

    def _put_patch(self, payload: patch.Patch) -> None:
        header, found = patch.read(payload, self.index)
        if not self._hashed or (header.base, header.version) != (self.held, self._incoming):
            raise TransferError(
                f"The delta leads from {_named(header.base)} to version {header.version}, and this"
                f" update from {_named(self.held)} to version {self._incoming}."
            )
        groups = list(header.groups)
        self._require_new(groups)
        in_parallel(self._patch, found)
        self._arrived[groups] = True

    @contextlib.contextmanager
    def _replacing(self, groups: list[int]) -> Iterator[None]:
        """Inside, the groups have fresh places to be written to."""
        self._require_new(groups)
        self.buffer.reserve_spares(groups)
        self.buffer.swap(groups)
        self._swapped += groups
        yield
        if self._hashed:
            blocks = np.flatnonzero(np.isin(self.index.block_groups, groups))
            in_parallel(self._hash, sections(blocks.tolist()))
        self._arrived[groups] = True

    def _patch(self, section: patch.Section) -> None:
        replaced = [self.buffer.block(number).copy() for number in section.whole_blocks]
        self._write(section, section.whole)
        self._patched.append((section, replaced))

    def _write(self, section: patch.Section, whole: list[Bytes]) -> None:
        """Writes all of a section or, if it is malformed, none of it."""
        flips = patch.expand(section, self.index, self.buffer.places(section.blocks))
        self.buffer.bytes[flips.positions] ^= flips.bits
        for number, replacement in zip(section.whole_blocks, whole, strict=True):
            self.buffer.block(number)[:] = replacement
        # Unchanged blocks too: the hash must vouch for every byte that the engine will load.
        self._hash(section.blocks)

    def _hash(self, blocks: range | list[int]) -> None:
        numbers, starts = np.asarray(blocks), self.index.starts
        places, data = self.buffer.places(numbers), self.buffer.bytes.data
        ends = places + starts[numbers + 1] - starts[numbers]
        pairs = zip(places.tolist(), ends.tolist(), strict=True)
        self._hashes[numbers] = [hash_block(data[start:stop]) for start, stop in pairs]

    def _end(self) -> None:
        if self._incoming is not None:
            self.buffer.release_spares()
        self._incoming = self._checked = None
        self._swapped, self._patched = [], []
        self._arrived[:] = False

    def _require_open(self) -> int:
        if self._incoming is None:
            raise TransferError("This update was given up, or never started.")
        return self._incoming

    def _require_new(self, groups: list[int]) -> None:
        if self._arrived[groups].any():
            repeated = [group for group in groups if self._arrived[group]]
            raise TransferError(f"{self._names(repeated)[0]} came twice in one update.")

    def _names(self, groups: list[int]) -> list[str]:
        wanted, pairs = set(groups), zip(self.index.numbers, self.index.group_of, strict=True)
        return [name for name, group in pairs if group in wanted]


def _named(held: Held) -> str:
    if held.hash is None:
        return "no known version"
    return f"version {held.version} ({held.hash[:8]})"
