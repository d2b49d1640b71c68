"""ModelOpt's NVFP4 kernel, in any stack. `test_cuda.py` runs these under `TRITON_INTERPRET=1`."""

import contextlib
import importlib
import inspect

import pytest
import torch

from qexport.compat.releases import release
from qexport.formats import Scheme, codec

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def test_the_nvfp4_definition_rounds_as_modelopts_triton_code():
    import triton
    import triton.language as tl

    theirs = pytest.importorskip("modelopt.torch.kernels.quantization.common.nvfp4_quant")
    globals().update(tl=tl, fp4_round_magnitude=theirs.fp4_round_magnitude)

    @triton.jit
    def rounded(source, out):
        index = tl.arange(0, 512)
        tl.store(out + index, fp4_round_magnitude(tl.load(source + index)))  # noqa: F821

    values, expected = torch.arange(512) / 64, torch.empty(512)
    rounded[(1,)](values, expected)
    levels = codec.FORMATS["nvfp4"].levels(values, torch.tensor(1.0), False)
    assert torch.equal(levels, expected)


def test_which_releases_of_modelopts_nvfp4_kernel_drop_small_blocks(monkeypatch):
    from modelopt.torch.quantization.tensor_quant import triton_kernel
    from triton.language.extra.cuda import libdevice

    from qexport.compat.modelopt import KERNEL_HAS_SCALE_FLOOR

    kernel = importlib.import_module(f"{triton_kernel.__name__}.fp4_kernel_hopper")
    if "tl.make_block_ptr(" in inspect.getsource(kernel) and release("triton") >= (3, 9):
        pytest.skip("this ModelOpt's kernel needs block pointers, which Triton 3.9 removed")
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(libdevice, "isnan", lambda x: x != x)  # the interpreter has no libdevice
    matrix = torch.tensor([[2.0**-6], [2.0**-16]]).repeat(1, 64)
    large, small = kernel.fp4_fake_quant_block(matrix, matrix.max())
    assert large.all()
    assert small.any() != KERNEL_HAS_SCALE_FLOOR
    assert codec.fold(matrix, Scheme("nvfp4", (1, 16)), matrix.max()).all()
