"""MXFP4 and MXFP8: small floats with a power-of-two scale per block.

The scale is `2 ** ceil(log2(peak / max))`. That is ModelOpt's rule, which never clips; the OCP
specification rounds down.
"""

import torch
from torch import Tensor

from qexport.formats import elements
from qexport.formats.base import Format, Scales

_BIAS = 127
_SMALLEST_POWER = 1 << 22  # the bits of 2 ** -127, which is subnormal in fp32


def _power(exponent: Tensor) -> Tensor:
    """`2 ** (exponent - 127)`, built from bits so that it is exact on every device."""
    return (exponent.to(torch.int32) << 23).clamp(min=_SMALLEST_POWER).view(torch.float32)


class Mx(Format):
    scale_dtype = torch.uint8

    def __init__(self, bits: int) -> None:
        self.bits = bits

    @property
    def span(self) -> float:
        return elements.E2M1_MAX if self.bits == 4 else elements.E4M3_MAX

    def scales(self, block_amax: Tensor, amax: Tensor) -> Scales:
        ratio = elements.divide(block_amax, self.span).view(torch.int32)
        exponent = torch.where(ratio <= _SMALLEST_POWER, 0, (ratio + 0x7FFFFF) >> 23)
        exponent = torch.where((block_amax == 0) | ~block_amax.isfinite(), _BIAS, exponent)
        return Scales(_power(exponent), exponent.to(torch.uint8))

    def levels(self, values: Tensor, factor: Tensor, narrow: bool) -> Tensor:
        scaled = (values + 0.0) / factor
        return elements.round_e2m1(scaled) if self.bits == 4 else elements.round_e4m3(scaled)

    def values(self, levels: Tensor, factor: Tensor) -> Tensor:
        return levels * factor

    def to_codes(self, levels: Tensor) -> Tensor:
        if self.bits == 4:
            return elements.e2m1_to_codes(levels)
        return elements.e4m3_to_codes(levels)

    def from_codes(self, codes: Tensor) -> Tensor:
        if self.bits == 4:
            return elements.e2m1_from_codes(codes)
        return elements.e4m3_from_codes(codes)

    def multiplier(self, stored: Tensor, global_scale: Tensor | None) -> Tensor:
        return _power(stored)
