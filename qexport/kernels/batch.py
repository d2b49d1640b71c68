"""A batch of conversions on one device, in plain torch. The fused kernels subclass it."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from qexport.formats import FORMATS, Scheme, codec
from qexport.formats.dtypes import COMPUTE_DTYPES

INFINITY_BITS = 0x7F800000
CHUNK = 32
"""The fused kernels take rows and blocks whose width is a multiple of this."""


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
        self.tally = torch.zeros((slots, 2), dtype=torch.int64, device=device)
        self._scales: dict[tuple[str, bool], list[tuple[int, Tensor, Tensor]]] = defaultdict(list)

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
        self._scales[number, invert].append((slot, amax, out))

    def flush(self) -> None:
        """Let go of the sources given so far."""

    def finish(self) -> Tally:
        self.flush()
        pending = [
            self._write_scales(*kind, pending_scales)
            for kind, pending_scales in self._scales.items()
        ]
        counts = torch.cat([self.tally.flatten(), *pending]).cpu().numpy()
        tally, scale_bits = np.split(counts, [self.tally.numel()])
        amax_bits, clipped = tally.reshape(-1, 2).T
        slots = [slot for pending_scales in self._scales.values() for slot, _, _ in pending_scales]
        np.maximum.at(amax_bits, np.array(slots, dtype=np.int64), scale_bits)
        return Tally(amax_bits, clipped)

    def _write_scales(
        self, number: str, invert: bool, pending_scales: list[tuple[int, Tensor, Tensor]]
    ) -> Tensor:
        """All scales of one kind in a few operations, since a model has thousands of them."""
        amaxes = torch.stack(
            [amax.view(()) if amax.ndim else amax for _, amax, _ in pending_scales]
        ).float()
        scales = FORMATS[number].tensor_scale(amaxes)
        scales = scales.reciprocal() if invert else scales
        outs = [out.view(()) if out.ndim else out for _, _, out in pending_scales]
        torch._foreach_copy_(outs, scales.unbind())
        return torch.maximum(_bits(amaxes), _bits(scales))

    def _note_amax(self, slot: int, values: Tensor) -> None:
        self.tally[slot, 0].clamp_(min=_bits(values).max())


def store(encoded: codec.Encoded, codes: Tensor, scales: Tensor) -> None:
    """Copy an encoded matrix into outputs of any shape, and any dtype for the codes."""
    codes.view(torch.uint8).view(encoded.codes.shape).copy_(encoded.codes)
    scales.view(encoded.scales.shape).copy_(codec.narrow_scales(encoded.scales, scales.dtype))


def fusable(source: Tensor, scheme: Scheme, dtype: torch.dtype, folded: torch.dtype | None) -> bool:
    """Whether the fused kernels take a matrix quantized in `dtype` and folded into `folded`."""
    number = FORMATS[scheme.format]
    fixed = number.block_size
    return (
        number.kernel is not None
        and source.shape[1] % CHUNK == 0
        and source.numel() > 0
        and dtype in COMPUTE_DTYPES
        # A kernel rounds its result once, and fp16 overflow needs a look at the output.
        and (folded in (None, dtype) or (dtype, folded) == (torch.float32, torch.bfloat16))
        and (scheme.block == (1, fixed) if fixed else scheme.block[1] % CHUNK == 0)
    )


def kernel_source(source: Tensor, dtype: torch.dtype) -> Tensor:
    """A contiguous matrix in `dtype`; or an fp32 master, which the kernels round to bf16."""
    if source.dtype != dtype and (source.dtype, dtype) != (torch.float32, torch.bfloat16):
        source = source.to(dtype)
    return source.contiguous()


def kernel_amax(amax: Tensor, source: Tensor, scheme: Scheme) -> Tensor:
    """`amax` as the kernels read it. They trust its size, so check that here."""
    down, across = scheme.grid(*source.shape)
    expected = 1 if FORMATS[scheme.format].has_global_scale else down * across
    if amax.numel() != expected:
        amax = amax.reshape(1).expand(expected)
    return (amax if amax.dtype in COMPUTE_DTYPES else amax.float()).contiguous()


def tensor_amax(source: Tensor, dtype: torch.dtype) -> Tensor:
    """A tensor's largest magnitude once it is cast to `dtype`, without a copy of it."""
    return torch.stack(source.aminmax()).abs().max().to(dtype)


def _bits(values: Tensor) -> Tensor:
    return (values.float() + 0.0).view(torch.int32).long() & 0xFFFFFFFF
