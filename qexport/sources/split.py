"""A layer that holds some rows or columns of a checkpoint's tensor, as under tensor parallelism.

One index map, a `Split`, places the weight, its bias and its quantizers' attributes alike.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from qexport.errors import UnsupportedError
from qexport.formats import FORMATS, WHOLE, Scheme
from qexport.sources import layer as layers
from qexport.sources import quantizers
from qexport.sources.layer import USE_FOLDED, LayerWeight
from qexport.sources.quantizers import AMAX, LOW_RANK_A, LOW_RANK_B, PRE_QUANT_SCALE, Quantizer
from qexport.sources.source import Kind, Part, Weight
from qexport.wire.plan import Activation


class Run(NamedTuple):
    """`length` rows, which begin at `local` in the layer and at `whole` in the tensor."""

    local: int
    whole: int
    length: int


@dataclass(frozen=True, slots=True)
class Split:
    """Where a layer's rows lie in a tensor of `shape`. Along its other axes the layer is one box.

    Attributes:
        offset: Where the layer begins along the other axes.
        shared: Whether other layers, with quantizers of their own, hold further rows, and columns.
        grain: Every edge of a run, in any of those layers or in the tensor, is a multiple of these
            rows and columns. 0 where there is no edge.
    """

    shape: tuple[int, ...]
    runs: tuple[Run, ...]
    offset: tuple[int, ...]
    shared: tuple[bool, bool] = (False, False)
    alignment: tuple[int, int] = (0, 0)


def row_alignment(runs: Iterable[Run], layer_rows: int, rows: int) -> int:
    edges = []
    for local, whole, length in runs:
        edges += [local, whole]
        if local + length != layer_rows or whole + length != rows:
            edges.append(length)
    return math.gcd(*edges)


class LastResult:
    """Keeps one result while the parts that are cut from it are read."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._key: object = None
        self._value: Tensor | None = None
        self._left = 0

    def get(self, key: object, compute: Callable[[], Tensor], uses: int) -> Tensor:
        if self._key is not key or self._value is None:
            self.forget()
            self._value, self._key, self._left = compute(), key, uses
        value, self._left = self._value, self._left - 1
        if not self._left:
            self.forget()
        return value


def split_weight(
    layer: LayerWeight,
    split: Split,
    name: str,
    dtype: torch.dtype,
    absorb: bool,
    kind: Kind = "parameter",
    values: Callable[[], Tensor] | None = None,
) -> Weight:
    """The tensor `name`, with the parts that the layer holds.

    Args:
        values: Gives `layer.values(absorb)`, if the caller keeps that from one part to the next.
    """
    found = [layers.rows_of(layer, run.local, run.local + run.length, absorb) for run in split.runs]
    if not (layer.quantized or layer.added is not None or (absorb and layer.absorbs())):
        values = layer.master
    parts = []
    for run, (part, _, _) in zip(split.runs, found, strict=True):
        read = part.read if values is None else functools.partial(_rows, values, layer, run)
        parts.append(dataclasses.replace(part, start=(run.whole, *split.offset), read=read))
    obstacles = [each.unpackable_reason for each in found if each.unpackable_reason]
    scheme = found[0].scheme if found and not obstacles else None
    unpackable_reason = None
    if layer.quantized:
        whole = layers.rows_of(layer, 0, layer.shape[0], absorb)
        if whole.scheme is not None:
            unpackable_reason = _obstacle(whole.scheme, split, layer.origin)
        unpackable_reason = (
            whole.unpackable_reason or unpackable_reason or next(iter(obstacles), None)
        )
        scheme = scheme if found else whole.scheme
    return Weight(
        name, layer.origin, split.shape, dtype, tuple(parts), kind, scheme, unpackable_reason
    )


def split_attributes(
    layer: LayerWeight, split: Split, name: str
) -> tuple[list[Weight], dict[str, str]]:
    """The attributes of the weight quantizer that the engine calls `name`, and those left out."""
    found, skips = [], {}
    if layer.weight_quantizer is not None and quantizers.is_real(layer.weight_quantizer):
        raise UnsupportedError(
            f"{layer.origin} was compressed by mtq.compress, so it has no full-precision weight"
            " to export. Export the model without compressing it."
        )
    for attribute in layers.weight_attributes(layer, name):
        if split.shape == layer.shape and split.runs == ((0, 0, split.shape[0]),):
            found.append(attribute)
        elif placed := _place(attribute, attribute.name.removeprefix(f"{name}."), layer, split):
            found.append(placed)
        elif attribute.kind == "baked":
            skips[attribute.name] = "folded into the weight; its blocks straddle the trainer's cuts"
        else:
            raise UnsupportedError(
                f"{attribute.origin} cannot be divided as its weight is. Use keep_attrs=False."
            )
    return found, skips


def split_activation(
    quantizer: Quantizer, name: str, origin: str, width: int, columns: tuple[int, int]
) -> tuple[Activation | None, list[Weight]]:
    """A quantizer that sees `width` features. `columns`: the first of them, and how many exist."""
    activation, attributes = layers.activation_attributes(quantizer, name, origin)
    first, total = columns
    for index, attribute in enumerate(attributes):
        if width == total or math.prod(attribute.shape) == 1:
            continue
        if attribute.shape[-1] != width:
            raise UnsupportedError(
                f"{attribute.origin} has the shape {list(attribute.shape)}, which cannot be joined"
                " across this layer's shards. Give the quantizer one range, or a dynamic one."
            )
        lead = attribute.shape[:-1]
        part = dataclasses.replace(attribute.parts[0], start=(*(0 for _ in lead), first))
        attributes[index] = dataclasses.replace(attribute, shape=(*lead, total), parts=(part,))
    return activation, attributes


def _rows(values: Callable[[], Tensor], layer: LayerWeight, run: Run) -> Tensor:
    rows = values()[run.local : run.local + run.length]
    return rows.to(layer.dtype) if values is layer.master else rows


def _obstacle(scheme: Scheme, split: Split, origin: str) -> str | None:
    """Why one grid of scales over the whole tensor cannot hold what the shards' quantizers do."""
    for axis, what in enumerate(("rows", "columns")):
        size, alignment = scheme.block[axis], split.alignment[axis]
        if size != WHOLE and alignment % size:
            fits = [str(n) for n in (8, 16, 32, 64, 128, 256) if alignment % n == 0] or [
                str(alignment)
            ]
            return (
                f"the trainer cuts {origin} at multiples of {alignment} {what}, inside its blocks of"
                f" {size}. Blocks of {' or '.join(fits)} {what} would work, as would a parallelism"
                f" that cuts at multiples of {size}. Or e{USE_FOLDED[1:]}"
            )
        spans = size == WHOLE or FORMATS[scheme.format].has_global_scale
        if spans and split.shared[axis] and scheme.dynamic:
            return (
                f"each shard of {origin} measures a range of its own, and the layout has one scale"
                f" for them all. Give it a stored range, or e{USE_FOLDED[1:]}"
            )
    if split.alignment[1] % 8 and FORMATS[scheme.format].bits == 4:
        return (
            f"its shards are {split.alignment[1]} columns wide, not a multiple of 8. {USE_FOLDED}"
        )
    return None


def _place(attribute: Weight, attr: str, layer: LayerWeight, split: Split) -> Weight | None:
    """The attribute as one quantizer on the whole tensor would hold it, if one could."""
    read, count = attribute.parts[0].read, math.prod(attribute.shape)
    if len(layer.shape) != 2:
        return attribute if count == 1 else None
    block, depth = _coverage(attr, attribute.shape, layer)
    if block == (WHOLE, WHOLE):
        return attribute if count == 1 else None
    tiles = Scheme("", block)
    down, across = tiles.grid(*layer.shape)
    unaligned = any(
        size and alignment % size for size, alignment in zip(block, split.alignment, strict=True)
    )
    if unaligned or count != down * across * depth:
        return None
    if attr == LOW_RANK_A:
        down, grid = depth, (depth, split.shape[1])
    elif attr == LOW_RANK_B:
        across, grid = depth, (split.shape[0], depth)
    else:
        grid = tiles.grid(*split.shape)
    (height, width), left = block, split.offset[0]

    def part(first: int, length: int, top: int) -> Part:
        def strips() -> Tensor:
            return read().reshape(down, across)[first : first + length]

        return Part((top, left // width if width else 0), (length, across), strips)

    parts = [part(0, down, 0)] if split.runs else []
    if height:
        parts = [part(a // height, -(-n // height), b // height) for a, b, n in split.runs]
    wire = _stored_shape(attr, attribute.shape, block, grid)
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


def _stored_shape(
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
