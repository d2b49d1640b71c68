"""An amax that spans ranks: a dynamic one is measured by all, and a static one must be equal."""

import itertools
import math

import torch
from torch import Tensor

from qexport.errors import UnsupportedError
from qexport.kernels.addresses import Addresses
from qexport.kernels.stack import Stack
from qexport.layouts import FOLDED
from qexport.planning.planner import BoundPlan, module_of
from qexport.planning.shard_map import ShardMap
from qexport.sources.source import Part, Weight
from qexport.transport.ranks import Ranks

_NOT_HELD = torch.iinfo(torch.int64).min
_AT_ONCE = 1 << 19  # values, so that summing them takes little memory


@torch.no_grad()
def all_reduce_dynamic_amax(ranks: Ranks, bound: BoundPlan, shard_map: ShardMap) -> None:
    """One reduction for the whole model."""
    if not shard_map.dynamic_amax:
        return
    assert bound.source.sharding is not None
    mine, sizes = bound.source.sharding.dynamic_amax, list(shard_map.dynamic_amax.values())
    found = torch.zeros(sum(sizes), dtype=torch.float32, device=ranks.device)
    for key, place in zip(shard_map.dynamic_amax, found.split(sizes), strict=True):
        if key in mine:
            place.copy_(mine[key].measure())
    found = ranks.all_reduce("the dynamic amax", found)
    for key, place in zip(shard_map.dynamic_amax, found.split(sizes), strict=True):
        if key in mine:
            mine[key].value = place


class ReplicatedAmax:
    """The attributes that several ranks hold, and of which the engine gets one."""

    def __init__(self, bound: BoundPlan, shard_map: ShardMap) -> None:
        self.boxes: list[tuple[Weight, list[int]]] = []
        self._mine: list[tuple[int, Part]] = []
        if not shard_map.weights:
            return
        sent = {item.weight.name for item in bound.items}
        packed = {
            module_of(item.weight): item.weight for item in bound.items if item.action == "pack"
        }
        for weight in bound.source.weights:
            if weight.kind == "baked":
                owner = packed.get(module_of(weight))
                matters = _spans_shards(weight, owner, shard_map)
            else:
                matters = weight.kind == "attr" and weight.name in sent
            if not matters:
                continue
            parts = {(part.start, part.shape): part for part in weight.parts}
            for box, holders in shard_map.weights[weight.name].items():
                if len(holders.ranks) > 1:
                    if box in parts:
                        self._mine.append((len(self.boxes), parts[box]))
                    self.boxes.append((weight, holders.ranks))
        self._mine.sort(key=_size)
        self._stacks = []
        for size, alike in itertools.groupby(self._mine, _size):
            while some := list(itertools.islice(alike, max(1, _AT_ONCE // max(1, size)))):
                self._stacks.append(Stack([part.read for _, part in some], size))
        self._places = torch.tensor([index for index, _ in self._mine], device="cpu")

    @torch.no_grad()
    def require_equal(self, ranks: Ranks, addresses: Addresses) -> None:
        """One reduction and one wait for the device, however many there are."""
        if not self.boxes:
            return
        device = ranks.device
        marks = torch.full((2, len(self.boxes)), _NOT_HELD, dtype=torch.int64, device=device)
        if self._mine:
            sums = torch.cat([_checksums(each.read(addresses)) for each in self._stacks]).to(device)
            self._places = self._places.to(device)
            marks[:, self._places] = torch.stack([sums, ~sums])
        largest, inverted = ranks.all_reduce("the check of replicated amax", marks)
        differing = (largest != ~inverted).nonzero().flatten().tolist()
        if not differing:
            return
        weight, holders = self.boxes[differing[0]]
        way_out = f'layout="{FOLDED}"' + (" and keep_attrs=False" if weight.kind == "attr" else "")
        raise UnsupportedError(
            f"{weight.name} differs between {ranks.name(holders)}, and the engine has one for"
            " them all. Call qexport.recalibrate(model)"
            f"{' with calibration data' if weight.kind == 'attr' else ''}, which makes them equal,"
            f" or export with {way_out}."
        )


def _size(box: tuple[int, Part]) -> int:
    return math.prod(box[1].shape)


def _checksums(rows: Tensor) -> Tensor:
    """int64: the bits of each fp32 row, weighted by position."""
    weights = torch.arange(1, 2 * rows.shape[1], 2, device=rows.device)
    return (rows.view(torch.int32) * weights).sum(dim=1)


def _spans_shards(attribute: Weight, weight: Weight | None, shard_map: ShardMap) -> bool:
    """Whether an amax of a packed weight may cover parts that different ranks encode."""
    if weight is None or weight.scheme is None:
        return False
    if weight.scheme.block[0] != 1 or math.prod(attribute.shape) == 1:
        return True
    by_columns = any(start[1] for start, _ in shard_map.weights[weight.name])
    return by_columns and weight.scheme.granularity == "row"
