"""The loop for FP8, INT8 and INT4: one floating-point scale per block of any size."""

from typing import Any

import numpy as np

from qexport.formats import fp8, integer
from qexport.formats.fp8_ue8m0 import CARRY, EXPONENT, MANTISSA, SMALLEST_AMAX
from qexport.kernels.cpu import pairs, simd
from qexport.kernels.cpu.loops import CLIPPED, FIRST, LAST, SEEN
from qexport.kernels.cpu.pairs import CODES, E4M3, FP16, INT8, PAIR, helper, magnitude
from qexport.kernels.cpu.simd import LANES, floats, maximum, minimum, where, words
from qexport.kernels.table import AMAX, COLS, HEIGHT, LOW, OUT, SCALES, SOURCE, WIDTH

_FP8_FLOOR, _INT_FLOOR = fp8.SMALLEST_AMAX, integer.SMALLEST_AMAX
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the lowest bits


@helper
def _measure(
    source: int, kind: int, first: int, last: int, cols: int, width: int, amax_args: Any
) -> None:
    """Each block's largest magnitude over the rows `first` to `last`."""
    bits = amax_args.view(np.uint32)
    bits[:] = 0
    for row in range(first, last):
        for block, left in enumerate(range(0, cols, width)):
            seen_amax = words(bits[block])
            for col in range(left, min(left + width, cols), PAIR):
                even, odd = pairs.load_pair(source, kind, row * cols + col)
                seen_amax = maximum(seen_amax, maximum(magnitude(even), magnitude(odd)))
            bits[block] = simd.largest(seen_amax)


@helper
def _factors(amax_args: Any, element: int) -> Any:
    """For the amax of 16 blocks: the factor into levels, what undoes it, and the stored scale."""
    if element == E4M3:
        factor = floats(1.0) / where(amax_args <= _FP8_FLOOR, 1.0, amax_args) * 448.0
        back = floats(1.0) / factor
        return factor, back, back
    top = 127.0 if element == INT8 else 7.0
    dead = amax_args <= _INT_FLOOR
    factor = floats(top) / amax_args
    return where(dead, 0.0, factor), where(dead, 1.0, factor), where(dead, 1.0, amax_args / top)


@helper
def _quantize(values: Any, element: int, low: float, factor: Any, back: Any) -> Any:
    """The folded values and the codes. The compiler drops whichever is not used."""
    if element == E4M3:
        level, code = pairs.small_float(floats(magnitude(values)) * factor, E4M3)
        return pairs.signed_level(level * back, values), pairs.signed_code(code, values, E4M3)
    clamped = maximum(minimum(values * factor, 127.0 if element == INT8 else 7.0), low)
    if element == INT8:
        code = words(clamped + _ROUNDER) & 0xFF
    else:
        code = words(clamped + (_ROUNDER + 8)) & 0xF
    return simd.round_even(clamped) / back, code


def build(element: int, ue8m0: int, source_kind: int, out_kind: int, signature: str) -> Any:
    def loop(tasks: Any, amax_kind: int, scale_kind: int) -> None:
        """Quantize each task's rows. An address of 0 for the amax has it measured."""
        signature  # noqa: B018 (makes it part of the cache key)
        for task in tasks:
            first, last, cols = task[FIRST], task[LAST], task[COLS]
            height, width, low = task[HEIGHT], task[WIDTH], np.float32(task[LOW])
            source, amax, out, scales = task[SOURCE], task[AMAX], task[OUT], task[SCALES]
            across = (cols + width - 1) // width
            table = np.zeros((3, across + LANES), np.float32)
            amax_args, factors, backs = table[0], table[1], table[2]
            seen_amax, clipped = words(0), words(0)
            for strip in range(first // height, (last + height - 1) // height):
                top, bottom = max(first, strip * height), min(last, (strip + 1) * height)
                if amax == 0:
                    _measure(source, source_kind, top, bottom, cols, width, amax_args)
                for block in range(0, across, LANES):
                    index, count = strip * across + block, across - block
                    if amax == 0:
                        some = floats(simd.load32(amax_args.ctypes.data + 4 * block))
                    else:
                        some = pairs.load_some(amax, amax_kind, index, count)
                        seen_amax = maximum(
                            seen_amax, words(some + 0.0)
                        )  # a negative amax counts as NaN
                    if ue8m0:
                        some = floats(
                            (words(maximum(some, SMALLEST_AMAX)) + CARRY) & EXPONENT | MANTISSA
                        )
                    simd.store32(amax_args.ctypes.data + 4 * block, words(some))
                    factor, back, stored = _factors(some, element)
                    simd.store32(factors.ctypes.data + 4 * block, words(factor))
                    simd.store32(backs.ctypes.data + 4 * block, words(back))
                    if out_kind == CODES:
                        if scale_kind == FP16:
                            stored = maximum(stored, 2.0**-24)
                        pairs.store_some(scales, scale_kind, index, count, stored)
                for row in range(top, bottom):
                    index, end, block = row * cols, (row + 1) * cols, 0
                    while index < end:
                        limit = words(floats(amax_args[block]))
                        factor, back = floats(factors[block]), floats(backs[block])
                        stop = min(index + width, end)
                        while index < stop:
                            even, odd = pairs.load_pair(source, source_kind, index)
                            for size in (magnitude(even), magnitude(odd)):
                                seen_amax = maximum(seen_amax, size)
                                clipped = where(size > limit, clipped + 1, clipped)
                            even, even_code = _quantize(even, element, low, factor, back)
                            odd, odd_code = _quantize(odd, element, low, factor, back)
                            if out_kind == CODES:
                                pairs.store_codes(out, element, index, even_code, odd_code)
                            else:
                                pairs.store_pair(out, out_kind, index, even, odd)
                            index += PAIR
                        block += 1
            task[SEEN], task[CLIPPED] = simd.largest(seen_amax), simd.total(clipped)

    return loop
