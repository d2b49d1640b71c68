"""Reads this rank's chunks of a Megatron-Core model as its share of a `Source`.

Modules are walked and `state_dict` is never called, so no `_extra_state` is made, read or sent.
"""

import dataclasses
import functools
import re
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from qexport.compat.megatron import is_hybrid
from qexport.compat.megatron_bridge import config_of
from qexport.compat.torch import own_parameters
from qexport.errors import UnsupportedError
from qexport.formats.dtypes import COMPUTE_DTYPES
from qexport.sources.collect import Collector
from qexport.sources.live import LiveTensors, ParamTensors, trained_tensors
from qexport.sources.megatron import (
    bridge_matching,
    bridges,
    checks,
    gathering,
    hf_config,
    matching,
    reference,
    routing,
)
from qexport.sources.megatron.chunks import (
    bare_chunks,
    chunk_modules,
    is_paired,
    language_model,
    wrapped_chunks,
)
from qexport.sources.megatron.families import FAMILIES
from qexport.sources.megatron.geometry import ModelSizes
from qexport.sources.megatron.hf_config import HfConfig
from qexport.sources.megatron.placement import FamilyPlacer, Placer
from qexport.sources.megatron.reader import ChunkReader
from qexport.sources.megatron.reference import Checkpoint
from qexport.sources.megatron.resharding import AmaxOrder
from qexport.sources.source import ReadOptions, Sharding, Source
from qexport.sources.structure import Structure

_PASS_BRIDGE = "Pass bridge=, the Megatron-Bridge or mbridge object of its family."
_OTHER_FAMILY = f" Or is it of a family that qexport does not know? {_PASS_BRIDGE}"


def read(model: Any, request: ReadOptions) -> Source:
    wrapped, chunks, bridge = wrapped_chunks(model), bare_chunks(model), request.bridge
    text = language_model(chunks[0])
    matching.require_supported(text)
    checks.require_language_head(chunks)
    if fused := checks.fused_past_quantizers(chunks):
        raise checks.fuser_error(fused)
    checks.warn_if_unconverted(chunks)
    config = _config(chunks[0], request)

    main, settings = _main_dtype(chunks), text.config
    dtype = request.dtype or (settings.autocast_dtype if settings.enable_autocast else None) or main
    mtp_layers = _mtp_layers(text, config, bridged=bridge is not None)
    checkpoint = reference.read(config, dtype, mtp_layers, bridged=bridge is not None)
    collector = Collector(request.absorb)
    reader = ChunkReader(
        collector,
        _placer(text, config, checkpoint, bridge),
        checkpoint,
        _copies(config, checkpoint),
        _dtypes(checkpoint, main),
        "" if bridge is not None else _OTHER_FAMILY,
    )
    for chunk in chunks:
        reader.add_chunk(chunk)
    amax_order, experts = AmaxOrder(chunks), routing.experts_of(chunks)
    if not request.absorb:
        routing.require_applied_after(experts)

    def require_storage() -> None:
        reader.cache.clear()
        gathering.finish(wrapped, request.ranks)
        held.require_storage()
        amax_order.require_as_weights()

    def state() -> list[object]:
        return [*map(routing.is_applied_after, experts.values()), amax_order.loads()]

    def changed() -> bool:
        return any(map(Structure.changed, structures, wrapped)) or state() != before

    held, structures, before = ParamTensors(reader.params), list(map(Structure, wrapped)), state()
    complete = functools.partial(checkpoint.complete, settings.num_moe_experts)
    live = LiveTensors(reader.params, chunks)
    return dataclasses.replace(
        checkpoint.source,
        device=lambda: next(chunks[0].parameters()).device,
        weights=collector.weights,
        changed=changed,
        require_storage=require_storage,
        activations=collector.activations,
        activation_quantizers=collector.activation_quantizers,
        skips=collector.skips,
        sharding=Sharding(collector.order, reader.claims, complete),
        tensors=live,
        trained=trained_tensors(reader.params),
        calibrated=live.calibrated,
    )


def _config(chunk: Any, request: ReadOptions) -> HfConfig:
    """The checkpoint's config, once the model is known to compute what that says."""
    text, given, bridge = language_model(chunk), request.hf_config, request.bridge
    # A hybrid model is one of qexport's families if it only has each of their layers as two.
    plain = text is chunk and (is_paired(text) or not is_hybrid(text))
    if bridge is not None:
        bridges.require_bridge(bridge)
        config = hf_config.load(config_of(bridge) if given is None else given)
        if plain and config.model_type in FAMILIES:
            matching.require_match(text, config)
        else:
            if given is not None:
                bridge_matching.require_same_config(config, hf_config.load(config_of(bridge)))
            bridge_matching.require_match(text, bridge, config)
        return config
    if not plain:
        raise UnsupportedError(
            f"None of the families that qexport knows is built like this {type(chunk).__name__}."
            f" {_PASS_BRIDGE}"
        )
    if given is None:
        return matching.derive(text)
    config = hf_config.load(given)
    if config.model_type not in FAMILIES:
        raise UnsupportedError(
            f"hf_config has the model type {config.model_type!r}, and qexport knows Megatron's"
            f" names for {', '.join(FAMILIES)}. {_PASS_BRIDGE}"
        )
    matching.require_match(text, config)
    return config


def _mtp_layers(text: Any, config: HfConfig, bridged: bool) -> int:
    family, count = FAMILIES.get(config.model_type), text.config.mtp_num_layers or 0
    if family is not None and (family.mtp is None or (is_paired(text) and not bridged)):
        return 0
    return min(count, 1) if getattr(text.config, "mtp_use_repeated_layer", False) else count


def _placer(text: Any, config: HfConfig, checkpoint: Checkpoint, bridge: Any) -> Placer:
    own, stated = text.config, checkpoint.text_config
    heads = (own.num_attention_heads, own.num_query_groups, own.kv_channels)
    sizes = ModelSizes(*heads, stated.get("vocab_size") or text.vocab_size)
    if bridge is not None:
        return bridges.placer(bridge, own, sizes, checkpoint.shapes)
    family = FAMILIES[config.model_type]
    return FamilyPlacer(family, sizes, stated["num_hidden_layers"], is_paired(text))


def _copies(config: HfConfig, checkpoint: Checkpoint) -> dict[str, list[str]]:
    if (family := FAMILIES.get(config.model_type)) is None or (mtp := family.mtp) is None:
        return {}
    layers = config.built.num_hidden_layers
    prefixes = [mtp.prefix_of(index, layers) for index in range(checkpoint.mtp_layers)]
    return {
        f"{module}.weight": [f"{prefix}.{copy}.weight" for prefix in prefixes]
        for module, copy in mtp.copies.items()
    }


def _dtypes(checkpoint: Checkpoint, main: torch.dtype) -> Callable[[str, torch.dtype], torch.dtype]:
    def in_any_layer(name: str) -> str:
        return re.sub(r"layers\.\d+", "layers", name)

    weights = checkpoint.source.weights
    in_fp32 = {in_any_layer(it.name) for it in weights if it.dtype == torch.float32}

    def dtype_of(name: str, held: torch.dtype) -> torch.dtype:
        """A router stays in fp32 where either side keeps it so on purpose."""
        if held not in COMPUTE_DTYPES:
            return held
        kept = in_any_layer(name) in in_fp32 or (held == torch.float32 and main != torch.float32)
        return torch.float32 if kept else checkpoint.source.dtype

    return dtype_of


def _main_dtype(chunks: list[Any]) -> torch.dtype:
    sizes: Counter[torch.dtype] = Counter()
    for item in (item for chunk in chunks for item in chunk_modules(chunk)):
        for parameter in own_parameters(item.module).values():
            if parameter is not None and parameter.dtype in COMPUTE_DTYPES:
                sizes[parameter.dtype] += parameter.numel()
    return sizes.most_common(1)[0][0] if sizes else language_model(chunks[0]).config.params_dtype
