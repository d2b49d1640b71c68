"""Reading, rounding and writing 32 neighbouring elements at a time.

A *pair* is the even and the odd elements, as two vectors of fp32. Two bf16 values share a word, so
in this order they are split with a shift and a mask. Whatever needs only 16 bits (signs, codes, the
magnitudes of bf16) is done for all 32 at once, on half words in the elements' own order.
"""

from typing import Any, NamedTuple

from numba import njit

from qexport.kernels.cpu import simd
from qexport.kernels.cpu.simd import floats, halves, maximum, where, words

PAIR = 2 * simd.LANES

# How a tensor is held in memory. FP32_AS_BF16 is an fp32 master that is quantized as bf16.
BF16, FP16, FP32, FP32_AS_BF16, CODES = range(5)
# What an element is rounded to.
E4M3, E2M1, INT8, INT4 = range(4)

MAGNITUDE, EXPONENT = 0x7FFFFFFF, 0x7F800000
_NAN = 0x7FC00000
_AHEAD = 4096  # elements; far enough to hide the memory's latency behind the arithmetic

helper = njit(forceinline=True, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)

evens = simd.shuffler(list(range(0, PAIR, 2)))
odds = simd.shuffler(list(range(1, PAIR, 2)))
_zip_low = simd.shuffler([lane // 2 + lane % 2 * 16 for lane in range(16)])
_zip_high = simd.shuffler([8 + lane // 2 + lane % 2 * 16 for lane in range(16)])
_lower = simd.shuffler([lane + lane % 2 * (PAIR - 1) for lane in range(PAIR)])
_upper = simd.shuffler([1 + lane + lane % 2 * (PAIR - 1) for lane in range(PAIR)])


class Pair(NamedTuple):
    """32 elements. The compiler drops the fields that are not used."""

    even: Any
    odd: Any
    upper: Any
    """The upper 16 bits of each: its sign, and for bf16 all of it."""


@helper
def lower_halves(even: Any, odd: Any) -> Any:
    return _lower(halves(even), halves(odd))


@helper
def upper_halves(even: Any, odd: Any) -> Any:
    return _upper(halves(even), halves(odd))


@helper
def magnitude(values: Any) -> Any:
    """Absolute values as bits. As integers they order like floats, with NaN above infinity."""
    return words(values) & MAGNITUDE


@helper
def is_bf16(kind: int) -> bool:
    return (kind == BF16) | (kind == FP32_AS_BF16)


@helper
def to_bf16(even: Any, odd: Any) -> Any:
    """The nearest bf16, as half words. A NaN may become another value."""
    upper = upper_halves(even, odd)
    return where((lower_halves(even, odd) | (upper & 1)) > 0x8000, upper + 1, upper)


@helper
def _from_bf16(upper: Any) -> Pair:
    return Pair(floats(words(upper) << 16), floats(words(upper) & 0xFFFF0000), upper)


@helper
def as_bf16(even: Any, odd: Any) -> Pair:
    """The nearest bf16. A NaN stays one."""
    even = where(magnitude(even) > EXPONENT, _NAN, words(even))
    return _from_bf16(to_bf16(even, where(magnitude(odd) > EXPONENT, _NAN, words(odd))))


@helper
def prefetch(address: int, kind: int, index: int) -> None:
    """Start reading a pair that lies well after element `index`."""
    if kind <= FP16:
        simd.prefetch(address + 2 * (index + _AHEAD))
    else:
        simd.prefetch(address + 4 * (index + _AHEAD))
        simd.prefetch(address + 4 * (index + _AHEAD) + 64)


@helper
def load_pair(address: int, kind: int, index: int) -> Pair:
    """Elements `index` to `index + 31`."""
    if kind <= FP16:
        both = simd.load32(address + 2 * index)
        if kind == BF16:
            return _from_bf16(halves(both))
        return Pair(simd.from_half(both), simd.from_half(both >> 16), halves(both))
    low, high = simd.load32(address + 4 * index), simd.load32(address + 4 * index + 64)
    even, odd = evens(low, high), odds(low, high)
    if kind == FP32:
        return Pair(floats(even), floats(odd), upper_halves(even, odd))
    return as_bf16(even, odd)


@helper
def sizes(pair: Pair, kind: int) -> Any:
    """The absolute values of the even and the odd elements."""
    if is_bf16(kind):
        positive = _from_bf16(pair.upper & 0x7FFF)
        return positive.even, positive.odd
    return floats(magnitude(pair.even)), floats(magnitude(pair.odd))


@helper
def negatives(pair: Pair, kind: int) -> Any:
    """Half words whose highest bit is set for the elements below zero, and so not for -0."""
    if kind == FP32:
        return upper_halves(pair.even + 0.0, pair.odd + 0.0)
    return (pair.upper - 1) & pair.upper


# A *peak* is a vector of largest magnitudes so far. For 16-bit values a word holds two of them.


@helper
def peak(pair: Pair, kind: int) -> Any:
    if kind == FP32:
        return maximum(magnitude(pair.even), magnitude(pair.odd))
    return words(pair.upper & 0x7FFF)


@helper
def higher(first: Any, second: Any, kind: int) -> Any:
    """The peak of two peaks."""
    if kind == FP32:
        return maximum(first, second)
    return words(maximum(halves(first), halves(second)))


@helper
def peak_bits(peak: Any, kind: int) -> Any:
    """The largest magnitude in each word of a peak, as the bits of an fp32."""
    if kind == FP32:
        return peak
    upper = maximum(peak << 16, peak & 0xFFFF0000)
    return words(simd.from_half(upper >> 16)) if kind == FP16 else upper


@helper
def as_limit(amax: Any, kind: int) -> Any:
    """The bits of an fp32 amax, as `count_beyond` takes them."""
    return (amax & 0xFFFF0000) | (amax >> 16) if is_bf16(kind) else amax


@helper
def count_beyond(pair: Pair, kind: int, limit: Any) -> int:
    if is_bf16(kind):
        return simd.count(pair.upper & 0x7FFF > halves(limit))
    return simd.count(magnitude(pair.even) > limit) + simd.count(magnitude(pair.odd) > limit)


@helper
def store_halves(address: int, index: int, values: Any) -> None:
    """A store reads its cache line first, so that is prefetched too."""
    prefetch(address, BF16, index)
    simd.store16(address + 2 * index, values)


@helper
def store_pair(address: int, kind: int, index: int, even: Any, odd: Any, signs: Any) -> None:
    """Round values to `kind`, and set the sign bits `signs` in them."""
    if kind == BF16:
        store_halves(address, index, to_bf16(even, odd) | signs)
    elif kind == FP16:
        both = lower_halves(simd.to_half(even), simd.to_half(odd))
        store_halves(address, index, both | signs)
    else:
        prefetch(address, FP32, index)
        even, odd = words(even) | (words(signs) << 16), words(odd) | (words(signs) & 0xFFFF0000)
        simd.store32(address + 4 * index, _zip_low(even, odd))
        simd.store32(address + 4 * index + 64, _zip_high(even, odd))


@helper
def store_codes(address: int, element: int, index: int, codes: Any, signs: Any) -> None:
    """Each half word of `codes` has one code in its lower byte, and no other bits there."""
    if element == E4M3 or element == INT8:  # noqa: SIM109 (Numba folds this, but not `in`)
        simd.store8(address + index, codes | (signs >> 8))
    else:
        both = words(codes | (signs >> 12))
        simd.store8(address + (index >> 1), both | (both >> 12))


@helper
def load_some(address: int, kind: int, index: int, count: int) -> Any:
    """Up to 16 elements in their own order as fp32, and zeros after them."""
    if kind == FP32:
        return floats(simd.load_first32(address + 4 * index, count))
    bits = simd.load_first16(address + 2 * index, count)
    return floats(bits << 16) if kind == BF16 else simd.from_half(bits)


@helper
def store_some(address: int, kind: int, index: int, count: int, values: Any) -> None:
    if kind == FP32:
        simd.store_first32(address + 4 * index, words(values), count)
    else:
        bits = words(to_bf16(values, values)) if kind == BF16 else simd.to_half(values)
        simd.store_first16(address + 2 * index, bits, count)


@helper
def _small_float(element: int) -> tuple[int, int]:
    """The bits of its mantissa, and the exponent of its smallest normal number as fp32 has it."""
    return (3, 121) if element == E4M3 else (1, 127)


@helper
def _shifted(size: Any, element: int) -> Any:
    """Round magnitudes that are within the range of E4M3 or E2M1.

    Adding a power of two whose last place is the small float's makes the adder round to even,
    and leaves the significand in the sum's lowest bits. Those bits start out as minus the
    exponent's bias, which saves subtracting it. Returns the sum, and the binade of `size`.
    """
    mantissa, lowest = _small_float(element)
    unbias = -(lowest << mantissa) & 0xFFFF
    binade = floats(maximum(words(size) & EXPONENT | unbias, lowest << 23 | unbias))
    return simd.add_product(size, binade, 1 << (23 - mantissa)), binade


@helper
def small_levels(size: Any, element: int) -> Any:
    """The nearest levels of E4M3 or E2M1, for magnitudes within its range."""
    shifted, binade = _shifted(size, element)
    return simd.add_product(shifted, binade, -(1 << (23 - _small_float(element)[0])))


@helper
def small_codes(even: Any, odd: Any, element: int) -> Any:
    """The codes of `small_levels`, as half words."""
    (even, even_binade), (odd, odd_binade) = _shifted(even, element), _shifted(odd, element)
    exponent = upper_halves(even_binade, odd_binade) >> (7 - _small_float(element)[0])
    return lower_halves(even, odd) + exponent
