"""MXFP4: E2M1 elements with a power-of-two scale for every 32."""

import torch
from torch import Tensor

from qexport.formats.elements import E2M1_MAX, e2m1_from_codes, e2m1_to_codes, round_e2m1
from qexport.formats.mx import Mx


class Mxfp4(Mx):
    name = "mxfp4"
    bits, num_bits = 4, (2, 1)
    span = E2M1_MAX
    code_dtype = torch.uint8
    compressed_tensors_name = "mxfp4-pack-quantized"

    def round(self, scaled: Tensor) -> Tensor:
        return round_e2m1(scaled)

    def to_codes(self, levels: Tensor) -> Tensor:
        return e2m1_to_codes(levels)

    def from_codes(self, codes: Tensor) -> Tensor:
        return e2m1_from_codes(codes)
