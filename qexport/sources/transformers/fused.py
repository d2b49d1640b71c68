"""Which of a trainer's layers an engine fuses. The tables have the checkpoint's names for them."""

import weakref
from collections.abc import Callable
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from qexport.layouts.fusion import DECLARED, Group, fusion_key, fusion_keys, own_groups
from qexport.sources.transformers.names import checkpoint_tensors
from qexport.sources.walk import Param, walk
from qexport.sources.wrappers import unwrap

_PEFT_PREFIX = "base_model.model."
_KNOWN: "weakref.WeakKeyDictionary[nn.Module, tuple[list[Group], dict[str, str]]]" = (
    weakref.WeakKeyDictionary()
)


def trainer_fusion_key(wrapped: nn.Module, layers: set[str]) -> Callable[[str], str]:
    """`fusion_key` for this model's own names. `layers` are those that have quantizers."""
    model: Any = unwrap(wrapped)
    if not isinstance(model, PreTrainedModel):
        return fusion_key
    config = _family(model.config)
    groups = own_groups(config)
    if not groups:
        return fusion_keys(layers, config).__getitem__
    # Worked out once, since trainers recalibrate at every step.
    if model not in _KNOWN or _KNOWN[model][0] != groups:
        _KNOWN[model] = groups, _keys(wrapped, model, config)
    keys = _KNOWN[model][1]
    return lambda layer: keys.get(layer.removeprefix(_PEFT_PREFIX)) or fusion_key(layer)


def fusion_settings(wrapped: nn.Module) -> str:
    """Changes when the model's config would give other keys."""
    model = unwrap(wrapped)
    return repr(_family(model.config)) if isinstance(model, PreTrainedModel) else ""


def _family(config: Any) -> dict[str, Any]:
    """As much of `config.json` as the tables read."""
    parts = {name: getattr(config, name, None) for name in config.sub_configs}
    return {
        "model_type": config.model_type,
        DECLARED: getattr(config, DECLARED, None),
        **{name: {"model_type": part.model_type} for name, part in parts.items() if part},
    }


def _keys(wrapped: nn.Module, model: Any, config: dict[str, Any]) -> dict[str, str]:
    params = [item for item in walk(wrapped) if isinstance(item, Param)]
    saved = {
        tensor.name.removesuffix(".weight"): tensor.params[0].name.removesuffix(".weight")
        for tensor in checkpoint_tensors(model, params)
        if tensor.name.endswith(".weight") and tensor.params[0].attr == "weight"
    }
    return {saved[module]: key for module, key in fusion_keys(saved, config).items()}
