"""The loop that finds each block's largest magnitude."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from qexport.kernels.cpu import pairs, simd
from qexport.kernels.cpu.loops import FIRST, LAST, SEEN
from qexport.kernels.cpu.pairs import PAIR, helper
from qexport.kernels.cpu.simd import words
from qexport.kernels.table import COLS, HEIGHT, OUT, SOURCE, WIDTH


@intrinsic
def _raise_to(typing: Any, address: Any, bits: Any) -> Any:
    """An atomic maximum, since threads share the rows of a block. Few calls have to lock."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = builder.inttoptr(args[0], ir.IntType(32).as_pointer())
        before = builder.load_atomic(pointer, "monotonic", 4)
        with builder.if_then(builder.icmp_unsigned(">", args[1], before)):
            builder.atomic_rmw("umax", pointer, args[1], "monotonic")

    return types.void(types.int64, types.uint32), lower


@helper
def block_amax(source: int, kind: int, start: int, height: int, width: int, cols: int) -> int:
    """The fp32 bits of the largest magnitude in the block whose first element is `start`."""
    peak = words(0)
    for row in range(height):
        left = start + row * cols
        for index in range(left, left + width, PAIR):
            pairs.prefetch(source, kind, index)
            peak = pairs.higher(peak, pairs.peak(pairs.load_pair(source, kind, index), kind), kind)
    return simd.largest(pairs.peak_bits(peak, kind))


def build(kind: int, signature: str) -> Any:
    def loop(tasks: Any, amax_kind: int, scale_kind: int) -> None:
        """Raise the fp32 amax of the blocks that each task's rows touch."""
        signature  # noqa: B018 (makes it part of the cache key)
        for task in tasks:
            source, cols, height, width = task[SOURCE], task[COLS], task[HEIGHT], task[WIDTH]
            across, seen_amax = (cols + width - 1) // width, 0
            for row in range(task[FIRST], task[LAST]):
                out = task[OUT] + 4 * (row // height * across)
                for col in range(0, cols, width):
                    bits = block_amax(
                        source, kind, row * cols + col, 1, min(width, cols - col), cols
                    )
                    _raise_to(out, bits)
                    seen_amax, out = max(seen_amax, bits), out + 4
            task[SEEN] = seen_amax

    return loop
