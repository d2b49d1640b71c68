"""Learns where a conversion puts each element of a rank's tensor, by giving it their indices.

So a bridge's own code says how a tensor is rearranged, and never sees or gathers a weight.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from qexport.errors import UnsupportedError
from qexport.sources.megatron import geometry
from qexport.sources.megatron.geometry import Partition
from qexport.sources.split import Run, Split

Gather = Callable[[Tensor], list[Tensor]]
"""Given a tensor made from the first rank's shard, the same made from each rank's."""
Conversion = Callable[[Tensor, Gather], dict[str, Tensor]]


class Box(NamedTuple):
    """A box of the checkpoint's tensor. Its element `[i, j]` is number `rows[i] + cols[j]` here."""

    start: tuple[int, ...]
    shape: tuple[int, ...]
    rows: Tensor
    cols: Tensor
    on_devices: dict[torch.device, tuple[Tensor, Tensor]]


@dataclass(frozen=True, slots=True)
class Rearrangement:
    """A checkpoint's tensor of `shape` that is not made of whole rows or columns of the shards.

    Attributes:
        boxes: Those that this rank holds.
        added: What each element is increased by, as for a norm that stores its weight minus one.
    """

    shape: tuple[int, ...]
    boxes: tuple[Box, ...]
    added: float

    def read(self, box: Box, values: Callable[[], Tensor]) -> Tensor:
        flat = values().reshape(-1)
        if flat.device not in box.on_devices:  # layers and experts share their boxes
            box.on_devices[flat.device] = box.rows.to(flat.device), box.cols.to(flat.device)
        rows, cols = box.on_devices[flat.device]
        taken = flat[rows[:, None] + cols].view(box.shape)
        return taken.float() + self.added if self.added else taken


def trace(
    convert: Conversion, shape: tuple[int, ...], ranks: Partition, origin: str
) -> dict[str, Split | Rearrangement]:
    """This rank's share of each tensor that `convert` makes of shards of this `shape`."""
    count, gathered = math.prod(shape), []

    def gather(first: Tensor) -> list[Tensor]:
        gathered.append(True)
        return [first + rank * count for rank in range(ranks.size)]

    zeros = torch.zeros(shape, dtype=torch.float64, device="cpu")
    offsets = {
        name: _extremes(it) for name, it in convert(zeros, lambda it: [it] * ranks.size).items()
    }
    outputs = convert(torch.arange(count, out=zeros.view(-1)).view(shape), gather)
    ranks = ranks if gathered else Partition()
    found = {}
    for name, output in outputs.items():
        added, most = offsets[name]
        index = (output - added).long().contiguous()
        lowest, highest = _extremes(index)
        moved = added == most and lowest >= 0 and highest < count * ranks.size
        exact = output.dtype == torch.float64 and torch.equal(index.double() + added, output)
        where = moved and exact and _locate(index, shape, ranks, added)
        if not where:
            raise UnsupportedError(
                f"The bridge computes {name} from {origin} by more than moving its elements, so"
                " qexport cannot convert it shard by shard. Call qexport.fold_weights on a copy"
                " of the model, and export that with the bridge itself."
            )
        found[name] = where
    return found


def _extremes(tensor: Tensor) -> tuple[float, float]:
    lowest, highest = tensor.aminmax()
    return float(lowest), float(highest)


def _locate(
    index: Tensor, shape: tuple[int, ...], ranks: Partition, added: float
) -> Split | Rearrangement | None:
    """`index` numbers the elements of all shards, the first rank's first."""
    if not added and shape and index.ndim == len(shape):
        split = _as_rows(index, shape, ranks) or _as_columns(index, shape, ranks)
        if split is not None:
            return split
    count = math.prod(shape)
    owners = index // count
    varying = [axis for axis in range(index.ndim) if owners.diff(dim=axis).any()]
    if len(varying) > 1:
        return None
    if not varying:
        boxes = [_box((0,) * index.ndim, index % count)] if owners.max() == ranks.rank else []
    else:
        (axis,), boxes, first = varying, [], 0
        line = owners.movedim(axis, 0).reshape(index.shape[axis], -1)[:, 0]
        for owner, length in zip(
            *map(Tensor.tolist, line.unique_consecutive(return_counts=True)), strict=True
        ):
            if owner == ranks.rank:
                start = tuple(first if it == axis else 0 for it in range(index.ndim))
                boxes.append(_box(start, index.narrow(axis, first, length) % count))
            first += length
    held = tuple(box for box in boxes if box is not None)
    return Rearrangement(tuple(index.shape), held, added) if len(held) == len(boxes) else None


def _box(start: tuple[int, ...], index: Tensor) -> Box | None:
    matrix = index.reshape(len(index) if index.ndim else 1, -1)
    rows, cols = matrix[:, 0].clone(), matrix[0] - matrix[0, 0]
    separable = torch.equal(rows[:, None] + cols, matrix)
    return Box(start, tuple(index.shape), rows, cols, {}) if separable else None


def _as_rows(index: Tensor, shape: tuple[int, ...], ranks: Partition) -> Split | None:
    width, box = math.prod(shape[1:]), _box((), index)
    if box is None or index.shape[1:] != shape[1:] or (box.rows % width).any():
        return None
    if not torch.equal(box.cols, torch.arange(width, device="cpu")):
        return None
    runs: list[list[Run]] = [[] for _ in range(ranks.size)]
    for whole, number in enumerate((box.rows // width).tolist()):
        owner, local = divmod(number, shape[0])
        last = runs[owner][-1] if runs[owner] else None
        if last and (last.local + last.length, last.whole + last.length) == (local, whole):
            runs[owner][-1] = last._replace(length=last.length + 1)
        else:
            runs[owner].append(Run(local, whole, 1))
    return geometry.by_rows(shape, len(index), runs, ranks.rank)


def _as_columns(index: Tensor, shape: tuple[int, ...], ranks: Partition) -> Split | None:
    if len(shape) != 2 or index.shape != (shape[0], shape[1] * ranks.size):
        return None
    shards = index.view(shape[0], ranks.size, shape[1]).transpose(0, 1).flatten()
    in_order = torch.equal(shards, torch.arange(len(shards), device="cpu"))
    return geometry.by_columns(shape, ranks) if in_order else None
