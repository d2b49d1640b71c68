"""Runs tables as Triton programs on the current stream, without waiting for any."""

from typing import Any, NamedTuple

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from qexport.formats import FORMATS
from qexport.kernels.cuda import programs
from qexport.kernels.fused import FusedBatch
from qexport.kernels.table import BASES, CHUNK, COLS, ROWS, WIDTH, Int64s, Kernel, Table

TILE = 4096
_WIDE_CHUNK = 128  # where blocks allow it, measuring takes a quarter of the atomics
_WORDS = {1: tl.uint8, 2: tl.int16, 4: tl.int32, 8: tl.int64}
_TYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32}


class _ProgramCall(NamedTuple):
    """A program with its table on the device.

    Attributes:
        vectors: The bases that must be aligned for loads and stores of 16 bytes, if any can be.
    """

    program: Any
    rows: Tensor
    owners: Tensor
    constants: dict[str, Any]
    vectors: Int64s | None


class TritonTable(Table[_ProgramCall]):
    measures_blocks = False

    def _prepare(self, kernel: Kernel, rows: Int64s) -> _ProgramCall:
        tiles = -(-rows[:, ROWS] * rows[:, COLS] // TILE)
        owners = np.arange(len(rows), dtype=np.int32).repeat(tiles)
        source, _, out, _ = rows[:, BASES].T
        vectors = np.unique(source if kernel.op == "measure" else [source, out])
        return _ProgramCall(
            getattr(programs, kernel.op),
            self._to_device(np.column_stack([rows, tiles.cumsum() - tiles])),
            self._to_device(owners),
            _constants(kernel, rows),
            vectors if kernel.aligned else None,
        )

    def _upload(self, bases: Int64s) -> tuple[Int64s, Tensor]:
        return bases, self._to_device(bases)

    def _launch(self, launch: _ProgramCall, bases: tuple[Int64s, Tensor], tally: Tensor) -> None:
        on_host, on_device = bases
        aligned = launch.vectors is not None and not (on_host[launch.vectors] % 16).any()
        arguments = launch.rows, launch.owners, on_device, tally
        self._start(launch.program, arguments, launch.constants | {"ALIGNED": aligned})

    def _start(
        self, program: Any, arguments: tuple[Tensor, ...], constants: dict[str, Any]
    ) -> None:
        with torch.cuda.device(self.device):
            # A fused multiply-add would skip a rounding that the trainer makes.
            program[(len(arguments[1]),)](*arguments, **constants, enable_fp_fusion=False)

    def _to_device(self, values: np.ndarray) -> Tensor:
        """From pinned memory, since a copy from any other waits for the stream."""
        return torch.from_numpy(values).pin_memory().to(self.device, non_blocking=True)


class TritonBatch(FusedBatch):
    table_type = TritonTable


def _constants(kernel: Kernel, rows: Int64s) -> dict[str, Any]:
    if kernel.op == "scatter":
        return {"WORD": _WORDS[kernel.source.itemsize], "TILE": TILE}
    constants = {
        "SOURCE": _TYPES[kernel.source],
        "AS_BF16": kernel.source != kernel.dtype,
        "OUT": tl.uint8 if kernel.scales else _type(kernel.out),
        "TILE": TILE,
    }
    if kernel.op == "copy":
        return constants
    constants["TRANSPOSED"] = kernel.transposed
    if kernel.op == "measure":
        narrow = (rows[:, [COLS, WIDTH]] % _WIDE_CHUNK).any()
        return constants | {"OUT": tl.int32, "WIDTH": CHUNK if narrow else _WIDE_CHUNK}
    number = FORMATS[kernel.format]
    return constants | {
        "AMAX": _type(kernel.amax),
        "SCALES": _type(kernel.scales),
        "FORMAT": _stored_branch(kernel) if kernel.stored else number.kernel,
        "BITS": number.bits,
        "EXTENSION": kernel.extension,
        "WIDTH": number.block_size or CHUNK,
    }


def _stored_branch(kernel: Kernel) -> str:
    number = FORMATS[kernel.format]
    if number.has_global_scale:
        return "stored_nvfp4"
    return "stored_integer" if number.is_integer else "stored_float"


def _type(dtype: torch.dtype | None) -> Any:
    """One-byte scales are written as their bits."""
    return None if dtype is None else _TYPES.get(dtype, tl.uint8)
