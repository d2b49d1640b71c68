"""Adds the weights of this rank's chunks to a collector, under the checkpoint's names."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from qexport.compat.torch import own_modules
from qexport.errors import InputError, UnsupportedError
from qexport.sources import quantizers
from qexport.sources.attributes import UNKNOWN_FEATURES, Features
from qexport.sources.collect import Collector
from qexport.sources.layer import USE_FOLDED, LayerWeight
from qexport.sources.megatron.chunks import ChunkModule, chunk_modules, language_model
from qexport.sources.megatron.placement import Placement, Placer
from qexport.sources.megatron.rearrangement import Rearrangement
from qexport.sources.megatron.reference import Checkpoint
from qexport.sources.megatron.tensors import ChunkTensor, tensors_of
from qexport.sources.source import Part, Weight
from qexport.sources.split import Split, split_weight
from qexport.sources.transformers.architecture import VALUE_HEAD
from qexport.sources.walk import Param, QuantizerRef, join


class LayerCache:
    """Keeps one layer's fake-quantized weight until all the parts sliced from it have been read."""

    def __init__(self) -> None:
        self._layer: LayerWeight | None = None
        self._values: Tensor | None = None
        self._reads_left = 0
        self._arithmetic: object = None

    def clear(self) -> None:
        self._layer = self._values = None

    def values(self, layer: LayerWeight, absorb: bool, reads: int) -> Tensor:
        arithmetic = quantizers.ARITHMETIC.get()  # `verify` reads a layer with another
        if self._layer is not layer or self._values is None or self._arithmetic is not arithmetic:
            self.clear()
            self._arithmetic = arithmetic
            self._values, self._layer, self._reads_left = layer.values(absorb), layer, reads
        values = self._values
        self._reads_left -= 1
        if not self._reads_left:
            self.clear()
        return values


class ChunkReader:
    """
    Args:
        copies: The further names under which the checkpoint holds a tensor.
        dtype_of: The dtype to send, from a tensor's name and the dtype that the trainer holds.
        remedy: A further one, for a tensor that `placer` does not know or that does not fit.

    Attributes:
        claims: As in `Sharding`.
    """

    def __init__(
        self,
        collector: Collector,
        placer: Placer,
        checkpoint: Checkpoint,
        copies: dict[str, list[str]],
        dtype_of: Callable[[str, torch.dtype], torch.dtype],
        remedy: str,
    ) -> None:
        self.params: list[Param] = []
        self.claims: dict[str, str] = {}
        self.cache = LayerCache()
        self._collector, self._placer, self._checkpoint = collector, placer, checkpoint
        self._copies, self._dtype_of, self._remedy = copies, dtype_of, remedy
        self._positions = {name: index for index, name in enumerate(checkpoint.shapes)}
        self._stacks: dict[str, int] = {}

    def add_chunk(self, chunk: Any) -> None:
        text, items = language_model(chunk), []
        names: dict[str, list[str]] = {}
        for item in chunk_modules(chunk):
            self._collector.skip_extra_state(item.module, item.path)
            if reason := self._skipped(item):
                self._collector.skips[reason[0]] = reason[1]
                continue
            items.append(item)
            self._claim(item, text)
            for tensor in tensors_of(item, chunk):
                self.params.append(tensor.param)
                placements = self._placements(tensor, text)
                self._add(tensor, placements, text.config.num_moe_experts)
                if tensor.param.attr.startswith("weight"):
                    names.setdefault(item.path, []).extend(it.name for it in placements)
        for item in items:
            self._add_other_quantizers(item, names)

    def _skipped(self, item: ChunkModule) -> tuple[str, str] | None:
        first = item.path.removeprefix("language_model.").partition(".")[0]
        if first == "mtp" and not self._checkpoint.mtp_layers:
            kind = self._checkpoint.source.config["model_type"]
            return "mtp.layers", f"a {kind} checkpoint has no MTP layers"
        if VALUE_HEAD.fullmatch(first):
            return first, "a head that no engine has a parameter for"
        return None

    def _claim(self, item: ChunkModule, text: Any) -> None:
        """Two ranks may hold one layer as replicas or shards, never as two stages."""
        groups = text.pg_collection
        if item.layer is not None:
            stage = f"pipeline stage {groups.pp.rank()}"
            virtual = "" if text.vp_stage is None else f", chunk {text.vp_stage}"
            self.claims[f"Layer {item.layer}"] = stage + virtual
        for expert in item.experts:
            holder = f"expert-parallel rank {groups.ep.rank()}"
            self.claims[f"Expert {expert} of layer {item.layer}"] = holder

    def _placements(self, tensor: ChunkTensor, text: Any) -> list[Placement]:
        aliases = self._checkpoint.source.aliases
        is_head = tensor.item.is_head and tensor.param.attr == "weight"
        stays_tied = is_head and bool(aliases) and _is_the_embedding(text)
        found = self._placer.place(tensor)
        if found is None and not stays_tied:
            raise UnsupportedError(
                f"{tensor.param.name} has no place in the checkpoint. Train the model without"
                f" it.{self._remedy}"
            )
        found = found or []
        if is_head and aliases:  # a bridge may call a tied head by the embedding's name
            heads = {table: head for head, table in aliases.items()}
            found = [it._replace(name=heads.get(it.name, it.name)) for it in found]
        copies = [it._replace(name=name) for it in found for name in self._copies.get(it.name, ())]
        return [it for it in (*found, *copies) if not (stays_tied and it.name in aliases)]

    def _add(self, tensor: ChunkTensor, placements: list[Placement], experts: int) -> None:
        collector = self._collector
        reads = sum(len(_pieces(it.where)) for it in placements)
        for name, where, stacked in placements:
            self._require_expected(
                tensor, name, (experts, *where.shape) if stacked else where.shape
            )
            again = name in collector.order and not stacked
            if not _pieces(where) or (again and tensor.item.holds_vocabulary):
                continue  # only padding, or the embedding again on a stage with MTP layers
            if again:
                raise InputError(f"{name} is in two of this rank's chunks. Pass each chunk once.")
            layer = _layer_for(tensor, where)
            values = functools.partial(self.cache.values, layer, collector.absorb, reads)
            weight = self._weight(tensor, layer, name, where, values)
            collector.position = self._position(name, tensor.item)
            if stacked:
                self._add_expert(weight, tensor.expert or 0, experts)
            else:
                collector.add(weight)
            self._add_quantizers(tensor, layer, Placement(name, where, stacked))

    def _weight(
        self,
        tensor: ChunkTensor,
        layer: LayerWeight,
        name: str,
        where: Split | Rearrangement,
        values: Callable[[], Tensor],
    ) -> Weight:
        dtype, kind = self._dtype_of(name, layer.dtype), tensor.param.kind
        if isinstance(where, Split):
            is_linear = tensor.item.is_head or not tensor.item.holds_vocabulary
            absorb = self._collector.absorb
            return split_weight(
                layer, where, name, dtype, absorb, kind=kind, is_linear=is_linear, values=values
            )
        reads = [functools.partial(where.read, box, values) for box in where.boxes]
        parts = tuple(
            Part(b.start, b.shape, read) for b, read in zip(where.boxes, reads, strict=True)
        )
        reason = f"the checkpoint stores it rearranged. {USE_FOLDED}" if layer.quantized else None
        return Weight(name, layer.origin, where.shape, dtype, parts, kind, unpackable_reason=reason)

    def _add_expert(self, expert: Weight, number: int, count: int) -> None:
        """One part or more of a stack for each expert, so that no stack is ever made."""
        weights = self._collector.weights
        parts = tuple(
            dataclasses.replace(it, start=(number, *it.start), shape=(1, *it.shape))
            for it in expert.parts
        )
        reason = (
            f"the checkpoint keeps its experts stacked. {USE_FOLDED}" if expert.quantized else None
        )
        if expert.name not in self._stacks:
            self._stacks[expert.name] = len(weights)
            shape = (count, *expert.shape)
            self._collector.add(dataclasses.replace(expert, shape=shape, parts=()))
        stack = weights[self._stacks[expert.name]]
        weights[self._stacks[expert.name]] = dataclasses.replace(
            stack,
            parts=stack.parts + parts,
            scheme=stack.scheme if stack.scheme == expert.scheme else None,
            unpackable_reason=reason or stack.unpackable_reason,
        )

    def _add_quantizers(self, tensor: ChunkTensor, layer: LayerWeight, at: Placement) -> None:
        collector, split = self._collector, at.where if isinstance(at.where, Split) else None
        stem = _quantizer_stem(at.name)
        if layer.weight_quantizer is not None:
            if split is not None and not at.stacked:
                collector.add_weight_quantizer(layer, split, f"{stem}weight_quantizer")
            elif layer.absorbs() and not collector.absorb:
                raise UnsupportedError(
                    f"{layer.origin} has a pre-quant scale or a low-rank term, which has no place"
                    f" beside {at.name}. Use keep_attrs=False."
                )
            elif layer.quantized:
                collector.skips[f"{stem}weight_quantizer"] = "folded into the weight"
        name = f"{stem}input_quantizer"
        if layer.input_quantizer is not None and name not in collector.activations:
            ref = QuantizerRef(tensor.item.path, "input_quantizer", tensor.item.module)
            features = UNKNOWN_FEATURES if split is None else Features.of_input(layer, split)
            collector.add_activation_quantizer(ref, name, features, before_weight=True)

    def _add_other_quantizers(self, item: ChunkModule, names: dict[str, list[str]]) -> None:
        """Those of outputs, and of the attention's queries, keys and values."""
        for attr, child in own_modules(item.module).items():
            if attr in ("weight_quantizer", "input_quantizer") or not _changes_values(child):
                continue
            parent, _, leaf = item.path.rpartition(".")
            in_attention = leaf == "core_attention"
            weights = names.get(f"{parent}.linear_proj" if in_attention else item.path, [])
            if not weights or not all(it.endswith(".weight") for it in weights):
                raise UnsupportedError(
                    f"{join(item.path, attr)} has no place in the engine's model. Disable it."
                )
            ref = QuantizerRef(item.path, attr, item.module)
            for weight in weights:
                module = weight.rsplit(".", 2 if in_attention else 1)[0]
                self._collector.position = self._position(weight, item)
                if in_attention:  # after all of its module's weights
                    own = (
                        it for name, it in self._positions.items() if name.startswith(f"{module}.")
                    )
                    self._collector.position = max(own, default=self._collector.position)
                self._collector.add_activation_quantizer(ref, f"{module}.{attr}", UNKNOWN_FEATURES)

    def _position(self, name: str, item: ChunkModule) -> int:
        return self._positions.get(name, len(self._positions) + (item.layer or 0))

    def _require_expected(self, tensor: ChunkTensor, name: str, shape: tuple[int, ...]) -> None:
        shapes = self._checkpoint.shapes
        # Transformers' classes have no MTP layers, so only a bridge knows those of its families.
        unknown = name not in shapes and (not shapes or "mtp.layers." in tensor.name)
        if not unknown and shapes.get(name) != shape:
            has = f"the shape {list(shapes[name])}" if name in shapes else "no such tensor"
            raise InputError(
                f"The trainer's {tensor.layer.origin} gives {name} the shape {list(shape)}, and"
                f" the checkpoint's config has {has}. Pass the config of this model.{self._remedy}"
            )


def _pieces(where: Split | Rearrangement) -> tuple[object, ...]:
    return where.runs if isinstance(where, Split) else where.boxes


def _layer_for(tensor: ChunkTensor, where: Split | Rearrangement) -> LayerWeight:
    """The layer, without its quantizers if these rows pass them."""
    layer, passing = tensor.layer, tensor.unquantized_rows
    if not passing:
        return layer
    if isinstance(where, Split):
        rows = [range(run.local, run.local + run.length) for run in where.runs]
        if all(it[0] in passing and it[-1] in passing for it in rows):
            return dataclasses.replace(layer, weight_quantizer=None, input_quantizer=None)
        if all(it.stop <= passing.start or it.start >= passing.stop for it in rows):
            return layer
    raise UnsupportedError(
        f"ModelOpt quantizes some rows of {layer.origin} and not others, and the checkpoint has"
        " both in one tensor. Leave the layer out of the recipe."
    )


def _quantizer_stem(weight: str) -> str:
    """As ModelOpt names a Transformers model's: `proj.input_quantizer`, `stack_input_quantizer`."""
    return weight.removesuffix("weight") if weight.endswith(".weight") else f"{weight}_"


def _changes_values(module: object) -> bool:
    return quantizers.is_quantizer(module) and quantizers.changes_values(module)


def _is_the_embedding(text: Any) -> bool:
    altered = any(map(_changes_values, text.output_layer.children()))
    return text.share_embeddings_and_output_weights and not altered
