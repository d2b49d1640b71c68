"""Rounds bf16 to NVFP4 in half words, with no division for each element.

The bits of a positive bf16 order like its value, and adding `_BINADE` to them doubles it. So four
thresholds for each block tell which level any of its elements rounds to, and the block's factor
times 1 and times 0.75 give every level's value. That holds while all of these are normal numbers.
"""

from typing import Any

from qexport.kernels.cpu import pairs, simd
from qexport.kernels.cpu.pairs import PAIR, helper
from qexport.kernels.cpu.simd import LANES, excess, floats, halves, maximum, minimum, where, words

BLOCKS = 128
"""How many a table holds."""
SMALLEST_SCALE = 2.0**-114
"""Above this global scale the lowest threshold, which is 2 ** -11 of it, is a normal number."""

_BINADE, _BINADES = 0x80, 0xFF80
# The columns of a table. Each has a half word for each block, and so a word for each pair.
_COLUMNS = range(0, 20 * BLOCKS, 2 * BLOCKS)
_TO_ZERO, _TO_HALF, _TO_THREES, _TO_POWERS, _SIGN = _COLUMNS[:5]
_HALF, _THREE_QUARTERS, _ONE, _SIX, _END = _COLUMNS[5:]
new_table = simd.stack(_END)

# With a pair's two blocks interleaved, one word holds what every lane needs to know of its block.
_interleave = simd.shuffler([lane // 2 + lane % 2 * LANES for lane in range(PAIR)])
_separate = simd.shuffler([*range(0, PAIR, 2), *range(1, PAIR, 2)])


@helper
def _threshold(factor: Any, middle: float, tie_rises: bool) -> Any:
    """In each word's upper half, the largest bf16 that rounds to the level below `middle`."""
    near = words(factor * (middle * (1 + 2.0**-12))) & 0xFFFF0000  # it is this or the one before
    quotient = floats(near) / factor
    return where(floats(middle) <= quotient if tie_rises else quotient > middle, near - 1, near)


@helper
def _thresholds(factors: Any, middle: float, tie_rises: bool) -> Any:
    even = _threshold(factors.even, middle, tie_rises)
    return pairs.upper_halves(even, _threshold(factors.odd, middle, tie_rises))


@helper
def fill(table: int, block: int, factors: Any, signs: Any, folds: bool) -> None:
    """Enter 32 blocks, from the `Pair` of their factors and the sign bits that they keep."""
    entry = table + 2 * block
    # The largest magnitudes that round to 0 and to 0.5.
    simd.store16(entry + _TO_ZERO, factors.upper - 2 * _BINADE)
    simd.store16(entry + _TO_HALF, _thresholds(factors, 0.75, True))
    # Each whole binade above these reaches one more of the levels 1.5, 3 and 6, or of 2 and 4.
    simd.store16(entry + _TO_THREES, _thresholds(factors, 1.25, False) - (_BINADE - 1))
    simd.store16(entry + _TO_POWERS, _thresholds(factors, 1.75, True) - (_BINADE - 1))
    simd.store16(entry + _SIGN, signs)
    if folds:
        one = pairs.to_bf16(factors.even, factors.odd)
        three_quarters = pairs.to_bf16(factors.even * 0.75, factors.odd * 0.75)
        simd.store16(entry + _HALF, one - _BINADE)
        simd.store16(entry + _THREE_QUARTERS, three_quarters)
        simd.store16(entry + _ONE, one)
        simd.store16(entry + _SIX, three_quarters + 3 * _BINADE)


@helper
def _read(address: int) -> Any:
    return halves(simd.load_one(address))


@helper
def quantize(table: int, block: int, values: Any, folds: bool) -> Any:
    """The folded values, or the codes, of the bf16 `values` of a block and of the next."""
    entry, values = table + 2 * block, _interleave(values, values)
    size, sign = values & 0x7FFF, (values - 1) & values & _read(entry + _SIGN)  # -0 is positive
    threes = excess(size, _read(entry + _TO_THREES))
    powers = excess(size, _read(entry + _TO_POWERS))
    if folds:
        threes = (threes & _BINADES) + _read(entry + _THREE_QUARTERS)
        result = maximum(threes, (powers & _BINADES) + _read(entry + _ONE))
        half, six = _read(entry + _HALF), _read(entry + _SIX)
    else:
        result = (threes >> 7) + (powers >> 7) + 2
        half, six, sign = halves(1), halves(7), sign >> 12
    result = where(size > _read(entry + _TO_HALF), minimum(result, six), half)
    result = where(size > _read(entry + _TO_ZERO), result | sign, sign)
    return _separate(result, result)
