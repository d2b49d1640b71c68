"""FP8 E4M3 whose scales are powers of two, as DeepGEMM serves block FP8.

The scales are stored as floats, like those of plain FP8. It is plain FP8 under an amax that was
rounded up to `448 * 2 ** k`.
"""

import torch
from torch import Tensor

from qexport.formats.base import Scales
from qexport.formats.elements import E4M3_MAX
from qexport.formats.fp8 import Fp8

SMALLEST_AMAX = E4M3_MAX * 2.0**-22
"""DeepGEMM's requantizing counts a block's amax as at least 1e-4, and so has no smaller scale."""

MANTISSA, CARRY, EXPONENT = 0x600000, 0x1FFFFF, 0x7F800000
"""In fp32: 448's mantissa, what carries a larger one into the exponent, and the exponent's bits."""


class Fp8Ue8m0(Fp8):
    name = kernel = "fp8_ue8m0"
    scale_fmt = "ue8m0"

    def rounded_amax(self, amax: Tensor) -> Tensor:
        bits = amax.float().clamp(min=SMALLEST_AMAX).view(torch.int32)
        rounded = (((bits + CARRY) & EXPONENT) | MANTISSA).view(torch.float32)
        # What is no amax stays as it is, for the checks to find.
        return torch.where((amax >= 0) & (amax < torch.inf), rounded, amax)

    def scales(self, block_amax: Tensor, amax: Tensor) -> Scales:
        return super().scales(self.rounded_amax(block_amax), amax)
