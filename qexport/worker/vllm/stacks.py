"""Reads GPT-OSS's experts, of which vLLM loads each tensor as one stack."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qexport.formats import Encoded, decode
from qexport.layouts.base import MXFP4
from qexport.wire.comparison import Reading
from qexport.worker.vllm.experts import ExpertMatrix, missing_values, read_expert
from qexport.worker.vllm.linear import Sent
from qexport.worker.vllm.placement import Place

_TENSORS = ("weight", "weight_scale", "bias")


class _SentStack(NamedTuple):
    """`tensor` is this worker's share, as the model's own loader has cut it out."""

    name: str
    tensor: Tensor


class Stacks:
    """Keeps a layer's tensors on the host, still packed, until all of them have come."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._waiting: dict[Any, dict[str, _SentStack]] = {}

    def read(self, place: Place, name: str) -> Iterator[Reading]:
        layer = place.layer
        sent = self._waiting.setdefault(layer, {})
        sent[place.attr] = _SentStack(name, place.loaded.to("cpu", copy=True))
        if len(sent) < 2 * len(_TENSORS):
            return
        del self._waiting[layer]
        for attr in ("w13_bias", "w2_bias"):
            yield _read_bias(getattr(layer, attr, None), sent[attr])
        for expert in range(layer.global_num_experts):
            if (local := int(layer._map_global_expert_id_to_local_expert_id(expert))) != -1:  # noqa: SLF001
                both, down = (self._matrix(sent, stem, local) for stem in ("w13", "w2"))
                parts = {"w1": _every_other(both, 0), "w3": _every_other(both, 1), "w2": down}
                yield from read_expert(layer, expert, local, parts)

    def unfinished(self) -> Iterator[Reading]:
        for name in {it.name for sent in self._waiting.values() for it in sent.values()}:
            yield Reading(name, "none", detail="the rest of its layer never came")

    def _matrix(self, sent: dict[str, _SentStack], stem: str, local: int) -> ExpertMatrix:
        codes, scales, bias = (
            sent[f"{stem}_{leaf}"].tensor[local].to(self._device) for leaf in _TENSORS
        )
        described = Sent(sent[f"{stem}_weight"].name, packed=True, scheme=MXFP4)
        return ExpertMatrix(described, decode(Encoded(codes, scales, None), MXFP4), bias)


def _every_other(both: ExpertMatrix, first: int) -> ExpertMatrix:
    """Gate and up take turns, row by row."""
    assert both.bias is not None
    return ExpertMatrix(both.sent, both.weight[first::2], both.bias[first::2])


def _read_bias(held: object, sent: _SentStack) -> Reading:
    """Kernels pad and reorder it. The experts' outputs show its order."""
    if not isinstance(held, Tensor):
        return Reading(sent.name, "none", detail="post-processing has replaced it")
    missing = missing_values(sent.tensor, held.data.cpu())
    detail = "values that were sent are missing" if missing else ""
    return Reading(sent.name, "tensor", sent.tensor.numel(), missing, detail)
