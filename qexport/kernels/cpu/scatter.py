"""The loop that spreads the rows of a dense matrix over a wider one."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from qexport.kernels.cpu.loops import FIRST, LAST
from qexport.kernels.table import COLS, OUT, SOURCE, WIDTH


@intrinsic
def _memcpy(typing: Any, out: Any, source: Any, nbytes: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointers = [builder.inttoptr(address, ir.IntType(8).as_pointer()) for address in args[:2]]
        cgutils.raw_memcpy(builder, *pointers, args[2], 1)

    return types.void(types.int64, types.int64, types.int64), lower


def build(itemsize: int, signature: str) -> Any:
    def loop(tasks: Any, amax_kind: int, scale_kind: int) -> None:
        signature  # noqa: B018 (makes it part of the cache key)
        for task in tasks:
            length, stride = task[COLS] * itemsize, task[WIDTH] * itemsize
            for row in range(task[FIRST], task[LAST]):
                _memcpy(task[OUT] + row * stride, task[SOURCE] + row * length, length)

    return loop
