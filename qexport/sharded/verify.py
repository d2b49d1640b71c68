"""Each rank checks its own parts against its own quantizers, and that all got the same bytes."""

import dataclasses
import math
from collections.abc import Iterable, Sequence

import torch
import xxhash
from torch import Tensor

from qexport.planner import Job
from qexport.sharded.stream import ShardedStream
from qexport.transfer.bucket import Bucket
from qexport.verify import LayerCheck, Verification, check_job


def verify(stream: ShardedStream, bucket_size: int, buckets: Iterable[Bucket]) -> Verification:
    """Every rank must be a receiver. All return the same report."""
    jobs = stream.program.jobs
    numbers = {id(job): number for number, job in enumerate(jobs)}
    wrong = torch.zeros((len(jobs), 4), dtype=torch.float64, device="cpu")
    hashes = torch.zeros(len(jobs), dtype=torch.int64, device="cpu")
    passes = zip(stream.runs(bucket_size), stream.steps(bucket_size), buckets, strict=True)
    for (_, inside), steps, bucket in passes:
        tensors = dict(bucket.tensors())

        def check(job: Job, needs: tuple[str, ...], tensors: dict[str, Tensor] = tensors) -> None:
            parts = tuple(part for part in job.weight.parts if part.needs == needs)
            some = dataclasses.replace(job, weight=dataclasses.replace(job.weight, parts=parts))
            found = check_job(some, [tensors[spec.name] for spec in job.specs])
            row = wrong[numbers[id(job)]]
            row[:3] += row.new_tensor([found.wrong_values, found.wrong_scales, found.clipped])
            row[3].clamp_(min=found.rounding)

        for job in inside:
            check(job, ())
            if job.weight.kind != "baked":  # shards may fold under ranges that differ
                hashes[numbers[id(job)]] = _hash([tensors[spec.name] for spec in job.specs])
        for step in steps:
            with stream.whole("the check", step):
                for job in {id(task.job): task.job for task in step.tasks}.values():
                    check(job, step.needs)

    # The worst rank's counts, since replicas check the same parts.
    worst = stream.call.maximum("the counts", wrong).tolist()
    largest, inverted = stream.call.maximum("the hashes", torch.stack([hashes, ~hashes]))
    checks = []
    for job, (values, scales, clipped, rounding), same in zip(
        jobs, worst, (largest == ~inverted).tolist(), strict=True
    ):
        elements = math.prod(job.weight.shape)
        values = values if same else elements
        name = job.weight.name
        checks.append(LayerCheck(name, elements, int(values), int(scales), rounding, int(clipped)))
    return Verification(tuple(checks))


def _hash(tensors: Sequence[Tensor]) -> int:
    state = xxhash.xxh3_64()
    for tensor in tensors:
        state.update(tensor.reshape(-1).view(torch.uint8).cpu().numpy())  # type: ignore[arg-type]
    return state.intdigest() >> 1
