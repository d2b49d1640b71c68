"""Each rank checks its own parts against its own quantizers, and that all got the same bytes."""

import dataclasses
import math
from collections.abc import Iterable, Sequence

import torch
import xxhash
from torch import Tensor
from torch.distributed import ReduceOp

from qexport.export.sharded_stream import ShardedStream
from qexport.export.verify import LayerCheck, Verification, check_item
from qexport.planning.planner import WriteItem
from qexport.sources.source import Part
from qexport.wire.bucket import Bucket


def verify(stream: ShardedStream, bucket_size: int, buckets: Iterable[Bucket]) -> Verification:
    """Every rank must be a receiver. All return the same report."""
    call, items = stream.call, stream.bound.items
    numbers = {id(item): number for number, item in enumerate(items)}
    counts, rounding, hashes = [[0, 0, 0] for _ in items], [0.0] * len(items), [0] * len(items)

    def check(item: WriteItem, part: Part, tensors: dict[str, Tensor]) -> None:
        one = dataclasses.replace(item, weight=dataclasses.replace(item.weight, parts=(part,)))
        found = check_item(one, [tensors[spec.name] for spec in item.specs])
        holders = stream.shard_map.weights[item.weight.name][part.start, part.shape].ranks
        number, first = numbers[id(item)], holders[0] == call.team.rank
        more = found.wrong_values, found.wrong_scales, found.clipped * first
        counts[number] = [a + b for a, b in zip(counts[number], more, strict=True)]
        rounding[number] = max(rounding[number], found.rounding)

    passes = zip(stream.runs(bucket_size), stream.steps(bucket_size), buckets, strict=True)
    for (_, inside), steps, bucket in passes:
        tensors = dict(bucket.tensors())
        for item in inside:
            for part in item.weight.parts:
                if not part.needs:
                    check(item, part, tensors)
            if item.weight.kind != "baked":  # shards may fold under ranges that differ
                hashes[numbers[id(item)]] = _hash([tensors[spec.name] for spec in item.specs])
        for step in steps:
            with stream.whole("the check", step):
                for item, part, _ in step.tasks:
                    check(item, part, tensors)

    totals = call.reduce("the counts", torch.tensor(counts), ReduceOp.SUM).tolist()
    worst = call.reduce("the rounding", torch.tensor(rounding, dtype=torch.float64)).tolist()
    largest, inverted = call.reduce("the hashes", torch.tensor([hashes, [~it for it in hashes]]))
    alike = (largest == ~inverted).tolist()
    checks = []
    for item, (values, scales, clipped), error, same in zip(
        items, totals, worst, alike, strict=True
    ):
        elements = math.prod(item.weight.shape)
        values = min(values, elements) if same else elements
        checks.append(LayerCheck(item.weight.name, elements, values, scales, error, clipped))
    return Verification(tuple(checks))


def _hash(tensors: Sequence[Tensor]) -> int:
    state = xxhash.xxh3_64()
    for tensor in tensors:
        state.update(tensor.reshape(-1).view(torch.uint8).cpu().numpy())  # type: ignore[arg-type]
    return state.intdigest() >> 1
