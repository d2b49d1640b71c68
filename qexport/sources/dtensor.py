"""Which box of a DTensor this rank holds, and which box the forward pass's quantizer sees.

FSDP2 gathers its shards before the forward pass, so a quantizer sees across them. It never sees
across tensor or expert parallelism. What it sees is called the *unit*.
"""

import functools
import itertools
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from qexport.compat.torch import fsdp_parameters, unsharded_spec
from qexport.errors import UnsupportedError
from qexport.sources import flat
from qexport.sources.flat import FlatShard
from qexport.sources.split import Run
from qexport.sources.walk import with_storage

Box = tuple[tuple[int, ...], tuple[int, ...]]
"""A start and a shape."""


@dataclass(frozen=True, slots=True)
class LocalShard:
    """This rank's share of a tensor.

    Attributes:
        runs: For each axis, where the unit's indices lie in the whole tensor.
        held: The box of the unit that is on this rank. It may be empty.
        dtype: The dtype that the forward pass gets.
        spec: The placements that make the unit, if it is not the whole tensor.
        flat: Set where the rank has a run of the flattened tensor. `held` is then that run.
    """

    name: str
    slots: dict[str, Any]
    attr: str
    fsdp: Any
    runs: tuple[tuple[Run, ...], ...]
    held: Box
    dtype: torch.dtype
    spec: Any
    flat: FlatShard | None = None

    @property
    def unsharded_shape(self) -> tuple[int, ...]:
        return tuple(sum(run.length for run in runs) for runs in self.runs)

    @property
    def is_meta(self) -> bool:
        return self.flat is None and _sharded(self.slots, self.attr, self.fsdp).is_meta

    def local(self) -> Tensor:
        """The storage as it is now."""
        if self.flat is not None:
            with_storage(self.name, self.flat.storage())
            return self.flat.local()
        tensor = _sharded(self.slots, self.attr, self.fsdp)
        return with_storage(self.name, getattr(tensor, "_local_tensor", tensor).detach())


class ShardFinder:
    """Finds the shards of one model's tensors."""

    def __init__(self, model: nn.Module) -> None:
        self._managed: dict[tuple[int, str], tuple[Any, torch.dtype | None]] = {}
        self._flats = flat.find(model)
        self._dtensor = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
        fsdp: Any = sys.modules.get("torch.distributed.fsdp")
        for module in model.modules() if fsdp is not None else ():
            if isinstance(module, fsdp.FSDPModule):
                for parameter, dtype in fsdp_parameters(module):
                    self._add(parameter, dtype)

    def _add(self, parameter: Any, dtype: torch.dtype | None) -> None:
        info = parameter._module_info
        owners = [(info.module, info.param_name)]
        owners += zip(info.shared_modules, info.shared_param_names, strict=True)
        self._managed |= {(id(module), attr): (parameter, dtype) for module, attr in owners}

    def is_sharded(self, module: Any, slots: dict[str, Any], attr: str) -> bool:
        managed = (id(module), attr) in self._managed or attr in self._flats.get(module, ())
        return managed or isinstance(slots[attr], self._dtensor)

    def of(self, name: str, module: Any, slots: dict[str, Any], attr: str) -> LocalShard:
        """A plain tensor is a shard that holds everything."""
        if run := self._flats.get(module, {}).get(attr):
            first, last = run.held
            runs, held = _unsharded_runs(name, run.shape, None), ((first,), (last - first,))
            return LocalShard(name, slots, attr, None, runs, held, run.dtype, None, run)
        fsdp, dtype = self._managed.get((id(module), attr), (None, None))
        tensor = _sharded(slots, attr, fsdp)
        spec = getattr(tensor, "_spec", None) if fsdp is None else unsharded_spec(fsdp)
        runs = _unsharded_runs(name, tuple(tensor.shape), spec)
        start, shape = [0] * len(runs), [sum(run.length for run in each) for each in runs]
        if fsdp is not None and hasattr(fsdp.mesh_info, "shard_mesh_size"):
            axis, mesh = fsdp.fsdp_placement.dim, fsdp.mesh_info
            start[axis], stop = _chunk(shape[axis], mesh.shard_mesh_size, mesh.shard_mesh_rank)
            shape[axis] = stop - start[axis]
        local = getattr(tensor, "_local_tensor", tensor)
        if list(local.shape) != shape and (local.numel() or 0 not in shape):
            raise UnsupportedError(
                f"{name} holds {list(local.shape)} on this rank, where its placements give {shape}."
                " Shard it with fully_shard, parallelize_module or distribute_tensor."
            )
        dtype = dtype if dtype is not None and tensor.is_floating_point() else tensor.dtype
        return LocalShard(name, slots, attr, fsdp, runs, (tuple(start), tuple(shape)), dtype, spec)


def _sharded(slots: dict[str, Any], attr: str, fsdp: Any) -> Any:
    """The module's own tensor, unless FSDP2 has left a gathered copy in its place.

    FSDP2's record of it is not enough: a loader may replace it before the first forward pass.
    """
    gathered = fsdp is not None and fsdp.sharded_state.name != "SHARDED"
    return fsdp.sharded_param if gathered else slots[attr]


def _unsharded_runs(name: str, shape: tuple[int, ...], spec: Any) -> tuple[tuple[Run, ...], ...]:
    steps: list[list[tuple[int, int, int]]] = [[] for _ in shape]
    for dim, placement in enumerate(spec.placements if spec is not None else ()):
        if placement.is_partial():
            raise UnsupportedError(f"{name} is a partial sum across ranks. Redistribute it first.")
        if not placement.is_replicate():
            packed = int(getattr(placement, "split_factor", 1))
            steps[placement.dim].append(
                (packed, spec.mesh.size(dim), spec.mesh.get_local_rank(dim))
            )
    return tuple(_runs(size, tuple(each)) for size, each in zip(shape, steps, strict=True))


@functools.lru_cache(maxsize=256)
def _runs(size: int, steps: tuple[tuple[int, int, int], ...]) -> tuple[Run, ...]:
    """Each step divides the axis into `packed` pieces, and keeps this rank's share of each."""
    indices = np.arange(size)
    for packed, ranks, rank in steps:
        pieces = [indices[slice(*_chunk(len(indices), packed, i))] for i in range(packed)]
        indices = np.concatenate([it[slice(*_chunk(len(it), ranks, rank))] for it in pieces])
    edges = [0, *(np.flatnonzero(np.diff(indices) != 1) + 1).tolist(), len(indices)]
    pairs = itertools.pairwise(edges)
    return tuple(
        Run(first, int(indices[first]), end - first) for first, end in pairs if end > first
    )


def _chunk(size: int, count: int, index: int) -> tuple[int, int]:
    """As `torch.chunk` divides: the last chunks may be short or empty."""
    step = -(-size // count)
    return min(size, index * step), min(size, (index + 1) * step)
