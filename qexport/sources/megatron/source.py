"""Reads this rank's chunks of a Megatron-Core `GPTModel` as its share of a `Source`.

Modules are walked and `state_dict` is never called, so no `_extra_state` is made, read or sent.
"""

import dataclasses
import functools
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from qexport.errors import InputError, UnsupportedError
from qexport.formats.dtypes import COMPUTE_DTYPES
from qexport.sources import layer as layers
from qexport.sources import quantizers
from qexport.sources.layer import USE_FOLDED, LayerWeight
from qexport.sources.megatron import checks, geometry, names, reference
from qexport.sources.megatron.chunks import (
    ChunkModule,
    bare,
    borrows_embedding,
    chunk_modules,
    wrapped_chunks,
)
from qexport.sources.megatron.geometry import ModelSizes, Partition
from qexport.sources.megatron.names import CheckpointModules
from qexport.sources.source import ReadOptions, Sharding, Source, Weight
from qexport.sources.split import LastResult, split_activation, split_attributes, split_weight
from qexport.sources.walk import Param, join, signature
from qexport.wire.plan import Activation

_GROUPED = re.compile(r"(weight|bias)(\d+)")
_HEAD = f"{names.HEAD}.weight"


def read(model: Any, request: ReadOptions) -> Source:
    wrapped = wrapped_chunks(model)
    chunks = [bare(chunk) for chunk in wrapped]
    config, settings = reference.load_config(request.hf_config), chunks[0].config
    reference.require_match(settings, config)
    checks.warn_if_unconverted(chunks)

    main = _main_dtype(chunks)
    autocast = settings.autocast_dtype if settings.enable_autocast else None
    dtype = request.dtype or autocast or main
    whole = reference.read_reference(config, dtype)
    mtp_layers = (settings.mtp_num_layers or 0) if config.model_type == "deepseek_v3" else 0
    shapes = reference.expected_shapes(whole, config, mtp_layers)
    sizes = ModelSizes(
        settings.num_attention_heads,
        settings.num_query_groups,
        settings.kv_channels,
        config.vocab_size,
    )
    wide = {_in_any_layer(it.name) for it in whole.weights if it.dtype == torch.float32}

    def dtype_of(name: str, stored: torch.dtype) -> torch.dtype:
        """A router stays in fp32 where either side keeps it so on purpose."""
        kept = _in_any_layer(name) in wide or stored == torch.float32 != main
        return torch.float32 if kept else dtype

    reader = _Reader(shapes, sizes, request.absorb, dtype_of)
    for chunk in chunks:
        reader.add_chunk(chunk, config, mtp_layers)

    def require_storage() -> None:
        reader.recent.forget()
        for each in reader.params:
            each.tensor()
        checks.warn_if_gathering(wrapped)

    marks = [signature(chunk) for chunk in wrapped]
    return dataclasses.replace(
        whole,
        device=lambda: next(chunks[0].parameters()).device,
        weights=reader.weights,
        changed=lambda: [signature(chunk) for chunk in wrapped] != marks,
        require_storage=require_storage,
        activations=reader.activations,
        skips=reader.skips,
        sharding=Sharding(
            reader.order, reader.claims, functools.partial(_complete, shapes, mtp_layers)
        ),
    )


def layers_of(
    item: ChunkModule, chunk: Any
) -> Iterator[tuple[Param, LayerWeight, CheckpointModules, str, Partition]]:
    """Each tensor of a module, or each expert's: with its target, its name there, and its split."""
    module = item.module
    for stored in _params(item, chunk):
        attr, target, partition, quantizer = stored.attr, item.target, item.partition, None
        grouped = _GROUPED.fullmatch(attr) if item.experts else None
        if grouped and item.projection is None:
            yield from _legacy_experts(item, stored, chunk.config.hidden_size)
            continue
        index = int(grouped[2]) if grouped else 0
        attr = grouped[1] if grouped else attr
        if item.projection is not None and (grouped or len(item.experts) == 1):
            target = item.expert_target(item.experts[index], item.projection)
        leaf = names.TENSORS.get(attr)
        if target is not None and target.norm and attr in names.NORM_TENSORS:
            target, leaf, partition = (
                CheckpointModules((target.norm,)),
                names.NORM_TENSORS[attr],
                Partition(),
            )
        if target is None or leaf is None:
            raise UnsupportedError(
                f"{join(item.path, stored.attr)} has no place in the checkpoint: qexport does not"
                " know this Megatron tensor. Remove it, or merge it into the model's own weights."
            )
        if attr == "weight":
            quantizer = module._modules.get("weight_quantizer")
            quantizer = quantizer[index] if isinstance(quantizer, nn.ModuleList) else quantizer
        elif partition.axis == 1:  # a row-parallel layer's bias is whole on every rank
            partition = Partition()
        inputs = module._modules.get("input_quantizer") if attr == "weight" else None
        layer = LayerWeight(
            stored.name, stored.shape, stored.dtype, stored.tensor, quantizer, inputs
        )
        yield stored, layer, target, leaf, partition


class _Reader:
    """Collects each module's weights, with the attributes that follow them."""

    def __init__(
        self,
        shapes: dict[str, tuple[int, ...]],
        sizes: ModelSizes,
        absorb: bool,
        dtype_of: Callable[[str, torch.dtype], torch.dtype],
    ) -> None:
        self.weights: list[Weight] = []
        self.params: list[Param] = []
        self.activations: dict[str, Activation] = {}
        self.skips: dict[str, str] = {}
        self.order: dict[str, int] = {}
        self.claims: dict[str, str] = {}
        self.recent = LastResult()
        self._shapes, self._sizes, self._absorb = shapes, sizes, absorb
        self._dtype_of = dtype_of
        self._positions = {name: index for index, name in enumerate(shapes)}
        self._ends = {name.rsplit(".", 2)[0]: index for name, index in self._positions.items()}

    def add_chunk(self, chunk: Any, config: Any, mtp_layers: int) -> None:
        first_mtp = config.num_hidden_layers
        for item in chunk_modules(chunk):
            if type(item.module).get_extra_state is not nn.Module.get_extra_state:
                self.skips[join(item.path, "_extra_state")] = "the trainer's own state, never read"
            if item.path.startswith("mtp") and not mtp_layers:
                self.skips["mtp.layers"] = f"a {config.model_type} checkpoint has no MTP layers"
                continue
            self._claim(item, chunk)
            for stored, layer, target, leaf, partition in layers_of(item, chunk):
                self.params.append(stored)
                modules = [target.modules]
                if item.path == "output_layer" and _stays_tied(chunk, config):
                    modules = []
                if copy := names.MTP_COPIES.get(item.path):
                    modules += [
                        (f"model.layers.{first_mtp + k}.{copy}",) for k in range(mtp_layers)
                    ]
                for each in modules:
                    self._add(item, stored, layer, target._replace(modules=each), leaf, partition)
            self._add_other_quantizers(item)

    def _claim(self, item: ChunkModule, chunk: Any) -> None:
        """Two ranks may hold one layer as replicas or shards, never as two stages."""
        groups = chunk.pg_collection
        if item.layer is not None:
            stage = f"pipeline stage {groups.pp.rank()}"
            virtual = "" if chunk.vp_stage is None else f", chunk {chunk.vp_stage}"
            self.claims[f"Layer {item.layer}"] = stage + virtual
        for expert in item.experts:
            holder = f"expert-parallel rank {groups.ep.rank()}"
            self.claims[f"Expert {expert} of layer {item.layer}"] = holder

    def _add(
        self,
        item: ChunkModule,
        stored: Param,
        layer: LayerWeight,
        target: CheckpointModules,
        leaf: str,
        partition: Partition,
    ) -> None:
        found = geometry.splits(target.fusion, layer.shape, partition, self._sizes)
        uses = sum(len(split.runs) for split in found)
        compute = functools.partial(layer.values, self._absorb)
        values = functools.partial(self.recent.get, layer, compute, uses)
        kind: Any = "buffer" if stored.is_buffer else "parameter"
        for module, split in zip(target.modules, found, strict=True):
            name = f"{module}.{leaf}"
            self._require_expected(name, split.shape, layer.origin)
            if not split.runs or (name in self.order and target.fusion == "vocabulary"):
                continue  # only padding, or the embedding again on a stage with MTP layers
            if name in self.order:
                raise InputError(f"{name} is in two of this rank's chunks. Pass each chunk once.")
            dtype = self._dtype_of(name, layer.dtype)
            weight = split_weight(layer, split, name, dtype, self._absorb, kind, values)
            if weight.scheme is not None and module.endswith("embed_tokens"):
                unpackable_reason = f"engines pack linear layers only. {USE_FOLDED}"
                weight = dataclasses.replace(weight, unpackable_reason=unpackable_reason)
            attributes, skips = split_attributes(layer, split, f"{module}.weight_quantizer")
            self.skips |= skips
            self._put([weight, *attributes], self._positions[name])
            if layer.input_quantizer is not None:
                seen = layer.shape[1], (split.offset[0], split.shape[1])
                self._add_activation(item, "input_quantizer", module, self._positions[name], *seen)

    def _add_other_quantizers(self, item: ChunkModule) -> None:
        """Those of outputs, and of the attention's queries, keys and values."""
        for attr, child in item.module._modules.items():
            if attr in ("weight_quantizer", "input_quantizer") or not quantizers.is_quantizer(
                child
            ):
                continue
            if not quantizers.changes_values(child):
                continue
            targets = [item.target] if item.target else []
            if item.projection is not None:
                targets = [item.expert_target(e, item.projection) for e in item.experts]
            if not targets:
                raise UnsupportedError(
                    f"{join(item.path, attr)} has no place in the engine's model. Disable it."
                )
            for module in (module for target in targets for module in target.modules):
                position = self._positions.get(f"{module}.weight", self._ends.get(module, 0))
                self._add_activation(item, attr, module, position, 0, (0, 1))

    def _add_activation(
        self,
        item: ChunkModule,
        attr: str,
        module: str,
        position: int,
        width: int,
        of: tuple[int, int],
    ) -> None:
        quantizer, origin = item.module._modules[attr], join(item.path, attr)
        if not quantizers.changes_values(quantizer):
            return
        if self._absorb:
            layers.require_absorbable(quantizer, origin, attr == "input_quantizer")
        name = f"{module}.{attr}"
        activation, attributes = split_activation(quantizer, name, origin, width, of)
        self._put(attributes, position)
        if activation is not None:
            self.activations[name] = activation

    def _put(self, weights: list[Weight], position: int) -> None:
        self.weights += weights
        self.order |= dict.fromkeys((weight.name for weight in weights), position)

    def _require_expected(self, name: str, shape: tuple[int, ...], origin: str) -> None:
        expected = self._shapes.get(name)
        if expected != shape:
            has = "no such tensor" if expected is None else f"the shape {list(expected)}"
            raise InputError(
                f"The trainer's {origin} gives {name} the shape {list(shape)}, and hf_config has"
                f" {has}. Pass the config of this model."
            )


def _params(item: ChunkModule, chunk: Any) -> Iterator[Param]:
    module = item.module
    if item.path == "output_layer" and borrows_embedding(chunk):
        module = chunk.embedding.word_embeddings
    for is_buffer, slots in ((False, module._parameters), (True, module._buffers)):
        for attr, tensor in slots.items():
            if tensor is None or not tensor.numel() or attr in module._non_persistent_buffers_set:
                continue
            name = join(item.path, attr)
            if isinstance(tensor, DTensor):
                raise UnsupportedError(
                    f"{name} is a DTensor: qexport does not read a Megatron model under FSDP. Use"
                    " Megatron's DistributedDataParallel with its distributed optimizer."
                )
            yield Param(name, module, attr, is_buffer, tuple(tensor.shape), tensor.dtype)


def _legacy_experts(
    item: ChunkModule, stored: Param, hidden: int
) -> Iterator[tuple[Param, LayerWeight, CheckpointModules, str, Partition]]:
    """`GroupedMLP` has all its experts in two buffers, each expert's as [input, output]."""
    count, first = len(item.experts), stored.attr == "weight1"
    width = math.prod(stored.shape) // (count * hidden)
    rows, cols = (width, hidden) if first else (hidden, width)

    def reader(index: int) -> Callable[[], Tensor]:
        return lambda: stored.tensor().view(count, cols, rows)[index].T

    for index, expert in enumerate(item.experts):
        layer = LayerWeight(f"{stored.name}[{index}]", (rows, cols), stored.dtype, reader(index))
        target = item.expert_target(expert, "linear_fc1" if first else "linear_fc2")
        yield stored, layer, target, "weight", item.partition._replace(axis=0 if first else 1)


def _stays_tied(chunk: Any, config: Any) -> bool:
    children = chunk.output_layer._modules.values()
    altered = any(quantizers.is_quantizer(it) and quantizers.changes_values(it) for it in children)
    return chunk.share_embeddings_and_output_weights and config.tie_word_embeddings and not altered


def _in_any_layer(name: str) -> str:
    return re.sub(r"layers\.\d+", "layers", name)


def _main_dtype(chunks: list[Any]) -> torch.dtype:
    sizes: Counter[torch.dtype] = Counter()
    for chunk in chunks:
        for parameter in chunk.parameters():
            sizes[parameter.dtype] += parameter.numel() * (parameter.dtype in COMPUTE_DTYPES)
    return sizes.most_common(1)[0][0] if sizes else chunks[0].config.params_dtype


def _complete(shapes: dict[str, tuple[int, ...]], mtp_layers: int, source: Source) -> Source:
    """Once every rank's weights are known: refuse a gap, and settle whether the head is tied."""
    held = {weight.name for weight in source.weights}
    tied = _HEAD in source.aliases and _HEAD not in held
    missing = [name for name in shapes if name not in held and not (tied and name == _HEAD)]
    if missing:
        more = f" and {len(missing) - 1} more tensors" if len(missing) > 1 else ""
        raise InputError(
            f"No rank holds {missing[0]}{more}, which hf_config has. Pass every virtual-pipeline"
            " chunk, a `group` with every stage and expert in it, and the config of this model."
        )
    config = dict(source.config)
    if mtp_layers:
        config["num_nextn_predict_layers"] = mtp_layers
    if _HEAD in source.aliases and not tied:
        config["tie_word_embeddings"] = False
    return dataclasses.replace(source, config=config, aliases=source.aliases if tied else {})
