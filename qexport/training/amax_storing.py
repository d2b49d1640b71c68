"""Checks measured amax, shares it between fused layers, and stores it, by tables planned once."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qexport.formats.dtypes import COMPUTE_DTYPES
from qexport.kernels import new_batch
from qexport.kernels.addresses import Addresses
from qexport.kernels.batch import INFINITY_BITS
from qexport.kernels.fused import FusedBatch
from qexport.kernels.table import Operand
from qexport.sources import quantizers
from qexport.sources.live import Slots
from qexport.sources.quantizers import AMAX, GLOBAL_AMAX, Quantizer
from qexport.sources.walk import QuantizerRef
from qexport.training import amax

_CPU = torch.device("cpu")
_MEASURED, _LARGEST = range(2)


class _Stored(NamedTuple):
    """One of a quantizer's tensors."""

    stage: Quantizer
    name: str

    def tensor(self) -> Any:
        return quantizers.attribute(self.stage, self.name)


class AmaxWriter:
    """Each *pool* of scalars gets the largest of some amax values, which a slot of a tally finds.

    A pool is a global amax with the blocks under it, or the per-tensor amax of fused layers.

    Args:
        spans: Where each weight quantizer's amax is in what `write` is given.
    """

    def __init__(
        self, model: nn.Module, refs: list[QuantizerRef], spans: dict[Quantizer, slice]
    ) -> None:
        self._refs, self._spans = refs, spans
        pool_of, members = _pools(model, refs, spans)
        self._pools = len(set(pool_of.values()))
        measured = [_Stored(stage, AMAX) for stage in spans]
        written = list(dict.fromkeys([*measured, *members]))
        self._tensors = Slots((it.stage, "_buffers", it.name) for it in written)
        self._device = next((it.device for it in self._tensors() if not it.is_meta), _CPU)
        addresses, batch = Addresses(self._tensors(), self._device), new_batch(self._device, 0)
        self._layout, self._first_base = addresses.layout, len(addresses.values)
        fused = isinstance(batch, FusedBatch)
        self._tables = [batch.new_table() for _ in range(2) if isinstance(batch, FusedBatch)]
        self._inspected: list[tuple[int, slice | _Stored]] = []
        self._copied: list[tuple[int, slice, _Stored]] = []
        self._sources: dict[tuple[int, torch.dtype], int] = {}
        locate = functools.partial(_locate, addresses if fused else None)

        # The last slot takes the weights that are in no pool, only to find NaN and infinity.
        slots, renewed = {self._pools}, set()
        for stored, span in zip(measured, spans.values(), strict=True):
            scalar = stored._replace(name=GLOBAL_AMAX) if stored not in pool_of else stored
            self._inspect(slot := pool_of.get(scalar, self._pools), span, locate)
            slots.add(slot)
            renewed.add(members.get(scalar))
            if stored not in pool_of:
                self._copy(_MEASURED, span, stored, locate)
        self._weight_slots = sorted(slots)
        for stored in dict.fromkeys(members.values()):
            if stored not in renewed:
                self._inspect(pool_of[stored], stored, locate)
            self._copy(_LARGEST, slice(pool_of[stored], pool_of[stored] + 1), stored, locate)

    def locate(self) -> Addresses | None:
        """Where each amax is now, for `write`. `None` if the plan no longer fits them."""
        addresses = Addresses(self._tensors(), self._device)
        return addresses if addresses.layout == self._layout else None

    def write(self, values: Tensor, addresses: Addresses) -> None:
        """Waits for the device once, and changes nothing if a value is not finite."""
        values = values.to(self._device)
        batch: Any = new_batch(self._device, self._pools + 1)
        if self._tables:
            batch.run(self._tables[0], amax.with_addresses(addresses, values))
        for slot, what in self._inspected:
            batch.inspect(
                slot, values[what] if isinstance(what, slice) else what.tensor().to(values)
            )
        if batch.finish().amax_bits[self._weight_slots].max() >= INFINITY_BITS:
            amax.check_finite({it: values[span] for it, span in self._spans.items()}, self._refs)

        found = values, batch.tally[:, 0].int().view(torch.float32).contiguous()
        if self._tables:
            sources = [found[index].to(dtype) for index, dtype in self._sources]
            batch.run(self._tables[1], amax.with_addresses(addresses, *sources))
            # ModelOpt's cache of quantized weights, and autograd, go by this count.
            torch.autograd.graph.increment_version(self._tensors())
        for index, span, stored in self._copied:
            (out := stored.tensor()).copy_(found[index][span].view(out.shape))

    def _inspect(
        self, slot: int, what: slice | _Stored, locate: Callable[[_Stored], Operand | None]
    ) -> None:
        if isinstance(what, slice):
            source: Operand | None = Operand(self._first_base, 4 * what.start, torch.float32)
            count = what.stop - what.start
        else:
            source, count = locate(what), 1
        if self._tables and source is not None:
            self._tables[0].copy(slot, source, count, None)
        else:
            self._inspected.append((slot, what))

    def _copy(
        self, index: int, span: slice, stored: _Stored, locate: Callable[[_Stored], Operand | None]
    ) -> None:
        count = span.stop - span.start
        if (out := locate(stored)) is None or stored.tensor().numel() != count:
            self._copied.append((index, span, stored))
            return
        base = self._first_base + self._sources.setdefault((index, out.dtype), len(self._sources))
        source = Operand(base, span.start * out.dtype.itemsize, out.dtype)
        self._tables[1].copy(None, source, count, out)


def _locate(addresses: Addresses | None, stored: _Stored) -> Operand | None:
    tensor = stored.tensor()
    usable = addresses is not None and type(tensor) is Tensor and tensor.dtype in COMPUTE_DTYPES
    return addresses.locate(tensor) if addresses and usable else None


def _pools(
    model: nn.Module, refs: list[QuantizerRef], measured: dict[Quantizer, slice]
) -> tuple[dict[_Stored, int], dict[_Stored, _Stored]]:
    """The pool of each scalar that is in one, and the first scalar that has the same memory."""

    def scalar(stage: Quantizer) -> _Stored:
        has_global = quantizers.attribute(stage, GLOBAL_AMAX) is not None
        return _Stored(stage, GLOBAL_AMAX if has_global else AMAX)

    groups = [[it] for it in map(scalar, measured) if it.name == GLOBAL_AMAX]
    groups += [list(map(scalar, group)) for group in amax.fused_groups(model, refs)]
    firsts: dict[tuple[torch.device, int], _Stored] = {}
    members: dict[_Stored, _Stored] = {}
    joined: dict[_Stored, list[_Stored]] = {}
    for group in groups:
        for stored in group:
            tensor = stored.tensor()
            members[stored] = firsts.setdefault((tensor.device, tensor.data_ptr()), stored)
        # Groups that have a tensor in common are one pool.
        known = (joined.get(first, [first]) for first in map(members.__getitem__, group))
        pool = list(dict.fromkeys(it for each in known for it in each))
        joined |= dict.fromkeys(pool, pool)
    numbers: dict[_Stored, int] = {}
    pool_of = {it: numbers.setdefault(joined[at][0], len(numbers)) for it, at in members.items()}
    return pool_of, members
