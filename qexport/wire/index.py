"""An export as one run of bytes: all its buckets end to end, whatever their size."""

import itertools
import json
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray

from qexport.errors import TransferError
from qexport.wire.bucket import Bucket, BucketLayout, aligned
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
    """

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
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
        self.key = _key(plan)

    def fits(self, plan: Plan) -> bool:
        return plan is self.plan or _key(plan) == self.key

    def blocks_of(self, groups: range) -> range:
        return range(self._first_blocks[groups.start], self._first_blocks[groups.stop])

    def groups_in(self, bucket: Bucket) -> range:
        """The groups of a bucket that is a slice of those bytes, as an export's buckets are."""
        numbers = [self.numbers.get(entry["name"], -1) for entry in bucket.entries]
        if numbers and min(numbers) >= 0:
            groups = range(self.group_of[numbers[0]], self.group_of[numbers[-1]] + 1)
            start, stop = self.bounds[groups.start], self.bounds[groups.stop]
            offsets = [start + entry["offset"] for entry in bucket.entries]
            if offsets == [self.offsets[n] for n in numbers] and len(bucket.data) == stop - start:
                return groups
        raise TransferError("The bucket is not laid out as `Export.buckets` lays out this plan.")

    def bucket(self, groups: range, data: torch.Tensor) -> Bucket:
        first, last = self._first_tensors[groups.start], self._first_tensors[groups.stop]
        return BucketLayout(self.plan.tensors[first:last]).bucket(data)

    def new_hashes(self) -> NDArray[np.uint64]:
        return np.zeros(len(self.blocks), dtype="<u8")

    def hash(self, block_hashes: NDArray[np.uint64]) -> str:
        """A version's hash. It detects damage and mix-ups; it is not a signature."""
        return xxhash.xxh3_128_hexdigest(self.key + block_hashes.tobytes())


def hash_block(data: Bytes) -> int:
    return xxhash.xxh3_64_intdigest(data.data)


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
