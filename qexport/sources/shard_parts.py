"""Encodes an FSDP2 shard by itself, although the trainer's quantizer sees the unsharded tensor.

A shard may begin inside a block. Those first rows are a part of their own, under that block's amax,
so that every part either begins at a block's corner or lies inside one row of blocks.
"""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from qexport.formats import FORMATS, WHOLE, Scheme, codec
from qexport.kernels.batch import tensor_amax
from qexport.sources import quantizers
from qexport.sources.devices import onloaded
from qexport.sources.dtensor import LocalBox
from qexport.sources.extensions import reference_of, scheme_by_device
from qexport.sources.layer import LayerWeight
from qexport.sources.source import Cast, DynamicAmax, Part, Sharding, Unquantized, Weight
from qexport.sources.split import Split


def local_parts(
    weight: Weight,
    layer: LayerWeight,
    split: Split,
    box: LocalBox,
    absorb: bool,
    sharding: Sharding,
    key: str,
) -> tuple[Part, ...] | None:
    """The parts of `weight` in `box` of the layer, or `None` if they need the rest of the layer.

    Args:
        sharding: Gains a `DynamicAmax` under `key` if the shards must first agree on an amax.
    """
    start, shape, scheme = box.start, box.shape, weight.scheme
    if shape == layer.shape:
        return weight.parts
    if 0 in shape:
        return ()
    encodable = scheme is not None and _columns_fit(scheme, shape[1], layer.shape[1])
    if not (encodable or layer.is_plain(absorb)):
        return None
    if scheme is not None and scheme.dynamic and _straddles(scheme, box, layer.shape):
        down, across = _grid(scheme, layer)
        measure = functools.partial(_measure, scheme, layer, box)
        sharding.dynamic_amax.setdefault(key, DynamicAmax(down * across, measure))
    offset = tuple(a + b for a, b in zip(split.offset, start[1:], strict=True))
    block_height = WHOLE if scheme is None else scheme.block[0]
    parts = []
    for run in split.runs:
        low, high = max(run.local, start[0]), min(run.local + run.length, start[0] + shape[0])
        for first, last in _at_block_boundary(low, high, block_height):
            rows = _rows(box, first, last)
            corner = (run.whole + first - run.local, *offset)
            read: Callable[[], Tensor]
            if scheme is None:
                read, source = Cast(rows.read, layer.dtype), None
            else:
                amax = functools.partial(_amax, scheme, layer, rows, sharding.dynamic_amax.get(key))
                reference = reference_of(layer, scheme)
                scheme_on = scheme_by_device(layer, scheme)
                source = Unquantized(rows.read, amax, layer.dtype, reference, scheme_on)
                read = functools.partial(_fake_quantized, source)
            parts.append(Part(corner, rows.shape, read, source))
    return tuple(parts)


def _columns_fit(scheme: Scheme, held: int, cols: int) -> bool:
    return held == cols or held % (scheme.block[1] or 8) == 0


def _straddles(scheme: Scheme, box: LocalBox, shape: tuple[int, ...]) -> bool:
    """Whether an amax that covers some of the box also covers something outside it."""
    edges = zip(box.start, box.shape, shape, scheme.block_in(*shape), strict=True)
    return FORMATS[scheme.format].has_global_scale or any(
        first % block or ((first + size) % block and first + size != total)
        for first, size, total, block in edges
    )


def _at_block_boundary(first: int, last: int, height: int) -> list[tuple[int, int]]:
    """The rows before the first block boundary, and those from there on."""
    edge = min(last, -(-first // height) * height) if height else first
    return [(low, high) for low, high in ((first, edge), (edge, last)) if low < high]


def _grid(scheme: Scheme, layer: LayerWeight) -> tuple[int, int]:
    return codec.amax_grid(scheme, *layer.shape)


def _blocks(scheme: Scheme, layer: LayerWeight, box: LocalBox) -> tuple[slice, ...]:
    edges = zip(box.start, box.shape, scheme.block_in(*layer.shape), strict=True)
    return tuple(slice(first // block, -(-(first + size) // block)) for first, size, block in edges)


def _rows(box: LocalBox, first: int, last: int) -> LocalBox:
    """Rows `first` to `last` of the layer, which lie in `box`."""
    rows = slice(first - box.start[0], last - box.start[0])
    return LocalBox(
        (first, *box.start[1:]), (last - first, *box.shape[1:]), lambda: box.read()[rows]
    )


def _fake_quantized(source: Unquantized) -> Tensor:
    matrix, amax = onloaded(source.matrix()).to(source.dtype), source.amax()
    return source.reference(matrix, None if amax is None else amax.to(matrix.device))


def _amax(
    scheme: Scheme, layer: LayerWeight, box: LocalBox, dynamic: DynamicAmax | None
) -> Tensor | None:
    amax = quantizers.stored_amax(layer.weight_quantizer) if dynamic is None else dynamic.value
    if amax is None or amax.numel() == 1:
        return amax
    return amax.reshape(_grid(scheme, layer))[_blocks(scheme, layer, box)]


def _measure(scheme: Scheme, layer: LayerWeight, box: LocalBox) -> Tensor:
    """The amax of what this rank holds of each block, and zero for the other blocks."""
    (top, _), (height, width) = box.start, box.shape
    if (grid := _grid(scheme, layer)) == (1, 1):
        return tensor_amax(box.read(), layer.dtype).float().reshape(1)
    amax = box.read().new_zeros(grid, dtype=torch.float32)
    block_height, block_width = scheme.block_in(*layer.shape)
    for first, last in _at_block_boundary(top, top + height, block_height):
        rows = _rows(box, first, last)
        window = (min(block_height, last - first), min(block_width, width))
        found = F.max_pool2d(rows.read().abs()[None], window, ceil_mode=True)[0]
        amax[_blocks(scheme, layer, rows)] = found.to(layer.dtype)
    return amax.flatten()
