"""Makes experts apply the routing probability after the down projection, as engines do.

Megatron applies it before, so there the projection's input quantizer would see smaller values than
an engine's does, and calibrate to an amax that clips the engine's.
"""

import logging
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from qexport.compat.torch import own_modules
from qexport.errors import UnsupportedError
from qexport.formats import FORMATS
from qexport.sources import quantizers
from qexport.sources.megatron.chunks import chunk_modules
from qexport.sources.quantizers import Quantizer

log = logging.getLogger(__name__)

MARK = "_qexport_before_routing"
"""On an input quantizer that is to see its values without the probability. Checkpoints keep it."""

_HOOKED, _PROBABILITIES = "_qexport_routes_after", "_qexport_probabilities"

Experts = dict[str, Any]
"""The modules that hold a layer's routed experts, by their names."""


def experts_of(chunks: Iterable[Any]) -> Experts:
    items = (item for chunk in chunks for item in chunk_modules(chunk))
    found = {it.name: it.module for it in items if it.experts and it.path.endswith(".experts")}
    return {name: it for name, it in found.items() if list(_inputs(it))}


def apply_after(experts: Experts, *, calibrating: bool) -> None:
    """Unless `calibrating`, a static amax keeps the order under which it was measured."""
    for module in experts.values():
        stages = [it for each in _inputs(module) for it in quantizers.stages(each) if it.is_enabled]
        if stages and (calibrating or not any(map(_is_static, stages))):
            for stage in stages:
                setattr(stage, MARK, True)
    hook(experts)


def hook(experts: Experts) -> None:
    """The hooks do nothing until the quantizers are marked."""
    for module in experts.values():
        if not vars(module).get(_HOOKED):
            module.register_forward_pre_hook(_hold_back)
            module.register_forward_hook(_apply)
            setattr(module, _HOOKED, True)


def is_applied_after(module: nn.Module) -> bool:
    return _HOOKED in vars(module) and _is_marked(module)


def require_applied_after(experts: Experts) -> None:
    """Scales that follow each token are the same in either order, if they are not rounded."""
    late = {name: it for name, it in experts.items() if not is_applied_after(it)}
    active = [
        (name, stage)
        for name, module in late.items()
        if not module.config.moe_apply_probs_on_input
        for each in _inputs(module)
        for stage in quantizers.stages(each)
        if quantizers.quantizes(stage)
    ]
    for name, stage in active:
        if _is_static(stage):
            data = "" if _is_marked(experts[name]) else ", calibration=data"
            raise UnsupportedError(
                f"{name}: Megatron multiplies by the routing probability before linear_fc2, and"
                " engines after it, so they would clip that layer's input at an amax that is"
                f" several times too small. Call qexport.recalibrate(model{data}), which gives the"
                " trainer the engines' order, or export folded with keep_attrs=False."
            )
    if name := next((name for name, stage in active if not _follows_each_token(stage)), ""):
        log.warning(
            "%s: Megatron multiplies by the routing probability before linear_fc2, and engines"
            " after it, so they round that layer's input differently. qexport.recalibrate(model)"
            " gives the trainer the engines' order.",
            name,
        )


def _is_static(stage: Quantizer) -> bool:
    return quantizers.stored_amax(stage) is not None


def _follows_each_token(stage: Quantizer) -> bool:
    scheme = quantizers.activation_scheme(stage)
    if scheme is None:
        return False
    number = FORMATS[scheme.format]
    return scheme.block[0] == 1 and number.scale_dtype is None and number.scale_fmt is None


def _inputs(module: nn.Module) -> Iterator[Quantizer]:
    """The input quantizers of the experts' down projections."""
    holders = own_modules(module).get("local_experts") or [module]
    linears = (own_modules(holder).get("linear_fc2") for holder in holders)
    found = (own_modules(it).get("input_quantizer") for it in linears if it is not None)
    return (it for it in found if it is not None)


def _is_marked(module: nn.Module) -> bool:
    return any(MARK in vars(it) for each in _inputs(module) for it in quantizers.stages(each))


def _hold_back(module: Any, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    if module.config.moe_apply_probs_on_input or not _is_marked(module):
        return None
    hidden, counts, probabilities, *rest = args
    vars(module)[_PROBABILITIES] = probabilities
    return hidden, counts, torch.ones_like(probabilities), *rest


def _apply(module: Any, _: Any, outputs: tuple[Tensor, Any]) -> tuple[Tensor, Any] | None:
    if (probabilities := vars(module).pop(_PROBABILITIES, None)) is None:
        return None
    hidden, bias = outputs
    return (hidden * probabilities.unsqueeze(-1)).to(hidden.dtype), bias
