"""A Transformers model that is built from a plan and filled from an export's tensors."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from modelopt.torch.quantization.conversion import replace_quant_module
from torch import Tensor, nn
from transformers.initialization import no_init_weights
from transformers.modeling_utils import set_zero3_state

from qexport.compat.modelopt import run_experts_as_if_quantized
from qexport.compat.transformers import adopt_conversions, fill_unsaved_buffers, with_infinities
from qexport.errors import UnsupportedError
from qexport.formats.dtypes import dtype_named
from qexport.sources import quantizer_settings, quantizers
from qexport.sources.quantizers import LOW_RANK_A, LOW_RANK_B
from qexport.sources.transformers.architecture import shipped_class
from qexport.sources.transformers.names import (
    CheckpointTensor,
    as_engines_read,
    checkpoint_tensors,
    module_renames,
)
from qexport.sources.walk import Param, QuantizerRef, join, walk
from qexport.training import backend
from qexport.wire.comparison import Reading, by_weight, compare_exactly
from qexport.wire.decode import decode_weight
from qexport.wire.draft import is_draft
from qexport.wire.plan import LARGEST_INPUT_SCALE, Plan, Role

_QUANTIZER_ROLES = ("attr", "input_scale", "kv_scale")


class LocalModel:
    """The weights of its `model` are uninitialized until the first `load`."""

    def __init__(self, plan: Plan, device: torch.device) -> None:
        self._plan, self._device = plan, device
        self._weights: dict[str, dict[Role, str]] = {}
        for spec in plan.tensors:
            if spec.role != "baked" and not is_draft(plan.config, spec.weight):
                self._weights.setdefault(spec.weight, {})[spec.role] = spec.name
        attributes = [name for name, it in self._weights.items() if it.keys() & _QUANTIZER_ROLES]
        self.model = _build(plan, device, with_quantizers=bool(attributes or plan.activations))

        items = list(walk(self.model))
        params = [item for item in items if isinstance(item, Param)]
        found = _places(self.model, params, {*self._weights, *plan.aliases})
        # The first release sent Qwen3-VL-MoE's stacks as Transformers holds them.
        shapes = {spec.name: spec.shape for spec in plan.tensors}
        self._tensors = {
            it.name: it if shapes.get(it.name) == it.shape else as_engines_read(self.model, it)
            for it in found
            if it.name not in plan.aliases
        }
        self._require_same_tensors(set(attributes))
        refs, joined = _quantizer_refs(items, found), _joined_inputs(found)
        for name, activation in plan.activations.items():
            if is_draft(plan.config, name):
                continue
            for ref in joined.get(name) or [_ref_named(refs, name)]:
                quantizer = quantizer_settings.from_settings(activation.config)
                backend.install(quantizer, device, is_weight=False)
                ref.replace(quantizer)
        self._attributes = {name: _locate(refs, name) for name in attributes}
        for ref, attr in self._attributes.values():
            if attr == LOW_RANK_A:
                ref.owner.register_forward_hook(_add_low_rank)

    @torch.no_grad()
    def check(self, tensors: Mapping[str, Tensor]) -> None:
        """Refuse values that `load` could not take."""
        first: dict[tuple[int, str, str], tuple[str, Tensor]] = {}
        for name, (ref, attr) in self._attributes.items():
            value = self._decode(name, tensors, torch.device("cpu"))  # no wait for each expert
            other, held = first.setdefault((id(ref.owner), ref.attr, attr), (name, value))
            shares = held is not value and not self._plan.config.get(LARGEST_INPUT_SCALE)
            if shares and not torch.equal(held, value):
                raise UnsupportedError(
                    f"{name} differs from {other}, and a Transformers model has one quantizer for"
                    " the inputs of all its experts. Give the experts one amax."
                )

    @torch.no_grad()
    def load(self, tensors: Mapping[str, Tensor]) -> None:
        """Overwrite the model in place from all the tensors of an export."""
        for name, saved in self._tensors.items():
            values = self._decode(name, tensors)
            if saved.view is not None:
                saved.view.of(saved.params[0].tensor()).copy_(values)
            else:
                self._scatter(saved, values)
        loaded: dict[tuple[object, str], Tensor] = {}
        for name, (ref, attr) in self._attributes.items():
            value = self._decode(name, tensors).clone()
            if (earlier := loaded.get((ref.quantizer, attr))) is not None:
                value = torch.maximum(earlier, value)  # of experts' inputs, as servers take it
            loaded[ref.quantizer, attr] = value
            quantizers.set_attribute(ref.quantizer, attr, value)

    @torch.no_grad()
    def compare(self, tensors: Mapping[str, Tensor]) -> Iterator[Reading]:
        """What the model holds, beside the tensors of one bucket."""
        for name in filter(self._weights.__contains__, by_weight(self._plan, tensors)):
            sent, held = self._decode(name, tensors), self._held(name)
            if "codes" in self._weights[name]:  # it is rounded once, to what the model computes in
                sent = sent.to(dtype_named(self._plan.dtype))
            if self._plan.config.get(LARGEST_INPUT_SCALE) and "input_scale" in self._weights[name]:
                sent = sent if held is None else torch.maximum(sent, held)
            yield compare_exactly(name, torch.empty(0) if held is None else held, sent)

    def _held(self, name: str) -> Tensor | None:
        if name in self._attributes:
            ref, attr = self._attributes[name]
            return quantizers.attribute(ref.quantizer, attr)
        saved = self._tensors[name]
        if saved.view is not None:
            return saved.view.of(saved.params[0].tensor())
        return saved.extract(self.model, Param.tensor)

    def _decode(
        self, name: str, tensors: Mapping[str, Tensor], device: torch.device | None = None
    ) -> Tensor:
        device = device or self._device
        parts = {role: tensors[each].to(device) for role, each in self._weights[name].items()}
        return decode_weight(self._plan, name, parts)

    def _scatter(self, saved: CheckpointTensor, values: Tensor) -> None:
        """Undo a rearrangement that is no view, by putting each element's index through it."""
        sizes = [math.prod(param.shape) for param in saved.params]
        runs = torch.arange(sum(sizes), device=self._device).split(sizes)
        indices = {s: run.view(s.shape) for s, run in zip(saved.params, runs, strict=True)}
        index, first = saved.extract(self.model, indices.__getitem__), 0
        for param, size in zip(saved.params, sizes, strict=True):
            # What is another parameter's goes to a spare place: a mask would wait for the device.
            places = torch.where((index >= first) & (index < first + size), index - first, size)
            flat = param.tensor().view(-1)
            padded = F.pad(flat, (0, 1))
            padded[places] = values.to(flat.dtype)
            flat.copy_(padded[:size])
            first += size

    def _require_same_tensors(self, attributes: set[str]) -> None:
        kind = type(self.model).__name__
        if extra := self._weights.keys() - attributes - self._tensors.keys():
            raise UnsupportedError(f"The export has {min(extra)}, for which a {kind} has no place.")
        for name, saved in self._tensors.items():
            if name not in self._weights:
                raise UnsupportedError(f"A {kind} needs {name}, which the export lacks.")
            if plain := self._weights[name].get("values"):
                spec, param = self._plan.by_name[plain], saved.params[0]
                if spec.shape != saved.shape:
                    raise UnsupportedError(
                        f"{name} is {list(spec.shape)} in the export, and {list(saved.shape)} in"
                        f" a {kind} with the export's config."
                    )
                # Such as a router's bias, which stays in fp32.
                held = param.slots[param.attr]
                held.data = held.data.to(dtype_named(spec.dtype))


def outline(plan: Plan) -> Any:
    """The plan's architecture, on the meta device."""
    with torch.device("meta") as meta:
        return _build(plan, meta, with_quantizers=False)


def _build(plan: Plan, device: torch.device, with_quantizers: bool) -> Any:
    settings = {key: it for key, it in plan.config.items() if key != "quantization_config"}
    settings = with_infinities(settings)
    name = str((settings.get("architectures") or [None])[0])
    kind: Any = shipped_class(settings)
    if kind is None:
        if settings.get("model_type") not in transformers.CONFIG_MAPPING:
            raise UnsupportedError(
                f"LocalEngine runs the models that Transformers ships, and {name} is not one."
            )
        config = transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(settings)
        kind = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    config = kind.config_class.from_dict(settings)
    with torch.inference_mode(False), torch.random.fork_rng(devices=[]):
        with no_init_weights(), set_zero3_state():  # or a trainer's ZeRO-3 config partitions it too
            model = kind._from_config(config, dtype=dtype_named(plan.dtype))  # noqa: SLF001
        if device.type != "meta":
            fill_unsaved_buffers(model)
        model = model.to(device)
    model.tie_weights()
    if plan.schemes:
        run_experts_as_if_quantized(model)
    if with_quantizers:
        replace_quant_module(model)
        for module in model.modules():
            if quantizers.is_quantizer(module):
                module.disable()
    return model.eval().requires_grad_(False)


def _places(model: Any, params: list[Param], names: set[str]) -> list[CheckpointTensor]:
    """Where an export's tensors go: by all of the family's conversions, or by those it needs."""
    found = checkpoint_tensors(model, params, known=names)
    # Packing names each expert, which can match a conversion that the checkpoint never needed.
    for loaded in (names, [name for name in names if ".experts." not in name]):
        if all(saved.name in names for saved in found):
            break
        adopt_conversions(model, loaded)
        other = checkpoint_tensors(model, params, known=names)
        found = min(found, other, key=lambda it: sum(saved.name not in names for saved in it))
    return found


def _quantizer_refs(
    items: list[Param | QuantizerRef], found: list[CheckpointTensor]
) -> dict[str, QuantizerRef]:
    """The model's quantizers by their names on the wire."""
    renames = module_renames(found)
    refs = {
        join(renames.get(item.module_name, item.module_name), item.path): item
        for item in items
        if isinstance(item, QuantizerRef)
    }
    for saved in found:
        for param in saved.params:
            own = [param.input_ref] if param.stacked else [param.input_ref, *param.weight_refs]
            refs |= {saved.quantizer_name(ref): ref for ref in own if ref is not None}
    return refs


def _joined_inputs(found: list[CheckpointTensor]) -> dict[str, list[QuantizerRef]]:
    """A packed matrix has one input quantizer, also where the model runs it as several layers."""
    return {
        f"{saved.name.removesuffix('.weight')}.input_quantizer": [
            param.input_ref for param in saved.params if param.input_ref is not None
        ]
        for saved in found
        if len(saved.params) > 1
    }


def _ref_named(refs: dict[str, QuantizerRef], name: str) -> QuantizerRef:
    if name not in refs:
        raise UnsupportedError(
            f"The export has the quantizer {name}, and ModelOpt puts none there in a Transformers"
            " model. Export with keep_attrs=False."
        )
    return refs[name]


def _locate(refs: dict[str, QuantizerRef], name: str) -> tuple[QuantizerRef, str]:
    """The quantizer that an attribute belongs to, and the attribute's name within it."""
    quantizer = next((it for it in _parents(name) if it in refs), name.rpartition(".")[0])
    return _ref_named(refs, quantizer), name.removeprefix(f"{quantizer}.")


def _parents(name: str) -> Iterator[str]:
    while name := name.rpartition(".")[0]:
        yield name


def _add_low_rank(module: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
    """SVDQuant's second path, in the trainer's order of operations."""
    scale = quantizers.pre_quant_scale(module.input_quantizer)
    hidden = args[0] if scale is None else args[0] * scale
    for factor in (LOW_RANK_A, LOW_RANK_B):
        weight = quantizers.attribute(module.weight_quantizer, factor)
        assert weight is not None
        hidden = F.linear(hidden, weight.to(hidden.dtype))
    return output + hidden
