"""Reads a layer of fused experts: its tensors where their layout is plain, and its outputs.

No input isolates one matrix of an expert, so its outputs show only gross faults.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qexport.formats import FORMATS, Encoded, decode
from qexport.layouts.base import FP8_BLOCK, MXFP4
from qexport.wire.comparison import Gap, Reading
from qexport.worker.vllm.kernels import kernel_of
from qexport.worker.vllm.linear import Sent
from qexport.worker.vllm.placement import Place, UnreadableLayerError

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
}
_INTERLEAVED = "swigluoai"
"""GPT-OSS's activation, for which gate and up take turns row by row."""
_ALPHA, _LIMIT = 1.702, 7.0
TOKENS = 16
_NOISE = {16: 0.03, 8: 0.1, 4: 0.3}
"""What rounding alone may move an expert's outputs by, from the bits of its activations."""
_SAME_ORDER = 0.9
"""The cosine from which two matrices are in one layout. Those in two have next to none."""


class ExpertMatrix(NamedTuple):
    sent: Sent
    weight: Tensor
    bias: Tensor | None = None


class Experts:
    """Keeps an expert's projections on the host until all of them have come."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._waiting: dict[tuple[Any, int, int], dict[str, ExpertMatrix]] = {}

    def read(self, place: Place, sent: Sent) -> Iterator[Reading]:
        layer, (shard, expert, local) = place.layer, place.expert()
        config = layer.moe_config
        if place.loaded.ndim != 2 or "bias" in place.attr:
            raise UnreadableLayerError("it is no matrix of one expert")
        if getattr(config, "tp_shard_with_padding", False):
            raise UnreadableLayerError("its shards are padded")
        share = place.loaded.chunk(config.tp_size, dim=int(shard == "w2"))[config.tp_rank]
        parts = self._waiting.setdefault((layer, expert, local), {})
        parts[shard] = ExpertMatrix(sent, share.to("cpu", copy=True))
        if len(parts) == (3 if config.is_act_and_mul else 2):
            del self._waiting[layer, expert, local]
            here = {
                key: it._replace(weight=it.weight.to(self._device)) for key, it in parts.items()
            }
            yield from read_expert(layer, expert, local, here)

    def unfinished(self) -> Iterator[Reading]:
        for parts in self._waiting.values():
            for part in parts.values():
                yield Reading(part.sent.name, "none", detail="the rest of its expert never came")


def read_expert(
    layer: Any, expert: int, local: int, parts: dict[str, ExpertMatrix]
) -> Iterator[Reading]:
    """`parts` are this worker's share of `w1`, `w3` and `w2`."""
    found = {key: _by_tensors(layer, local, key, part) for key, part in parts.items()}
    explained = any(reading and reading.wrong_values for reading, _ in found.values())
    try:
        error, why_not = _output_error(layer, expert, parts), ""
    except Exception as failure:  # noqa: BLE001  (the tensors may still tell)
        error, why_not = None, f"its kernel could not be run alone: {failure!s:.200}"
    inputs = parts["w2"].sent.inputs
    noise = _NOISE[FORMATS[inputs.format].bits if inputs else 16]
    # That moves outputs by less than the noise, and on Blackwell the scales are repacked.
    kernel = kernel_of(layer, inputs) if parts["w2"].sent.scheme == FP8_BLOCK else None
    for key, (reading, in_order) in found.items():
        name, size = parts[key].sent.name, parts[key].weight.numel()
        if reading is None and kernel is not None and kernel.requantizes:
            detail = "DeepGEMM has rounded it again, to scales that are powers of two"
            yield Reading(name, "outputs", size, size, detail)
        elif error is not None and not error <= noise and not explained:
            detail = f"its expert's outputs are off by {error:.0%}"
            yield Reading(name, "outputs", size, size, detail)
        elif reading and (in_order or reading.wrong_values or error is not None):
            yield reading
        elif error is None:
            yield Reading(name, "none", detail=f"it is repacked, and {why_not}")
        else:
            yield Reading(name, "outputs", size)


def _by_tensors(
    layer: Any, local: int, shard: str, part: ExpertMatrix
) -> tuple[Reading | None, bool]:
    """What the tensors say, if anything, and whether that covers the order of the values."""
    held, (name, weight) = _decoded(layer, local, shard), (part.sent.name, part.weight)
    if held is None:
        return None, False
    rows, cols = weight.shape
    first = len(held) // 2 if shard == "w3" else 0
    if shard != "w2" and _activation(layer) == _INTERLEAVED:
        held, first = held[int(shard == "w3") :: 2], 0
    mine = held[first : first + rows, :cols] if held.ndim == 2 else held
    if mine.shape == weight.shape:
        reading = Gap(2.0**-20 * part.sent.packed).add(mine, weight).reading(name, "tensor")
        cosine = F.cosine_similarity(mine.float().flatten(), weight.float().flatten(), dim=0)
        if not reading.wrong_values or not cosine < _SAME_ORDER:
            return reading, True
    if part.sent.packed:
        return None, False
    missing = missing_values(weight, held)
    detail = "values that were sent are missing" if missing else ""
    return Reading(name, "tensor", weight.numel(), missing, detail), False


def _decoded(layer: Any, local: int, shard: str) -> Tensor | None:
    """An expert's `w13` or `w2`, if it is plain floats, MXFP4, or bytes with fp32 scales."""
    stem = "w2_weight" if shard == "w2" else "w13_weight"
    stack = getattr(layer, stem, None)
    if not isinstance(stack, Tensor) or stack.ndim < 3:
        return None
    codes = stack.data[local]
    if codes.is_floating_point() and codes.element_size() > 1:
        return codes
    scales = getattr(layer, f"{stem}_scale_inv", getattr(layer, f"{stem}_scale", None))
    if isinstance(scales, Tensor) and codes.dtype == scales.dtype == torch.uint8:
        scales = scales.data[local]
        fits = codes.ndim == 2 and scales.shape == MXFP4.grid(len(codes), 2 * codes.shape[1])
        return decode(Encoded(codes, scales, None), MXFP4).nan_to_num(0, 0, 0) if fits else None
    has_bytes = codes.is_floating_point() or codes.dtype == torch.int8
    if not has_bytes or codes.ndim != 2 or scales is None or scales.dtype != torch.float32:
        return None
    scales = scales.data[local]
    scales = scales.reshape(-1, 1) if scales.ndim < 2 else scales
    if scales.ndim != 2 or any(n % m for n, m in zip(codes.shape, scales.shape, strict=True)):
        return None
    blocks = codes.float().reshape(
        scales.shape[0], -1, scales.shape[1], codes.shape[1] // scales.shape[1]
    )
    return (blocks * scales[:, None, :, None]).reshape(codes.shape)


def missing_values(sent: Tensor, held: Tensor) -> int:
    """How many of the values in `sent` are nowhere in `held`, each counted as often as it comes."""
    values, counts = sent.float().unique(return_counts=True)
    ordered = held.float().flatten().sort().values
    there = torch.searchsorted(ordered, values, right=True) - torch.searchsorted(ordered, values)
    return int((counts - there).clamp(min=0).sum())


def _output_error(layer: Any, expert: int, parts: dict[str, ExpertMatrix]) -> float:
    """How far the kernel's outputs for random signs are from those of the sent weights."""
    activation, biased = _activation(layer), parts["w2"].bias is not None
    unclamped = activation in _ACTIVATIONS and getattr(layer, "swiglu_limit", None) is None
    known = unclamped or activation == _INTERLEAVED
    if not known or biased != layer.moe_config.has_bias or "w3" not in parts:
        raise UnreadableLayerError("it has a bias, or an activation that qexport does not know")
    gate, up, down = parts["w1"], parts["w3"], parts["w2"]
    width, device = gate.weight.shape[1], gate.weight.device
    generator = torch.Generator().manual_seed(0)
    signs = torch.randint(2, (TOKENS, width), generator=generator, device="cpu") * 2 - 1
    inputs = (signs * gate.sent.level).to(device, layer.params_dtype)
    rows = gate.sent.quantized(inputs)
    hidden = _gated(activation, _product(rows, gate), _product(rows, up))
    expected = _product(down.sent.quantized(hidden.to(inputs.dtype)), down)
    outputs = _run(layer, expert, F.pad(inputs, (0, layer.hidden_size - width)))
    return Gap().add(outputs[:, :width], expected).error


def _activation(layer: Any) -> str:
    return getattr(layer.activation, "value", layer.activation)


def _product(rows: Tensor, part: ExpertMatrix) -> Tensor:
    return F.linear(rows, part.weight.float(), None if part.bias is None else part.bias.float())


def _gated(activation: str, gate: Tensor, up: Tensor) -> Tensor:
    if activation != _INTERLEAVED:
        return _ACTIVATIONS[activation](gate) * up
    gate = gate.clamp(max=_LIMIT)
    return gate * torch.sigmoid(_ALPHA * gate) * (up.clamp(-_LIMIT, _LIMIT) + 1)


def _run(layer: Any, expert: int, inputs: Tensor) -> Tensor:
    """This rank's part of one expert's outputs."""
    parallel, method = layer.moe_config.moe_parallel_config, layer.quant_method
    if parallel.dp_size > 1 or parallel.use_all2all_kernels:
        raise UnreadableLayerError("it exchanges tokens with other ranks")
    tokens, experts = len(inputs), layer.global_num_experts
    if method.is_monolithic:
        biased = layer.e_score_correction_bias is not None or layer.custom_routing_function
        if biased or layer.scoring_func != "softmax" or layer.routed_scaling_factor != 1:
            raise UnreadableLayerError("it chooses the experts itself")
        logits = inputs.new_full((tokens, experts), -50.0)
        logits[:, expert] = 0
        return layer.forward_monolithic(inputs, logits)
    ids = (expert + torch.arange(layer.top_k, device=inputs.device).repeat(tokens, 1)) % experts
    weights = (ids == expert).float()
    return layer.forward_modular(inputs, weights, ids.to(method.topk_indices_dtype or torch.int32))
