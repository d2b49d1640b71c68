"""Reads a Transformers model as a `Source`."""

import functools
from typing import Any

from torch import nn

from qexport.compat import fsdp1_hooks
from qexport.errors import UnsupportedError
from qexport.layouts.fusion import DECLARED
from qexport.sources import deferred, flat, quantizers
from qexport.sources.collect import Collector
from qexport.sources.live import LiveTensors, ParamTensors, trained_tensors
from qexport.sources.placeholders import require_values
from qexport.sources.sharded import ShardedParam, walk_sharded
from qexport.sources.source import ReadOptions, Source
from qexport.sources.structure import Structure
from qexport.sources.tokenizer_files import tokenizer_files
from qexport.sources.transformers import config, sharded
from qexport.sources.transformers.architecture import extra_heads
from qexport.sources.transformers.names import (
    CheckpointTensor,
    checkpoint_tensors,
    module_renames,
)
from qexport.sources.transformers.stacks import (
    stack_of,
)
from qexport.sources.transformers.weights import add_tensor, differs, packs_stacks
from qexport.sources.walk import Param, QuantizerRef, join
from qexport.sources.wrappers import autocast_dtype, unwrap
from qexport.wire.settings import UNCHECKED


def read(wrapped: nn.Module, request: ReadOptions) -> Source:
    model: Any = unwrap(wrapped)
    if getattr(model, "hf_quantizer", None) is not None:
        raise UnsupportedError(
            "The model was loaded from a quantized checkpoint, so it has no full-precision"
            " weights to export. Load it with qexport.load_dequantized."
        )
    flat.cast_buffers(wrapped)
    items, sharding = walk_sharded(wrapped)
    collector = Collector(request.absorb)
    heads = extra_heads(model)
    items = _without_heads(items, heads, collector)
    params = [item for item in items if isinstance(item, Param)]
    require_values(model, params)
    for param in params:
        _require_readable(param)
        collector.skip_extra_state(param.module, param.name.rpartition(".")[0])
    _require_placements(model, params)
    dtype, dtype_of = config.wire_dtypes(model, params, request.dtype or autocast_dtype(wrapped))
    # All stacks or none: engines' loaders read every expert after the first stack as a stack.
    per_expert = request.packs and any(stack_of(it) and it.changes(absorb=False) for it in params)
    tensors = checkpoint_tensors(
        model, params, request.known, per_expert and not packs_stacks(request)
    )
    renames = module_renames(tensors)
    by_name = {each.name: each for each in params}
    ties, untied = _ties(model, by_name, request.absorb)

    entries = _in_model_order([item for item in items if item.name not in ties], tensors)
    for position, entry in enumerate(entries):
        collector.position = position
        if isinstance(entry, QuantizerRef):
            module = renames.get(entry.module_name, entry.module_name)
            collector.add_activation_quantizer(entry, join(module, entry.path))
        else:
            add_tensor(collector, model, entry, request, dtype_of(entry.params[0]))
    names = [entry.name for entry in entries if isinstance(entry, CheckpointTensor)]
    sharding.order = collector.order
    sharding.complete = functools.partial(sharded.require_all, names)

    def saved_name(name: str) -> str:
        module, _, leaf = name.rpartition(".")
        return join(renames.get(module, module), leaf)

    def declared() -> str:
        return repr([getattr(model.config, key, None) for key in (DECLARED, UNCHECKED)])

    def changed() -> bool:
        if structure.changed(wrapped) or declared() != declared_before:
            return True
        return _ties(model, by_name, request.absorb)[0] != ties

    structure, declared_before = Structure(wrapped), declared()
    sent = [each for each in params if each.name not in ties]
    live = LiveTensors(sent, [wrapped])
    return Source(
        config=config.engine_config(model, dtype, untied, without_heads=bool(heads)),
        dtype=dtype,
        device=lambda: params[0].device,
        weights=collector.weights,
        changed=changed,
        require_storage=ParamTensors(params).require_storage,
        activations=collector.activations,
        activation_quantizers=collector.activation_quantizers,
        split_inputs=tuple(collector.split_inputs),
        aliases={saved_name(name): saved_name(target) for name, target in ties.items()},
        skips=collector.skips,
        module_names={saved: own for own, saved in renames.items()},
        tokenizer_files=lambda: tokenizer_files(
            model.config, getattr(model, "generation_config", None)
        ),
        sharding=sharding if any(isinstance(each, ShardedParam) for each in params) else None,
        deferred=lambda: deferred.calibration_of(model),
        tensors=live,
        trained=trained_tensors(sent),
        calibrated=live.calibrated,
    )


def _without_heads(
    items: list[Param | QuantizerRef], heads: dict[str, str], collector: Collector
) -> list[Param | QuantizerRef]:
    kept = []
    for item in items:
        if (reason := heads.get(item.name.partition(".")[0])) is None:
            kept.append(item)
        else:
            collector.skips[item.name] = reason
    return kept


def _in_model_order(
    items: list[Param | QuantizerRef], tensors: list[CheckpointTensor]
) -> list[CheckpointTensor | QuantizerRef]:
    """`items`, with each parameter replaced by the checkpoint's tensors that begin in it."""
    by_param: dict[Param, list[CheckpointTensor]] = {}
    for saved in tensors:
        by_param.setdefault(saved.params[0], []).append(saved)
    entries: list[CheckpointTensor | QuantizerRef] = []
    for item in items:
        entries += by_param.get(item, []) if isinstance(item, Param) else [item]
    return entries


def _require_readable(param: Param) -> None:
    matrix = param.attr == "weight" and isinstance(param.module, nn.Linear | nn.Embedding)
    if matrix and len(param.shape) != 2:
        raise UnsupportedError(
            f"{param.name} has the shape {list(param.shape)}: something that qexport does not"
            " know has partitioned it. Gather the model's weights before exporting."
        )
    fsdp1 = param.flat is not None and param.flat.trainer == "FSDP1"
    lost = fsdp1 and not param.adapted_first and fsdp1_hooks.skips_quantizer(param.module)
    if lost and param.changes(absorb=False):
        raise UnsupportedError(
            f"{param.name} has a quantizer that its forward pass skips, as ModelOpt's layers do"
            " under FSDP1 unless qexport has prepared them. Call qexport.recalibrate(model) before"
            " training, or quantize with qexport.quantize."
        )


def _require_placements(model: Any, params: list[Param]) -> None:
    """Older Transformers keep a rank's slices as plain tensors, which would pass for the whole."""
    placed = any(isinstance(each, ShardedParam) and each.shard.spec is not None for each in params)
    if (getattr(model, "_tp_size", None) or 1) > 1 and not placed:
        raise UnsupportedError(
            "This Transformers shards a model for tensor parallelism without DTensors, so qexport"
            " cannot place the shards. Load it without tp_plan and use parallelize_module or"
            " fully_shard, or upgrade to Transformers 5.27."
        )


def _ties(model: Any, by_name: dict[str, Param], absorb: bool) -> tuple[dict[str, str], bool]:
    """The tensors that the engine can tie to another, and whether the config must be untied."""
    declared = getattr(model, "all_tied_weights_keys", None) or {}
    ties = {name: target for name, target in declared.items() if target in by_name}
    for name, target in ties.items():
        head, table = by_name.get(name), by_name[target]
        if head is None:
            continue
        shared = head.slots[head.attr] is table.slots[table.attr]
        scaled = head.input_ref is not None and quantizers.changes_values(head.input_ref.quantizer)
        if not shared or scaled or differs(head, absorb) or differs(table, absorb):
            return {}, True
    return ties, False
