"""LoRA's `BA`, computed as the trainer's forward pass computes it."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qexport.compat.torch import has_pre_hook
from qexport.sources.devices import onloaded

_AUTOCAST = "_qexport_autocast"
"""On a quantized LoRA layer: the autocast of its last `training` pass, of its `last` pass of any
kind, and the one that is `expected` of the trainer. `None` stands for no autocast."""


class LoraFactors(NamedTuple):
    """Takes the place of a LoRA `layer` whose A and B are sharded, and reads them whole."""

    layer: Any
    read: Callable[[str], tuple[Tensor, Tensor]]

    @property
    def scaling(self) -> dict[str, float]:
        return self.layer.scaling


def lora_factors(layer: Any, adapter: str) -> tuple[Tensor, Tensor]:
    """A and B, detached."""
    if isinstance(layer, LoraFactors):
        return layer.read(adapter)
    if adapter in layer.lora_embedding_A:
        return layer.lora_embedding_A[adapter].detach(), layer.lora_embedding_B[adapter].detach()
    return layer.lora_A[adapter].weight.detach(), layer.lora_B[adapter].weight.detach()


def merged_as_trained(layer: Any, adapters: list[str], weight: Tensor) -> Tensor:
    """`W + BA`, rounded as ModelOpt's LoRA layer rounds it before it quantizes."""
    for adapter in adapters:
        a, b = map(onloaded, lora_factors(layer, adapter))
        b, dtype = layer.scaling[adapter] * b, _autocast_of(layer, a.device)
        if dtype is not None:
            a, b = a.to(dtype), b.to(dtype)
        if a.is_meta:
            continue
        with torch.autocast(a.device.type, enabled=False):
            weight = onloaded(weight)
            weight = weight + (b @ a).to(weight.device, weight.dtype)
    return weight


def lora_term(layer: Any, adapters: list[str], transposed: bool) -> Tensor:
    """`BA` in fp32. peft's own `get_delta_weight` may write to the adapter."""
    terms = []
    for adapter in adapters:
        a, b = map(onloaded, lora_factors(layer, adapter))
        with torch.autocast(a.device.type, enabled=False):
            terms.append((layer.scaling[adapter] * b.float()) @ a.float())
    total = sum(terms[1:], terms[0])
    return total.T if transposed else total


def watch_autocast(layer: nn.Module) -> None:
    """Trainers enter autocast around their passes only, where an export does not see it."""
    vars(layer).setdefault(_AUTOCAST, {})
    if not has_pre_hook(layer, _note_autocast):
        layer.register_forward_pre_hook(_note_autocast)


def expect_autocast(modules: Iterable[nn.Module], dtype: torch.dtype | None) -> None:
    for module in modules:
        if dtype is not None and _AUTOCAST in vars(module):
            vars(module)[_AUTOCAST]["expected"] = dtype


def current_autocast(device: torch.device) -> torch.dtype | None:
    enabled = device.type != "meta" and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if enabled else None


def _note_autocast(layer: Any, args: tuple[Any, ...]) -> None:
    if args:
        known, dtype = layer.__dict__[_AUTOCAST], current_autocast(args[0].device)
        known["last"] = dtype
        # Some trainers stay in evaluation mode. In any other, that mode is not training.
        if torch.is_grad_enabled() and (layer.training or not known.get("in_training_mode")):
            known["training"], known["in_training_mode"] = dtype, layer.training


def _autocast_of(layer: Any, device: torch.device) -> torch.dtype | None:
    """What training was seen to use counts most, and what is only expected least."""
    while isinstance(layer, LoraFactors):
        layer = layer.layer
    known = vars(layer).get(_AUTOCAST, {})
    last, told = known.get("last"), current_autocast(device) or known.get("expected")
    if "training" not in known:
        return last or told
    # An autocast that the caller names, and that the latest pass ran under, is the trainer's now.
    return known["training"] or (told if told == last else None)
