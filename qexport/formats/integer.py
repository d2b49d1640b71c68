"""Symmetric INT8 and INT4 with one floating-point scale per block."""

import torch
from torch import Tensor

from qexport.formats.base import Format, Scales
from qexport.formats.elements import divide, pack_nibbles, unpack_nibbles

SMALLEST_AMAX = 2.0**-24
"""A block whose range is at most this is all zeros. Its stored scale is 1."""


class Integer(Format):
    """INT8 codes are two's complement. INT4 codes are `level + 8`, two to a byte."""

    def __init__(self, bits: int) -> None:
        self.bits = bits

    @property
    def span(self) -> float:
        return 2.0 ** (self.bits - 1) - 1

    def scales(self, block_amax: Tensor, amax: Tensor) -> Scales:
        dead = block_amax <= SMALLEST_AMAX
        return Scales(
            torch.where(dead, 0.0, divide(self.span, block_amax)),
            torch.where(dead, 1.0, divide(block_amax, self.span)),
        )

    def levels(self, values: Tensor, factor: Tensor, narrow: bool) -> Tensor:
        return (values * factor).round().clamp(-self.span - (not narrow), self.span)

    def values(self, levels: Tensor, factor: Tensor) -> Tensor:
        return levels / torch.where(factor == 0, 1.0, factor)

    def to_codes(self, levels: Tensor) -> Tensor:
        if self.bits == 8:
            return levels.to(torch.int8).view(torch.uint8)
        return pack_nibbles((levels + 8).to(torch.uint8))

    def from_codes(self, codes: Tensor) -> Tensor:
        if self.bits == 8:
            return codes.view(torch.int8).float()
        return unpack_nibbles(codes).float() - 8
