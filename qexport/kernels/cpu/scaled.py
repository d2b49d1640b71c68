"""The loop for FP8, INT8 and INT4: one floating-point scale per block of any size."""

from typing import Any

import numpy as np

from qexport.formats import fp8, integer
from qexport.formats.fp8_ue8m0 import CARRY, EXPONENT, MANTISSA, SMALLEST_AMAX
from qexport.kernels.cpu import pairs, simd
from qexport.kernels.cpu.loops import CLIPPED, FIRST, LAST, SEEN
from qexport.kernels.cpu.measure import block_amax
from qexport.kernels.cpu.pairs import CODES, E4M3, FP16, INT8, PAIR, helper
from qexport.kernels.cpu.simd import LANES, floats, halves, maximum, minimum, where, words
from qexport.kernels.table import AMAX, COLS, HEIGHT, LOW, OUT, SCALES, SOURCE, WIDTH

_FP8_FLOOR, _INT_FLOOR = fp8.SMALLEST_AMAX, integer.SMALLEST_AMAX
ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the lowest bits

# A *tile* is the blocks, side by side, whose factors are found together. Where blocks are one row
# high it is about `_TILE` elements, so that the memory does not fall idle meanwhile.
_MOST_BLOCKS, _TILE = 128, 2048
# Where a block's words are in the tile's table. A store of the last one spills into the padding.
LIMIT, FACTOR, BACK, _END = (4 * (_MOST_BLOCKS + LANES) * column for column in range(4))
new_table = simd.stack(_END)


@helper
def _note_factors(entry: int, amax: Any, element: int, ue8m0: int, kind: int) -> Any:
    """Fill the table for 16 blocks, and return their scales.

    Each has the limit beyond which it clips, the factor into levels, and what undoes that.
    """
    if ue8m0:
        amax = floats((words(maximum(amax, SMALLEST_AMAX)) + CARRY) & EXPONENT | MANTISSA)
    if element == E4M3:
        factor = floats(1.0) / where(amax <= _FP8_FLOOR, 1.0, amax) * 448.0
        back = stored = floats(1.0) / factor
    else:
        top, dead = 127.0 if element == INT8 else 7.0, amax <= _INT_FLOOR
        factor = where(dead, 0.0, floats(top) / amax)
        back, stored = where(dead, 1.0, factor), where(dead, 1.0, amax / top)
    simd.store32(entry + LIMIT, pairs.as_limit(words(amax), kind))
    simd.store32(entry + FACTOR, words(factor))
    simd.store32(entry + BACK, words(back))
    return stored


@helper
def _quantize(pair: Any, kind: int, element: int, low: float, entry: int) -> Any:
    """The folded even and odd values, the codes, and the signs that both still lack.

    The compiler drops whichever is not used.
    """
    factor, back = floats(simd.load_one(entry + FACTOR)), floats(simd.load_one(entry + BACK))
    if element == E4M3:
        even, odd = pairs.sizes(pair, kind)
        even, odd = minimum(even * factor, 448.0), minimum(odd * factor, 448.0)
        codes = pairs.small_codes(even, odd, E4M3)
        even, odd = pairs.small_levels(even, E4M3), pairs.small_levels(odd, E4M3)
        return even * back, odd * back, codes, pair.upper & 0x8000
    top, rounder = (127.0, ROUNDER) if element == INT8 else (7.0, ROUNDER + 8)
    even = maximum(minimum(pair.even * factor, top), low)
    odd = maximum(minimum(pair.odd * factor, top), low)
    codes = pairs.lower_halves(even + rounder, odd + rounder)
    return simd.round_even(even) / back, simd.round_even(odd) / back, codes, halves(0)


@helper
def tile(row: int, col: int, last: int, cols: int, height: int, width: int) -> Any:
    """The tile that begins at a row and a column, in the rows before `last`.

    Returns its first block, its rows, its length, and the row and the column of the next.
    """
    block = row // height * ((cols + width - 1) // width) + col // width
    if height == 1 and cols % width == 0:  # its blocks run on into the next row
        length = min(max(_TILE, LANES * width) // width * width, (last - row) * cols - col)
        return block, 1, length, row + (col + length) // cols, (col + length) % cols
    bottom, length = min(last, (row // height + 1) * height), min(_MOST_BLOCKS * width, cols - col)
    if col + length < cols:
        return block, bottom - row, length, row, col + length
    return block, bottom - row, length, bottom, 0


def build(element: int, ue8m0: int, source_kind: int, out_kind: int, signature: str) -> Any:
    def loop(tasks: Any, amax_kind: int, scale_kind: int) -> None:
        """Quantize each task's rows. An address of 0 for the amax has it measured."""
        signature  # noqa: B018 (makes it part of the cache key)
        table = new_table()
        for task in tasks:
            last, cols, height, width = task[LAST], task[COLS], task[HEIGHT], task[WIDTH]
            low = np.float32(task[LOW])
            source, amax, out, scales = task[SOURCE], task[AMAX], task[OUT], task[SCALES]
            row, col, seen_amax, peak, clipped = task[FIRST], 0, words(0), words(0), 0
            while row < last:
                start = row * cols + col
                block, rows, length, row, col = tile(row, col, last, cols, height, width)
                blocks = (length + width - 1) // width
                for at in range(blocks if amax == 0 else 0):
                    left, wide = start + at * width, min(width, length - at * width)
                    found = block_amax(source, source_kind, left, rows, wide, cols)
                    simd.store32(table + LIMIT + 4 * at, words(found))
                for at in range(0, blocks, LANES):
                    if amax == 0:
                        some = floats(simd.load32(table + LIMIT + 4 * at))
                    else:
                        pairs.prefetch(amax, amax_kind, block + at)
                        some = pairs.load_some(amax, amax_kind, block + at, blocks - at) + 0.0
                        seen_amax = maximum(seen_amax, words(some))  # a negative one counts as NaN
                    stored = _note_factors(table + 4 * at, some, element, ue8m0, source_kind)
                    if out_kind == CODES:
                        stored = maximum(stored, 2.0**-24) if scale_kind == FP16 else stored
                        pairs.store_some(scales, scale_kind, block + at, blocks - at, stored)
                for down in range(rows):
                    left = start + down * cols
                    entry, edge = table, left + width
                    for index in range(left, left + length, PAIR):
                        if index == edge:
                            entry, edge = entry + 4, edge + width
                        pairs.prefetch(source, source_kind, index)
                        pair = pairs.load_pair(source, source_kind, index)
                        peak = pairs.higher(peak, pairs.peak(pair, source_kind), source_kind)
                        limit = simd.load_one(entry + LIMIT)
                        clipped += pairs.count_beyond(pair, source_kind, limit)
                        even, odd, codes, signs = _quantize(pair, source_kind, element, low, entry)
                        if out_kind == CODES:
                            pairs.store_codes(out, element, index, codes, signs)
                        else:
                            pairs.store_pair(out, out_kind, index, even, odd, signs)
            seen_amax = maximum(seen_amax, pairs.peak_bits(peak, source_kind))
            task[SEEN], task[CLIPPED] = simd.largest(seen_amax), clipped

    return loop
