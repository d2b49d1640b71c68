"""The private state of `nn.Module` and FSDP2, in the releases of torch that qexport admits."""

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn


def own_modules(module: nn.Module) -> dict[str, Any]:
    """The module's own dict of children. Unlike `getattr`, it bypasses wrappers that forward."""
    return module._modules


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The module's own dict of parameters. Unlike `getattr`, it bypasses ModelOpt's quantizers."""
    return module._parameters


def persistent_tensors(module: nn.Module) -> Iterator[tuple[str, torch.Tensor, bool]]:
    """The name and value of each of the module's own tensors, and whether it is a buffer."""
    for name, parameter in module._parameters.items():
        if parameter is not None and name != "_flat_param":
            yield name, parameter, False
    for name, buffer in module._buffers.items():
        if buffer is not None and name not in module._non_persistent_buffers_set:
            yield name, buffer, True


def is_fsdp2(module: nn.Module) -> bool:
    return hasattr(type(module), "_get_fsdp_state")


def fsdp2_modules(model: nn.Module) -> list[Any]:
    """Those that `fully_shard` was called on."""
    return [module for module in model.modules() if is_fsdp2(module)]


def is_fsdp1(module: object) -> bool:
    kind = getattr(sys.modules.get("torch.distributed.fsdp"), "FullyShardedDataParallel", ())
    return issubclass(type(module), kind)


def fsdp_parameters(module: Any) -> Iterator[tuple[Any, torch.dtype | None]]:
    """FSDP2's record of each parameter that `module` shards, with its policy's `param_dtype`."""
    state = module._get_fsdp_state()
    if hasattr(state, "_fsdp_param_groups"):
        groups = state._fsdp_param_groups
    else:  # torch 2.11 has one at most
        groups = [] if state._fsdp_param_group is None else [state._fsdp_param_group]
    for group in groups:
        for parameter in group.fsdp_params:
            yield parameter, parameter.mp_policy.param_dtype  # from 2.15 each has its own


def fsdp_owners(parameter: Any) -> list[tuple[nn.Module, str]]:
    """Each module that holds the parameter of one of FSDP2's records, with its name there."""
    info = parameter._module_info
    tied = zip(info.shared_modules, info.shared_param_names, strict=True)
    return [(info.module, info.param_name), *tied]


def unsharded_spec(parameter: Any) -> Any:
    """The placements that a parameter still has once FSDP2 has gathered it, or `None`."""
    if hasattr(parameter, "_unsharded_dtensor_spec"):
        return parameter._unsharded_dtensor_spec
    return parameter._tp_spec if parameter.is_dtensor else None  # torch 2.11
