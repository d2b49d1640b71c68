"""Reads a Transformers model as a `Source`."""

import dataclasses
import functools
from typing import Any, cast

import torch
from torch import Tensor, nn

from qexport.compat import fsdp1_hooks
from qexport.errors import UnsupportedError
from qexport.sources import deferred, flat, quantizers
from qexport.sources import layer as layers
from qexport.sources.layer import USE_FOLDED, LayerWeight
from qexport.sources.source import Kind, ReadOptions, Source, Weight, whole
from qexport.sources.split import split_activation, split_attributes, split_weight
from qexport.sources.tokenizer_files import tokenizer_files
from qexport.sources.transformers import config, sharded
from qexport.sources.transformers.names import CheckpointTensor, checkpoint_tensors, module_renames
from qexport.sources.transformers.sharded import ShardedParam
from qexport.sources.walk import Param, QuantizerRef, await_offload, join, signature, walk
from qexport.sources.wrappers import autocast_dtype, unwrap
from qexport.wire.plan import Activation

_NOT_LINEAR = f"engines pack linear layers only. {USE_FOLDED}, or leave it unquantized"


def read(wrapped: nn.Module, request: ReadOptions) -> Source:
    model: Any = unwrap(wrapped)
    if getattr(model, "hf_quantizer", None) is not None:
        raise UnsupportedError(
            "The model was loaded from a quantized checkpoint, so it has no full-precision"
            " weights to export. Load it dequantized."
        )
    flat.cast_buffers(wrapped)
    items, sharding = sharded.attach(wrapped, list(walk(wrapped)))
    stored = [item for item in items if isinstance(item, Param)]
    for each in stored:
        _require_readable(each)
    _require_placements(model, stored)
    dtype, dtype_of = config.wire_dtypes(model, stored, request.dtype or autocast_dtype(wrapped))
    found = checkpoint_tensors(model, stored)
    renames = module_renames(found)
    ties, untied = _ties(model, stored, request.absorb)
    by_source: dict[Param | QuantizerRef, list[Any]] = {each: [] for each in stored}
    for piece in found:
        by_source[piece.sources[0]].append(piece)

    reader = _Reader(model, request.absorb)
    # Ranks that hold other experts list other weights, so each step gets a number.
    steps = [it for item in items for it in by_source.get(item, [item]) if item.name not in ties]
    for number, step in enumerate(steps):
        before = len(reader.weights)
        if isinstance(step, QuantizerRef):
            reader.add_activation(step, join(renames.get(step.module, step.module), step.attr))
        else:
            reader.add(step, dtype_of(step.sources[0]))
        sharding.order |= {weight.name: number for weight in reader.weights[before:]}
    names = [step.name for step in steps if isinstance(step, CheckpointTensor)]
    sharding.complete = functools.partial(sharded.require_all, names)

    def saved_name(name: str) -> str:
        module, _, leaf = name.rpartition(".")
        return join(renames.get(module, module), leaf)

    def require_storage() -> None:
        for each in stored:
            each.require_storage()
        await_offload(each.device for each in stored)

    marks = signature(wrapped)
    return Source(
        config=config.engine_config(model, dtype, untied),
        dtype=dtype,
        device=lambda: stored[0].device,
        weights=reader.weights,
        changed=lambda: (
            signature(wrapped) != marks or _ties(model, stored, request.absorb)[0] != ties
        ),
        require_storage=require_storage,
        activations=reader.activations,
        aliases={saved_name(name): saved_name(target) for name, target in ties.items()},
        skips=_extra_states(stored) | reader.skips,
        module_names={saved: own for own, saved in renames.items()},
        tokenizer_files=lambda: tokenizer_files(
            model.config, getattr(model, "generation_config", None)
        ),
        sharding=sharding if any(isinstance(each, ShardedParam) for each in stored) else None,
        deferred=lambda: deferred.calibration_of(model),
    )


class _Reader:
    """Collects the weights of each piece, with the attributes that follow it."""

    def __init__(self, model: Any, absorb: bool) -> None:
        self.weights: list[Weight] = []
        self.activations: dict[str, Activation] = {}
        self.skips: dict[str, str] = {}
        self._model, self._absorb = model, absorb

    def add(self, piece: CheckpointTensor, dtype: torch.dtype) -> None:
        source, span = piece.sources[0], piece.span
        one_layer = span is not None and source.stacked == (span.expert is not None)
        rows_of_shard = isinstance(source, ShardedParam) and span is not None and source.shape
        if rows_of_shard and (one_layer or not _differs(source, self._absorb)):
            self._add_shard(piece, cast(ShardedParam, source), dtype)
            return
        if span is not None and one_layer and source.shape:
            expert = span.expert or 0
            layer = source.layer(expert)
            self.weights.append(self._rows(piece, layer, dtype))
            if source.weights:
                rows = None if piece.shape == layer.shape else (span.first, span.last)
                self._add_attributes(piece, source.weights[expert], layer, rows)
        else:
            needs = sharded.needs_of_whole(piece)
            self.weights.append(sharded.gathered(self._rearranged(piece, dtype), needs))
            for each in piece.sources:
                for site, layer in zip(each.weights, each.layers(), strict=False):
                    self._add_attributes(piece, site, layer, None)
        for each in piece.sources:
            if each.inputs is not None:
                self.add_activation(each.inputs, piece.quantizer_name(each.inputs), each.is_linear)

    def add_activation(
        self,
        site: QuantizerRef,
        name: str,
        before_weight: bool = False,
        width: int = 0,
        columns: tuple[int, int] = (0, 0),
    ) -> None:
        """`width` and `columns` are as in `qexport.sources.split.split_activation`."""
        if not quantizers.changes_values(site.quantizer):
            return
        if self._absorb:
            layers.require_absorbable(site.quantizer, site.name, before_weight)
        activation, attributes = split_activation(site.quantizer, name, site.name, width, columns)
        self.weights += attributes
        if activation is not None:
            self.activations[name] = activation

    def _add_shard(self, piece: CheckpointTensor, source: ShardedParam, dtype: torch.dtype) -> None:
        """Rows of a layer that other ranks hold some of."""
        if (rows := sharded.layer_split(piece, source)) is None:
            return
        expert, layer, split = rows
        weight = split_weight(layer, split, piece.name, dtype, self._absorb, _kind(source))
        if weight.scheme is not None and not _packable(piece):
            weight = dataclasses.replace(weight, unpackable_reason=_NOT_LINEAR)
        self.weights.append(sharded.own_parts(weight, source, rows, self._absorb))
        if layer.weight_quantizer is not None:
            name = piece.quantizer_name(source.weights[expert or 0])
            attributes, skips = split_attributes(layer, split, name)
            self.weights += attributes
            self.skips |= skips
        if source.inputs is not None:
            seen = (
                (layer.shape[-1], (split.offset[-1], split.shape[-1])) if source.is_linear else ()
            )
            name = piece.quantizer_name(source.inputs)
            self.add_activation(source.inputs, name, source.is_linear, *seen)

    def _add_attributes(
        self,
        piece: CheckpointTensor,
        site: QuantizerRef,
        layer: LayerWeight,
        rows: tuple[int, int] | None,
    ) -> None:
        if quantizers.is_real(site.quantizer):
            raise UnsupportedError(
                f"{layer.origin} was compressed by mtq.compress, so it has no full-precision"
                " weight to export. Export the model without compressing it."
            )
        self.weights += layers.weight_attributes(layer, piece.quantizer_name(site), rows)

    def _rows(self, piece: CheckpointTensor, layer: LayerWeight, dtype: torch.dtype) -> Weight:
        assert piece.span is not None
        part, scheme, unpackable_reason = layers.rows_of(
            layer, piece.span.first, piece.span.last, self._absorb
        )
        source = piece.sources[0]
        if scheme is not None and not _packable(piece):
            unpackable_reason = _NOT_LINEAR
        return Weight(
            piece.name,
            layer.origin,
            piece.shape,
            dtype,
            (part,),
            _kind(source),
            scheme,
            unpackable_reason,
        )

    def _rearranged(self, piece: CheckpointTensor, dtype: torch.dtype) -> Weight:
        """A piece that is not rows of one layer."""
        source = piece.sources[0]
        quantized = any(layer.quantized for each in piece.sources for layer in each.layers())
        how = "keeps its experts stacked" if piece.is_whole else "stores it rearranged"
        weight = Weight(
            piece.name,
            " + ".join(each.name for each in piece.sources),
            piece.shape,
            dtype,
            whole(piece.shape, lambda: self._extract(piece)),
            _kind(source),
            unpackable_reason=f"the model's checkpoint {how}. {USE_FOLDED}" if quantized else None,
        )
        if not (piece.is_whole and source.stacked):
            return weight
        # One part for each expert, so that the fused kernels apply and the stack is never copied.
        experts = [layers.rows_of(it, 0, it.shape[0], self._absorb) for it in source.layers()]
        scheme = experts[0].scheme if len({each.scheme for each in experts}) == 1 else None
        parts = tuple(
            dataclasses.replace(each.part, start=(e, 0, 0), shape=(1, *each.part.shape))
            for e, each in enumerate(experts)
        )
        return dataclasses.replace(weight, parts=parts, scheme=scheme)

    def _extract(self, piece: CheckpointTensor) -> Tensor:
        source, span = piece.sources[0], piece.span
        if span is not None and span.expert is not None and not _differs(source, self._absorb):
            return source.tensor()[span.expert, span.first : span.last]
        return piece.extract(self._model, self._values)

    def _values(self, source: Param) -> Tensor:
        values = [layer.values(self._absorb) for layer in source.layers()]
        return torch.stack(values) if source.stacked else values[0]


def _require_readable(stored: Param) -> None:
    matrix = stored.attr == "weight" and isinstance(stored.module, nn.Linear | nn.Embedding)
    emptied = stored.shape == (0,) and not stored.is_buffer and stored.attr != "bias"
    if emptied or (matrix and len(stored.shape) != 2):
        raise UnsupportedError(
            f"{stored.name} has the shape {list(stored.shape)}: something that qexport does not"
            " know has partitioned it. Gather the model's weights before exporting."
        )
    fsdp1 = stored.flat is not None and stored.flat.trainer == "FSDP1"
    lost = fsdp1 and not stored.adapted_first and fsdp1_hooks.skips_quantizer(stored.module)
    if lost and stored.changes(absorb=False):
        raise UnsupportedError(
            f"{stored.name} has a quantizer that its forward pass skips, as ModelOpt's layers do"
            " under FSDP1 unless qexport has prepared them. Call qexport.recalibrate(model) before"
            " training, or quantize with qexport.quantize."
        )


def _require_placements(model: Any, stored: list[Param]) -> None:
    """Older Transformers keep a rank's slices as plain tensors, which would pass for the whole."""
    placed = any(isinstance(each, ShardedParam) and each.shard.spec is not None for each in stored)
    if (getattr(model, "_tp_size", None) or 1) > 1 and not placed:
        raise UnsupportedError(
            "This Transformers shards a model for tensor parallelism without DTensors, so qexport"
            " cannot place the shards. Load it without tp_plan and use parallelize_module or"
            " fully_shard, or upgrade to Transformers 5.27."
        )


def _packable(piece: CheckpointTensor) -> bool:
    return piece.name.endswith(".weight") and not isinstance(piece.sources[0].module, nn.Embedding)


def _kind(stored: Param) -> Kind:
    return "buffer" if stored.is_buffer else "parameter"


def _differs(stored: Param, absorb: bool) -> bool:
    """Whether the engine's tensor is something other than the stored one."""
    return bool(stored.adapters) or stored.changes(absorb)


def _ties(model: Any, stored: list[Param], absorb: bool) -> tuple[dict[str, str], bool]:
    """The tensors that the engine can tie to another, and whether the config must be untied."""
    declared = getattr(model, "all_tied_weights_keys", None) or {}
    names = {*declared, *declared.values()}
    by_name = {each.name: each for each in stored if each.name in names}
    ties = {name: target for name, target in declared.items() if target in by_name}
    for name, target in ties.items():
        head, table = by_name.get(name), by_name[target]
        if head is None:
            continue
        shared = head.slots[head.attr] is table.slots[table.attr]
        scaled = head.inputs is not None and quantizers.changes_values(head.inputs.quantizer)
        if not shared or scaled or _differs(head, absorb) or _differs(table, absorb):
            return {}, True
    return ties, False


def _extra_states(stored: list[Param]) -> dict[str, str]:
    return {
        join(each.name.rpartition(".")[0], "_extra_state"): "the trainer's own state, never read"
        for each in stored
        if type(each.module).get_extra_state is not nn.Module.get_extra_state
    }
