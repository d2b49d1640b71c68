"""LoRA on a parameter that has one quantizer, as GPT-OSS's experts have."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

_CLASSES = (
    ("peft.tuners.lora.layer", "ParamWrapper"),
    ("modelopt.torch.quantization.plugins.peft", "_QuantParamWrapper"),
)


def quantize_adapted_stacks() -> None:
    """Have such a layer compute `Q(W + BA)`, as experts with a quantizer each do.

    peft's parametrization raises on ModelOpt's dynamic attribute. ModelOpt's way round that
    quantizes twice, and leaves the module without the parameter. Other layers stay as they are.
    ModelOpt has imported both classes if peft is installed.
    """
    for package, name in _CLASSES:
        if (kind := getattr(sys.modules.get(package), name, None)) is not None:
            kind._activate_lora = _mended(kind._activate_lora)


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
    name = wrapper.parameter_name
    lead = "" if name == "weight" else f"{name}_"
    return f"{lead}weight_quantizer" in wrapper.get_base_layer()._modules


def _mended(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def activate(wrapper: Any, active_adapters: list[str]) -> Any:
        return (_merged if has_one_quantizer(wrapper) else original)(wrapper, active_adapters)

    return activate


@contextlib.contextmanager
def _merged(wrapper: Any, active_adapters: list[str]) -> Iterator[None]:
    from peft.tuners.lora.layer import _LoraParameterProxy

    slots, name = wrapper.get_base_layer()._parameters, wrapper.parameter_name
    own = slots[name]
    if terms := [wrapper.get_delta_weight(it) for it in active_adapters if it in wrapper.lora_A]:
        slots[name] = _LoraParameterProxy(sum(terms[1:], terms[0]))(own)
    try:
        yield
    finally:
        slots[name] = own
