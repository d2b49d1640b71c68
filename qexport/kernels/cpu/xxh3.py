"""XXH3-64 of whole cache lines, a line at a time, so that a loop can hash what it reads anyway.

It follows xxHash's specification, with the default secret and no seed.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import register_jitable

from qexport.kernels.cpu.lines import LINE, TYPE, WORDS, load, load_word, operation, word

_SECRET = np.frombuffer(
    bytes.fromhex(
        "b8fe6c3923a44bbe7c01812cf721ad1cded46de9839097db7240a4a4b7b3671f"
        "cb79e64eccc0e578825ad07dccff7221b8084674f743248ee03590e6813a264c"
        "3c2852bb91c300cb88d0658b1b532ea371644897a20df94e3819ef46a9deacd8"
        "a8fa763fe39c343ff9dcbbc7c70b4f1d8a51e04bcdb45931c89f7ec9d9787364"
        "eac5ac8334d3ebc3c581a0fffa1363eb170ddd51b7f0da49d316552629d4689e"
        "2b16be587d47a1fc8ff8b8d17ad031ce45cb3a8f95160428afd7fbcabb4b407e"
    ),
    np.uint8,
)
_PRIME32, _PRIME64 = 0x9E3779B1, 0x9E3779B185EBCA87
_START = np.array(
    [
        *(0xC2B2AE3D, _PRIME64, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9),
        *(0x85EBCA77C2B2AE63, 0x85EBCA77, 0x27D4EB2F165667C5, _PRIME32),
    ],
    np.uint64,
)
_LENGTH_FACTOR, _AVALANCHE_FACTOR = np.uint64(_PRIME64), np.uint64(0x165667919E3779F9)


def _each(value: int) -> Any:
    return ir.Constant(WORDS, [value] * WORDS.count)


def _emit_accumulate(builder: Any, state: Any, line: Any, key: Any) -> Any:
    keyed = builder.xor(line, key)
    product = builder.mul(builder.and_(keyed, _each(0xFFFFFFFF)), builder.lshr(keyed, _each(32)))
    neighbours = ir.Constant(ir.VectorType(ir.IntType(32), 8), [lane ^ 1 for lane in range(8)])
    return builder.add(state, builder.add(product, builder.shuffle_vector(line, line, neighbours)))


def _emit_scramble(builder: Any, state: Any, key: Any) -> Any:
    mixed = builder.xor(builder.xor(state, builder.lshr(state, _each(47))), key)
    return builder.mul(mixed, _each(_PRIME32))


def _emit_fold(builder: Any, first: Any, second: Any) -> Any:
    wide = ir.IntType(128)
    product = builder.mul(builder.zext(first, wide), builder.zext(second, wide))
    return builder.trunc(builder.xor(product, builder.lshr(product, wide(64))), first.type)


_accumulate = operation(TYPE(TYPE, TYPE, TYPE), _emit_accumulate)
_scramble = operation(TYPE(TYPE, TYPE), _emit_scramble)
_fold = operation(types.uint64(types.uint64, types.uint64), _emit_fold)


@register_jitable
def begin() -> Any:
    return load(np.int64(_START.ctypes.data))


@register_jitable
def add(state: Any, line: Any, offset: int) -> Any:
    """Take in the line at `offset`. That is for every line but the last, which `end` reads."""
    secret, stripe = np.int64(_SECRET.ctypes.data), offset >> 6 & 15
    state = _accumulate(state, line, load(secret + 8 * stripe))
    return _scramble(state, load(secret + 128)) if stripe == 15 else state


@register_jitable
def end(state: Any, address: int, nbytes: int) -> Any:
    """The hash of the lines at `address`."""
    secret, total = np.int64(_SECRET.ctypes.data), np.uint64(nbytes) * _LENGTH_FACTOR
    if nbytes <= 2 * LINE:
        for at in range(0, nbytes // 2, 16):
            total += _mix(address + at, secret + 2 * at)
            total += _mix(address + nbytes - 16 - at, secret + 2 * at + 16)
    elif nbytes == 3 * LINE:
        for at in range(0, 128, 16):
            total += _mix(address + at, secret + at)
        total = _avalanche(total) + _mix(address + nbytes - 16, secret + 119)
        for at in range(128, nbytes, 16):
            total += _mix(address + at, secret + at - 125)
    else:
        state = _accumulate(state, load(address + nbytes - LINE), load(secret + 121))
        for lane in range(0, 8, 2):
            key = secret + 11 + 8 * lane
            low, high = word(state, lane), word(state, lane + 1)
            total += _fold(low ^ load_word(key), high ^ load_word(key + 8))
    return _avalanche(total)


@register_jitable
def whole(address: int, nbytes: int) -> Any:
    state = begin()
    for offset in range(0, nbytes - LINE, LINE):
        state = add(state, load(address + offset), offset)
    return end(state, address, nbytes)


@register_jitable
def _mix(address: int, key: int) -> Any:
    return _fold(load_word(address) ^ load_word(key), load_word(address + 8) ^ load_word(key + 8))


@register_jitable
def _avalanche(total: Any) -> Any:
    total = (total ^ total >> np.uint64(37)) * _AVALANCHE_FACTOR
    return total ^ total >> np.uint64(32)
