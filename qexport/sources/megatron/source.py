"""Reads this rank's chunks of a Megatron-Core `GPTModel` as its share of a `Source`.

Modules are walked and `state_dict` is never called, so no `_extra_state` is made, read or sent.
"""

import dataclasses
import functools
import re
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from qexport.compat.torch import own_modules
from qexport.errors import InputError, UnsupportedError
from qexport.formats.dtypes import COMPUTE_DTYPES
from qexport.sources import quantizers
from qexport.sources.attributes import UNKNOWN_FEATURES, Features
from qexport.sources.collect import Collector
from qexport.sources.layer import LayerWeight
from qexport.sources.megatron import checks, geometry, names, reference
from qexport.sources.megatron.chunks import ChunkModule, bare, chunk_modules, wrapped_chunks
from qexport.sources.megatron.geometry import ModelSizes
from qexport.sources.megatron.tensors import ChunkTensor, tensors_of
from qexport.sources.source import ReadOptions, Sharding, Source
from qexport.sources.split import split_weight
from qexport.sources.walk import Param, QuantizerRef, join, signature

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
    expected = reference.read_reference(config, dtype)
    mtp_layers = (settings.mtp_num_layers or 0) if config.model_type == "deepseek_v3" else 0
    shapes = reference.expected_shapes(expected, config, mtp_layers)
    sizes = ModelSizes(
        settings.num_attention_heads,
        settings.num_query_groups,
        settings.kv_channels,
        config.vocab_size,
    )
    in_fp32 = {_in_any_layer(it.name) for it in expected.weights if it.dtype == torch.float32}

    def dtype_of(name: str, held: torch.dtype) -> torch.dtype:
        """A router stays in fp32 where either side keeps it so on purpose."""
        kept = _in_any_layer(name) in in_fp32 or (held == torch.float32 and main != torch.float32)
        return torch.float32 if kept else dtype

    collector = Collector(request.absorb)
    reader = _ChunkReader(collector, shapes, sizes, dtype_of)
    for chunk in chunks:
        reader.add_chunk(chunk, config, mtp_layers)

    def require_storage() -> None:
        reader.cache.clear()
        for param in reader.params:
            param.require_storage()
        checks.warn_if_gathering(wrapped)

    before = [signature(chunk) for chunk in wrapped]
    return dataclasses.replace(
        expected,
        device=lambda: next(chunks[0].parameters()).device,
        weights=collector.weights,
        changed=lambda: [signature(chunk) for chunk in wrapped] != before,
        require_storage=require_storage,
        activations=collector.activations,
        activation_quantizers=collector.activation_quantizers,
        skips=collector.skips,
        sharding=Sharding(
            collector.order, reader.claims, functools.partial(_complete, shapes, mtp_layers)
        ),
    )


class _LayerCache:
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


class _ChunkReader:
    """Adds the weights of this rank's chunks to a collector, under the checkpoint's names.

    Args:
        shapes: Every tensor of the checkpoint, in order.
        dtype_of: The dtype to send, from a tensor's name and the dtype that the trainer holds.
    """

    def __init__(
        self,
        collector: Collector,
        shapes: dict[str, tuple[int, ...]],
        sizes: ModelSizes,
        dtype_of: Callable[[str, torch.dtype], torch.dtype],
    ) -> None:
        self.params: list[Param] = []
        self.claims: dict[str, str] = {}
        self.cache = _LayerCache()
        self._collector, self._shapes, self._sizes = collector, shapes, sizes
        self._dtype_of = dtype_of
        self._positions = {name: index for index, name in enumerate(shapes)}
        self._ends = {name.rsplit(".", 2)[0]: index for name, index in self._positions.items()}

    def add_chunk(self, chunk: Any, config: Any, mtp_layers: int) -> None:
        mtp_numbers = range(config.num_hidden_layers, config.num_hidden_layers + mtp_layers)
        for item in chunk_modules(chunk):
            self._collector.skip_extra_state(item.module, item.path)
            if item.path.startswith("mtp") and not mtp_layers:
                reason = f"a {config.model_type} checkpoint has no MTP layers"
                self._collector.skips["mtp.layers"] = reason
                continue
            self._claim(item, chunk)
            for tensor in tensors_of(item, chunk):
                self.params.append(tensor.param)
                if not (item.path == "output_layer" and _stays_tied(chunk, config)):
                    self._add(item, tensor, tensor.target.modules)
                if copy := names.MTP_COPIES.get(item.path):
                    for number in mtp_numbers:
                        self._add(item, tensor, (f"model.layers.{number}.{copy}",))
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

    def _add(self, item: ChunkModule, tensor: ChunkTensor, modules: tuple[str, ...]) -> None:
        """Add one of Megatron's tensors as those of the checkpoint's `modules` that it fuses."""
        collector, layer, fusion = self._collector, tensor.layer, tensor.target.fusion
        splits = geometry.splits(fusion, layer.shape, tensor.partition, self._sizes)
        reads = sum(len(split.runs) for split in splits)
        values = functools.partial(self.cache.values, layer, collector.absorb, reads)
        for module, split in zip(modules, splits, strict=True):
            name = f"{module}.{tensor.leaf}"
            self._require_expected(name, split.shape, layer.origin)
            if not split.runs or (name in collector.order and fusion == "vocabulary"):
                continue  # only padding, or the embedding again on a stage with MTP layers
            if name in collector.order:
                raise InputError(f"{name} is in two of this rank's chunks. Pass each chunk once.")
            weight = split_weight(
                layer,
                split,
                name,
                self._dtype_of(name, layer.dtype),
                collector.absorb,
                kind=tensor.param.kind,
                is_linear=not module.endswith("embed_tokens"),
                values=values,
            )
            collector.position = self._positions[name]
            collector.add(weight)
            if layer.weight_quantizer is not None:
                collector.add_weight_quantizer(layer, split, f"{module}.weight_quantizer")
            if layer.input_quantizer is not None:
                ref = QuantizerRef(item.path, "input_quantizer", item.module)
                features = Features.of_input(layer, split)
                collector.add_activation_quantizer(
                    ref, f"{module}.input_quantizer", features, before_weight=True
                )

    def _add_other_quantizers(self, item: ChunkModule) -> None:
        """Those of outputs, and of the attention's queries, keys and values."""
        for attr, child in own_modules(item.module).items():
            if attr in ("weight_quantizer", "input_quantizer") or not _changes_values(child):
                continue
            targets = [item.target] if item.target else []
            if item.projection is not None:
                targets = [item.expert_target(e, item.projection) for e in item.experts]
            if not targets:
                raise UnsupportedError(
                    f"{join(item.path, attr)} has no place in the engine's model. Disable it."
                )
            ref = QuantizerRef(item.path, attr, item.module)
            for module in (module for target in targets for module in target.modules):
                position = self._positions.get(f"{module}.weight", self._ends.get(module, 0))
                self._collector.position = position
                self._collector.add_activation_quantizer(ref, f"{module}.{attr}", UNKNOWN_FEATURES)

    def _require_expected(self, name: str, shape: tuple[int, ...], origin: str) -> None:
        expected = self._shapes.get(name)
        if expected != shape:
            has = "no such tensor" if expected is None else f"the shape {list(expected)}"
            raise InputError(
                f"The trainer's {origin} gives {name} the shape {list(shape)}, and hf_config has"
                f" {has}. Pass the config of this model."
            )


def _changes_values(module: object) -> bool:
    return quantizers.is_quantizer(module) and quantizers.changes_values(module)


def _stays_tied(chunk: Any, config: Any) -> bool:
    altered = any(map(_changes_values, chunk.output_layer.children()))
    return chunk.share_embeddings_and_output_weights and config.tie_word_embeddings and not altered


def _in_any_layer(name: str) -> str:
    return re.sub(r"layers\.\d+", "layers", name)


def _main_dtype(chunks: list[Any]) -> torch.dtype:
    sizes: Counter[torch.dtype] = Counter()
    for chunk in chunks:
        for parameter in chunk.parameters():
            if parameter.dtype in COMPUTE_DTYPES:
                sizes[parameter.dtype] += parameter.numel()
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
