"""Many one-element tensors of a model as one vector, with a launch for each dtype."""

import functools
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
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


def read_scalars(tensors: list[Tensor]) -> NDArray[np.float32]:
    """On the host, for a caller that has the tensors at hand. One wait for each device."""
    devices = list(map(attrgetter("device"), tensors))
    if len(set(devices)) == 1:
        return _read(tensors, devices[0])
    found = np.empty(len(tensors), np.float32)
    for device in set(devices):
        indices = [index for index, each in enumerate(devices) if each == device]
        found[indices] = _read([tensors[index] for index in indices], device)
    return found


def _read(tensors: list[Tensor], device: torch.device) -> NDArray[np.float32]:
    dtypes, batch = tuple(map(attrgetter("dtype"), tensors)), new_batch(device, 0)
    out = torch.empty(len(tensors), dtype=torch.float32, device=device)
    addresses = np.fromiter(map(Tensor.data_ptr, [*tensors, out]), np.int64)
    copyable = all(can_copy(each, torch.float32) for each in set(dtypes))
    if isinstance(batch, FusedBatch) and addresses.all() and copyable:
        batch.run(_gathering(device, dtypes, batch.table_type), addresses)
    else:
        out = torch.stack([each.detach().reshape(()).float() for each in tensors])
    return out.cpu().numpy()


@functools.lru_cache(maxsize=8)
def _gathering(
    device: torch.device, dtypes: tuple[torch.dtype, ...], kind: Callable[..., Table[Any]]
) -> Table[Any]:
    table = kind(device)
    for index, dtype in enumerate(dtypes):
        out = Operand(len(dtypes), 4 * index, torch.float32)
        table.copy(None, Operand(index, 0, dtype), 1, out)
    return table
