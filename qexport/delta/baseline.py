"""The trainer's copy of the version that it last sent."""

from collections.abc import Iterator

import numpy as np
import torch

from qexport.delta import patch
from qexport.delta.atlas import SECTION_BLOCKS, Atlas, Bytes, hash_block, in_parallel, sections
from qexport.delta.memory import Memory
from qexport.dtypes import dtype_named
from qexport.errors import TransferError
from qexport.formats import FORMATS
from qexport.plan import Plan, TensorSpec
from qexport.transfer.bucket import Bucket, frames
from qexport.transfer.sender import Held


class Baseline:
    """One image in host memory. Each bucket of an update overwrites its part in place.

    Attributes:
        held: The version that the image held when it was last complete.
    """

    def __init__(self, plan: Plan) -> None:
        self.atlas = Atlas(plan)
        self.held = Held(None)
        self._image = Memory(self.atlas.nbytes).bytes
        self._hashes = self.atlas.new_hashes()
        self._ends = np.array(self.atlas.offsets[1:], np.int64)
        widths = [_code_width(plan, spec) for spec in plan.tensors]
        self._widths = np.array(widths, np.int64)
        pairs = zip(plan.tensors, widths, strict=True)
        self._codes = sum(spec.nbytes * 8 // width for spec, width in pairs if width)
        self._changed = self._next_group = 0
        self._scratch: list[Bytes] = []  # one for each thread, kept since fresh pages are slow

    def advance(self, bucket: Bucket, *, listing: bool) -> tuple[range, list[patch.Section]]:
        """Take in the next bucket. Returns its groups and, if `listing`, what changed in them.

        The sections may hold views of the bucket.
        """
        groups = self.atlas.groups_in(bucket)
        if groups.start != self._next_group:
            raise TransferError("The buckets of a delta must come in the plan's order.")
        data, start = bucket.data.detach().cpu().numpy(), self.atlas.bounds[groups.start]
        found = in_parallel(
            lambda blocks: self._advance(blocks, data, start, listing),
            sections(self.atlas.blocks_of(groups)),
        )
        self._changed += sum(codes for _, codes in found)
        self._next_group = groups.stop
        return groups, [section for section, _ in found]

    def finish(self, version: int) -> float | None:
        """Name the image `version`. Returns the share of codes changed, unless it is the first."""
        if self._next_group != self.atlas.groups:
            raise TransferError("The update lacks its last buckets. It was not committed.")
        share = None if self.held.hash is None else self._changed / max(self._codes, 1)
        self.held = Held(version, self.atlas.hash(self._hashes))
        self._changed = self._next_group = 0
        return share

    def buckets(self, bucket_size: int) -> Iterator[Bucket]:
        """The whole version again, as views of the image."""
        image = torch.from_numpy(self._image)
        for frame in frames(self.atlas.plan.tensors, bucket_size):
            yield frame.bucket(image)
            image = image[frame.nbytes :]

    def _advance(
        self, blocks: range, data: Bytes, origin: int, listing: bool
    ) -> tuple[patch.Section, int]:
        from qexport.delta import compare  # Numba loads only once it is needed
        from qexport.kernels.cpu.loops import compiled

        loop = compiled(compare.build)
        try:
            scratch = self._scratch.pop()
        except IndexError:
            scratch = Memory(3 * SECTION_BLOCKS * compare.ROOM).bytes.reshape(3, -1)
        planes = scratch if listing else np.empty((3, 0), np.uint8)
        counts, whole, used, changed = [], [], 0, 0
        for number in blocks:
            _, start, stop = self.atlas.blocks[number]
            new, old = data[start - origin : stop - origin], self._image[start:stop]
            if self.held.hash is None:
                old[:], count = new, patch.WHOLE
            else:
                count, codes = loop(new, old, start, self._ends, self._widths, planes, used)
                changed += codes
            if count:
                self._hashes[number] = hash_block(new)  # while it is still in the cache
            if count == patch.WHOLE:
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
