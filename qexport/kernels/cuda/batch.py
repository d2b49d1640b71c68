"""Runs conversions as Triton programs on the current stream, without waiting for any."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from qexport.formats import FORMATS, Scheme
from qexport.formats.dtypes import COMPUTE_DTYPES
from qexport.formats.nvfp4 import Nvfp4
from qexport.kernels import batch
from qexport.kernels.amax import measure_amax
from qexport.kernels.cuda import programs

TILE = 4096


class TritonBatch(batch.Batch):
    def copy(self, slot: int, source: Tensor, out: Tensor) -> None:
        if source.dtype == out.dtype and source.shape == out.shape and _is_plain(source):
            self._copy(slot, source, out, store=True)
        else:
            super().copy(slot, source, out)

    def inspect(self, slot: int, values: Tensor) -> None:
        if _is_plain(values):
            self._copy(slot, values, values, store=False)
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
        elif number.has_global_scale:
            amax = batch.tensor_amax(source, dtype)
        elif number.scale_dtype is None:
            amax = measure_amax(source, scheme).to(dtype)
        global_scale = None
        if isinstance(number, Nvfp4) and amax is not None:
            global_scale = number.raw_global_scale(amax.float())
        if scales is not None:
            out = out.view(torch.uint8)
            scales = scales if number.scale_dtype is None else scales.view(torch.uint8)

        chunk = number.block_size or batch.CHUNK
        height, width = scheme.block_in(rows, cols)
        self._launch(
            programs.quantize,
            source.numel(),
            *(source, amax, global_scale, out, scales, self.tally, slot),
            chunks=source.numel() // chunk,
            per_row=cols // chunk,
            height=height,
            per_block=width // chunk,
            across=scheme.grid(rows, cols)[1],
            low=-number.span - (not scheme.narrow),
            FORMAT=number.kernel,
            BITS=number.bits,
            EXTENSION=scheme.extension,
            PACK=scales is not None,
            AS_BF16=source.dtype != dtype,
            WIDTH=chunk,
            CHUNKS=TILE // chunk,
        )

    def _copy(self, slot: int, source: Tensor, out: Tensor, *, store: bool) -> None:
        count = source.numel()
        args = (source, out, self.tally, slot, count)
        self._launch(programs.copy, count, *args, STORE=store, TILE=TILE)

    def _launch(self, program: Any, elements: int, *args: Any, **named: Any) -> None:
        on_gpu = self.device.type == "cuda"
        with torch.cuda.device(self.device) if on_gpu else contextlib.nullcontext():
            # A fused multiply-add would skip a rounding that the trainer makes.
            program[(-(-elements // TILE),)](*args, **named, enable_fp_fusion=False)


def _is_plain(values: Tensor) -> bool:
    return values.dtype in COMPUTE_DTYPES and values.is_contiguous() and values.numel() > 0
