"""What the symmetric integer formats share: one floating-point scale per block."""

import torch
from torch import Tensor

from qexport.formats.base import Format, Scales
from qexport.formats.elements import divide

SMALLEST_AMAX = 2.0**-24
"""A block whose amax is at most this is all zeros. Its stored scale is 1."""


class Integer(Format):
    kernel = "integer"

    def scales(self, block_amax: Tensor, amax: Tensor) -> Scales:
        return self._scales(block_amax, block_amax <= SMALLEST_AMAX)

    def extension_scales(self, block_amax: Tensor, amax: Tensor) -> Scales:
        return self._scales(block_amax, block_amax < SMALLEST_AMAX)

    def _scales(self, block_amax: Tensor, dead: Tensor) -> Scales:
        return Scales(
            torch.where(dead, 0.0, divide(self.span, block_amax)),
            torch.where(dead, 1.0, divide(block_amax, self.span)),
        )

    def levels(self, values: Tensor, factor: Tensor, narrow: bool) -> Tensor:
        return (values * factor).round().clamp(-self.span - (not narrow), self.span)

    def values(self, levels: Tensor, factor: Tensor) -> Tensor:
        return levels / torch.where(factor == 0, 1.0, factor)
