"""FP8 E4M3 with one floating-point scale per block."""

import torch
from torch import Tensor

from qexport.compat.releases import installed
from qexport.formats.base import Format, Scales
from qexport.formats.elements import E4M3_MAX, divide, e4m3_from_codes, e4m3_to_codes, round_e4m3

SMALLEST_AMAX = (
    E4M3_MAX / torch.finfo(torch.float32).max if installed("modelopt") >= (0, 48) else 2.0**-24
)
"""An amax up to this counts as 1, as it does in the trainer. Only encoding depends on it."""


class Fp8(Format):
    name = kernel = "fp8"
    bits, num_bits = 8, (4, 3)
    span = E4M3_MAX
    code_dtype = torch.float8_e4m3fn
    compressed_tensors_name = "float-quantized"

    def scales(self, block_amax: Tensor, amax: Tensor) -> Scales:
        factor = torch.where(block_amax <= SMALLEST_AMAX, 1.0, block_amax).reciprocal() * E4M3_MAX
        return Scales(factor, factor.reciprocal())

    def extension_scales(self, block_amax: Tensor, amax: Tensor) -> Scales:
        block_amax = self.rounded_amax(block_amax)
        factor = divide(E4M3_MAX, torch.where(block_amax <= SMALLEST_AMAX, 1.0, block_amax))
        return Scales(factor, factor.reciprocal())

    def levels(self, values: Tensor, factor: Tensor, narrow: bool) -> Tensor:
        return round_e4m3(values * factor)

    def values(self, levels: Tensor, factor: Tensor) -> Tensor:
        return levels * factor.reciprocal()

    def to_codes(self, levels: Tensor) -> Tensor:
        return e4m3_to_codes(levels)

    def from_codes(self, codes: Tensor) -> Tensor:
        return e4m3_from_codes(codes)
