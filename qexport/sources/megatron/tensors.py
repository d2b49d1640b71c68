"""The tensors of a Megatron module, each with its place in the checkpoint."""

import math
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from qexport.compat.torch import own_modules, persistent_tensors
from qexport.errors import UnsupportedError
from qexport.sources.layer import LayerWeight
from qexport.sources.megatron import names
from qexport.sources.megatron.chunks import ChunkModule, borrows_embedding
from qexport.sources.megatron.geometry import Partition
from qexport.sources.megatron.names import CheckpointModules
from qexport.sources.placeholders import placeholder_error
from qexport.sources.walk import Param, join

_GROUPED = re.compile(r"(weight|bias)(\d+)")


class ChunkTensor(NamedTuple):
    """One of a module's tensors, or one expert of it.

    Attributes:
        target: The checkpoint's modules that it fuses. `leaf` is its name in each, as `weight`.
    """

    param: Param
    layer: LayerWeight
    target: CheckpointModules
    leaf: str
    partition: Partition


def tensors_of(item: ChunkModule, chunk: Any) -> Iterator[ChunkTensor]:
    children = own_modules(item.module)
    for param in _params(item, chunk):
        grouped = _GROUPED.fullmatch(param.attr) if item.experts else None
        if grouped and item.projection is None:
            yield from _legacy_experts(item, param, chunk.config.hidden_size)
            continue
        attr, index = (grouped[1], int(grouped[2])) if grouped else (param.attr, 0)
        target, leaf, partition = item.target, names.TENSORS.get(attr), item.partition
        if item.projection is not None and (grouped or len(item.experts) == 1):
            target = item.expert_target(item.experts[index], item.projection)
        if target is not None and target.norm and attr in names.NORM_TENSORS:
            target = CheckpointModules((target.norm,))
            leaf, partition = names.NORM_TENSORS[attr], Partition()
        if target is None or leaf is None:
            raise UnsupportedError(
                f"{param.name} has no place in the checkpoint: qexport does not know this Megatron"
                " tensor. Train the model without it."
            )
        quantizer = inputs = None
        if attr == "weight":
            quantizer, inputs = children.get("weight_quantizer"), children.get("input_quantizer")
            if isinstance(quantizer, nn.ModuleList):
                quantizer = quantizer[index]
        elif partition.axis == 1:  # a row-parallel layer's bias is whole on every rank
            partition = Partition()
        layer = LayerWeight(param.name, param.shape, param.dtype, param.tensor, quantizer, inputs)
        yield ChunkTensor(param, layer, target, leaf, partition)


def _params(item: ChunkModule, chunk: Any) -> Iterator[Param]:
    module = item.module
    if item.path == "output_layer" and borrows_embedding(chunk):
        module = chunk.embedding.word_embeddings
    for attr, tensor, is_buffer in persistent_tensors(module):
        name = join(item.path, attr)
        if not tensor.numel():
            # Transformer Engine leaves an empty bias in a layer that has none.
            if attr.startswith("weight") or attr.endswith("_weight"):
                raise placeholder_error(name, tuple(tensor.shape))
            continue
        if isinstance(tensor, DTensor):
            raise UnsupportedError(
                f"{name} is a DTensor: qexport does not read a Megatron model under FSDP. Use"
                " Megatron's DistributedDataParallel with its distributed optimizer."
            )
        yield Param(name, module, attr, is_buffer, tuple(tensor.shape), tensor.dtype)


def _legacy_experts(item: ChunkModule, param: Param, hidden: int) -> Iterator[ChunkTensor]:
    """`GroupedMLP` has all its experts in two buffers, each expert's as [input, output]."""
    count, is_fc1 = len(item.experts), param.attr == "weight1"
    width = math.prod(param.shape) // (count * hidden)
    rows, cols = (width, hidden) if is_fc1 else (hidden, width)
    partition = item.partition._replace(axis=0 if is_fc1 else 1)

    def reader(index: int) -> Callable[[], Tensor]:
        return lambda: param.tensor().view(count, cols, rows)[index].T

    for index, expert in enumerate(item.experts):
        layer = LayerWeight(f"{param.name}[{index}]", (rows, cols), param.dtype, reader(index))
        target = item.expert_target(expert, "linear_fc1" if is_fc1 else "linear_fc2")
        yield ChunkTensor(param, layer, target, "weight", partition)
