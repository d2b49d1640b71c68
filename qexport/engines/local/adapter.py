"""A LoRA adapter on a `LocalEngine`'s model. It changes none of the model's tensors."""

import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from qexport.compat.torch import own_parameters
from qexport.errors import UnsupportedError
from qexport.sources.lora import split_by_expert
from qexport.wire import adapter
from qexport.wire.comparison import Reading, compare_exactly
from qexport.wire.plan import Plan, TensorSpec

_Pair = tuple[Tensor, Tensor]


class LocalAdapter:
    """As peft does, it adds `BAx` to a layer's output, and `BA` to experts while they run."""

    def __init__(self, model: nn.Module, base: Plan, device: torch.device) -> None:
        self._model, self._base, self._device = model, base, device
        self._sources: dict[str, str] = {}  # the parameter that each A is for
        self._held: dict[str, Tensor] = {}
        self._hooks: list[RemovableHandle] = []

    def check(self, plan: Plan) -> list[str]:
        """Refuse an adapter for another model. Returns notes for the report."""
        base = self._base
        notes = adapter.check_base(plan, base.config, base.dtype, base, self._sample)
        for source, group in itertools.groupby(adapter.pairs(plan), lambda it: it[0].source):
            if not _fits(self._parameter(source), list(group)):
                raise UnsupportedError(
                    f"The adapter is for {source}, which the engine's model lacks or has in"
                    f" another shape. {adapter.START_FROM_BASE}"
                )
        self._sources |= {a.name: a.source for a, _ in adapter.pairs(plan)}
        return notes

    def takes(self, tensors: Mapping[str, Tensor]) -> bool:
        """Whether they are those of a plan that has passed `check`."""
        return next(iter(tensors), None) in self._sources

    @torch.inference_mode(False)
    def load(self, tensors: Mapping[str, Tensor]) -> None:
        """Put them in place of the last adapter. With none, the model is the base again."""
        held = {name: tensor.to(self._device, copy=True) for name, tensor in tensors.items()}
        names, by_source = list(held), dict[str, list[_Pair]]()
        for a, b in zip(names[::2], names[1::2], strict=True):
            by_source.setdefault(self._sources[a], []).append((held[a], held[b]))
        while self._hooks:
            self._hooks.pop().remove()
        self._held = held
        for source, pairs in by_source.items():
            self._hooks += _install(*self._locate(source), pairs)

    def compare(self, tensors: Mapping[str, Tensor]) -> Iterator[Reading]:
        for name, sent in tensors.items():
            if name in self._held:
                yield compare_exactly(name, self._held[name], sent)
            else:
                yield Reading(name, "tensor", sent.numel(), sent.numel(), "it has not been sent")

    def _locate(self, source: str) -> tuple[nn.Module, str]:
        module, _, attr = source.rpartition(".")
        return self._model.get_submodule(module), attr

    def _parameter(self, source: str) -> Tensor | None:
        try:
            module, attr = self._locate(source)
        except AttributeError:
            return None
        return own_parameters(module).get(attr)

    def _sample(self, sample: adapter.Sample) -> Tensor | None:
        weight, rows = self._parameter(sample.source), sample.values
        return None if weight is None else weight[: len(rows), : len(rows[0])]


def _fits(parameter: Tensor | None, pairs: list[tuple[TensorSpec, TensorSpec]]) -> bool:
    if parameter is None:
        return False
    experts = len(parameter) if parameter.ndim == 3 and len(pairs) == 1 else 1
    return experts * sum(a.shape[1] * b.shape[0] for a, b in pairs) == parameter.numel()


def _install(module: Any, attr: str, pairs: list[_Pair]) -> list[RemovableHandle]:
    if attr == "weight" and isinstance(module, nn.Embedding):
        return [module.register_forward_hook(functools.partial(_add_to_embeddings, *pairs[0]))]
    if attr == "weight" and (isinstance(module, nn.Linear) or hasattr(module, "nf")):
        return [module.register_forward_hook(functools.partial(_add_to_output, pairs))]
    parameter = own_parameters(module)[attr]
    if parameter.ndim == 3 and len(pairs) == 1:
        a, b = (split_by_expert(it, len(parameter), side) for side, it in enumerate(pairs[0]))
        left, right = (a.mT, b.mT) if getattr(module, "is_transposed", False) else (b, a)
    else:
        left, right = torch.stack([b for _, b in pairs]), torch.stack([a for a, _ in pairs])

    def merge(module: nn.Module, args: object) -> None:
        blocks = parameter.view(len(left), -1, parameter.shape[-1])
        merged = torch.baddbmm(blocks, left.to(blocks.dtype), right.to(blocks.dtype))
        own_parameters(module)[attr] = merged.view_as(parameter).to(parameter.dtype)

    def restore(module: nn.Module, args: object, output: object) -> None:
        own_parameters(module)[attr] = parameter

    return [
        module.register_forward_pre_hook(merge),
        module.register_forward_hook(restore, always_call=True),
    ]


def _add_to_output(pairs: list[_Pair], module: nn.Module, args: Any, output: Tensor) -> Tensor:
    """The input is the one from before the layer's own quantizer."""
    terms = [F.linear(F.linear(args[0].to(a.dtype), a), b) for a, b in pairs]
    return output + (terms[0] if len(terms) == 1 else torch.cat(terms, -1)).to(output.dtype)


def _add_to_embeddings(a: Tensor, b: Tensor, module: Any, args: Any, output: Tensor) -> Tensor:
    term = F.linear(F.embedding(args[0], a.T), b) * getattr(module, "embed_scale", 1)
    return output + term.to(output.dtype)
