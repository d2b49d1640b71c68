"""Many one-element tensors as one vector on the host, with a launch for each dtype."""

import functools
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from qexport.kernels import new_batch
from qexport.kernels.fused import FusedBatch
from qexport.kernels.table import Operand, Table, can_copy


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
