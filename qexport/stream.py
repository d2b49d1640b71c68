"""Fills buckets with a program's tensors, in one process."""

import itertools
from collections.abc import Generator, Iterator, Sequence

import torch
from torch import Tensor

from qexport import progress
from qexport.dtypes import dtype_named
from qexport.encoder import Encoder
from qexport.planner import Job, Program
from qexport.transfer.bucket import Bucket, Frame, frames
from qexport.transfer.buffers import Buffers

_ITERATION_RUN = 16 << 20  # bytes encoded at once when iterating


class Stream:
    """Passes over a program's tensors. `clipped` counts the clipped weights of the last."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.clipped = 0
        self._runs: dict[int, list[tuple[Frame, list[Job]]]] = {}

    def runs(self, bucket_size: int) -> list[tuple[Frame, list[Job]]]:
        """Each bucket's layout, with the jobs that fill it."""
        if type(bucket_size) is not int or bucket_size not in self._runs:
            jobs = iter(self.program.jobs)
            found = []
            for frame in frames(self.program.plan.tensors, bucket_size):
                inside: list[Job] = []
                while not inside or inside[-1].specs[-1] is not frame.specs[-1]:
                    inside.append(next(jobs))
                found.append((frame, inside))
            self._runs = dict(list(self._runs.items())[-2:]) | {bucket_size: found}
        return self._runs[bucket_size]

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Every tensor in memory of its own."""
        for frame, jobs in self.runs(_ITERATION_RUN):
            device = self.program.source.device()
            outs = [
                torch.empty(spec.shape, dtype=dtype_named(spec.dtype), device=device)
                for spec in frame.specs
            ]
            self._fill(jobs, outs, device)
            yield from zip((spec.name for spec in frame.specs), outs, strict=True)

    def buckets(self, bucket_size: int, buffers: Buffers) -> Generator[Bucket, None, None]:
        """Every bucket, in memory from `buffers`."""
        self.clipped = 0
        runs, home = self.runs(bucket_size), self.program.source.device()
        scratch, done, total = None, 0, sum(frame.nbytes for frame, _ in runs)
        for (frame, jobs), buffer in zip(
            runs, buffers.each([frame.nbytes for frame, _ in runs], bucket_size), strict=True
        ):
            if buffer.device.type != "cpu" or home.type == "cpu":
                self._fill(jobs, frame.open(buffer), buffer.device)
            else:
                # Encode where the weights are, and copy the smaller result to the host at once.
                if scratch is None or len(scratch) < frame.nbytes:
                    scratch = torch.empty(frame.nbytes, dtype=torch.uint8, device=home)
                self._fill(jobs, frame.open(scratch), home)
                buffer[: frame.nbytes].copy_(scratch[: frame.nbytes])
            yield frame.bucket(buffer)
            done += frame.nbytes
            progress.report(done, total)

    @torch.no_grad()
    def _fill(self, jobs: Sequence[Job], outs: Sequence[Tensor], device: torch.device) -> None:
        encoder = Encoder(device, sum(len(job.weight.parts) for job in jobs))
        remaining = iter(outs)
        for job in jobs:
            encoder.encode_job(job, tuple(itertools.islice(remaining, len(job.specs))))
        self.clipped += encoder.finish()
