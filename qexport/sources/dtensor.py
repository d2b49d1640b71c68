"""Which slice of a DTensor this rank holds, and which slice its quantizer sees.

As in FSDP2, the *unsharded* tensor is what the all-gather before the forward pass gives, and so
what a quantizer sees. Under tensor or expert parallelism it is still a slice of the whole tensor.
"""

import functools
import itertools
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from qexport.compat.torch import (
    fsdp2_modules,
    fsdp_owners,
    fsdp_parameters,
    own_parameters,
    unsharded_spec,
)
from qexport.errors import UnsupportedError
from qexport.sources import flat
from qexport.sources.flat import FlatShard
from qexport.sources.split import Run
from qexport.sources.walk import with_storage


class LocalBox(NamedTuple):
    """The slice of a tensor that is on this rank, and a function that reads it."""

    start: tuple[int, ...]
    shape: tuple[int, ...]
    read: Callable[[], Tensor]


@dataclass(frozen=True, slots=True)
class LocalShard:
    """This rank's shard of the tensor `slots[attr]`.

    Attributes:
        fsdp: FSDP2's `FSDPParam` for it, if it has one.
        runs: For each axis, where the unsharded tensor's indices lie in the whole tensor.
        start: Where the shard begins in the unsharded tensor. Its `shape` may be empty.
        dtype: The dtype that the forward pass gets.
        spec: The unsharded tensor's `DTensorSpec`, under tensor or expert parallelism.
        flat: Set under FSDP1 and ZeRO-3. `start` and `shape` then count flattened elements.
    """

    name: str
    slots: dict[str, Any]
    attr: str
    fsdp: Any
    runs: tuple[tuple[Run, ...], ...]
    start: tuple[int, ...]
    shape: tuple[int, ...]
    dtype: torch.dtype
    spec: Any
    flat: FlatShard | None = None

    @property
    def unsharded_shape(self) -> tuple[int, ...]:
        return tuple(sum(run.length for run in runs) for runs in self.runs)

    @property
    def holds_all(self) -> bool:
        """Whether the shard is the unsharded tensor, on every rank."""
        return self.shape == self.unsharded_shape if self.flat is None else self.flat.ranks == 1

    @property
    def is_meta(self) -> bool:
        return self.flat is None and self.sharded().is_meta

    def sharded(self) -> Tensor:
        """The trainer's own tensor or DTensor. Not for a flattened one."""
        return _sharded(self.slots, self.attr, self.fsdp)

    def local(self) -> Tensor:
        """The storage as it is now."""
        if self.flat is not None:
            with_storage(self.name, self.flat.storage())
            return self.flat.local()
        tensor = self.sharded()
        return with_storage(self.name, getattr(tensor, "_local_tensor", tensor).detach())

    def shape_of(self, expert: int | None) -> tuple[int, ...]:
        """The shape of the unsharded tensor, or of one expert of it."""
        return self.unsharded_shape if expert is None else self.unsharded_shape[1:]

    def box(self, expert: int | None) -> LocalBox:
        """What this rank has of the unsharded tensor, or of one expert of it."""
        if self.flat is not None:
            flat = self.flat.expert(expert)
            first, last = flat.held
            return LocalBox((first,), (last - first,), flat.local)
        if expert is None:
            return LocalBox(self.start, self.shape, self.local)
        index = expert - self.start[0]
        if not 0 <= index < self.shape[0]:
            return LocalBox(self.start[1:], (0, *self.shape[2:]), self.local)
        return LocalBox(self.start[1:], self.shape[1:], lambda: self.local()[index])

    def key(self, expert: int | None) -> str:
        """A name that is the same on the ranks that share one unsharded tensor, and no others."""
        corner = [runs[0].whole if runs else 0 for runs in self.runs]
        name = self.name if expert is None else f"{self.name}[{expert}]"
        return f"{name} at {corner}"


class ShardFinder:
    """Finds the shards of one model's tensors."""

    def __init__(self, model: nn.Module) -> None:
        self._flats = flat.find(model)
        self._dtensor = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
        # By the dict of parameters, which a module's twin shares.
        self._managed: dict[tuple[int, str], tuple[Any, torch.dtype | None]] = {
            (id(own_parameters(owner)), attr): (parameter, dtype)
            for module in fsdp2_modules(model)
            for parameter, dtype in fsdp_parameters(module)
            for owner, attr in fsdp_owners(parameter)
        }

    def is_sharded(self, module: nn.Module, slots: dict[str, Any], attr: str) -> bool:
        managed = (id(slots), attr) in self._managed or attr in self._flats.get(module, ())
        return managed or isinstance(slots[attr], self._dtensor)

    def find(self, name: str, module: nn.Module, slots: dict[str, Any], attr: str) -> LocalShard:
        """A plain tensor is a shard that holds everything."""
        if flattened := self._flats.get(module, {}).get(attr):
            first, last = flattened.held
            runs = _unsharded_runs(name, flattened.shape, None)
            return LocalShard(
                name, slots, attr, None, runs, (first,), (last - first,), flattened.dtype, None,
                flattened,
            )  # fmt: skip
        fsdp, dtype = self._managed.get((id(slots), attr), (None, None))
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
        return LocalShard(name, slots, attr, fsdp, runs, tuple(start), tuple(shape), dtype, spec)


def _sharded(slots: dict[str, Any], attr: str, fsdp: Any) -> Any:
    """The module's own tensor, unless FSDP2 has left a gathered copy in its place.

    FSDP2's record of it is not enough: a loader may replace it before the first forward pass.
    """
    gathered = fsdp is not None and fsdp.sharded_state.name != "SHARDED"
    return fsdp.sharded_param if gathered else slots[attr]


def _unsharded_runs(name: str, shape: tuple[int, ...], spec: Any) -> tuple[tuple[Run, ...], ...]:
    steps: list[list[tuple[int, int, int]]] = [[] for _ in shape]
    placements = () if spec is None else spec.placements
    for dim, placement in enumerate(placements):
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
