"""Finds the models in what a Megatron trainer holds, and walks them in global numbering."""

import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn

from qexport.compat.megatron import layer_pattern
from qexport.compat.releases import warn_if_untested
from qexport.compat.torch import own_modules
from qexport.errors import InputError
from qexport.sources import quantizers, wrappers
from qexport.sources.megatron.geometry import Partition
from qexport.sources.walk import join

TEACHER = ("_teacher_model", "_loss_modules")
"""What ModelOpt's distillation adds to a student."""

_LAYER = re.compile(r"((?:language_model\.)?(decoder|mtp)\.layers)\.(\d+)(\..*|)")
_EXPERT = re.compile(r"(.*mlp)\.experts(?:\.local_experts\.(\d+))?(?:\.(linear_fc[12]))?")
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


def bare_chunks(model: Any) -> list[Any]:
    return [bare(chunk) for chunk in wrapped_chunks(model)]


def bare(chunk: Any) -> Any:
    """The model inside Megatron's DDP, `Float16Module` and torch's own wrappers."""
    from megatron.core.models.common.language_module.language_module import LanguageModule

    warn_if_untested("megatron.core")
    inner = chunk
    while isinstance(inner, nn.Module):
        inner = wrappers.unwrap(inner)
        text = language_model(inner)
        if isinstance(text, LanguageModule) and "encoder" not in own_modules(text):
            return inner
        inner = own_modules(inner).get("module")
    raise InputError(
        f"qexport reads Megatron-Core's GPTModel and HybridModel, not a {type(chunk).__name__}."
        " If it holds one, pass that."
    )


def language_model(chunk: Any) -> Any:
    """The chunk itself, unless that is a multimodal model."""
    return own_modules(chunk).get("language_model", chunk)


def is_paired(model: Any) -> bool:
    """Whether it is a hybrid model that has each of a checkpoint's layers as two."""
    return bool(re.fullmatch(r"([*+][-E])+", layer_pattern(model) or ""))


def borrows_embedding(chunk: Any) -> bool:
    """Whether the chunk has a head that is handed the embedding's weight on each pass."""
    text = language_model(chunk)
    shared = "output_layer" in own_modules(text) and text.share_embeddings_and_output_weights
    return shared and "embedding" in own_modules(text)


@dataclass(frozen=True, slots=True)
class ChunkModule:
    """One of a chunk's modules.

    Attributes:
        path: Its name in the chunk, and `name` in the same model without pipeline or expert
            parallelism.
        ranks: This rank among the tensor-parallel ones that hold the module.
        axis: The axis of its weight that they divide, if its class says so.
        layer: The number of its layer. Prediction layers follow the others.
        experts: The numbers of the routed experts that it holds, and `projection` which of theirs.
    """

    path: str
    name: str
    module: Any
    ranks: Partition
    axis: int | None
    layer: int | None = None
    experts: tuple[int, ...] = ()
    projection: str | None = None

    @property
    def is_head(self) -> bool:
        return self.path.rpartition(".")[2] == "output_layer"

    @property
    def holds_vocabulary(self) -> bool:
        return self.is_head or self.path.endswith("embedding.word_embeddings")


def chunk_modules(chunk: Any) -> Iterator[ChunkModule]:
    """Every module of a chunk, apart from the quantizers and a teacher."""
    modules, text = dict(_walk(chunk, "")), language_model(chunk)
    dense, sparse = (
        Partition(0, *((0, 1) if group is None else (group.rank(), group.size())))
        for group in (text.pg_collection.tp, getattr(text.pg_collection, "expt_tp", None))
    )
    for path, module in modules.items():
        name, layer = path, None
        if match := _LAYER.fullmatch(path):
            layers, block, index, rest = match.groups()
            number = modules[f"{layers}.{index}"].layer_number - 1
            name = f"{layers}.{number}{rest}"
            layer = number + (text.config.num_layers if block == "mtp" else 0)
        if not (expert := _EXPERT.fullmatch(path)):
            yield ChunkModule(path, name, module, dense, _axis(module), layer)
            continue
        held = tuple(modules[expert[1]].local_expert_indices)
        if expert[2] is not None:
            held = (held[int(expert[2])],)
            name = name.replace(f".local_experts.{expert[2]}", f".local_experts.{held[0]}")
        yield ChunkModule(path, name, module, sparse, _axis(module), layer, held, expert[3])


def is_quantizers(module: nn.Module) -> bool:
    """A quantizer, or a grouped linear's list of one for each expert."""
    return quantizers.is_quantizer(module) or (
        isinstance(module, nn.ModuleList) and len(module) > 0 and is_quantizers(module[0])
    )


def _walk(wrapped: nn.Module, path: str) -> Iterator[tuple[str, Any]]:
    module = wrappers.unwrap(wrapped)
    yield path, module
    for name, child in own_modules(module).items():
        if child is not None and name not in TEACHER and not is_quantizers(child):
            yield from _walk(child, join(path, name))


def _axis(module: nn.Module) -> int | None:
    """By the module's class: MLA's down projections are column-parallel or whole, by the spec."""
    for kind in type(module).__mro__:
        for mark, axis in _PARTITION_AXES.items():
            if mark in kind.__name__:
                return axis
    return None
