"""Static ranges: measuring them on weights, and sharing them between layers."""

import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from modelopt.torch.quantization.utils import (
    is_quantized_column_parallel_linear,
    is_quantized_row_parallel_linear,
)
from torch import Tensor, nn

from qexport.errors import BadValueError
from qexport.formats import FORMATS, Scheme
from qexport.kernels.amax import measure_amax
from qexport.layouts.fusion import fusion_key
from qexport.sources import quantizers
from qexport.sources.quantizers import Quantizer
from qexport.sources.walk import await_offload
from qexport.training import sharded
from qexport.training.sites import Site, listed, weights

logger = logging.getLogger(__name__)

_BASE = ".base_layer"


@torch.no_grad()
def measure_weights(model: nn.Module, every: list[Site]) -> dict[Quantizer, Tensor]:
    """The range that each weight quantizer with a stored one should have now."""
    measured: dict[Quantizer, Tensor] = {}
    owners = {}
    await_offload(parameter.device for parameter in model.parameters())
    for module, weight, quantizer in weights(model):
        if quantizers.calibrates(quantizer) and quantizers.stored_amax(quantizer) is not None:
            peaks = _measure(quantizer, weight)
            earlier = measured.get(quantizer)  # some experts share one quantizer
            measured[quantizer] = peaks if earlier is None else torch.maximum(earlier, peaks)
            owners[quantizer] = module
    groups = [(quantizer, _split_over(module, quantizer)) for quantizer, module in owners.items()]
    groups += [
        pair for each in sharded.sharded_tensors(model) for pair in sharded.amax_groups(each)
    ]
    for quantizer, group in dict.fromkeys(groups):
        if group is not None and quantizer in measured:
            torch.distributed.all_reduce(measured[quantizer], torch.distributed.ReduceOp.MAX, group)
    _check_finite(measured, every)
    return measured


@torch.no_grad()
def store(measured: dict[Quantizer, Tensor]) -> None:
    """Write in place, so that compiled graphs and CUDA graphs see the new ranges."""
    stored: list[Any] = [quantizers.stored_amax(quantizer) for quantizer in measured]
    if stored:
        fresh = [new.view(old.shape) for new, old in zip(measured.values(), stored, strict=True)]
        torch._foreach_copy_(stored, fresh)
    # Static NVFP4 also has a range for the whole tensor, which fused layers hold in common.
    wholes = defaultdict(list)
    for quantizer, peaks in measured.items():
        if (whole := quantizers.attribute(quantizer, quantizers.GLOBAL_AMAX)) is not None:
            wholes[whole].append(peaks.max())
    for whole, parts in wholes.items():
        whole.copy_(_largest(parts))


@torch.no_grad()
def share_fused(every: list[Site]) -> None:
    """Give the layers that an engine fuses the largest of their per-tensor ranges."""
    layers = {site.layer for site in every}
    groups = defaultdict(list)
    for site in every:
        if (stored := _whole_range(site.quantizer)) is None:
            continue
        if site.is_weight or site.slot.startswith("input_quantizer"):
            layer = site.layer.removesuffix(_BASE)
            # Under a quantized LoRA layer, the base layer runs only with the adapters off.
            apart = layer != site.layer and layer in layers
            groups[fusion_key(layer), site.slot, apart].append(stored)
    for group in groups.values():
        if len(group) > 1:
            largest = _largest(group)
            for stored in group:
                stored.copy_(largest)


@torch.no_grad()
def fill_unreached(every: list[Site]) -> None:
    """Give activation quantizers that saw no data the largest range of their peers."""
    inputs = [
        site for site in every if not site.is_weight and quantizers.calibrates(site.quantizer)
    ]
    peers = defaultdict(list)
    for site in inputs:
        if (stored := _whole_range(site.quantizer)) is not None:
            for kin in _kin(site):
                peers[kin].append(stored)
    borrowed, left = [], []
    for site in inputs:
        if quantizers.stored_amax(site.quantizer) is not None:
            continue
        nearest = next((peers[kin] for kin in _kin(site) if kin in peers), None)
        if nearest is None or site.quantizer.axis is not None:
            left.append(site.name)
            continue
        site.quantizer.amax = _largest(nearest)
        if not site.layer.endswith(_BASE):
            borrowed.append(site.name)
    if borrowed:
        logger.warning(
            "Calibration never reached %s. Each takes the largest range of its counterparts in "
            "other experts or layers; more varied data would give it its own.",
            listed(borrowed),
        )
    if left:
        logger.warning(
            "Calibration never reached %s, nor any counterpart, so each measures its range on "
            "every pass. Calibrate on data that reaches them, or disable them in the recipe.",
            listed(left),
        )


@torch.no_grad()
def fill_unreached_weights(model: nn.Module) -> None:
    """Measure the weights that calibration left without a range, as a rare expert's."""
    for _, weight, quantizer in weights(model):
        if quantizers.calibrates(quantizer) and quantizers.stored_amax(quantizer) is None:
            quantizer.amax = quantizers.measure(quantizer, weight)


def move(every: list[Site], device: torch.device) -> None:
    for site in every:
        if any(buffer.device != device for buffer in site.quantizer.buffers()):
            site.quantizer.to(device)


def _kin(site: Site) -> list[tuple[int, str]]:
    """Keys that a quantizer shares with itself, its layer's other experts, and other layers."""
    name = site.name.replace(_BASE, "")
    experts = re.sub(r"(experts\.)\d+", r"\1*", name)
    return list(enumerate((name, experts, re.sub(r"(?<![^.])\d+(?=\.)", "*", experts))))


def _whole_range(quantizer: Quantizer) -> Tensor | None:
    if not quantizers.calibrates(quantizer):
        return None
    whole = quantizers.attribute(quantizer, quantizers.GLOBAL_AMAX)
    if whole is not None or quantizer.is_static_block_quant or quantizer.axis is not None:
        return whole
    return quantizers.stored_amax(quantizer)


def _largest(ranges: Sequence[Tensor]) -> Tensor:
    return torch.stack([each.to(ranges[0].device) for each in ranges]).max()


def _measure(quantizer: Quantizer, weight: Tensor) -> Tensor:
    scheme = quantizers.weight_scheme(quantizer)
    if not isinstance(scheme, Scheme) or weight.ndim != 2:
        return quantizers.measure(quantizer, weight)
    whole = FORMATS[scheme.format].has_global_scale
    return measure_amax(weight, Scheme(scheme.format) if whole else scheme)


def _split_over(module: Any, quantizer: Quantizer) -> Any:
    """The tensor-parallel group whose ranks each hold a part of what one range covers."""
    group = getattr(module.parallel_state, "tensor_parallel_group", None)
    if group is None or not group.is_initialized() or group.world_size() == 1:
        return None
    if quantizer.is_static_block_quant:
        return None
    column = is_quantized_column_parallel_linear(module) and quantizer.axis in (None, -1)
    row = is_quantized_row_parallel_linear(module) and quantizer.axis in (None, 0)
    return group.group if column or row else None


def _check_finite(measured: dict[Quantizer, Tensor], every: list[Site]) -> None:
    """Waits for the device once."""
    # A norm passes NaN on, on every device.
    if not measured or _largest(torch._foreach_norm([*measured.values()], torch.inf)).isfinite():
        return
    bad = {quantizer for quantizer, peaks in measured.items() if not peaks.isfinite().all()}
    names = [site.name for site in every if site.quantizer in bad]
    raise BadValueError(
        f"{listed(names)}: the weight holds NaN or infinity, so no range was changed. Restore "
        "the last good checkpoint."
    )
