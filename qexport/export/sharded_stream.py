"""Fills buckets from many ranks: each encodes what it holds, and one exchange moves the bytes."""

import contextlib
import copy
import math
from collections.abc import Generator, Iterator, Sequence

import torch
from torch import Tensor

from qexport.export.encoder import Encoder
from qexport.export.gather import gathered
from qexport.export.route import Route, Router, Span, Step, Task, Window
from qexport.export.stream import Stream
from qexport.planning.planner import BoundPlan
from qexport.planning.shard_map import ShardMap
from qexport.transport.buffers import Buffers, HostPool, Lease
from qexport.transport.process_group import PeerBytes
from qexport.transport.ranks import Call
from qexport.wire.bucket import Bucket, BucketLayout


class ShardedStream(Stream):
    """`during` gives the stream for one call, whose buckets only the receivers get.

    Attributes:
        encoded: The number of quantized weights that this rank encoded in the last pass.
    """

    call: Call
    receivers: tuple[int, ...]

    def __init__(self, bound: BoundPlan, shard_map: ShardMap) -> None:
        super().__init__(bound)
        self.shard_map = shard_map
        self.encoded = 0
        self._routes: dict[tuple[int, tuple[int, ...]], list[Route]] = {}
        self._pool = HostPool()

    def during(self, call: Call, receivers: Sequence[int], bucket_size: int) -> "ShardedStream":
        runs, key = self.runs(bucket_size), (bucket_size, tuple(receivers))
        if key not in self._routes:
            router = Router(self.shard_map, call.team.rank, receivers)
            routes = [router.route(layout, items) for layout, items in runs]
            self._routes = dict(list(self._routes.items())[-2:]) | {key: routes}
        bound = copy.copy(self)
        bound.call, bound.receivers = call, key[1]
        return bound

    def buckets(self, bucket_size: int, buffers: Buffers) -> Generator[Bucket, None, None]:
        """A rank that is no receiver gets nothing, and does its share as it is iterated."""
        self.clipped = self.encoded = 0
        bucket_layouts = [layout for layout, _ in self.runs(bucket_size)]
        routes, device = self._routes[bucket_size, self.receivers], self.call.team.device
        sizes, lease = [layout.nbytes for layout in bucket_layouts], self._pool.lease(device)
        staging = lease.allocate(max(route.staging for route in routes))
        spare = None
        receiving = self.call.team.rank in self.receivers
        targets = buffers.each(sizes, bucket_size) if receiving else (None for _ in sizes)
        for number, (layout, route, target) in enumerate(
            zip(bucket_layouts, routes, targets, strict=True)
        ):
            label = f"bucket {number + 1}"
            if target is not None and target.device == device:
                self._fill_together(label, layout, route, target, staging)
            else:
                spare = _spare(lease, sizes, routes, receiving) if spare is None else spare
                self._fill_together(label, layout, route, spare, staging)
                if target is not None:
                    target[: layout.nbytes].copy_(spare[: layout.nbytes])
            if number == len(bucket_layouts) - 1:
                lease.release()
            if target is not None:
                yield layout.bucket(target)

    @contextlib.contextmanager
    def whole(self, label: str, step: Step) -> Iterator[None]:
        """Inside, the parts that need these tensors can be read on the step's encoders."""
        sharding = self.bound.source.sharding
        assert sharding is not None
        with gathered(self.call, label, step, self.shard_map, sharding.gathers):
            yield

    def steps(self, bucket_size: int) -> list[list[Step]]:
        return [route.steps for route in self._routes[bucket_size, self.receivers]]

    @torch.no_grad()
    def _fill_together(
        self, label: str, layout: BucketLayout, route: Route, bucket: Tensor, staging: Tensor
    ) -> None:
        view = _Views(bucket, staging)
        tasks = [*route.tasks, *(task for step in route.steps for task in step.tasks)]
        if tasks or route.takes:
            layout.zero_gaps(bucket)
        encoder = Encoder(bucket.device, len(tasks))

        def encode(tasks: list[Task]) -> None:
            for item, part, outs in tasks:
                encoder.encode(item, part, [view(out) for out in outs])
                self.encoded += math.prod(part.shape) * (item.weight.scheme is not None)

        encode(route.tasks)
        for step in route.steps:
            with self.whole(label, step):
                encode(step.tasks)
                encoder.flush()
        self.clipped += encoder.finish()

        def messages(spans: list[Span]) -> list[PeerBytes]:
            return [PeerBytes(to, (staging if aside else bucket)[a:b]) for to, aside, a, b in spans]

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
