"""Encodes an FSDP2 shard by itself, although the trainer's quantizer sees it with all the others.

A shard may begin inside a block. Those first rows are a part of their own, under that block's
range, so that every part's corner is either a block's corner or inside its only block.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qexport.formats import FORMATS, WHOLE, Scheme
from qexport.kernels.batch import tensor_amax
from qexport.sources import quantizers
from qexport.sources.dtensor import Box
from qexport.sources.layer import LayerWeight
from qexport.sources.source import DynamicAmax, Part, Unquantized, Weight
from qexport.sources.split import Split


class LocalBox(NamedTuple):
    """The box of a layer that is on this rank, and its storage."""

    box: Box
    local: Callable[[], Tensor]


def local_parts(
    weight: Weight,
    layer: LayerWeight,
    split: Split,
    held: LocalBox,
    absorb: bool,
    peaks: dict[str, DynamicAmax],
    key: str,
) -> tuple[Part, ...] | None:
    """The parts of `weight` in the held box, or `None` if they need the rest of the layer.

    Args:
        peaks: Gains an entry under `key` if the shards must first agree on dynamic ranges.
    """
    (start, shape), scheme = held.box, weight.scheme
    if shape == layer.shape:
        return weight.parts
    if 0 in shape:
        return ()
    plain = not (layer.quantized or (absorb and layer.absorbs()))
    if not plain and (scheme is None or not _columns_fit(scheme, shape[1], layer.shape[1])):
        return None
    if scheme is not None and scheme.dynamic and _straddles(scheme, held.box, layer.shape):
        down, across = _grid(scheme, layer)
        measure = functools.partial(_measure, scheme, layer, held)
        peaks.setdefault(key, DynamicAmax(down * across, measure))
    offset = tuple(a + b for a, b in zip(split.offset, start[1:], strict=True))
    parts = []
    for run in split.runs:
        low, high = max(run.local, start[0]), min(run.local + run.length, start[0] + shape[0])
        for first, last in _strips(low, high, scheme.block[0] if scheme else WHOLE):
            rows = functools.partial(_rows, held, first, last)
            corner, size = (run.whole + first - run.local, *offset), (last - first, *shape[1:])
            if scheme is None:
                parts.append(Part(corner, size, functools.partial(_cast, rows, layer.dtype)))
                continue
            box = ((first, start[1]), size)
            amax = functools.partial(_ranges, scheme, layer, box, peaks.get(key))
            source = Unquantized(
                rows, amax, layer.dtype, quantizers.reference(layer.weight_quantizer)
            )
            parts.append(Part(corner, size, functools.partial(_trained, source), source))
    return tuple(parts)


def _columns_fit(scheme: Scheme, held: int, cols: int) -> bool:
    return held == cols or held % (scheme.block[1] or 8) == 0


def _straddles(scheme: Scheme, box: Box, shape: tuple[int, ...]) -> bool:
    """Whether a range that covers some of the box also covers something outside it."""
    edges = zip(*box, shape, scheme.block_in(*shape), strict=True)
    return FORMATS[scheme.format].has_global_scale or any(
        first % block or ((first + size) % block and first + size != total)
        for first, size, total, block in edges
    )


def _strips(first: int, last: int, height: int) -> list[tuple[int, int]]:
    edge = min(last, -(-first // height) * height) if height else first
    return [(low, high) for low, high in ((first, edge), (edge, last)) if low < high]


def _grid(scheme: Scheme, layer: LayerWeight) -> tuple[int, int]:
    return (1, 1) if FORMATS[scheme.format].has_global_scale else scheme.grid(*layer.shape)


def _blocks(scheme: Scheme, layer: LayerWeight, box: Box) -> tuple[slice, ...]:
    edges = zip(*box, scheme.block_in(*layer.shape), strict=True)
    return tuple(slice(first // block, -(-(first + size) // block)) for first, size, block in edges)


def _rows(held: LocalBox, first: int, last: int) -> Tensor:
    top = held.box[0][0]
    return held.local()[first - top : last - top]


def _cast(read: Callable[[], Tensor], dtype: torch.dtype) -> Tensor:
    return read().to(dtype)


def _trained(source: Unquantized) -> Tensor:
    matrix, amax = source.matrix().to(source.dtype), source.amax()
    return source.reference(matrix, None if amax is None else amax.to(matrix.device))


def _ranges(
    scheme: Scheme, layer: LayerWeight, box: Box, peaks: DynamicAmax | None
) -> Tensor | None:
    ranges = quantizers.stored_amax(layer.weight_quantizer) if peaks is None else peaks.value
    if ranges is None or ranges.numel() == 1:
        return ranges
    return ranges.reshape(_grid(scheme, layer))[_blocks(scheme, layer, box)]


def _measure(scheme: Scheme, layer: LayerWeight, held: LocalBox) -> Tensor:
    """The largest magnitude that this rank holds of each block, and zero for the others."""
    (top, left), (rows, cols) = held.box
    if (grid := _grid(scheme, layer)) == (1, 1):
        return tensor_amax(held.local(), layer.dtype).float().reshape(1)
    peaks = held.local().new_zeros(grid, dtype=torch.float32)
    height, width = scheme.block_in(*layer.shape)
    for first, last in _strips(top, top + rows, height):
        window = (min(height, last - first), min(width, cols))
        found = F.max_pool2d(_rows(held, first, last).abs()[None], window, ceil_mode=True)[0]
        box = ((first, left), (last - first, cols))
        peaks[_blocks(scheme, layer, box)] = found.to(layer.dtype)
    return peaks.flatten()
