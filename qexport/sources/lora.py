"""LoRA's `BA`, computed as the trainer's forward pass computes it."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from qexport.compat.peft import adds_after_quantizing, has_one_quantizer
from qexport.compat.torch import has_pre_hook
from qexport.sources import wrappers
from qexport.sources.devices import onloaded

View = Literal["merged", "base", "apart"]
"""How a walk takes adapters: into their weights, not at all, or as tensors of their own."""

FACTORS = ("lora_A", "lora_B", "lora_embedding_A", "lora_embedding_B")

VIEW: ContextVar[View] = ContextVar("qexport_lora_view", default="merged")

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


@contextlib.contextmanager
def viewed(view: View) -> Iterator[None]:
    """For the walks inside. The model stays as it is."""
    token = VIEW.set(view)
    try:
        yield
    finally:
        VIEW.reset(token)


def adapts_parameter(layer: Any) -> bool:
    """Whether it is peft's `ParamWrapper`, which puts `W + BA` in the place of `W` for a call."""
    layer = _peft_layer(layer)
    return wrappers.is_lora_layer(layer) and "parameter_name" in vars(layer)


def is_inside_quantizer(layer: Any) -> bool:
    """Whether it is a `ParamWrapper` whose sum any quantizer of the parameter would see."""
    return adapts_parameter(layer) and not adds_after_quantizing(_peft_layer(layer))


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


def merged_parameter(
    layer: Any, adapters: list[str], weight: Tensor, expert: int | None = None
) -> Tensor:
    """`W + BA`, rounded as a `ParamWrapper` rounds it. With `expert`, `weight` is that one's."""
    wrapper, weight = _peft_layer(layer), onloaded(weight)
    if weight.is_meta:
        return weight
    if len(adapters) > 1 or not _sums_in_one_kernel(wrapper):
        term = parameter_term(layer, adapters, weight.dtype, expert)
        return weight + term.to(weight.device).view(weight.shape)
    left, right = (it.to(weight) for it in _by_expert(layer, adapters[0], expert))
    with torch.autocast(weight.device.type, enabled=False):
        stack = weight.reshape(-1, *weight.shape[-2:])
        return torch.baddbmm(stack, left, right, alpha=layer.scaling[adapters[0]]).view_as(weight)


def parameter_term(
    layer: Any, adapters: list[str], dtype: torch.dtype, expert: int | None = None
) -> Tensor:
    """A `ParamWrapper`'s `BA` for its parameter or one expert, rounded to `dtype` as peft does."""
    terms, is_matrix = [], _peft_layer(layer).num_experts == 1
    for adapter in adapters:
        left, right = _by_expert(layer, adapter, expert)
        widens = is_matrix and left.is_cpu and left.dtype.itemsize == 2
        wide = _autocast_of(layer, left.device) or (torch.float32 if widens else left.dtype)
        with torch.autocast(left.device.type, enabled=False):
            term = (left.to(wide) @ right.to(wide)) * layer.scaling[adapter]
        terms.append(term.to(left.dtype if widens else wide).to(dtype))
    return sum(terms[1:], terms[0]).squeeze(0)


def split_by_expert(factor: Tensor, experts: int, side: int) -> Tensor:
    """peft's A as [experts, rank, input], or on `side` 1 its B as [experts, output, rank]."""
    if side:
        return factor.unflatten(1, (-1, experts)).permute(2, 0, 1)
    return factor.unflatten(0, (experts, -1))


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


def _peft_layer(layer: Any) -> Any:
    while isinstance(layer, LoraFactors):
        layer = layer.layer
    return layer


def _by_expert(layer: Any, adapter: str, expert: int | None) -> tuple[Tensor, Tensor]:
    """Two stacks whose product has the parameter's orientation."""
    wrapper, factors = _peft_layer(layer), enumerate(lora_factors(layer, adapter))
    a, b = (split_by_expert(onloaded(it), wrapper.num_experts, side) for side, it in factors)
    if expert is not None:
        a, b = a[expert : expert + 1], b[expert : expert + 1]
    transposed = getattr(wrapper.get_base_layer(), "is_transposed", False)
    return (a.mT, b.mT) if transposed and wrapper.num_experts > 1 else (b, a)


def _sums_in_one_kernel(wrapper: Any) -> bool:
    """peft does from 0.21 on, but not for a stack under one quantizer."""
    is_stack = wrapper.num_experts > 1 and not has_one_quantizer(wrapper)
    return is_stack and hasattr(wrapper, "get_delta_factors")


def _note_autocast(layer: Any, args: tuple[Any, ...]) -> None:
    if args:
        known, dtype = layer.__dict__[_AUTOCAST], current_autocast(args[0].device)
        known["last"] = dtype
        # Some trainers stay in evaluation mode. In any other, that mode is not training.
        if torch.is_grad_enabled() and (layer.training or not known.get("in_training_mode")):
            known["training"], known["in_training_mode"] = dtype, layer.training


def _autocast_of(layer: Any, device: torch.device) -> torch.dtype | None:
    """What training was seen to use counts most, and what is only expected least."""
    known = vars(_peft_layer(layer)).get(_AUTOCAST, {})
    last, told = known.get("last"), current_autocast(device) or known.get("expected")
    if "training" not in known:
        return last or told
    # An autocast that the caller names, and that the latest pass ran under, is the trainer's now.
    return known["training"] or (told if told == last else None)
