"""The loop for a `StoredScheme`, in any format: each block's scale is given."""

from typing import Any

import numpy as np

from qexport.formats.stored import REACH
from qexport.kernels.cpu import pairs, simd
from qexport.kernels.cpu.loops import CLIPPED, FIRST, LAST, SEEN
from qexport.kernels.cpu.microscaled import of_pair
from qexport.kernels.cpu.pairs import CODES, E2M1, E4M3, FP16, INT8, PAIR, helper
from qexport.kernels.cpu.scaled import BACK, FACTOR, LIMIT, ROUNDER, new_table, tile
from qexport.kernels.cpu.simd import LANES, floats, halves, maximum, minimum, where, words
from qexport.kernels.table import AMAX, COLS, HEIGHT, LOW, OUT, SCALES, SOURCE, WIDTH

# How block scales are written.
FLOAT, E4M3_BYTE, E8M0_BYTE = range(3)
_REACH = tuple(REACH[bits] for bits in ((4, 3), (2, 1), 8, 4))  # by element


@helper
def _quantize(pair: Any, kind: int, element: int, narrow: int, entry: int) -> Any:
    """As in `scaled.py`. `narrow` is 16 where a pair spans two blocks."""
    divisor, scale = floats(of_pair(entry + FACTOR, narrow)), floats(of_pair(entry + BACK, narrow))
    if element <= E2M1:
        top = 448.0 if element == E4M3 else 6.0
        even, odd = pairs.sizes(pair, kind)
        even, odd = minimum(even / divisor, top), minimum(odd / divisor, top)
        codes = pairs.small_codes(even, odd, element)
        even, odd = pairs.small_levels(even, element), pairs.small_levels(odd, element)
        return even * scale, odd * scale, codes, pair.upper & 0x8000
    top, rounder = (127.0, ROUNDER) if element == INT8 else (7.0, ROUNDER + 8)
    even = maximum(minimum(pair.even / divisor, top), -top - 1)
    odd = maximum(minimum(pair.odd / divisor, top), -top - 1)
    codes = pairs.lower_halves(even + rounder, odd + rounder)
    return simd.round_even(even) * scale, simd.round_even(odd) * scale, codes, halves(0)


def build(element: int, narrow: int, form: int, kind: int, out_kind: int, signature: str) -> Any:
    reach = _REACH[element]

    def loop(tasks: Any, amax_kind: int, scale_kind: int) -> None:
        """Quantize each task's rows. Its amax holds the scales, and `LOW` the tensor's."""
        signature  # noqa: B018 (makes it part of the cache key)
        table = new_table()
        for task in tasks:
            last, cols, height, width = task[LAST], task[COLS], task[HEIGHT], task[WIDTH]
            source, given, out, scales = task[SOURCE], task[AMAX], task[OUT], task[SCALES]
            whole = floats(words(task[LOW]))
            row, col, seen, peak, clipped = task[FIRST], 0, words(0), words(0), 0
            while row < last:
                start = row * cols + col
                block, rows, length, row, col = tile(row, col, last, cols, height, width)
                blocks = (length + width - 1) // width
                for at in range(0, blocks, LANES):
                    pairs.prefetch(given, amax_kind, block + at)
                    some = pairs.load_some(given, amax_kind, block + at, blocks - at) + 0.0
                    seen = maximum(seen, words(some))  # a negative one counts as NaN
                    scale, entry = some * whole, table + 4 * at
                    simd.store32(entry + LIMIT, pairs.as_limit(words(scale * reach), kind))
                    simd.store32(entry + FACTOR, words(where(scale == 0.0, np.inf, scale)))
                    simd.store32(entry + BACK, words(scale))
                    if out_kind == CODES and form == FLOAT:
                        scale = maximum(scale, 2.0**-24) if scale_kind == FP16 else scale
                        pairs.store_some(scales, scale_kind, block + at, blocks - at, scale)
                    elif out_kind == CODES:
                        byte = words(some) >> 23
                        if form == E4M3_BYTE:
                            byte = words(pairs.small_codes(some, some, E4M3))
                        simd.store_first8(scales + block + at, byte, blocks - at)
                for down in range(rows):
                    left = start + down * cols
                    entry, edge = table, left + max(width, PAIR)
                    for index in range(left, left + length, PAIR):
                        if index == edge:
                            entry, edge = entry + (8 if narrow else 4), edge + max(width, PAIR)
                        pairs.prefetch(source, kind, index)
                        pair = pairs.load_pair(source, kind, index)
                        peak = pairs.higher(peak, pairs.peak(pair, kind), kind)
                        clipped += pairs.count_beyond(pair, kind, of_pair(entry + LIMIT, narrow))
                        even, odd, codes, signs = _quantize(pair, kind, element, narrow, entry)
                        if out_kind == CODES:
                            pairs.store_codes(out, element, index, codes, signs)
                        else:
                            pairs.store_pair(out, out_kind, index, even, odd, signs)
            seen = maximum(seen, pairs.peak_bits(peak, kind))
            task[SEEN], task[CLIPPED] = simd.largest(seen), clipped

    return loop
