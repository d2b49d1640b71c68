"""The loop that copies some rows of a matrix whose columns are contiguous, for the other loops."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from qexport.kernels.cpu.loops import FIRST, LAST
from qexport.kernels.table import COLS, SOURCE, STRIDE

_SIDE = 8
_HALVES = [[k // 2 + _SIDE * (k % 2) + start for k in range(_SIDE)] for start in (0, _SIDE // 2)]


def _square_copier(itemsize: int, side: int) -> Any:
    """Transposes `side` x `side` elements. Its arguments are an address and a stride for each."""
    vector = ir.VectorType(ir.IntType(8 * itemsize), side)
    masks = [ir.Constant(ir.VectorType(ir.IntType(32), _SIDE), each) for each in _HALVES]

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> None:
        def lines(start: Any, stride: Any) -> list[Any]:
            steps = (builder.mul(stride, ir.IntType(64)(k)) for k in range(side))
            return [builder.inttoptr(builder.add(start, it), vector.as_pointer()) for it in steps]

        held = [builder.load(at, align=1) for at in lines(*args[2:])]
        for _ in range(side.bit_length() - 1):  # each round interleaves the two halves of the lines
            pairs = zip(held[: side // 2], held[side // 2 :], strict=True)
            held = [builder.shuffle_vector(a, b, mask) for a, b in pairs for mask in masks]
        for line, at in zip(held, lines(*args[:2]), strict=True):
            builder.store(line, at, align=1)

    return intrinsic(
        lambda typing, out, out_stride, source, stride: (types.void(*[types.int64] * 4), lower)
    )


_square_16, _square_32 = _square_copier(2, _SIDE), _square_copier(4, _SIDE)
_one_16, _one_32 = _square_copier(2, 1), _square_copier(4, 1)


def build(itemsize: int, signature: str) -> Any:
    def loop(task: Any, scratch: int) -> None:
        """Write the task's rows at `scratch`, and make the task read them there."""
        signature  # noqa: B018 (makes it part of the cache key)
        length, stride = task[COLS] * itemsize, task[STRIDE] * itemsize
        rows = task[LAST] - task[FIRST]
        whole = rows - rows % _SIDE
        for col in range(0, task[COLS], _SIDE):
            source = task[SOURCE] + col * stride + task[FIRST] * itemsize
            out = scratch + col * itemsize
            for row in range(0, whole, _SIDE):
                if itemsize == 2:
                    _square_16(out + row * length, length, source + row * itemsize, stride)
                else:
                    _square_32(out + row * length, length, source + row * itemsize, stride)
            for row in range(whole, rows):
                for k in range(_SIDE):
                    to, at = out + row * length + k * itemsize, source + row * itemsize + k * stride
                    if itemsize == 2:
                        _one_16(to, 0, at, 0)
                    else:
                        _one_32(to, 0, at, 0)
        task[SOURCE] = scratch - task[FIRST] * length

    return loop
