"""The trainer's values must come from ModelOpt's kernels, and not from its fallbacks."""

import pytest
import torch

from tests.support.numbers import SCHEMES, awkward, calibrated_amax
from tests.support.quantizers import modelopt_quantizer

pytestmark = [pytest.mark.gpu, pytest.mark.simulated]


def test_nvfp4_is_the_same_in_wide_tiles_as_in_modelopts_own():
    from modelopt.torch.kernels.quantization.gemm import fp4_fake_quant_block

    matrix = awkward(40, 144, torch.bfloat16).cuda()
    wide = fp4_fake_quant_block(matrix, matrix.abs().max())
    own = fp4_fake_quant_block(matrix, matrix.abs().max(), tile_rows=16, tile_cols=64)
    assert torch.equal(wide.view(torch.int16), own.view(torch.int16))
    assert not torch.equal(wide, matrix)


@pytest.mark.parametrize("number", sorted({scheme.format for scheme in SCHEMES}))
def test_each_format_is_rounded_by_a_kernel_of_modelopts(number, monkeypatch):
    from tests.support.cuda import kernels, modelopt_host

    scheme = next(scheme for scheme in SCHEMES if scheme.format == number)
    matrix, launched = awkward(4, 128, torch.bfloat16).cuda(), []
    quantizer = modelopt_quantizer(scheme, calibrated_amax(matrix, scheme)).cuda()
    for module in (kernels, modelopt_host):
        monkeypatch.setattr(
            module, "count", lambda kind, amount=1: launched.extend([kind] * amount)
        )
    assert quantizer(matrix).is_cuda
    assert launched == ["launch"]
