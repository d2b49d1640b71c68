"""Reads the LoRA adapter of a Transformers model as a `Source`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from qexport.errors import UnsupportedError
from qexport.sources import quantizers, wrappers
from qexport.sources.folded import record_of
from qexport.sources.fsdp1_root import with_fsdp1_root
from qexport.sources.live import ParamTensors, trained_tensors
from qexport.sources.sharded import ShardedParam
from qexport.sources.source import Part, Source, Weight
from qexport.sources.structure import Structure
from qexport.sources.transformers import config
from qexport.sources.transformers.adapter_layers import (
    AdaptedModel,
    find_adapters,
    require_frozen_base,
)
from qexport.sources.transformers.adapter_names import Piece, config_of, pieces_of, saved_tensors
from qexport.sources.transformers.names import CheckpointTensor
from qexport.sources.walk import Param, enabled_quantizers
from qexport.wire.adapter import KEY, Base, Sample

_SAMPLE_ROWS, _SAMPLE_COLUMNS = 64, 8

Gather = Callable[[Source], dict[str, Tensor]]
"""Gives every rank the tensors of a source that they hold together."""


def read_adapter(wrapped: Any, dtype: torch.dtype | None, gather: Gather) -> Source:
    if not (
        isinstance(wrapped, nn.Module) and isinstance(wrappers.unwrap(wrapped), PreTrainedModel)
    ):
        raise UnsupportedError(
            "adapter_only=True reads peft's LoRA on a Transformers model, and this is a"
            f" {type(wrapped).__name__}. Leave it out to export the whole model."
        )
    wrapped = with_fsdp1_root(wrapped)
    model: Any = wrappers.unwrap(wrapped)
    found = find_adapters(wrapped)
    require_frozen_base(model)
    is_packed = getattr(model, "hf_quantizer", None) is not None or any(
        quantizers.is_real(ref.quantizer) for it in found.base for ref in it.weight_refs
    )
    dtype = config.wire_dtypes(model, found.base, dtype or wrappers.autocast_dtype(wrapped))[0]
    saved = saved_tensors(model, found, is_packed)
    kind = model.config.model_type
    pieces = [it for layer in found.layers for it in pieces_of(layer, saved[layer.name], kind)]
    settings = config_of(model, pieces)

    def is_meta() -> bool:
        return found.base[0].device.type == "meta"

    was_meta, structure = is_meta(), Structure(wrapped)
    samples = [] if is_packed or was_meta else _samples(found, saved, gather)
    base_config = config.engine_config(model, dtype, untied=False)
    base = Base(
        config=_without_ties(base_config),
        quantizes_inputs=any(not ref.is_weight for ref in enabled_quantizers(model)),
        samples=samples,
    )
    factors = ParamTensors(found.factors)

    def require_storage() -> None:
        require_frozen_base(model)
        factors.require_storage()

    weights = [it for piece in pieces for it in _weights(piece, settings["r"], dtype)]
    return _source(
        found,
        weights,
        config=settings | {KEY: base.model_dump()},
        dtype=dtype,
        changed=lambda: structure.changed(wrapped) or is_meta() != was_meta,
        require_storage=require_storage,
        trained=trained_tensors(found.factors),
    )


def _source(found: AdaptedModel, weights: list[Weight], **fields: Any) -> Source:
    sharding = found.sharding
    if sharding is not None:
        needed = {key for it in weights for key in it.parts[0].needs}
        sharding.order = {weight.name: place for place, weight in enumerate(weights)}
        sharding.gathers = {key: it for key, it in sharding.gathers.items() if key in needed}
    device = lambda: found.factors[0].device  # noqa: E731
    return Source(weights=weights, sharding=sharding, device=device, **fields)


def _weights(piece: Piece, usual_rank: int, dtype: torch.dtype) -> list[Weight]:
    """A and B. B has the scaling in it, since vLLM 0.24 knows of one for all layers."""
    layer, rows = piece.layer, slice(piece.rows.start, piece.rows.stop)
    rank = usual_rank if piece.is_fused_by_peft else layer.rank
    experts = slice(None) if piece.expert is None else slice(piece.expert, piece.expert + 1)
    width = rank * (layer.experts if piece.expert is None else 1)

    def read_a() -> Tensor:
        return _joined([it[experts] for it in layer.stacks(0)], 1, rank).flatten(0, 1)

    def read_b() -> Tensor:
        scaled = zip(layer.stacks(1), layer.factors, strict=True)
        stacks = [it[experts, rows].float() * layer.layer.scaling[name] for it, name in scaled]
        return _joined(stacks, 2, rank).permute(1, 2, 0).flatten(1)

    shapes = (width, layer.features[1]), (len(piece.rows), width)
    needs = tuple(key for pair in layer.factors.values() for it in pair for key in _needs(it))
    return [
        Weight(name, layer.name, shape, dtype, (Part((0, 0), shape, read, needs=needs),))
        for name, shape, read in zip(piece.names, shapes, (read_a, read_b), strict=True)
    ]


def _joined(stacks: list[Tensor], axis: int, rank: int) -> Tensor:
    """Side by side along the rank's axis, and filled up with zeros."""
    joined = stacks[0] if len(stacks) == 1 else torch.cat(stacks, axis)
    missing = rank - joined.shape[axis]
    return F.pad(joined, (0, 0) * (2 - axis) + (0, missing)) if missing else joined


def _needs(param: Param) -> tuple[str, ...]:
    return param.request_gather(None) if isinstance(param, ShardedParam) else ()


def _samples(
    found: AdaptedModel, saved: dict[str, list[CheckpointTensor]], gather: Gather
) -> list[Sample]:
    """Of the first, the middle and the last linear layer. Adapted ones show a merged adapter."""
    plain = [it for it in found.base if _can_sample(it, saved[it.name])]
    plain = [it for it in plain if it.adapter is not None] or plain
    chosen = list(dict.fromkeys(plain[:1] + plain[len(plain) // 2 :][:1] + plain[-1:]))
    if not chosen:
        return []
    weights = []
    for param in chosen:
        shape = min(param.shape[0], _SAMPLE_ROWS), min(param.shape[1], _SAMPLE_COLUMNS)
        part = Part((0, 0), shape, functools.partial(_corner, param, shape), needs=_needs(param))
        weights.append(Weight(param.name, param.name, shape, torch.float32, (part,)))
    source = _source(found, weights, config={}, dtype=torch.float32, changed=lambda: False)
    values = gather(dataclasses.replace(source, device=lambda: chosen[0].device))
    return [
        Sample(
            name=saved[it.name][0].name,
            source=it.name,
            quantized=any(_rounds(ref.quantizer) for ref in it.weight_refs),
            values=values[it.name].tolist(),
        )
        for it in chosen
    ]


def _can_sample(param: Param, saved: list[CheckpointTensor]) -> bool:
    is_linear = isinstance(param.module, nn.Linear) and not hasattr(param.module, "nf")
    is_split = isinstance(param, ShardedParam) and param.shard.unsharded_shape != param.shape
    if not is_linear or is_split or param.attr != "weight" or len(saved) != 1:
        return False
    return saved[0].is_whole and not param.layer().absorbs()


def _corner(param: Param, shape: tuple[int, int]) -> Tensor:
    return param.layer().values(absorb=False)[: shape[0], : shape[1]]


def _rounds(quantizer: quantizers.Quantizer) -> bool:
    """Whether it quantizes its weight, or has been folded into it."""
    return quantizers.changes_values(quantizer) or record_of(quantizer) is not None


def _without_ties(settings: dict[str, Any]) -> dict[str, Any]:
    """An export unties a head that is quantized."""
    return {
        key: _without_ties(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if key != "tie_word_embeddings"
    }
