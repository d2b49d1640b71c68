"""Symmetric INT4. Its codes are `level + 8`, two to a byte."""

import torch
from torch import Tensor

from qexport.formats.elements import pack_nibbles, unpack_nibbles
from qexport.formats.integer import Integer


class Int4(Integer):
    name = "int4"
    bits = num_bits = 4
    span = 7.0
    code_dtype = torch.int32
    compressed_tensors_name = "pack-quantized"

    def to_codes(self, levels: Tensor) -> Tensor:
        return pack_nibbles((levels + 8).to(torch.uint8))

    def from_codes(self, codes: Tensor) -> Tensor:
        return unpack_nibbles(codes).float() - 8
