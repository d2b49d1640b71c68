"""Writes the parts of weights into their tensors on the wire."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from qexport import kernels
from qexport.errors import BadValueError
from qexport.formats import FORMATS, Scheme, codec
from qexport.kernels import new_batch, selfcheck
from qexport.kernels.batch import INFINITY_BITS, store, tensor_amax
from qexport.planning.planner import WriteItem
from qexport.sources.source import Part, Unquantized, Weight


class Region(NamedTuple):
    """The box that a part covers in a tensor on the wire, once that is viewed as `shape`."""

    shape: tuple[int, ...]
    box: tuple[slice, ...]

    def of(self, tensor: Tensor) -> Tensor:
        return tensor.view(self.shape)[self.box]


def regions(item: WriteItem, start: tuple[int, ...], shape: tuple[int, ...]) -> list[Region]:
    """For each of an item's tensors, where the part at `start` of this `shape` goes.

    Parts that share a scale cover the same box of it.
    """
    weight = item.weight
    found = [Region(spec.shape, ()) for spec in item.specs]
    if shape == weight.shape:
        return found
    box = tuple(slice(first, first + size) for first, size in zip(start, shape, strict=True))
    if item.action == "values":
        found[0] = Region(weight.shape, box)
    elif item.action == "pack":
        assert weight.scheme is not None
        per_element = weight.shape[1] // item.specs[0].shape[1]
        found[0] = Region(item.specs[0].shape, _coarser(box, (1, per_element)))
        block = weight.scheme.block_in(*weight.shape)
        found[1] = Region(weight.scheme.grid(*weight.shape), _coarser(box, block))
    return found


def fuses(item: WriteItem, part: Part, device: torch.device) -> bool | None:
    """Whether an `Encoder` runs a fused kernel on a part. `None` if it asks the trainer's."""
    scheme, source = item.weight.scheme, part.unquantized
    if scheme is None or source is None:
        return None
    scheme = source.scheme_on(device)
    if not selfcheck.agrees(device, scheme, source.dtype, source.reference):
        return None
    folded = None if item.action == "pack" else item.weight.dtype
    return kernels.fuses(source.matrix(), scheme, source.dtype, folded, device)


class Encoder:
    """Encodes parts on one device. The outputs are ready once `finish` returns.

    Args:
        parts: How many times `encode` will be called, at most.
    """

    def __init__(self, device: torch.device, parts: int) -> None:
        self._batch = new_batch(device, parts)
        self._device = device
        self._items: list[WriteItem] = []
        self._parts: list[Part] = []

    def encode(self, item: WriteItem, part: Part, outs: Sequence[Tensor]) -> None:
        """Write a part into contiguous outputs, each the size of its region."""
        slot, batch = len(self._items), self._batch
        self._items.append(item)
        self._parts.append(part)
        source = part.unquantized if item.weight.scheme else None
        scheme = None if source is None else source.scheme_on(self._device)
        if item.action == "scale":
            stored = self._here(part.read())
            batch.tensor_scale(slot, item.number, stored, outs[0], item.fields[0].inverted)
        elif scheme is None or source is None:
            self._copy(slot, part.read(), outs[0])
        elif item.action == "pack":
            self._pack(slot, item, scheme, source, outs)
        elif selfcheck.agrees(self._device, scheme, source.dtype, source.reference):
            matrix, amax = self._inputs(source)
            out = outs[0] if outs[0].ndim == 2 else outs[0].view(matrix.shape)
            batch.quantize(slot, matrix, scheme, amax, out, dtype=source.dtype)
        else:
            batch.inspect(slot, self._here(source.matrix()))
            self._copy(slot, part.read(), outs[0])

    def flush(self) -> None:
        """Let go of the tensors read so far."""
        self._batch.flush()

    def finish(self) -> int:
        """Wait for the device, refuse NaN and infinity, and count the clipped weights."""
        tally = self._batch.finish()
        for slot in np.flatnonzero(tally.amax_bits >= INFINITY_BITS):
            item, infinite = self._items[slot], tally.amax_bits[slot] == INFINITY_BITS
            weight = item.weight
            if not (infinite and weight.kind == "buffer" and _is_mask_or_bound(self._parts[slot])):
                raise bad_value(weight, infinite)
        return int(tally.clipped.sum())

    def _copy(self, slot: int, values: Tensor, out: Tensor) -> None:
        self._batch.copy(
            slot, self._here(values), out if out.shape == values.shape else out.view(values.shape)
        )
        if self._items[slot].weight.quantized or values.dtype != out.dtype:
            self._batch.flush()  # a temporary, which the batch would otherwise keep alive

    def _pack(
        self,
        slot: int,
        item: WriteItem,
        scheme: Scheme,
        source: Unquantized,
        outs: Sequence[Tensor],
    ) -> None:
        batch, (matrix, amax) = self._batch, self._inputs(source)
        if FORMATS[scheme.format].has_global_scale:
            amax = tensor_amax(matrix, source.dtype) if amax is None else amax
            batch.tensor_scale(slot, scheme.format, amax, outs[2], item.fields[2].inverted)
        if item.fields[-1].role == "shape":
            outs[-1].copy_(_shape_tensor(item.weight.shape, self._device))
        if selfcheck.agrees(self._device, scheme, source.dtype, source.reference):
            batch.quantize(slot, matrix, scheme, amax, outs[0], outs[1], dtype=source.dtype)
            return
        matrix = matrix.to(source.dtype)
        trained = source.reference(matrix.float(), amax)
        store(codec.encode_trained(matrix, scheme, amax, trained), outs[0], outs[1])
        for values in (matrix, trained) if amax is None else (matrix, trained, amax):
            batch.inspect(slot, values)
        if amax is not None:
            batch.tally[slot, 1] += codec.count_clipped(matrix, scheme, amax)
        batch.flush()

    def _inputs(self, source: Unquantized) -> tuple[Tensor, Tensor | None]:
        amax = source.amax()
        return self._here(source.matrix()), None if amax is None else self._here(amax)

    def _here(self, tensor: Tensor) -> Tensor:
        if tensor.device == self._device:
            return tensor
        # A copy to the host must be complete before the host reads it. One to a device need not.
        return tensor.to(self._device, non_blocking=self._device.type != "cpu")


def _coarser(box: tuple[slice, ...], steps: tuple[int, int]) -> tuple[slice, ...]:
    return tuple(slice(s.start // n, -(-s.stop // n)) for s, n in zip(box, steps, strict=True))


@functools.lru_cache(maxsize=256)
def _shape_tensor(shape: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.tensor(shape, dtype=torch.int64, device=device)


def _is_mask_or_bound(part: Part) -> bool:
    """Whether a buffer's infinities are meant. A router's bias is a buffer too, and can diverge."""
    values = part.read().double()
    if values.numel() == 1:
        return True
    finite = values[values.isfinite()]
    return not values.isposinf().any() and (values.ndim > 1 or len(finite.unique()) <= 1)


def bad_value(weight: Weight, infinite: bool) -> BadValueError:
    origin = "" if weight.origin == weight.name else f" (the trainer's {weight.origin})"
    where = f"{weight.name}{origin}{' or its amax' if weight.quantized else ''}"
    what = f"infinity, or a value too large for {weight.dtype}" if infinite else "NaN"
    return BadValueError(
        f"{where} holds {what}{'' if infinite else ', or an amax is negative'}. Nothing was"
        " committed. Restore the trainer's last good state, or recalibrate it."
    )
