"""Parameters that FSDP1 or ZeRO-3 has flattened and divided into equal shards.

Each rank reads its own shard in place, so neither trainer is asked to gather anything.
"""

# ruff: noqa: SLF001
# FSDP1 has no public way to find a parameter in its flat parameter.

import dataclasses
import functools
import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn

from qexport.compat.releases import warn_if_untested
from qexport.compat.torch import is_fsdp1
from qexport.errors import UnsupportedError


@dataclass(frozen=True, slots=True, eq=False)
class FlatShard:
    """A tensor at `offset` of a flat parameter, of which each rank has `size` elements.

    Attributes:
        dtype: The dtype that the forward pass gets, on `compute_device`.
        group: The `ranks` that share the flat parameter, of which this is number `rank`.
        storage: Reads this rank's shard of the flat parameter.
    """

    trainer: Literal["FSDP1", "ZeRO-3"]
    shape: tuple[int, ...]
    dtype: torch.dtype
    compute_device: torch.device
    offset: int
    size: int
    rank: int
    ranks: int
    group: dist.ProcessGroup | None
    storage: Callable[[], Tensor]

    @property
    def device(self) -> torch.device:
        return self.storage().device

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def held(self) -> tuple[int, int]:
        """The first of the tensor's elements on this rank, and the one after the last."""
        start = self.rank * self.size - self.offset
        return min(max(start, 0), self.numel), min(max(start + self.size, 0), self.numel)

    def edges(self) -> range:
        """The elements, after the first, at which another rank's shard begins."""
        return range(self.size - self.offset % self.size, self.numel, self.size)

    def expert(self, index: int | None) -> "FlatShard":
        """One matrix of a stack."""
        if index is None:
            return self
        offset = self.offset + index * math.prod(self.shape[1:])
        return dataclasses.replace(self, shape=self.shape[1:], offset=offset)

    def local(self) -> Tensor:
        """The elements in `held`, as a view of the trainer's storage."""
        first, last = self.held
        start = max(self.offset - self.rank * self.size, 0)
        return self.storage().detach()[start : start + last - first]

    def gathered(self) -> Tensor:
        """The whole tensor as the forward pass gets it. Every rank of `group` must ask."""
        if self.ranks == 1:
            return self.local().to(self.compute_device, self.dtype).view(self.shape)
        # The ranks hold uneven shares, which gloo cannot gather. Adding zeros is exact.
        whole = torch.zeros(self.numel, dtype=self.dtype, device=self.compute_device)
        whole[slice(*self.held)] = self.local().to(self.compute_device)
        dist.all_reduce(whole, group=self.group)
        return whole.view(self.shape)


FlatShards = dict[nn.Module, dict[str, FlatShard]]
"""For each module, its flattened parameters in their order. Tied ones are one object."""


def find(model: nn.Module) -> FlatShards:
    found: FlatShards = {}
    units = fsdp1_units(model)
    # FSDP1 knows the trainer's modules. Those of a twin have the same dicts of parameters.
    own = {id(it._parameters): it for it in (model.modules() if units else ())}
    for unit in units:
        if unit._handle is not None:
            for known_as, attr, flat in _fsdp1(unit._handle):
                module = own.get(id(known_as._parameters), known_as)
                found.setdefault(module, {})[attr] = flat
    if "deepspeed" in sys.modules and any(map(is_partitioned, model.parameters())):
        known: dict[Tensor, FlatShard] = {}
        for name, module in model.named_modules():
            for attr, parameter in module._parameters.items():
                if hasattr(parameter, "ds_tensor"):
                    assert parameter is not None
                    flat = known.setdefault(parameter, _zero3(f"{name}.{attr}", parameter))
                    found.setdefault(module, {})[attr] = flat
    return found


def is_partitioned(parameter: Tensor) -> bool:
    """Whether its values are in ZeRO-3's shards. Inside `GatheredParameters` they are its own.

    Outside, it may have a gathered copy as well, which ZeRO-3 drops when it likes.
    """
    gathered = getattr(parameter, "_ds_z3_gathered_param_context_depth", 0)
    return hasattr(parameter, "ds_tensor") and not gathered


def fsdp1_units(model: nn.Module) -> list[Any]:
    """Each wrapper before those inside it."""
    return [module for module in model.modules() if is_fsdp1(module)]


def forward_dtype(handle: Any) -> torch.dtype:
    """Without a policy of its own, FSDP1 follows a cast that came after it was built."""
    if handle._low_prec_param_dtype_specified:
        return handle._fwd_bwd_param_dtype
    return _local_shard(handle.flat_param).dtype


def cast_buffers(model: nn.Module) -> None:
    """Give buffers the dtype that FSDP1's first forward pass would, which may round an amax."""
    units = [unit for unit in fsdp1_units(model) if unit._is_root is None]
    inner: set[Tensor] = set()
    for unit in reversed(units):
        dtype = unit.mixed_precision.buffer_dtype
        for name, buffer in unit.named_buffers():
            ignored = name.replace("_fsdp_wrapped_module.", "") in unit._ignored_buffer_names
            if dtype and buffer.is_floating_point() and buffer not in inner and not ignored:
                buffer.data = buffer.to(dtype)
            inner.add(buffer)


def reshard_fsdp1(model: nn.Module) -> None:
    """Without a backward pass, FSDP1 keeps its root gathered, and under ZeRO-2 every unit."""
    for unit in fsdp1_units(model):
        handle = unit._handle
        if unit._is_root is None or handle is None or not handle.uses_sharded_strategy:
            continue
        if handle._training_state.name == "IDLE" and not handle.needs_unshard():
            handle.reshard(free_unsharded_flat_param=True)


def _fsdp1(handle: Any) -> Iterator[tuple[nn.Module, str, FlatShard]]:
    flat_param, sharded = handle.flat_param, handle.uses_sharded_strategy
    if any(flat_param._param_extensions) or not all(flat_param._contiguities):
        raise UnsupportedError(
            f"The FSDP1 unit of {flat_param._fqns[0]} has a tensor-parallel or strided weight,"
            " which qexport cannot place. Shard the model with FSDP2's fully_shard."
        )
    storage, dtype = functools.partial(_local_shard, flat_param), forward_dtype(handle)
    rank, ranks = (handle.rank, handle.world_size) if sharded else (0, 1)
    shared = (flat_param._sharded_size.numel(), rank, ranks, handle.process_group, storage)
    own, offset = {}, 0
    infos = zip(flat_param._param_infos, flat_param._shapes, strict=True)
    for numel, is_padding in zip(
        flat_param._numels_with_padding, flat_param._is_padding_mask, strict=True
    ):
        if not is_padding:
            info, shape = next(infos)
            flat = FlatShard("FSDP1", tuple(shape), dtype, handle.device, offset, *shared)
            own[info.module, info.param_name] = flat
            yield info.module, info.param_name, flat
        offset += numel
    for info in flat_param._shared_param_infos:
        yield info.module, info.param_name, own[info.prim_module, info.prim_param_name]


def _local_shard(flat_param: Any) -> Tensor:
    """From the first forward pass on, the parameter itself may be a gathered copy."""
    return getattr(flat_param, "_local_shard", flat_param)


def _zero3(name: str, parameter: Any) -> FlatShard:
    warn_if_untested("deepspeed")
    shard, group = parameter.ds_tensor, parameter.ds_process_group
    if shard.final_location == "nvme":
        raise UnsupportedError(
            f"ZeRO-3 keeps {name} on NVMe, where qexport cannot read it. Offload parameters to"
            ' "cpu", or call qexport inside deepspeed.zero.GatheredParameters(model.parameters()).'
        )
    rounded = getattr(parameter, "comm_dtype", shard.dtype) != shard.dtype
    if rounded or hasattr(shard, "ds_quant_scale"):
        setting = "torch_autocast" if rounded else "zero_quantized_nontrainable_weights"
        raise UnsupportedError(
            f"Under DeepSpeed's {setting}, the forward pass gets other values than ZeRO-3 stores"
            f" of {name}. Turn that setting off, and train with bf16 enabled."
        )
    return FlatShard(
        "ZeRO-3", tuple(parameter.ds_shape), shard.dtype, parameter.device, 0,
        max(1, shard.ds_numel), dist.get_rank(group), dist.get_world_size(group), group,
        lambda: parameter.ds_tensor,
    )  # fmt: skip
