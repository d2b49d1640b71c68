"""What the MX formats share: small floats with a power-of-two scale per block.

The scale is `2 ** ceil(log2(amax / max))`. That is ModelOpt's rule, which never clips; the OCP
specification rounds down.
"""

from abc import abstractmethod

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
    kernel = "mx"
    scale_bits, scale_dtype, block_size = (8, 0), torch.uint8, 32

    @abstractmethod
    def round(self, scaled: Tensor) -> Tensor:
        """The nearest elements."""

    def scales(self, block_amax: Tensor, amax: Tensor) -> Scales:
        ratio = elements.divide(block_amax, self.span).view(torch.int32)
        exponent = torch.where(ratio <= _SMALLEST_POWER, 0, (ratio + 0x7FFFFF) >> 23)
        exponent = torch.where((block_amax == 0) | ~block_amax.isfinite(), _BIAS, exponent)
        return Scales(_power(exponent), exponent.to(torch.uint8))

    def levels(self, values: Tensor, factor: Tensor, narrow: bool) -> Tensor:
        return self.round((values + 0.0) / factor)

    def values(self, levels: Tensor, factor: Tensor) -> Tensor:
        return levels * factor

    def multiplier(self, stored: Tensor, global_scale: Tensor | None) -> Tensor:
        return _power(stored)
