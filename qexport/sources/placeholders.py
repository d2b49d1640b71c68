"""Tells a tensor that a trainer has emptied from one that is meant to be empty."""

from typing import Any

from torch import nn

from qexport.errors import UnsupportedError
from qexport.sources import lora
from qexport.sources.blank import blank_copy
from qexport.sources.walk import Param


def require_values(model: Any, params: list[Param]) -> None:
    """Refuse a tensor of size 0 that has a size in the model's class, or in its layer."""
    if empty := [each for each in params if 0 in each.shape]:
        blank = blank_copy(model)
        built = {} if blank is None else blank.state_dict()
        for param in empty:
            if param.name in built:
                is_meant = not built[param.name].numel()
            else:
                is_meant = _may_be_empty(param)
            if not is_meant:
                raise placeholder_error(param.name, param.shape)
    for param in params:
        if param.adapters and not isinstance(param.adapter, lora.LoraFactors):
            for adapter in param.adapters:
                for factor in lora.lora_factors(param.adapter, adapter):
                    if not factor.numel() and 0 not in param.shape:
                        raise placeholder_error(f"{param.name}'s adapter", tuple(factor.shape))


def placeholder_error(name: str, shape: tuple[int, ...]) -> UnsupportedError:
    return UnsupportedError(
        f"{name} has the shape {list(shape)}, and so no values: it is a placeholder for a tensor"
        " that the trainer has partitioned, offloaded or freed in a way that qexport does not know."
        " Gather or load the model's weights before exporting."
    )


def _may_be_empty(param: Param) -> bool:
    module = param.module
    if isinstance(module, nn.Linear) and param.attr in ("weight", "bias"):
        return not module.out_features or (param.attr == "weight" and not module.in_features)
    return not param.changes(absorb=False)
