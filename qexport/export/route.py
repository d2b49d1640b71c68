"""Who encodes each part of a bucket, and how its bytes reach the ranks that want them.

Every rank works out the same routes from the atlas, and keeps its own share. A receiver encodes
whatever it holds itself, and gets each other byte from one rank, once. Long runs of the bucket
travel from bucket to bucket. Short pieces, and those cut by columns, are encoded side by side into
a staging buffer, travel as one message, and are then put in place.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from qexport.export.encoder import Region, regions
from qexport.formats.dtypes import dtype_named
from qexport.planning.planner import WriteItem
from qexport.planning.shard_map import Box, Holders, ShardMap
from qexport.sources.source import Part
from qexport.wire.bucket import BucketLayout, aligned

SHORTEST_RUN = 128 << 10
"""Fewer bytes than this cost less to copy than to send by themselves."""


class Window(NamedTuple):
    """A tensor in the bucket or in the staging buffer. `strides` and `offset` count elements."""

    staged: bool
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def dense(self) -> bool:
        steps = zip(self.shape, self.strides, _strides(self.shape), strict=True)
        return all(size == 1 or stride == packed for size, stride, packed in steps)


class Span(NamedTuple):
    """Bytes of the bucket or of the staging buffer that go to, or come from, `peer`."""

    peer: int
    staged: bool
    first: int
    last: int


class Task(NamedTuple):
    item: WriteItem
    part: Part
    outs: list[Window]


class Step(NamedTuple):
    """Tensors to gather to `encoders` before they can do their `tasks`. All ranks take part."""

    needs: tuple[str, ...]
    encoders: list[int]
    tasks: list[Task]


@dataclass
class Route:
    """One rank's work for one bucket.

    Attributes:
        copies: From the staging buffer into the bucket, once the exchange is over.
    """

    tasks: list[Task] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    sends: list[Span] = field(default_factory=list)
    takes: list[Span] = field(default_factory=list)
    copies: list[tuple[Window, Window]] = field(default_factory=list)
    staging: int = 0


_Path = tuple[int, tuple[int, ...]]
"""A rank, and the ranks that it sends to."""


@dataclass(eq=False)
class _Piece:
    """A part's box of one tensor. `end` includes the gap after the tensor, if it reaches that."""

    window: Window
    end: int
    out: Window
    wanted: bool


class Router:
    """Plans the buckets of one pass in turn, so that replicas share the work evenly."""

    def __init__(self, shard_map: ShardMap, rank: int, receivers: Sequence[int]) -> None:
        self._shard_map, self._rank, self._receivers = shard_map, rank, receivers
        self._load: Counter[int] = Counter()
        self._known: dict[tuple[int, ...], tuple[list[int], list[_Path]]] = {}

    def route(self, layout: BucketLayout, items: Sequence[WriteItem]) -> Route:
        route, rank = Route(), self._rank
        offsets = dict(zip((spec.name for spec in layout.specs), layout.offsets, strict=True))
        by_path: dict[_Path, list[_Piece]] = defaultdict(list)
        work: list[tuple[list[Task], WriteItem, Part, list[_Piece]]] = []
        steps: dict[tuple[str, ...], Step] = {}
        for item in items:
            parts = {(part.start, part.shape): part for part in item.weight.parts}
            seen: set[Window] = set()
            for box, holders in self._shard_map.weights[item.weight.name].items():
                encoders, paths = self._assign(holders, box)
                pieces = self._pieces(item, box, offsets, seen)
                for path in paths:
                    if rank == path[0] or rank in path[1]:
                        by_path[path] += [piece for piece in pieces if piece.wanted]
                tasks = route.tasks
                if holders.needs:
                    step = steps.setdefault(holders.needs, Step(holders.needs, [], []))
                    step.encoders[:] = sorted({*step.encoders, *encoders})
                    tasks = step.tasks
                if rank in encoders:
                    work.append((tasks, item, parts[box], pieces))
        route.steps = list(steps.values())

        for path, pieces in sorted(by_path.items()):
            self._lay_out(route, path, pieces)
        for tasks, item, part, pieces in work:
            for piece in pieces:
                if not piece.out.dense:
                    self._stage(route, piece)
            tasks.append(Task(item, part, [piece.out for piece in pieces]))
        return route

    def _assign(self, holders: Holders, box: Box) -> tuple[list[int], list[_Path]]:
        """The ranks that encode a box, and the paths by which the other receivers get it."""
        key = tuple(holders.ranks)
        if key not in self._known:
            held = set(holders.ranks)
            encoders = [rank for rank in self._receivers if rank in held]
            others = [rank for rank in self._receivers if rank not in held]
            shares = (tuple(others[i :: len(encoders)]) for i in range(len(encoders)))
            self._known[key] = encoders, [it for it in zip(encoders, shares, strict=True) if it[1]]
        encoders, paths = self._known[key]
        if encoders:
            return encoders, paths
        idlest = min(holders.ranks, key=self._load.__getitem__)
        self._load[idlest] += math.prod(box[1])
        return [idlest], [(idlest, tuple(self._receivers))]

    def _pieces(
        self, item: WriteItem, box: Box, offsets: dict[str, int], seen: set[Window]
    ) -> list[_Piece]:
        """Parts that share a scale all write it, and only the first one's is sent."""
        pieces = []
        for spec, region in zip(item.specs, regions(item, *box), strict=True):
            window = _window(region, dtype_named(spec.dtype), offsets[spec.name])
            end = window.offset * window.dtype.itemsize + window.nbytes
            end = aligned(end) if end == offsets[spec.name] + spec.nbytes else end
            pieces.append(_Piece(window, end, window, window not in seen and window.nbytes > 0))
            seen.add(window)
        return pieces

    def _lay_out(self, route: Route, path: _Path, pieces: list[_Piece]) -> None:
        """Both ends of a path see the same pieces, and so list the same messages."""
        runs: list[tuple[int, list[_Piece]]] = []
        loose = [piece for piece in pieces if not piece.window.dense]
        for piece in sorted((it for it in pieces if it.window.dense), key=_first_byte):
            if runs and runs[-1][1][-1].end == _first_byte(piece):
                runs[-1][1].append(piece)
            else:
                runs.append((_first_byte(piece), [piece]))
        spans = []
        for first, members in runs:
            if members[-1].end - first >= SHORTEST_RUN or (len(runs) == 1 and not loose):
                spans.append((False, first, members[-1].end))
            else:
                loose += members
        if loose:
            first = route.staging = aligned(route.staging)
            for piece in loose:
                self._stage(route, piece)
            spans.append((True, first, route.staging))
        if self._rank == path[0]:
            route.sends += [Span(peer, *span) for peer in path[1] for span in spans]
        else:
            route.takes += [Span(path[0], *span) for span in spans]

    def _stage(self, route: Route, piece: _Piece) -> None:
        window, first = piece.window, aligned(route.staging)
        offset = first // window.dtype.itemsize
        piece.out = Window(True, window.dtype, window.shape, _strides(window.shape), offset)
        route.staging = first + window.nbytes
        if piece.wanted and self._rank in self._receivers:
            route.copies.append((window, piece.out))


def _first_byte(piece: _Piece) -> int:
    return piece.window.offset * piece.window.dtype.itemsize


def _window(region: Region, dtype: torch.dtype, byte: int) -> Window:
    box = region.box or tuple(slice(0, size) for size in region.shape)
    strides = _strides(region.shape)
    offset = sum(edge.start * stride for edge, stride in zip(box, strides, strict=True))
    shape = tuple(edge.stop - edge.start for edge in box)
    return Window(False, dtype, shape, strides, byte // dtype.itemsize + offset)


def _strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
