"""The loop for NVFP4, MXFP4 and MXFP8: a one-byte scale per 16 or 32 elements."""

from typing import Any

import numpy as np

from qexport.formats import nvfp4
from qexport.kernels.cpu import pairs, simd
from qexport.kernels.cpu.loops import CLIPPED, FIRST, LAST, SEEN
from qexport.kernels.cpu.pairs import CODES, E2M1, E4M3, PAIR, evens, helper, magnitude, odds
from qexport.kernels.cpu.simd import LANES, floats, maximum, where, words
from qexport.kernels.table import AMAX, COLS, OUT, SCALES, SOURCE

_TILE = 2048  # elements between measuring and quantizing; they stay in the first-level cache
_SMALLEST_POWER = 1 << 22
_NVFP4_SPAN = nvfp4.Nvfp4.span

_halves = simd.shuffler([0] * 8 + [24] * 8)


@helper
def _pair_amax(source: int, kind: int, index: int, end: int) -> Any:
    """The larger magnitude of each two neighbours among 32 elements; zeros past `end`."""
    if index >= end:
        return words(0)
    even, odd = pairs.load_pair(source, kind, index)
    return maximum(magnitude(even), magnitude(odd))


@helper
def _merge(first: Any, second: Any) -> Any:
    """Halve 32 amax values to 16 by joining neighbours."""
    return maximum(evens(first, second), odds(first, second))


@helper
def _amax_of_8(source: int, kind: int, index: int, end: int) -> Any:
    one = _pair_amax(source, kind, index, end)
    two = _pair_amax(source, kind, index + PAIR, end)
    three = _pair_amax(source, kind, index + 2 * PAIR, end)
    four = _pair_amax(source, kind, index + 3 * PAIR, end)
    return _merge(_merge(one, two), _merge(three, four))


@helper
def _amax_of_16(source: int, kind: int, index: int, end: int) -> Any:
    first = _amax_of_8(source, kind, index, end)
    return _merge(first, _amax_of_8(source, kind, index + 8 * LANES, end))


@helper
def _nvfp4_scales(block_amax: Any, scale: float) -> Any:
    """For 16 blocks: the factor and the stored byte."""
    if scale == 0:
        return floats(1.0), words(0x38)
    level, code = pairs.small_float(floats(block_amax) / (floats(scale) * 6.0), E4M3)
    return level * scale, maximum(code, 1)


@helper
def _mx_scales(block_amax: Any, element: int) -> Any:
    ratio = words(floats(block_amax) / (6.0 if element == E2M1 else 448.0))
    exponent = where(ratio <= _SMALLEST_POWER, 0, (ratio + 0x7FFFFF) >> 23)
    exponent = where(block_amax == 0, 127, exponent)
    return floats(maximum(exponent << 23, _SMALLEST_POWER)), exponent


@helper
def _quantize(values: Any, element: int, width: int, factor: Any, inverse: Any) -> Any:
    """The folded values and the codes. The compiler drops whichever is not used."""
    size = floats(magnitude(values))
    like = values + 0.0  # -0 counts as positive
    if width == 16:
        dead = factor == 0.0
        size, like = where(dead, 0.0, size / factor), where(dead, 0.0, like)
    else:
        size = size * inverse
    level, code = pairs.small_float(size, element)
    return pairs.signed_level(level * factor, like), pairs.signed_code(code, like, element)


def build(element: int, width: int, source_kind: int, out_kind: int, signature: str) -> Any:
    def loop(tasks: Any, amax_kind: int, scale_kind: int) -> None:
        """Quantize each task's rows. The amax is NVFP4's, for the whole tensor."""
        signature  # noqa: B018 (makes it part of the cache key)
        table = np.empty((2, _TILE // width), np.float32)
        factors, inverses = table[0], table[1]
        for task in tasks:
            first, last, cols = task[FIRST], task[LAST], task[COLS]
            source, amax, out, scales = task[SOURCE], task[AMAX], task[OUT], task[SCALES]
            seen_amax, clipped, limit, scale = words(0), words(0), words(0), np.float32(0)
            if width == 16:
                seen_amax = words(pairs.load_some(amax, amax_kind, 0, 1) + 0.0)
                limit = words(simd.largest(seen_amax))
                simd.store32(factors.ctypes.data, words(floats(limit) / _NVFP4_SPAN))
                scale = factors[0]
            for start in range(first * cols, last * cols, _TILE):
                end = min(start + _TILE, last * cols)
                highest = words(0)
                for index in range(start, end, LANES * width):
                    block_amax = _amax_of_16(source, source_kind, index, end)
                    if width == 16:
                        factor, stored = _nvfp4_scales(block_amax, scale)
                    else:
                        more = _amax_of_16(source, source_kind, index + 16 * LANES, end)
                        block_amax = _merge(block_amax, more)
                        factor, stored = _mx_scales(block_amax, element)
                    highest = maximum(highest, block_amax)
                    at = (index - start) // width * 4
                    simd.store32(factors.ctypes.data + at, words(factor))
                    if width == 32:
                        simd.store32(inverses.ctypes.data + at, words(floats(1.0) / factor))
                    if out_kind == CODES:
                        simd.store_first8(scales + index // width, stored, (end - index) // width)
                seen_amax = maximum(seen_amax, highest)
                clips = width == 16 and simd.largest(highest) > simd.largest(limit)
                block = 0
                for index in range(start, end, PAIR):
                    even, odd = pairs.load_pair(source, source_kind, index)
                    if clips:
                        for size in (magnitude(even), magnitude(odd)):
                            clipped = where(size > limit, clipped + 1, clipped)
                    factor, inverse = floats(factors[block]), floats(inverses[block])
                    if width == 16:
                        factor = _halves(factor, floats(factors[block + 1]))
                    block += PAIR // width
                    even, even_code = _quantize(even, element, width, factor, inverse)
                    odd, odd_code = _quantize(odd, element, width, factor, inverse)
                    if out_kind == CODES:
                        pairs.store_codes(out, element, index, even_code, odd_code)
                    else:
                        pairs.store_pair(out, out_kind, index, even, odd)
            task[SEEN], task[CLIPPED] = simd.largest(seen_amax), simd.total(clipped)

    return loop
