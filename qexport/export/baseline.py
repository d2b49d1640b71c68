"""The trainer's copy of the version that it last sent."""

import contextlib
from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray

from qexport.errors import TransferError
from qexport.export.gpu_baseline import GpuBaseline
from qexport.formats import FORMATS
from qexport.formats.dtypes import dtype_named
from qexport.transport.mapping import MappedMemory
from qexport.wire import patch
from qexport.wire.bucket import Bucket, bucket_layouts, with_data, with_digest
from qexport.wire.digest import queue_digest
from qexport.wire.index import (
    BLOCK_SIZE,
    SECTION_BLOCKS,
    Bytes,
    PlanIndex,
    hash_block,
    in_parallel,
    sections,
)
from qexport.wire.plan import Plan, TensorSpec
from qexport.wire.sender import Held

# A patch is copied once more than a bucket on each side, so it must save something to be worth it.
_LARGEST_SHARE = 7 / 8


class Baseline:
    """One version in host memory. Each bucket of an update overwrites its part in place.

    Where a GPU finds the changes, this copy is patched with them. It gives the hashes, serves the
    replicas that need everything, and takes over if the GPU's memory runs short.

    Attributes:
        held: The version that it held when it was last complete.
    """

    def __init__(self, plan: Plan) -> None:
        self.index = PlanIndex(plan)
        self.held = Held(None)
        self.gpu = GpuBaseline(self.index)
        memory = MappedMemory(self.index.nbytes)
        memory.require_room(self.index.nbytes)
        self._bytes = memory.bytes
        self._hashes = self.index.new_hashes()
        self._ends = np.array(self.index.offsets[1:], np.int64)
        widths = [_code_width(plan, spec) for spec in plan.tensors]
        self._widths = np.array(widths, np.int64)
        pairs = zip(plan.tensors, widths, strict=True)
        self._codes = sum(spec.nbytes * 8 // width for spec, width in pairs if width)
        self._changed = self._next_group = 0
        # One for each thread, kept since fresh pages are slow.
        self._scratch: list[tuple[NDArray[np.int32], Bytes]] = []

    def diff(
        self, bucket: Bucket, version: int, *, listing: bool, from_gpu: bool = False
    ) -> Bucket | patch.Patch:
        """Take in the next bucket of `version`. If `listing`, returns its patch where that pays.

        Otherwise it returns the bucket: in host memory, unless the target reads it `from_gpu`.
        """
        groups = self.index.groups_in(bucket)
        if groups.start != self._next_group:
            raise TransferError("The buckets of a delta must come in the plan's order.")
        if not groups.start:
            self.gpu.begin(bucket.data.device)
        blocks = self.index.blocks_of(groups)
        start, stop = self.index.bounds[groups.start], self.index.bounds[groups.stop]
        digest = None
        if from_gpu and bucket.data.is_cuda:  # in case it goes whole: one wait then serves both
            with contextlib.suppress(torch.OutOfMemoryError):
                digest = queue_digest(bucket.data.detach())
        data, counts = self.gpu.take(bucket.data.detach(), blocks)

        def work(run: range) -> tuple[patch.Section, int]:
            mine = counts[run.start - blocks.start : run.stop - blocks.start]
            return self._diff_blocks(run, data, start, mine, listing)

        self._next_group = groups.stop
        if self.held.hash is None:
            in_parallel(lambda run: self._fill_blocks(run, data, start), sections(blocks))
        else:
            found = in_parallel(work, sections(blocks))
            self._changed += sum(codes for _, codes in found)
            changes = [section for section, _ in found]
            if listing and patch.size(changes) < _LARGEST_SHARE * len(data):
                return patch.write(patch.Header(self.held, version, groups), changes)
        if digest is not None:
            return with_digest(bucket, digest())
        if bucket.data.is_cpu or from_gpu:
            return bucket
        return with_data(bucket, torch.from_numpy(self._bytes[start:stop]))

    def finish(self, version: int) -> float | None:
        """Name it `version`. Returns the share of codes changed, unless it is the first."""
        if self._next_group != self.index.groups:
            raise TransferError("The update lacks its last buckets. It was not committed.")
        share = None if self.held.hash is None else self._changed / max(self._codes, 1)
        self.held = Held(version, self.index.hash(self._hashes))
        self._changed = self._next_group = 0
        self.gpu.finish()
        return share

    def holds(self, held: Held | None) -> bool:
        """Whether `finish` gave it that name, and no bucket has come since."""
        return self.held is held and not self._next_group

    def buckets(self, bucket_size: int) -> Iterator[Bucket]:
        """The whole version again, as views of the copy."""
        rest = torch.from_numpy(self._bytes)
        for layout in bucket_layouts(self.index.plan.tensors, bucket_size):
            yield layout.bucket(rest)
            rest = rest[layout.nbytes :]

    def _fill_blocks(self, blocks: range, data: Bytes, origin: int) -> None:
        for number in blocks:
            _, start, stop = self.index.blocks[number]
            self._bytes[start:stop] = new = data[start - origin : stop - origin]
            self._hashes[number] = hash_block(new)  # while it is still in the cache

    def _diff_blocks(
        self, blocks: range, data: Bytes, origin: int, counts: NDArray[np.int32], listing: bool
    ) -> tuple[patch.Section, int]:
        from qexport.kernels.cpu import diff as kernel
        from qexport.kernels.cpu.loops import compiled

        try:
            changes, planes = self._scratch.pop()
        except IndexError:
            changes = MappedMemory(4 * (BLOCK_SIZE + 4)).bytes.view(np.int32)
            columns = SECTION_BLOCKS * kernel.most_changes(BLOCK_SIZE)
            planes = MappedMemory(3 * columns).bytes.reshape(3, -1)
        starts = self.index.starts[blocks.start : blocks.stop + 1]
        used, codes = compiled(kernel.build, patch.RAW)(
            *(data, origin, self._bytes, starts, self._ends, self._widths),
            *(counts, self._hashes[blocks.start : blocks.stop], changes, planes),
        )
        compressed = patch.compress(planes[:, : used if listing else 0])
        self._scratch.append((changes, planes))
        listed = counts.tolist()
        dense = (n for n, count in enumerate(listed) if count == patch.RAW)
        whole = [self._bytes[starts[n] : starts[n + 1]] for n in dense]
        return patch.Section(blocks, listed, compressed, whole), codes


def _code_width(plan: Plan, spec: TensorSpec) -> int:
    """Codes are the elements of quantized weights; in a model with none, of all its tensors."""
    scheme = plan.schemes.get(spec.weight)
    if spec.role == "codes" and scheme is not None:
        return FORMATS[scheme.format].bits
    if spec.role == "values" and (spec.weight in plan.schemes or not plan.schemes):
        bits = 8 * dtype_named(spec.dtype).itemsize
        return bits if bits <= 32 else 0
    return 0
