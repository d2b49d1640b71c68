"""Makes a `Weight` of each of a checkpoint's tensors, with its quantizers' attributes."""

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor, nn

from qexport.layouts import PACKED
from qexport.layouts.transposed import is_transposed_linear
from qexport.sources.attributes import Features
from qexport.sources.collect import Collector
from qexport.sources.layer import USE_FOLDED
from qexport.sources.sharded import ShardedParam
from qexport.sources.source import Part, ReadOptions, Weight, whole
from qexport.sources.split import Split, split_weight
from qexport.sources.transformers import sharded
from qexport.sources.transformers.joined import joined, layers_of
from qexport.sources.transformers.names import (
    CheckpointTensor,
    RowSpan,
    as_engines_read,
    as_linear,
    expert_tensors,
)
from qexport.sources.transformers.sharded import LayerSplit
from qexport.sources.transformers.stacks import (
    ExpertStack,
    expert_layer,
    stack_of,
    why_not_by_expert,
)
from qexport.sources.walk import Param, was_conv1d


def packs_stacks(request: ReadOptions) -> bool:
    return request.layout in PACKED and bool(PACKED[request.layout].stacks_of)


def add_tensor(
    collector: Collector,
    model: nn.Module,
    saved: CheckpointTensor,
    request: ReadOptions,
    dtype: torch.dtype,
) -> None:
    packs = request.layout in PACKED
    if packs and _is_packed_conv1d(model, saved):
        saved = as_linear(saved)
    if packs_stacks(request) and (stack := _quantized_stack(saved)):
        _add_stack(collector, saved, stack, dtype)
    elif (turned := as_engines_read(model, saved)) is not saved:
        _add_transposed_stack(collector, model, turned, dtype)
    elif (span := _as_rows(saved, request)) is not None:
        _add_rows(collector, saved, span, dtype)
    elif packs and (layers := layers_of(model, saved)):
        _add_joined(collector, saved, layers, dtype)
    else:
        _add_rearranged(collector, model, saved, dtype)


def _as_rows(saved: CheckpointTensor, request: ReadOptions) -> RowSpan | None:
    """Its span, if it can be read as rows of one layer."""
    param, span = saved.params[0], saved.span
    if span is None or not param.shape:
        return None
    absorb, by_expert = request.absorb, param.stacked or (request.packs and bool(param.weight_refs))
    one_layer = not param.stacked if span.expert is None else by_expert
    # A sharded stack that no quantizer changes can be sliced anywhere, and need not be gathered.
    plain_shard = isinstance(param, ShardedParam) and not one_layer and not differs(param, absorb)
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
    if differs(param, collector.absorb):
        _add_rearranged(collector, model, saved, dtype)
        return
    for expert, weight in _held_experts(saved, False, dtype):
        for part in weight.parts:
            start, shape = (expert, *part.start[::-1]), (1, *part.shape[::-1])
            parts.append(Part(start, shape, functools.partial(_turned, part), None, part.needs))
    collector.add(Weight(saved.name, param.name, saved.shape, dtype, tuple(parts), param.kind))
    _add_input_quantizer(collector, saved, param, None)


def _held_experts(
    saved: CheckpointTensor, transposed: bool, dtype: torch.dtype
) -> list[tuple[int, Weight]]:
    """Each expert of a stack that this rank's quantizers see, as one matrix, with its number."""
    matrices = expert_tensors(saved, ExpertStack((saved.params[0].attr,), transposed))
    return [
        (expert, _rows_weight(each, found, dtype, absorb=False))
        for expert, each in enumerate(matrices)
        if each.span and (found := _layer_split(each, each.span))
    ]


def _turned(part: Part) -> Tensor:
    return part.read().mT[None]


def _quantized_stack(saved: CheckpointTensor) -> ExpertStack | None:
    param = saved.params[0]
    return stack_of(param) if saved.is_whole and param.changes(absorb=False) else None


def _add_stack(
    collector: Collector, saved: CheckpointTensor, stack: ExpertStack, dtype: torch.dtype
) -> None:
    """A stack that is packed whole: one matrix with the rows of each expert in turn."""
    param, experts = saved.params[0], _held_experts(saved, stack.transposed, dtype)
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
    if span is not None and span.expert is not None and not differs(param, absorb):
        matrix = param.tensor()[span.expert]
        return (matrix.mT if span.transposed else matrix)[span.first : span.last]
    return saved.extract(model, values)


def differs(param: Param, absorb: bool) -> bool:
    """Whether the engine's tensor is something other than the trainer's own."""
    return bool(param.adapters) or param.changes(absorb)
