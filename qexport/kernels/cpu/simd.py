"""Vectors of 64 bytes for Numba: 16 floats, 16 words or 32 half words.

Numba leaves vectorizing to LLVM, which gives up on nibble packing and short reductions. These types
lower to LLVM's portable vectors instead, so one source serves AVX-512, AVX2 and NEON. Operators
work lane by lane and accept a scalar on the right. Integer lanes are unsigned. No operation is
fused or reordered: each rounds as IEEE 754 says.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

LANES = 16

_I8, _I16, _I32, _I64 = map(ir.IntType, (8, 16, 32, 64))
_F16, _F32 = ir.HalfType(), ir.FloatType()


class _Lanes(types.Type):
    def __init__(self, element: Any, count: int = LANES) -> None:
        self.element, self.count = element, count
        super().__init__(name=f"qexport_{element}x{count}")


FLOATS, WORDS, HALVES = _Lanes(types.float32), _Lanes(types.uint32), _Lanes(types.uint16, 2 * LANES)


@register_model(_Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: _Lanes) -> None:
        element = manager.lookup(lanes.element).get_value_type()
        super().__init__(manager, lanes, ir.VectorType(element, lanes.count))


def _vector(element: Any, count: int = LANES) -> Any:
    return ir.VectorType(element, count)


def _shuffle(builder: Any, first: Any, second: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(_vector(_I32, len(order)), order))


def _spread(context: Any, builder: Any, value: Any, given: Any, lanes: _Lanes) -> Any:
    """`value` as a vector of `lanes`: itself, or a scalar in every lane."""
    if isinstance(given, _Lanes):
        return value
    empty = ir.Constant(context.get_value_type(lanes), ir.Undefined)
    one = builder.insert_element(empty, context.cast(builder, value, given, lanes.element), _I32(0))
    return _shuffle(builder, one, empty, [0] * lanes.count)


def _call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)


def _binary(function: Any, floats: Any, words: Any, *, mask: bool = False) -> None:
    """Give `function` a meaning on vectors. Each emitter takes a builder and two operands."""

    def typer(left: Any, right: Any) -> _Lanes | None:
        fits = isinstance(left, _Lanes) and (right == left or isinstance(right, types.Number))
        if not fits or not (floats if left == FLOATS else words):
            return None
        return _Lanes(types.boolean, left.count) if mask else left

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        left, right = signature.args
        emit = floats if left == FLOATS else words
        return emit(builder, args[0], _spread(context, builder, args[1], right, left))

    type_callable(function)(lambda context: typer)
    lower_builtin(function, _Lanes, types.Any)(lower)


def _compare(symbol: str, *, floats: bool) -> Callable[..., Any]:
    method = ir.IRBuilder.fcmp_ordered if floats else ir.IRBuilder.icmp_unsigned
    return lambda builder, left, right: method(builder, symbol, left, right)


def _choose(symbol: str, *, floats: bool) -> Callable[..., Any]:
    compare = _compare(symbol, floats=floats)
    return lambda builder, left, right: builder.select(compare(builder, left, right), left, right)


def minimum(left: Any, right: Any) -> Any:
    """The smaller of each pair of lanes; `right` where `left` is NaN. Compiled code only."""


def maximum(left: Any, right: Any) -> Any:
    """The larger of each pair of lanes; `right` where `left` is NaN. Compiled code only."""


def excess(left: Any, right: Any) -> Any:
    """`left - right` for half words, or 0 where that is negative. Compiled code only."""


def _excess(builder: Any, left: Any, right: Any) -> Any:
    return _call(builder, "llvm.usub.sat.v32i16", left.type, left, right)


_B = ir.IRBuilder
_binary(excess, None, _excess)
_binary(operator.add, _B.fadd, _B.add)
_binary(operator.sub, _B.fsub, _B.sub)
_binary(operator.mul, _B.fmul, None)
_binary(operator.truediv, _B.fdiv, None)
_binary(operator.and_, None, _B.and_)
_binary(operator.or_, None, _B.or_)
_binary(operator.lshift, None, _B.shl)
_binary(operator.rshift, None, _B.lshr)
_binary(minimum, _choose("<", floats=True), _choose("<", floats=False))
_binary(maximum, _choose(">", floats=True), _choose(">", floats=False))
for _function, _symbol in ((operator.gt, ">"), (operator.le, "<="), (operator.eq, "==")):
    _binary(_function, _compare(_symbol, floats=True), _compare(_symbol, floats=False), mask=True)


def _converter(lanes: _Lanes) -> Any:
    @intrinsic
    def convert(typing: Any, value: Any) -> Any:
        def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            vector = _spread(context, builder, args[0], value, lanes)
            return builder.bitcast(vector, context.get_value_type(lanes))

        return lanes(value), lower

    return convert


floats = _converter(FLOATS)
"""A scalar in every lane, or the same bits read as floats."""
words = _converter(WORDS)
"""A scalar in every lane, or the same bits read as integers."""
halves = _converter(HALVES)
"""A scalar in every lane, or the same bits read as 16-bit integers."""


@intrinsic
def where(typing: Any, mask: Any, chosen: Any, otherwise: Any) -> Any:
    """`chosen`, which may be a scalar, where `mask` is set."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        chosen_lanes = _spread(context, builder, args[1], chosen, otherwise)
        return builder.select(args[0], chosen_lanes, args[2])

    return otherwise(mask, chosen, otherwise), lower


@intrinsic
def count(typing: Any, mask: Any) -> Any:
    """The number of lanes that are set."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.zext(builder.ctpop(builder.bitcast(args[0], ir.IntType(mask.count))), _I64)

    return types.int64(mask), lower


@intrinsic
def add_product(typing: Any, value: Any, left: Any, right: Any) -> Any:
    """`value + left * right`, fused where the processor can. The product must be exact."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        factor = _spread(context, builder, args[2], right, FLOATS)
        return _call(builder, "llvm.fmuladd.v16f32", _vector(_F32), args[1], factor, args[0])

    return FLOATS(FLOATS, FLOATS, right), lower


def _unary(result: Any, argument: Any, emit: Callable[[Any, Any], Any]) -> Any:
    @intrinsic
    def apply(typing: Any, value: Any) -> Any:
        return result(argument), lambda context, builder, signature, args: emit(builder, args[0])

    return apply


def _llvm(name: str, result: Any) -> Callable[[Any, Any], Any]:
    return lambda builder, value: _call(builder, name, result, value)


def _from_half(builder: Any, value: Any) -> Any:
    halves = builder.bitcast(builder.trunc(value, _vector(_I16)), _vector(_F16))
    return builder.fpext(halves, _vector(_F32))


def _to_half(builder: Any, value: Any) -> Any:
    halves = builder.fptrunc(value, _vector(_F16))
    return builder.zext(builder.bitcast(halves, _vector(_I16)), _vector(_I32))


round_even = _unary(FLOATS, FLOATS, _llvm("llvm.rint.v16f32", _vector(_F32)))
largest = _unary(types.uint32, WORDS, _llvm("llvm.vector.reduce.umax.v16i32", _I32))
from_half = _unary(FLOATS, WORDS, _from_half)
to_half = _unary(WORDS, FLOATS, _to_half)


def shuffler(order: list[int]) -> Any:
    """A function of two vectors that picks lanes from them; the second's follow the first's."""

    @intrinsic
    def shuffle(typing: Any, first: Any, second: Any) -> Any:
        def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return _shuffle(builder, args[0], args[1], order)

        return first(first, second), lower

    return shuffle


def _pointer(builder: Any, address: Any, pointee: Any) -> Any:
    return builder.inttoptr(address, pointee.as_pointer())


def _first_lanes(builder: Any, count: Any) -> Any:
    limit = builder.trunc(count, _I32)
    one = builder.insert_element(ir.Constant(_vector(_I32), ir.Undefined), limit, _I32(0))
    index = ir.Constant(_vector(_I32), list(range(LANES)))
    return builder.icmp_signed("<", index, _shuffle(builder, one, one, [0] * LANES))


def _memory(element: Any) -> tuple[Any, Any, Any, Any]:
    """Loads and stores of unaligned integers of one width, widened to and cut from words."""
    vector, suffix = _vector(element), f"v{LANES}i{element.width}.p0"

    @intrinsic
    def load(typing: Any, address: Any) -> Any:
        def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            loaded = builder.load(_pointer(builder, args[0], vector), align=1)
            return builder.zext(loaded, _vector(_I32))

        return WORDS(types.int64), lower

    @intrinsic
    def store(typing: Any, address: Any, value: Any) -> Any:
        def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            cut = builder.trunc(args[1], _vector(element, value.count))
            builder.store(cut, _pointer(builder, args[0], cut.type), 1)

        return types.void(types.int64, value), lower

    # Only AVX-512 masks every width. Elsewhere that is a branch a lane, so whole vectors avoid it.
    @intrinsic
    def load_first(typing: Any, address: Any, count: Any) -> Any:
        def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            pointer, loaded = (
                _pointer(builder, args[0], vector),
                cgutils.alloca_once(builder, vector),
            )
            with builder.if_else(builder.icmp_signed(">=", args[1], _I64(LANES))) as (whole, part):
                with whole:
                    builder.store(builder.load(pointer, align=1), loaded)
                with part:
                    mask = _first_lanes(builder, args[1])
                    operands = (pointer, _I32(1), mask, ir.Constant(vector, None))
                    some = _call(builder, f"llvm.masked.load.{suffix}", vector, *operands)
                    builder.store(some, loaded)
            return builder.zext(builder.load(loaded), _vector(_I32))

        return WORDS(types.int64, types.int64), lower

    @intrinsic
    def store_first(typing: Any, address: Any, value: Any, count: Any) -> Any:
        def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            pointer, cut = _pointer(builder, args[0], vector), builder.trunc(args[1], vector)
            with builder.if_else(builder.icmp_signed(">=", args[2], _I64(LANES))) as (whole, part):
                with whole:
                    builder.store(cut, pointer, 1)
                with part:
                    operands = (cut, pointer, _I32(1), _first_lanes(builder, args[2]))
                    _call(builder, f"llvm.masked.store.{suffix}", ir.VoidType(), *operands)

        return types.void(types.int64, WORDS, types.int64), lower

    return load, store, load_first, store_first


# The `_first` forms touch only the first `count` lanes, and load zeros into the rest.
load8, store8, load_first8, store_first8 = _memory(_I8)
load16, store16, load_first16, store_first16 = _memory(_I16)
load32, store32, load_first32, store_first32 = _memory(_I32)


@intrinsic
def load_one(typing: Any, address: Any) -> Any:
    """One word in every lane."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        word = builder.load(_pointer(builder, args[0], _I32), align=1)
        return _spread(context, builder, word, types.uint32, WORDS)

    return WORDS(types.int64), lower


def stack(nbytes: int) -> Any:
    """A function that gives the address of so many bytes, which last until its caller returns."""

    @intrinsic
    def reserve(typing: Any) -> Any:
        def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            with builder.goto_entry_block():
                room = builder.alloca(ir.ArrayType(_I8, nbytes))
            room.align = 4 * LANES
            return builder.ptrtoint(room, _I64)

        return types.int64(), lower

    return reserve


@intrinsic
def prefetch(typing: Any, address: Any) -> Any:
    """Start reading a cache line. Any address is safe."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = _pointer(builder, args[0], _I8)
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, _I32(0), _I32(3), _I32(1))

    return types.void(types.int64), lower
