"""This rank's parts of a checkpoint's tensor, when its parameter is sharded.

A rank encodes its own shard wherever qexport's formats can. What only the trainer's quantizer can
compute, on the unsharded tensor, is marked to be gathered first.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

from qexport.errors import InputError, UnsupportedError
from qexport.sources.dtensor import LocalBox
from qexport.sources.flat_parts import flat_parts
from qexport.sources.layer import LayerWeight
from qexport.sources.shard_parts import local_parts
from qexport.sources.sharded import ShardedParam
from qexport.sources.source import Source, Weight
from qexport.sources.split import Run, Split, row_alignment
from qexport.sources.transformers.names import CheckpointTensor, RowSpan
from qexport.sources.transformers.stacks import expert_layer


class LayerSplit(NamedTuple):
    """A layer of a parameter, and which of a checkpoint's tensor it holds.

    Attributes:
        expert: Its index among this rank's experts, if the parameter is a stack.
        transposed: The layer is the transpose of what the parameter stores.
    """

    expert: int | None
    layer: LayerWeight
    split: Split
    transposed: bool = False


def layer_split(param: ShardedParam, span: RowSpan, shape: tuple[int, ...]) -> LayerSplit | None:
    """What this rank's unsharded tensor has of `span`, a tensor of `shape`. `None` if nothing."""
    expert, runs = None, param.shard.runs
    if span.expert is not None:
        experts = _overlap(runs[0], span.expert, span.expert + 1)
        if not experts:
            return None
        expert, runs = experts[0].local, runs[:0:-1] if span.transposed else runs[1:]
    if any(len(each) > 1 for each in runs[1:]):
        raise UnsupportedError(
            f"{param.name} is sharded in interleaved columns, which qexport cannot place. Shard"
            " it by rows, or in one run of columns for each rank."
        )
    rows = _overlap(runs[0], span.first, span.last)
    if not rows or not all(runs):
        return None
    if expert is None and not param.stacked:
        layer = param.layer()
    elif expert is not None and (param.stacked or param.weight_refs):
        layer = expert_layer(param, expert, span.transposed)
    else:
        master = functools.partial(param.unsharded, expert)
        layer = LayerWeight(param.name, param.shard.shape_of(expert), param.dtype, master)
        layer = layer.swapped() if span.transposed else layer
    local_shape, height = layer.shape, span.last - span.first
    offset = tuple(each[0].whole for each in runs[1:])
    shared = (sum(run.length for run in rows) < height, local_shape[1:] != shape[1:])
    columns = row_alignment(runs[1], local_shape[1], shape[1]) if len(local_shape) == 2 else 0
    alignment = (row_alignment(rows, local_shape[0], height), columns)
    return LayerSplit(expert, layer, Split(shape, rows, offset, shared, alignment), span.transposed)


def with_local_parts(weight: Weight, param: ShardedParam, of: LayerSplit, absorb: bool) -> Weight:
    """Narrow the weight's parts to this rank's FSDP shard, or else mark them to be gathered."""
    expert, layer, split, transposed = of
    shard, key, sharding = param.shard, param.shard.key(expert), param.sharding
    if param.factors:
        parts = None
    elif shard.flat is None:
        box = _swapped(shard.box(expert)) if transposed else shard.box(expert)
        parts = local_parts(weight, layer, split, box, absorb, sharding, key)
    elif transposed and 0 < shard.box(expert).shape[0] < math.prod(layer.shape):
        parts = None  # a run of the flattened matrix is no whole rows of its transpose
    else:
        parts = flat_parts(weight, layer, split, shard.flat.expert(expert), absorb, sharding, key)
    if parts is None:
        return _needing(weight, param.request_gather(expert))
    return dataclasses.replace(weight, parts=parts)


def with_gathers(weight: Weight, saved: CheckpointTensor) -> Weight:
    """Mark a weight that is computed from whole parameters, so that sharded ones are gathered."""
    needs: list[str] = []
    for param in saved.params:
        if not isinstance(param, ShardedParam):
            continue
        if param.shard.unsharded_shape != param.shape:
            raise UnsupportedError(
                f"{param.name} is under tensor or expert parallelism, and the model's checkpoint"
                " stores it stacked or rearranged. Shard it with FSDP2 alone."
            )
        experts = range(param.shape[0]) if param.stacked else [None]
        for expert in experts:
            needs += param.request_gather(expert)
    return _needing(weight, tuple(dict.fromkeys(needs)))


def require_all(names: list[str], source: Source) -> Source:
    found = {weight.name for weight in source.weights}
    if missing := next((name for name in names if name not in found), None):
        raise InputError(f"No rank holds {missing}. Pass a `group` with all of the model's ranks.")
    return source


def _overlap(runs: tuple[Run, ...], first: int, last: int) -> tuple[Run, ...]:
    """The runs' share of the indices from `first` to `last`, with `whole` counted from `first`."""
    found = []
    for run in runs:
        low, high = max(run.whole, first), min(run.whole + run.length, last)
        if low < high:
            found.append(Run(run.local + low - run.whole, low - first, high - low))
    return tuple(found)


def _swapped(box: LocalBox) -> LocalBox:
    return LocalBox(box.start[::-1], box.shape[::-1], lambda: box.read().mT)


def _needing(weight: Weight, needs: tuple[str, ...]) -> Weight:
    parts = tuple(dataclasses.replace(part, needs=needs) for part in weight.parts)
    return dataclasses.replace(weight, parts=parts)
