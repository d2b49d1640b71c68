"""The wire format of one bucket's changes. docs/deltas.md describes it.

A delta is a patch, or the bucket itself, for each bucket of an export.
"""

import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import xxhash
import zstandard
from numpy.typing import NDArray

from qexport.errors import TransferError, UnsupportedError
from qexport.wire.index import Bytes, PlanIndex
from qexport.wire.sender import Held

FORMAT_VERSION = 1
RAW = -1
"""In place of a block's count of changes: its new bytes follow as they are."""

_MAGIC = b"QXDP"
_HEADER = struct.Struct("<4sIQ16sQII")  # magic, format, base, its hash, version, groups from, to
_SECTION = struct.Struct("<II")  # blocks, compressed bytes
_CHECKSUM = struct.Struct("<Q")
_COUNT = np.dtype("<i4")


class Patch(NamedTuple):
    """One bucket's changes, as they travel."""

    data: Bytes


class Header(NamedTuple):
    base: Held
    version: int
    groups: range


class Section(NamedTuple):
    """The changes to a run of blocks, still compressed."""

    blocks: range
    counts: list[int]
    compressed: Bytes
    whole: list[Bytes]

    @property
    def whole_blocks(self) -> list[int]:
        return [n for n, count in zip(self.blocks, self.counts, strict=True) if count == RAW]

    @property
    def nbytes(self) -> int:
        fixed = _SECTION.size + _COUNT.itemsize * len(self.counts)
        return fixed + len(self.compressed) + sum(map(len, self.whole))


class Flips(NamedTuple):
    """Bits to flip. Flipping them again undoes it. No position comes twice."""

    positions: NDArray[np.int64]
    bits: Bytes


def compress(planes: Bytes) -> Bytes:
    """`planes`: uint8 [3, changes]. The low and high bytes of each gap, and the bits to flip."""
    if not planes.size:
        return np.empty(0, np.uint8)
    stream = zstandard.ZstdCompressor(level=1).compressobj(planes.size)
    parts = []
    for plane in planes:  # a block each, so that each gets a code table of its own
        parts += [stream.compress(plane.data), stream.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)]
    return np.frombuffer(b"".join([*parts, stream.flush()]), np.uint8)


def size(sections: Sequence[Section]) -> int:
    return _HEADER.size + sum(section.nbytes for section in sections) + _CHECKSUM.size


def write(header: Header, sections: Sequence[Section]) -> Patch:
    (base, base_hash), version, groups = header
    fields = (base, bytes.fromhex(base_hash or ""), version, groups.start, groups.stop)
    parts = [np.frombuffer(_HEADER.pack(_MAGIC, FORMAT_VERSION, *fields), np.uint8)]
    for blocks, counts, compressed, whole in sections:
        parts.append(np.frombuffer(_SECTION.pack(len(blocks), len(compressed)), np.uint8))
        parts += [np.array(counts, _COUNT).view(np.uint8), compressed, *whole]
    data = np.concatenate([*parts, np.zeros(_CHECKSUM.size, np.uint8)])
    end = len(data) - _CHECKSUM.size
    _CHECKSUM.pack_into(data.data, end, xxhash.xxh3_64_intdigest(data[:end].data))
    return Patch(data)


def read(patch: Patch, index: PlanIndex) -> tuple[Header, list[Section]]:
    """Check a patch's checksum and structure. The sections are views of it."""
    data = patch.data
    end = len(data) - _CHECKSUM.size
    _require(end >= _HEADER.size, "it is cut short")
    _require(
        _CHECKSUM.unpack_from(data.data, end)[0] == xxhash.xxh3_64_intdigest(data[:end].data),
        "it does not match its checksum",
    )
    magic, found, base, base_hash, version, first, last = _HEADER.unpack_from(data.data)
    _require(magic == _MAGIC, "it does not start as a patch does")
    if found != FORMAT_VERSION:
        raise UnsupportedError(
            f"The delta has format version {found}, and this qexport reads {FORMAT_VERSION}."
            " Install the same qexport release on both sides."
        )
    _require(first < last <= index.groups, "it names tensors that the plan lacks")
    rest, blocks = data[_HEADER.size : end], index.blocks_of(range(first, last))

    def take(nbytes: int) -> Bytes:
        nonlocal rest
        _require(nbytes <= len(rest), "it is cut short")
        taken, rest = rest[:nbytes], rest[nbytes:]
        return taken

    sections = []
    while blocks:
        length, compressed_size = _SECTION.unpack(take(_SECTION.size).data)
        _require(0 < length <= len(blocks), "a section reaches past its end")
        mine, blocks = blocks[:length], blocks[length:]
        counts = take(length * _COUNT.itemsize).view(_COUNT).tolist()
        section = Section(mine, counts, take(compressed_size), [])
        for block, count in zip(index.blocks[mine.start : mine.stop], counts, strict=True):
            _require(RAW <= count <= block.stop - block.start, "a block has too many changes")
            if count == RAW:
                section.whole.append(take(block.stop - block.start))
        sections.append(section)
    _require(not len(rest), "it has bytes left over")
    return Header(Held(base, base_hash.hex()), version, range(first, last)), sections


def expand(section: Section, index: PlanIndex, places: NDArray[np.int64]) -> Flips:
    """What to flip in the blocks that do not come whole, which start at `places`."""
    counts = np.maximum(section.counts, 0)
    total, listed = int(counts.sum()), np.flatnonzero(counts)
    planes = np.frombuffer(_decompress(section.compressed, 3 * total), np.uint8).reshape(3, total)
    steps = (planes[1].astype(np.int64) << 8) + planes[0] + 1
    if total:
        firsts = (counts.cumsum() - counts)[listed]
        reached, numbers = np.add.reduceat(steps, firsts), listed + section.blocks.start
        sizes = index.starts[numbers + 1] - index.starts[numbers]
        _require(bool((reached <= sizes).all()), "a change is misplaced")
        # A block's first step also leads from the last change of the block before it.
        steps[firsts] += places[listed] - np.append(1, (places[listed] + reached)[:-1])
    return Flips(steps.cumsum(out=steps), planes[2])


def _decompress(data: Bytes, nbytes: int) -> bytes:
    if not nbytes:
        return b""
    try:
        # The frame says how much to allocate, so that is checked first.
        _require(zstandard.frame_content_size(data.data) == nbytes, "its counts are wrong")
        return zstandard.ZstdDecompressor().decompress(data.data)
    except zstandard.ZstdError as error:
        raise TransferError(f"The delta is damaged: {error}.") from None


def _require(sound: bool, otherwise: str) -> None:
    if not sound:
        raise TransferError(f"The delta is damaged: {otherwise}.")
