"""Where each tensor-parallel rank's rows of a Megatron weight lie in the checkpoint's tensors."""

import functools
from typing import Literal, NamedTuple

from qexport.sources.split import Run, Split, row_alignment

Fusion = Literal["none", "qkv", "gated", "vocabulary"]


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
    if partition.axis == 1 and partition.size > 1:
        return (by_columns(local, partition),)
    ranks = range(partition.size)
    by_rank = [_MAPS[fusion](local[0], rank, partition.size, sizes) for rank in ranks]
    return tuple(
        by_rows(local, total, [each[index][1] for each in by_rank], partition.rank)
        for index, (total, _) in enumerate(by_rank[0])
    )


def by_rows(local: tuple[int, ...], total: int, runs: list[list[Run]], rank: int) -> Split:
    """A tensor of `total` rows, of which each rank holds its `runs`."""
    alignment = row_alignment((run for each in runs for run in each), local[0], total)
    offset, shared = (0,) * len(local[1:]), (sum(map(bool, runs)) > 1, False)
    return Split((total, *local[1:]), tuple(runs[rank]), offset, shared, (alignment, 0))


def by_columns(local: tuple[int, ...], partition: Partition) -> Split:
    rows, cols = local
    shape, left = (rows, cols * partition.size), cols * partition.rank
    return Split(shape, (Run(0, 0, rows),), (left,), (False, True), (0, cols))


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
