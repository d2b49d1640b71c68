"""Static ranges: measuring them on weights, and sharing them between layers."""

import contextlib
import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from modelopt.torch.quantization.nn import QuantModule, TensorQuantizer
from modelopt.torch.quantization.utils import (
    enable_weight_access_and_writeback,
    is_quantized_column_parallel_linear,
    is_quantized_row_parallel_linear,
)
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from qexport.errors import BadValueError
from qexport.formats import FORMATS, Scheme
from qexport.fusion import fusion_key
from qexport.sources import quantizers
from qexport.sources.quantizers import Quantizer

logger = logging.getLogger(__name__)

_WRAPPER = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_NAME = re.compile(r"(?:(.*)\.)?(\w*quantizers?(?:\.\d+)*)")
_BASE = ".base_layer"


class Site(NamedTuple):
    """An enabled `TensorQuantizer`, `slot` in the module `layer`."""

    layer: str
    slot: str
    quantizer: Quantizer

    @property
    def name(self) -> str:
        return f"{self.layer}.{self.slot}" if self.layer else self.slot

    @property
    def is_weight(self) -> bool:
        return "weight_quantizer" in self.slot


def sites(model: nn.Module) -> list[Site]:
    found = []
    for name, module in model.named_modules():
        if isinstance(module, TensorQuantizer) and module.is_enabled:
            name = _WRAPPER.sub("", name)
            match = _NAME.fullmatch(name)
            layer, slot = match.groups("") if match else name.rpartition(".")[::2]
            found.append(Site(layer, slot, module))
    return found


def weights(model: nn.Module) -> Iterator[tuple[Any, Tensor, Quantizer]]:
    """Each module, a weight as its forward pass quantizes it, and one enabled quantizer of it.

    A sharded weight is gathered, and valid until the next is asked for.
    """
    for module in model.modules():
        if not isinstance(module, QuantModule):
            continue
        sharded = any(
            isinstance(each, DTensor) for each in module.parameters(recurse=_is_lora(module))
        )
        offloaded = hasattr(module, "_hf_hook")
        access = sharded or offloaded
        with (
            enable_weight_access_and_writeback(module, model)
            if access
            else contextlib.nullcontext()
        ):
            if _is_lora(module):
                pairs = [(_adapted_weight(module), module.weight_quantizer)]
            else:
                pairs = module.iter_weights_for_calibration()
            for weight, quantizer in pairs:
                for stage in quantizers.stages(quantizer):
                    if stage.is_enabled and weight is not None:
                        yield module, weight, stage


@torch.no_grad()
def measure_weights(model: nn.Module, every: list[Site]) -> dict[Quantizer, Tensor]:
    """The range that each weight quantizer with a stored one should have now."""
    measured: dict[Quantizer, Tensor] = {}
    owners = {}
    for module, weight, quantizer in weights(model):
        if quantizers.calibrates(quantizer) and quantizers.stored_range(quantizer) is not None:
            peaks = _measure(quantizer, weight)
            earlier = measured.get(quantizer)  # some experts share one quantizer
            measured[quantizer] = peaks if earlier is None else torch.maximum(earlier, peaks)
            owners[quantizer] = module
    for quantizer, module in owners.items():
        if (group := _split_over(module, quantizer)) is not None:
            torch.distributed.all_reduce(measured[quantizer], torch.distributed.ReduceOp.MAX, group)
    _check_finite(measured, every)
    return measured


@torch.no_grad()
def store(measured: dict[Quantizer, Tensor]) -> None:
    """Write in place, so that compiled graphs and CUDA graphs see the new ranges."""
    for quantizer, peaks in measured.items():
        stored = quantizers.stored_range(quantizer)
        assert stored is not None
        stored.copy_(peaks.view(stored.shape))
    # Static NVFP4 also has a range for the whole tensor, which fused layers hold in common.
    wholes = defaultdict(list)
    for quantizer, peaks in measured.items():
        if (whole := quantizers.attribute(quantizer, quantizers.GLOBAL_RANGE)) is not None:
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
        if quantizers.stored_range(site.quantizer) is not None:
            continue
        kin = next((kin for kin in _kin(site) if kin in peers), None)
        if kin is None or site.quantizer.axis is not None:
            left.append(site.name)
            continue
        site.quantizer.amax = _largest(peers[kin])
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


def listed(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def _kin(site: Site) -> list[tuple[int, str]]:
    """Keys that a quantizer shares with itself, its layer's other experts, and other layers."""
    name = site.name.replace(_BASE, "")
    experts = re.sub(r"(experts\.)\d+", r"\1*", name)
    return list(enumerate((name, experts, re.sub(r"(?<![^.])\d+(?=\.)", "*", experts))))


def _whole_range(quantizer: Quantizer) -> Tensor | None:
    if not quantizers.calibrates(quantizer):
        return None
    whole = quantizers.attribute(quantizer, quantizers.GLOBAL_RANGE)
    if whole is not None or quantizer.is_static_block_quant or quantizer.axis is not None:
        return whole
    return quantizers.stored_range(quantizer)


def _largest(ranges: list[Tensor]) -> Tensor:
    return torch.stack([each.to(ranges[0].device) for each in ranges]).max()


def _measure(quantizer: Quantizer, weight: Tensor) -> Tensor:
    scheme = quantizers.weight_scheme(quantizer)
    if not isinstance(scheme, Scheme) or weight.ndim != 2:
        return quantizers.measure(quantizer, weight)
    if scheme.granularity == "tensor" or FORMATS[scheme.format].has_global_scale:
        low, high = weight.aminmax()
        return torch.maximum(low.abs(), high.abs())
    (rows, cols), (height, width) = weight.shape, scheme.block_in(*weight.shape)
    if rows % height or cols % width:
        return quantizers.measure(quantizer, weight)
    blocks = weight.reshape(rows // height, height, cols // width, width)
    return blocks.abs().amax(dim=3).amax(dim=1)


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


def _check_finite(measured: dict[Quantizer, Tensor], every: Iterable[Site]) -> None:
    """Waits for the device once."""
    if not measured or _largest([peaks.max() for peaks in measured.values()]).isfinite():
        return
    bad = {quantizer for quantizer, peaks in measured.items() if not peaks.isfinite().all()}
    names = [site.name for site in every if site.quantizer in bad]
    raise BadValueError(
        f"{listed(names)}: the weight holds NaN or infinity, so no range was changed. Restore "
        "the last good checkpoint."
    )


def _is_lora(module: Any) -> bool:
    return hasattr(module, "lora_A") and hasattr(module, "weight_quantizer")


def _adapted_weight(layer: Any) -> Tensor:
    """`W + BA`, rounded as in ModelOpt's forward pass."""
    weight = layer.get_base_layer().weight
    for name in () if layer.merged else layer.active_adapters:
        if name in layer.lora_A:
            update = layer.scaling[name] * layer.lora_B[name].weight @ layer.lora_A[name].weight
            weight = weight + update.to(weight.device, weight.dtype)
    return weight
