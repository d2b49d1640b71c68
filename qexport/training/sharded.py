"""Folding and measuring sharded weights: one at a time is gathered as the forward pass has it."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from modelopt.torch.utils import distributed as modelopts
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from qexport.compat.modelopt_modes import after_every_conversion
from qexport.compat.torch import fsdp2_modules, fsdp_parameters, is_fsdp1, is_fsdp2, own_modules
from qexport.formats import FORMATS, Scheme
from qexport.sources import flat, lora, quantizers
from qexport.sources.dtensor import LocalShard
from qexport.sources.quantizers import Quantizer
from qexport.sources.sharded import ShardedParam, walk_sharded
from qexport.sources.training_device import compute_device
from qexport.sources.walk import Param

_GROUP: ContextVar[dist.ProcessGroup | None] = ContextVar("group", default=None)


def is_sharded(model: nn.Module) -> bool:
    if any(is_fsdp2(each) or is_fsdp1(each) for each in model.modules()):
        return True
    return any(isinstance(it, DTensor) or flat.is_partitioned(it) for it in model.parameters())


@contextlib.contextmanager
def among(group: dist.ProcessGroup | None) -> Iterator[None]:
    """Inside, quantizing waits for no rank outside `group`. Otherwise it spans the world."""
    after_every_conversion(_narrow_replicas)
    with contextlib.ExitStack() as stack:
        stack.callback(_GROUP.reset, _GROUP.set(group))
        if group is not None and group.size() < dist.get_world_size():
            # From 0.49, ModelOpt has every rank of the world check its environment together.
            alone = mock.Mock(return_value=False)
            stack.enter_context(
                mock.patch.object(modelopts, "is_distributed_run", alone, create=True)
            )
        yield


def _narrow_replicas(model: nn.Module) -> None:
    if (group := _GROUP.get()) is None:
        return
    inside = set(dist.get_process_group_ranks(group))
    states = (getattr(it, "parallel_state", None) for it in model.modules())
    for state in dict.fromkeys(filter(None, states)):
        if (replicas := state.data_parallel_group.group) is None:
            state.data_parallel_group = modelopts.DistributedProcessGroup(group)
        elif replicas != -1 and not inside.issuperset(dist.get_process_group_ranks(replicas)):
            state.data_parallel_group = modelopts.DistributedProcessGroup(-1)


def on_any_rank(holds: bool, model: nn.Module) -> bool:
    """Whether `holds` is true on any of the ranks that ModelOpt's calibration spans."""
    group = _GROUP.get()
    if not dist.is_initialized() or dist.get_world_size(group) == 1:
        return holds
    device = torch.device("cpu")
    if "cpu:" not in dist.get_backend_config(group):
        # A script may have moved its model without making that GPU the current one, or neither.
        device = compute_device(model)
        if device.type == "cpu":
            launched = int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count()
            chosen = torch.cuda.current_device() if torch.cuda.is_initialized() else launched
            device = torch.device("cuda", chosen)
    flag = torch.tensor([int(holds)], device=device)
    dist.all_reduce(flag, group=group)
    return bool(flag)


def reshard(model: nn.Module) -> None:
    """Drop the gathered copies that FSDP may have kept, so that the next pass reads the shards.

    FSDP2 also learns of parameters that a loader has replaced, as it would on its first pass.
    """
    for module in fsdp2_modules(model):
        module.reshard()
        for parameter, _ in fsdp_parameters(module):
            parameter.reset_sharded_param()
    flat.reshard_fsdp1(model)


def unsharded(param: Param) -> Param:
    """Gather the parameter as its quantizers see it. A collective of the ranks that share it."""
    if not isinstance(param, ShardedParam):
        return param
    fields = {field.name: getattr(param, field.name) for field in dataclasses.fields(Param)}
    slots = {param.attr: _gathered(param.shard)}
    fields["module"] = SimpleNamespace(_parameters=slots, _buffers=slots)
    fields["shape"], fields["flat"] = param.shard.unsharded_shape, None
    if param.factors:
        whole = {name: (_gathered(a), _gathered(b)) for name, (a, b) in param.factors.items()}
        fields["adapter"] = lora.LoraFactors(param.adapter, whole.__getitem__)
    return Param(**fields)


def quantized_params(model: nn.Module) -> list[ShardedParam]:
    """The sharded parameters that have weight quantizers."""
    if not is_sharded(model):
        return []
    items = walk_sharded(model)[0]
    return [each for each in items if isinstance(each, ShardedParam) and each.weight_refs]


def seen_by_quantizers(param: ShardedParam) -> Iterator[tuple[Tensor, Quantizer]]:
    """Each matrix as the forward pass hands it to its quantizer, with that quantizer.

    A weight that is on the meta device gives meta tensors.
    """
    stages = (stage for ref in param.weight_refs for stage in quantizers.stages(ref.quantizer))
    if not any(stage.is_enabled for stage in stages):
        return
    gathered = param if param.shard.is_meta else unsharded(param)

    def read(master: Callable[[], Tensor], shape: tuple[int, ...]) -> Tensor:
        blank = param.shard.is_meta
        return (torch.empty(shape, device="meta") if blank else master()).to(param.dtype)

    experts = param.shard.unsharded_shape[0] if param.stacked else 1
    for expert in range(experts):
        layer = gathered.layer(expert)
        matrix = read(layer.master, layer.shape)
        yield matrix.mT.contiguous() if layer.transposed else matrix, layer.weight_quantizer
    if param.adapted_first and "weight_quantizer" in own_modules(param.module):
        # The base layer's own, for when the adapters are off.
        yield read(gathered.tensor, param.shard.unsharded_shape), param.module.weight_quantizer


def amax_groups(param: ShardedParam) -> Iterator[tuple[Quantizer, dist.ProcessGroup]]:
    """Each quantizer, with each tensor-parallel group over which its amax must be all-reduced."""
    spec, ndim = param.shard.spec, len(param.shape)
    if spec is None:
        return
    for ref in param.weight_refs:
        scheme = quantizers.weight_scheme(ref.quantizer)
        if not isinstance(scheme, Scheme):
            continue
        for dim, placement in enumerate(spec.placements):
            if placement.is_replicate():
                continue
            axis = placement.dim % ndim - (ndim - 2)  # negative for the experts of a stack
            if axis >= 0 and (not scheme.block[axis] or FORMATS[scheme.format].has_global_scale):
                yield ref.quantizer, spec.mesh.get_group(dim)


def holds_runs(shard: LocalShard) -> bool:
    """Whether each rank has one run of the elements of each matrix, as opposed to some columns."""
    return shard.fsdp is None or shard.fsdp.fsdp_placement.dim != len(shard.shape) - 1


def shard_groups(shard: LocalShard) -> list[dist.ProcessGroup]:
    """The group whose ranks have the other shards of the unsharded tensor, if there are any."""
    if shard.flat is not None:
        group: Any = shard.flat.group or dist.group.WORLD
        return [group] if shard.flat.ranks > 1 else []
    mesh: Any = shard.fsdp and shard.fsdp.mesh_info
    return [mesh.shard_process_group] if getattr(mesh, "shard_mesh_size", 1) > 1 else []


def written_by_fold(param: ShardedParam) -> list[Tensor]:
    """This rank's shard of the weight, and then of each LoRA B that is folded into it."""
    written = [param.shard.local()]
    if param.adapted_first:
        written += [b.local() for _, b in param.factors.values()]
    return written


def store(param: ShardedParam, folded: Tensor) -> None:
    """Keep this rank's share of the folded, unsharded tensor."""
    weight, *factors = written_by_fold(param)
    start, shape = param.shard.start, param.shard.shape
    if param.flat is not None:
        weight.copy_(folded.flatten()[slice(*param.flat.held)])
    elif weight.numel():
        weight.copy_(folded[tuple(slice(a, a + n) for a, n in zip(start, shape, strict=True))])
    for factor in factors:
        factor.zero_()


def _gathered(shard: LocalShard) -> Tensor:
    fsdp, local = shard.fsdp, shard.local()
    if shard.flat is not None:
        return shard.flat.gathered()
    if fsdp is None or getattr(fsdp.mesh_info, "shard_mesh_size", 1) == 1:
        return local.to(local.device if fsdp is None else fsdp.device, shard.dtype)
    axis, ranks = fsdp.fsdp_placement.dim, fsdp.mesh_info.shard_mesh_size
    padded = torch.zeros(fsdp.padded_sharded_param_size, dtype=shard.dtype, device=fsdp.device)
    if local.numel():
        padded.narrow(axis, 0, local.shape[axis]).copy_(local)
    pieces = [torch.empty_like(padded) for _ in range(ranks)]
    dist.all_gather(pieces, padded, group=fsdp.mesh_info.shard_process_group)
    return torch.cat(pieces, axis).narrow(axis, 0, shard.unsharded_shape[axis]).contiguous()
