"""The loop for NVFP4, MXFP4 and MXFP8: a one-byte scale per 16 or 32 elements."""

from typing import Any

from qexport.formats import nvfp4
from qexport.kernels.cpu import pairs, simd
from qexport.kernels.cpu.loops import CLIPPED, FIRST, LAST, SEEN
from qexport.kernels.cpu.pairs import CODES, E2M1, E4M3, PAIR, evens, helper, odds
from qexport.kernels.cpu.simd import LANES, floats, halves, maximum, minimum, where, words
from qexport.kernels.table import AMAX, COLS, OUT, SCALES, SOURCE

# Elements between measuring and quantizing. Only quantizing prefetches, so the memory must not
# fall idle during one tile's measuring.
_TILE = 1024
_SMALLEST_POWER = 1 << 22
_NVFP4_SPAN = nvfp4.Nvfp4.span

_word_a_block = simd.stack(4 * _TILE // 16)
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
def _of_pair(address: int, width: int) -> Any:
    """From a word for each block, the word for each lane of a pair."""
    first = simd.load_one(address)
    return _side_by_side(first, simd.load_one(address + 4)) if width == 16 else first


@helper
def _scaled(pair: Any, kind: int, width: int, factor: Any, extra: Any) -> Any:
    """The even and the odd magnitudes in units of their block's factor, and the signs."""
    (even, odd), negatives = pairs.sizes(pair, kind), pairs.negatives(pair, kind)
    if width == 32:  # an MX scale never clips
        return even * floats(extra), odd * floats(extra), negatives & 0x8000
    return minimum(even / factor, 6.0), minimum(odd / factor, 6.0), negatives & halves(extra)


def build(element: int, width: int, source_kind: int, out_kind: int, signature: str) -> Any:
    def loop(tasks: Any, amax_kind: int, scale_kind: int) -> None:
        """Quantize each task's rows. The amax is NVFP4's, for the whole tensor."""
        signature  # noqa: B018 (makes it part of the cache key)
        factors, extras = _word_a_block(), _word_a_block()
        for task in tasks:
            first, last = task[FIRST] * task[COLS], task[LAST] * task[COLS]
            source, out, scales = task[SOURCE], task[OUT], task[SCALES]
            amax, clipped = words(0), 0
            if width == 16:  # a negative amax counts as NaN
                amax = words(
                    simd.largest(words(pairs.load_some(task[AMAX], amax_kind, 0, 1) + 0.0))
                )
            seen_amax, scale = amax, floats(amax) / _NVFP4_SPAN
            for start in range(first, last, _TILE):
                end, highest = min(start + _TILE, last), words(0)
                for index in range(start, end, LANES * width):
                    peak = _peak_of_16(source, source_kind, index, end)
                    if width == 32:
                        more = _peak_of_16(source, source_kind, index + 16 * LANES, end)
                        peak = _merge(peak, more, source_kind)
                    block_amax = pairs.peak_bits(peak, source_kind)
                    highest = maximum(highest, block_amax)
                    if width == 16:
                        factor, extra, stored = _nvfp4_scales(block_amax, scale)
                    else:
                        factor, extra, stored = _mx_scales(block_amax, element)
                    simd.store32(factors + (index - start) // width * 4, words(factor))
                    simd.store32(extras + (index - start) // width * 4, extra)
                    if out_kind == CODES:
                        simd.store_first8(scales + index // width, stored, (end - index) // width)
                seen_amax = maximum(seen_amax, highest)
                if width == 16 and simd.count(highest > amax):
                    limit = pairs.as_limit(amax, source_kind)
                    for index in range(start, end, PAIR):
                        pair = pairs.load_pair(source, source_kind, index)
                        clipped += pairs.count_beyond(pair, source_kind, limit)
                for step in range((end - start) // PAIR):
                    index, at = start + PAIR * step, 4 * PAIR // width * step
                    pairs.prefetch(source, source_kind, index)
                    pair = pairs.load_pair(source, source_kind, index)
                    factor, extra = (
                        floats(_of_pair(factors + at, width)),
                        _of_pair(extras + at, width),
                    )
                    even, odd, signs = _scaled(pair, source_kind, width, factor, extra)
                    if out_kind == CODES:
                        codes = pairs.small_codes(even, odd, element)
                        pairs.store_codes(out, element, index, codes, signs)
                        continue
                    even = pairs.small_levels(even, element) * factor
                    odd = pairs.small_levels(odd, element) * factor
                    if width == 32 and pairs.is_bf16(source_kind):  # these are bf16 as they are
                        simd.store16(out + 2 * index, pairs.upper_halves(even, odd) | signs)
                    else:
                        pairs.store_pair(out, out_kind, index, even, odd, signs)
            task[SEEN], task[CLIPPED] = simd.largest(seen_amax), clipped

    return loop
