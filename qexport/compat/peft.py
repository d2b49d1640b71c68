"""What peft's LoRA on a parameter, such as a stack of experts, computes under quantizers."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

_CLASSES = (
    ("peft.tuners.lora.layer", "ParamWrapper"),
    ("modelopt.torch.quantization.plugins.peft", "_QuantParamWrapper"),
)
_MARK = "_qexport_under_adapters"


def quantize_adapted_stacks() -> None:
    """Have it compute `Q(W + BA)` if it came before the quantizers, and `Q(W) + BA` after `mark`.

    Linear layers do so. By itself, peft adds `BA` before any quantizer, and raises on a stack that
    has one for all experts. ModelOpt's way round that quantizes twice, and leaves the module
    without the parameter. Layers without quantizers stay as they are. ModelOpt has imported both
    classes if peft is installed.
    """
    for package, name in _CLASSES:
        if (kind := getattr(sys.modules.get(package), name, None)) is not None:
            kind._activate_lora = _mended(kind._activate_lora)


def mark(quantizer: nn.Module) -> None:
    """A stack's quantizer as `quantize`'s. Copies and ModelOpt's checkpoints keep the mark.

    The patch is for the whole process, and must not change a model that is being trained without
    qexport's quantizers.
    """
    for stage in _enabled(quantizer):
        setattr(stage, _MARK, True)


def allow_further_adapters() -> None:
    """peft knows its `ParamWrapper` by the class's name, and ModelOpt's subclass has another.

    So it would refuse a second adapter on quantized experts, such as TRL's reference.
    """
    from modelopt.torch.quantization.nn import QuantModuleRegistry

    package, name = _CLASSES[0]
    kind = getattr(sys.modules.get(package), name, None)
    if kind is not None and (converted := QuantModuleRegistry.get(kind)) is not None:
        converted.__name__ = name


def has_one_quantizer(wrapper: Any) -> bool:
    return _quantizer(wrapper, "weight") in wrapper.get_base_layer()._modules


def adds_after_quantizing(wrapper: Any) -> bool:
    """Not under a pre-quant scale, which `BA` would meet too."""
    modules = wrapper.get_base_layer()._modules
    holder = modules.get(_holder(wrapper))
    if holder is None or "_dm_attribute_manager" in vars(wrapper) or not _is_mended(wrapper):
        return False
    if getattr(modules.get(_quantizer(wrapper, "input")), "pre_quant_scale", None) is not None:
        return False
    return any(_MARK in vars(stage) for stage in _enabled(holder))


def _quantizer(wrapper: Any, kind: str) -> str:
    name = wrapper.parameter_name
    return f"{kind}_quantizer" if name == "weight" else f"{name}_{kind}_quantizer"


def _holder(wrapper: Any) -> str:
    """The name of its weight quantizer, or of the list of one for each expert."""
    return _quantizer(wrapper, "weight") + ("" if has_one_quantizer(wrapper) else "s")


def _is_mended(wrapper: Any) -> bool:
    return getattr(wrapper._activate_lora, "is_mended", False)


def _mended(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def activate(wrapper: Any, active_adapters: list[str]) -> Any:
        is_ours = has_one_quantizer(wrapper) or adds_after_quantizing(wrapper)
        return (_merged if is_ours else original)(wrapper, active_adapters)

    activate.is_mended = True  # type: ignore[attr-defined]
    return activate


@contextlib.contextmanager
def _merged(wrapper: Any, active_adapters: list[str]) -> Iterator[None]:
    from peft.tuners.lora.layer import _LoraParameterProxy

    base, name = wrapper.get_base_layer(), wrapper.parameter_name
    own, quantizers = base._parameters[name], base._modules[_holder(wrapper)]
    terms = [wrapper.get_delta_weight(it) for it in active_adapters if it in wrapper.lora_A]
    with contextlib.ExitStack() as undo:
        weight = own
        if terms and adds_after_quantizing(wrapper):
            weight = _quantized(own, quantizers)
            for stage in _enabled(quantizers):  # or the layer would quantize the sum
                stage.disable()
                undo.callback(stage.enable)
        if terms:
            base._parameters[name] = _LoraParameterProxy(sum(terms[1:], terms[0]))(weight)
            undo.callback(base._parameters.__setitem__, name, own)
        yield


def _enabled(quantizers: nn.Module) -> list[Any]:
    return [it for it in quantizers.modules() if not vars(it).get("_disabled", True)]


def _quantized(weight: Tensor, quantizers: nn.Module) -> Tensor:
    from modelopt.torch.quantization.plugins.huggingface import _transposed_quantize

    if isinstance(quantizers, nn.ModuleList):
        return torch.stack([it(matrix) for it, matrix in zip(quantizers, weight, strict=True)])
    return _transposed_quantize(weight, quantizers) if weight.ndim == 3 else quantizers(weight)
