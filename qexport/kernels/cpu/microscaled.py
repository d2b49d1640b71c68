"""The loop for NVFP4, MXFP4 and MXFP8: a one-byte scale per 16 or 32 elements.

It takes a *tile* through one step at a time: its blocks' maxima, their scales, and its elements.
Each step is then a short loop of independent turns, which the processor overlaps.
"""

from typing import Any

from qexport.formats import nvfp4
from qexport.kernels.cpu import pairs, simd, thresholds
from qexport.kernels.cpu.loops import CLIPPED, FIRST, LAST, SEEN
from qexport.kernels.cpu.pairs import (
    BF16,
    CODES,
    E2M1,
    E4M3,
    FP32,
    FP32_AS_BF16,
    PAIR,
    evens,
    helper,
    odds,
)
from qexport.kernels.cpu.simd import LANES, floats, halves, maximum, minimum, where, words
from qexport.kernels.table import AMAX, COLS, OUT, SCALES, SOURCE

# Elements. Only the last step prefetches, and the memory must not fall idle during the others.
_TILE = 16 * thresholds.BLOCKS
_SMALLEST_POWER = 1 << 22
_NVFP4_SPAN = nvfp4.Nvfp4.span

# The columns of a tile's table. Each has a word for each block.
_PEAKS, _FACTORS, _EXTRAS, _END = (4 * thresholds.BLOCKS * column for column in range(4))
_new_table = simd.stack(_END)
_side_by_side = simd.shuffler([0] * 8 + [24] * 8)


@helper
def _merge(first: Any, second: Any, kind: int) -> Any:
    """Halve two peaks to one by joining neighbouring words."""
    return pairs.higher(evens(first, second), odds(first, second), kind)


@helper
def _peak_of_2(source: int, kind: int, index: int, end: int) -> Any:
    """A word for each 2 elements from `index`. Past `end`, the last pair is read again."""
    return pairs.peak(pairs.load_pair(source, kind, min(index, end - PAIR)), kind)


@helper
def _peak_of_8(source: int, kind: int, index: int, end: int) -> Any:
    one = _peak_of_2(source, kind, index, end)
    two = _peak_of_2(source, kind, index + PAIR, end)
    three = _peak_of_2(source, kind, index + 2 * PAIR, end)
    four = _peak_of_2(source, kind, index + 3 * PAIR, end)
    return _merge(_merge(one, two, kind), _merge(three, four, kind), kind)


@helper
def _peak_of_16(source: int, kind: int, index: int, end: int) -> Any:
    first = _peak_of_8(source, kind, index, end)
    return _merge(first, _peak_of_8(source, kind, index + 8 * LANES, end), kind)


@helper
def _measure(table: int, source: int, kind: int, width: int, start: int, end: int) -> None:
    for block in range(0, (end - start) // width, LANES):
        index = start + block * width
        peak = _peak_of_16(source, kind, index, end)
        if width == 32:
            peak = _merge(peak, _peak_of_16(source, kind, index + 16 * LANES, end), kind)
        simd.store32(table + _PEAKS + 4 * block, peak)


@helper
def _count_clipped(source: int, kind: int, start: int, end: int, amax: Any) -> int:
    clipped, limit = 0, pairs.as_limit(amax, kind)
    for index in range(start, end, PAIR):
        clipped += pairs.count_beyond(pairs.load_pair(source, kind, index), kind, limit)
    return clipped


@helper
def _nvfp4_scales(block_amax: Any, scale: Any) -> Any:
    """For 16 blocks: the factor, the sign bits that their elements keep, and the stored byte."""
    size = where(scale == 0.0, 1.0, minimum(floats(block_amax) / (scale * 6.0), 448.0))
    factor = where(scale == 0.0, 1.0, pairs.small_levels(size, E4M3) * scale)
    stored = words(maximum(pairs.small_codes(size, size, E4M3), 1))
    # A block whose factor is zero is all +0. A large factor rounds its magnitudes to that.
    dead = factor == 0.0
    return where(dead, maximum(scale, 1.0), factor), where(dead, 0, words(0x80008000)), stored


@helper
def _mx_scales(block_amax: Any, element: int) -> Any:
    """For 16 blocks: the factor, the bits of its reciprocal, and the stored byte."""
    ratio = words(floats(block_amax) / (6.0 if element == E2M1 else 448.0))
    exponent = where(ratio <= _SMALLEST_POWER, 0, (ratio + 0x7FFFFF) >> 23)
    exponent = where(block_amax == 0, 127, exponent)
    factor = floats(maximum(exponent << 23, _SMALLEST_POWER))
    return factor, words(254 << 23) - (exponent << 23), exponent


@helper
def of_pair(address: int, width: int) -> Any:
    """From a word for each block, the word for each lane of a pair."""
    first = simd.load_one(address)
    return _side_by_side(first, simd.load_one(address + 4)) if width == 16 else first


@helper
def _quantize(entry: int, pair: Any, kind: int, element: int, width: int) -> Any:
    """The folded even and odd magnitudes, the codes, and the signs that both still lack.

    The compiler drops whichever is not used.
    """
    factor, extra = floats(of_pair(entry + _FACTORS, width)), of_pair(entry + _EXTRAS, width)
    (even, odd), negatives = pairs.sizes(pair, kind), pairs.negatives(pair, kind)
    if width == 16:
        even, odd = minimum(even / factor, 6.0), minimum(odd / factor, 6.0)
        signs = negatives & halves(extra)
    else:  # an MX scale never clips
        even, odd, signs = even * floats(extra), odd * floats(extra), negatives & 0x8000
    codes = pairs.small_codes(even, odd, element)
    even, odd = pairs.small_levels(even, element), pairs.small_levels(odd, element)
    return even * factor, odd * factor, codes, signs


@helper
def _by_thresholds(
    table: int, source: int, kind: int, start: int, end: int, out: int, folds: bool
) -> None:
    """The last step, for NVFP4 from bf16."""
    found, blocks = thresholds.new_table(), (end - start) // 16
    for block in range(0, blocks, PAIR):
        signs = pairs.load_pair(table + _EXTRAS, FP32, block).upper
        thresholds.fill(found, block, pairs.load_pair(table + _FACTORS, FP32, block), signs, folds)
    for block in range(0, blocks, 2):
        index = start + 16 * block
        pairs.prefetch(source, kind, index)
        values = thresholds.quantize(
            found, block, pairs.load_pair(source, kind, index).upper, folds
        )
        if folds:
            pairs.store_halves(out, index, values)
        else:
            pairs.store_codes(out, E2M1, index, values, halves(0))


def build(element: int, width: int, kind: int, out_kind: int, signature: str) -> Any:
    bf16, folds = kind in (BF16, FP32_AS_BF16), out_kind != CODES

    def loop(tasks: Any, amax_kind: int, scale_kind: int) -> None:
        """Quantize each task's rows. The amax is NVFP4's, for the whole tensor."""
        signature  # noqa: B018 (makes it part of the cache key)
        table = _new_table()
        for task in tasks:
            first, last = task[FIRST] * task[COLS], task[LAST] * task[COLS]
            source, out, scales = task[SOURCE], task[OUT], task[SCALES]
            amax, clipped = words(0), 0
            if width == 16:
                given = pairs.load_some(task[AMAX], amax_kind, 0, 1) + 0.0
                amax = words(simd.largest(words(given)))
            seen_amax, scale = amax, floats(amax) / _NVFP4_SPAN  # a negative amax counts as NaN
            for start in range(first, last, _TILE):
                end = min(start + _TILE, last)
                _measure(table, source, kind, width, start, end)
                blocks, highest = (end - start) // width, words(0)
                for block in range(0, blocks, LANES):
                    entry = table + 4 * block
                    block_amax = pairs.peak_bits(simd.load32(entry + _PEAKS), kind)
                    highest = maximum(highest, block_amax)
                    if width == 16:
                        factor, extra, stored = _nvfp4_scales(block_amax, scale)
                    else:
                        factor, extra, stored = _mx_scales(block_amax, element)
                    simd.store32(entry + _FACTORS, words(factor))
                    simd.store32(entry + _EXTRAS, extra)
                    if not folds:
                        simd.store_first8(scales + start // width + block, stored, blocks - block)
                seen_amax = maximum(seen_amax, highest)
                if width == 16 and simd.count(highest > amax):
                    clipped += _count_clipped(source, kind, start, end, amax)
                if width == 16 and bf16 and simd.count(scale > thresholds.SMALLEST_SCALE):
                    _by_thresholds(table, source, kind, start, end, out, folds)
                    continue
                for block in range(0, blocks, PAIR // width):
                    index, entry = start + width * block, table + 4 * block
                    pairs.prefetch(source, kind, index)
                    pair = pairs.load_pair(source, kind, index)
                    even, odd, codes, signs = _quantize(entry, pair, kind, element, width)
                    if not folds:
                        pairs.store_codes(out, element, index, codes, signs)
                    elif width == 32 and bf16:  # these are bf16 as they are
                        pairs.store_halves(out, index, pairs.upper_halves(even, odd) | signs)
                    else:
                        pairs.store_pair(out, out_kind, index, even, odd, signs)
            task[SEEN], task[CLIPPED] = simd.largest(seen_amax), clipped

    return loop
