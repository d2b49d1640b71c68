"""Cache lines as values for Numba. They lower to LLVM's portable vectors, as those of `simd` do."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, register_model

LINE = 64
BYTES, WORDS = ir.VectorType(ir.IntType(8), LINE), ir.VectorType(ir.IntType(64), LINE // 8)


class _CacheLine(types.Type):
    pass


@register_model(_CacheLine)
class _CacheLineModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _CacheLine) -> None:
        super().__init__(manager, kind, WORDS)


TYPE = _CacheLine("qexport_line")


def operation(signature: Any, emit: Callable[..., Any]) -> Any:
    """A function of one to three arguments for compiled code. `emit` takes a builder and them."""

    def typed() -> Any:
        return signature, lambda context, builder, _, args: emit(builder, *args)

    typers = {
        1: lambda typing, first: typed(),
        2: lambda typing, first, second: typed(),
        3: lambda typing, first, second, third: typed(),
    }
    return intrinsic(typers[len(signature.args)])


def _load(kind: Any) -> Callable[[Any, Any], Any]:
    return lambda builder, at: builder.load(builder.inttoptr(at, kind.as_pointer()), align=1)


def _store(builder: Any, address: Any, line: Any) -> None:
    builder.store(line, builder.inttoptr(address, WORDS.as_pointer()), align=1)


def _differing(builder: Any, first: Any, second: Any, bits: Any) -> Any:
    chosen = builder.insert_element(ir.Constant(BYTES, None), bits, ir.IntType(32)(0))
    everywhere = ir.Constant(ir.VectorType(ir.IntType(32), LINE), None)
    chosen = builder.shuffle_vector(chosen, chosen, everywhere)
    flipped = builder.and_(builder.bitcast(builder.xor(first, second), BYTES), chosen)
    mask = builder.icmp_unsigned("!=", flipped, ir.Constant(BYTES, None))
    return builder.bitcast(mask, ir.IntType(64))


load = operation(TYPE(types.int64), _load(WORDS))
load_word = operation(types.uint64(types.int64), _load(ir.IntType(64)))
store = operation(types.void(types.int64, TYPE), _store)
word = operation(types.uint64(TYPE, types.int64), ir.IRBuilder.extract_element)
differing = operation(types.uint64(TYPE, TYPE, types.uint8), _differing)
"""One bit for each byte of two lines: set if they differ in any of the given bits."""
ones = operation(types.int64(types.uint64), lambda builder, mask: builder.ctpop(mask))
lowest = operation(
    types.int64(types.uint64), lambda builder, mask: builder.cttz(mask, ir.IntType(1)(0))
)
"""The position of the lowest bit that is set, or 64."""
