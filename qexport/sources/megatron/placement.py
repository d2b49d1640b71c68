"""Where one of Megatron's tensors goes in the checkpoint, by the records of qexport's families."""

import functools
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from qexport.sources.megatron import geometry, names, rearrangement
from qexport.sources.megatron.families import Family
from qexport.sources.megatron.geometry import Fusion, ModelSizes, Partition
from qexport.sources.megatron.rearrangement import Gather, Rearrangement
from qexport.sources.megatron.tensors import ChunkTensor
from qexport.sources.split import Split


class Placement(NamedTuple):
    """This rank's share of the checkpoint's tensor `name`; if `stacked`, of one expert in it."""

    name: str
    where: Split | Rearrangement
    stacked: bool = False


class Placer(Protocol):
    def place(self, tensor: ChunkTensor) -> list[Placement] | None:
        """`None` if it does not know the tensor."""


def fused(
    tensor_names: tuple[str, ...],
    fusion: Fusion,
    tensor: ChunkTensor,
    partition: Partition,
    sizes: ModelSizes,
) -> list[Placement]:
    splits = geometry.splits(fusion, tensor.layer.shape, partition, sizes)
    return [Placement(*each) for each in zip(tensor_names, splits, strict=True)]


@dataclass(frozen=True)
class FamilyPlacer:
    """
    Attributes:
        layers: The checkpoint's number of them.
        paired: The model is a hybrid that has each of those as two.
    """

    family: Family
    sizes: ModelSizes
    layers: int
    paired: bool

    def place(self, tensor: ChunkTensor) -> list[Placement] | None:
        name, mtp = names.in_pairs(tensor.name) if self.paired else tensor.name, self.family.mtp
        found = names.tensor_names(name, tensor.expert, self.family.layer, mtp, self.layers)
        if found is None:
            return None
        if mtp is not None and mtp.hidden_first and name.endswith(".eh_proj.weight"):
            return [Placement(found[0][0], _halves_swapped(tensor.layer.shape, tensor.partition))]
        return fused(*found, tensor, tensor.partition, self.sizes)


@functools.lru_cache(maxsize=4)
def _halves_swapped(shape: tuple[int, ...], ranks: Partition) -> Split | Rearrangement:
    def convert(shard: Tensor, gather: Gather) -> dict[str, Tensor]:
        return {"": torch.cat(gather(shard)).roll(shape[1] // 2, dims=1)}

    return rearrangement.trace(convert, shape, ranks, "eh_proj")[""]
