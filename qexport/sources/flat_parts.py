"""The parts of a layer in one rank's shard of a flattened tensor.

Whole rows are encoded in place, as FSDP2's are. A *boundary row* is one in which one rank's shard
ends and the next begins. A layer's boundary rows are gathered together, and nothing else of it is.
"""

import dataclasses
import functools
import math

import torch
from torch import Tensor

from qexport.formats import FORMATS
from qexport.sources.dtensor import LocalBox
from qexport.sources.flat import FlatShard
from qexport.sources.layer import LayerWeight
from qexport.sources.shard_parts import local_parts
from qexport.sources.source import Gather, Part, Sharding, Weight
from qexport.sources.split import Split


def flat_parts(
    weight: Weight,
    layer: LayerWeight,
    split: Split,
    flat: FlatShard,
    absorb: bool,
    sharding: Sharding,
    key: str,
) -> tuple[Part, ...] | None:
    """The parts of `weight` that this rank has some of, or `None` if they need the whole layer."""
    (first, last), scheme = flat.held, weight.scheme
    if (first, last) == (0, flat.numel):
        return weight.parts
    if first == last:
        return ()
    if flat.shape[0] == 1 or not (scheme or layer.is_plain(absorb)):
        return None
    # A dynamic amax that spans rows is needed before any boundary row has been gathered.
    spans_rows = scheme and (scheme.block[0] != 1 or FORMATS[scheme.format].has_global_scale)
    if scheme and scheme.dynamic and spans_rows:
        return None

    rest = flat.shape[1:]
    width = math.prod(rest)

    def parts_of(top: int, count: int, read: functools.partial[Tensor]) -> tuple[Part, ...]:
        box = LocalBox((top, *[0] * len(rest)), (count, *rest), read)
        parts = local_parts(weight, layer, split, box, absorb, sharding, key)
        assert parts is not None
        return parts

    top, bottom = -(-first // width), last // width
    rows = functools.partial(_rows, flat, top * width - first, bottom * width - first)
    parts = list(parts_of(top, bottom - top, rows)) if top < bottom else []

    boundaries = sorted({edge // width for edge in flat.edges() if edge % width})
    if mine := sorted({edge // width for edge in (first, last) if edge % width}):
        # Among the boundary rows laid end to end, this rank's head and tail are one run.
        start = boundaries.index(mine[0]) * width + first % width
        count = last - first - max(bottom - top, 0) * width
        ends = functools.partial(_ends, flat, top * width - first, bottom * width - first)
        name = f"the boundary rows of {key}"
        gather = Gather((len(boundaries) * width,), flat.dtype, (start,), (count,), ends)
        gather = sharding.gathers.setdefault(name, gather)
        for row in mine:
            found = parts_of(
                row, 1, functools.partial(_boundary_row, gather, boundaries.index(row), rest)
            )
            parts += [dataclasses.replace(part, needs=(name,)) for part in found]
    return tuple(sorted(parts, key=lambda part: part.start))


def _rows(flat: FlatShard, start: int, stop: int) -> Tensor:
    return flat.local()[start:stop].view(-1, *flat.shape[1:])


def _ends(flat: FlatShard, start: int, stop: int) -> Tensor:
    """What lies before and after the whole rows."""
    local = flat.local()
    return torch.cat([local[:start], local[stop:]]) if start < stop else local


def _boundary_row(gather: Gather, index: int, rest: tuple[int, ...]) -> Tensor:
    assert gather.value is not None
    return gather.value.view(-1, *rest)[index : index + 1]
