"""Compares an export with an independent reference, and an engine with the export."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import xxhash
from torch import Tensor
from torch.distributed import ReduceOp

from qexport.export.compare import REFERENCES, Found, check_activation, check_part
from qexport.export.engine_check import all_readings, comparing, with_engine
from qexport.export.route import Route
from qexport.export.stream import Stream
from qexport.export.verification import ActivationCheck, LayerCheck, Verification
from qexport.planning.planner import WriteItem
from qexport.sources import peaks
from qexport.sources.source import Part, Source
from qexport.transport.ranks import Ranks
from qexport.wire.bucket import Bucket
from qexport.wire.comparison import Readings

_WORDS_AT_ONCE = 1 << 22
_GOLDEN = 0x9E3779B97F4A7C15 - (1 << 64)
_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - (1 << 64)), (27, 0x94D049BB133111EB - (1 << 64)))


def verify(
    ranks: Ranks,
    stream: Stream,
    routes: list[Route],
    buckets: Iterable[Bucket],
    engine: object,
    timeout: float,
) -> Verification:
    """Every rank gets all buckets, checks its own parts of them, and returns the same report."""
    items, readings, device = stream.bound.items, Readings(), stream.encoding_device(ranks)
    found = {id(item): Found() for item in items}
    hashes = dict.fromkeys(found, torch.zeros((), dtype=torch.int64, device=ranks.device))

    def check(item: WriteItem, part: Part, tensors: dict[str, Tensor]) -> None:
        more = check_part(item, part, [tensors[spec.name] for spec in item.specs], device)
        holders = stream.shard_map.parts_of(item.weight)[part.start, part.shape].ranks
        if holders[0] != ranks.rank:  # once for all replicas
            more = more._replace(clipped=0)
        found[id(item)] = found[id(item)].joined(more)

    with comparing(engine, stream.bound.plan, timeout, readings) as show_engine:
        for route, bucket in zip(routes, buckets, strict=True):
            show_engine(bucket)
            tensors = dict(bucket.tensors())
            for item in route.items:
                for part in item.weight.parts:
                    if not part.needs:
                        check(item, part, tensors)
                # All ranks must have the same bytes, but shards may fold each under its own amax.
                if ranks.size > 1 and item.weight.kind != "baked":
                    hashes[id(item)] = _hash([tensors[spec.name] for spec in item.specs])
            for step in route.steps:
                with stream.gathered(ranks, "the check", step):
                    for item, part, _ in step.tasks:
                        check(item, part, tensors)

    table = torch.tensor(list(found.values()), dtype=torch.float64)
    totals = ranks.all_reduce("the counts", table[:, :5].long(), ReduceOp.SUM).tolist()
    worst = ranks.all_reduce("the rounding", table[:, 5:].contiguous()).tolist()
    mine = torch.stack(list(hashes.values()))
    largest, inverted = ranks.all_reduce("the hashes", torch.stack([mine, ~mine]))
    alike = (largest == ~inverted).tolist()
    layers = []
    for item, total, (rounding, reference), same in zip(items, totals, worst, alike, strict=True):
        layer = layer_check(item, Found._make([*total, rounding, int(reference)]))
        values = min(layer.wrong_values, layer.elements) if same else layer.elements
        layers.append(dataclasses.replace(layer, wrong_values=values))
    layers = with_engine(layers, stream.bound.plan, all_readings(ranks, readings))
    return Verification(tuple(layers), check_activations(ranks, stream.bound.source))


def layer_check(item: WriteItem, found: Found) -> LayerCheck:
    fields: dict[str, Any] = found._asdict() | {"reference": REFERENCES[found.reference]}
    return LayerCheck(item.weight.name, math.prod(item.weight.shape), **fields)


def check_activations(ranks: Ranks, source: Source) -> tuple[ActivationCheck, ...]:
    """Ranks see other tokens, so each quantizer is reported at its worst."""
    named, device = source.activation_quantizers, source.training_device()
    outgrown, checks = peaks.outgrown(named), {}
    for name, quantizer in named.items():  # fused layers and experts share some
        if id(quantizer) not in checks:
            checks[id(quantizer)] = check_activation(name, quantizer, source.dtype, device)
    mine, split = {}, set(source.split_inputs)
    for name, quantizer in named.items():
        check = checks[id(quantizer)]
        mine[name] = [check.reference, check.wrong_values, outgrown.get(name, 0.0), name in split]
    answers = [answer for _, answer in ranks.all_gather_json("the activations", mine)]
    found = []
    for name in source.activations:
        if rows := [answer[name] for answer in answers if name in answer]:
            references, wrong, ratios, splits = zip(*rows, strict=True)
            reference = max(references, key=REFERENCES.index)
            ratio = max(ratios) or None
            found.append(ActivationCheck(name, reference, max(wrong), ratio, any(splits)))
    return tuple(found)


def _hash(tensors: Sequence[Tensor]) -> Tensor:
    """int64 [], computed where the tensors are. That is one kind of device on all ranks."""
    pieces = [tensor.reshape(-1).view(torch.uint8) for tensor in tensors]
    if not tensors[0].is_cpu:
        return torch.stack([_mixed_sum(raw, seed) for seed, raw in enumerate(pieces)]).sum()
    state = xxhash.xxh3_64()
    for raw in pieces:
        state.update(raw.numpy())  # type: ignore[arg-type]
    return torch.tensor(state.intdigest() >> 1)


def _mixed_sum(raw: Tensor, seed: int) -> Tensor:
    """Each word is mixed with its position, after SplitMix64, so that no two changes cancel."""
    aligned = len(raw) % 4 == 0 and raw.storage_offset() % 4 == 0
    words, total = raw.view(torch.int32) if aligned else raw, raw.new_zeros((), dtype=torch.int64)
    for first in range(0, len(words), _WORDS_AT_ONCE):
        some, start = words[first : first + _WORDS_AT_ONCE], (seed << 48) + first + 1
        mixed = torch.arange(start, start + len(some), device=raw.device).mul_(_GOLDEN).add_(some)
        for shift, multiplier in _ROUNDS:
            mixed.bitwise_xor_(mixed >> shift).mul_(multiplier)
        total += mixed.bitwise_xor_(mixed >> 31).sum()
    return total
