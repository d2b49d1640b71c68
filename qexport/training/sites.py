"""Where a model's quantizers are, and the weights that they see."""

import contextlib
import functools
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from modelopt.torch.quantization.nn import QuantModule, TensorQuantizer
from torch import Tensor, nn

from qexport.compat.modelopt import module_names, reading_weights
from qexport.sources import quantizers
from qexport.sources.quantizers import Quantizer
from qexport.sources.wrappers import merged_as_trained
from qexport.training import sharded

_WRAPPER = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_NAME = re.compile(r"(?:(.*)\.)?(\w*quantizers?(?:\.\d+)*)")


class Site(NamedTuple):
    """An enabled `TensorQuantizer`, named `slot` within the module `layer`."""

    layer: str
    slot: str
    quantizer: Quantizer

    @property
    def name(self) -> str:
        return f"{self.layer}.{self.slot}" if self.layer else self.slot

    @property
    def is_weight(self) -> bool:
        return "weight_quantizer" in self.slot

    @property
    def is_fused_away(self) -> bool:
        """Whether ModelOpt reads its settings into a GPU attention kernel instead of calling it."""
        return self.slot.startswith(("gdn_", "p_bmm_"))


def find_sites(model: nn.Module) -> list[Site]:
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

    A sharded or offloaded weight is gathered, and valid until the next is asked for.
    """
    names = functools.cache(lambda: module_names(model))
    owners: dict[Quantizer, nn.Module] = {}  # an adapter comes before the layer that it wraps
    gathered = set()
    for stored in sharded.sharded_tensors(model):
        gathered |= {stored.module, *(site.owner for site in stored.weights)}
        for weight, quantizer in sharded.seen_by_quantizers(stored):
            enabled = (stage for stage in quantizers.stages(quantizer) if stage.is_enabled)
            yield from ((stored.module, weight, stage) for stage in enabled)
    for module in model.modules():
        if not isinstance(module, QuantModule) or module in gathered:
            continue
        with contextlib.ExitStack() as access:
            if hasattr(module, "_hf_hook"):
                access.enter_context(reading_weights(module, model, names()))
            for weight, quantizer in _pairs(module):
                for stage in quantizers.stages(quantizer):
                    if stage.is_enabled and owners.setdefault(stage, module) is module:
                        yield module, weight, stage


def is_adapter(module: nn.Module) -> bool:
    """Whether it is one of peft's LoRA layers."""
    return hasattr(module, "lora_A") and hasattr(module, "get_base_layer")


def listed(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def _pairs(module: Any) -> Iterable[tuple[Tensor, Quantizer]]:
    if not is_adapter(module):
        return [pair for pair in module.iter_weights_for_calibration() if pair[0] is not None]
    base = module.get_base_layer()
    active = [] if module.merged else [n for n in module.active_adapters if n in module.lora_A]
    if hasattr(module, "weight_quantizer"):
        return [(merged_as_trained(module, active, base.weight), module.weight_quantizer)]
    # An adapter on a stack of experts, whose quantizers stay on the base layer.
    name = module.parameter_name
    if hasattr(base, f"{name}_weight_quantizer"):
        stack = getattr(base, name) + sum(map(module.get_delta_weight, active))
        return [(stack.mT, getattr(base, f"{name}_weight_quantizer"))]
    with module._activate_lora(active):  # peft's own sum, which rounds once
        stack = getattr(base, name)
    return zip(stack, getattr(base, f"{name}_weight_quantizers", ()), strict=False)
