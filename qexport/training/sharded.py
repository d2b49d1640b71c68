"""Folding and measuring sharded weights: one at a time is gathered as the forward pass has it."""

import dataclasses
import os
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from qexport.compat.torch import fsdp_parameters, is_fsdp1
from qexport.formats import FORMATS, Scheme
from qexport.sources import flat, quantizers, wrappers
from qexport.sources.dtensor import LocalShard
from qexport.sources.quantizers import Quantizer
from qexport.sources.transformers.sharded import ShardedParam, attach
from qexport.sources.walk import Param, walk


def is_sharded(model: nn.Module) -> bool:
    if any(hasattr(each, "_get_fsdp_state") or is_fsdp1(each) for each in model.modules()):
        return True
    return any(isinstance(it, DTensor) or flat.is_partitioned(it) for it in model.parameters())


def compute_device(model: nn.Module) -> torch.device:
    """Where the forward pass runs. A model that is partly on a GPU has the rest offloaded."""
    devices = [parameter.device for parameter in model.parameters()]
    module: Any
    for module in model.modules():
        if is_fsdp1(module):
            devices.append(module.compute_device)
        elif hasattr(module, "_get_fsdp_state"):
            devices += [parameter.device for parameter, _ in fsdp_parameters(module)]
    return next((each for each in devices if each.type not in ("cpu", "meta")), torch.device("cpu"))


def on_any_rank(holds: bool, model: nn.Module) -> bool:
    """Among the ranks that ModelOpt's calibration waits for, which are all."""
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return holds
    device = torch.device("cpu")
    if "cpu:" not in dist.get_backend_config():
        # A script may have moved its model without making that GPU the current one, or neither.
        device = compute_device(model)
        if device.type == "cpu":
            launched = int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count()
            chosen = torch.cuda.current_device() if torch.cuda.is_initialized() else launched
            device = torch.device("cuda", chosen)
    flag = torch.tensor([int(holds)], device=device)
    dist.all_reduce(flag)
    return bool(flag)


def reshard(model: nn.Module) -> None:
    """Drop the gathered copies that FSDP may have kept, so that the next pass reads the shards.

    FSDP2 also learns of parameters that a loader has replaced, as it would on its first pass.
    """
    modules: list[Any] = [each for each in model.modules() if hasattr(each, "_get_fsdp_state")]
    for module in modules:
        module.reshard()
        for parameter, _ in fsdp_parameters(module):
            parameter.reset_sharded_param()
    reshard_fsdp1(model)


def reshard_fsdp1(model: nn.Module) -> None:
    """Without a backward pass, FSDP1 keeps its root gathered, and under ZeRO-2 every unit."""
    for unit in flat.fsdp1_units(model):
        handle = unit._handle
        if unit._is_root is None or handle is None or not handle.uses_sharded_strategy:
            continue
        if handle._training_state.name == "IDLE" and not handle.needs_unshard():
            handle.reshard(free_unsharded_flat_param=True)


def unsharded(stored: Param) -> Param:
    """The tensor as its quantizers see it. Every rank that shares it must ask at the same time."""
    if not isinstance(stored, ShardedParam):
        return stored
    fields = {field.name: getattr(stored, field.name) for field in dataclasses.fields(Param)}
    slots = {stored.attr: _gathered(stored.shard)}
    fields["module"] = SimpleNamespace(_parameters=slots, _buffers=slots)
    fields["shape"], fields["flat"] = stored.shard.unsharded_shape, None
    if stored.factors:
        whole = {name: (_gathered(a), _gathered(b)) for name, (a, b) in stored.factors.items()}
        fields["adapter"] = wrappers.LoraFactors(stored.adapter.scaling, whole.__getitem__)
    return Param(**fields)


def sharded_tensors(model: nn.Module) -> list[ShardedParam]:
    """Those that have weight quantizers."""
    if not is_sharded(model):
        return []
    items = attach(model, list(walk(model)))[0]
    return [each for each in items if isinstance(each, ShardedParam) and each.weights]


def seen_by_quantizers(stored: ShardedParam) -> Iterator[tuple[Tensor, Quantizer]]:
    """Each matrix as the forward pass hands it to its quantizer, with that quantizer.

    A weight that is on the meta device gives meta tensors.
    """
    stages = (stage for site in stored.weights for stage in quantizers.stages(site.quantizer))
    if not any(stage.is_enabled for stage in stages):
        return
    unit = stored if stored.shard.is_meta else unsharded(stored)

    def read(master: Callable[[], Tensor], shape: tuple[int, ...]) -> Tensor:
        blank = stored.shard.is_meta
        return (torch.empty(shape, device="meta") if blank else master()).to(stored.dtype)

    for expert in range(stored.shard.unsharded_shape[0] if stored.stacked else 1):
        layer = unit.layer(expert)
        matrix = read(layer.master, layer.shape)
        yield matrix.mT.contiguous() if layer.transposed else matrix, layer.weight_quantizer
    if stored.adapted_first and "weight_quantizer" in stored.module._modules:
        # The base layer's own, for when the adapters are off.
        yield read(unit.tensor, stored.shard.unsharded_shape), stored.module.weight_quantizer


def amax_groups(stored: ShardedParam) -> Iterator[tuple[Quantizer, dist.ProcessGroup]]:
    """Each quantizer, with each group of tensor-parallel ranks that one of its ranges covers."""
    spec, ndim = stored.shard.spec, len(stored.shape)
    for site in stored.weights if spec is not None else ():
        scheme = quantizers.weight_scheme(site.quantizer)
        for dim, placement in enumerate(spec.placements if isinstance(scheme, Scheme) else ()):
            axis = -1 if placement.is_replicate() else placement.dim % ndim - (ndim - 2)
            assert isinstance(scheme, Scheme)
            if axis >= 0 and (not scheme.block[axis] or FORMATS[scheme.format].has_global_scale):
                yield site.quantizer, spec.mesh.get_group(dim)


def written_by_fold(stored: ShardedParam) -> list[Tensor]:
    """This rank's shard of the weight, and then of each LoRA B that is folded into it."""
    absorbed = stored.factors.values() if stored.adapted_first else ()
    return [stored.shard.local(), *(b.local() for _, b in absorbed)]


def store(stored: ShardedParam, unit: Tensor) -> None:
    """Keep this rank's share of the folded unit."""
    weight, *factors = written_by_fold(stored)
    start, shape = stored.shard.held
    if stored.flat is not None:
        weight.copy_(unit.flatten()[slice(*stored.flat.held)])
    elif weight.numel():
        weight.copy_(unit[tuple(slice(a, a + n) for a, n in zip(start, shape, strict=True))])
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
