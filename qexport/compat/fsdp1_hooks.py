"""Forward hooks that keep ModelOpt's layers quantizing their weights under FSDP1.

ModelOpt quantizes a weight as the layer reads the attribute. FSDP1 deletes and sets that attribute
around every pass, after which the layer would silently use the unquantized weight.
"""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from qexport.compat.torch import is_fsdp1


def install(model: nn.Module) -> None:
    """Without FSDP1 the hooks do nothing. A model is often wrapped only after it is quantized."""
    module: Any
    for module in model.modules():
        if "_dm_attribute_manager" not in vars(module) or is_hooked(module):
            continue
        if callbacks := _callbacks(module):
            module.register_forward_pre_hook(_Requantize(callbacks))
        elif "lora_A" in module._modules and "weight_quantizer" in module._modules:
            module.register_forward_pre_hook(_gather_factors)
            module.register_forward_hook(_drop_factors, always_call=True)


def is_hooked(module: nn.Module) -> bool:
    hooks = module._forward_pre_hooks.values()
    return any(hook is _gather_factors or isinstance(hook, _Requantize) for hook in hooks)


def skips_quantizer(module: nn.Module) -> bool:
    """Whether this layer, with its weights flattened by FSDP1, would leave them unquantized."""
    return hasattr(type(module), "_get_quantized_weight") and not is_hooked(module)


def drop_view(module: nn.Module, name: str) -> None:
    """Let go of FSDP1's view of a weight, in a module that will never run."""
    vars(module).pop(name, None)
    manager = vars(module).get("_dm_attribute_manager")
    if name not in module._parameters and manager is not None and name in manager.da_keys():
        manager.pop_da(name)


def _callbacks(module: Any) -> dict[str, Callable[..., Tensor]]:
    """What the layer passes each of its weights through."""
    if not hasattr(type(module), "_get_quantized_weight"):
        return {}
    manager = module._dm_attribute_manager
    found = {name: manager.get_da_cb(name) for name in manager.da_keys()}
    if "weight_quantizer" in module._modules:
        found.setdefault("weight", module._get_quantized_weight)
    return found


class _Requantize:
    def __init__(self, callbacks: dict[str, Callable[..., Tensor]]) -> None:
        self._callbacks = callbacks

    def __call__(self, module: Any, args: Any) -> None:
        manager = module.__dict__.get("_dm_attribute_manager")
        if manager is None:  # ModelOpt has made it a plain layer again
            return
        for name, callback in self._callbacks.items():
            if name in manager.da_keys():
                if name not in module.__dict__:  # where FSDP1 puts its views
                    continue
                manager.pop_da(name)
            if name in module._parameters:
                module.__dict__.pop(name, None)
            module._register_dynamic_attribute(name, callback)


def _units(layer: Any) -> Iterator[Any]:
    for module in (layer.base_layer, *layer.lora_A.values(), *layer.lora_B.values()):
        if is_fsdp1(module):
            yield module


def _gather_factors(layer: Any, args: Any) -> None:
    """ModelOpt's LoRA layer reads the weights of its factors, and never calls them.

    FSDP1 gathers a unit, and takes its gradient, only if it is called. So each factor that is a
    unit of its own is called here, with a forward pass that returns its parameters.
    """
    if layer.disable_adapters or layer.merged:
        return
    for unit in _units(layer):
        linear = unit.module
        names = ("weight",) if linear.bias is None else ("weight", "bias")
        vars(linear)["forward"] = lambda it=linear, names=names: {
            name: getattr(it, name).clone() for name in names
        }
        try:
            vars(unit).update(unit())
        finally:
            del vars(linear)["forward"]


def _drop_factors(layer: Any, args: Any, output: Any) -> None:
    for unit in _units(layer):
        for name in ("weight", "bias"):
            vars(unit).pop(name, None)
