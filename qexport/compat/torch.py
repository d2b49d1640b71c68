"""What differs between the releases of torch that qexport admits: FSDP2's private records."""

import sys
from collections.abc import Iterator
from typing import Any

import torch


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


def unsharded_spec(parameter: Any) -> Any:
    """The placements that a parameter still has once FSDP2 has gathered it, or `None`."""
    if hasattr(parameter, "_unsharded_dtensor_spec"):
        return parameter._unsharded_dtensor_spec
    return parameter._tp_spec if parameter.is_dtensor else None  # torch 2.11
