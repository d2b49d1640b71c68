"""The largest activation that each quantizer with a static amax has met since its calibration."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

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
    names: list[str] = []
    scalars: list[Tensor] = []
    for name, quantizer in named.items():
        if (peak := _peak_of(quantizer)) is not None:
            amax = quantizers.attribute(quantizer, quantizers.AMAX)  # quicker, for every send
            amax = quantizers.stored_amax(quantizer) if amax is None else amax
            if amax is not None and (not amax.ndim or amax.numel() == 1):
                names.append(name)
                scalars += peak.value, amax.view(()) if amax.ndim else amax
    found = zip(names, _on_host(scalars[::2]), _on_host(scalars[1::2]), strict=True)
    return {name: peak / amax if amax else torch.inf for name, peak, amax in found if peak}


def _on_host(scalars: list[Tensor]) -> list[float]:
    try:
        return torch.stack(scalars).tolist() if scalars else []
    except RuntimeError:  # they are on several devices
        return [float(each) for each in scalars]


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
