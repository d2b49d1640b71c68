"""Fills buckets from many ranks: each encodes what it holds, and one exchange moves the bytes."""

import contextlib
import copy
import math
from collections.abc import Generator, Iterator, Sequence

import torch
from torch import Tensor

from qexport.encoder import Encoder
from qexport.planner import Program
from qexport.sharded.assemble import Atlas
from qexport.sharded.gather import gathered
from qexport.sharded.link import Message
from qexport.sharded.route import Route, Router, Span, Step, Task, Window
from qexport.sharded.team import Call
from qexport.stream import Stream
from qexport.transfer.bucket import Bucket, Frame
from qexport.transfer.buffers import Buffers, HostPool, Lease


class ShardedStream(Stream):
    """`during` gives the stream for one call, whose buckets only the receivers get.

    Attributes:
        encoded: The number of quantized weights that this rank encoded in the last pass.
    """

    call: Call
    receivers: tuple[int, ...]

    def __init__(self, program: Program, atlas: Atlas) -> None:
        super().__init__(program)
        self.atlas = atlas
        self.encoded = 0
        self._routes: dict[tuple[int, tuple[int, ...]], list[Route]] = {}
        self._pool = HostPool()

    def during(self, call: Call, receivers: Sequence[int], bucket_size: int) -> "ShardedStream":
        runs, key = self.runs(bucket_size), (bucket_size, tuple(receivers))
        if key not in self._routes:
            router = Router(self.atlas, call.team.rank, receivers)
            routes = [router.route(frame, jobs) for frame, jobs in runs]
            self._routes = dict(list(self._routes.items())[-2:]) | {key: routes}
        bound = copy.copy(self)
        bound.call, bound.receivers = call, key[1]
        return bound

    def buckets(self, bucket_size: int, buffers: Buffers) -> Generator[Bucket, None, None]:
        """A rank that is no receiver gets nothing, and does its share as it is iterated."""
        self.clipped = self.encoded = 0
        frames = [frame for frame, _ in self.runs(bucket_size)]
        routes, device = self._routes[bucket_size, self.receivers], self.call.team.device
        sizes, lease = [frame.nbytes for frame in frames], self._pool.lease(device)
        staging = lease.allocate(max(route.staging for route in routes))
        spare = None
        receiving = self.call.team.rank in self.receivers
        targets = buffers.each(sizes, bucket_size) if receiving else (None for _ in sizes)
        for number, (frame, route, target) in enumerate(zip(frames, routes, targets, strict=True)):
            label = f"bucket {number + 1}"
            if target is not None and target.device == device:
                self._fill_together(label, frame, route, target, staging)
            else:
                spare = _spare(lease, sizes, routes, receiving) if spare is None else spare
                self._fill_together(label, frame, route, spare, staging)
                if target is not None:
                    target[: frame.nbytes].copy_(spare[: frame.nbytes])
            if number == len(frames) - 1:
                lease.release()
            if target is not None:
                yield frame.bucket(target)

    @contextlib.contextmanager
    def whole(self, label: str, step: Step) -> Iterator[None]:
        """Inside, the parts that need these tensors can be read on the step's encoders."""
        sharding = self.program.source.sharding
        assert sharding is not None
        with gathered(self.call, label, step, self.atlas, sharding.gathers):
            yield

    def steps(self, bucket_size: int) -> list[list[Step]]:
        return [route.steps for route in self._routes[bucket_size, self.receivers]]

    @torch.no_grad()
    def _fill_together(
        self, label: str, frame: Frame, route: Route, bucket: Tensor, staging: Tensor
    ) -> None:
        view = _Views(bucket, staging)
        tasks = [*route.tasks, *(task for step in route.steps for task in step.tasks)]
        if tasks or route.takes:
            frame.zero_gaps(bucket)
        encoder = Encoder(bucket.device, len(tasks))

        def encode(tasks: list[Task]) -> None:
            for job, part, outs in tasks:
                encoder.encode(job, part, [view(out) for out in outs])
                self.encoded += math.prod(part.shape) * (job.weight.scheme is not None)

        encode(route.tasks)
        for step in route.steps:
            with self.whole(label, step):
                encode(step.tasks)
                encoder.flush()
        self.clipped += encoder.finish()

        def messages(spans: list[Span]) -> list[Message]:
            return [Message(to, (staging if aside else bucket)[a:b]) for to, aside, a, b in spans]

        self.call.exchange(label, messages(route.sends), messages(route.takes))
        if route.copies:
            places, pieces = ([view(it) for it in side] for side in zip(*route.copies, strict=True))
            torch._foreach_copy_(places, pieces)


class _Views:
    """Makes windows into tensors."""

    def __init__(self, bucket: Tensor, staging: Tensor) -> None:
        self._buffers = (bucket, staging)
        self._typed: dict[tuple[bool, torch.dtype], Tensor] = {}

    def __call__(self, window: Window) -> Tensor:
        staged, dtype, shape, strides, offset = window
        typed = self._typed.get((staged, dtype))
        if typed is None:
            raw = self._buffers[staged]
            typed = self._typed[staged, dtype] = raw[: len(raw) - len(raw) % dtype.itemsize].view(
                dtype
            )
        return typed.as_strided(shape, strides, typed.storage_offset() + offset)


def _spare(lease: Lease, sizes: list[int], routes: list[Route], receiving: bool) -> Tensor:
    """Where a rank assembles a bucket that it does not keep, or keeps on another device."""
    busy = (receiving or route.tasks or route.steps for route in routes)
    return lease.allocate(max((n for n, used in zip(sizes, busy, strict=True) if used), default=0))
