"""Reads a Transformers model as a `Source`."""

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor, nn

from qexport.compat import fsdp1_hooks
from qexport.errors import UnsupportedError
from qexport.layouts import PACKED
from qexport.layouts.fusion import DECLARED
from qexport.layouts.transposed import is_transposed_linear
from qexport.sources import deferred, flat, quantizers
from qexport.sources.attributes import Features
from qexport.sources.collect import Collector
from qexport.sources.layer import USE_FOLDED
from qexport.sources.live import LiveTensors, ParamTensors
from qexport.sources.placeholders import require_values
from qexport.sources.sharded import ShardedParam, walk_sharded
from qexport.sources.source import Part, ReadOptions, Source, Weight, whole
from qexport.sources.split import Split, split_weight
from qexport.sources.structure import Structure
from qexport.sources.tokenizer_files import tokenizer_files
from qexport.sources.transformers import config, sharded
from qexport.sources.transformers.architecture import extra_heads
from qexport.sources.transformers.joined import joined, layers_of
from qexport.sources.transformers.names import (
    CheckpointTensor,
    RowSpan,
    as_engines_read,
    as_linear,
    checkpoint_tensors,
    expert_tensors,
    module_renames,
)
from qexport.sources.transformers.sharded import LayerSplit
from qexport.sources.transformers.stacks import (
    ExpertStack,
    expert_layer,
    stack_of,
    why_not_by_expert,
)
from qexport.sources.walk import Param, QuantizerRef, join, was_conv1d
from qexport.sources.wrappers import autocast_dtype, unwrap
from qexport.wire.settings import UNCHECKED


def read(wrapped: nn.Module, request: ReadOptions) -> Source:
    model: Any = unwrap(wrapped)
    if getattr(model, "hf_quantizer", None) is not None:
        raise UnsupportedError(
            "The model was loaded from a quantized checkpoint, so it has no full-precision"
            " weights to export. Load it with qexport.load_dequantized."
        )
    flat.cast_buffers(wrapped)
    items, sharding = walk_sharded(wrapped)
    collector = Collector(request.absorb)
    heads = extra_heads(model)
    items = _without_heads(items, heads, collector)
    params = [item for item in items if isinstance(item, Param)]
    require_values(model, params)
    for param in params:
        _require_readable(param)
        collector.skip_extra_state(param.module, param.name.rpartition(".")[0])
    _require_placements(model, params)
    dtype, dtype_of = config.wire_dtypes(model, params, request.dtype or autocast_dtype(wrapped))
    whole_stacks = request.layout in PACKED and bool(PACKED[request.layout].stacks_of)
    # All stacks or none: engines' loaders read every expert after the first stack as a stack.
    per_expert = request.packs and any(stack_of(it) and it.changes(absorb=False) for it in params)
    tensors = checkpoint_tensors(model, params, request.known, per_expert and not whole_stacks)
    renames = module_renames(tensors)
    by_name = {each.name: each for each in params}
    ties, untied = _ties(model, by_name, request.absorb)

    entries = _in_model_order([item for item in items if item.name not in ties], tensors)
    for position, entry in enumerate(entries):
        collector.position = position
        if isinstance(entry, QuantizerRef):
            module = renames.get(entry.module_name, entry.module_name)
            collector.add_activation_quantizer(entry, join(module, entry.path))
        elif whole_stacks and (stack := _quantized_stack(entry)):
            _add_stack(collector, entry, stack, dtype_of(entry.params[0]))
        elif (turned := as_engines_read(model, entry)) is not entry:
            _add_transposed_stack(collector, model, turned, dtype_of(entry.params[0]))
        elif request.layout in PACKED and _is_packed_conv1d(model, entry):
            linear = as_linear(entry)
            _add_rows(
                collector, linear, RowSpan(None, 0, linear.shape[0]), dtype_of(entry.params[0])
            )
        elif (span := _as_rows(entry, request)) is not None:
            _add_rows(collector, entry, span, dtype_of(entry.params[0]))
        elif request.layout in PACKED and (layers := layers_of(model, entry)):
            _add_joined(collector, entry, layers, dtype_of(entry.params[0]))
        else:
            _add_rearranged(collector, model, entry, dtype_of(entry.params[0]))
    names = [entry.name for entry in entries if isinstance(entry, CheckpointTensor)]
    sharding.order = collector.order
    sharding.complete = functools.partial(sharded.require_all, names)

    def saved_name(name: str) -> str:
        module, _, leaf = name.rpartition(".")
        return join(renames.get(module, module), leaf)

    def declared() -> str:
        return repr([getattr(model.config, key, None) for key in (DECLARED, UNCHECKED)])

    def changed() -> bool:
        if structure.changed(wrapped) or declared() != declared_before:
            return True
        return _ties(model, by_name, request.absorb)[0] != ties

    structure, declared_before = Structure(wrapped), declared()
    return Source(
        config=config.engine_config(model, dtype, untied, without_heads=bool(heads)),
        dtype=dtype,
        device=lambda: params[0].device,
        weights=collector.weights,
        changed=changed,
        require_storage=ParamTensors(params).require_storage,
        activations=collector.activations,
        activation_quantizers=collector.activation_quantizers,
        split_inputs=tuple(collector.split_inputs),
        aliases={saved_name(name): saved_name(target) for name, target in ties.items()},
        skips=collector.skips,
        module_names={saved: own for own, saved in renames.items()},
        tokenizer_files=lambda: tokenizer_files(
            model.config, getattr(model, "generation_config", None)
        ),
        sharding=sharding if any(isinstance(each, ShardedParam) for each in params) else None,
        deferred=lambda: deferred.calibration_of(model),
        tensors=LiveTensors((each for each in params if each.name not in ties), [wrapped]),
    )


def _without_heads(
    items: list[Param | QuantizerRef], heads: dict[str, str], collector: Collector
) -> list[Param | QuantizerRef]:
    kept = []
    for item in items:
        if (reason := heads.get(item.name.partition(".")[0])) is None:
            kept.append(item)
        else:
            collector.skips[item.name] = reason
    return kept


def _in_model_order(
    items: list[Param | QuantizerRef], tensors: list[CheckpointTensor]
) -> list[CheckpointTensor | QuantizerRef]:
    """`items`, with each parameter replaced by the checkpoint's tensors that begin in it."""
    by_param: dict[Param, list[CheckpointTensor]] = {}
    for saved in tensors:
        by_param.setdefault(saved.params[0], []).append(saved)
    entries: list[CheckpointTensor | QuantizerRef] = []
    for item in items:
        entries += by_param.get(item, []) if isinstance(item, Param) else [item]
    return entries


def _as_rows(saved: CheckpointTensor, request: ReadOptions) -> RowSpan | None:
    """Its span, if it can be read as rows of one layer."""
    param, span = saved.params[0], saved.span
    if span is None or not param.shape:
        return None
    absorb, by_expert = request.absorb, param.stacked or (request.packs and bool(param.weight_refs))
    one_layer = not param.stacked if span.expert is None else by_expert
    # A sharded stack that no quantizer changes can be sliced anywhere, and need not be gathered.
    plain_shard = isinstance(param, ShardedParam) and not one_layer and not _differs(param, absorb)
    return span if one_layer or plain_shard else None


def _add_rows(
    collector: Collector, saved: CheckpointTensor, span: RowSpan, dtype: torch.dtype
) -> None:
    param = saved.params[0]
    if (found := _layer_split(saved, span)) is None:
        return
    expert, layer, split, _ = found
    collector.add(_rows_weight(saved, found, dtype, collector.absorb))
    if layer.weight_quantizer is not None:
        name = saved.quantizer_name(param.weight_refs[(expert or 0) if param.stacked else 0])
        collector.add_weight_quantizer(layer, split, name)
    if param.input_ref is not None:
        features = Features.of_input(layer, split) if param.is_linear and split.offset else None
        _add_input_quantizer(collector, saved, param, features)


def _is_packed_conv1d(model: Any, saved: CheckpointTensor) -> bool:
    param, family = saved.params[0], {"model_type": model.config.model_type}
    known = was_conv1d(param.module) and is_transposed_linear(saved.name, family)
    return known and param.changes(absorb=False)


def _add_transposed_stack(
    collector: Collector, model: nn.Module, saved: CheckpointTensor, dtype: torch.dtype
) -> None:
    """In 16 bits. Unless quantizers act on it, each rank sends its own experts, one at a time."""
    param, parts = saved.params[0], list[Part]()
    if _differs(param, collector.absorb):
        _add_rearranged(collector, model, saved, dtype)
        return
    for each in expert_tensors(saved, ExpertStack((param.attr,))):
        if each.span and (found := _layer_split(each, each.span)):
            for part in _rows_weight(each, found, dtype, collector.absorb).parts:
                start, shape = (each.span.expert or 0, *part.start[::-1]), (1, *part.shape[::-1])
                parts.append(Part(start, shape, functools.partial(_turned, part), None, part.needs))
    collector.add(Weight(saved.name, param.name, saved.shape, dtype, tuple(parts), param.kind))
    _add_input_quantizer(collector, saved, param, None)


def _turned(part: Part) -> Tensor:
    return part.read().mT[None]


def _quantized_stack(saved: CheckpointTensor) -> ExpertStack | None:
    param = saved.params[0]
    return stack_of(param) if saved.is_whole and param.changes(absorb=False) else None


def _add_stack(
    collector: Collector, saved: CheckpointTensor, stack: ExpertStack, dtype: torch.dtype
) -> None:
    """A stack that is packed whole: one matrix with the rows of each expert in turn."""
    param, experts = saved.params[0], []
    for each in expert_tensors(saved, stack._replace(projections=(param.attr,))):
        if each.span and (found := _layer_split(each, each.span)):
            experts.append((each.span.expert or 0, _rows_weight(each, found, dtype, absorb=False)))
    if not experts:
        return
    first = experts[0][1]
    (rows, cols), count = first.shape, param.shape[0]
    parts = tuple(
        dataclasses.replace(part, start=(expert * rows + part.start[0], part.start[1]))
        for expert, weight in experts
        for part in weight.parts
    )
    reason = first.unpackable_reason
    if len({it.scheme and it.scheme.plain() for _, it in experts}) > 1:
        reason = f"its experts are not quantized alike. {USE_FOLDED}"
    shape, stacked = (count * rows, cols), (count, rows, cols)
    collector.add(
        Weight(
            saved.name, param.name, shape, dtype, parts, param.kind, first.scheme, reason, stacked
        )
    )
    _add_input_quantizer(collector, saved, param, None)


def _add_joined(
    collector: Collector,
    saved: CheckpointTensor,
    layers: list[CheckpointTensor],
    dtype: torch.dtype,
) -> None:
    """Layers that are packed as one matrix. The first's input quantizer stands for all."""
    held = [(it, found) for it in layers if it.span and (found := _layer_split(it, it.span))]
    if not held:
        return
    weights = [(it.params[0], _rows_weight(it, at, dtype, collector.absorb)) for it, at in held]
    collector.add(joined(saved, weights))
    for each, found in held:
        name = saved.quantizer_name(each.params[0].weight_refs[0])
        collector.add_weight_quantizer(found.layer, found.split, name)
    _add_input_quantizer(collector, layers[0], layers[0].params[0], None)


def _layer_split(saved: CheckpointTensor, span: RowSpan) -> LayerSplit | None:
    param = saved.params[0]
    if isinstance(param, ShardedParam):
        return sharded.layer_split(param, span, saved.shape)
    expert, transposed = span.expert, span.transposed
    layer = param.layer() if expert is None else expert_layer(param, expert, transposed)
    return LayerSplit(expert, layer, Split.whole(saved.shape, span.first), transposed)


def _rows_weight(
    saved: CheckpointTensor, found: LayerSplit, dtype: torch.dtype, absorb: bool
) -> Weight:
    param = saved.params[0]
    is_linear = saved.name.endswith(".weight") and not isinstance(param.module, nn.Embedding)
    weight = split_weight(
        found.layer, found.split, saved.name, dtype, absorb, kind=param.kind, is_linear=is_linear
    )
    if found.expert is not None and (reason := why_not_by_expert(param)):
        return dataclasses.replace(weight, unpackable_reason=reason)
    if isinstance(param, ShardedParam):
        return sharded.with_local_parts(weight, param, found, absorb)
    return weight


def _add_rearranged(
    collector: Collector, model: nn.Module, saved: CheckpointTensor, dtype: torch.dtype
) -> None:
    """A tensor that is not rows of one layer, and so is computed from whole parameters."""
    weight = _rearranged(model, saved, dtype, collector.absorb)
    collector.add(sharded.with_gathers(weight, saved))
    for param in saved.params:
        for ref, layer in zip(param.weight_refs, param.layers(), strict=False):
            split = Split.whole(layer.shape)
            collector.add_weight_quantizer(layer, split, saved.quantizer_name(ref))
    for param in saved.params:
        _add_input_quantizer(collector, saved, param, None)


def _add_input_quantizer(
    collector: Collector, saved: CheckpointTensor, param: Param, features: Features | None
) -> None:
    if (ref := param.input_ref) is not None:
        name = saved.quantizer_name(ref)
        collector.add_activation_quantizer(ref, name, features, before_weight=param.is_linear)


def _rearranged(
    model: nn.Module, saved: CheckpointTensor, dtype: torch.dtype, absorb: bool
) -> Weight:
    param = saved.params[0]
    quantized = any(layer.quantized for each in saved.params for layer in each.layers())
    how = "keeps its experts stacked" if saved.is_whole else "stores it rearranged"
    weight = Weight(
        saved.name,
        " + ".join(each.name for each in saved.params),
        saved.shape,
        dtype,
        whole(saved.shape, functools.partial(_extract, model, saved, absorb)),
        param.kind,
        unpackable_reason=f"the model's checkpoint {how}. {USE_FOLDED}" if quantized else None,
    )
    if not (saved.is_whole and param.stacked):
        return weight
    # One part for each expert, so that the fused kernels apply and the stack is never copied.
    experts = [
        split_weight(layer, Split.whole(layer.shape), saved.name, dtype, absorb)
        for layer in param.layers()
    ]
    scheme = experts[0].scheme if len({each.scheme for each in experts}) == 1 else None
    parts = tuple(
        dataclasses.replace(each.parts[0], start=(index, 0, 0), shape=(1, *each.shape))
        for index, each in enumerate(experts)
    )
    return dataclasses.replace(weight, parts=parts, scheme=scheme)


def _extract(model: nn.Module, saved: CheckpointTensor, absorb: bool) -> Tensor:
    def values(param: Param) -> Tensor:
        found = [layer.values(absorb) for layer in param.layers()]
        return torch.stack(found) if param.stacked else found[0]

    param, span = saved.params[0], saved.span
    if span is not None and span.expert is not None and not _differs(param, absorb):
        matrix = param.tensor()[span.expert]
        return (matrix.mT if span.transposed else matrix)[span.first : span.last]
    return saved.extract(model, values)


def _require_readable(param: Param) -> None:
    matrix = param.attr == "weight" and isinstance(param.module, nn.Linear | nn.Embedding)
    if matrix and len(param.shape) != 2:
        raise UnsupportedError(
            f"{param.name} has the shape {list(param.shape)}: something that qexport does not"
            " know has partitioned it. Gather the model's weights before exporting."
        )
    fsdp1 = param.flat is not None and param.flat.trainer == "FSDP1"
    lost = fsdp1 and not param.adapted_first and fsdp1_hooks.skips_quantizer(param.module)
    if lost and param.changes(absorb=False):
        raise UnsupportedError(
            f"{param.name} has a quantizer that its forward pass skips, as ModelOpt's layers do"
            " under FSDP1 unless qexport has prepared them. Call qexport.recalibrate(model) before"
            " training, or quantize with qexport.quantize."
        )


def _require_placements(model: Any, params: list[Param]) -> None:
    """Older Transformers keep a rank's slices as plain tensors, which would pass for the whole."""
    placed = any(isinstance(each, ShardedParam) and each.shard.spec is not None for each in params)
    if (getattr(model, "_tp_size", None) or 1) > 1 and not placed:
        raise UnsupportedError(
            "This Transformers shards a model for tensor parallelism without DTensors, so qexport"
            " cannot place the shards. Load it without tp_plan and use parallelize_module or"
            " fully_shard, or upgrade to Transformers 5.27."
        )


def _differs(param: Param, absorb: bool) -> bool:
    """Whether the engine's tensor is something other than the trainer's own."""
    return bool(param.adapters) or param.changes(absorb)


def _ties(model: Any, by_name: dict[str, Param], absorb: bool) -> tuple[dict[str, str], bool]:
    """The tensors that the engine can tie to another, and whether the config must be untied."""
    declared = getattr(model, "all_tied_weights_keys", None) or {}
    ties = {name: target for name, target in declared.items() if target in by_name}
    for name, target in ties.items():
        head, table = by_name.get(name), by_name[target]
        if head is None:
            continue
        shared = head.slots[head.attr] is table.slots[table.attr]
        scaled = head.input_ref is not None and quantizers.changes_values(head.input_ref.quantizer)
        if not shared or scaled or _differs(head, absorb) or _differs(table, absorb):
            return {}, True
    return ties, False
