"""A quantizer's tensors (amax, pre-quant scale, low-rank factors) as weights of an export.

Each is split as the weight that it belongs to, so that the ranks' parts join into the tensor that
one quantizer on the whole weight would hold.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from qexport.errors import UnsupportedError
from qexport.formats import WHOLE, Scheme
from qexport.sources import quantizers
from qexport.sources.layer import LayerWeight
from qexport.sources.quantizers import AMAX, LOW_RANK_A, LOW_RANK_B, PRE_QUANT_SCALE, Quantizer
from qexport.sources.source import Kind, Part, Weight, whole
from qexport.sources.split import Run, Split


class Features(NamedTuple):
    """An activation quantizer sees `width` of the `total` features, starting at `first`."""

    first: int
    width: int
    total: int

    @classmethod
    def of_input(cls, layer: LayerWeight, split: Split) -> "Features":
        return cls(split.offset[-1], layer.shape[-1], split.shape[-1])


UNKNOWN_FEATURES = Features(0, 0, 1)
"""For a quantizer that may see any slice of the features, so that only scalars can be sent."""


def weight_attributes(
    layer: LayerWeight, split: Split, name: str
) -> tuple[list[Weight], dict[str, str]]:
    """The tensors of the weight quantizer that the engine calls `name`, and those skipped."""
    found, skips = [], {}
    is_whole = split.is_all_of(layer)
    for attr in _names(layer.weight_quantizer):
        read = _reader(layer.weight_quantizer, attr)
        if not (is_whole or split.distributed) and attr.endswith((AMAX, LOW_RANK_B)):
            read = _rows_reader(read, layer, split.runs[0])
        kind: Kind = "attr" if attr in (LOW_RANK_A, LOW_RANK_B) else "baked"
        attribute = _attribute(f"{name}.{attr}", f"{layer.origin}:{attr}", read, kind)
        if is_whole or not split.distributed:
            found.append(attribute)
        elif shard := _as_shard(attribute, attr, layer, split):
            found.append(shard)
        elif kind == "baked":
            skips[attribute.name] = "folded into the weight; its blocks straddle the shards"
        else:
            raise UnsupportedError(
                f"{attribute.origin} cannot be divided as its weight is. Use keep_attrs=False."
            )
    return found, skips


def activation_attributes(
    quantizer: Quantizer, name: str, origin: str, features: Features | None
) -> list[Weight]:
    """The tensors of the activation quantizer that the engine calls `name`.

    Args:
        features: Those that it sees on this rank. `None` if it sees them all.
    """
    active = quantizers.is_active(quantizer)
    found = [
        _attribute(f"{name}.{attr}", f"{origin}.{attr}", _reader(quantizer, attr), "attr")
        for attr in _names(quantizer)
        if active or attr.endswith(PRE_QUANT_SCALE)
    ]
    if features is None or features.width == features.total:
        return found
    return [_as_feature_shard(attribute, features) for attribute in found]


def _names(quantizer: Quantizer) -> list[str]:
    names = quantizers.attribute_names(quantizer)
    if quantizers.stages(quantizer)[0] is not quantizer:
        return names
    # A constant amax is no buffer, and a dynamic quantizer may keep a stale one.
    others = [name for name in names if name != AMAX]
    has_none = quantizers.stored_amax(quantizer) is None or quantizers.has_stored_scales(quantizer)
    return others if has_none else [AMAX, *others]


def _reader(quantizer: Quantizer, attr: str) -> Callable[[], Tensor]:
    def read() -> Tensor:
        if attr == AMAX:
            value = quantizers.stored_amax(quantizer)
        else:
            value = quantizers.attribute(quantizer, attr)
        if value is None:
            raise UnsupportedError(f"A quantizer lost its {attr} during the export. Export again.")
        return value

    return read


def _rows_reader(read: Callable[[], Tensor], layer: LayerWeight, run: Run) -> Callable[[], Tensor]:
    """Slice an attribute whose first axis follows the layer's rows. Any other stays whole."""
    value, rows = read(), layer.shape[0]
    first, last = run.local, run.local + run.length
    count = value.shape[0] if value.ndim > 1 else 1
    if count == 1 or first * count % rows or last * count % rows:
        return read
    return lambda: read()[first * count // rows : last * count // rows]


def _attribute(name: str, origin: str, read: Callable[[], Tensor], kind: Kind) -> Weight:
    value = read()
    shape = tuple(value.shape)
    # Recalibration may store an amax in another dtype, and fp32 holds them all.
    dtype = torch.float32 if name.endswith(AMAX) else value.dtype
    return Weight(name, origin, shape, dtype, whole(shape, read), kind)


def _as_feature_shard(attribute: Weight, features: Features) -> Weight:
    if math.prod(attribute.shape) == 1:
        return attribute
    *lead, width = attribute.shape
    if width != features.width:
        raise UnsupportedError(
            f"{attribute.origin} has the shape {list(attribute.shape)}, which cannot be joined"
            " across this layer's shards. Give the quantizer a per-tensor amax, or a dynamic one."
        )
    part = dataclasses.replace(attribute.parts[0], start=(*[0] * len(lead), features.first))
    return dataclasses.replace(attribute, shape=(*lead, features.total), parts=(part,))


def _as_shard(attribute: Weight, attr: str, layer: LayerWeight, split: Split) -> Weight | None:
    """This rank's parts of the attribute of the whole tensor. `None` if blocks straddle shards."""
    read, count = attribute.parts[0].read, math.prod(attribute.shape)
    if len(layer.shape) != 2:
        return attribute if count == 1 else None
    block, depth = _coverage(attr, attribute.shape, layer)
    if block == (WHOLE, WHOLE):
        return attribute if count == 1 else None
    tiles = Scheme("", block)
    down, across = tiles.grid(*layer.shape)
    sizes = zip(block, split.alignment, strict=True)
    if (
        any(size and alignment % size for size, alignment in sizes)
        or count != down * across * depth
    ):
        return None
    if attr == LOW_RANK_A:
        down, grid = depth, (depth, split.shape[1])
    elif attr == LOW_RANK_B:
        across, grid = depth, (split.shape[0], depth)
    else:
        grid = tiles.grid(*split.shape)
    height, width = block
    left = split.offset[0] // width if width else 0

    def part(local: int, top: int, length: int) -> Part:
        def block_rows() -> Tensor:
            return read().reshape(down, across)[local : local + length]

        return Part((top, left), (length, across), block_rows)

    if height:
        parts = [
            part(run.local // height, run.whole // height, -(-run.length // height))
            for run in split.runs
        ]
    else:
        parts = [part(0, 0, down)] if split.runs else []
    wire = _modelopt_shape(attr, attribute.shape, block, grid)
    return dataclasses.replace(
        attribute, shape=grid, parts=tuple(parts), wire_shape=None if wire == grid else wire
    )


def _coverage(attr: str, shape: tuple[int, ...], layer: LayerWeight) -> tuple[tuple[int, int], int]:
    """The rows and columns of the weight that one entry covers, and the numbers in an entry."""
    if attr in (LOW_RANK_A, LOW_RANK_B):
        return ((WHOLE, 1), shape[0]) if attr == LOW_RANK_A else ((1, WHOLE), shape[1])
    if attr.endswith(PRE_QUANT_SCALE):
        return (WHOLE, 1), 1
    index, _, leaf = attr.rpartition(".")
    stage = quantizers.stages(layer.weight_quantizer)[int(index or 0)]
    blocks = stage.block_sizes or {}
    sizes = {axis % 2: size for axis, size in blocks.items() if isinstance(axis, int) and size}
    if leaf == AMAX and sizes and blocks.get("type") != "dynamic":
        return (sizes.get(0, 1), sizes.get(1, 1)), 1
    rows, cols = layer.shape
    by_shape = {(rows, 1): (1, WHOLE), (1, cols): (WHOLE, 1)}
    return by_shape.get(shape, (WHOLE, WHOLE)), 1  # type: ignore[arg-type]


def _modelopt_shape(
    attr: str, local: tuple[int, ...], block: tuple[int, int], grid: tuple[int, int]
) -> tuple[int, ...]:
    """The shape that ModelOpt gives a grid of entries."""
    down, across = grid
    if attr.endswith(PRE_QUANT_SCALE):
        return (*local[:-1], across)
    if WHOLE in block:
        return grid
    if down * across == 1:
        return ()
    return (down * across, 1) if block[0] == 1 else (down, 1, across, 1)
