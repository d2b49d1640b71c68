"""The loop that finds a block's changes. It reads each version from memory once."""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import intrinsic, register_jitable

from qexport.kernels.cpu.simd import prefetch

LINE = 64
SPARSE = 4
"""A block goes as changes while at most one byte in this many differs."""

_SAMPLES, _AHEAD = 32, 2048
_LINE = ir.VectorType(ir.IntType(8), LINE)


def _line(context: Any, builder: Any, kind: Any, array: Any, offset: Any) -> Any:
    data = context.make_array(kind)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [offset]), _LINE.as_pointer())


@intrinsic
def _differing(typing: Any, new: Any, old: Any, offset: Any, bits: Any) -> Any:
    """One bit for each of the 64 bytes at `offset`: set if they differ in any of `bits`."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        first = builder.load(_line(context, builder, new, args[0], args[2]), align=1)
        second = builder.load(_line(context, builder, old, args[1], args[2]), align=1)
        chosen = builder.insert_element(ir.Constant(_LINE, None), args[3], ir.IntType(32)(0))
        everywhere = ir.Constant(ir.VectorType(ir.IntType(32), LINE), None)
        chosen = builder.shuffle_vector(chosen, chosen, everywhere)
        flipped = builder.and_(builder.xor(first, second), chosen)
        mask = builder.icmp_unsigned("!=", flipped, ir.Constant(_LINE, None))
        return builder.bitcast(mask, ir.IntType(64))

    return types.uint64(new, old, types.int64, types.uint8), lower


@intrinsic
def _copy_line(typing: Any, new: Any, old: Any, offset: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value = builder.load(_line(context, builder, new, args[0], args[2]), align=1)
        builder.store(value, _line(context, builder, old, args[1], args[2]), align=1)

    return types.void(new, old, types.int64), lower


@intrinsic
def _ones(typing: Any, mask: Any) -> Any:
    return types.int64(types.uint64), lambda context, builder, _, args: builder.ctpop(args[0])


@register_jitable
def _codes(new: Any, old: Any, offset: int, mask: Any, width: int) -> int:
    """How many codes of `width` bits differ in a line whose differing bytes are `mask`."""
    if width == 4:
        low, high = _differing(new, old, offset, 0x0F), _differing(new, old, offset, 0xF0)
        return _ones(low) + _ones(high)
    if width == 8:
        return _ones(mask)
    pairs = mask | mask >> np.uint64(1)
    if width == 16:
        return _ones(pairs & np.uint64(0x5555555555555555))
    return _ones((pairs | pairs >> np.uint64(2)) & np.uint64(0x1111111111111111)) if width else 0


@register_jitable
def _looks_dense(new: Any, old: Any) -> bool:
    """By a sample, which spares the listing of changes that would be thrown away."""
    sample = range(0, len(new), LINE * (len(new) // (LINE * _SAMPLES) | 1))
    changed = 0
    for offset in sample:
        changed += _ones(_differing(new, old, offset, 0xFF))
    return changed * SPARSE > 1.25 * LINE * len(sample)


def most_changes(block_size: int) -> int:
    """The most that a block lists before it is found to be too dense."""
    return block_size // SPARSE + LINE + block_size // 0x10000


def build(dense: int, signature: str) -> Callable[..., tuple[int, int]]:
    def loop(
        new: Any, old: Any, start: int, ends: Any, widths: Any, out: Any, used: int
    ) -> tuple[int, int]:
        """Make `old` equal `new`, and append the changes to `out` from column `used`.

        Args:
            start: The block's offset in the export.
            ends: Each tensor's end in the export.
            widths: The bits of each tensor's codes, or 0 where they are not counted.
            out: uint8 [3, columns], as `patch.compress` takes it, with `most_changes` columns
                free. If it has none at all, nothing is listed.

        Returns:
            The number of changes listed, or `dense`; and the number of codes that differ.
        """
        listing = out.shape[1] > 0 and not _looks_dense(new, old)
        tensor = np.searchsorted(ends, start, side="right")
        codes, column, following, limit = 0, used, 0, used + len(new) // SPARSE
        new_ahead, old_ahead = (
            np.int64(new.ctypes.data) + _AHEAD,
            np.int64(old.ctypes.data) + _AHEAD,
        )
        for offset in range(0, len(new), LINE):
            prefetch(new_ahead + offset)  # so that memory stays busy while a change is listed
            prefetch(old_ahead + offset)
            mask = _differing(new, old, offset, 0xFF)
            if not mask:
                continue
            while ends[tensor] <= start + offset:
                tensor += 1
            codes += _codes(new, old, offset, mask, widths[tensor])
            while listing and mask:
                position: Any = offset + np.int64(trailing_zeros(mask))
                mask &= mask - np.uint64(1)
                gap = position - following
                while gap > 0xFFFF:  # a change of no bits bridges a long gap
                    out[0, column], out[1, column], out[2, column] = 0xFF, 0xFF, 0
                    column += 1
                    gap -= 0x10000
                out[0, column], out[1, column] = gap & 0xFF, gap >> 8
                out[2, column] = new[position] ^ old[position]
                column += 1
                following = position + 1
            listing &= column <= limit
            _copy_line(new, old, offset)
        return column - used if listing else dense, codes

    return loop
