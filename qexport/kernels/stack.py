"""Many small tensors of a model as one matrix, with a launch for each dtype."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qexport.kernels import new_batch
from qexport.kernels.addresses import Addresses
from qexport.kernels.fused import FusedBatch
from qexport.kernels.table import Operand, Table, can_copy


class Stack:
    """Calls each of `reads` once, and from then on only those that give no view of the model.

    Args:
        size: The number of elements that each gives.
    """

    def __init__(self, reads: Sequence[Callable[[], Tensor]], size: int) -> None:
        self._reads, self._size = reads, size
        self._layout: object = None
        self._table: Table[Any] | None = None
        self._rest: list[int] = []

    def read(self, addresses: Addresses) -> Tensor:
        """fp32 [len(reads), size], on the device of `addresses`, which a `Tracker` just gave."""
        device, size = addresses.device, self._size
        values = torch.empty((len(self._reads), size), dtype=torch.float32, device=device)
        batch, rest = new_batch(device, 0), list(range(len(self._reads)))
        if isinstance(batch, FusedBatch):
            if self._table is None or self._layout is not addresses.layout:
                self._table = self._plan(batch.new_table(), addresses)
            batch.run(self._table, np.append(addresses.values, values.data_ptr()))
            rest = self._rest
        if rest:
            found = [self._reads[index]().reshape(size).to(device, torch.float32) for index in rest]
            values[rest] = torch.stack(found)
        return values

    def _plan(self, table: Table[Any], addresses: Addresses) -> Table[Any]:
        rest, base, size = [], len(addresses.values), self._size
        for index, read in enumerate(self._reads):
            source = addresses.locate(read().reshape(size))
            if source is not None and can_copy(source.dtype, torch.float32):
                table.copy(None, source, size, Operand(base, 4 * size * index, torch.float32))
            else:
                rest.append(index)
        self._layout, self._rest = addresses.layout, rest
        return table
