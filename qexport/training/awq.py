"""Folds AWQ's input scales into the layers before, since no packed layout can carry them."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

import torch
from modelopt.torch.quantization.utils import is_quantized_linear
from torch import Tensor, nn

from qexport.sources import quantizers
from qexport.sources.walk import QuantizerRef, enabled_quantizers
from qexport.training import dataflow
from qexport.training.dataflow import ChannelLink, ForwardArgs
from qexport.training.loaders.recipes import Recipe
from qexport.training.messages import listed

logger = logging.getLogger(__name__)


def folds(recipe: Recipe, refs: list[QuantizerRef]) -> bool:
    """Other algorithms clip or search an amax under their scales, which a shared one would undo."""
    quantized_inputs = any(ref.is_input for ref in refs)
    return recipe.methods == ["awq_lite"] and not quantized_inputs


@torch.no_grad()
def fold_scales(model: nn.Module, calls: list[ForwardArgs]) -> None:
    """Give the readers of each input one scale, and move it to the layer that makes the input.

    The model computes what it did before, up to rounding. Its weights' amax goes stale.
    """
    for _, layer, scale in _scaled(model):
        if (scale == 1).all():  # as in an expert that calibration never reached
            quantizers.pop_attribute(layer.input_quantizer, quantizers.PRE_QUANT_SCALE)
    offloaded = any(parameter.is_meta for parameter in model.parameters())
    if calls and not offloaded:
        with _quantizers_off(model):
            wanted = {layer for _, layer, _ in _scaled(model)}
            for link in dataflow.find_links(model, calls[0], wanted):
                _fold(link)
    if left := [name for name, _, _ in _scaled(model)]:
        logger.warning(
            "No layer before %s can take its AWQ scale, so the scale stays on the input quantizer. "
            "The model trains and exports folded; to pack it, use int4_w4a16.",
            listed(left),
        )


def _fold(link: ChannelLink) -> None:
    device = link.producer.weight.device
    channels = link.channels.to(device)
    own = {reader: scale for reader in link.readers if (scale := _scale(reader)) is not None}
    # The geometric mean, over the readers and over the heads that share a channel.
    logs = torch.stack([scale.to(device).float().flatten().log() for scale in own.values()]).mean(0)
    shared = logs.new_zeros(len(link.producer.weight))
    shared.scatter_reduce_(0, channels, logs, "mean", include_self=False)

    applied = _scale_output(link.producer, shared.exp())
    if applied is None:
        return
    for reader, weight in link.readers.items():
        columns = applied[channels].reciprocal().to(weight.device)
        if reader in own:
            columns = columns * own[reader].float().flatten()
            quantizers.pop_attribute(reader.input_quantizer, quantizers.PRE_QUANT_SCALE)
        for matrix in weight.view(-1, *weight.shape[-2:]):
            matrix.copy_(matrix * columns)


def _scale_output(layer: Any, scale: Tensor) -> Tensor | None:
    """Scale a layer's output channels. Returns the scale that rounding left, if it can be done."""
    if layer.weight.ndim == 2:
        layer.weight.copy_(layer.weight * scale[:, None])
    else:
        offset = _gain_offset(layer)
        if offset is None:
            return None
        gain = layer.weight.float() + offset
        weight = (gain * scale - offset).to(layer.weight.dtype)
        scale = (weight.float() + offset) / gain
        usable = scale.isfinite() & (scale > 0)
        layer.weight.copy_(torch.where(usable, weight, layer.weight))
        scale = torch.where(usable, scale, 1.0)
    if isinstance(getattr(layer, "bias", None), Tensor):
        layer.bias.copy_(layer.bias * scale)
    return scale


def _gain_offset(norm: Any) -> float | None:
    """0 for a norm that multiplies by its weight, 1 for one that multiplies by `1 + weight`."""
    weight = norm.weight
    sample = torch.linspace(-1, 2, len(weight)).to(weight)[None, None]
    others = {"bias": torch.zeros_like(weight)} if getattr(norm, "bias", None) is not None else {}

    def output(value: float) -> Tensor:
        parameters = {"weight": torch.full_like(weight, value), **others}
        return torch.func.functional_call(norm, parameters, sample).float()

    for offset in (0.0, 1.0):
        once, twice = output(1 - offset), output(2 - offset)
        if once.any() and torch.allclose(twice, 2 * once, rtol=1e-2, atol=1e-4):
            return offset
    return None


def _scale(module: Any) -> Tensor | None:
    scaled = is_quantized_linear(module)
    return quantizers.pre_quant_scale(module.input_quantizer) if scaled else None


def _scaled(model: nn.Module) -> list[tuple[str, Any, Tensor]]:
    modules = model.named_modules()
    return [(name, each, scale) for name, each in modules if (scale := _scale(each)) is not None]


@contextlib.contextmanager
def _quantizers_off(model: nn.Module) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for ref in enabled_quantizers(model):
            ref.quantizer.disable_quant()
            undo.callback(ref.quantizer.enable_quant)
        yield
