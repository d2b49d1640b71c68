"""The largest magnitude in each block of a matrix, without a copy of the matrix."""

import torch
import torch.nn.functional as F
from torch import Tensor

from qexport.formats import Scheme

_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_TILE = 1 << 18  # elements whose magnitudes fit in a CPU's cache


def measure_amax(matrix: Tensor, scheme: Scheme) -> Tensor:
    """[blocks down, blocks across], in the matrix's dtype. A block with NaN in it gives NaN."""
    rows, cols = matrix.shape
    (height, width), (down, across) = scheme.block_in(rows, cols), scheme.grid(rows, cols)
    if (down * height, across * width) != (rows, cols):
        matrix = F.pad(matrix, (0, across * width - cols, 0, down * height - rows))
    blocks = matrix.reshape(down, height, across, width)
    if not matrix.is_cpu:
        return torch.linalg.vector_norm(blocks, torch.inf, dim=(1, 3)).contiguous()
    if down * across == 1:
        return torch.stack(matrix.aminmax()).abs().max().view(1, 1)
    # Magnitudes order as their bits do, and torch compares integers several times faster.
    bits = _BITS[matrix.element_size()]
    blocks, step = blocks.view(bits), max(1, _TILE // (height * cols))
    tiles = blocks.split(step) if down > step else [blocks]
    block_amax = [(tile & torch.iinfo(bits).max).amax(dim=(1, 3)) for tile in tiles]
    return (torch.cat(block_amax) if down > step else block_amax[0]).view(matrix.dtype)
