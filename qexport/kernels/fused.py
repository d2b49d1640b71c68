"""A batch that collects its conversions into tables, for the fused kernels."""

from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from qexport.formats import Scheme
from qexport.formats.dtypes import COMPUTE_DTYPES
from qexport.kernels import table
from qexport.kernels.batch import Batch
from qexport.kernels.table import Int64s, Table

_QUEUED = 1 << 24  # elements to collect before a launch. Those that are temporaries take memory.
_NO_ADDRESSES = np.empty(0, np.int64)


class FusedBatch(Batch):
    """What no kernel takes runs in plain torch."""

    table_type: ClassVar[type[Table[Any]]]

    def __init__(self, device: torch.device, slots: int) -> None:
        super().__init__(device, slots)
        self._table, self._queued = self.new_table(), 0

    def new_table(self) -> Table[Any]:
        """For work that is planned once, and given to the `run` of every later batch."""
        return self.table_type(self.device)

    def run(self, planned: Table[Any], addresses: Int64s) -> None:
        planned.run(addresses, self._tally)

    def copy(self, slot: int, source: Tensor, out: Tensor) -> None:
        alike = source.shape == out.shape and source.is_contiguous()
        if alike and table.can_copy(source.dtype, out.dtype):
            keep = self._table.keep
            self._table.copy(slot, keep(source), source.numel(), keep(out))
            self._added(source)
        else:
            super().copy(slot, source, out)

    def inspect(self, slot: int, values: Tensor) -> None:
        if values.dtype in COMPUTE_DTYPES and values.is_contiguous():
            self._table.copy(slot, self._table.keep(values), values.numel(), None)
            self._added(values)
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
        dtype, shape, keep = dtype or source.dtype, source.shape, self._table.keep
        if not table.can_quantize(shape, scheme, dtype, out.dtype if scales is None else None):
            super().quantize(slot, source, scheme, amax, out, scales, dtype=dtype)
            return
        if not table.can_read(shape, (1, 0), source.dtype, dtype):
            source = source.to(dtype)
        self._table.quantize(
            *(slot, keep(source.contiguous()), shape, scheme, dtype),
            None if amax is None else keep(_readable(amax, table.amax_size(shape, scheme))),
            keep(out),
            None if scales is None else keep(scales),
        )
        self._added(source)

    def tensor_scale(self, slot: int, number: str, amax: Tensor, out: Tensor, invert: bool) -> None:
        if out.dtype != torch.float32 or out.numel() != 1:
            super().tensor_scale(slot, number, amax, out, invert)
            return
        keep = self._table.keep
        self._table.tensor_scale(slot, number, keep(_readable(amax, 1)), keep(out), invert)
        self._added(amax)

    def flush(self) -> None:
        if self._queued:
            queued, self._table, self._queued = self._table, self.new_table(), 0
            self.run(queued, _NO_ADDRESSES)

    def _added(self, source: Tensor) -> None:
        self._queued += source.numel()
        if self._queued >= _QUEUED:
            self.flush()


def _readable(amax: Tensor, size: int) -> Tensor:
    """`amax` as the kernels read it. They trust its size, so check that here."""
    if amax.numel() != size:
        amax = amax.reshape(1).expand(size)
    return (amax if amax.dtype in COMPUTE_DTYPES else amax.float()).contiguous()
