"""Formats that ModelOpt trains only with the CUDA extension that it builds with nvcc."""

import pytest
import torch
from modelopt.torch.quantization import extensions, tensor_quant
from modelopt.torch.utils import cpp_extension

import qexport
from qexport.sources.extensions import missing_kernel
from tests.support.device_arithmetic import SMALL
from tests.support.models import tiny, tokens
from tests.support.ranks_checks import weight_only

pytestmark = pytest.mark.gpu

MXFP6 = weight_only(num_bits=(3, 2), block_sizes={-1: 32, "type": "dynamic", "scale_bits": (8, 0)})
REMEDY = r"nvcc, and it could not \(CUDA_HOME .* not set.*Install the CUDA toolkit"


@pytest.fixture
def without_nvcc(monkeypatch):
    def load(*args, **kwargs):
        raise OSError("CUDA_HOME environment variable is not set.")

    monkeypatch.setattr(cpp_extension, "load", load)
    monkeypatch.setattr(torch.version, "cuda", torch.version.cuda or "13.0")
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.0")
    monkeypatch.delattr(extensions.get_cuda_ext_mx, "extension", raising=False)


@pytest.mark.parametrize("recipe", ["mxfp4", "mxfp8", MXFP6], ids=["mxfp4", "mxfp8", "mxfp6"])
def test_mx_is_refused_before_the_first_step(recipe, without_nvcc):
    model = tiny(**SMALL).cuda()
    with pytest.raises(qexport.UnsupportedError, match=f"q_proj.*cuda:0.*an MX format.*{REMEDY}"):
        qexport.quantize(model, recipe)
    assert not any("quantizer" in name for name, _ in model.named_modules())


def test_nvfp4_needs_nvcc_only_without_its_triton_kernel(without_nvcc, monkeypatch):
    if torch.cuda.get_device_capability() >= (8, 9):
        qexport.quantize(tiny(**SMALL).cuda(), "nvfp4_w4a16")
        assert missing_kernel("nvfp4") is None
    monkeypatch.setattr(tensor_quant, "DISABLE_TRITON_KERNEL", True)
    with pytest.raises(qexport.UnsupportedError, match=rf"below compute capability 8\.9.*{REMEDY}"):
        qexport.quantize(tiny(**SMALL).cuda(), "nvfp4_w4a16")


def test_a_model_that_is_still_to_be_loaded_is_refused_too(without_nvcc, monkeypatch):
    monkeypatch.setattr(tensor_quant, "DISABLE_TRITON_KERNEL", True)
    with pytest.raises(qexport.UnsupportedError, match=REMEDY):
        qexport.quantize(tiny(**SMALL).to("meta"), "nvfp4_w4a16")


def test_a_model_quantized_on_the_cpu_gets_the_remedy_at_its_first_pass(without_nvcc):
    model = qexport.quantize(tiny(**SMALL), "mxfp4").cuda()
    with pytest.raises(qexport.UnsupportedError, match=REMEDY):
        model(input_ids=tokens(1, 2).cuda())


def test_which_formats_need_it(without_nvcc):
    needs = {name for name in ("fp8", "int8", "int4", "mxfp4", "mxfp8") if missing_kernel(name)}
    assert needs == {"mxfp4", "mxfp8"}


def test_a_build_that_failed_earlier(monkeypatch):
    monkeypatch.setattr(extensions.get_cuda_ext_mx, "extension", None, raising=False)
    assert "an earlier build failed" in missing_kernel("mxfp4")
