"""Static amax: measuring it on weights, and sharing it between layers."""

import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from modelopt.torch.quantization.utils import (
    is_quantized_column_parallel_linear,
    is_quantized_row_parallel_linear,
)
from torch import Tensor, nn

from qexport.errors import BadValueError
from qexport.formats import FORMATS, Scheme, StoredScheme
from qexport.kernels.addresses import Addresses
from qexport.kernels.amax import measure_amax
from qexport.kernels.table import Int64s
from qexport.sources import quantizers
from qexport.sources.quantizers import Quantizer
from qexport.sources.transformers.fused import trainer_fusion_key
from qexport.sources.walk import QuantizerRef, await_offload
from qexport.training import sharded
from qexport.training.messages import listed
from qexport.training.weights import quantized_weights

logger = logging.getLogger(__name__)

_BASE = ".base_layer"


@torch.no_grad()
def measure_weights(model: nn.Module, refs: list[QuantizerRef]) -> dict[Quantizer, Tensor]:
    """The amax of the current weight, for each static weight quantizer."""
    measured: dict[Quantizer, Tensor] = {}
    owners = {}
    await_offload(parameter.device for parameter in model.parameters())
    for module, weight, quantizer in quantized_weights(model):
        if is_static(quantizer):
            amax = measure(quantizer, weight)
            earlier = measured.get(quantizer)  # some experts share one quantizer
            measured[quantizer] = amax if earlier is None else torch.maximum(earlier, amax)
            owners[quantizer] = module
    groups = [
        (quantizer, tensor_parallel_group(module, quantizer))
        for quantizer, module in owners.items()
    ]
    groups += [
        pair for each in sharded.quantized_params(model) for pair in sharded.amax_groups(each)
    ]
    for quantizer, group in dict.fromkeys(groups):
        if group is not None and quantizer in measured:
            torch.distributed.all_reduce(measured[quantizer], torch.distributed.ReduceOp.MAX, group)
    check_finite(measured, refs)
    return measured


def of_weights(refs: list[QuantizerRef]) -> dict[Quantizer, Tensor]:
    """A copy of each static weight amax."""
    static = [it.quantizer for it in refs if it.is_weight and quantizers.calibrates(it.quantizer)]
    stored = {quantizer: quantizers.stored_amax(quantizer) for quantizer in static}
    return {quantizer: amax.clone() for quantizer, amax in stored.items() if amax is not None}


@torch.no_grad()
def store(measured: dict[Quantizer, Tensor]) -> None:
    """Write in place, so that compiled graphs and CUDA graphs see the new amax."""
    stored: list[Any] = [quantizers.stored_amax(quantizer) for quantizer in measured]
    if stored:
        fresh = [new.view(old.shape) for new, old in zip(measured.values(), stored, strict=True)]
        torch._foreach_copy_(stored, fresh)
    # Static NVFP4 also has a global amax, which fused layers share.
    by_global = defaultdict(list)
    for quantizer, amax in measured.items():
        if (global_amax := quantizers.attribute(quantizer, quantizers.GLOBAL_AMAX)) is not None:
            by_global[global_amax].append(amax.max())
    for global_amax, parts in by_global.items():
        global_amax.copy_(_largest(parts))


@torch.no_grad()
def share_fused(model: nn.Module, refs: list[QuantizerRef]) -> None:
    """Give the layers that an engine fuses the largest of their per-tensor amax values."""
    for group in fused_groups(model, refs):
        tensors: list[Any] = list(map(tensor_amax, group))
        largest = _largest(tensors)
        for stored in tensors:
            stored.copy_(largest)


def fused_groups(model: nn.Module, refs: list[QuantizerRef]) -> list[list[Quantizer]]:
    """The quantizers that must have one `tensor_amax`, two or more in each group."""
    layers = {ref.module_name for ref in refs}
    fusion_key = trainer_fusion_key(model, {layer.removesuffix(_BASE) for layer in layers})
    groups = defaultdict(list)
    for ref in refs:
        if (ref.is_weight or ref.is_input) and tensor_amax(ref.quantizer) is not None:
            layer = ref.module_name.removesuffix(_BASE)
            # Under a quantized LoRA layer, the base layer runs only with the adapters off.
            apart = layer != ref.module_name and layer in layers
            groups[fusion_key(layer), ref.path, apart].append(ref.quantizer)
    return [group for group in groups.values() if len(group) > 1]


@torch.no_grad()
def fill_unreached(refs: list[QuantizerRef]) -> None:
    """Give activation quantizers that saw no data the largest amax of their peers."""
    inputs = [ref for ref in refs if not ref.is_weight and quantizers.calibrates(ref.quantizer)]
    peers = defaultdict(list)
    for ref in inputs:
        if (stored := tensor_amax(ref.quantizer)) is not None:
            for key in _peer_keys(ref):
                peers[key].append(stored)
    borrowed, left = [], []
    for ref in inputs:
        if quantizers.stored_amax(ref.quantizer) is not None:
            continue
        nearest = next((peers[key] for key in _peer_keys(ref) if key in peers), None)
        if nearest is None or ref.quantizer.axis is not None:
            left.append(ref.name)
            continue
        ref.quantizer.amax = _largest(nearest)
        if not ref.module_name.endswith(_BASE):
            borrowed.append(ref.name)
    if borrowed:
        logger.warning(
            "Calibration never reached %s. Each takes the largest amax of its counterparts in "
            "other experts or layers; more varied data would give it its own.",
            listed(borrowed),
        )
    if left:
        logger.warning(
            "Calibration never reached %s, nor any counterpart, so each measures its amax on "
            "every pass. Calibrate on data that reaches them, or disable them in the recipe.",
            listed(left),
        )


@torch.no_grad()
def fill_unreached_weights(model: nn.Module) -> None:
    """Measure the weights that calibration left without an amax, as a rare expert's."""
    for _, weight, quantizer in quantized_weights(model):
        if quantizers.calibrates(quantizer) and quantizers.stored_amax(quantizer) is None:
            quantizer.amax = quantizers.measure(quantizer, weight)


def move(refs: list[QuantizerRef], device: torch.device) -> None:
    for ref in refs:
        if any(buffer.device != device for buffer in ref.quantizer.buffers()):
            ref.quantizer.to(device)


def _peer_keys(ref: QuantizerRef) -> list[tuple[int, str]]:
    """Keys that a quantizer shares with itself, its layer's other experts, and other layers."""
    name = ref.name.replace(_BASE, "")
    experts = re.sub(r"(experts\.)\d+", r"\1*", name)
    return list(enumerate((name, experts, re.sub(r"(?<![^.])\d+(?=\.)", "*", experts))))


def tensor_amax(quantizer: Quantizer) -> Tensor | None:
    """Its static amax for the whole tensor, if it has one."""
    if not quantizers.calibrates(quantizer):
        return None
    global_amax = quantizers.attribute(quantizer, quantizers.GLOBAL_AMAX)
    if global_amax is not None or quantizer.is_static_block_quant or quantizer.axis is not None:
        return global_amax
    return quantizers.stored_amax(quantizer)


def _largest(values: Sequence[Tensor]) -> Tensor:
    return torch.stack([each.to(values[0].device) for each in values]).max()


def is_static(quantizer: Quantizer) -> bool:
    """Whether it has an amax that calibration sets."""
    return quantizers.calibrates(quantizer) and quantizers.stored_amax(quantizer) is not None


def with_addresses(addresses: Addresses, *tensors: Tensor) -> Int64s:
    """For a table whose last bases are these tensors."""
    return np.append(addresses.values, np.array([it.data_ptr() for it in tensors], np.int64))


def measure(quantizer: Quantizer, weight: Tensor) -> Tensor:
    scheme = quantizers.weight_scheme(quantizer)
    if isinstance(scheme, StoredScheme):
        return measure_amax(weight.flatten(0, -2), scheme)
    if not isinstance(scheme, Scheme) or weight.ndim != 2:
        return quantizers.measure(quantizer, weight)
    per_tensor = FORMATS[scheme.format].has_global_scale
    amax = measure_amax(weight, Scheme(scheme.format) if per_tensor else scheme)
    return FORMATS[scheme.format].rounded_amax(amax).to(amax.dtype)


def tensor_parallel_group(module: Any, quantizer: Quantizer) -> Any:
    """The tensor-parallel group whose ranks each hold a part of what one amax covers."""
    # An adapter that was added after quantization has no such state.
    group = getattr(getattr(module, "parallel_state", None), "tensor_parallel_group", None)
    if group is None or not group.is_initialized() or group.world_size() == 1:
        return None
    if quantizer.is_static_block_quant:
        return None
    column = is_quantized_column_parallel_linear(module) and quantizer.axis in (None, -1)
    row = is_quantized_row_parallel_linear(module) and quantizer.axis in (None, 0)
    return group.group if column or row else None


def check_finite(measured: dict[Quantizer, Tensor], refs: list[QuantizerRef]) -> None:
    """Waits for the device once."""
    if not measured:
        return
    # A norm passes NaN on, on every device.
    norms = torch._foreach_norm(list(measured.values()), torch.inf)  # noqa: SLF001
    if _largest(norms).isfinite():
        return
    bad = {quantizer for quantizer, amax in measured.items() if not amax.isfinite().all()}
    names = [ref.name for ref in refs if ref.quantizer in bad]
    raise BadValueError(
        f"{listed(names)}: the weight holds NaN or infinity, so no amax was changed. Restore "
        "the last good checkpoint."
    )
