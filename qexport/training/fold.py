"""Bakes fake quantization into a model's own weights, for good or for a while."""

import contextlib
import dataclasses
import logging
from collections import Counter
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn

from qexport.compat.torch import own_modules, own_parameters
from qexport.errors import BadValueError, UnsupportedError
from qexport.sources import deferred, flat, lora, quantizers, wrappers
from qexport.sources.devices import computing_on
from qexport.sources.folded import ATTRIBUTE, FoldRecord, new_record, record_of
from qexport.sources.fsdp1_root import with_fsdp1_root
from qexport.sources.layer import require_absorbable
from qexport.sources.megatron.chunks import (
    borrows_embedding,
    is_megatron,
    language_model,
    wrapped_chunks,
)
from qexport.sources.passes.watch import settle_unquantized
from qexport.sources.quantizers import Quantizer
from qexport.sources.sharded import ShardedParam, walk_sharded
from qexport.sources.training_device import training_device
from qexport.sources.walk import Param, QuantizerRef
from qexport.training import sharded
from qexport.training.megatron import as_module, changing, student_alone
from qexport.training.swaps import Swaps
from qexport.training.types import AnyModel, Model

log = logging.getLogger(__name__)


@torch.no_grad()
def fold_weights(model: Model, keep_attrs: bool = False) -> Model:
    """Replace each quantized weight, in place, by the one that the forward pass uses.

    The model then trains without weight quantization, until `quantize` is called again.

    Args:
        keep_attrs: Keep the quantizers' amax and scales, and go on quantizing activations, so
            that the model computes what it did. Otherwise pre-quant scales and low-rank terms are
            folded in too, and every quantizer is switched off and emptied.
    """
    with changing(model), computing_on(training_device(as_module(model))):
        return _fold(model, keep_attrs)


def _fold(model: Model, keep_attrs: bool) -> Model:
    root, items = _items(model)
    if tied := _inseparable_heads(root, items, absorb=not keep_attrs):
        raise UnsupportedError(
            f"{next(iter(tied.values()))} is quantized and shares the embedding's weight, and this"
            " trainer cannot untie the two. Leave it unquantized, or use qexport.folded."
        )
    params = [item for item in items if isinstance(item, Param)]
    if not keep_attrs:
        _require_absorbable(items)
    changing = [each for each in params if each.changes(absorb=not keep_attrs)]
    _require_finite(changing)
    marked = [it for it in params if any(record_of(ref.quantizer) for ref in it.weight_refs)]
    folding = list(dict.fromkeys([*changing, *marked]))
    uses = Counter(id(each.slots[each.attr]) for each in params)
    for each in changing:
        parameter = each.slots[each.attr]
        if isinstance(each, ShardedParam):
            _fold_shard(each, not keep_attrs)
            continue
        if uses[id(parameter)] > 1:
            # A tied head: the embedding must keep its own values.
            uses[id(parameter)] -= 1
            values = _folded_values(each, not keep_attrs, torch.empty_like(parameter))
            each.slots[each.attr] = nn.Parameter(values, parameter.requires_grad)
            _untie(root)
        else:
            _folded_values(each, not keep_attrs, parameter.data)
        for adapter in _folded_adapters(each):
            lora.lora_factors(each.adapter, adapter)[1].zero_()
    records = {each: new_record(_resumable(each, keep_attrs), each) for each in folding}
    # A LoRA layer's base has a quantizer of its own, for when the adapters are off.
    others = new_record(keep_attrs)
    marks = {ref.quantizer: records[each] for each in folding for ref in each.weight_refs}
    for quantizer in _quantizers(root, weights_only=True):
        if quantizer in marks or quantizers.quantizes(quantizer) or record_of(quantizer):
            _mark(quantizer, marks.get(quantizer, others))
    for quantizer in _quantizers(root, weights_only=keep_attrs):
        for stage in quantizers.stages(quantizer):
            quantizers.switch_off(stage, keep_attrs)
    return model


@contextlib.contextmanager
def folded(model: Model) -> Iterator[Model]:
    """Inside, the model computes the same without quantizing its weights on every pass.

    It holds a second copy of the quantized weights meanwhile, and they take no gradient.
    Afterwards the model has its own parameters and quantizers again, and those are also what
    `save_pretrained` writes inside.
    """
    with changing(model):
        root, items = _items(model)
    swaps = Swaps()
    try:
        with student_alone(model), computing_on(training_device(root)):
            _fold_reversibly(root, items, swaps)
        with swaps.undone_while_saving(root):
            yield model
    finally:
        swaps.exchange()
        sharded.reshard(root)


@torch.no_grad()
def _fold_reversibly(root: nn.Module, items: list[Param | QuantizerRef], swaps: Swaps) -> None:
    tied = _inseparable_heads(root, items, absorb=False)  # these go on quantizing
    resumable = True
    for each in items:
        if isinstance(each, QuantizerRef) or not each.changes(absorb=False):
            continue
        if each.weight_refs[0].quantizer in tied:
            continue
        resumable = resumable and _resumable(each, keep_attrs=True)
        if isinstance(each, ShardedParam):
            for shard in sharded.written_by_fold(each):
                swaps.keep_values(shard)
            _fold_shard(each, absorb=False)
            continue
        values = _folded_values(each, False, torch.empty_like(each.tensor()))
        swaps.replace(each.slots, each.attr, nn.Parameter(values, requires_grad=False))
        for adapter in _folded_adapters(each):
            b = each.adapter.lora_B[adapter]
            zeros = nn.Parameter(torch.zeros_like(b.weight), requires_grad=False)
            swaps.replace(own_parameters(b), "weight", zeros)
    for quantizer in _quantizers(root, weights_only=True):
        if quantizer in tied or not quantizers.changes_values(quantizer):
            continue
        for stage in quantizers.stages(quantizer):
            swaps.keep_attributes(stage)
        _mark(quantizer, new_record(resumable))
        for stage in quantizers.stages(quantizer):
            quantizers.switch_off(stage, keep_attrs=True)


def _mark(quantizer: Quantizer, record: FoldRecord) -> None:
    for stage in quantizers.stages(quantizer):
        if stage.is_enabled or ATTRIBUTE in vars(stage):
            stage.__dict__[ATTRIBUTE] = record


def _resumable(param: Param, keep_attrs: bool) -> bool:
    """A weight that was rotated or scaled on its way would be so twice."""
    for quantizer in (ref.quantizer for ref in param.weight_refs):
        earlier = record_of(quantizer)
        scaled = quantizers.rotates(quantizer) or quantizers.pre_quant_scale(quantizer) is not None
        if scaled or (earlier is not None and not earlier["resumable"]):
            return False
    return keep_attrs


def _items(model: AnyModel) -> tuple[nn.Module, list[Param | QuantizerRef]]:
    root = with_fsdp1_root(as_module(model))
    if calibrate := deferred.calibration_of(wrappers.unwrap(root)):
        calibrate()
    sharded.reshard(root)
    flat.cast_buffers(root)
    _require_no_bypass(root)
    items = walk_sharded(root)[0]
    for each in items:
        if isinstance(each, Param) and each.changes(absorb=True):
            _require_writable(each)
    return root, items


def _require_no_bypass(root: nn.Module) -> None:
    for origin, reader in settle_unquantized(root)[:1]:
        message = (
            f"The forward pass reads {origin} without its quantizer, in {reader}, so folding"
            " changes what the model computes. Turn that kernel off and run another forward pass in"
            " training mode, or disable those layers' quantizers."
        )
        if not dist.is_initialized() or dist.get_world_size() == 1:
            raise UnsupportedError(message)
        log.warning("%s", message)  # the others may not have seen it, and would wait for this rank


def _require_writable(param: Param) -> None:
    zero3 = param.flat is not None and param.flat.trainer == "ZeRO-3"
    if zero3 or param.offload_hook is not None:
        trainer = "ZeRO-3" if zero3 else "Accelerate's offloading"
        raise UnsupportedError(
            f"{trainer} keeps its own copies of {param.name}, so it cannot be folded in place."
            " export_for_rollout(model, keep_attrs=False).save(folder) writes the folded model."
        )


def _inseparable_heads(
    root: nn.Module, items: list[Param | QuantizerRef], absorb: bool
) -> dict[Quantizer, str]:
    """The quantizers and names of heads whose weight FSDP2 or Megatron shares with an embedding."""
    shards = [each for each in items if isinstance(each, ShardedParam)]
    uses = Counter(id(each.slots[each.attr]) for each in shards)
    tied = {
        each.weight_refs[0].quantizer: each.name
        for each in shards
        if uses[id(each.slots[each.attr])] > 1 and each.changes(absorb)
    }
    if is_megatron(root):
        for chunk in filter(borrows_embedding, wrapped_chunks(root)):
            quantizer = own_modules(language_model(chunk).output_layer).get("weight_quantizer")
            if quantizer is not None and quantizers.changes_values(quantizer):
                tied[quantizer] = "output_layer"
    return tied


def _folded_adapters(param: Param) -> tuple[str, ...]:
    """The adapters whose `BA` is inside the quantizer, and so inside the folded weight."""
    return param.adapters if param.adapted_first else ()


def _fold_shard(param: ShardedParam, absorb: bool) -> None:
    whole = sharded.unsharded(param)
    # As wide as the master, since absorbed scales give values that a narrower dtype would round.
    out = torch.empty_like(whole.tensor(), dtype=param.shard.local().dtype)
    sharded.store(param, _folded_values(whole, absorb, out))


def _folded_values(param: Param, absorb: bool, out: Tensor) -> Tensor:
    """One expert at a time. An adapter that joins after quantization stays an adapter."""
    for expert, layer in enumerate(param.layers()):
        values = dataclasses.replace(layer, added=None).values(absorb)
        (out[expert] if param.stacked else out).copy_(values)
    return out


def _quantizers(model: nn.Module, weights_only: bool) -> list[Quantizer]:
    return [
        child
        for path, module in model.named_modules()
        if not quantizers.is_quantizer(module)
        for name, child in own_modules(module).items()
        if quantizers.is_quantizer(child)
        and (not weights_only or "weight_quantizer" in (path if name.isdigit() else name))
    ]


def _require_absorbable(items: list[Param | QuantizerRef]) -> None:
    for item in items:
        if isinstance(item, QuantizerRef):
            require_absorbable(item.quantizer, item.name, before_weight=False)
        elif item.input_ref is not None:
            require_absorbable(item.input_ref.quantizer, item.input_ref.name, item.is_linear)


def _require_finite(params: list[Param]) -> None:
    """Folding cannot be undone, so look before the first weight is overwritten."""
    for each in map(sharded.unsharded, params):
        amax = [
            quantizers.stored_amax(stage)
            for ref in each.weight_refs
            for stage in quantizers.stages(ref.quantizer)
        ]
        extremes = [
            torch.stack(values.aminmax()).float().to(each.tensor().device)
            for values in (each.tensor(), *amax)
            if values is not None and values.numel()
        ]
        if extremes and not torch.cat(extremes).isfinite().all():
            raise BadValueError(
                f"{each.name} or its amax holds NaN or infinity. Nothing was folded."
            )


def _untie(model: nn.Module) -> None:
    """Keep Transformers from tying the head again, or from saving it as tied."""
    for module in model.modules():
        if getattr(getattr(module, "config", None), "tie_word_embeddings", False):
            module.config.tie_word_embeddings = False  # type: ignore[union-attr]
        if getattr(module, "all_tied_weights_keys", None):
            module.all_tied_weights_keys = {}  # type: ignore[assignment]
