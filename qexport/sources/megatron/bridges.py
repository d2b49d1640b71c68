"""Placements that come from a Megatron-Bridge or mbridge object."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from qexport.compat import megatron_bridge as compat
from qexport.errors import InputError
from qexport.sources.megatron import rearrangement
from qexport.sources.megatron.geometry import Fusion, ModelSizes, Partition
from qexport.sources.megatron.placement import Placement, Placer, fused
from qexport.sources.megatron.rearrangement import Conversion, Gather, Rearrangement
from qexport.sources.megatron.tensors import ChunkTensor
from qexport.sources.split import Split

Shapes = Mapping[str, tuple[int, ...]]

_PARALLELISM = {
    "ColumnParallelMapping": "column",
    "RowParallelMapping": "row",
    "ReplicatedMapping": "replicated",
    "DirectMapping": "replicated",
}
_FUSIONS: dict[str, tuple[Fusion, tuple[str, ...]]] = {
    "QKVMapping": ("qkv", ("q", "k", "v")),
    "GatedMLPMapping": ("gated", ("gate", "up")),
}
_AS_TRANSFORMER_ENGINE = (
    (r"\.input_layernorm\.(\w+)$", r".self_attention.linear_qkv.layer_norm_\1"),
    (r"\.pre_mlp_layernorm\.(\w+)$", r".mlp.linear_fc1.layer_norm_\1"),
    (r"\.(q|kv)_layernorm\.(\w+)$", r".linear_\1_up_proj.layer_norm_\2"),
    (r"\.local_experts\.(\d+)(\.linear_fc[12]\.\w+)$", r"\2\1"),
)


def require_bridge(bridge: object) -> None:
    if not (compat.is_megatron_bridge(bridge) or compat.is_mbridge(bridge)):
        raise InputError(
            "bridge must be Megatron-Bridge's AutoBridge, or what mbridge's AutoBridge returns,"
            f" not a {type(bridge).__name__}."
        )


def placer(bridge: Any, config: Any, sizes: ModelSizes, shapes: Shapes) -> Placer:
    """`config` is Megatron's. `shapes` are the checkpoint's, as far as they are known."""
    if compat.is_mbridge(bridge):
        return _Mbridge(bridge, sizes)
    return _Bridge(bridge, config, sizes, shapes)


class Names:
    """The checkpoint's names for a tensor, without regard to where its elements go."""

    def __init__(self, bridge: Any) -> None:
        self._bridge = bridge
        self._registry = (
            None if compat.is_mbridge(bridge) else compat.family_bridge(bridge).mapping_registry()
        )

    def of(self, name: str) -> list[str]:
        if self._registry is None:
            return _mbridge_lookup(self._bridge, name)[1]
        mapping = _lookup(self._registry, name)
        return [] if mapping is None else _targets(mapping)


def _spellings(name: str) -> list[str]:
    """Bridges may know only Transformer Engine's modules, and one release's name for MTP's."""
    found = [name, *(re.sub(old, new, name) for old, new in _AS_TRANSFORMER_ENGINE)]
    older = [it.replace(".mtp_model_layer.", ".transformer_layer.") for it in found]
    newer = [it.replace(".transformer_layer.", ".mtp_model_layer.") for it in found]
    return list(dict.fromkeys((*found, *older, *newer)))


def _lookup(registry: Any, name: str) -> Any:
    return next(filter(None, map(registry.megatron_to_hf_lookup, _spellings(name))), None)


def _targets(mapping: Any) -> list[str]:
    return [mapping.hf_param] if isinstance(mapping.hf_param, str) else [*mapping.hf_param.values()]


def _mbridge_lookup(bridge: Any, name: str) -> tuple[str | None, list[str]]:
    # It matches parts of names, so an expert's own name might pass for a dense layer's.
    for spelling in (it for it in _spellings(name) if ".local_experts." not in it):
        if found := compat.mbridge_names(bridge, spelling):
            return spelling, found
    return None, []


class _Traces:
    """Layers and experts repeat, so each kind of tensor is traced once."""

    def __init__(self) -> None:
        self._known: dict[object, list[Split | Rearrangement]] = {}

    def of(
        self, tensor: ChunkTensor, convert: Conversion, targets: list[str]
    ) -> dict[str, Split | Rearrangement]:
        kinds = tuple(re.sub(r"\d+", "", it) for it in (tensor.name, *targets))
        key = (kinds, tensor.layer.shape)
        if key in self._known:
            return dict(zip(targets, self._known[key], strict=True))
        found = rearrangement.trace(convert, key[1], tensor.item.ranks, tensor.layer.origin)
        if found.keys() == set(targets):
            self._known[key] = [found[name] for name in targets]
        return found


class _Bridge:
    def __init__(self, bridge: Any, config: Any, sizes: ModelSizes, shapes: Shapes) -> None:
        self._config = config
        self._family, self._sizes, self._shapes = compat.family_bridge(bridge), sizes, shapes
        self._registry, self._traces = self._family.mapping_registry(), _Traces()

    def place(self, tensor: ChunkTensor) -> list[Placement] | None:
        if (mapping := _lookup(self._registry, tensor.name)) is None:
            return None
        stacked = bool(getattr(mapping, "is_grouped_export", False))
        if not stacked and (plain := self._plain(tensor, mapping)) is not None:
            # Some families copy, drop or change a tensor after its mapping has converted it.
            given = {it.name: torch.empty(it.where.shape, device="meta") for it in plain}
            origins = {id(given[it.name]): it.where for it in plain}
            final = self._finished(tensor, mapping, dict(given))
            if all(id(it) in origins for it in final.values()):
                return [Placement(name, origins[id(it)]) for name, it in final.items()]
            if tensor.item.holds_vocabulary:  # too large to trace, and only ever copied
                return [Placement(name, plain[0].where) for name in final]

        def convert(shard: Tensor, gather: Gather) -> dict[str, Tensor]:
            with compat.without_collectives(gather, self._config):
                found = mapping.megatron_to_hf(shard, tensor.item.module)
            if not stacked:
                return self._finished(tensor, mapping, found)
            return {name: self._as_stacked(mapping, name, it) for name, it in found.items()}

        found = self._traces.of(tensor, convert, _targets(mapping))
        return [Placement(name, where, stacked) for name, where in found.items()]

    def _plain(self, tensor: ChunkTensor, mapping: Any) -> list[Placement] | None:
        """For the mappings that hold most weights. By exact class: a subclass may add to them."""
        kind, module, ranks = type(mapping).__name__, tensor.item.module, tensor.item.ranks
        config = getattr(module, "config", None)
        if kind in _FUSIONS and config is not None and not config.attention_output_gate:
            fusion, keys = _FUSIONS[kind]
            heads = (config.num_attention_heads, config.num_query_groups, config.kv_channels)
            sizes = ModelSizes(*heads, self._sizes.vocabulary)
            rows = (sizes.heads + 2 * sizes.groups) * sizes.head_size
            if fusion == "qkv" and rows != tensor.layer.shape[0] * ranks.size:
                return None
            return fused(tuple(mapping.hf_param[it] for it in keys), fusion, tensor, ranks, sizes)
        if kind == "AutoMapping" and mapping.permute_dims is None:
            parallelism = compat.parallelism(mapping, module)
        elif kind in _PARALLELISM:
            parallelism = _PARALLELISM[kind]
        else:
            return None
        if parallelism == "replicated" or (parallelism == "row" and len(tensor.layer.shape) == 1):
            ranks = Partition()
        if not tensor.layer.shape:
            return None
        fusion = "vocabulary" if tensor.item.holds_vocabulary else "none"
        partition = ranks._replace(axis=int(parallelism == "row"))
        return fused((mapping.hf_param,), fusion, tensor, partition, self._sizes)

    def _finished(self, tensor: ChunkTensor, mapping: Any, found: dict[str, Tensor]) -> Any:
        from megatron.bridge.models.conversion.model_bridge import WeightConversionTask

        task = WeightConversionTask(
            param_name=tensor.param.name,
            global_param_name=tensor.name,
            mapping=mapping,
            megatron_module=tensor.item.module,
        )
        # Shown the checkpoint's tensors, some would add its constants or its quantization.
        return self._family.maybe_modify_converted_hf_weight(task, found, {})

    def _as_stacked(self, mapping: Any, name: str, expert: Tensor) -> Tensor:
        fits = self._shapes.get(name, ())[1:] == expert.shape
        return expert.mT if getattr(mapping, "transpose_on_export", False) and not fits else expert


class _Mbridge:
    def __init__(self, bridge: Any, sizes: ModelSizes) -> None:
        self._bridge, self._sizes, self._traces = bridge, sizes, _Traces()

    def place(self, tensor: ChunkTensor) -> list[Placement] | None:
        name, targets = _mbridge_lookup(self._bridge, tensor.name)
        if name is None:
            return None
        if tensor.item.holds_vocabulary:
            return fused((targets[0],), "vocabulary", tensor, tensor.partition, self._sizes)
        own = tensor.param.slots[tensor.param.attr]
        divided = getattr(own, "tensor_model_parallel", False) or tensor.partition.size > 1
        if tensor.item.axis is not None and not compat.mbridge_rearranges(self._bridge):
            fusion: Fusion = ("none", "gated", "qkv")[len(targets) - 1]
            return fused(tuple(targets), fusion, tensor, tensor.partition, self._sizes)

        def convert(shard: Tensor, gather: Gather) -> dict[str, Tensor]:
            shards = gather(shard) if divided else [shard]
            return compat.mbridge_convert(self._bridge, name, shards, own)

        return [Placement(*each) for each in self._traces.of(tensor, convert, targets).items()]
