"""Compares an export with what the trainer's own quantizers give."""

import math
from collections.abc import Iterable, Sequence

import torch
import xxhash
from torch import Tensor
from torch.distributed import ReduceOp

from qexport.export.encoder import regions
from qexport.export.route import Route
from qexport.export.stream import Stream
from qexport.export.verification import LayerCheck, Verification
from qexport.formats import FORMATS, Encoded, codec
from qexport.planning.planner import WriteItem
from qexport.sources.source import Part
from qexport.transport.ranks import Ranks
from qexport.wire.bucket import Bucket


def verify(
    ranks: Ranks, stream: Stream, routes: list[Route], buckets: Iterable[Bucket]
) -> Verification:
    """Every rank gets all buckets, checks its own parts of them, and returns the same report."""
    items = stream.bound.items
    numbers = {id(item): number for number, item in enumerate(items)}
    counts, rounding, hashes = [[0, 0, 0] for _ in items], [0.0] * len(items), [0] * len(items)

    def check(item: WriteItem, part: Part, tensors: dict[str, Tensor]) -> None:
        found = check_parts(item, [part], [tensors[spec.name] for spec in item.specs])
        holders = stream.shard_map.parts_of(item.weight)[part.start, part.shape].ranks
        clipped = found.clipped if holders[0] == ranks.rank else 0  # once for all replicas
        number, more = numbers[id(item)], (found.wrong_values, found.wrong_scales, clipped)
        counts[number] = [a + b for a, b in zip(counts[number], more, strict=True)]
        rounding[number] = max(rounding[number], found.rounding)

    for route, bucket in zip(routes, buckets, strict=True):
        tensors = dict(bucket.tensors())
        for item in route.items:
            for part in item.weight.parts:
                if not part.needs:
                    check(item, part, tensors)
            # All ranks must have the same bytes, but shards may fold each under its own amax.
            if ranks.size > 1 and item.weight.kind != "baked":
                hashes[numbers[id(item)]] = _hash([tensors[spec.name] for spec in item.specs])
        for step in route.steps:
            with stream.gathered(ranks, "the check", step):
                for item, part, _ in step.tasks:
                    check(item, part, tensors)

    totals = ranks.all_reduce("the counts", torch.tensor(counts), ReduceOp.SUM).tolist()
    worst = ranks.all_reduce("the rounding", torch.tensor(rounding, dtype=torch.float64)).tolist()
    both_ways = torch.tensor([hashes, [~each for each in hashes]])
    largest, inverted = ranks.all_reduce("the hashes", both_ways)
    alike = (largest == ~inverted).tolist()
    checks = []
    for item, total, error, same in zip(items, totals, worst, alike, strict=True):
        (values, scales, clipped), elements = total, math.prod(item.weight.shape)
        values = min(values, elements) if same else elements
        checks.append(LayerCheck(item.weight.name, elements, values, scales, error, clipped))
    return Verification(tuple(checks))


@torch.no_grad()
def check_parts(item: WriteItem, parts: Sequence[Part], tensors: Sequence[Tensor]) -> LayerCheck:
    """Check what lies in those parts of an item's whole tensors."""
    check = {"values": _check_values, "pack": _check_packed, "scale": _check_scale}[item.action]
    elements = values = scales = clipped = 0
    rounding = 0.0
    for part in parts:
        found = regions(item, part.start, part.shape)
        boxes = [region.of(tensor) for region, tensor in zip(found, tensors, strict=True)]
        trained = part.read().to(boxes[0].device)
        wrong_values, wrong_scales, error = check(item, part, trained, boxes)
        elements, values = elements + trained.numel(), values + wrong_values
        scales, rounding = scales + wrong_scales, max(rounding, error)
        clipped += _clipped(item, part)
    return LayerCheck(item.weight.name, elements, values, scales, rounding, clipped)


def _hash(tensors: Sequence[Tensor]) -> int:
    state = xxhash.xxh3_64()
    for tensor in tensors:
        state.update(tensor.reshape(-1).view(torch.uint8).cpu().numpy())  # type: ignore[arg-type]
    return state.intdigest() >> 1


def _clipped(item: WriteItem, part: Part) -> int:
    scheme, source = item.weight.scheme, part.unquantized
    if scheme is None or source is None or (amax := source.amax()) is None:
        return 0
    matrix = source.matrix().to(source.dtype)
    return int(codec.count_clipped(matrix, scheme, amax.to(matrix.device)))


_Result = tuple[int, int, float]


def _check_values(item: WriteItem, part: Part, trained: Tensor, boxes: list[Tensor]) -> _Result:
    return _differing(boxes[0], trained.to(boxes[0].dtype)), 0, 0.0


def _check_scale(item: WriteItem, part: Part, trained: Tensor, boxes: list[Tensor]) -> _Result:
    scale = FORMATS[item.number].tensor_scale(trained.float())
    return 0, _differing(boxes[0], scale.reciprocal() if item.fields[0].inverted else scale), 0.0


def _check_packed(item: WriteItem, part: Part, trained: Tensor, boxes: list[Tensor]) -> _Result:
    scheme, source = item.weight.scheme, part.unquantized
    assert scheme is not None
    assert source is not None
    matrix, amax = source.matrix().to(trained.device, source.dtype), source.amax()
    amax = None if amax is None else amax.to(trained.device)
    codes = boxes[0].contiguous().view(torch.uint8)
    scales = boxes[1].reshape(scheme.grid(*part.shape)).contiguous()
    expected = codec.encode(matrix, scheme, amax)
    wrong_scales, stored_global = 0, None
    if expected.global_scale is not None:
        inverted, exact = item.fields[2].inverted, expected.global_scale
        wrong_scales = _differing(boxes[2], exact.reciprocal() if inverted else exact)
        stored_global = (boxes[2].reciprocal() if inverted else boxes[2]).reshape(())
    if FORMATS[scheme.format].scale_dtype is None:
        exact = codec.exact_values(codes, matrix, scheme, amax)
        wrong_scales += _differing(scales, codec.narrow_scales(expected.scales, scales.dtype))
    else:
        # These block scales are stored unrounded, so a wrong one shows in the values.
        exact = codec.decode(Encoded(codes, scales, expected.global_scale), scheme)
    if item.fields[-1].role == "shape":
        wrong_scales += tuple(boxes[-1].tolist()) != item.weight.shape
    served = codec.decode(Encoded(codes, scales, stored_global), scheme)
    largest = float(exact.abs().max()) if exact.numel() else 0.0
    rounding = float((served - exact).abs().max()) / largest if largest else 0.0
    return int((exact.to(trained.dtype) != trained).sum()), wrong_scales, rounding


def _differing(found: Tensor, expected: Tensor) -> int:
    """How many elements have other bits."""

    def raw(tensor: Tensor) -> Tensor:
        flat = tensor.reshape(-1).contiguous()
        return flat.view(torch.uint8).view(flat.numel(), flat.element_size())

    return int((raw(found) != raw(expected)).any(dim=1).sum()) if found.numel() else 0
