"""MXFP8: E4M3 elements with a power-of-two scale for every 32."""

import torch
from torch import Tensor

from qexport.formats.elements import E4M3_MAX, e4m3_from_codes, e4m3_to_codes, round_e4m3
from qexport.formats.mx import Mx


class Mxfp8(Mx):
    name = "mxfp8"
    bits, num_bits = 8, (4, 3)
    span = E4M3_MAX
    code_dtype = torch.float8_e4m3fn
    compressed_tensors_name = "mxfp8-quantized"

    def round(self, scaled: Tensor) -> Tensor:
        return round_e4m3(scaled)

    def to_codes(self, levels: Tensor) -> Tensor:
        return e4m3_to_codes(levels)

    def from_codes(self, codes: Tensor) -> Tensor:
        return e4m3_from_codes(codes)
