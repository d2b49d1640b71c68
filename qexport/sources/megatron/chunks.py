"""Finds the `GPTModel`s in what a trainer holds, and walks their modules in global numbering."""

import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn

from qexport.compat.megatron import MTP_LAYER
from qexport.compat.releases import warn_if_untested
from qexport.compat.torch import own_modules
from qexport.errors import InputError
from qexport.sources import quantizers, wrappers
from qexport.sources.megatron import names
from qexport.sources.megatron.geometry import Partition
from qexport.sources.megatron.names import CheckpointModules
from qexport.sources.walk import join

_LAYER = re.compile(r"(decoder|mtp)\.layers\.(\d+)\.(.*)")
_EXPERT = re.compile(r"mlp\.experts(?:\.local_experts\.(\d+))?(?:\.(linear_fc[12]))?")
_PARTITION_AXES = {"ColumnParallel": 0, "VocabParallel": 0, "RowParallel": 1}


def is_megatron(model: object) -> bool:
    """Whether this is a Megatron-Core model, wrapped or not, or a list of its chunks."""
    module = sys.modules.get("megatron.core.transformer.module")
    first = model[0] if isinstance(model, list | tuple | nn.ModuleList) and len(model) else model
    return (
        module is not None
        and isinstance(first, nn.Module)
        and isinstance(wrappers.unwrap(first), module.MegatronModule)
    )


def wrapped_chunks(model: Any) -> list[nn.Module]:
    return list(model) if isinstance(model, list | tuple | nn.ModuleList) else [model]


def bare(chunk: Any) -> Any:
    """The `GPTModel` inside Megatron's DDP, `Float16Module` and torch's own wrappers."""
    from megatron.core.models.gpt import GPTModel

    warn_if_untested("megatron.core")
    inner = chunk
    while isinstance(inner, nn.Module):
        inner = wrappers.unwrap(inner)
        if isinstance(inner, GPTModel):
            return inner
        inner = own_modules(inner).get("module")
    raise InputError(
        f"qexport reads Megatron-Core's GPTModel, not a {type(chunk).__name__}. If it holds one,"
        " pass that."
    )


def borrows_embedding(chunk: Any) -> bool:
    """Whether the chunk has a head that is handed the embedding's weight on each pass."""
    shared = chunk.post_process and chunk.share_embeddings_and_output_weights
    return shared and (chunk.pre_process or chunk.mtp_process)


@dataclass(frozen=True, slots=True)
class ChunkModule:
    """One of a chunk's modules.

    Attributes:
        path: Its name in the chunk.
        layer: The checkpoint's number for its layer. Prediction layers follow the others.
        target: What it is in the checkpoint, unless it holds routed experts or is unknown.
        experts: The numbers of the routed experts that it holds, and `projection` which of theirs.
    """

    path: str
    module: Any
    partition: Partition
    layer: int | None = None
    target: CheckpointModules | None = None
    experts: tuple[int, ...] = ()
    projection: str | None = None

    def expert_target(self, expert: int, projection: str) -> CheckpointModules:
        return names.EXPERT[projection].under(f"model.layers.{self.layer}.mlp.experts.{expert}")


def chunk_modules(chunk: Any) -> Iterator[ChunkModule]:
    """Every module of a `GPTModel` apart from the quantizers."""
    modules = dict(_walk(chunk, ""))
    table = names.LATENT_LAYER if chunk.config.multi_latent_attention else names.LAYER
    for path, module in modules.items():
        partition = _partition(module, chunk.pg_collection.tp)
        if not (match := _LAYER.fullmatch(path)):
            yield ChunkModule(path, module, partition, target=names.MODEL.get(path))
            continue
        block, index, rest = match.groups()
        layer = modules[f"{block}.layers.{index}"].layer_number - 1
        target = None
        if block == "mtp":
            layer, target = layer + chunk.config.num_layers, names.MTP.get(rest)
            rest = re.sub(f"^{MTP_LAYER}", "", rest)
        if expert := _EXPERT.fullmatch(rest):
            numbers = modules[f"{path.removesuffix(rest)}mlp"].local_expert_indices
            held = tuple(numbers) if expert[1] is None else (numbers[int(expert[1])],)
            group = chunk.pg_collection.expt_tp
            partition = (
                _partition(module, group) if expert[2] else Partition(0, group.rank(), group.size())
            )
            yield ChunkModule(path, module, partition, layer, experts=held, projection=expert[2])
        else:
            target = target or table.get(rest)
            yield ChunkModule(
                path, module, partition, layer, target and target.under(f"model.layers.{layer}")
            )


def is_quantizers(module: nn.Module) -> bool:
    """A quantizer, or a grouped linear's list of one for each expert."""
    return quantizers.is_quantizer(module) or (
        isinstance(module, nn.ModuleList) and len(module) > 0 and is_quantizers(module[0])
    )


def _walk(wrapped: nn.Module, path: str) -> Iterator[tuple[str, Any]]:
    module = wrappers.unwrap(wrapped)
    yield path, module
    for name, child in own_modules(module).items():
        if child is not None and not is_quantizers(child):
            yield from _walk(child, join(path, name))


def _partition(module: nn.Module, group: Any) -> Partition:
    """By the module's class: MLA's down projections are column-parallel or whole, by the spec."""
    for kind in type(module).__mro__:
        for mark, axis in _PARTITION_AXES.items():
            if mark in kind.__name__:
                return Partition(axis, group.rank(), group.size())
    return Partition()
