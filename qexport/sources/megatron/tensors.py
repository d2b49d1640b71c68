"""The tensors of a Megatron module, each under its name in the whole model."""

import math
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from qexport.compat.modelopt import unquantized_rows
from qexport.compat.torch import own_modules, persistent_tensors
from qexport.errors import UnsupportedError
from qexport.sources.layer import LayerWeight
from qexport.sources.megatron.chunks import ChunkModule, borrows_embedding, language_model
from qexport.sources.megatron.geometry import Partition
from qexport.sources.placeholders import placeholder_error
from qexport.sources.walk import Param, join

_GROUPED = re.compile(r"(weight|bias)(\d+)")


class ChunkTensor(NamedTuple):
    """One of a module's tensors, or one expert of it.

    Attributes:
        name: Its name in the same model without pipeline or expert parallelism.
        partition: How its module's class divides it.
        unquantized_rows: Those that pass its layer's quantizers unchanged.
    """

    item: ChunkModule
    name: str
    param: Param
    layer: LayerWeight
    partition: Partition
    expert: int | None = None
    unquantized_rows: range = range(0)


def tensors_of(item: ChunkModule, chunk: Any) -> Iterator[ChunkTensor]:
    children = own_modules(item.module)
    for param in _params(item, chunk):
        grouped = _GROUPED.fullmatch(param.attr) if item.experts else None
        if grouped and item.projection is None:
            yield from _legacy_experts(item, param, language_model(chunk).config.hidden_size)
            continue
        attr, index = (grouped[1], int(grouped[2])) if grouped else (param.attr, 0)
        expert = item.experts[index] if item.experts else None
        quantizer = inputs = None
        if attr == "weight":
            quantizer, inputs = children.get("weight_quantizer"), children.get("input_quantizer")
            if isinstance(quantizer, nn.ModuleList):
                quantizer = quantizer[index]
        # A row-parallel layer's bias is whole on every rank, as is a norm that a layer includes.
        divided = item.axis is not None and attr in ("weight", "bias")[: 2 - item.axis]
        yield ChunkTensor(
            item,
            join(item.name, f"{attr}{expert}" if grouped else attr),
            param,
            LayerWeight(param.name, param.shape, param.dtype, param.tensor, quantizer, inputs),
            item.ranks._replace(axis=item.axis or 0) if divided else Partition(),
            expert,
            unquantized_rows(item.module) if attr == "weight" else range(0),
        )


def _params(item: ChunkModule, chunk: Any) -> Iterator[Param]:
    module = item.module
    if item.is_head and borrows_embedding(chunk):
        module = language_model(chunk).embedding.word_embeddings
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
    partition = item.ranks._replace(axis=0 if is_fc1 else 1)

    def reader(index: int) -> Callable[[], Tensor]:
        return lambda: param.tensor().view(count, cols, rows)[index].T

    for index, expert in enumerate(item.experts):
        layer = LayerWeight(f"{param.name}[{index}]", (rows, cols), param.dtype, reader(index))
        name = f"{item.name}.linear_fc{1 if is_fc1 else 2}.weight{expert}"
        yield ChunkTensor(item, name, param, layer, partition, expert)
