"""A batch of conversions on one device, in plain torch. `fused.py` subclasses it."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from qexport.formats import FORMATS, Scheme, StoredScheme, codec
from qexport.formats.dtypes import COMPUTE_DTYPES

INFINITY_BITS = 0x7F800000


class Tally(NamedTuple):
    """What a batch saw, one element per slot.

    Attributes:
        amax_bits: The fp32 bits of the largest magnitude read. `INFINITY_BITS` means infinity. More
            means NaN, or a negative amax.
        clipped: The number of elements beyond their static amax.
    """

    amax_bits: np.ndarray
    clipped: np.ndarray


class Batch:
    """Conversions whose outputs are ready once `finish` returns.

    Only `finish` waits for the device. Every call names a *slot* of the tally, so that a bad value
    can be traced to its tensor. All tensors are on `device`, and all outputs are contiguous.
    """

    def __init__(self, device: torch.device, slots: int) -> None:
        self.device = device
        self._tally = torch.zeros((1 + slots, 2), dtype=torch.int64, device=device)

    @property
    def tally(self) -> Tensor:
        """int64 [slots, 2]: the fields of `Tally` so far."""
        return self._tally[1:]  # the first row is `qexport.kernels.table.NO_SLOT`

    def copy(self, slot: int, source: Tensor, out: Tensor) -> None:
        """Copy a tensor of the same shape, casting it if need be."""
        out.copy_(source)
        self.inspect(slot, out)

    def inspect(self, slot: int, values: Tensor) -> None:
        """Add a tensor's largest magnitude to the tally."""
        if values.is_floating_point() and values.numel():
            values = values if values.dtype in COMPUTE_DTYPES else values.float()
            self._note_amax(slot, torch.stack(values.aminmax()).abs())

    def quantize(
        self,
        slot: int,
        source: Tensor,
        scheme: Scheme,
        amax: Tensor | None,
        out: Tensor,
        scales: Tensor | None = None,
        *,
        dtype: torch.dtype | None = None,
    ) -> None:
        """Fold a matrix into `out`, or with `scales` write its codes there.

        Args:
            amax: As in `qexport.formats.codec`.
            dtype: The dtype that the matrix is quantized in, if it is stored in another.
        """
        source = source.to(dtype or source.dtype)
        self.inspect(slot, source)
        if amax is not None:
            self._note_amax(slot, amax)
            self.tally[slot, 1] += codec.count_clipped(source, scheme, amax)
        if scales is None:
            self.copy(slot, codec.fold(source, scheme, amax).to(source.dtype), out)
        else:
            store(codec.encode(source, scheme, amax), out, scales)

    def tensor_scale(self, slot: int, number: str, amax: Tensor, out: Tensor, invert: bool) -> None:
        """Write the fp32 scale for a one-element `amax`, or the scale's reciprocal."""
        amax = amax.float().reshape(1)
        scale = FORMATS[number].tensor_scale(amax)
        out.view(1).copy_(scale.reciprocal() if invert else scale)
        self._note_amax(slot, torch.cat([amax, out.view(1)]))

    def global_scale(
        self, slot: int, scheme: Scheme, amax: Tensor, out: Tensor, invert: bool
    ) -> None:
        """`tensor_scale` for a weight whose format has a global scale."""
        if isinstance(scheme, StoredScheme):
            out.fill_(scheme.tensor_scale(invert))
        else:
            self.tensor_scale(slot, scheme.format, amax, out, invert)

    def flush(self) -> None:
        """Let go of the sources given so far."""

    def finish(self) -> Tally:
        self.flush()
        return Tally(*self._tally.cpu().numpy()[1:].T)

    def _note_amax(self, slot: int, values: Tensor) -> None:
        self.tally[slot, 0].clamp_(min=_bits(values).max())


def store(encoded: codec.Encoded, codes: Tensor, scales: Tensor) -> None:
    """Copy an encoded matrix into outputs of any shape, and any dtype for the codes."""
    codes.view(torch.uint8).view(encoded.codes.shape).copy_(encoded.codes)
    scales.view(encoded.scales.shape).copy_(codec.narrow_scales(encoded.scales, scales.dtype))


def tensor_amax(source: Tensor, dtype: torch.dtype) -> Tensor:
    """A tensor's largest magnitude once it is cast to `dtype`, without a copy of it."""
    return torch.stack(source.aminmax()).abs().max().to(dtype)


def _bits(values: Tensor) -> Tensor:
    return (values.float() + 0.0).view(torch.int32).long() & 0xFFFFFFFF
