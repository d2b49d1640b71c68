"""Decides how a packed layout holds a model, and refuses what an engine would get wrong."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from qexport.errors import UnsupportedError
from qexport.formats import FORMATS, Scheme
from qexport.layouts import FOLDED, PACKED
from qexport.layouts.base import FP8_TENSOR, Contents, Field, Layout, Method
from qexport.layouts.fusion import fusion_key, fusion_keys
from qexport.layouts.transposed import is_transposed_linear
from qexport.sources.source import Source, Weight
from qexport.wire.layers import has_tensor_scale

_USE_FOLDED = f'Export with layout="{FOLDED}"'
_OR_FOLDED = f'or export with layout="{FOLDED}"'
_EXPERT = re.compile(r"(.*\.experts)\.\d+\.")
_INPUT, _AMAX = ".input_quantizer", "._amax"
_KV = {"k_bmm_quantizer": "k", "v_bmm_quantizer": "v"}

SharedScale = tuple[Weight, ...]
"""Weights, or the amax of their inputs, for which an engine keeps one per-tensor scale."""


class Scale(NamedTuple):
    field: Field
    number: str


@dataclass
class Packing:
    """What a layout makes of a model.

    Attributes:
        weights: The tensors of each packed weight, by its name.
        scales: The tensor that each static amax of activations becomes, by its name.
        fusion_keys: A name for each module with a matrix, shared by those that engines fuse.
    """

    weights: dict[str, tuple[Field, ...]] = field(default_factory=dict)
    scales: dict[str, Scale] = field(default_factory=dict)
    shared_scales: list[SharedScale] = field(default_factory=list)
    fusion_keys: dict[str, str] = field(default_factory=dict)
    config: dict[str, Any] | None = None


def arrange(source: Source, layout: Layout) -> Packing:
    packing = Packing()
    matrices = {
        weight.name.removesuffix(".weight"): weight
        for weight in source.weights
        if weight.quantized or (weight.name.endswith(".weight") and len(weight.shape) == 2)
    }
    if layout.stacks_of:
        _require_stacks(source, layout)
    methods = {
        module: _method(source, layout, module, weight)
        for module, weight in matrices.items()
        if weight.quantized
    }
    for module, method in methods.items():
        weight = matrices[module]
        rows, cols = weight.shape
        fields = layout.weight_fields(method.weight, rows, cols, source.dtype)
        if fields[0].suffix == "weight" and is_transposed_linear(weight.name, source.config):
            fields[0] = fields[0]._replace(shape=fields[0].shape[::-1], transposed=True)
        packing.weights[weight.name] = tuple(_placed(each, weight) for each in fields)
        if method.inputs is not None and not method.inputs.dynamic:
            scale = Scale(layout.input_field(method.inputs), method.inputs.format)
            packing.scales[module + _INPUT + _AMAX] = scale
    kv_scales = _kv_scales(source, layout, methods)
    packing.scales |= kv_scales
    _require_nothing_dropped(source, layout, packing)
    _require_alike(layout, matrices, methods)
    packing.fusion_keys = fusion_keys(matrices, source.config)
    packing.shared_scales = _shared_scales(source, matrices, methods, packing.fusion_keys)

    if methods or kv_scales:
        tied = [name.removesuffix(".weight") for name in source.aliases]
        stacks = [
            weight.name.rpartition(".")[0] for weight in source.weights if _is_plain_stack(weight)
        ]
        plain = [module for module in (*matrices, *tied) if module not in methods]
        contents = Contents(
            methods, plain, list(dict.fromkeys(stacks)), source.module_names, bool(kv_scales)
        )
        packing.config = layout.quantization_config(contents)
    return packing


def _placed(field: Field, weight: Weight) -> Field:
    """A stack's tensors are named after its parameter, and have an axis for the experts."""
    if weight.wire_shape is None:
        return field
    suffix = f"{weight.name.rpartition('.')[2]}_{field.suffix}"
    return field._replace(suffix=suffix, shape=(*weight.wire_shape[:2], *field.shape[1:]))


def _require_stacks(source: Source, layout: Layout) -> None:
    """For a layout whose engines pack all of a model's experts, and nothing else."""
    if not (quantized := [weight for weight in source.weights if weight.quantized]):
        return
    if source.config.get("model_type") not in layout.stacks_of:
        cause = f"engines read it for {' and '.join(layout.stacks_of)} only"
        raise _refusal(quantized[0].name, layout, f'{cause}. Use layout="compressed-tensors"')
    remedy = f"Quantize with the recipe mxfp4_experts, {_OR_FOLDED}"
    for weight in source.weights:
        if weight.quantized and weight.wire_shape is None:
            cause = "engines keep all but a Transformers model's stacks of experts in 16 bits"
            raise _refusal(weight.name.removesuffix(".weight"), layout, f"{cause}. {remedy}")
        if _is_plain_stack(weight):
            cause = "it is not quantized, and engines pack the experts of every layer"
            raise _refusal(weight.name, layout, f"{cause}. {remedy}")
    if name := next(iter(source.activations), None):
        raise _refusal(name, layout, f"it has no place for quantized activations. {remedy}")


def _is_plain_stack(weight: Weight) -> bool:
    return weight.kind == "parameter" and len(weight.shape) == 3 and "experts" in weight.name


def _refusal(name: str, layout: Layout, cause: str) -> UnsupportedError:
    return UnsupportedError(f'{name} cannot be packed as "{layout.name}": {cause}.')


def _method(source: Source, layout: Layout, module: str, weight: Weight) -> Method:
    scheme = weight.scheme
    if weight.unpackable_reason is not None or scheme is None:
        raise _refusal(module, layout, str(weight.unpackable_reason))
    activation = source.activations.get(module + _INPUT)
    if activation is not None and activation.scheme is None:
        cause = f"no engine quantizes its input as {activation.config}. {_USE_FOLDED}"
        raise _refusal(module, layout, cause)
    method = Method.of(scheme, activation.scheme if activation else None)
    if not layout.holds(method):
        general = (it for it in PACKED.values() if not it.stacks_of)
        works = [FOLDED, *(other.name for other in general if other.holds(method))]
        cause = f"it has {method}. Layouts that work: {', '.join(works)}"
        if method.inputs is not None and method.inputs.dynamic and has_tensor_scale(method.inputs):
            cause += ". If its input was meant to have a static amax, calibration never reached it"
        raise _refusal(module, layout, cause)
    _require_width(layout, module, scheme, weight.shape[1])
    return method


def _require_width(layout: Layout, module: str, scheme: Scheme, width: int) -> None:
    group = scheme.block[1] if scheme.granularity == "group" else 1
    for multiple in (group, FORMATS[scheme.format].codes_per_element):
        if width % multiple:
            sizes = " or ".join(str(size) for size in (16, 32, 64, 128) if width % size == 0)
            remedy = f"Use groups of {sizes}" if sizes else "Leave the layer unquantized"
            cause = f"its width of {width} is no multiple of {multiple}, as {scheme} needs"
            raise _refusal(module, layout, f"{cause}. {remedy}, {_OR_FOLDED}")


def _kv_scales(source: Source, layout: Layout, methods: dict[str, Method]) -> dict[str, Scale]:
    """The scales of the KV cache. Any other quantizer apart from a packed layer is refused."""
    scales = {}
    for name, activation in source.activations.items():
        module, _, leaf = name.rpartition(".")
        if name.endswith(_INPUT) and module in methods:
            continue
        if leaf not in _KV or activation.scheme != FP8_TENSOR:
            cause = (
                "engines quantize only the inputs of packed layers, and K and V in FP8 with a"
                f" static amax. Disable it, {_OR_FOLDED}"
            )
            raise _refusal(name, layout, cause)
        suffix = layout.kv_scale_suffix.format(_KV[leaf])
        scales[name + _AMAX] = Scale(Field("kv_scale", suffix, ()), FP8_TENSOR.format)
    if scales:
        marks = (".k_proj.weight", ".kv_b_proj.weight", ".qkv_proj.weight")
        attention = {w.name.rsplit(".", 2)[0] for w in source.weights if w.name.endswith(marks)}
        cached = {name.rsplit(".", 2)[0] for name in scales}
        kinds = {_without_numbers(module) for module in cached}
        for module in sorted(cached | {m for m in attention if _without_numbers(m) in kinds}):
            for leaf in _KV:
                if f"{module}.{leaf}{_AMAX}" not in scales:
                    cause = "it is off, and an engine has one cache format for K, V and all layers"
                    raise _refusal(f"{module}.{leaf}", layout, f"{cause}. Enable all or none")
    return scales


def _without_numbers(name: str) -> str:
    return re.sub(r"\d+", "", name)


def _require_nothing_dropped(source: Source, layout: Layout, packing: Packing) -> None:
    for weight in source.weights:
        if weight.kind == "attr" and weight.name not in packing.scales:
            cause = (
                "the layout has no place for it, and it was not folded into the layer before."
                f" {_USE_FOLDED}, or leave this layer unquantized"
            )
            raise _refusal(weight.name, layout, cause)


def _require_alike(layout: Layout, modules: Iterable[str], methods: dict[str, Method]) -> None:
    """An engine runs fused layers, and all the experts of a layer, in one format.

    Groups that only some families have are left to `why_no_server_holds`: `LocalEngine` takes them.
    """
    leaders: dict[str, str] = {}
    for module in modules:
        expert = _EXPERT.match(module)
        keys = [expert[1] if expert else fusion_key(module)]
        if module in methods and not layout.mixes_methods:
            keys.append("")
        for key in keys:
            leader = leaders.setdefault(key, module)
            if methods.get(leader) != methods.get(module):
                why = "engines run the two together" if key else "the layout has one format"
                cause = (
                    f"it has {methods.get(module, 'no quantizer')}, {leader} has"
                    f" {methods.get(leader, 'no quantizer')}, and {why}. Quantize them alike,"
                    f" {_OR_FOLDED}"
                )
                raise _refusal(module, layout, cause)


def _shared_scales(
    source: Source, matrices: dict[str, Weight], methods: dict[str, Method], keys: dict[str, str]
) -> list[SharedScale]:
    amaxes = {weight.name: weight for weight in source.weights if weight.kind == "attr"}
    groups: dict[tuple[str, str], dict[str, Weight]] = {}
    for module, method in methods.items():
        key, weight = keys[module], matrices[module]
        if has_tensor_scale(method.weight):
            groups.setdefault((key, "weight"), {}).setdefault(weight.origin, weight)
        if amax := amaxes.get(module + _INPUT + _AMAX):
            groups.setdefault((key, "input"), {}).setdefault(amax.origin, amax)
    # Pieces of one trainer's tensor have one origin, and share their scale by nature.
    shared = [tuple(group.values()) for group in groups.values() if len(group) > 1]
    for first, second, *_ in shared:
        if any(each.scheme is not None and each.scheme.dynamic for each in (first, second)):
            raise UnsupportedError(
                f"{first.name} and {second.name} each measure their own per-tensor scale, and"
                " engines fuse them under one. Give them a static amax, as qexport.quantize does"
                f" with a shipped recipe, {_OR_FOLDED}."
            )
    return shared
