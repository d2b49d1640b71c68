"""The trainer's copy of the version that it last sent."""

from collections.abc import Iterator

import numpy as np
import torch

from qexport.errors import TransferError
from qexport.formats import FORMATS
from qexport.formats.dtypes import dtype_named
from qexport.transport.mapping import MappedMemory
from qexport.wire import patch
from qexport.wire.bucket import Bucket, bucket_layouts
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

    Attributes:
        held: The version that it held when it was last complete.
    """

    def __init__(self, plan: Plan) -> None:
        self.index = PlanIndex(plan)
        self.held = Held(None)
        self._bytes = MappedMemory(self.index.nbytes).bytes
        self._hashes = self.index.new_hashes()
        self._ends = np.array(self.index.offsets[1:], np.int64)
        widths = [_code_width(plan, spec) for spec in plan.tensors]
        self._widths = np.array(widths, np.int64)
        pairs = zip(plan.tensors, widths, strict=True)
        self._codes = sum(spec.nbytes * 8 // width for spec, width in pairs if width)
        self._changed = self._next_group = 0
        self._scratch: list[Bytes] = []  # one for each thread, kept since fresh pages are slow

    def diff(self, bucket: Bucket, version: int, *, listing: bool) -> Bucket | patch.Patch:
        """Take in the next bucket of `version`. If `listing`, returns its patch where that pays."""
        groups = self.index.groups_in(bucket)
        if groups.start != self._next_group:
            raise TransferError("The buckets of a delta must come in the plan's order.")
        data, start = bucket.data.detach().cpu().numpy(), self.index.bounds[groups.start]
        found = in_parallel(
            lambda blocks: self._diff_blocks(blocks, data, start, listing),
            sections(self.index.blocks_of(groups)),
        )
        self._changed += sum(codes for _, codes in found)
        self._next_group = groups.stop
        changes = [section for section, _ in found]
        if listing and patch.size(changes) < _LARGEST_SHARE * len(data):
            return patch.write(patch.Header(self.held, version, groups), changes)
        return bucket

    def finish(self, version: int) -> float | None:
        """Name it `version`. Returns the share of codes changed, unless it is the first."""
        if self._next_group != self.index.groups:
            raise TransferError("The update lacks its last buckets. It was not committed.")
        share = None if self.held.hash is None else self._changed / max(self._codes, 1)
        self.held = Held(version, self.index.hash(self._hashes))
        self._changed = self._next_group = 0
        return share

    def buckets(self, bucket_size: int) -> Iterator[Bucket]:
        """The whole version again, as views of the copy."""
        rest = torch.from_numpy(self._bytes)
        for layout in bucket_layouts(self.index.plan.tensors, bucket_size):
            yield layout.bucket(rest)
            rest = rest[layout.nbytes :]

    def _diff_blocks(
        self, blocks: range, data: Bytes, origin: int, listing: bool
    ) -> tuple[patch.Section, int]:
        from qexport.kernels.cpu import diff as kernel
        from qexport.kernels.cpu.loops import compiled

        loop = compiled(kernel.build, patch.RAW)
        try:
            scratch = self._scratch.pop()
        except IndexError:
            scratch = MappedMemory(
                3 * SECTION_BLOCKS * kernel.most_changes(BLOCK_SIZE)
            ).bytes.reshape(3, -1)
        planes = scratch if listing else np.empty((3, 0), np.uint8)
        counts, whole, used, changed = [], [], 0, 0
        for number in blocks:
            _, start, stop = self.index.blocks[number]
            new, old = data[start - origin : stop - origin], self._bytes[start:stop]
            if self.held.hash is None:
                old[:], count = new, patch.RAW
            else:
                count, codes = loop(new, old, start, self._ends, self._widths, planes, used)
                changed += codes
            if count:
                self._hashes[number] = hash_block(new)  # while it is still in the cache
            if count == patch.RAW:
                whole.append(new)
            else:
                used += count
            counts.append(count)
        compressed = patch.compress(planes[:, :used])
        self._scratch.append(scratch)
        return patch.Section(blocks, counts, compressed, whole), changed


def _code_width(plan: Plan, spec: TensorSpec) -> int:
    """Codes are the elements of quantized weights; in a model with none, of all its tensors."""
    scheme = plan.schemes.get(spec.weight)
    if spec.role == "codes" and scheme is not None:
        return FORMATS[scheme.format].bits
    if spec.role == "values" and (spec.weight in plan.schemes or not plan.schemes):
        bits = 8 * dtype_named(spec.dtype).itemsize
        return bits if bits <= 32 else 0
    return 0
