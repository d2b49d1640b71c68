"""Where each tensor-parallel rank's rows of a Megatron weight lie in the checkpoint's tensors."""

import functools
from typing import NamedTuple

from qexport.sources.megatron.names import Fusion
from qexport.sources.split import Run, Split, row_alignment


class Partition(NamedTuple):
    """A tensor is divided along `axis` among `size` ranks, and this is number `rank`."""

    axis: int = 0
    rank: int = 0
    size: int = 1


class ModelSizes(NamedTuple):
    """The vocabulary is the checkpoint's, without Megatron's padding."""

    heads: int
    groups: int
    head_size: int
    vocabulary: int


@functools.lru_cache(maxsize=256)
def splits(
    fusion: Fusion, local: tuple[int, ...], partition: Partition, sizes: ModelSizes
) -> tuple[Split, ...]:
    """One split for each of the checkpoint's tensors that a local tensor of this shape holds."""
    rows, others = local[0], local[1:]
    if partition.axis == 1 and partition.size > 1:
        shape, left = (rows, local[1] * partition.size), local[1] * partition.rank
        return (Split(shape, (Run(0, 0, rows),), (left,), (False, True), (0, local[1])),)
    by_rank = [_MAPS[fusion](rows, rank, partition.size, sizes) for rank in range(partition.size)]
    found = []
    for index, (total, runs) in enumerate(by_rank[partition.rank]):
        holders = [each[index][1] for each in by_rank if each[index][1]]
        alignment = row_alignment((run for each in holders for run in each), rows, total)
        offset, shared = (0,) * len(others), (len(holders) > 1, False)
        found.append(Split((total, *others), tuple(runs), offset, shared, (alignment, 0)))
    return tuple(found)


_Rows = list[tuple[int, list[Run]]]
"""For each of the checkpoint's tensors: its number of rows, and the runs that one rank holds."""


def _plain(rows: int, rank: int, size: int, sizes: ModelSizes) -> _Rows:
    return [(rows * size, [Run(0, rank * rows, rows)])]


def _vocabulary(rows: int, rank: int, size: int, sizes: ModelSizes) -> _Rows:
    total = min(sizes.vocabulary, rows * size)
    kept = min(rows, total - rank * rows)
    return [(total, [Run(0, rank * rows, kept)] if kept > 0 else [])]


def _gated(rows: int, rank: int, size: int, sizes: ModelSizes) -> _Rows:
    """Each rank has its share of the gate, and then its share of the up projection."""
    half = rows // 2
    return [(half * size, [Run(first, rank * half, half)]) for first in (0, half)]


def _qkv(rows: int, rank: int, size: int, sizes: ModelSizes) -> _Rows:
    """The whole matrix is each KV group's queries, key and value in turn, in equal shares.

    With fewer groups than ranks, a share begins or ends inside a group.
    """
    heights = (sizes.heads // sizes.groups * sizes.head_size, sizes.head_size, sizes.head_size)
    found: _Rows = [(height * sizes.groups, []) for height in heights]
    low, top = rank * rows, 0
    for group in range(sizes.groups):
        for height, (_, runs) in zip(heights, found, strict=True):
            first, last = max(top, low), min(top + height, low + rows)
            if first < last:
                runs.append(Run(first - low, group * height + first - top, last - first))
            top += height
    return found


_MAPS = {"none": _plain, "vocabulary": _vocabulary, "gated": _gated, "qkv": _qkv}
