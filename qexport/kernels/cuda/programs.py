"""The Triton programs: one for every format, and one that copies.

Rounding to E4M3, E2M1 and bf16 uses integer and fp32 arithmetic only. So the programs need no FP8
hardware, and Triton's interpreter, whose own casts round differently, runs a GPU's very logic.
"""

import triton
import triton.language as tl

from qexport.formats import fp8, fp8_ue8m0, integer

_FP8_FLOOR = tl.constexpr(fp8.SMALLEST_AMAX)
_INT_FLOOR = tl.constexpr(integer.SMALLEST_AMAX)
_UE8M0_FLOOR = tl.constexpr(fp8_ue8m0.SMALLEST_AMAX)
_CARRY, _MANTISSA = tl.constexpr(fp8_ue8m0.CARRY), tl.constexpr(fp8_ue8m0.MANTISSA)
_SMALLEST_POWER = tl.constexpr(1 << 22)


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


@triton.jit(do_not_specialize=["slot", "chunks", "per_row", "height", "per_block", "across"])
def quantize(
    source: tl.tensor,
    amax: tl.tensor,
    global_scale: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    tally: tl.tensor,
    slot: tl.tensor,
    chunks: tl.tensor,
    per_row: tl.tensor,
    height: tl.tensor,
    per_block: tl.tensor,
    across: tl.tensor,
    low: tl.tensor,
    FORMAT: tl.constexpr,
    BITS: tl.constexpr,
    EXTENSION: tl.constexpr,
    PACK: tl.constexpr,
    AS_BF16: tl.constexpr,
    WIDTH: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    """Fold or pack `CHUNKS` chunks: runs of `WIDTH` elements that lie within one block.

    A row has `per_row` chunks and `across` blocks. A block is `height` rows by `per_block` chunks.
    """
    chunk = (tl.program_id(0) * CHUNKS + tl.arange(0, CHUNKS))[:, None]
    inside = chunk < chunks
    index = chunk.to(tl.int64) * WIDTH + tl.arange(0, WIDTH)[None, :]
    values = _load(source + index, inside)
    if AS_BF16:
        values = _floats(_round_bf16(values))
    sizes = _bits(values) & 0x7FFFFFFF
    block_amax = tl.max(sizes, axis=1, keep_dims=True)

    if FORMAT == "mx":
        folded, code, stored = _mx(values, _floats(block_amax), BITS)
    elif FORMAT == "nvfp4":
        static_amax = _load(amax + chunk * 0, inside)
        folded, code, stored = _nvfp4(values, _floats(block_amax), tl.load(global_scale))
    else:
        row, column = chunk // per_row, chunk % per_row
        block = row // height * across + column // per_block
        static_amax = _load(amax + block, inside)
        if FORMAT == "fp8_ue8m0":
            static_amax = _ue8m0_amax(static_amax)
        if FORMAT == "fp8" or FORMAT == "fp8_ue8m0":
            folded, code, stored = _fp8(values, static_amax, EXTENSION)
        else:
            folded, code, stored = _integer(values, static_amax, low, BITS, EXTENSION)

    if not PACK:
        _store(out + index, folded, inside)
    else:
        if BITS == 8:
            tl.store(out + index, code.to(tl.uint8), mask=inside)
        else:
            even, odd = tl.split(tl.reshape(code, (CHUNKS, WIDTH // 2, 2)))
            byte = chunk.to(tl.int64) * (WIDTH // 2) + tl.arange(0, WIDTH // 2)[None, :]
            tl.store(out + byte, (even | (odd << 4)).to(tl.uint8), mask=inside)
        if FORMAT == "mx" or FORMAT == "nvfp4":
            tl.store(scales + chunk, stored.to(tl.uint8), mask=inside)
        else:
            if scales.dtype.element_ty == tl.float16:
                stored = tl.maximum(stored, _INT_FLOOR)
            leader = (row % height == 0) & (column % per_block == 0)
            _store(scales + block, stored, inside & leader)

    if FORMAT != "mx":
        limits = tl.where(static_amax < 0, 0x7FC00000, _bits(static_amax) & 0x7FFFFFFF)
        block_amax = tl.maximum(block_amax, limits)
        clipped = tl.sum((sizes > limits).to(tl.int32))
        tl.atomic_add(tally + 2 * slot + 1, clipped.to(tl.int64), mask=clipped > 0, sem="relaxed")
    tl.atomic_max(tally + 2 * slot, tl.max(block_amax).to(tl.int64), sem="relaxed")


@triton.jit(do_not_specialize=["slot"])
def copy(
    source: tl.tensor,
    out: tl.tensor,
    tally: tl.tensor,
    slot: tl.tensor,
    count: tl.tensor,
    STORE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Tally the largest magnitude of `TILE` elements, and with `STORE` copy them."""
    index = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    values = _load(source + index, index < count)
    if STORE:
        _store(out + index, values, index < count)
    tl.atomic_max(tally + 2 * slot, tl.max(_bits(values) & 0x7FFFFFFF).to(tl.int64), sem="relaxed")
