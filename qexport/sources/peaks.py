"""The largest activation that each quantizer with a static amax has met since its calibration."""

from collections.abc import Mapping
from itertools import compress, repeat
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from qexport.kernels.scalars import read_scalars
from qexport.sources import quantizers
from qexport.sources.quantizers import Quantizer
from qexport.sources.walk import enabled_quantizers

# Not a handle's number: `torch.compile` would then compile each layer of a model anew.
_KEY = -0x71657870


class Peak:
    """A forward pre-hook that keeps a running maximum where the activations are, and never waits.

    It is no buffer or attribute of the quantizer, since wrappers cast and broadcast the first, and
    ModelOpt saves the second.
    """

    def __init__(self, device: torch.device) -> None:
        self.value = _zero(device)

    def __call__(self, quantizer: Quantizer, args: tuple[Tensor, ...]) -> None:
        if quantizers.is_calibrating(quantizer):
            self.value.zero_()
            return
        if not args or not quantizers.quantizes(quantizer) or not _has_values(args[0]):
            return
        inputs = args[0].detach()
        if isinstance(inputs, DTensor):
            inputs = inputs.to_local()
        if not inputs.numel():
            return
        if inputs.device != self.value.device:
            if torch.compiler.is_compiling():  # a checkpointed graph may rebind nothing
                return
            self.value = _zero(inputs.device)
        if (scale := quantizers.pre_quant_scale(quantizer)) is not None:
            inputs = inputs * scale
        self.value.copy_(torch.fmax(self.value, _largest_magnitude(inputs)))


def watch(model: nn.Module) -> None:
    """Observe the model's quantizers of activations from now on, unless that is done already."""
    device = next((each.device for each in model.parameters()), torch.device("cpu"))
    for ref in enabled_quantizers(model):
        if not ref.is_weight:
            watch_one(ref.quantizer, device)


def watch_one(quantizer: Quantizer, device: torch.device) -> None:
    """`device` is a guess at where it runs."""
    scheme = quantizers.activation_scheme(quantizer)
    if scheme is None or (scheme.dynamic and not quantizers.calibrates(quantizer)):
        return
    if (amax := quantizers.attribute(quantizer, quantizers.AMAX)) is not None:
        device = amax.device
    peak = _peak_of(quantizer)
    if peak is None or (peak.value.is_cpu and device.type not in ("cpu", "meta")):
        quantizer._forward_pre_hooks[_KEY] = Peak(device)  # noqa: SLF001


def outgrown(named: Mapping[str, Quantizer]) -> dict[str, float]:
    """Each peak over its amax, for the quantizers that have both. One wait for the device."""
    stages = list(named.values())
    peaks = list(map(dict.get, map(attrgetter("_forward_pre_hooks"), stages), repeat(_KEY)))
    names, stages = list(compress(named, peaks)), list(compress(stages, peaks))
    values = list(map(attrgetter("value"), filter(None, peaks)))
    buffers = map(attrgetter("_buffers"), stages)
    stored: list[Any] = list(map(dict.get, buffers, repeat(quantizers.AMAX)))
    if set(map(type, stored)) - {Tensor} or set(map(Tensor.numel, stored)) - {1}:
        stored = list(map(_scalar_amax, stages))
        usable = [each is not None for each in stored]
        names, values, stored = (list(compress(it, usable)) for it in (names, values, stored))
    peak, amax = read_scalars([*values, *stored]).astype(np.float64).reshape(2, -1)
    ratios = np.divide(peak, amax, out=np.full_like(peak, np.inf), where=amax != 0)
    return dict(compress(zip(names, ratios.tolist(), strict=True), peak.tolist()))


def _scalar_amax(quantizer: Quantizer) -> Tensor | None:
    amax = quantizers.attribute(quantizer, quantizers.AMAX)
    amax = quantizers.stored_amax(quantizer) if amax is None else amax
    return amax if amax is not None and amax.numel() == 1 else None


def _peak_of(module: nn.Module) -> Peak | None:
    return module._forward_pre_hooks.get(_KEY)  # type: ignore[return-value]  # noqa: SLF001


def _has_values(inputs: Tensor) -> bool:
    """Whether this is a real pass, and not one that is exported or transformed."""
    transformed = torch._C._are_functorch_transforms_active()  # noqa: SLF001
    return not (inputs.is_meta or transformed or torch.compiler.is_exporting())


def _largest_magnitude(inputs: Tensor) -> Tensor:
    if not inputs.is_cpu:
        return torch.linalg.vector_norm(inputs, torch.inf)
    least, largest = inputs.aminmax()  # several times faster there
    return torch.maximum(-least, largest)


def _zero(device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        where = "cpu" if device.type == "meta" else device
        return torch.zeros((), dtype=torch.float32, device=where)
