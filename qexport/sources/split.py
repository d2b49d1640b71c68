"""Which rows and columns of a checkpoint's tensor a layer holds, and the parts that they give.

A fused layer holds several of the checkpoint's tensors, and a tensor-parallel rank holds a slice of
each. An unsharded, unfused layer is the split that covers everything.
"""

import functools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from qexport.formats import FORMATS, WHOLE, Scheme
from qexport.kernels.batch import tensor_amax
from qexport.sources import quantizers
from qexport.sources.extensions import reference_of, scheme_by_device
from qexport.sources.layer import EXPORT_FOLDED, USE_FOLDED, LayerWeight
from qexport.sources.source import Cast, Kind, Part, Unquantized, Weight

_NOT_LINEAR = f"engines pack linear layers only. {USE_FOLDED}, or leave it unquantized"


class Run(NamedTuple):
    """`length` consecutive rows, from row `local` of the layer and row `whole` of the tensor."""

    local: int
    whole: int
    length: int


@dataclass(frozen=True, slots=True)
class Split:
    """Where a layer's rows lie in a checkpoint's tensor of `shape`.

    Attributes:
        offset: Where the layer begins along the other axes, in each of which it is one slice.
        shared: Whether other ranks, with quantizers of their own, hold further rows, and columns.
        alignment: Every boundary of a run, on any of those ranks or in the tensor, is a multiple of
            these rows and columns. 0 where there is no boundary between shards.
        distributed: Whether the trainer may have spread the layer over several ranks.
    """

    shape: tuple[int, ...]
    runs: tuple[Run, ...]
    offset: tuple[int, ...]
    shared: tuple[bool, bool] = (False, False)
    alignment: tuple[int, int] = (0, 0)
    distributed: bool = True

    @classmethod
    def whole(cls, shape: tuple[int, ...], first_row: int = 0) -> "Split":
        """All of a tensor of `shape`, which begins at `first_row` of the layer."""
        return cls(
            shape, (Run(first_row, 0, shape[0]),), (0,) * (len(shape) - 1), distributed=False
        )

    def is_all_of(self, layer: LayerWeight) -> bool:
        """Whether the layer and the tensor are one and the same."""
        return self.shape == layer.shape and self.runs == ((0, 0, self.shape[0]),)


def row_alignment(runs: Iterable[Run], layer_rows: int, rows: int) -> int:
    """The greatest common divisor of the runs' boundaries, apart from the end of both tensors."""
    edges = []
    for local, whole, length in runs:
        edges += [local, whole]
        if local + length != layer_rows or whole + length != rows:
            edges.append(length)
    return math.gcd(*edges)


def split_weight(
    layer: LayerWeight,
    split: Split,
    name: str,
    dtype: torch.dtype,
    absorb: bool,
    *,
    kind: Kind = "parameter",
    is_linear: bool = True,
    values: Callable[[], Tensor] | None = None,
) -> Weight:
    """The checkpoint's tensor `name`, with one part for each run.

    Args:
        is_linear: Whether the engine runs it as a linear layer, and so could pack it.
        values: A cached `layer.values(absorb)`, so that the runs of a layer share one result.
    """
    scheme, reason = _packing(layer, split, absorb) if layer.quantized else (None, None)
    if scheme is not None and not is_linear:
        reason = _NOT_LINEAR
    plain = scheme is None and layer.is_plain(absorb)
    values = values or functools.partial(layer.values, absorb)

    def reader(run: Run) -> Callable[[], Tensor]:
        if plain:
            return Cast(functools.partial(_rows, layer.master, run), layer.dtype)
        return functools.partial(_rows, values, run)

    parts = tuple(
        Part(
            (run.whole, *split.offset),
            (run.length, *layer.shape[1:]),
            reader(run),
            None if scheme is None else _unquantized(layer, scheme, run),
        )
        for run in split.runs
    )
    return Weight(name, layer.origin, split.shape, dtype, parts, kind, scheme, reason)


def _rows(values: Callable[[], Tensor], run: Run) -> Tensor:
    return values()[run.local : run.local + run.length]


def _packing(layer: LayerWeight, split: Split, absorb: bool) -> tuple[Scheme | None, str | None]:
    """The `scheme` and `unpackable_reason` of the weight that a quantized layer gives."""
    scheme = layer.scheme(absorb)
    if isinstance(scheme, str):
        return None, scheme
    scheme = scheme.at_row(split.runs[0].local if split.runs else 0)
    inside_block = _ends_inside_block(layer, scheme, split)
    return (None if inside_block else scheme), _shards_misfit(layer, scheme, split) or inside_block


def _ends_inside_block(layer: LayerWeight, scheme: Scheme, split: Split) -> str | None:
    """Why a run cannot be encoded without the rows beside it, if it cannot."""
    if scheme.granularity == "tensor":
        return None
    height = scheme.block_in(*layer.shape)[0]
    for run in split.runs:
        for row in (run.local, run.local + run.length):
            if row % height and row != layer.shape[0]:
                return (
                    f"it begins or ends at row {row} of {layer.origin}, inside a block of {height}"
                    f" rows. {USE_FOLDED}, or use blocks whose height divides {row}"
                )
    return None


def _shards_misfit(layer: LayerWeight, scheme: Scheme, split: Split) -> str | None:
    """Why the shards' scales do not form one grid over the whole tensor, if they do not."""
    number = FORMATS[scheme.format]
    for axis, what in enumerate(("rows", "columns")):
        size, alignment = scheme.block[axis], split.alignment[axis]
        if size != WHOLE and alignment % size:
            fits = [n for n in (8, 16, 32, 64, 128, 256) if alignment % n == 0] or [alignment]
            return (
                f"the trainer splits {layer.origin} at multiples of {alignment} {what}, inside its"
                f" blocks of {size}. Blocks of {' or '.join(map(str, fits))} {what} would work, as"
                f" would a parallelism that splits at multiples of {size}. Or {EXPORT_FOLDED}"
            )
        spans_axis = size == WHOLE or number.has_global_scale
        if spans_axis and split.shared[axis] and scheme.dynamic:
            return (
                f"each shard of {layer.origin} measures an amax of its own, and the layout has one"
                f" scale for them all. Give it a static amax, or {EXPORT_FOLDED}"
            )
    if split.alignment[1] % 8 and number.bits == 4:
        return (
            f"its shards are {split.alignment[1]} columns wide, not a multiple of 8. {USE_FOLDED}"
        )
    return None


def _unquantized(layer: LayerWeight, scheme: Scheme, run: Run) -> Unquantized:
    stored_amax = functools.partial(quantizers.stored_amax, layer.weight_quantizer)
    reference = reference_of(layer, scheme)
    scheme_on = scheme_by_device(layer, scheme)
    if run.length == layer.shape[0]:
        return Unquantized(layer.master, stored_amax, layer.dtype, reference, scheme_on)
    spans_layer = scheme.block[0] == WHOLE or FORMATS[scheme.format].has_global_scale
    height, down = scheme.block_in(*layer.shape)[0], scheme.grid(*layer.shape)[0]
    block_rows = slice(run.local // height, -(-(run.local + run.length) // height))

    def amax() -> Tensor | None:
        stored = stored_amax()
        if stored is None:
            return tensor_amax(layer.master(), layer.dtype) if spans_layer else None
        return stored if stored.numel() == 1 else stored.reshape(down, -1)[block_rows]

    matrix = functools.partial(_rows, layer.master, run)
    return Unquantized(matrix, amax, layer.dtype, reference, scheme_on)
