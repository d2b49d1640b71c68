"""Reads a few runs of elements from each of a model's tensors, to see later if they changed.

Values are compared because nothing else tells: a write through `.data` leaves `_version` alone, and
offloading moves a tensor without changing it.
"""

from collections import defaultdict
from collections.abc import Callable
from itertools import compress
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from qexport.kernels import new_batch
from qexport.kernels.addresses import Addresses
from qexport.kernels.fused import FusedBatch
from qexport.kernels.table import Int64s, Operand, Table, can_copy
from qexport.sources.source import Watched
from qexport.sources.walk import await_offload

_ELEMENTS = 1 << 16  # shared out among the tensors, once evenly and once by size
_FEWEST = 64  # elements of a tensor
_RUNS = 256  # shared out by size, but no closer together than `_SPACING` elements
_SPACING = 1 << 14
_FEW_RUNS = 128  # cost less to slice than to plan a table for
_NBYTES, _VERSION = attrgetter("nbytes"), attrgetter("_version")
_ABSENT = torch.empty(0, device="meta")
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class _Runs(NamedTuple):
    """For each run, the index of its tensor, its first element and its length."""

    owners: Int64s
    starts: Int64s
    lengths: Int64s

    def where(self, chosen: Any) -> "_Runs":
        return _Runs(*(column[chosen] for column in self))


class _Reads(NamedTuple):
    """How to read tensors of one layout.

    Attributes:
        groups: The runs of each device and dtype. A `table` reads the first, all as fp32.
    """

    layout: object
    sizes: Int64s
    groups: list[_Runs]
    table: Table[Any] | None


class _Places(NamedTuple):
    """Where the tensors were last found.

    Attributes:
        counted: Whether each is a parameter whose `_version` counts the writes to it.
    """

    pointers: list[int]
    nbytes: list[int]
    addresses: Int64s
    counted: list[bool]
    reads: _Reads


class Spots(NamedTuple):
    """What was read at one moment. It keeps nothing of the model alive."""

    places: _Places
    values: list[Tensor]
    versions: list[int]

    def compare(self, later: "Spots", awaited: torch.device | None) -> Callable[[], int | None]:
        """The function gives a tensor that has other values by then.

        Args:
            awaited: The caller waits for its current stream first, which saves this a wait.
        """
        if self.places.reads is not later.places.reads:
            return lambda: self._first_changed(later)
        pairs = zip(self.values, later.values, strict=True)
        same = [_queue_comparison(*pair, awaited) for pair in pairs]
        return lambda: None if all(it() for it in same) else self._first_changed(later)

    def _first_changed(self, later: "Spots") -> int | None:
        in_both = self.places.reads.sizes == later.places.reads.sizes
        (owners, before), (_, after) = self.on_host(in_both), later.on_host(in_both)
        changed = owners[(before != after) & ~(np.isnan(before) & np.isnan(after))]
        return int(changed[0]) if len(changed) else None

    def first_written(self, later: "Spots") -> int | None:
        """A parameter that stayed where it was, and that torch has written to by then."""
        if self.versions == later.versions:
            return None
        before, after = self.counters(), later.counters()
        return next((it[0] for it, count in before.items() if after.get(it, 0) > count), None)

    def counters(self) -> dict[tuple[int, int], int]:
        counted = compress(enumerate(self.places.pointers), self.places.counted)
        return dict(zip(counted, self.versions, strict=True))

    def on_host(self, wanted: Any) -> tuple[Int64s, Any]:
        """The tensor and the value of each element, in the order of the tensors."""
        groups = self.places.reads.groups
        owners = np.concatenate(
            [np.empty(0, int), *(it.owners.repeat(it.lengths) for it in groups)]
        )
        values = np.concatenate([[], *(it.cpu().double().numpy() for it in self.values)])
        order = owners.argsort(kind="stable")
        order = order[wanted[owners[order]]]
        return owners[order], values[order]


class SpotReader:
    """Reads the same elements each time, on whichever device they are, and waits for none.

    Args:
        moves_in_place: An offload gives these tensors other memory, where it would replace buffers.
    """

    def __init__(self, watched: Watched, *, moves_in_place: bool) -> None:
        self.names, self._tensors, self._uncounted = watched
        self._moves_in_place = moves_in_place
        self._places: _Places | None = None
        self._total = 0

    @torch.no_grad()
    def read(self) -> Spots:
        tensors, places = self._tensors(), self._places
        # Another thread may offload a tensor, whose old memory must then outlast the launch.
        held = list(map(Tensor.untyped_storage, tensors if self._moves_in_place else ()))
        where = list(map(Tensor.data_ptr, tensors)), list(map(_NBYTES, tensors))
        if places is None or where != places[:2]:
            places = self._places = self._find(tensors, *where)
        _, _, groups, table = places.reads
        values = [] if table is None else [_by_table(table, places.addresses, groups[0])]
        values += [_by_slicing(tensors, runs) for runs in groups[len(values) :]]
        del held
        return Spots(places, values, list(map(_VERSION, compress(tensors, places.counted))))

    def _find(self, tensors: list[Tensor], pointers: list[int], nbytes: list[int]) -> _Places:
        tensors = [it if _has_values(it) else _ABSENT for it in tensors]
        devices = [it.device for it in tensors]
        await_offload(devices)
        device = next((it for it in devices if it.type != "meta"), torch.device("cpu"))
        addresses, sizes = Addresses(tensors, device), list(map(Tensor.numel, tensors))
        layout = sizes, devices, [it.dtype for it in tensors], (addresses.values != 0).tobytes()
        reads = None if self._places is None else self._places.reads
        if reads is None or reads.layout != layout:
            reads = self._plan(tensors, np.array(sizes, np.int64), addresses, layout)
        counted = [
            type(it) is nn.Parameter and not it.is_inference() and name not in self._uncounted
            for name, it in zip(self.names, tensors, strict=True)
        ]
        return _Places(pointers, nbytes, addresses.values, counted, reads)

    def _plan(
        self, tensors: list[Tensor], sizes: Int64s, addresses: Addresses, layout: object
    ) -> _Reads:
        self._total = self._total or int(sizes.sum())  # kept, so that the runs stay where they are
        runs = _runs(sizes, max(1, self._total))
        batch = new_batch(addresses.device, 0) if len(runs.owners) > _FEW_RUNS else None
        table = batch.new_table() if isinstance(batch, FusedBatch) else None
        members: dict[object, list[int]] = defaultdict(list, {} if table is None else {table: []})
        for run, owner in enumerate(runs.owners.tolist()):
            tensor = tensors[owner]
            fused = table and addresses.values[owner] and can_copy(tensor.dtype, torch.float32)
            members[table if fused else (tensor.device, tensor.dtype)].append(run)
        groups = [runs.where(chosen) for chosen in members.values()]
        if table is not None:
            filled = 0
            for owner, start, length in np.column_stack(groups[0]).tolist():
                dtype, out = tensors[owner].dtype, Operand(len(tensors), 4 * filled, torch.float32)
                table.copy(None, Operand(owner, start * dtype.itemsize, dtype), length, out)
                filled += length
            table.bases  # noqa: B018  (it plans the launches, before another thread can run them)
        return _Reads(layout, sizes, groups, table)


def _runs(sizes: Int64s, total: int) -> _Runs:
    """Each tensor is cut into equal parts, and a run lies in the middle of each."""
    share = np.minimum(sizes / total, 1)
    wanted = np.maximum(max(_FEWEST, _ELEMENTS // max(1, len(sizes))), share * _ELEMENTS)
    parts = np.maximum(1, np.minimum(share * _RUNS, sizes // _SPACING)).astype(np.int64)
    lengths = np.minimum(wanted, sizes).astype(np.int64) // parts
    owners = np.arange(len(sizes)).repeat(parts * (sizes > 0))
    width, lengths = (sizes // parts)[owners], lengths[owners]
    number = np.arange(len(owners)) - owners.searchsorted(owners)
    return _Runs(owners, number * width + (width - lengths) // 2, lengths)


def _by_table(table: Table[Any], addresses: Int64s, runs: _Runs) -> Tensor:
    values = torch.empty(int(runs.lengths.sum()), dtype=torch.float32, device=table.device)
    batch = new_batch(table.device, 0)
    assert isinstance(batch, FusedBatch)
    batch.run(table, np.append(addresses, values.data_ptr()))
    return values


def _by_slicing(tensors: list[Tensor], runs: _Runs) -> Tensor:
    def run_of(tensor: Tensor, start: int, length: int) -> Tensor:
        if tensor.is_contiguous():
            return tensor.view(-1)[start : start + length]
        words = tensor.view(_WORDS.get(tensor.itemsize, tensor.dtype))  # `take` lacks FP8 and more
        places = torch.arange(start, start + length, device=tensor.device)
        return words.take(places).view(tensor.dtype)

    pieces = [run_of(tensors[owner], *run) for owner, *run in np.column_stack(runs).tolist()]
    device = pieces[0].device  # another thread may be moving them just now
    return torch.cat([it.to(device) for it in pieces])


def _has_values(tensor: Tensor) -> bool:
    return not tensor.is_meta and tensor.untyped_storage().nbytes() > 0


def _queue_comparison(
    one: Tensor, other: Tensor, awaited: torch.device | None
) -> Callable[[], Any]:
    """The function gives whether their bytes are the same."""
    words = torch.int32 if one.dtype == torch.float32 else torch.uint8
    one, other = one.view(words), other.view(words)
    if one.is_cuda and one.device == other.device == awaited:
        same = torch.empty(1, dtype=torch.bool, device="cpu", pin_memory=True)
        return same.copy_(one.eq(other).all(), non_blocking=True).item
    return lambda: one.device == other.device and torch.equal(one, other)
