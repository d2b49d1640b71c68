"""Runs tables as fused loops on as many threads as torch uses."""

import functools
import itertools
import os
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from qexport.formats import FORMATS
from qexport.kernels.cpu import (
    measure,
    microscaled,
    pairs,
    plain,
    scaled,
    scatter,
    stored,
    transposed,
)
from qexport.kernels.cpu.loops import CLIPPED, FIRST, LAST, SEEN, Loop, compiled
from qexport.kernels.fused import FusedBatch
from qexport.kernels.table import (
    BASES,
    CHUNK,
    COLS,
    HEIGHT,
    OFFSETS,
    ROWS,
    SLOT,
    Int64s,
    Kernel,
    Table,
)

_KINDS: dict[torch.dtype | None, int] = {
    torch.bfloat16: pairs.BF16,
    torch.float16: pairs.FP16,
    torch.float32: pairs.FP32,
}
_ELEMENTS = {(4, 3): pairs.E4M3, (2, 1): pairs.E2M1, 8: pairs.INT8, 4: pairs.INT4}
_SCALE_FORMS: dict[torch.dtype | None, int] = {
    torch.float8_e4m3fn: stored.E4M3_BYTE,
    torch.float8_e8m0fnu: stored.E8M0_BYTE,
    torch.uint8: stored.E8M0_BYTE,
}
_TASK = 1 << 18  # elements. Fewer than this cost less than waking a thread.


class _LoopCall(NamedTuple):
    """`tasks` are rows of the table, divided until each is about `_TASK` elements at most.

    Attributes:
        kinds: Of the amax and of the scales.
        done: The number of elements up to the end of each task.
    """

    loop: Loop
    kinds: tuple[int, int]
    tasks: Int64s
    bases: Int64s
    done: Int64s


@functools.cache
def _pool() -> ThreadPoolExecutor:
    # Not Numba's own pool: with GNU OpenMP it ends the process on first use after a fork.
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="qexport-kernel")


os.register_at_fork(after_in_child=_pool.cache_clear)


class CpuTable(Table[_LoopCall]):
    measures_blocks = True

    def _prepare(self, kernel: Kernel, rows: Int64s) -> _LoopCall:
        tasks, bases = rows, rows[:, BASES].copy()
        tasks[:, BASES] = 0
        tasks[:, LAST] = tasks[:, ROWS]
        done = (tasks[:, ROWS] * tasks[:, COLS]).cumsum()
        if done[-1] > _TASK:
            # A loop that measures its own amax needs whole blocks.
            strip = tasks[:, HEIGHT] if kernel.amax is None and kernel.op == "quantize" else 1
            strip = CHUNK if kernel.op == "copy" else strip
            strip = np.lcm(strip, CHUNK) if kernel.transposed else strip  # whole cache lines
            step: Any = -(-_TASK // (tasks[:, COLS] * strip)) * strip
            counts: Int64s = -(-tasks[:, ROWS] // step)
            tasks, bases, step = (each.repeat(counts, axis=0) for each in (tasks, bases, step))
            earlier = (counts.cumsum() - counts).repeat(counts)
            tasks[:, FIRST] = (np.arange(len(tasks)) - earlier) * step
            tasks[:, LAST] = np.minimum(tasks[:, FIRST] + step, tasks[:, ROWS])
            done = ((tasks[:, LAST] - tasks[:, FIRST]) * tasks[:, COLS]).cumsum()
        kinds = _KINDS.get(kernel.amax, 0), _KINDS.get(kernel.scales, 0)
        loop = _in_strips(kernel) if kernel.transposed else _loop(kernel)
        return _LoopCall(loop, kinds, tasks, bases, done)

    def _launch(self, launch: _LoopCall, bases: Int64s, tally: Tensor) -> None:
        tasks = launch.tasks.copy()
        tasks[:, OFFSETS] += bases[launch.bases]
        threads = min(torch.get_num_threads(), int(launch.done[-1]) // _TASK)
        if threads > 1:
            _share(launch, tasks, threads)
        else:
            launch.loop(tasks, *launch.kinds)
        counts = tally.numpy()
        np.maximum.at(counts[:, 0], tasks[:, SLOT], tasks[:, SEEN])
        np.add.at(counts[:, 1], tasks[:, SLOT], tasks[:, CLIPPED])


class CpuBatch(FusedBatch):
    table_type = CpuTable


def _share(launch: _LoopCall, tasks: Int64s, threads: int) -> None:
    """Threads take short runs of tasks in turn, so that one that starts late holds nobody up."""
    total = launch.done[-1]
    share = max(_TASK, total // (16 * threads))
    edges = launch.done.searchsorted(np.arange(0, total + share, share), "right").tolist()
    queue = iter(list(itertools.pairwise(edges)))

    def drain() -> None:
        for first, last in queue:
            launch.loop(tasks[first:last], *launch.kinds)

    others = [_pool().submit(drain) for _ in range(threads - 1)]
    try:
        drain()
    finally:
        wait(others)
    for other in others:
        other.result()


def _in_strips(kernel: Kernel) -> Loop:
    """The loops read rows, so each task's are first transposed into a buffer that stays cached."""
    itemsize, inner = kernel.source.itemsize, _loop(kernel)
    transpose = compiled(transposed.build, itemsize)

    def loop(tasks: Int64s, *kinds: int) -> None:
        longest = ((tasks[:, LAST] - tasks[:, FIRST]) * tasks[:, COLS]).max(initial=0)
        scratch = np.empty(longest * itemsize, np.uint8)
        for index in range(len(tasks)):
            transpose(tasks[index], scratch.ctypes.data)
            inner(tasks[index : index + 1], *kinds)

    return loop


@functools.cache
def _loop(kernel: Kernel) -> Loop:
    if kernel.op == "scatter":
        return compiled(scatter.build, kernel.source.itemsize)
    kind = _KINDS[kernel.dtype] if kernel.source == kernel.dtype else pairs.FP32_AS_BF16
    if kernel.op == "measure":
        return compiled(measure.build, kind)
    out_kind = _KINDS[kernel.out or kernel.dtype] if kernel.scales is None else pairs.CODES
    if kernel.op == "copy":
        return compiled(plain.build, kind, out_kind)
    number = FORMATS[kernel.format]
    element = _ELEMENTS[number.num_bits]
    if kernel.stored:
        narrow = 16 if number.block_size == 16 else 0
        form = _SCALE_FORMS.get(kernel.scales, stored.FLOAT)
        return compiled(stored.build, element, narrow, form, kind, out_kind)
    if number.block_size:
        return compiled(microscaled.build, element, number.block_size, kind, out_kind)
    return compiled(scaled.build, element, int(number.scale_fmt is not None), kind, out_kind)
