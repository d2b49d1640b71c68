"""A Transformers model that is built from a plan and filled from an export's tensors."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from modelopt.torch.quantization.conversion import replace_quant_module
from torch import Tensor
from transformers.initialization import no_init_weights
from transformers.modeling_utils import set_zero3_state

from qexport.compat.modelopt import run_experts_as_if_quantized
from qexport.errors import UnsupportedError
from qexport.formats.dtypes import dtype_named
from qexport.sources import quantizers
from qexport.sources.quantizers import LOW_RANK_A, LOW_RANK_B
from qexport.sources.transformers.names import CheckpointTensor, checkpoint_tensors, module_renames
from qexport.sources.walk import Param, QuantizerRef, join, walk
from qexport.training import backend
from qexport.wire.decode import decode_weight
from qexport.wire.plan import Plan, Role

_QUANTIZER_ROLES = ("attr", "input_scale", "kv_scale")


class LocalModel:
    """Its `model` holds nothing sensible before the first `load`."""

    def __init__(self, plan: Plan, device: torch.device) -> None:
        self._plan, self._device = plan, device
        self._weights: dict[str, dict[Role, str]] = {}
        for spec in plan.tensors:
            if spec.role != "baked":
                self._weights.setdefault(spec.weight, {})[spec.role] = spec.name
        attributes = [spec.weight for spec in plan.tensors if spec.role in _QUANTIZER_ROLES]
        self.model = _build(plan, device, with_quantizers=bool(attributes or plan.activations))

        items = list(walk(self.model))
        found = checkpoint_tensors(self.model, [item for item in items if isinstance(item, Param)])
        self._pieces = {piece.name: piece for piece in found if piece.name not in plan.aliases}
        self._require_same_tensors(set(attributes))
        sites = _sites(items, found)
        for name, activation in plan.activations.items():
            quantizer, site = quantizers.from_settings(activation.config), _site(sites, name)
            backend.install(quantizer, device, is_weight=False)
            site.owner._modules[site.attr] = quantizer
        self._attributes = {name: _place(sites, name) for name in attributes}
        for site, attr in self._attributes.values():
            if attr == LOW_RANK_A:
                site.owner.register_forward_hook(_add_low_rank)

    @torch.no_grad()
    def check(self, tensors: Mapping[str, Tensor]) -> None:
        """Refuse values that `load` could not take."""
        first: dict[tuple[int, str, str], tuple[str, Tensor]] = {}
        for name, (site, attr) in self._attributes.items():
            value = self._decode(name, tensors)
            other, held = first.setdefault((id(site.owner), site.attr, attr), (name, value))
            if held is not value and not torch.equal(held, value):
                raise UnsupportedError(
                    f"{name} differs from {other}, and a Transformers model has one quantizer for"
                    " the inputs of all its experts. Give the experts one range."
                )

    @torch.no_grad()
    def load(self, tensors: Mapping[str, Tensor]) -> None:
        """Overwrite the model in place from all the tensors of an export."""
        for name, piece in self._pieces.items():
            values = self._decode(name, tensors)
            if piece.view is not None:
                piece.view.of(piece.sources[0].tensor()).copy_(values)
            else:
                self._scatter(piece, values)
        for name, (site, attr) in self._attributes.items():
            quantizers.set_attribute(site.quantizer, attr, self._decode(name, tensors).clone())

    def _decode(self, name: str, tensors: Mapping[str, Tensor]) -> Tensor:
        parts = {role: tensors[each].to(self._device) for role, each in self._weights[name].items()}
        return decode_weight(self._plan, name, parts)

    def _scatter(self, piece: CheckpointTensor, values: Tensor) -> None:
        """Undo a rearrangement that is no view, by putting each element's index through it."""
        sizes = [math.prod(source.shape) for source in piece.sources]
        runs = torch.arange(sum(sizes), device=self._device).split(sizes)
        indices = {s: run.view(s.shape) for s, run in zip(piece.sources, runs, strict=True)}
        index, first = piece.extract(self.model, indices.__getitem__), 0
        for source, size in zip(piece.sources, sizes, strict=True):
            mine = (index >= first) & (index < first + size)
            source.tensor().view(-1)[index[mine] - first] = values[mine].to(source.tensor().dtype)
            first += size

    def _require_same_tensors(self, attributes: set[str]) -> None:
        kind = type(self.model).__name__
        for name in self._weights.keys() - attributes - self._pieces.keys():
            raise UnsupportedError(f"The export has {name}, for which a {kind} has no place.")
        for name, piece in self._pieces.items():
            if name not in self._weights:
                raise UnsupportedError(f"A {kind} needs {name}, which the export lacks.")
            if plain := self._weights[name].get("values"):
                spec, source = self._plan.by_name[plain], piece.sources[0]
                if spec.shape != piece.shape:
                    raise UnsupportedError(
                        f"{name} is {list(spec.shape)} in the export, and {list(piece.shape)} in"
                        f" a {kind} with the export's config."
                    )
                # Such as a router's bias, which stays in fp32.
                held = source.slots[source.attr]
                held.data = held.data.to(dtype_named(spec.dtype))


def _build(plan: Plan, device: torch.device, with_quantizers: bool) -> Any:
    settings = {key: it for key, it in plan.config.items() if key != "quantization_config"}
    name = str((settings.get("architectures") or [None])[0])
    kind: Any = getattr(transformers, name, None)
    if not hasattr(kind, "_from_config"):
        if settings.get("model_type") not in transformers.CONFIG_MAPPING:
            raise UnsupportedError(
                f"LocalEngine runs the models that Transformers ships, and {name} is not one."
            )
        config = transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(settings)
        kind = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    config = kind.config_class.from_dict(settings)
    with torch.inference_mode(False), torch.random.fork_rng(devices=[]), no_init_weights():
        with set_zero3_state():  # or a trainer's ZeRO-3 config would partition this model too
            model = kind._from_config(config, dtype=dtype_named(plan.dtype))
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


def _sites(
    items: list[Param | QuantizerRef], found: list[CheckpointTensor]
) -> dict[str, QuantizerRef]:
    """The model's quantizers by their names on the wire."""
    renames = module_renames(found)
    sites = {
        join(renames.get(item.module, item.module), item.attr): item
        for item in items
        if isinstance(item, QuantizerRef)
    }
    for piece in found:
        for source in piece.sources:
            own = (source.inputs, *(() if source.stacked else source.weights))
            sites |= {piece.quantizer_name(site): site for site in own if site is not None}
    return sites


def _site(sites: dict[str, QuantizerRef], name: str) -> QuantizerRef:
    if name not in sites:
        raise UnsupportedError(
            f"The export has the quantizer {name}, and ModelOpt puts none there in a Transformers"
            " model. Export with keep_attrs=False."
        )
    return sites[name]


def _place(sites: dict[str, QuantizerRef], name: str) -> tuple[QuantizerRef, str]:
    """The quantizer that an attribute belongs to, and the attribute's name within it."""
    quantizer = next((it for it in _parents(name) if it in sites), name.rpartition(".")[0])
    return _site(sites, quantizer), name.removeprefix(f"{quantizer}.")


def _parents(name: str) -> Iterator[str]:
    while name := name.rpartition(".")[0]:
        yield name


def _add_low_rank(module: Any, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
    """SVDQuant's second path, in the trainer's order of operations."""
    scale = quantizers.pre_quant_scale(module.input_quantizer)
    hidden = args[0] if scale is None else args[0] * scale
    for factor in (LOW_RANK_A, LOW_RANK_B):
        weight = quantizers.attribute(module.weight_quantizer, factor)
        assert weight is not None
        hidden = F.linear(hidden, weight.to(hidden.dtype))
    return output + hidden
