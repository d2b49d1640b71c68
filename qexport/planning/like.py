"""`like=`: gives a plan the names, shapes and dtypes of a quantized checkpoint."""

from __future__ import annotations

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from qexport.errors import InputError, UnsupportedError
from qexport.formats import FORMATS, StoredScheme
from qexport.formats.dtypes import COMPUTE_DTYPES, dtype_name, dtype_named
from qexport.layouts.base import Method
from qexport.sources.source import Source, Weight
from qexport.wire.plan import LARGEST_INPUT_SCALE, TensorSpec
from qexport.wire.quantized import QuantizedCheckpoint

if TYPE_CHECKING:
    from qexport.planning.planner import WriteItem

_AMAX = "._amax"


def stored_scheme_of(weight: Weight) -> StoredScheme | None:
    """Set if this rank holds some of the weight, and rounds it under a checkpoint's scales."""
    source = weight.parts[0].unquantized if weight.parts else None
    scheme = source and source.scheme_on(torch.device("cpu"))
    return scheme if isinstance(scheme, StoredScheme) else None


def require_same_methods(source: Source, checkpoint: QuantizedCheckpoint) -> None:
    """Before packing, whose refusals would advise another layout."""
    for weight in source.weights:
        if weight.kind != "parameter" or weight.unpackable_reason:
            continue
        layer = checkpoint.layers.get(weight.name)
        inputs = source.activations.get(f"{weight.name.rpartition('.')[0]}.input_quantizer")
        ours = weight.scheme and Method.of(weight.scheme, inputs.scheme if inputs else None)
        if layer is None and weight.name not in checkpoint.tensors:
            raise _other_model(checkpoint, f"it has no {weight.name}")
        if ours != (theirs := layer and layer.method):
            raise UnsupportedError(
                f"{weight.name} has {ours or 'no quantizer'} in the model, and"
                f" {theirs or 'is unquantized'} in {checkpoint.name}. Load the model afresh and"
                f" call qexport.quantize(model, {checkpoint.name!r}), or leave like= out."
            )
    cached = any(name.endswith("_bmm_quantizer") for name in source.activations)
    if cached != checkpoint.has_kv_cache:
        sides = ("the model", checkpoint.name) if cached else (checkpoint.name, "the model")
        raise UnsupportedError(
            f"The KV cache is quantized in {sides[0]} and not in {sides[1]}. Load the model afresh"
            f" and call qexport.quantize(model, {checkpoint.name!r}), or leave like= out."
        )


def conform(
    items: list[WriteItem],
    config: dict[str, Any],
    checkpoint: QuantizedCheckpoint,
    dtype: torch.dtype,
) -> list[WriteItem]:
    """The items as the checkpoint has their tensors. `config` gains its description of them."""
    config["quantization_config"] = checkpoint.quantization
    if "quantization_config" in (config.get("text_config") or {}):
        config["text_config"] = config["text_config"] | {
            "quantization_config": checkpoint.quantization
        }
    scales = _ActivationScales(checkpoint, [item for item in items if item.action == "scale"])
    if scales.differ:
        config[LARGEST_INPUT_SCALE] = True
    plain = functools.partial(_plain, dtype)
    convert: dict[str, Callable[..., WriteItem | None]] = {
        "values": plain,
        "pack": _packed,
        "scale": scales.conform,
    }
    return list(filter(None, (convert[item.action](checkpoint, item) for item in items)))


def _as_stored(checkpoint: QuantizedCheckpoint, spec: TensorSpec, name: str) -> TensorSpec:
    stored = checkpoint.tensors[name]
    return dataclasses.replace(spec, name=name, shape=stored.shape, dtype=dtype_name(stored.dtype))


def _plain(dtype: torch.dtype, checkpoint: QuantizedCheckpoint, item: WriteItem) -> WriteItem:
    (spec,) = item.specs
    if (stored := checkpoint.tensors.get(spec.name)) is None:  # a buffer that it leaves out
        return item
    if stored.shape != spec.shape:
        cause = f"{spec.name} is {list(stored.shape)} there, and {list(spec.shape)} in the model"
        raise _other_model(checkpoint, cause)
    if stored.dtype not in COMPUTE_DTYPES or dtype_named(spec.dtype) not in COMPUTE_DTYPES:
        return item
    if stored.dtype == checkpoint.dtype != dtype:  # the caller's engine computes in another dtype
        return item
    weight = dataclasses.replace(item.weight, dtype=stored.dtype)
    return dataclasses.replace(
        item, weight=weight, specs=(_as_stored(checkpoint, spec, spec.name),)
    )


def _packed(checkpoint: QuantizedCheckpoint, item: WriteItem) -> WriteItem:
    layer, specs, fields = checkpoint.layers[item.weight.name], [], []
    codes = checkpoint.tensors[layer.tensors["codes"]]
    if codes.shape != item.specs[0].shape:
        cause = f"{layer.tensors['codes']} is {codes} there, and {list(item.specs[0].shape)} here"
        raise _other_model(checkpoint, cause)
    exponents = checkpoint.tensors[layer.tensors["scales"]].dtype == torch.float8_e8m0fnu
    if exponents and item.weight.parts and stored_scheme_of(item.weight) is None:
        raise UnsupportedError(
            f"{checkpoint.name} stores its scales as exponents, and qexport writes those only for a"
            f" model that has its scales. Call qexport.quantize(model, {checkpoint.name!r})."
        )
    for spec, field in zip(item.specs, item.fields, strict=True):
        if (name := layer.tensors.get(spec.role)) is not None:
            stored = checkpoint.tensors[name]
            specs.append(_as_stored(checkpoint, spec, name))
            fields.append(field._replace(shape=stored.shape, dtype=stored.dtype))
    return dataclasses.replace(item, specs=tuple(specs), fields=tuple(fields))


class _ActivationScales:
    """A stored scale is sent as it is, until its quantizer is calibrated again.

    Attributes:
        differ: The checkpoint has several scales where the trainer has one quantizer.
    """

    def __init__(self, checkpoint: QuantizedCheckpoint, items: list[WriteItem]) -> None:
        self._names = {name: tensor for name, tensor, _ in checkpoint.activation_scales()}
        self._read, own = checkpoint.scale_reader(), checkpoint.activation_amax()
        # As `quantize` shares them: within a quantizer, and then among fused layers.
        self._amax = {it.weight.name: own[name] for it in items if (name := _quantizer(it)) in own}
        for key in (lambda it: it.weight.origin, lambda it: it.specs[0].group):
            groups = defaultdict(list)
            for item in items:
                if item.specs[0].role == "input_scale":
                    groups[key(item)].append(item.weight.name)
            for names in groups.values():
                self._amax |= dict.fromkeys(
                    names, torch.stack([self._amax[it] for it in names]).max()
                )
        self.differ = any(own[name.removesuffix(_AMAX)] != it for name, it in self._amax.items())

    def conform(self, checkpoint: QuantizedCheckpoint, item: WriteItem) -> WriteItem | None:
        (spec,), (field,) = item.specs, item.fields
        if (name := self._names.get(_quantizer(item))) is None:
            return _without_scale(checkpoint, item)
        stored, amax = self._read(name).reshape(()), self._amax[item.weight.name]
        specs = (_as_stored(checkpoint, spec, name),)
        scale = functools.partial(_scale_of, item.number, field.inverted)
        # A GPU multiplies by a reciprocal where the host divides.
        by_reciprocal = FORMATS[item.number].has_global_scale and torch.cuda.is_initialized()
        if scale(amax).to(stored.dtype) == stored and not by_reciprocal:
            return dataclasses.replace(item, specs=specs)
        parts = tuple(
            dataclasses.replace(
                part, read=functools.partial(_kept, part.read, float(amax), float(stored), scale)
            )
            for part in item.weight.parts
        )
        weight = dataclasses.replace(item.weight, parts=parts, dtype=stored.dtype)
        return dataclasses.replace(item, weight=weight, specs=specs, action="values", fields=())


def _without_scale(checkpoint: QuantizedCheckpoint, item: WriteItem) -> WriteItem | None:
    """A cache for which the checkpoint has no scale has one of 1 in an engine."""
    parts = (part.read() for part in item.weight.parts)
    if any(not it.is_meta and float(it) != FORMATS[item.number].span for it in parts):
        raise UnsupportedError(
            f"{checkpoint.name} has no scale for {_quantizer(item)}, and the model has calibrated"
            f" one. Load it afresh and call qexport.quantize(model, {checkpoint.name!r})."
        )
    return None


def _quantizer(item: WriteItem) -> str:
    return item.weight.name.removesuffix(_AMAX)


def _scale_of(number: str, inverted: bool, amax: Tensor) -> Tensor:
    scale = FORMATS[number].tensor_scale(amax)
    return scale.reciprocal() if inverted else scale


def _kept(
    read: Callable[[], Tensor], amax: float, stored: float, scale: Callable[[Tensor], Tensor]
) -> Tensor:
    now = read().float()
    return torch.where(now == amax, stored, scale(now))


def _other_model(checkpoint: QuantizedCheckpoint, cause: str) -> InputError:
    return InputError(
        f"like={checkpoint.name!r} is a checkpoint of another model: {cause}. Give the quantized"
        " release of this very model."
    )
