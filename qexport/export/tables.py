"""Each bucket's tasks as a kernel table, which is planned once and follows the model's tensors."""

import weakref
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from qexport.export.encoder import Encoder, shape_tensor
from qexport.export.route import SCRATCH, Route, Task, Window
from qexport.formats import FORMATS, Scheme
from qexport.formats.dtypes import COMPUTE_DTYPES
from qexport.kernels import selfcheck, table
from qexport.kernels.addresses import Addresses, Tracker
from qexport.kernels.fused import FusedBatch
from qexport.kernels.table import Int64s, Operand, Table
from qexport.sources.source import Cast, Source, Unquantized
from qexport.wire.bucket import BucketLayout


class _Planned(NamedTuple):
    """A route's table.

    Attributes:
        layout: That of the addresses which it was planned on.
        inputs: The model's tensors that it reads.
        rest: The slots of the tasks that it leaves out. Their parts are read on every pass.
    """

    layout: object
    table: Table[Any]
    inputs: Int64s
    rest: list[int]


class _Copies(NamedTuple):
    """A route's copies out of the scratch buffer. `rest` are those that are no matrix."""

    table: Table[Any]
    rest: list[tuple[Window, Window]]


class Tables:
    """Those of one plan, for as long as their routes are kept."""

    def __init__(self, source: Source, tracker: Tracker) -> None:
        self.source, self.tracker = source, tracker
        self.planned: weakref.WeakKeyDictionary[Route, _Planned] = weakref.WeakKeyDictionary()
        self.copies: weakref.WeakKeyDictionary[Route, _Copies] = weakref.WeakKeyDictionary()


class TablePass:
    """One pass over the tables. It holds on to the model's tensors, so it must not be kept.

    Args:
        known: A lookup from earlier in the same call. It saves one, if no table must be planned.
    """

    def __init__(self, tables: Tables, routes: list[Route], known: Addresses | None = None) -> None:
        self._tables, self._routes = tables, routes
        self._addresses: Addresses | None = None
        self._planned = {each: tables.planned[each] for each in routes if each in tables.planned}
        if known and sum(it.layout is known.layout for it in self._planned.values()) == len(routes):
            self._addresses = known

    def run(self, encoder: Encoder, route: Route, outputs: Int64s) -> list[int]:
        """Launch a route's table, and return the slots of the tasks that are still to be done.

        Args:
            outputs: The address of each of the bucket's tensors, and then the scratch buffer's.
        """
        batch = encoder.batch
        if not route.tasks or not isinstance(batch, FusedBatch):
            return list(range(len(route.tasks)))
        # Another thread may offload a weight, whose old memory must then outlast the launch.
        addresses = self._addresses
        held = None if addresses is None else addresses.hold(self._planned[route].inputs)
        if addresses is not None and held is None:
            self._tables.source.require_storage()  # a sender or an iteration's caller has run
            addresses = None
        if addresses is None or addresses.device != batch.device:
            held = list(map(Tensor.untyped_storage, self._tables.source.tensors()))
            addresses = self._addresses = self._tables.tracker.addresses(batch.device)
            self._planned = {each: self._plan(batch, each, addresses) for each in self._routes}
        planned = self._planned[route]
        batch.run(planned.table, np.concatenate([addresses.values, outputs]))
        del held
        return planned.rest

    def copy(self, encoder: Encoder, route: Route, outputs: Int64s) -> list[tuple[Window, Window]]:
        """Launch a route's copies, and return those that are still to be made."""
        batch = encoder.batch
        if not route.copies or not isinstance(batch, FusedBatch):
            return route.copies
        copies = self._tables.copies.get(route)
        if copies is None or copies.table.device != batch.device:
            copies = self._tables.copies[route] = _plan_copies(batch.new_table(), route)
        batch.run(copies.table, outputs)
        return copies.rest

    def _plan(self, batch: FusedBatch, route: Route, addresses: Addresses) -> _Planned:
        """Only while `addresses` are fresh: later, a weight may lie where another one was."""
        planned = self._tables.planned.get(route)
        if planned is None or planned.layout is not addresses.layout:
            planner = _Planner(batch.new_table(), addresses, route)
            rest = [slot for slot, task in enumerate(route.tasks) if not planner.add(slot, task)]
            bases = planner.table.bases
            inputs = bases[bases < len(addresses.values)]
            planned = _Planned(addresses.layout, planner.table, inputs, rest)
            self._tables.planned[route] = planned
        return planned


class _Planner:
    """Adds what `Encoder.encode` would do, for parts that are views of the model's tensors."""

    def __init__(self, planned: Table[Any], addresses: Addresses, route: Route) -> None:
        self.table, self._addresses, self._layout = planned, addresses, route.layout

    def add(self, slot: int, task: Task) -> bool:
        """Adds all of the task, or else nothing."""
        item, part, windows = task
        outs = [_output(self._layout, window, len(self._addresses.values)) for window in windows]
        if item.weight.scheme is not None and part.unquantized is not None:
            return self._quantize(slot, task, part.unquantized, outs)
        if item.weight.quantized:
            return False
        read = part.read
        values = read.master() if isinstance(read, Cast) and read.dtype == outs[0].dtype else read()
        source = self._addresses.locate(values)
        if source is None or not table.can_copy(source.dtype, outs[0].dtype):
            return False
        if values.numel() * outs[0].dtype.itemsize != windows[0].nbytes:
            return False
        if item.action == "values":
            self.table.copy(slot, source, values.numel(), outs[0])
        elif values.numel() == 1 and outs[0].dtype == torch.float32:
            self.table.tensor_scale(slot, item.number, source, outs[0], item.fields[0].inverted)
        else:
            return False
        return True

    def _quantize(self, slot: int, task: Task, source: Unquantized, outs: list[Operand]) -> bool:
        item, device, packs = task.item, self.table.device, task.item.action == "pack"
        scheme, dtype, shape = source.scheme_on(device), source.dtype, task.part.shape[-2:]
        if not (
            table.can_quantize(shape, scheme, dtype, None if packs else outs[0].dtype)
            and selfcheck.agrees(device, scheme, dtype, source.reference)
            and (inputs := self._inputs(source, shape, scheme))
        ):
            return False
        matrix, amax = inputs
        scales = outs[1] if packs else None
        amax = self.table.quantize(slot, matrix, shape, scheme, dtype, amax, outs[0], scales)
        if packs and amax is not None and FORMATS[scheme.format].has_global_scale:
            self.table.global_scale(slot, scheme, amax, outs[2], item.fields[2].inverted)
        if packs and item.fields[-1].role == "shape":
            constant = shape_tensor(item.weight.shape, outs[-1].dtype, device)
            self.table.scatter(self.table.keep(constant), 1, constant.nbytes, outs[-1], 0)
        return True

    def _inputs(
        self, source: Unquantized, shape: tuple[int, ...], scheme: Scheme
    ) -> tuple[Operand, Operand | None] | None:
        """The matrix and its amax, if the kernels can read both where they are."""
        values: Tensor = source.matrix()
        matrix = self._addresses.locate_matrix(values)
        if matrix is None or values.shape != shape:
            return None
        if not table.can_read(shape, (1, 0), matrix.dtype, source.dtype):
            return None
        if (stored := source.amax()) is None:
            return matrix, None
        amax = self._addresses.locate(stored)
        fits = stored.dtype in COMPUTE_DTYPES and stored.numel() == table.amax_size(shape, scheme)
        return (matrix, amax) if amax is not None and fits else None


def _plan_copies(planned: Table[Any], route: Route) -> _Copies:
    rest = []
    for place, piece in route.copies:
        if (rows := place.as_rows()) is None:
            rest.append((place, piece))
        else:
            (count, nbytes, stride), layout = rows, route.layout
            planned.scatter(_output(layout, piece), count, nbytes, _output(layout, place), stride)
    return _Copies(planned, rest)


def _output(layout: BucketLayout, window: Window, first: int = 0) -> Operand:
    """`first`: how many addresses come before those of the outputs."""
    offset = window.offset * window.dtype.itemsize
    if window.tensor == SCRATCH:
        return Operand(first + len(layout.specs), offset, window.dtype)
    return Operand(first + window.tensor, offset - layout.offsets[window.tensor], window.dtype)
