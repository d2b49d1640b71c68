"""A Transformers model as its class builds it from its config, with no storage."""

import copy
import logging
import warnings
from typing import Any

import torch
from torch import nn

log = logging.getLogger(__name__)

_last: dict[tuple[type, str], nn.Module | None] = {}


def blank_copy(model: Any) -> nn.Module | None:
    """It has no quantizers, adapters or shards. `None` if the class needs more than its config."""
    from transformers import PreTrainedModel

    if not isinstance(model, PreTrainedModel):
        return None
    kind = next(
        it
        for it in type(model).__mro__
        if issubclass(it, PreTrainedModel)
        and not it.__module__.startswith(("torch.", "modelopt.", "abc"))
    )
    key = kind, model.config.to_json_string()
    if key not in _last:
        _last.clear()
        _last[key] = _build(kind, copy.deepcopy(model.config))
    return _last[key]


def _build(kind: Any, config: Any) -> nn.Module | None:
    """Eager attention needs no other package, and on meta tensors experts run in bf16 only."""
    try:
        with torch.random.fork_rng(devices=[]), torch.device("meta"), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            config._attn_implementation = "eager"  # noqa: SLF001
            return kind(config).to(torch.bfloat16)
    except Exception as error:  # noqa: BLE001 - any class may be passed
        log.info("A %s cannot be built from its config alone: %r", kind.__name__, error)
        return None
