"""Quantizers for the stacks of experts that some of ModelOpt's releases pass over or take apart."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from modelopt.torch.quantization import conversion, mode
from modelopt.torch.quantization.nn import QuantModule, QuantModuleRegistry, TensorQuantizer
from modelopt.torch.quantization.plugins.custom import _QuantFunctionalMixin
from modelopt.torch.quantization.plugins.huggingface import register_fused_experts_on_the_fly
from modelopt.torch.utils import get_unwrapped_name
from torch import Tensor, nn


def _one_for_each(count: int) -> nn.ModuleList:
    return nn.ModuleList(TensorQuantizer() for _ in range(count))


class _QuantParallelExperts(QuantModule):
    """One projection of all experts, whose tokens come sorted by expert."""

    def _setup(self) -> None:
        self.input_quantizer = TensorQuantizer()
        self.weight_quantizers = _one_for_each(self.num_experts)

    def forward(self, inputs: Tensor, expert_size: list[int]) -> Tensor:
        tokens = self.input_quantizer(inputs).split(expert_size)
        experts = zip(tokens, self.iter_weights_for_calibration(), strict=True)
        return torch.cat([F.linear(x, quantizer(weight)) for x, (weight, quantizer) in experts])

    def iter_weights_for_calibration(self) -> Iterator[tuple[Tensor, Any]]:
        yield from zip(self.weight, self.weight_quantizers, strict=True)


class _QuantUngatedExperts(_QuantFunctionalMixin):
    """Experts without a gate, whose eager forward pass calls `F.linear` on views of the stacks."""

    _STACKS = ("up_proj", "down_proj")

    def _setup(self) -> None:
        self.config._experts_implementation = "eager"
        for name in self._STACKS:
            setattr(self, f"{name}_input_quantizer", TensorQuantizer())
            setattr(self, f"{name}_weight_quantizers", _one_for_each(self.num_experts))

    @property
    def functionals_to_replace(self) -> list[tuple[Any, str, Any]]:
        linear, calls = F.linear, iter(self._STACKS * self.num_experts)

        def quantized(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
            stack = getattr(self, name := next(calls))
            expert = (weight.storage_offset() - stack.storage_offset()) // stack.stride(0)
            weight = getattr(self, f"{name}_weight_quantizers")[expert](weight)
            return linear(getattr(self, f"{name}_input_quantizer")(inputs), weight, bias)

        return [(F, "linear", quantized)]

    def iter_weights_for_calibration(self) -> Iterator[tuple[Tensor, Any]]:
        for name in self._STACKS:
            own = getattr(self, f"{name}_weight_quantizers")
            yield from zip(getattr(self, name), own, strict=True)


def _registered(name: str) -> Any:
    return next((kind for kind in QuantModuleRegistry._registry if kind.__name__ == name), None)


# By how the class's name ends. Aria's experts multiply as GPT-OSS's do.
_WRAPPERS = {
    "ParallelExperts": _QuantParallelExperts,
    "NemotronHExperts": _QuantUngatedExperts,
    "AriaExperts": QuantModuleRegistry._registry.get(_registered("GptOssExperts")),
}


_added: set[type] = set()


def register_stacks(model: nn.Module) -> None:
    """Before ModelOpt converts the model. Its own wrapper for a class is kept."""
    for kind, module in {type(each): each for each in model.modules()}.items():
        wrapper = next((it for end, it in _WRAPPERS.items() if kind.__name__.endswith(end)), None)
        holds_stack = any(
            each.ndim == 3 for each in module._parameters.values() if each is not None
        )
        is_new = not isinstance(module, QuantModule) and kind not in QuantModuleRegistry
        if wrapper and holds_stack and is_new and kind.__module__.startswith("transformers."):
            register_fused_experts_on_the_fly(module)
            if kind not in QuantModuleRegistry:
                QuantModuleRegistry.register({kind: f"hf.{kind.__name__}"})(wrapper)
                _added.add(kind)


def _restore(model: nn.Module, config: Any, metadata: dict[str, Any]) -> nn.Module:
    """Stacks that had no quantizers when the checkpoint was saved get none."""
    if "quantizer_state" in metadata:
        register_stacks(model)
        for name, module in model.named_modules():
            if (kind := type(module)) in _added:
                lead = f"{get_unwrapped_name(name, model)}."
                if not any(key.startswith(lead) for key in metadata["quantizer_state"]):
                    QuantModuleRegistry.unregister(kind)
                    _added.remove(kind)
    restored: nn.Module = conversion.restore_quantized_model(model, config, metadata)
    return restored


mode.restore_quantized_model = _restore

# Older releases turn these stacks into linear layers, under names that no checkpoint has. Without
# that wrapper they get the one for all fused experts.
if (_taken_apart := _registered("Qwen3VLMoeTextExperts")) is not None and (
    QuantModuleRegistry._registry[_taken_apart].__name__ == "_QuantQwen3VLMoeTextExperts"
):
    QuantModuleRegistry.unregister(_taken_apart)
