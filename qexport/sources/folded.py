"""What folding leaves on a weight quantizer, and what an export makes of such a model.

The record is plain data on the quantizer, so ModelOpt saves and restores it with a checkpoint.
"""

import dataclasses
import logging
from typing import Any, TypedDict

import torch
import torch.distributed as dist
import xxhash
from torch import Tensor, nn

from qexport.errors import UnsupportedError
from qexport.sources import lora, quantizers
from qexport.sources.quantizers import Quantizer
from qexport.sources.sharded import ShardedParam, walk_sharded
from qexport.sources.source import Source
from qexport.sources.walk import Param, enabled_quantizers

logger = logging.getLogger(__name__)

ATTRIBUTE = "qexport_folded"
FORMAT_VERSION = 1
_SAMPLE = 1 << 14  # a small optimizer step changes about 0.2% of bf16 values

QUANTIZE_AGAIN = "qexport.quantize(model, recipe)"


class FoldRecord(TypedDict):
    """Attributes:
    resumable: Switching the quantizer on again gives the weights that it holds now.
    rank: The global rank whose shard was sampled.
    samples: The width, the count and the hash of the first values of the weight, and of each
        LoRA B that was folded into it. Empty inside `qexport.folded`.
    """

    format_version: int
    resumable: bool
    rank: int
    samples: list[tuple[int, int, int]]


def record_of(quantizer: Quantizer) -> FoldRecord | None:
    """`None` unless it was switched off by folding, and still is."""
    first = quantizers.stages(quantizer)[0]
    found: Any = vars(first).get(ATTRIBUTE)
    if found is None or quantizers.quantizes(quantizer):
        return None
    if found["format_version"] != FORMAT_VERSION:
        raise UnsupportedError("A newer release of qexport folded this model. Upgrade qexport.")
    return found


def new_record(resumable: bool, param: Param | None = None) -> FoldRecord:
    """With `param`, it samples the values that the weight holds now."""
    tensors = [] if param is None else _trainable(param)
    heads = [each.reshape(-1)[:_SAMPLE] for each in tensors]
    samples = [
        (each.shape[-1], len(head), digest)
        for each, head, digest in zip(tensors, heads, _hashes(heads), strict=True)
    ]
    return FoldRecord(
        format_version=FORMAT_VERSION, resumable=resumable, rank=_rank(), samples=samples
    )


def records(model: nn.Module) -> dict[Quantizer, FoldRecord]:
    marked = (each for each in model.modules() if ATTRIBUTE in vars(each))
    return {each: found for each in marked if (found := record_of(each))}


def looks_folded(model: nn.Module) -> bool:
    """Whether inputs are quantized and no weight is, as after ModelOpt's own `fold_weight`."""
    refs = enabled_quantizers(model)
    inputs = any(ref.path.endswith("input_quantizer") for ref in refs)
    return inputs and not any(ref.is_weight for ref in refs)


def checked(source: Source, model: nn.Module, packs: bool) -> Source:
    """Refuse to pack a folded model. Otherwise have each pass look whether it was trained on."""
    found = list(records(model).values())
    sampled = any(each["samples"] for each in found)
    if packs and sampled and any(ref.is_weight for ref in enabled_quantizers(model)):
        packs = False  # those were switched on since, and the rest are sent as they are
    if packs and found and not sampled:
        raise UnsupportedError(
            "The model is inside qexport.folded, or was copied or saved there, so its weight"
            f" quantizers are off and nothing can be packed. Export outside the block, or call"
            f" {QUANTIZE_AGAIN} on the copy."
        )
    if packs and (found or looks_folded(model)):
        raise UnsupportedError(
            "The model's weight quantizers are off, as after fold_weights, so nothing can be"
            f" packed. Call {QUANTIZE_AGAIN} first, with a recipe that quantizes weights, or"
            ' export with layout="folded".'
        )
    if not found:
        return source
    params = [
        (each, record)
        for each in walk_sharded(model)[0]
        if isinstance(each, Param) and each.weight_refs
        if (record := record_of(each.weight_refs[0].quantizer)) and record["rank"] == _rank()
    ]

    def require_storage() -> None:
        source.require_storage()
        if name := _first_changed(params):
            params.clear()  # once is enough
            logger.warning(
                "%s has changed since fold_weights, and a folded model trains without weight"
                " quantization. The engine gets these unquantized weights. To train quantized,"
                " call %s; to fold for a while only, use qexport.folded.",
                name,
                QUANTIZE_AGAIN,
            )

    return dataclasses.replace(source, require_storage=require_storage)


def _first_changed(params: list[tuple[Param, FoldRecord]]) -> str | None:
    """A shard that no longer begins with the sampled values is not compared."""
    found = [
        (param.name, tensor.reshape(-1)[:count], digest)
        for param, record in params
        for tensor, (width, count, digest) in zip(
            _trainable(param), record["samples"], strict=False
        )
        if tensor.numel() >= count and (tensor.ndim == 1 or tensor.shape[-1] == width)
    ]
    now = _hashes([head for _, head, _ in found])
    return next((name for (name, _, was), it in zip(found, now, strict=True) if it != was), None)


def _trainable(param: Param) -> list[Tensor]:
    """This rank's share of what the weight quantizer used to see."""
    adapters = param.adapters if param.adapted_first else ()
    if isinstance(param, ShardedParam):
        return [param.shard.local(), *(param.factors[name][1].local() for name in adapters)]
    return [param.tensor(), *(lora.lora_factors(param.adapter, name)[1] for name in adapters)]


def _hashes(heads: list[Tensor]) -> list[int]:
    """Of the values in bf16, which a checkpoint may be loaded in. One wait for the device."""
    if not heads:
        return []
    joined = torch.cat([each.to(heads[0].device, torch.bfloat16) for each in heads])
    pieces = joined.view(torch.int16).cpu().split([len(each) for each in heads])
    return [xxhash.xxh3_64_intdigest(each.numpy().tobytes()) >> 1 for each in pieces]


def _rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0
