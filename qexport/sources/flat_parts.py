"""The parts of a layer in one rank's run of a flattened tensor.

Whole rows are encoded where they lie, as FSDP2's are. A row in which one rank's run ends and the
next begins is a seam. The seams of a layer are gathered together, and nothing else of it is.
"""

import dataclasses
import functools
import math

import torch
from torch import Tensor

from qexport.formats import FORMATS
from qexport.sources.flat import FlatShard
from qexport.sources.layer import LayerWeight
from qexport.sources.shard_parts import LocalBox, local_parts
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
    plain = not (layer.quantized or (absorb and layer.absorbs()))
    if flat.shape[0] == 1 or not (plain or scheme):
        return None
    # A range that is measured across rows is needed before any seam has been gathered.
    spans_rows = scheme and (scheme.block[0] != 1 or FORMATS[scheme.format].has_global_scale)
    if scheme and scheme.dynamic and spans_rows:
        return None

    rest = flat.shape[1:]
    width = math.prod(rest)

    def parts_of(top: int, count: int, read: functools.partial[Tensor]) -> tuple[Part, ...]:
        held = LocalBox(((top, *(0 for _ in rest)), (count, *rest)), read)
        parts = local_parts(weight, layer, split, held, absorb, sharding.dynamic_amax, key)
        assert parts is not None
        return parts

    top, bottom = -(-first // width), last // width
    rows = functools.partial(_rows, flat, top * width - first, bottom * width - first)
    parts = list(parts_of(top, bottom - top, rows) if top < bottom else ())

    seams = sorted({edge // width for edge in flat.edges() if edge % width})
    if mine := sorted({edge // width for edge in (first, last) if edge % width}):
        # Among the seams laid end to end, this rank's head and tail are one run.
        start = seams.index(mine[0]) * width + first % width
        count = last - first - max(bottom - top, 0) * width
        ends = functools.partial(_ends, flat, top * width - first, bottom * width - first)
        name = f"the seams of {key}"
        gather = Gather((len(seams) * width,), flat.dtype, (start,), (count,), ends)
        gather = sharding.gathers.setdefault(name, gather)
        for row in mine:
            found = parts_of(row, 1, functools.partial(_seam, gather, seams.index(row), rest))
            parts += [dataclasses.replace(part, needs=(name,)) for part in found]
    return tuple(sorted(parts, key=lambda part: part.start))


def _rows(flat: FlatShard, start: int, stop: int) -> Tensor:
    return flat.local()[start:stop].view(-1, *flat.shape[1:])


def _ends(flat: FlatShard, start: int, stop: int) -> Tensor:
    """What lies before and after the whole rows."""
    local = flat.local()
    return torch.cat([local[:start], local[stop:]]) if start < stop else local


def _seam(gather: Gather, index: int, rest: tuple[int, ...]) -> Tensor:
    assert gather.value is not None
    return gather.value.view(-1, *rest)[index : index + 1]
