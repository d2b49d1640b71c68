"""Runs conversions as fused loops on as many threads as torch uses."""

import functools
import os
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qexport.formats import FORMATS, WHOLE, Scheme
from qexport.kernels import batch
from qexport.kernels.cpu import microscaled, pairs, plain, scaled
from qexport.kernels.cpu.loops import Loop, compiled

_KINDS = {torch.bfloat16: pairs.BF16, torch.float16: pairs.FP16, torch.float32: pairs.FP32}
_ELEMENTS = {(4, 3): pairs.E4M3, (2, 1): pairs.E2M1, 8: pairs.INT8, 4: pairs.INT4}
_QUEUED = 1 << 24  # elements to collect before waking the other threads
_SMALLEST_SHARE = 1 << 18  # fewer elements than this cost less than waking a thread


class _LoopCall(NamedTuple):
    slot: int
    loop: Loop
    rows: int
    cols: int
    strip: int  # threads divide the rows at multiples of this
    args: tuple[Any, ...]
    alive: tuple[Tensor | None, ...]  # the tensors behind the addresses in `args`


@functools.cache
def _pool() -> ThreadPoolExecutor:
    # Not Numba's own pool: with GNU OpenMP it ends the process on first use after a fork.
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="qexport-kernel")


os.register_at_fork(after_in_child=_pool.cache_clear)


class CpuBatch(batch.Batch):
    def __init__(self, device: torch.device, slots: int) -> None:
        super().__init__(device, slots)
        self._counts = self.tally.numpy()
        self._threads = torch.get_num_threads()
        self._calls: list[_LoopCall] = []
        self._queued = 0

    def copy(self, slot: int, source: Tensor, out: Tensor) -> None:
        same = source.dtype == out.dtype and source.shape == out.shape
        if same and source.dtype in _KINDS and source.is_contiguous():
            self._add_plain(slot, source, out)
        else:
            super().copy(slot, source, out)

    def inspect(self, slot: int, values: Tensor) -> None:
        if values.dtype in _KINDS and values.is_contiguous():
            self._add_plain(slot, values, None)
        else:
            super().inspect(slot, values)

    def quantize(
        self,
        slot: int,
        source: Tensor,
        scheme: Scheme,
        amax: Tensor | None,
        out: Tensor,
        scales: Tensor | None = None,
        *,
        dtype: torch.dtype | None = None,
    ) -> None:
        dtype = dtype or source.dtype
        if not batch.fusable(source, scheme, dtype, out.dtype if scales is None else None):
            super().quantize(slot, source, scheme, amax, out, scales, dtype=dtype)
            return
        source = batch.kernel_source(source, dtype)
        number, (rows, cols) = FORMATS[scheme.format], source.shape
        if amax is not None:
            amax = batch.kernel_amax(amax, source, scheme)
        elif number.has_global_scale or scheme.block == (WHOLE, WHOLE):
            amax = batch.tensor_amax(source, dtype)

        element = _ELEMENTS[number.num_bits]
        kind = _KINDS[dtype] if source.dtype == dtype else pairs.FP32_AS_BF16
        out_kind = _KINDS[out.dtype] if scales is None else pairs.CODES
        height, width = scheme.block_in(rows, cols)
        amax_args = (0, 0) if amax is None else (amax.data_ptr(), _KINDS[amax.dtype])
        outputs = (out.data_ptr(), 0 if scales is None else scales.data_ptr())
        args: tuple[Any, ...]
        if number.scale_dtype is not None:
            loop = compiled(microscaled.build, element, width, kind, out_kind)
            args = (source.data_ptr(), cols, *amax_args, *outputs)
        else:
            loop = compiled(
                scaled.build, element, int(number.scale_fmt is not None), kind, out_kind
            )
            low = -number.span - (not scheme.narrow)
            scale_kind = 0 if scales is None else _KINDS[scales.dtype]
            args = (source.data_ptr(), cols, height, width, low, *amax_args, *outputs, scale_kind)
        strip = height if amax is None else 1
        self._add(_LoopCall(slot, loop, rows, cols, strip, args, (source, amax, out, scales)))

    def flush(self) -> None:
        calls, share = self._calls, max(_SMALLEST_SHARE, self._queued // (4 * self._threads))
        helpers = min(self._threads, self._queued // _SMALLEST_SHARE) - 1
        self._calls, self._queued = [], 0
        pieces = []
        for call in calls:
            step = -(-share // (call.cols * call.strip)) * call.strip
            pieces += [(call, row, min(row + step, call.rows)) for row in range(0, call.rows, step)]
        queue = iter(pieces)

        def drain() -> list[tuple[int, tuple[int, int]]]:
            return [(call.slot, call.loop(first, last, *call.args)) for call, first, last in queue]

        others = [_pool().submit(drain) for _ in range(helpers)]
        try:
            results = drain()
        finally:
            wait(others)
        for other in others:
            results += other.result()
        for slot, result in results:
            self._count(slot, *result)

    def _add_plain(self, slot: int, source: Tensor, out: Tensor | None) -> None:
        loop = compiled(plain.build, _KINDS[source.dtype])
        args = (source.data_ptr(), 0 if out is None else out.data_ptr())
        self._add(_LoopCall(slot, loop, source.numel(), 1, batch.CHUNK, args, (source, out)))

    def _add(self, call: _LoopCall) -> None:
        size = call.rows * call.cols
        if self._threads == 1 or size < _SMALLEST_SHARE // 8:
            self._count(call.slot, *call.loop(0, call.rows, *call.args))
            return
        self._calls.append(call)
        self._queued += size
        if self._queued >= _QUEUED:
            self.flush()

    def _count(self, slot: int, seen_amax: int, clipped: int) -> None:
        counts = self._counts
        if seen_amax > counts[slot, 0]:
            counts[slot, 0] = seen_amax
        if clipped:
            counts[slot, 1] += clipped
