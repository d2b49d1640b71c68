"""Many one-element tensors of a model as one vector, with a launch for each dtype."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qexport.kernels import new_batch
from qexport.kernels.addresses import Addresses, Tracker
from qexport.kernels.fused import FusedBatch
from qexport.kernels.table import Operand, Table, can_copy


class Scalars:
    """Calls each of `reads` once, and from then on only those that give no view of `tensors`."""

    def __init__(
        self, tensors: Callable[[], list[Tensor]], reads: Sequence[Callable[[], Tensor]]
    ) -> None:
        self._tracker, self._reads = Tracker(tensors), reads
        self._layout: object = None
        self._table: Table[Any] | None = None
        self._rest: list[int] = []

    def read(self, device: torch.device) -> Tensor:
        """fp32 [len(reads)]. It does not wait for an accelerator."""
        values = torch.empty(len(self._reads), dtype=torch.float32, device=device)
        batch = new_batch(device, 0)
        rest: Sequence[int] = range(len(self._reads))
        if isinstance(batch, FusedBatch):
            addresses = self._tracker.addresses(device)
            if self._table is None or self._layout is not addresses.layout:
                self._table = self._plan(batch.new_table(), addresses)
            batch.run(self._table, np.append(addresses.values, values.data_ptr()))
            rest = self._rest
        if rest:
            found = [self._reads[index]().reshape(()).to(device, torch.float32) for index in rest]
            values[list(rest)] = torch.stack(found)
        return values

    def _plan(self, table: Table[Any], addresses: Addresses) -> Table[Any]:
        rest = []
        for index, read in enumerate(self._reads):
            source = addresses.locate(read().reshape(()))
            if source is not None and can_copy(source.dtype, torch.float32):
                table.copy(
                    None, source, 1, Operand(len(addresses.values), 4 * index, torch.float32)
                )
            else:
                rest.append(index)
        self._layout, self._rest = addresses.layout, rest
        return table
