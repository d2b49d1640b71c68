"""Fills buckets: each rank encodes what it holds, and one exchange a bucket moves the bytes."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qexport import progress
from qexport.arguments import ByteCount, validated
from qexport.export.encoder import Encoder
from qexport.export.gather import gathered
from qexport.export.outputs import Outputs, in_bucket, in_tensors, require_room
from qexport.export.route import Route, Router, Span, Step
from qexport.export.spots import SpotReader
from qexport.export.step_guard import SpotReaders, StepGuard
from qexport.export.tables import TablePass, Tables
from qexport.formats.dtypes import dtype_named
from qexport.kernels.addresses import Addresses, Tracker
from qexport.planning.planner import BoundPlan
from qexport.planning.shard_map import ShardMap
from qexport.sources.devices import computing_on
from qexport.transport import pinned
from qexport.transport.buffers import Buffers, HostPool
from qexport.transport.process_group import PeerBytes
from qexport.transport.ranks import Ranks
from qexport.wire.bucket import Bucket, bucket_layouts

# Bytes encoded at once when iterating. Several ranks take more, since each time costs a barrier.
_ITERATION_ALONE, _ITERATION_TOGETHER = 16 << 20, 64 << 20
_ROUTES_KEPT = 3

_Check = Callable[[torch.device], AbstractContextManager[object]]


@dataclass
class Counts:
    """Of the quantized weights that this rank encoded in one pass."""

    encoded: int = 0
    clipped: int = 0


class Stream:
    """Passes over a plan's tensors. Every rank makes the same pass, whether it receives or not."""

    def __init__(self, bound: BoundPlan, shard_map: ShardMap, tracker: Tracker) -> None:
        self.bound, self.shard_map = bound, shard_map
        self._routes: dict[tuple[int, tuple[int, ...]], list[Route]] = {}
        self._pool, self._tables = HostPool(), Tables(bound.source, tracker)
        self.spots = SpotReaders(
            SpotReader(bound.source.trained, moves_in_place=True),
            SpotReader(bound.source.calibrated, moves_in_place=False),
        )

    @functools.cached_property
    def static_activations(self) -> dict[str, Any]:
        """This rank's quantizers with a static amax, each once: experts share theirs."""
        source, first = self.bound.source, {}
        for name, quantizer in reversed(source.activation_quantizers.items()):
            scheme = source.activations[name].scheme
            if scheme is not None and not scheme.dynamic:
                first[id(quantizer)] = name, quantizer
        return dict(first.values())

    def device(self, ranks: Ranks) -> torch.device:
        """Where buckets are, unless the caller wants them elsewhere."""
        return ranks.device or self.bound.source.device()

    def encoding_device(self, ranks: Ranks, destination: Tensor | None = None) -> torch.device:
        """Where the model trains, as only that rounds alike. Of GPUs, the one the bytes go to."""
        trains = self.bound.source.training_device()
        wanted = ranks.device or (None if destination is None else destination.device)
        return wanted if wanted is not None and wanted.type == trains.type else trains

    @validated
    def routes(self, ranks: Ranks, receivers: Sequence[int], bucket_size: ByteCount) -> list[Route]:
        """This rank's work for each bucket. It is worked out once."""
        key = bucket_size, tuple(receivers)
        if key not in self._routes:
            router, items = Router(self.shard_map, ranks.rank, receivers), iter(self.bound.items)
            routes = []
            for layout in bucket_layouts(self.bound.plan.tensors, bucket_size):
                inside = [next(items)]
                while inside[-1].specs[-1] is not layout.specs[-1]:
                    inside.append(next(items))
                routes.append(router.route(layout, inside))
            self._routes = dict([*self._routes.items(), (key, routes)][-_ROUTES_KEPT:])
        return self._routes[key]

    def buckets(
        self,
        ranks: Ranks,
        receivers: Sequence[int],
        bucket_size: int,
        buffers: Buffers,
        counts: Counts | None = None,
        *,
        wait: bool = True,
        addresses: Addresses | None = None,
        guard: StepGuard | None = None,
        paced: bool = False,
    ) -> Iterator[Bucket]:
        """In memory from `buffers`. A rank that is no receiver does its share, and gets none.

        Args:
            wait: Until any stream or process may read a bucket. Without, the current stream may.
            addresses: The model's, if this call has looked them up already.
            paced: For a caller that may wait twice between two buckets: for the one before, as
                always, and for this one if it is the last, or the next needs its buffer. The ranks
                then meet between the two waits, so that each has a timeout of its own.
        """
        routes = self.routes(ranks, receivers, bucket_size)
        sizes = [route.layout.nbytes for route in routes]
        destinations = buffers.each(sizes, bucket_size) if ranks.rank in receivers else None
        tables = TablePass(self._tables, routes, addresses)
        waits = [size > bucket_size for size in sizes[1:]] + [True]
        meetings = [paced and it for it in waits]
        counts = counts or Counts()
        return self._buckets(ranks, tables, routes, destinations, counts, wait, guard, meetings)

    def tensors(self, ranks: Ranks, guard: StepGuard) -> Iterator[tuple[str, Tensor]]:
        """Every rank gets every tensor, in memory of its own."""
        size = _ITERATION_ALONE if ranks.size == 1 else _ITERATION_TOGETHER
        routes = self.routes(ranks, range(ranks.size), size)
        scratch_size = max((route.scratch_size for route in routes), default=0)
        largest = max((route.layout.nbytes for route in routes), default=0)
        tables = TablePass(self._tables, routes)
        for number, route in enumerate(routes, 1):
            label, layout, device = f"bucket {number}", route.layout, self.encoding_device(ranks)
            lease, home = self._pool.lease(device), self.device(ranks)
            scratch, check = lease.allocate(scratch_size), _check(guard, route is routes[-1])
            # Only runs of a bucket can be exchanged, or leave the device in one copy.
            if route.sends or route.receives or device != home:
                bucket = lease.allocate(largest)
                self._fill_bucket(ranks, tables, label, route, bucket, scratch, check)
                bucket = bucket[: layout.nbytes].to(home)
                outs = [view.clone() for _, view in layout.bucket(bucket).tensors()]
            else:
                outs = [
                    torch.empty(spec.shape, dtype=dtype_named(spec.dtype), device=device)
                    for spec in layout.specs
                ]
                self._fill(ranks, tables, label, route, in_tensors(layout, outs, scratch), check)
            lease.release()
            yield from zip((spec.name for spec in layout.specs), outs, strict=True)

    def gathered(self, ranks: Ranks, label: str, step: Step) -> AbstractContextManager[None]:
        """Inside, the parts that need the step's tensors can be read on its encoders."""
        sharding = self.bound.source.sharding
        assert sharding is not None
        return gathered(ranks, label, step, self.shard_map, sharding.gathers)

    def _buckets(
        self,
        ranks: Ranks,
        tables: TablePass,
        routes: list[Route],
        destinations: Iterator[Tensor] | None,
        counts: Counts,
        wait: bool,
        guard: StepGuard | None,
        meetings: list[bool],
    ) -> Iterator[Bucket]:
        lease = scratch = spare = None
        done = list(itertools.accumulate(route.layout.nbytes for route in routes))
        for index, route in enumerate(routes):
            destination, nbytes = (
                None if destinations is None else next(destinations),
                route.layout.nbytes,
            )
            if destination is not None:
                require_room(destination, nbytes)
            if lease is None or scratch is None:
                lease = self._pool.lease(self.encoding_device(ranks, destination))
                scratch = lease.allocate(max(each.scratch_size for each in routes))
            # A bucket that this rank does not keep, or keeps on another device, is made in a spare.
            if destination is not None and destination.device == scratch.device:
                bucket = destination
            else:
                if spare is None:
                    busy = (it for it in routes if destinations is not None or it.tasks or it.steps)
                    spare = lease.allocate(max((it.layout.nbytes for it in busy), default=0))
                bucket = spare
            label, check = f"bucket {index + 1}", _check(guard, route is routes[-1])
            counts.clipped += self._fill_bucket(ranks, tables, label, route, bucket, scratch, check)
            counts.encoded += route.encoded
            if destination is not None:
                queued = bool(route.copies or (route.receives and ranks.device != bucket.device))
                _complete(bucket[:nbytes], destination[:nbytes], queued, wait)
            if route is routes[-1]:
                lease.release()
            if destination is not None:
                yield route.layout.bucket(destination)
            if meetings[index]:
                ranks.barrier(f"the end of {label}")
            progress.report(done[index], done[-1])

    def _fill_bucket(
        self,
        ranks: Ranks,
        tables: TablePass,
        label: str,
        route: Route,
        bucket: Tensor,
        scratch: Tensor,
        check: _Check,
    ) -> int:
        def peer_bytes(spans: list[Span]) -> list[PeerBytes]:
            return [
                PeerBytes(peer, (scratch if in_scratch else bucket)[first:last])
                for peer, in_scratch, first, last in spans
            ]

        if route.tasks or route.receives or any(step.tasks for step in route.steps):
            route.layout.zero_gaps(bucket)
        outputs, sends = in_bucket(route.layout, bucket, scratch), peer_bytes(route.sends)
        receives = peer_bytes(route.receives)
        return self._fill(ranks, tables, label, route, outputs, check, sends, receives)

    @torch.no_grad()
    def _fill(
        self,
        ranks: Ranks,
        tables: TablePass,
        label: str,
        route: Route,
        outputs: Outputs,
        check: _Check,
        sends: Sequence[PeerBytes] = (),
        receives: Sequence[PeerBytes] = (),
    ) -> int:
        """Encode, exchange, and put in place what is in the scratch buffer. Returns the clipped."""
        device, addresses, views = outputs
        encoder, tasks = Encoder(device, route), route.slots

        def encode(slots: Sequence[int]) -> None:
            # All views first: that is quicker than making each between two kernels.
            found = iter(views([window for slot in slots for window in tasks[slot].outs]))
            with computing_on(device):
                for slot in slots:
                    encoder.encode(slot, list(itertools.islice(found, len(tasks[slot].outs))))

        encode(tables.run(encoder, route, addresses))
        first = len(route.tasks)
        for step in route.steps:
            with self.gathered(ranks, label, step):
                encode(range(first, first + len(step.tasks)))
                encoder.flush()
            first += len(step.tasks)
        encoder.flush()
        with check(device):  # before the exchange, whose barrier raises a failure on every rank
            clipped = encoder.finish()
        _exchange(ranks, label, device, sends, receives)
        if copies := tables.copy(encoder, route, addresses):
            places, pieces = map(views, zip(*copies, strict=True))
            torch._foreach_copy_(places, pieces)
        return clipped


def _check(guard: StepGuard | None, last: bool) -> _Check:
    return guard.checking if guard is not None and last else nullcontext


def _complete(bucket: Tensor, destination: Tensor, queued: bool, wait: bool) -> None:
    """Bring the bucket to `destination`.

    The encoder and the exchange have waited for their own work, so `wait` is only for copies that
    were `queued` after them.
    """
    if copied := bucket.device != destination.device:
        destination.copy_(bucket)  # it waits if either is on the host
    if wait and bucket.is_cuda and destination.is_cuda and (copied or queued):
        pinned.wait(destination.device)


def _exchange(
    ranks: Ranks,
    label: str,
    device: torch.device,
    sends: Sequence[PeerBytes],
    receives: Sequence[PeerBytes],
) -> None:
    """Through copies if the ranks cannot move `device`'s memory, as under gloo with a GPU."""
    if ranks.device in (None, device):
        ranks.exchange(label, sends, receives)
        return
    staged = [PeerBytes(peer, torch.empty_like(it, device=ranks.device)) for peer, it in receives]
    ranks.exchange(label, [PeerBytes(peer, it.to(ranks.device)) for peer, it in sends], staged)
    for (_, place), (_, arrived) in zip(receives, staged, strict=True):
        place.copy_(arrived)
