"""Reading, rounding and writing 32 neighbouring elements as two vectors.

A *pair* is the even and the odd elements. Two bf16 values share a 32-bit word and two codes share a
byte or a 16-bit word, so in this order they are split and joined with shifts, not shuffles.
"""

from typing import Any

from numba import njit

from qexport.kernels.cpu import simd
from qexport.kernels.cpu.simd import floats, maximum, minimum, words

PAIR = 2 * simd.LANES

# How a tensor is held in memory. FP32_AS_BF16 is an fp32 master that is quantized as bf16.
BF16, FP16, FP32, FP32_AS_BF16, CODES = range(5)
# What an element is rounded to.
E4M3, E2M1, INT8, INT4 = range(4)

SIGN, MAGNITUDE, EXPONENT = 0x80000000, 0x7FFFFFFF, 0x7F800000
_AHEAD = 2048  # bytes; far enough to hide the memory's latency behind the arithmetic

helper = njit(forceinline=True, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)

evens = simd.shuffler(list(range(0, PAIR, 2)))
odds = simd.shuffler(list(range(1, PAIR, 2)))
_zip_low = simd.shuffler([lane // 2 + lane % 2 * 16 for lane in range(16)])
_zip_high = simd.shuffler([8 + lane // 2 + lane % 2 * 16 for lane in range(16)])


@helper
def magnitude(values: Any) -> Any:
    """Absolute values as bits. As integers they order like floats, with NaN above infinity."""
    return words(values) & MAGNITUDE


@helper
def _round_bf16(values: Any) -> Any:
    """Bits whose upper half is the nearest bf16. The values must not be NaN."""
    bits = words(values)
    return bits + 0x7FFF + ((bits >> 16) & 1)


@helper
def as_bf16(bits: Any) -> Any:
    rounded = _round_bf16(bits) & 0xFFFF0000
    return simd.where(magnitude(bits) > EXPONENT, bits, rounded)


@helper
def load_pair(address: int, kind: int, index: int) -> Any:
    """Elements `index` to `index + 31` as fp32."""
    if kind <= FP16:
        simd.prefetch(address + 2 * index + _AHEAD)
        both = simd.load32(address + 2 * index)
        if kind == BF16:
            return floats(both << 16), floats(both & 0xFFFF0000)
        return simd.from_half(both), simd.from_half(both >> 16)
    simd.prefetch(address + 4 * index + _AHEAD)
    simd.prefetch(address + 4 * index + _AHEAD + 64)
    low, high = simd.load32(address + 4 * index), simd.load32(address + 4 * index + 64)
    if kind == FP32_AS_BF16:
        low, high = as_bf16(low), as_bf16(high)
    return floats(evens(low, high)), floats(odds(low, high))


@helper
def store_pair(address: int, kind: int, index: int, even: Any, odd: Any) -> None:
    if kind == BF16:
        both = (_round_bf16(even) >> 16) | (_round_bf16(odd) & 0xFFFF0000)
        simd.store32(address + 2 * index, both)
    elif kind == FP16:
        simd.store32(address + 2 * index, simd.to_half(even) | (simd.to_half(odd) << 16))
    else:
        simd.store32(address + 4 * index, words(_zip_low(even, odd)))
        simd.store32(address + 4 * index + 64, words(_zip_high(even, odd)))


@helper
def store_codes(address: int, element: int, index: int, even: Any, odd: Any) -> None:
    """Each lane holds one code and no other bits."""
    if element == E4M3 or element == INT8:  # noqa: SIM109 (Numba folds this, but not `in`)
        simd.store16(address + index, even | (odd << 8))
    else:
        simd.store8(address + (index >> 1), even | (odd << 4))


@helper
def load_some(address: int, kind: int, index: int, count: int) -> Any:
    """Up to 16 elements in their own order as fp32, and zeros after them."""
    if kind == FP32:
        return floats(simd.load_first32(address + 4 * index, count))
    halves = simd.load_first16(address + 2 * index, count)
    return floats(halves << 16) if kind == BF16 else simd.from_half(halves)


@helper
def store_some(address: int, kind: int, index: int, count: int, values: Any) -> None:
    if kind == FP32:
        simd.store_first32(address + 4 * index, words(values), count)
    else:
        halves = _round_bf16(values) >> 16 if kind == BF16 else simd.to_half(values)
        simd.store_first16(address + 2 * index, halves, count)


@helper
def small_float(size: Any, element: int) -> Any:
    """Round magnitudes to E4M3 or E2M1, saturating. Returns the levels and the unsigned codes.

    Adding a power of two whose last place is the small float's makes the adder round to even,
    and leaves the significand in the sum's lowest bits.
    """
    if element == E4M3:
        top, dropped, lowest = 448.0, 20, 121
    else:
        top, dropped, lowest = 6.0, 22, 127
    size = minimum(size, top)
    binade = maximum(words(size) & EXPONENT, lowest << 23)
    magic = floats(binade + (dropped << 23))
    shifted = size + magic
    code = words(shifted) + (binade >> dropped) - (lowest << (23 - dropped))
    return shifted - magic, code & 0x7F


@helper
def signed_level(level: Any, like: Any) -> Any:
    return floats(words(level) | (words(like) & SIGN))


@helper
def signed_code(code: Any, like: Any, element: int) -> Any:
    if element == E4M3:
        return code | ((words(like) >> 24) & 0x80)
    return code | ((words(like) >> 28) & 0x8)
