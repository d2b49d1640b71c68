"""Turns a trainer's weights into a plan for a layout, and a write item for each weight."""

import logging
import re
from dataclasses import dataclass
from typing import Any, Literal

from qexport.formats import Scheme
from qexport.formats.dtypes import dtype_name
from qexport.layouts import FOLDED, PACKED
from qexport.layouts.base import Field
from qexport.layouts.fusion import fusion_key
from qexport.planning.like import conform, require_same_methods, stored_scheme_of
from qexport.planning.packing import Packing, SharedScale, arrange
from qexport.sources.source import MTP, Source, Weight
from qexport.wire.layers import has_kv_scales, has_tensor_scale, why_no_server_holds
from qexport.wire.plan import ATTRIBUTE_ROLES, Plan, TensorSpec
from qexport.wire.quantized import QuantizedCheckpoint

logger = logging.getLogger(__name__)

"""In `Plan.skips` when the engine's config has prediction layers that the trainer lacks."""

_QUANTIZER = re.compile(r"\.[^.]*quantizers?\.")


@dataclass(frozen=True, slots=True)
class WriteItem:
    """How one weight becomes its tensors on the wire.

    Attributes:
        action: `values` sends it plain or folded, `pack` as the `fields` of a layout, and `scale`
            sends the scale that an amax has in the format `number`.
    """

    weight: Weight
    specs: tuple[TensorSpec, ...]
    action: Literal["values", "pack", "scale"] = "values"
    fields: tuple[Field, ...] = ()
    number: str = ""


@dataclass(frozen=True)
class BoundPlan:
    """A plan, with what it takes to carry it out.

    Attributes:
        items: In the order of the plan's tensors.
        shared_scales: Those whose amax must be equal whenever the export runs.
    """

    source: Source
    plan: Plan
    items: list[WriteItem]
    shared_scales: list[SharedScale]


def bind_plan(
    source: Source,
    layout: str,
    keep_attrs: bool,
    weight_attrs: bool = True,
    like: QuantizedCheckpoint | None = None,
) -> BoundPlan:
    """With `like`, `layout` is that checkpoint's."""
    if like is not None:
        require_same_methods(source, like)
    packing = Packing() if layout == FOLDED else arrange(source, PACKED[layout])
    if layout != FOLDED and packing.config is None:
        logger.warning(
            'The model has no enabled quantizer, so there is nothing to pack as "%s". The export'
            " holds its weights in %s. Call qexport.quantize(model, recipe) first.",
            layout,
            dtype_name(source.dtype),
        )
        layout, keep_attrs = FOLDED, False
    skips = dict(source.skips)
    groups: dict[str, list[Weight]] = {}
    for weight in source.weights:
        kept = keep_attrs and layout == FOLDED and (weight_attrs or weight.kind != "baked")
        sent = kept or weight.name in packing.scales
        if weight.kind in ATTRIBUTE_ROLES and not sent:
            skips[weight.name] = _reason(weight, layout)
        else:
            module = module_of(weight)
            key = packing.fusion_keys.get(module) or fusion_key(module)
            groups.setdefault(key, []).append(weight)
    items = [
        _item(weight, group, packing)
        for group, weights in enumerate(groups.values())
        for weight in weights
    ]
    if _lacks_mtp(source):
        skips[MTP] = "the config has MTP layers that the trainer does not hold"

    config: dict[str, Any] = dict(source.config)
    if packing.config is not None:
        config["quantization_config"] = packing.config
        config |= PACKED[layout].model_settings(config)
    if like is not None:
        items = conform(items, config, like, source.dtype)
    schemes: dict[str, Scheme | None] = {
        w.name: w.scheme and w.scheme.plain() for w in source.weights if w.quantized
    }
    plan = Plan(
        layout=layout,
        keep_attrs=keep_attrs and layout == FOLDED,
        dtype=dtype_name(source.dtype),
        config=config,
        tensors=tuple(spec for item in items for spec in item.specs),
        schemes=schemes,
        activations=source.activations if keep_attrs or layout != FOLDED else {},
        aliases=source.aliases,
        skips=skips,
    )
    plan.require_unique_names()
    _warn_about_servers(plan)
    _warn_about_fused_scales(items)
    # A checkpoint's tensor scales are no amax, and are sent even where they differ.
    shared = [it for it in packing.shared_scales if not any(map(stored_scheme_of, it))]
    return BoundPlan(source, plan, items, shared)


def _warn_about_fused_scales(items: list[WriteItem]) -> None:
    leaders: dict[int, tuple[str, float]] = {}
    for item in items:
        scheme = stored_scheme_of(item.weight) if item.action == "pack" else None
        if scheme is None or not has_tensor_scale(scheme):
            continue
        first, scale = leaders.setdefault(
            item.specs[0].group, (item.weight.name, scheme.tensor_scale())
        )
        if scale != scheme.tensor_scale():
            logger.warning(
                "The checkpoint gives %s and %s different per-tensor scales, and vLLM and SGLang"
                " keep one for both. They round these weights as they do when they load that"
                " checkpoint, and so differ a little from the trainer.",
                first,
                item.weight.name,
            )
            return


def _warn_about_servers(plan: Plan) -> None:
    """`LocalEngine` takes these exports, so only a send to a server refuses them."""
    if problem := why_no_server_holds(plan, "vLLM"):
        logger.warning("vLLM cannot serve this %s export: %s.", plan.layout, problem)
    if plan.layout == "fp8" and has_kv_scales(plan):
        logger.warning(
            "vLLM does not read the KV cache's format from an fp8 checkpoint. Start it with"
            " --kv-cache-dtype fp8_e4m3, or export in another packed layout."
        )


def module_of(weight: Weight) -> str:
    """The engine's module for a tensor, or for a quantizer's attribute."""
    if weight.kind in ATTRIBUTE_ROLES:
        return _QUANTIZER.split(weight.name, maxsplit=1)[0]
    return weight.name.rpartition(".")[0]


def _item(weight: Weight, group: int, packing: Packing) -> WriteItem:
    def spec(field: Field) -> TensorSpec:
        name, dtype = f"{module_of(weight)}.{field.suffix}", dtype_name(field.dtype)
        return TensorSpec(name, field.shape, dtype, weight.origin, weight.name, group, field.role)

    if fields := packing.weights.get(weight.name):
        return WriteItem(weight, tuple(map(spec, fields)), "pack", fields)
    if weight.name in packing.scales:
        field, number = packing.scales[weight.name]
        return WriteItem(weight, (spec(field),), "scale", (field,), number)
    role: Any = weight.kind if weight.kind in ATTRIBUTE_ROLES else "values"
    name, dtype = weight.name, dtype_name(weight.dtype)
    shape = weight.shape if weight.wire_shape is None else weight.wire_shape
    return WriteItem(weight, (TensorSpec(name, shape, dtype, weight.origin, name, group, role),))


def _reason(weight: Weight, layout: str) -> str:
    if layout != FOLDED:
        return "held in the packed weight's scales"
    if weight.kind == "baked" or "_pre_quant_scale" in weight.name or "_svdquant" in weight.name:
        return "folded into the weight"
    return "keep_attrs=False leaves activations unquantized"


def _lacks_mtp(source: Source) -> bool:
    config = source.config.get("text_config") or source.config
    if not (config.get("num_nextn_predict_layers") or config.get("mtp_num_hidden_layers")):
        return False
    marks = ("mtp", f"layers.{config.get('num_hidden_layers')}.")
    return not any(mark in weight.name for weight in source.weights for mark in marks)
