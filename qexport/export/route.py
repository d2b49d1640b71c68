"""Who encodes each part of a bucket, and how its bytes reach the ranks that want them.

Every rank works out the same routes from the shard map, and keeps its own share. A receiver encodes
whatever it holds itself, and gets each other byte from one rank, once. Long runs of the bucket
travel from bucket to bucket. Short pieces, and those cut by columns, are encoded side by side into
a scratch buffer, travel as one message, and are then put in place.
"""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from qexport.formats import FORMATS
from qexport.formats.dtypes import dtype_named
from qexport.planning.planner import WriteItem
from qexport.planning.shard_map import Extent, Holders, ShardMap
from qexport.sources.source import Part
from qexport.wire.bucket import BucketLayout, aligned

SHORTEST_RUN = 128 << 10
"""Fewer bytes than this cost less to copy than to send by themselves."""
SCRATCH = -1


class Region(NamedTuple):
    """The box that a part covers in a tensor on the wire, once that is viewed as `shape`.

    Attributes:
        transposed: The tensor is the transpose of that matrix.
    """

    shape: tuple[int, ...]
    box: tuple[slice, ...]
    transposed: bool = False

    @property
    def strides(self) -> tuple[int, ...]:
        return (1, self.shape[0]) if self.transposed else _strides(self.shape)

    def of(self, tensor: Tensor) -> Tensor:
        return (tensor.mT if self.transposed else tensor.view(self.shape))[self.box]


def regions(item: WriteItem, start: tuple[int, ...], shape: tuple[int, ...]) -> list[Region]:
    """For each of an item's tensors, where the part at `start` of this `shape` goes.

    Parts that share a scale cover the same box of it.
    """
    weight = item.weight
    found = [Region(spec.shape, ()) for spec in item.specs]
    reshaped = item.action == "pack" and (weight.wire_shape or item.fields[0].transposed)
    if shape == weight.shape and not reshaped:
        return found
    box = tuple(slice(first, first + size) for first, size in zip(start, shape, strict=True))
    if item.action == "values":
        found[0] = Region(weight.shape, box)
    elif item.action == "pack":
        assert weight.scheme is not None
        rows, cols = weight.shape
        elements = math.prod(item.specs[0].shape) // rows
        codes = _coarser(box, (1, cols // elements))
        found[0] = Region((rows, elements), codes, item.fields[0].transposed)
        block = weight.scheme.block_in(*weight.shape)
        found[1] = Region(weight.scheme.grid(*weight.shape), _coarser(box, block))
    return found


class Window(NamedTuple):
    """A view of the bucket or of the scratch buffer. `strides` and `offset` count elements.

    Attributes:
        tensor: Which of the bucket's tensors it lies in, or `SCRATCH`.
    """

    tensor: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def dense(self) -> bool:
        packed = _strides(self.shape)
        steps = zip(self.shape, self.strides, packed, strict=True)
        return self.strides == packed or all(n == 1 or ours == its for n, ours, its in steps)

    def as_rows(self) -> tuple[int, int, int] | None:
        """How many evenly spaced runs of bytes it is, their length and their spacing."""
        if self.dense:
            return 1, self.nbytes, 0
        (rows, stride), *inner = (
            it for it in zip(self.shape, self.strides, strict=True) if it[0] > 1
        )
        if _strides(tuple(size for size, _ in inner)) != tuple(step for _, step in inner):
            return None
        return rows, self.nbytes // rows, stride * self.dtype.itemsize


class Span(NamedTuple):
    """Bytes of the bucket or of the scratch buffer that go to, or come from, `peer`."""

    peer: int
    in_scratch: bool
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


@dataclass(eq=False)
class Route:
    """One rank's work for one bucket.

    Attributes:
        copies: From the scratch buffer into the bucket, once the exchange is over.
        encoded: The number of quantized weights in all its tasks.
    """

    layout: BucketLayout
    items: Sequence[WriteItem]
    tasks: list[Task] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    sends: list[Span] = field(default_factory=list)
    receives: list[Span] = field(default_factory=list)
    copies: list[tuple[Window, Window]] = field(default_factory=list)
    scratch_size: int = 0
    encoded: int = 0

    @functools.cached_property
    def slots(self) -> list[Task]:
        """Its own tasks, and then those of each step."""
        return [*self.tasks, *(task for step in self.steps for task in step.tasks)]

    @functools.cached_property
    def mx_slots(self) -> NDArray[np.int64]:
        """Those that fold an MX format."""
        schemes = [
            it.item.weight.scheme if it.item.action == "values" else None for it in self.slots
        ]
        return np.flatnonzero(
            [it is not None and FORMATS[it.format].kernel == "mx" for it in schemes]
        )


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
        route, rank = Route(layout, items), self._rank
        first_tensor = 0
        by_path: dict[_Path, list[_Piece]] = defaultdict(list)
        work: list[tuple[list[Task], WriteItem, Part, list[_Piece]]] = []
        steps: dict[tuple[str, ...], Step] = {}
        for item in items:
            parts = {(part.start, part.shape): part for part in item.weight.parts}
            seen: set[Window] = set()
            for box, holders in self._shard_map.parts_of(item.weight).items():
                encoders, paths = self._assign(holders, box)
                pieces = _pieces(item, box, layout, first_tensor, seen)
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
                    if item.weight.scheme is not None:
                        route.encoded += math.prod(box[1])
            first_tensor += len(item.specs)
        route.steps = list(steps.values())

        for path, pieces in sorted(by_path.items()):
            self._lay_out(route, path, pieces)
        for tasks, item, part, pieces in work:
            for piece in pieces:
                if not piece.out.dense:
                    self._put_in_scratch(route, piece)
            tasks.append(Task(item, part, [piece.out for piece in pieces]))
        return route

    def _assign(self, holders: Holders, box: Extent) -> tuple[list[int], list[_Path]]:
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
            first = route.scratch_size = aligned(route.scratch_size)
            for piece in loose:
                self._put_in_scratch(route, piece)
            spans.append((True, first, route.scratch_size))
        if self._rank == path[0]:
            route.sends += [Span(peer, *span) for peer in path[1] for span in spans]
        else:
            route.receives += [Span(path[0], *span) for span in spans]

    def _put_in_scratch(self, route: Route, piece: _Piece) -> None:
        window, first = piece.window, aligned(route.scratch_size)
        offset = first // window.dtype.itemsize
        piece.out = Window(SCRATCH, window.dtype, window.shape, _strides(window.shape), offset)
        route.scratch_size = first + window.nbytes
        if piece.wanted and self._rank in self._receivers:
            route.copies.append((window, piece.out))


def _coarser(box: tuple[slice, ...], steps: tuple[int, int]) -> tuple[slice, ...]:
    return tuple(slice(s.start // n, -(-s.stop // n)) for s, n in zip(box, steps, strict=True))


def _first_byte(piece: _Piece) -> int:
    return piece.window.offset * piece.window.dtype.itemsize


def _pieces(
    item: WriteItem, box: Extent, layout: BucketLayout, first_tensor: int, seen: set[Window]
) -> list[_Piece]:
    """Parts that share a scale all write it, and only the first one's is sent."""
    pieces = []
    for tensor, region in enumerate(regions(item, *box), first_tensor):
        dtype, first_byte = dtype_named(layout.specs[tensor].dtype), layout.offsets[tensor]
        shape, strides, offset = region.shape, region.strides, first_byte // dtype.itemsize
        tensor_end = first_byte + math.prod(shape) * dtype.itemsize
        if region.box:
            offset += sum(edge.start * n for edge, n in zip(region.box, strides, strict=True))
            shape = tuple(edge.stop - edge.start for edge in region.box)
        window, elements = Window(tensor, dtype, shape, strides, offset), math.prod(shape)
        end = (offset + elements) * dtype.itemsize
        wanted = elements > 0 and window not in seen
        pieces.append(_Piece(window, aligned(end) if end == tensor_end else end, window, wanted))
        seen.add(window)
    return pieces


@functools.lru_cache(maxsize=1024)
def _strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
