"""An export as one run of bytes: all its buckets end to end, whatever their size."""

import functools
import itertools
import json
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray

from qexport.errors import TransferError
from qexport.wire.bucket import (
    DEFAULT_BUCKET_SIZE,
    Bucket,
    BucketLayout,
    aligned,
    bucket_layouts,
    layout_of,
)
from qexport.wire.plan import Plan

BLOCK_SIZE = 1 << 20
SECTION_BLOCKS = 16

Bytes = NDArray[np.uint8]
T = TypeVar("T")
R = TypeVar("R")
Blocks = TypeVar("Blocks", range, list[int])


class Block(NamedTuple):
    """The unit that is hashed, and sent as changes or as it is. It lies within one group."""

    group: int
    start: int
    stop: int


class PlanIndex:
    """Where a plan's tensors, groups and blocks lie in those bytes. Groups count from 0.

    Attributes:
        key: Equal for two plans whose bytes are laid out alike.
        offsets: Each tensor's start, then the end.
        bounds: Each group's start, then the end.
        starts: Each block's start, then the end.
    """

    def __init__(self, plan: Plan) -> None:
        self.plan = self._fitted = plan
        sizes = (aligned(spec.nbytes) for spec in plan.tensors)
        self.offsets = list(itertools.accumulate(sizes, initial=0))
        self.nbytes = self.offsets[-1]
        self.numbers = {spec.name: number for number, spec in enumerate(plan.tensors)}
        runs = [len(list(run)) for _, run in itertools.groupby(plan.tensors, lambda s: s.group)]
        self.group_of = [group for group, count in enumerate(runs) for _ in range(count)]
        self._first_tensors = list(itertools.accumulate(runs, initial=0))
        self.bounds = [self.offsets[first] for first in self._first_tensors]
        self.groups = len(runs)
        self.blocks: list[Block] = []
        self._first_blocks = [0]
        for group, (start, stop) in enumerate(itertools.pairwise(self.bounds)):
            starts = range(start, stop, BLOCK_SIZE)
            self.blocks += [Block(group, at, min(at + BLOCK_SIZE, stop)) for at in starts]
            self._first_blocks.append(len(self.blocks))
        self.starts = np.array([*(block.start for block in self.blocks), self.nbytes], np.int64)
        self.block_groups = np.array([block.group for block in self.blocks], np.int64)
        self.key = _key(plan)
        self._found = weakref.WeakKeyDictionary[BucketLayout, range | None]()

    @functools.cached_property
    def loads(self) -> list[tuple[range, BucketLayout]]:
        """The buckets in which an engine loads its copy, with their groups."""
        found = []
        for layout in bucket_layouts(self.plan.tensors, DEFAULT_BUCKET_SIZE):
            first, last = (self.group_of[self.numbers[layout.specs[at].name]] for at in (0, -1))
            found.append((range(first, last + 1), layout))
        return found

    def fits(self, plan: Plan) -> bool:
        if plan is not self._fitted and _key(plan) == self.key:
            self._fitted = plan
        return plan is self._fitted

    def tensors_of(self, groups: range) -> range:
        return range(self._first_tensors[groups.start], self._first_tensors[groups.stop])

    def blocks_of(self, groups: range) -> range:
        return range(self._first_blocks[groups.start], self._first_blocks[groups.stop])

    def groups_in(self, bucket: Bucket) -> range:
        """The groups of a bucket that is a slice of those bytes, as an export's buckets are."""
        if (groups := self.slice_of(bucket)) is None:
            raise TransferError(
                "The bucket is not laid out as `Export.buckets` lays out this plan."
            )
        return groups

    def slice_of(self, bucket: Bucket) -> range | None:
        """As `groups_in`, but `None` for any other bucket. A layout is looked at only once."""
        if (layout := layout_of(bucket)) is None:
            groups = self._groups_of([(it["name"], it["offset"]) for it in bucket.entries])
        elif layout in self._found:
            groups = self._found[layout]
        else:
            places = zip((spec.name for spec in layout.specs), layout.offsets, strict=True)
            groups = self._found[layout] = self._groups_of(list(places))
        fits = groups and len(bucket.data) == self.bounds[groups.stop] - self.bounds[groups.start]
        return groups if fits else None

    def bucket(self, groups: range, data: torch.Tensor) -> Bucket:
        tensors = self.tensors_of(groups)
        return BucketLayout(self.plan.tensors[tensors.start : tensors.stop]).bucket(data)

    def new_hashes(self) -> NDArray[np.uint64]:
        return np.zeros(len(self.blocks), dtype="<u8")

    def hash(self, block_hashes: NDArray[np.uint64]) -> str:
        """A version's hash. It detects damage and mix-ups; it is not a signature."""
        return xxhash.xxh3_128_hexdigest(self.key + block_hashes.tobytes())

    def _groups_of(self, places: list[tuple[str, int]]) -> range | None:
        """`places`: each tensor's name and offset."""
        numbers = [self.numbers.get(name, -1) for name, _ in places]
        if not numbers or min(numbers) < 0:
            return None
        groups = range(self.group_of[numbers[0]], self.group_of[numbers[-1]] + 1)
        planned = self.tensors_of(groups)
        offsets = [self.offsets[number] - self.bounds[groups.start] for number in planned]
        return groups if numbers == [*planned] and offsets == [at for _, at in places] else None


def hash_block(data: Bytes | memoryview) -> int:
    return xxhash.xxh3_64_intdigest(data if isinstance(data, memoryview) else data.data)


def in_parallel(call: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Map on as many threads as torch uses. No call outlives this one, even if another fails."""
    threads = min(torch.get_num_threads(), len(items))
    if threads <= 1:
        return [call(item) for item in items]
    with ThreadPoolExecutor(threads, thread_name_prefix="qexport-delta") as pool:
        return list(pool.map(call, items))


def sections(blocks: Blocks) -> list[Blocks]:
    """Runs of blocks, each a thread's piece of work."""
    return [blocks[at : at + SECTION_BLOCKS] for at in range(0, len(blocks), SECTION_BLOCKS)]


def _key(plan: Plan) -> bytes:
    groups = itertools.groupby(plan.tensors, lambda spec: spec.group)
    names = [[spec.name for spec in group] for _, group in groups]
    return xxhash.xxh3_128_digest(json.dumps([plan.fingerprint, names]).encode())
