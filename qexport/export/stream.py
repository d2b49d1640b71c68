"""Fills buckets with a program's tensors, in one process."""

import itertools
from collections.abc import Generator, Iterator, Sequence

import torch
from torch import Tensor

from qexport import progress
from qexport.export.encoder import Encoder
from qexport.formats.dtypes import dtype_named
from qexport.planning.planner import BoundPlan, WriteItem
from qexport.transport.buffers import Buffers
from qexport.wire.bucket import Bucket, BucketLayout, bucket_layouts

_ITERATION_RUN = 16 << 20  # bytes encoded at once when iterating


class Stream:
    """Passes over a program's tensors. `clipped` counts the clipped weights of the last."""

    def __init__(self, bound: BoundPlan) -> None:
        self.bound = bound
        self.clipped = 0
        self._runs: dict[int, list[tuple[BucketLayout, list[WriteItem]]]] = {}

    def runs(self, bucket_size: int) -> list[tuple[BucketLayout, list[WriteItem]]]:
        """Each bucket's layout, with the jobs that fill it."""
        if type(bucket_size) is not int or bucket_size not in self._runs:
            items = iter(self.bound.items)
            found = []
            for layout in bucket_layouts(self.bound.plan.tensors, bucket_size):
                inside: list[WriteItem] = []
                while not inside or inside[-1].specs[-1] is not layout.specs[-1]:
                    inside.append(next(items))
                found.append((layout, inside))
            self._runs = dict(list(self._runs.items())[-2:]) | {bucket_size: found}
        return self._runs[bucket_size]

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Every tensor in memory of its own."""
        for layout, items in self.runs(_ITERATION_RUN):
            device = self.bound.source.device()
            outs = [
                torch.empty(spec.shape, dtype=dtype_named(spec.dtype), device=device)
                for spec in layout.specs
            ]
            self._fill(items, outs, device)
            yield from zip((spec.name for spec in layout.specs), outs, strict=True)

    def buckets(self, bucket_size: int, buffers: Buffers) -> Generator[Bucket, None, None]:
        """Every bucket, in memory from `buffers`."""
        self.clipped = 0
        runs, home = self.runs(bucket_size), self.bound.source.device()
        scratch, done, total = None, 0, sum(layout.nbytes for layout, _ in runs)
        for (layout, items), buffer in zip(
            runs, buffers.each([layout.nbytes for layout, _ in runs], bucket_size), strict=True
        ):
            if buffer.device.type != "cpu" or home.type == "cpu":
                self._fill(items, layout.open(buffer), buffer.device)
            else:
                # Encode where the weights are, and copy the smaller result to the host at once.
                if scratch is None or len(scratch) < layout.nbytes:
                    scratch = torch.empty(layout.nbytes, dtype=torch.uint8, device=home)
                self._fill(items, layout.open(scratch), home)
                buffer[: layout.nbytes].copy_(scratch[: layout.nbytes])
            yield layout.bucket(buffer)
            done += layout.nbytes
            progress.report(done, total)

    @torch.no_grad()
    def _fill(
        self, items: Sequence[WriteItem], outs: Sequence[Tensor], device: torch.device
    ) -> None:
        encoder = Encoder(device, sum(len(item.weight.parts) for item in items))
        remaining = iter(outs)
        for item in items:
            encoder.encode_item(item, tuple(itertools.islice(remaining, len(item.specs))))
        self.clipped += encoder.finish()
