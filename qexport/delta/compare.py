"""The loop that finds a block's changes. It reads each version from memory once."""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import intrinsic

from qexport.delta.patch import WHOLE

LINE = 64
SPARSE = 4
"""A block goes as changes while at most one byte in this many differs."""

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


def build(stamp: str) -> Callable[..., tuple[int, int]]:
    def loop(
        new: Any, old: Any, start: int, ends: Any, widths: Any, lines: Any, out: Any, used: int
    ) -> tuple[int, int]:
        """Make `old` equal `new`, and append the changes to `out` from column `used`.

        Args:
            start: The block's offset in the image.
            ends: Each tensor's end in the image.
            widths: The bits of each tensor's codes, or 0 where they are not counted.
            lines: Scratch, an int32 for each line of the block.
            out: uint8 [3, room], as `patch.compress` takes it. With no room, nothing is listed.

        Returns:
            The number of changes listed, or `WHOLE`; and the number of codes that differ.
        """
        changed_lines = changed_bytes = 0
        for offset in range(0, len(new), LINE):
            mask = _differing(new, old, offset, 0xFF)
            lines[changed_lines] = offset  # kept only if it differs: no branch to mispredict
            changed_lines += mask != 0
            changed_bytes += _ones(mask)

        listed = out.shape[1] > 0 and changed_bytes * SPARSE <= len(new)
        tensor = np.searchsorted(ends, start, side="right")
        codes, column, following = 0, used, 0
        for line in range(changed_lines):
            offset = lines[line]
            while ends[tensor] <= start + offset:
                tensor += 1
            mask, width = _differing(new, old, offset, 0xFF), widths[tensor]
            if width == 4:
                codes += _ones(_differing(new, old, offset, 0x0F))
                codes += _ones(_differing(new, old, offset, 0xF0))
            elif width == 8:
                codes += _ones(mask)
            elif width:
                pairs = mask | mask >> np.uint64(1)
                if width == 16:
                    codes += _ones(pairs & np.uint64(0x5555555555555555))
                else:
                    codes += _ones((pairs | pairs >> np.uint64(2)) & np.uint64(0x1111111111111111))
            while listed and mask:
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
            _copy_line(new, old, offset)
        return column - used if listed else WHOLE, codes

    return loop
