"""The Triton programs: one for every format, one that measures an amax, and two that copy.

A launch covers all rows of a table. `owners` has the row that each tile belongs to.

Rounding to E4M3, E2M1 and bf16 uses integer and fp32 arithmetic only. So the programs need no FP8
hardware, and Triton's interpreter, whose own casts round differently, runs a GPU's very logic.
"""

import numpy as np
import triton
import triton.language as tl

from qexport.formats import fp8, fp8_ue8m0, integer, nvfp4
from qexport.formats.stored import REACH
from qexport.kernels import table

_FP8_FLOOR = tl.constexpr(fp8.SMALLEST_AMAX)
_INT_FLOOR = tl.constexpr(integer.SMALLEST_AMAX)
_UE8M0_FLOOR = tl.constexpr(fp8_ue8m0.SMALLEST_AMAX)
_CARRY, _MANTISSA = tl.constexpr(fp8_ue8m0.CARRY), tl.constexpr(fp8_ue8m0.MANTISSA)
_REACH_E4M3, _REACH_E2M1, _REACH_INT8, _REACH_INT4 = (
    tl.constexpr(REACH[bits]) for bits in ((4, 3), (2, 1), 8, 4)
)
_SMALLEST_POWER = tl.constexpr(1 << 22)
# ModelOpt divides NVFP4's amax by a Python number, so torch multiplies by its fp32 reciprocal.
_PER_NVFP4_SPAN = tl.constexpr(float(np.float32(1) / np.float32(nvfp4.Nvfp4.span)))

_SLOT, _ROWS, _COLS = map(tl.constexpr, (table.SLOT, table.ROWS, table.COLS))
_HEIGHT, _WIDTH, _LOW = map(tl.constexpr, (table.HEIGHT, table.WIDTH, table.LOW))
_STRIDE, _SOURCE, _AMAX = map(tl.constexpr, (table.STRIDE, table.SOURCE, table.AMAX))
_OUT, _SCALES = map(tl.constexpr, (table.OUT, table.SCALES))
_TO_BASE = tl.constexpr(table.BASES.start - table.OFFSETS.start)
_FIRST_TILE = tl.constexpr(table.BASES.stop)  # one more column, after the table's own


@triton.jit
def _bits(values: tl.tensor) -> tl.tensor:
    return values.to(tl.int32, bitcast=True)


@triton.jit
def _floats(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _constant(value: tl.constexpr, like: tl.tensor) -> tl.tensor:
    return tl.full(like.shape, value, tl.float32)


@triton.jit
def _round_bf16(values: tl.tensor) -> tl.tensor:
    """The nearest bf16, in the upper half of an int32. NaN stays NaN."""
    bits = _bits(values)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) & -0x10000
    return tl.where((bits & 0x7FFFFFFF) > 0x7F800000, 0x7FC00000, rounded)


@triton.jit
def _load(pointer: tl.tensor, mask: tl.tensor) -> tl.tensor:
    if pointer.dtype.element_ty == tl.bfloat16:
        halves = tl.load(pointer.to(tl.pointer_type(tl.int16)), mask=mask, other=0)
        values = _floats(halves.to(tl.int32) << 16)
    else:
        values = tl.load(pointer, mask=mask, other=0.0).to(tl.float32)
    return values


@triton.jit
def _store(pointer: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    if pointer.dtype.element_ty == tl.bfloat16:
        halves = (_round_bf16(values) >> 16).to(tl.int16)
        tl.store(pointer.to(tl.pointer_type(tl.int16)), halves, mask=mask)
    else:
        tl.store(pointer, values.to(pointer.dtype.element_ty), mask=mask)


@triton.jit
def _small_float(size: tl.tensor, BITS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Round magnitudes to E4M3 or E2M1, as `qexport.kernels.cpu.pairs.small_float` explains."""
    DROPPED: tl.constexpr = 20 if BITS == 8 else 22
    LOWEST: tl.constexpr = 121 if BITS == 8 else 127
    size = tl.minimum(size, 448.0 if BITS == 8 else 6.0)
    binade = tl.maximum(_bits(size) & 0x7F800000, LOWEST << 23)
    magic = _floats(binade + (DROPPED << 23))
    shifted = size + magic
    code = _bits(shifted) + (binade >> DROPPED) - (LOWEST << (23 - DROPPED))
    return shifted - magic, code & 0x7F


@triton.jit
def _signed(
    size: tl.tensor, code: tl.tensor, negative: tl.tensor, BITS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    sign = negative.to(tl.int32)
    return _floats(_bits(size) | (sign << 31)), code | (sign << (BITS - 1))


@triton.jit
def _fp8(
    values: tl.tensor, static_amax: tl.tensor, EXTENSION: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    one = _constant(1.0, static_amax)
    safe = tl.where(static_amax <= _constant(_FP8_FLOOR, static_amax), one, static_amax)
    factor = tl.div_rn(one * 448.0, safe) if EXTENSION else tl.div_rn(one, safe) * 448.0
    back = tl.div_rn(one, factor)
    level, code = _small_float(tl.abs(values) * factor, 8)
    folded, code = _signed(level * back, code, _bits(values) < 0, 8)
    return folded, code, back


@triton.jit
def _ue8m0_amax(amax: tl.tensor) -> tl.tensor:
    bits = ((_bits(tl.maximum(amax, _UE8M0_FLOOR)) + _CARRY) & 0x7F800000) | _MANTISSA
    return tl.where((amax >= 0) & (_bits(amax) < 0x7F800000), _floats(bits), amax)


@triton.jit
def _integer(
    values: tl.tensor,
    static_amax: tl.tensor,
    low: tl.tensor,
    BITS: tl.constexpr,
    EXTENSION: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    top = _constant(127.0 if BITS == 8 else 7.0, static_amax)
    dead = static_amax < _INT_FLOOR if EXTENSION else static_amax <= _INT_FLOOR
    factor = tl.where(dead, 1.0, tl.div_rn(top, static_amax))
    clamped = tl.maximum(tl.minimum(values * tl.where(dead, 0.0, factor), top), low)
    level = (clamped + 12582912.0) - 12582912.0  # 1.5 * 2 ** 23, so the sum rounds to an integer
    code = level.to(tl.int32) & 0xFF if BITS == 8 else level.to(tl.int32) + 8
    # ModelOpt's CUDA kernel gives +0 throughout a dead block, where its CPU code keeps the sign.
    size = tl.div_rn(tl.abs(level), tl.broadcast_to(factor, level.shape))
    folded, _ = _signed(size, code, (_bits(values) < 0) & (static_amax >= _INT_FLOOR), BITS)
    return folded, code, tl.where(dead, 1.0, tl.div_rn(static_amax, top))


@triton.jit
def _nvfp4(
    values: tl.tensor, block_amax: tl.tensor, scale: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    # `/` is approximate on a GPU. ModelOpt's Triton kernel divides with it, so this one does too.
    safe = tl.where(scale > 0, scale, 1.0)
    level, stored = _small_float(block_amax / (6.0 * safe), 8)
    factor = tl.where(scale > 0, level * safe, 1.0)
    dead = factor == 0
    level, code = _small_float(tl.where(dead, 0.0, tl.abs(values) / tl.where(dead, 1.0, factor)), 4)
    folded, code = _signed(level * factor, code, (values < 0) & ~dead, 4)
    return folded, code, tl.where(scale > 0, tl.maximum(stored, 1), 0x38)


@triton.jit
def _mx(
    values: tl.tensor, block_amax: tl.tensor, BITS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    ratio = _bits(tl.div_rn(block_amax, _constant(448.0 if BITS == 8 else 6.0, block_amax)))
    exponent = tl.where(ratio <= _SMALLEST_POWER, 0, (ratio + 0x7FFFFF) >> 23)
    exponent = tl.where(block_amax == 0, 127, exponent)
    factor = _floats(tl.maximum(exponent << 23, _SMALLEST_POWER))
    level, code = _small_float(tl.abs(values) * _floats((254 - exponent) << 23), BITS)
    folded, code = _signed(level * factor, code, values < 0, BITS)
    return folded, code, exponent


@triton.jit
def _given(
    values: tl.tensor, scale: tl.tensor, INTEGER: tl.constexpr, BITS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Under a stored scale. The last result is the magnitude beyond which a value is clipped."""
    divisor = tl.broadcast_to(tl.where(scale == 0, 1.0, scale), values.shape)
    scaled = tl.where(scale == 0, 0.0, tl.div_rn(values, divisor))
    if INTEGER:
        TOP: tl.constexpr = 127.0 if BITS == 8 else 7.0
        level = (tl.maximum(tl.minimum(scaled, TOP), -TOP - 1) + 12582912.0) - 12582912.0
        code = level.to(tl.int32) & 0xFF if BITS == 8 else level.to(tl.int32) + 8
        folded, limit = level * scale, scale * (_REACH_INT8 if BITS == 8 else _REACH_INT4)
    else:
        level, code = _small_float(tl.abs(scaled), BITS)
        folded, code = _signed(level * scale, code, _bits(values) < 0, BITS)
        limit = scale * (_REACH_E4M3 if BITS == 8 else _REACH_E2M1)
    return folded, code, limit


@triton.jit
def _task(rows: tl.tensor, owners: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """This program's row of the table, and which of that row's tiles it works on."""
    row = rows + tl.load(owners + tl.program_id(0)).to(tl.int64) * (_FIRST_TILE + 1)
    return row, tl.program_id(0) - _size(row, _FIRST_TILE)


@triton.jit
def _size(row: tl.tensor, COLUMN: tl.constexpr) -> tl.tensor:
    return tl.load(row + COLUMN).to(tl.int32)


@triton.jit
def _operand(
    row: tl.tensor,
    bases: tl.tensor,
    COLUMN: tl.constexpr,
    TYPE: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tensor:
    address = tl.load(bases + tl.load(row + COLUMN + _TO_BASE)) + tl.load(row + COLUMN)
    pointer = address.to(tl.pointer_type(TYPE))
    if ALIGNED:  # without the hint, each element is a load of its own
        pointer = tl.multiple_of(pointer, 16)
    return pointer


@triton.jit
def _chunks(
    row: tl.tensor,
    tile: tl.tensor,
    WIDTH: tl.constexpr,
    CHUNKS: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A tile is `CHUNKS` runs of `WIDTH` elements, one below the other if the source is transposed.

    Returns their numbers and mask, the elements' numbers, and where the source has those.
    """
    chunk = (tile * CHUNKS + tl.arange(0, CHUNKS))[:, None]
    inside = chunk < _size(row, _ROWS) * (_size(row, _COLS) // WIDTH)
    across = tl.arange(0, WIDTH)[None, :]
    if TRANSPOSED:
        line, column = chunk % _size(row, _ROWS), chunk // _size(row, _ROWS)
        chunk = line * (_size(row, _COLS) // WIDTH) + column
        place = (column * WIDTH + across) * tl.load(row + _STRIDE) + line
    else:
        place = chunk.to(tl.int64) * WIDTH + across
    return chunk, inside, chunk.to(tl.int64) * WIDTH + across, place


@triton.jit
def _blocks(row: tl.tensor, chunk: tl.tensor, WIDTH: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The block that each chunk lies in, and whether it is the first chunk there."""
    per_row, per_block = _size(row, _COLS) // WIDTH, _size(row, _WIDTH) // WIDTH
    line, column, height = chunk // per_row, chunk % per_row, _size(row, _HEIGHT)
    block = line // height * ((per_row + per_block - 1) // per_block) + column // per_block
    return block, (line % height == 0) & (column % per_block == 0)


@triton.jit
def _read(pointer: tl.tensor, mask: tl.tensor, AS_BF16: tl.constexpr) -> tl.tensor:
    values = _load(pointer, mask)
    if AS_BF16:
        values = _floats(_round_bf16(values))
    return values


@triton.jit
def _note_amax(tally: tl.tensor, row: tl.tensor, sizes: tl.tensor) -> None:
    tl.atomic_max(tally + 2 * tl.load(row + _SLOT), tl.max(sizes).to(tl.int64), sem="relaxed")


@triton.jit
def quantize(
    rows: tl.tensor,
    owners: tl.tensor,
    bases: tl.tensor,
    tally: tl.tensor,
    SOURCE: tl.constexpr,
    AS_BF16: tl.constexpr,
    OUT: tl.constexpr,
    ALIGNED: tl.constexpr,
    TILE: tl.constexpr,
    AMAX: tl.constexpr,
    SCALES: tl.constexpr,
    FORMAT: tl.constexpr,
    BITS: tl.constexpr,
    EXTENSION: tl.constexpr,
    WIDTH: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> None:
    """Fold a tile, or with `SCALES` pack it. Each run of `WIDTH` elements lies within one block."""
    CHUNKS: tl.constexpr = TILE // WIDTH
    row, tile = _task(rows, owners)
    chunk, inside, index, place = _chunks(row, tile, WIDTH, CHUNKS, TRANSPOSED)
    values = _read(_operand(row, bases, _SOURCE, SOURCE, ALIGNED) + place, inside, AS_BF16)
    sizes = _bits(values) & 0x7FFFFFFF
    block_amax = tl.max(sizes, axis=1, keep_dims=True)

    if FORMAT == "mx":
        folded, code, stored = _mx(values, _floats(block_amax), BITS)
    elif FORMAT == "nvfp4":
        static_amax = _load(_operand(row, bases, _AMAX, AMAX, False), tile >= 0)
        folded, code, stored = _nvfp4(values, _floats(block_amax), static_amax * _PER_NVFP4_SPAN)
    else:
        block, leader = _blocks(row, chunk, WIDTH)
        static_amax = _load(_operand(row, bases, _AMAX, AMAX, False) + block, inside)
        if FORMAT == "fp8_ue8m0":
            static_amax = _ue8m0_amax(static_amax)
        if FORMAT == "fp8" or FORMAT == "fp8_ue8m0":
            folded, code, stored = _fp8(values, static_amax, EXTENSION)
        elif FORMAT != "integer":
            scale = static_amax * _floats(_size(row, _LOW))
            stored = static_amax if FORMAT == "stored_nvfp4" else scale
            folded, code, static_amax = _given(values, scale, FORMAT == "stored_integer", BITS)
        else:
            low = _size(row, _LOW).to(tl.float32)
            folded, code, stored = _integer(values, static_amax, low, BITS, EXTENSION)

    out = _operand(row, bases, _OUT, OUT, ALIGNED)
    if SCALES is None:
        _store(out + index, folded, inside)
    else:
        if BITS == 8:
            tl.store(out + index, code.to(tl.uint8), mask=inside)
        else:
            even, odd = tl.split(tl.reshape(code, (CHUNKS, WIDTH // 2, 2)))
            byte = chunk.to(tl.int64) * (WIDTH // 2) + tl.arange(0, WIDTH // 2)[None, :]
            tl.store(out + byte, (even | (odd << 4)).to(tl.uint8), mask=inside)
        scales = _operand(row, bases, _SCALES, SCALES, False)
        if FORMAT == "mx" or FORMAT == "nvfp4":
            tl.store(scales + chunk, stored.to(tl.uint8), mask=inside)
        elif FORMAT == "stored_nvfp4":
            _, byte_code = _small_float(stored, 8)
            tl.store(scales + chunk, byte_code.to(tl.uint8), mask=inside)
        elif scales.dtype.element_ty == tl.uint8:
            tl.store(scales + block, (_bits(stored) >> 23).to(tl.uint8), mask=inside & leader)
        else:
            if scales.dtype.element_ty == tl.float16:
                stored = tl.maximum(stored, _INT_FLOOR)
            _store(scales + block, stored, inside & leader)

    if FORMAT != "mx":
        limits = tl.where(static_amax < 0, 0x7FC00000, _bits(static_amax) & 0x7FFFFFFF)
        block_amax = tl.maximum(block_amax, limits)
        clipped = tl.sum((sizes > limits).to(tl.int32))
        count = tally + 2 * tl.load(row + _SLOT) + 1
        tl.atomic_add(count, clipped.to(tl.int64), mask=clipped > 0, sem="relaxed")
    _note_amax(tally, row, block_amax)


@triton.jit
def measure(
    rows: tl.tensor,
    owners: tl.tensor,
    bases: tl.tensor,
    tally: tl.tensor,
    SOURCE: tl.constexpr,
    AS_BF16: tl.constexpr,
    OUT: tl.constexpr,
    ALIGNED: tl.constexpr,
    TILE: tl.constexpr,
    WIDTH: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> None:
    """Raise the amax of each block that a tile touches. Magnitudes order as their bits do."""
    row, tile = _task(rows, owners)
    chunk, inside, _, place = _chunks(row, tile, WIDTH, TILE // WIDTH, TRANSPOSED)
    values = _read(_operand(row, bases, _SOURCE, SOURCE, ALIGNED) + place, inside, AS_BF16)
    sizes = tl.max(_bits(values) & 0x7FFFFFFF, axis=1, keep_dims=True)
    out = _operand(row, bases, _OUT, OUT, False)
    block, _ = _blocks(row, chunk, WIDTH)
    # Atomics on one address take turns. A tile of rows or of a tensor has few blocks, so its lowest
    # and its highest get one each.
    lowest = tl.min(tl.where(inside, block, 0x7FFFFFFF))
    highest = tl.max(tl.where(inside, block, 0))
    tl.atomic_max(out + lowest, tl.max(tl.where(block == lowest, sizes, 0)), sem="relaxed")
    rest = tl.max(tl.where(block == highest, sizes, 0))
    tl.atomic_max(out + highest, rest, mask=highest > lowest, sem="relaxed")
    between = inside & (block > lowest) & (block < highest)
    tl.atomic_max(out + block, sizes, mask=between, sem="relaxed")
    _note_amax(tally, row, sizes)


@triton.jit
def copy(
    rows: tl.tensor,
    owners: tl.tensor,
    bases: tl.tensor,
    tally: tl.tensor,
    SOURCE: tl.constexpr,
    AS_BF16: tl.constexpr,
    OUT: tl.constexpr,
    ALIGNED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Tally the largest magnitude of a tile, and with `OUT` copy it."""
    row, tile = _task(rows, owners)
    left = tl.load(row + _ROWS) - tile.to(tl.int64) * TILE
    if left >= TILE:  # a mask that may end anywhere would keep the loads from being vectors
        _copy(row, tile, TILE, bases, tally, SOURCE, AS_BF16, OUT, ALIGNED, TILE)
    else:
        _copy(row, tile, left, bases, tally, SOURCE, AS_BF16, OUT, ALIGNED, TILE)


@triton.jit
def _copy(
    row: tl.tensor,
    tile: tl.tensor,
    count: tl.tensor,
    bases: tl.tensor,
    tally: tl.tensor,
    SOURCE: tl.constexpr,
    AS_BF16: tl.constexpr,
    OUT: tl.constexpr,
    ALIGNED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    index, inside = tile.to(tl.int64) * TILE + tl.arange(0, TILE), tl.arange(0, TILE) < count
    values = _read(_operand(row, bases, _SOURCE, SOURCE, ALIGNED) + index, inside, AS_BF16)
    if OUT is not None:
        _store(_operand(row, bases, _OUT, OUT, ALIGNED) + index, values, inside)
    _note_amax(tally, row, _bits(values) & 0x7FFFFFFF)


@triton.jit
def scatter(
    rows: tl.tensor,
    owners: tl.tensor,
    bases: tl.tensor,
    tally: tl.tensor,
    WORD: tl.constexpr,
    ALIGNED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Copy a tile of a dense matrix into one whose rows are further apart."""
    row, tile = _task(rows, owners)
    cols, first = tl.load(row + _COLS), tile.to(tl.int64) * TILE
    index = first + tl.arange(0, TILE)
    inside = index < tl.load(row + _ROWS) * cols
    words = tl.load(_operand(row, bases, _SOURCE, WORD, ALIGNED) + index, mask=inside)
    # One division in 64 bits for the tile, and one in 32 for each word.
    lines = ((first % cols).to(tl.uint32) + tl.arange(0, TILE)) // cols.to(tl.uint32)
    skipped = (first // cols + lines) * (tl.load(row + _WIDTH) - cols)
    tl.store(_operand(row, bases, _OUT, WORD, ALIGNED) + index + skipped, words, mask=inside)
