"""Symmetric INT8. Its codes are two's complement."""

import torch
from torch import Tensor

from qexport.formats.integer import Integer


class Int8(Integer):
    name = "int8"
    bits = num_bits = 8
    span = 127.0
    code_dtype = torch.int8
    compressed_tensors_name = "int-quantized"

    def to_codes(self, levels: Tensor) -> Tensor:
        return levels.to(torch.int8).view(torch.uint8)

    def from_codes(self, codes: Tensor) -> Tensor:
        return codes.view(torch.int8).float()
