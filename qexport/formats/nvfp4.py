"""NVFP4: E2M1 elements, an E4M3 scale per block and one fp32 scale for the tensor."""

import torch
from torch import Tensor

from qexport.formats.base import Format, Scales
from qexport.formats.elements import (
    E2M1_MAX,
    E4M3_MAX,
    e2m1_from_codes,
    e2m1_to_codes,
    round_e2m1,
    round_e4m3,
)

SMALLEST_SCALE = 2.0**-9
"""Stored for a block whose scale rounds to zero. Its codes are zero, and engines can invert it."""


class Nvfp4(Format):
    name = kernel = "nvfp4"
    bits, num_bits = 4, (2, 1)
    span = E2M1_MAX * E4M3_MAX
    scale_bits, scale_dtype, block_size = (4, 3), torch.float8_e4m3fn, 16
    has_global_scale = True
    code_dtype = torch.uint8
    compressed_tensors_name = "nvfp4-pack-quantized"

    def raw_global_scale(self, amax: Tensor) -> Tensor:
        # ModelOpt's own expression: torch divides on a CPU and multiplies by a reciprocal on CUDA.
        return amax / self.span

    def tensor_scale(self, amax: Tensor) -> Tensor:
        scale = self.raw_global_scale(amax)
        return torch.where(scale == 0, 1.0, scale)

    def scales(self, block_amax: Tensor, amax: Tensor) -> Scales:
        scale = self.tensor_scale(amax)
        block = round_e4m3(block_amax / (E2M1_MAX * scale))
        block = torch.where(self.raw_global_scale(amax) == 0, 1.0, block)
        return Scales(block * scale, block.clamp(min=SMALLEST_SCALE).to(self.scale_dtype))

    def levels(self, values: Tensor, factor: Tensor, narrow: bool) -> Tensor:
        # Adding zero turns -0 into +0, as the trainer's comparison with zero does.
        return torch.where(factor == 0, 0.0, round_e2m1((values + 0.0) / factor))

    def values(self, levels: Tensor, factor: Tensor) -> Tensor:
        return levels * factor

    def to_codes(self, levels: Tensor) -> Tensor:
        return e2m1_to_codes(levels)

    def from_codes(self, codes: Tensor) -> Tensor:
        return e2m1_from_codes(codes)

    def multiplier(self, stored: Tensor, global_scale: Tensor | None) -> Tensor:
        assert global_scale is not None
        return stored.float() * global_scale
