"""Bakes fake quantization into a model's own weights, for good or for a while."""

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Iterator, MutableMapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from qexport.errors import BadValueError
from qexport.sources import quantizers, wrappers
from qexport.sources.layer import require_absorbable
from qexport.sources.stored import Site, Stored, walk

Model = TypeVar("Model", bound=nn.Module)


@torch.no_grad()
def fold_weights(model: Model, keep_attrs: bool = False) -> Model:
    """Replace each quantized weight, in place, by the one that the forward pass uses.

    Args:
        keep_attrs: Keep the quantizers' ranges and scales, and go on quantizing activations, so
            that the model computes what it did. Otherwise pre-quant scales and low-rank terms are
            folded in too, and every quantizer is switched off and emptied.
    """
    items = list(walk(model))
    stored = [item for item in items if isinstance(item, Stored)]
    if not keep_attrs:
        _require_absorbable(items)
    changing = [each for each in stored if each.changes(absorb=not keep_attrs)]
    _require_finite(changing)
    uses = Counter(id(each.slots[each.attr]) for each in stored)
    for each in changing:
        parameter = each.slots[each.attr]
        if uses[id(parameter)] > 1:
            # A tied head: the embedding must keep its own values.
            uses[id(parameter)] -= 1
            values = _folded_values(each, not keep_attrs, torch.empty_like(parameter))
            each.slots[each.attr] = nn.Parameter(values, parameter.requires_grad)
            _untie(model)
        else:
            _folded_values(each, not keep_attrs, parameter.data)
        for adapter in each.adapters if each.adapted_first else ():
            wrappers.lora_factors(each.adapter, adapter)[1].zero_()
    for children, name, quantizer in _quantizers(model, weights_only=keep_attrs):
        children[name] = quantizers.switched_off(quantizer, keep_attrs)
    return model


@contextlib.contextmanager
def folded(model: Model) -> Iterator[Model]:
    """Inside, the model computes the same without quantizing its weights on every pass.

    It holds a second copy of the quantized weights meanwhile, and they take no gradient.
    Afterwards the model has its own parameters and quantizers again.
    """
    with contextlib.ExitStack() as undo:

        def swap(store: MutableMapping[str, Any], key: str, value: Any) -> None:
            undo.callback(store.__setitem__, key, store[key])
            store[key] = value

        with torch.no_grad():
            for each in list(walk(model)):
                if isinstance(each, Stored) and each.changes(absorb=False):
                    values = _folded_values(each, False, torch.empty_like(each.tensor()))
                    swap(each.slots, each.attr, nn.Parameter(values, requires_grad=False))
                    for adapter in each.adapters if each.adapted_first else ():
                        b = each.adapter.lora_B[adapter]
                        zeros = nn.Parameter(torch.zeros_like(b.weight), requires_grad=False)
                        swap(b._parameters, "weight", zeros)
        for children, name, quantizer in _quantizers(model, weights_only=True):
            swap(children, name, quantizers.switched_off(quantizer, keep_attrs=True))
        yield model


def _folded_values(stored: Stored, absorb: bool, out: Tensor) -> Tensor:
    """One expert at a time. An adapter that joins after quantization stays an adapter."""
    for expert, layer in enumerate(stored.layers()):
        values = dataclasses.replace(layer, added=None).values(absorb)
        (out[expert] if stored.stacked else out).copy_(values)
    return out


def _quantizers(model: nn.Module, weights_only: bool) -> list[tuple[Any, str, Any]]:
    """Each quantizer, with the dict and the key that it hangs by."""
    return [
        (module._modules, name, child)
        for path, module in model.named_modules()
        if not quantizers.is_quantizer(module)
        for name, child in module._modules.items()
        if quantizers.is_quantizer(child)
        and (not weights_only or "weight_quantizer" in (path if name.isdigit() else name))
    ]


def _require_absorbable(items: list[Stored | Site]) -> None:
    for item in items:
        if isinstance(item, Site):
            require_absorbable(item.quantizer, item.name, before_weight=False)
        elif item.inputs is not None:
            require_absorbable(item.inputs.quantizer, item.inputs.name, item.is_linear)


def _require_finite(stored: list[Stored]) -> None:
    """Folding cannot be undone, so look before the first weight is overwritten."""
    for each in stored:
        ranges = [
            quantizers.stored_range(stage)
            for site in each.weights
            for stage in quantizers.stages(site.quantizer)
        ]
        extremes = [
            torch.stack(values.aminmax()).float().to(each.tensor().device)
            for values in (each.tensor(), *ranges)
            if values is not None and values.numel()
        ]
        if extremes and not torch.cat(extremes).isfinite().all():
            raise BadValueError(
                f"{each.name} or its range holds NaN or infinity. Nothing was folded."
            )


def _untie(model: nn.Module) -> None:
    """Keep Transformers from tying the head again, or from saving it as tied."""
    for module in model.modules():
        if getattr(getattr(module, "config", None), "tie_word_embeddings", False):
            module.config.tie_word_embeddings = False  # type: ignore[union-attr]
        if getattr(module, "all_tied_weights_keys", None):
            module.all_tied_weights_keys = {}  # type: ignore[assignment]
