import pytest
import torch

from qexport.formats import Scheme
from qexport.kernels.amax import measure_amax
from tests.support.numbers import DTYPES, awkward, calibrated_amax, same_bits


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("block", [(0, 0), (1, 0), (1, 512), (128, 128)], ids=str)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_amax_is_each_blocks_largest_magnitude(dtype, block, device):
    scheme, matrix = Scheme("fp8", block), awkward(1000, 300, dtype).to(device).T
    assert same_bits(measure_amax(matrix, scheme), calibrated_amax(matrix, scheme))
    matrix[-1, -1] = -torch.nan
    assert measure_amax(matrix, scheme).isnan().flatten().nonzero().numel() == 1
