"""The weights of a model as their quantizers see them."""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any

from modelopt.torch.quantization.nn import QuantModule
from torch import Tensor, nn

from qexport.compat.modelopt import module_names, reading_weights
from qexport.compat.torch import own_parameters
from qexport.sources import quantizers
from qexport.sources.lora import LoraFactors, is_inside_quantizer, merged_as_trained
from qexport.sources.quantizers import Quantizer
from qexport.sources.sharded import ShardedParam
from qexport.sources.wrappers import is_lora_layer
from qexport.training import sharded


def quantized_weights(model: nn.Module) -> Iterator[tuple[Any, Tensor, Quantizer]]:
    """Each module, a weight as its forward pass quantizes it, and one enabled quantizer of it.

    A sharded or offloaded weight is gathered, and valid until the next is asked for.
    """
    shards = sharded.quantized_params(model)
    yield from of_shards(shards)
    yield from of_modules(model, unsharded_modules(model, shards), {})


def of_shards(params: list[ShardedParam]) -> Iterator[tuple[Any, Tensor, Quantizer]]:
    for param in params:
        for weight, quantizer in sharded.seen_by_quantizers(param):
            enabled = (stage for stage in quantizers.stages(quantizer) if stage.is_enabled)
            yield from ((param.module, weight, stage) for stage in enabled)


def unsharded_modules(model: nn.Module, shards: list[ShardedParam]) -> list[nn.Module]:
    """ModelOpt's modules and the adapters on their experts, but not those of `shards`."""
    taken = {each.module for each in shards}
    taken |= {ref.owner for each in shards for ref in each.weight_refs}
    taken |= {it.adapter.layer for it in shards if isinstance(it.adapter, LoraFactors)}
    return [
        it for it in model.modules() if isinstance(_holder(it), QuantModule) and it not in taken
    ]


def _holder(module: Any) -> nn.Module:
    """The experts, for an adapter whose sum their quantizers see."""
    return module.get_base_layer() if is_inside_quantizer(module) else module


def of_modules(
    model: nn.Module, modules: list[nn.Module], owners: dict[Quantizer, nn.Module]
) -> Iterator[tuple[Any, Tensor, Quantizer]]:
    """`owners` gains each quantizer's first module: an adapter comes before the layer it wraps."""
    names = functools.cache(lambda: module_names(model))
    for module in modules:
        with contextlib.ExitStack() as access:
            if hasattr(module, "_hf_hook"):
                access.enter_context(reading_weights(module, model, names()))
            for weight, quantizer in _pairs(module):
                for stage in quantizers.stages(quantizer):
                    if stage.is_enabled and owners.setdefault(stage, module) is module:
                        yield module, weight, stage


def _pairs(module: Any) -> Iterable[tuple[Tensor, Quantizer]]:
    if not is_lora_layer(module):
        return [pair for pair in module.iter_weights_for_calibration() if pair[0] is not None]
    base = module.get_base_layer()
    active = [] if module.merged else [it for it in module.active_adapters if it in module.lora_A]
    if hasattr(module, "weight_quantizer"):
        return [(merged_as_trained(module, active, base.weight), module.weight_quantizer)]
    # An adapter on a stack of experts, whose quantizers stay on the base layer.
    name = module.parameter_name
    if hasattr(base, f"{name}_weight_quantizer"):
        stack = getattr(base, name) + sum(map(module.get_delta_weight, active))
        return [(stack.mT, getattr(base, f"{name}_weight_quantizer"))]
    slots = own_parameters(base)
    order = list(slots)
    with module._activate_lora(active):  # noqa: SLF001 - peft's own sum, which rounds once
        stack = getattr(base, name)
    for key in order:  # peft has moved the stack to the end, and optimizers go by this order
        slots[key] = slots.pop(key)
    return zip(stack, getattr(base, f"{name}_weight_quantizers", ()), strict=False)
