"""A checkpoint's matrix that the model holds as several layers, such as a fused `query_key_value`.

Each layer has its own quantizer. It packs as one matrix where no scale spans two of them.
"""

import dataclasses
import itertools
from typing import Any

import torch

from qexport.formats import FORMATS, WHOLE
from qexport.sources import quantizer_settings, quantizers
from qexport.sources.layer import USE_FOLDED
from qexport.sources.source import Weight
from qexport.sources.transformers.names import CheckpointTensor, RowSpan, StridedView
from qexport.sources.walk import Param


def layers_of(model: Any, saved: CheckpointTensor) -> list[CheckpointTensor] | None:
    """The linear layers that lie whole in it, from the top down. `None` if it is anything else."""
    params = saved.params
    if len(params) < 2 or not all(it.is_linear and it.weight_refs for it in params):
        return None
    heights = [param.shape[0] for param in params]
    if any(saved.shape != (sum(heights), *param.shape[1:]) for param in params):
        return None
    # Each element's index goes through the conversion, since shapes do not show an interleaving.
    indices = torch.arange(2 * sum(heights), device="cpu").view(-1, 2).split(heights)
    by_param = dict(zip(params, indices, strict=True))
    try:
        found = saved.extract(model, by_param.__getitem__)
    except (RuntimeError, ValueError):  # it needs the real width, so it does more than join rows
        return None
    places = {index: place for place, index in enumerate(found.flatten().tolist())}
    ordered = sorted(params, key=lambda param: places.get(int(by_param[param][0, 0]), 0))
    if not torch.equal(found, torch.cat([by_param[param] for param in ordered])):
        return None
    return [_whole(saved, param) for param in ordered]


def joined(saved: CheckpointTensor, layers: list[tuple[Param, Weight]]) -> Weight:
    """One weight of the layers' own, which are in the order of `layers_of`."""
    tops = list(itertools.accumulate((param.shape[0] for param, _ in layers[:-1]), initial=0))
    parts = tuple(
        dataclasses.replace(part, start=(top + part.start[0], *part.start[1:]))
        for top, (_, weight) in zip(tops, layers, strict=True)
        for part in weight.parts
    )
    origin = " + ".join(param.name for param, _ in layers)
    reason = next(filter(None, (weight.unpackable_reason for _, weight in layers)), None)
    if reason is None and (cause := _why_apart(layers, tops)):
        reason = f"the model holds it as {origin}, {cause}. {USE_FOLDED}"
    first = layers[0][1]
    scheme = None if reason else first.scheme
    return Weight(saved.name, origin, saved.shape, first.dtype, parts, first.kind, scheme, reason)


def _why_apart(layers: list[tuple[Param, Weight]], tops: list[int]) -> str | None:
    scheme = layers[0][1].scheme
    inputs = [param.input_ref.quantizer for param, _ in layers if param.input_ref is not None]
    active = [quantizer_settings.settings(it) for it in inputs if quantizers.changes_values(it)]
    alike = not active or active == active[:1] * len(layers)
    if not alike or any(weight.scheme != scheme for _, weight in layers):
        return "which are not quantized alike"
    if scheme is None:
        return None
    own_ranges = active and any(
        quantizers.stored_amax(it) is not None or quantizers.pre_quant_scale(it) is not None
        for it in inputs
    )
    if own_ranges or scheme.block[0] == WHOLE or FORMATS[scheme.format].has_global_scale:
        return (
            "which each have a scale where the layout has one for them all. Recipes that scale by"
            " row or block, such as fp8_block, fp8_channel and int4_w4a16, pack"
        )
    if any(top % scheme.block[0] for top in tops):
        return f"which meet inside a block of {scheme.block[0]} rows"
    return None


def _whole(saved: CheckpointTensor, param: Param) -> CheckpointTensor:
    view, span = StridedView(param.shape, (param.shape[1], 1), 0), RowSpan(None, 0, param.shape[0])
    return dataclasses.replace(saved, shape=param.shape, params=(param,), view=view, span=span)
