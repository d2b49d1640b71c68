"""Each rank checks its own parts against its own quantizers, and that all got the same bytes."""

import dataclasses
import math
from collections.abc import Iterable, Sequence

import torch
import xxhash
from torch import Tensor
from torch.distributed import ReduceOp

from qexport.planner import Job
from qexport.sharded.stream import ShardedStream
from qexport.sources.base import Part
from qexport.transfer.bucket import Bucket
from qexport.verify import LayerCheck, Verification, check_job


def verify(stream: ShardedStream, bucket_size: int, buckets: Iterable[Bucket]) -> Verification:
    """Every rank must be a receiver. All return the same report."""
    call, jobs = stream.call, stream.program.jobs
    numbers = {id(job): number for number, job in enumerate(jobs)}
    counts, rounding, hashes = [[0, 0, 0] for _ in jobs], [0.0] * len(jobs), [0] * len(jobs)

    def check(job: Job, part: Part, tensors: dict[str, Tensor]) -> None:
        one = dataclasses.replace(job, weight=dataclasses.replace(job.weight, parts=(part,)))
        found = check_job(one, [tensors[spec.name] for spec in job.specs])
        holders = stream.atlas.weights[job.weight.name][part.start, part.shape].ranks
        number, first = numbers[id(job)], holders[0] == call.team.rank
        more = found.wrong_values, found.wrong_scales, found.clipped * first
        counts[number] = [a + b for a, b in zip(counts[number], more, strict=True)]
        rounding[number] = max(rounding[number], found.rounding)

    passes = zip(stream.runs(bucket_size), stream.steps(bucket_size), buckets, strict=True)
    for (_, inside), steps, bucket in passes:
        tensors = dict(bucket.tensors())
        for job in inside:
            for part in job.weight.parts:
                if not part.needs:
                    check(job, part, tensors)
            if job.weight.kind != "baked":  # shards may fold under ranges that differ
                hashes[numbers[id(job)]] = _hash([tensors[spec.name] for spec in job.specs])
        for step in steps:
            with stream.whole("the check", step):
                for job, part, _ in step.tasks:
                    check(job, part, tensors)

    totals = call.reduce("the counts", torch.tensor(counts), ReduceOp.SUM).tolist()
    worst = call.reduce("the rounding", torch.tensor(rounding, dtype=torch.float64)).tolist()
    largest, inverted = call.reduce("the hashes", torch.tensor([hashes, [~it for it in hashes]]))
    alike = (largest == ~inverted).tolist()
    checks = []
    for job, (values, scales, clipped), error, same in zip(jobs, totals, worst, alike, strict=True):
        elements = math.prod(job.weight.shape)
        values = min(values, elements) if same else elements
        checks.append(LayerCheck(job.weight.name, elements, values, scales, error, clipped))
    return Verification(tuple(checks))


def _hash(tensors: Sequence[Tensor]) -> int:
    state = xxhash.xxh3_64()
    for tensor in tensors:
        state.update(tensor.reshape(-1).view(torch.uint8).cpu().numpy())  # type: ignore[arg-type]
    return state.intdigest() >> 1
