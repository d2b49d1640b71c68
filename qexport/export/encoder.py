"""Writes the parts of weights into their tensors on the wire."""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from qexport import kernels
from qexport.compat.torch import is_plain
from qexport.errors import BadValueError
from qexport.export.route import Route
from qexport.formats import FORMATS, Scheme, codec
from qexport.kernels import new_batch, selfcheck
from qexport.kernels.batch import INFINITY_BITS, store, tensor_amax
from qexport.planning.planner import WriteItem
from qexport.sources.source import Part, Unquantized, Weight

_LARGE_BITS = 0x47000000  # 2 ** 15, where the top binade of fp16 begins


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

    A task's slot is its index in the route's `slots`.
    """

    def __init__(self, device: torch.device, route: Route) -> None:
        self._device, self._route, self._tasks = device, route, route.slots
        self.batch = new_batch(device, len(route.slots))

    def encode(self, slot: int, outs: Sequence[Tensor]) -> None:
        """Read a task's part, and write it into contiguous outputs, each the size of its region."""
        (item, part, _), batch = self._tasks[slot], self.batch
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
        self.batch.flush()

    def finish(self) -> int:
        """Wait for the device, refuse NaN and infinity, and count the clipped weights."""
        tally = self.batch.finish()
        for slot in np.flatnonzero(tally.amax_bits >= INFINITY_BITS).tolist():
            (item, part, _), infinite = self._tasks[slot], tally.amax_bits[slot] == INFINITY_BITS
            weight = item.weight
            if not (infinite and weight.kind == "buffer" and _is_mask_or_bound(part)):
                raise bad_value(weight, infinite)
        mx = self._route.mx_slots
        for slot in mx[tally.amax_bits[mx] >= _LARGE_BITS].tolist():
            if _folds_to_infinity(self._tasks[slot].item, int(tally.amax_bits[slot])):
                raise bad_value(self._tasks[slot].item.weight, True)
        return int(tally.clipped.sum())

    def _copy(self, slot: int, values: Tensor, out: Tensor) -> None:
        self.batch.copy(
            slot, self._here(values), out if out.shape == values.shape else out.view(values.shape)
        )
        if self._tasks[slot].item.weight.quantized:
            self.batch.flush()  # a temporary, which the batch would otherwise keep alive

    def _pack(
        self,
        slot: int,
        item: WriteItem,
        scheme: Scheme,
        source: Unquantized,
        outs: Sequence[Tensor],
    ) -> None:
        batch, (matrix, amax) = self.batch, self._inputs(source)
        if FORMATS[scheme.format].has_global_scale:
            amax = tensor_amax(matrix, source.dtype) if amax is None else amax
            batch.global_scale(slot, scheme, amax, outs[2], item.fields[2].inverted)
        if item.fields[-1].role == "shape":
            outs[-1].copy_(shape_tensor(item.weight.shape, outs[-1].dtype, self._device))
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
        if not is_plain(tensor):  # kernels go by address, and it has none
            return torch.empty(tensor.shape, dtype=tensor.dtype, device=self._device).copy_(tensor)
        if tensor.device == self._device:
            return tensor
        # A copy to the host must be complete before the host reads it. One to a device need not.
        return tensor.to(self._device, non_blocking=self._device.type != "cpu")


@functools.lru_cache(maxsize=256)
def shape_tensor(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.tensor(shape, dtype=dtype, device=device)


def _folds_to_infinity(item: WriteItem, amax_bits: int) -> bool:
    """MX rounds its scale up, so a finite weight can be folded beyond its dtype's range."""
    scheme = item.weight.scheme
    assert scheme is not None
    largest = torch.tensor([[amax_bits]], dtype=torch.int32, device="cpu").view(torch.float32)
    return bool(codec.fold(largest, scheme, None).to(item.weight.dtype).isinf())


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
