"""The loop that finds blocks' changes and hashes. It reads each version from memory once.

A change is an int32: a byte's position in its block, times 256, plus the bits that differ. A GPU
lists them in the same form.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba.extending import register_jitable

from qexport.kernels.cpu import xxh3
from qexport.kernels.cpu.lines import LINE, differing, load, lowest, ones, store
from qexport.kernels.cpu.simd import prefetch

SPARSE = 4
"""A block goes as changes while at most one byte in this many differs."""

_SAMPLES, _AHEAD, _PIECE = 32, 4096, 8192
_ONE = np.uint64(1)


def most_changes(block_size: int) -> int:
    """The most columns that a block writes before it is found to be too dense."""
    return block_size // SPARSE + block_size // 0x10000


@register_jitable
def _sample(nbytes: int) -> range:
    """The lines that tell whether a block is dense, which spares a listing that would be lost."""
    return range(0, nbytes, LINE * (nbytes // (LINE * _SAMPLES) | 1))


@register_jitable
def _too_many(sampled: int, nbytes: int) -> bool:
    return sampled * SPARSE > 1.25 * LINE * len(_sample(nbytes))


@register_jitable
def _looks_dense(new: Any, old: Any) -> bool:
    new_at, old_at, sampled = np.int64(new.ctypes.data), np.int64(old.ctypes.data), 0
    for offset in _sample(len(old)):
        sampled += ones(differing(load(new_at + offset), load(old_at + offset), 0xFF))
    return _too_many(sampled, len(old))


@register_jitable
def _first_from(changes: Any, position: int) -> int:
    low, high = 0, len(changes)
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if changes[middle] >> 8 < position else (low, middle)
    return low


@register_jitable
def _listing_looks_dense(changes: Any, nbytes: int) -> bool:
    sampled = 0
    if _too_many(len(changes), nbytes):
        for offset in _sample(nbytes):
            sampled += _first_from(changes, offset + LINE) - _first_from(changes, offset)
    return _too_many(sampled, nbytes)


@register_jitable
def _list(new: Any, old: Any, changes: Any) -> tuple[int, Any]:
    """Make `old` equal `new`. Returns the number of `changes`, and the hash."""
    new_at, old_at, nbytes = np.int64(new.ctypes.data), np.int64(old.ctypes.data), len(old)
    state, count = xxh3.begin(), 0
    for piece in range(0, nbytes, _PIECE):
        first = count
        for offset in range(piece, min(piece + _PIECE, nbytes), LINE):
            prefetch(new_at + offset + _AHEAD)
            prefetch(old_at + offset + _AHEAD)
            line = load(new_at + offset)
            if offset + LINE < nbytes:
                state = xxh3.add(state, line, offset)
            mask = differing(line, load(old_at + offset), 0xFF)
            # Four at a time, whether there are any or not: no processor predicts how many.
            at, count = count, count + ones(mask)
            while True:
                for ahead in range(4):
                    changes[np.uint64(at + ahead)] = offset + lowest(mask)
                    mask &= mask - _ONE
                if not mask:
                    break
                at += 4
        for at in range(first, count):  # while the piece is in the nearest cache
            position = np.uint64(changes[np.uint64(at)])
            changes[np.uint64(at)] = np.int64(position) << 8 | new[position] ^ old[position]
            old[position] = new[position]
    return count, xxh3.end(state, new_at, nbytes)


@register_jitable
def _replace(new: Any, old: Any, start: int, ends: Any, widths: Any) -> tuple[int, Any]:
    """Make `old` equal `new`. Returns the number of codes that differ, and the hash."""
    new_at, old_at, nbytes = np.int64(new.ctypes.data), np.int64(old.ctypes.data), len(old)
    state, codes, tensor = xxh3.begin(), 0, np.searchsorted(ends, start, side="right")
    for offset in range(0, nbytes, LINE):
        prefetch(new_at + offset + _AHEAD)
        prefetch(old_at + offset + _AHEAD)
        while ends[tensor] <= start + offset:
            tensor += 1
        line = load(new_at + offset)
        codes += _codes_in_line(line, load(old_at + offset), widths[tensor])
        store(old_at + offset, line)
        if offset + LINE < nbytes:
            state = xxh3.add(state, line, offset)
    return codes, xxh3.end(state, new_at, nbytes)


@register_jitable
def _codes_in_line(new: Any, old: Any, width: int) -> int:
    """How many codes of `width` bits differ."""
    if width == 4:
        return ones(differing(new, old, 0x0F)) + ones(differing(new, old, 0xF0))
    mask = differing(new, old, 0xFF)
    if width == 8:
        return ones(mask)
    pairs = mask | mask >> _ONE
    if width == 16:
        return ones(pairs & np.uint64(0x5555555555555555))
    return ones((pairs | pairs >> np.uint64(2)) & np.uint64(0x1111111111111111)) if width else 0


@register_jitable
def _codes(changes: Any, start: int, ends: Any, widths: Any) -> int:
    """How many codes the changes touch."""
    codes = 0
    while len(changes):
        tensor = np.searchsorted(ends, start + (changes[0] >> 8), side="right")
        stop, width = _first_from(changes, ends[tensor] - start), widths[tensor]
        codes += stop if width else 0
        if width == 4:
            for at in range(stop):
                codes += (changes[at] & 0x0F != 0) & (changes[at] & 0xF0 != 0)
        elif width > 8:
            for at in range(stop - 1):
                codes -= changes[at] ^ changes[at + 1] < width << 5  # two bytes of one code
        changes = changes[stop:]
    return codes


@register_jitable
def _write_planes(changes: Any, out: Any, used: int) -> int:
    """Returns the number of columns written."""
    lows, highs, flips = out[0, used:], out[1, used:], out[2, used:]
    if len(changes):  # without a branch, so that it is vectorized: a long gap is rare
        widest = changes[0] >> 8
        lows[0], highs[0], flips[0] = widest & 0xFF, widest >> 8 & 0xFF, changes[0] & 0xFF
        for at in range(len(changes) - 1):
            gap = np.int32((changes[at + 1] >> 8) - (changes[at] >> 8) - 1)
            widest |= gap
            lows[at + 1], highs[at + 1], flips[at + 1] = gap, gap >> 8, changes[at + 1]
        if widest <= 0xFFFF:
            return len(changes)
    column = following = 0
    for change in changes:
        gap, following = (change >> 8) - following, (change >> 8) + 1
        while gap > 0xFFFF:  # a change of no bits bridges a long gap
            lows[column], highs[column], flips[column] = 0xFF, 0xFF, 0
            column, gap = column + 1, gap - 0x10000
        lows[column], highs[column], flips[column] = gap & 0xFF, gap >> 8, change & 0xFF
        column += 1
    return column


def build(dense: int, signature: str) -> Callable[..., tuple[int, int]]:
    def loop(
        data: Any,
        origin: int,
        copy: Any,
        starts: Any,
        ends: Any,
        widths: Any,
        counts: Any,
        hashes: Any,
        scratch: Any,
        out: Any,
    ) -> tuple[int, int]:
        """Bring a run of blocks in `copy` up to date, and write their changes to `out`.

        Args:
            data: What is new, for the bytes of the export from `origin` on.
            starts: Each block's start in the export, then the last one's end.
            ends: Each tensor's end in the export.
            widths: The bits of each tensor's codes, or 0 where they are not counted.
            counts: For each block, `dense` if its place in `data` has its bytes, or else how many
                changes begin that place. It becomes the block's columns in `out`, or `dense`.
            scratch: int32, with room for a change to every byte of a block, and four more.
            out: uint8 [3, columns], as `patch.compress` takes it, with `most_changes` columns for
                each block.

        Returns:
            The number of columns written, and the number of codes that differ.
        """
        used = codes = 0
        for block in range(len(counts)):
            start, stop = starts[block], starts[block + 1]
            new, old, nbytes = data[start - origin : stop - origin], copy[start:stop], stop - start
            if counts[block] == 0:
                continue
            if counts[block] != dense:
                changes = new.view(np.int32)[: counts[block]]
                for change in changes:
                    old[np.uint64(change >> 8)] ^= change & 0xFF
                hashes[block] = xxh3.whole(np.int64(old.ctypes.data), nbytes)
                listing = not _listing_looks_dense(changes, nbytes)
            elif _looks_dense(new, old):
                found, hashes[block] = _replace(new, old, start, ends, widths)
                codes += found
                continue
            else:
                count, hashes[block] = _list(new, old, scratch)
                changes, listing = scratch[:count], True
            codes += _codes(changes, start, ends, widths)
            counts[block] = dense
            if listing and len(changes) <= nbytes // SPARSE:
                columns = _write_planes(changes, out, used)
                if columns <= nbytes // SPARSE:
                    counts[block], used = columns, used + columns
        return used, codes

    return loop
