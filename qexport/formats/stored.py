"""Rounding under scales that a checkpoint stores, and that follow from no amax.

Makers derive scales by many rules, and some search for them. So here the scale itself is given:
a level is the nearest to `weight / scale`, and stands for `level * scale`.
"""

import dataclasses
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from qexport.formats.base import Format, Scheme
from qexport.formats.elements import E4M3_MAX, divide, round_e2m1, round_e4m3
from qexport.formats.nvfp4 import SMALLEST_SCALE

REACH = {(4, 3): 512.0, (2, 1): 8.0, 8: 128.5, 4: 8.5}
"""By `Format.num_bits`: how many scales large a weight may be before it counts as clipped.

Every usual rule leaves a block's amax below this, also the MX rule that rounds its scale down.
"""


@dataclass(frozen=True, slots=True)
class StoredScheme(Scheme):
    """A scheme whose `amax` argument holds the scale of each block. A plan never holds one.

    Attributes:
        tensor_scales: The first row of each checkpoint tensor in the matrix, with its scale for
            the whole tensor. It multiplies the block scales, which are 1 in a per-tensor scheme.
        inverted: Those numbers are the reciprocals, as compressed-tensors stores NVFP4's.
        doublings: How often they have been doubled since, to cover larger weights.
    """

    tensor_scales: tuple[tuple[int, float], ...] = ((0, 1.0),)
    inverted: bool = False
    doublings: int = 0

    def at_row(self, row: int) -> "StoredScheme":
        _, scale = max(each for each in self.tensor_scales if each[0] <= row)
        return dataclasses.replace(self, tensor_scales=((0, scale),))

    def tensor_scale(self, inverted: bool = False) -> float:
        """That of the first row, or its reciprocal. It is an fp32 number."""
        scale = self.tensor_scales[0][1] * 2.0 ** (
            -self.doublings if self.inverted else self.doublings
        )
        return scale if inverted == self.inverted else float(np.float32(1) / np.float32(scale))

    def runs(self, rows: int) -> list[tuple[slice, "StoredScheme"]]:
        """The rows under each tensor scale."""
        edges = [*(first for first, _ in self.tensor_scales), rows]
        return [
            (slice(first, last), dataclasses.replace(self, tensor_scales=((0, scale),)))
            for (first, scale), last in zip(self.tensor_scales, edges[1:], strict=True)
        ]

    def scales_of(self, scales: Tensor, rows: slice, total: int) -> Tensor:
        """The block scales of one of `runs`."""
        return scales if scales.numel() == 1 else scales.reshape(total, -1)[rows]


def levels(number: Format, values: Tensor, scale: Tensor) -> Tensor:
    """A zero keeps its sign, so that a code for -0 comes back."""
    scaled = values / torch.where(scale == 0, torch.inf, scale)
    if number.is_integer:
        return scaled.round().clamp(-number.span - 1, number.span)
    return round_e4m3(scaled) if number.bits == 8 else round_e2m1(scaled)


def on_the_wire(number: Format, scales: Tensor, tensor_scale: float) -> Tensor:
    """fp32 block scales as `Encoded.scales` has them."""
    if number.scale_dtype == torch.uint8:
        return (scales.contiguous().view(torch.int32) >> 23).to(torch.uint8)
    return scales * tensor_scale if number.scale_dtype is None else scales.to(number.scale_dtype)


def measured(number: Format, block_amax: Tensor, tensor_scale: float) -> Tensor:
    """The fp32 block scales that the format's own rule gives."""
    block_amax = block_amax.float()
    if not number.has_global_scale:
        return number.multiplier(number.scales(block_amax, block_amax).stored, None)
    wanted = divide(block_amax, tensor_scale * number.span / E4M3_MAX)
    return round_e4m3(wanted).clamp(min=SMALLEST_SCALE)
