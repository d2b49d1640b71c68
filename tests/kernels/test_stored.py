"""The kernels under a checkpoint's scales, against the definition and against plain arithmetic."""

import pytest
import torch

from qexport.formats import FORMATS, StoredScheme, codec, stored
from qexport.kernels import new_batch
from tests.kernels.test_cuda import compiling  # noqa: F401
from tests.support.numbers import awkward
from tests.support.sweeps import slow_but

CASES = [
    (StoredScheme("fp8", (128, 128)), torch.bfloat16),
    (StoredScheme("fp8_ue8m0", (128, 128)), torch.float8_e8m0fnu),
    (StoredScheme("fp8", tensor_scales=((0, 0.375),)), torch.float32),
    (StoredScheme("int8", (1, 0)), torch.float32),
    (StoredScheme("int4", (1, 32)), torch.float16),
    (StoredScheme("nvfp4", (1, 16), tensor_scales=((0, 1377.0),), inverted=True), None),
    (StoredScheme("mxfp4", (1, 32)), None),
    (StoredScheme("mxfp8", (1, 32)), None),
]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("scheme", "scale_dtype"), slow_but(CASES, *CASES[:2], *CASES[4:7]), ids=str
)
def test_kernels_equal_the_definition(scheme, scale_dtype, device):
    number, rows = FORMATS[scheme.format], 130 if scheme.block[0] > 1 else 20
    matrix = awkward(rows, 160, torch.bfloat16).to(device)
    scales = stored.measured(number, codec.block_amax(matrix, scheme) * 0.4, scheme.tensor_scale())
    if scheme.granularity == "group" and number.bits == 4 and scheme.format != "mxfp4":
        scales[0, 1] = 0
    scales = scales.bfloat16()
    expected = codec.encode(matrix, scheme, scales)
    wire = codec.narrow_scales(expected.scales, scale_dtype or number.scale_dtype)
    codes, sent, folded = map(torch.empty_like, (expected.codes, wire, matrix))
    batch = new_batch(matrix.device, 2)
    batch.quantize(0, matrix, scheme, scales, codes, sent)
    batch.quantize(1, matrix, scheme, scales, folded)
    clipped = int(codec.count_clipped(matrix, scheme, scales))
    assert batch.finish().clipped.tolist() == [clipped, clipped]
    assert clipped
    assert torch.equal(codes, expected.codes)
    assert torch.equal(sent.view(torch.uint8), wire.view(torch.uint8))
    assert torch.equal(folded, codec.fold(matrix, scheme, scales).bfloat16())


@pytest.mark.parametrize("name", ["fp8", "int8", "int4", "mxfp4"])
def test_no_code_is_lost_in_bf16(name):
    """Every code, under scales of many mantissas, comes back from its rounded weight."""
    number = FORMATS[name]
    codes = torch.arange(256, dtype=torch.uint8).repeat(512, 1)
    if name == "fp8":
        codes[(codes & 0x7F) == 0x7F] = 0  # NaN
    scales = torch.linspace(1e-4, 2e-4, 512)[:, None]
    weights = (number.from_codes(codes) * scales).bfloat16()
    assert torch.equal(codec.encode(weights, StoredScheme(name, (1, 0)), scales).codes, codes)


@pytest.mark.parametrize(("scheme", "scale_dtype"), slow_but(CASES, CASES[5]), ids=str)
def test_the_program_compiles_for_a_gpu(scheme, scale_dtype, compiling):  # noqa: F811
    batch, listings = compiling
    number, matrix = FORMATS[scheme.format], awkward(4, 128, torch.bfloat16)
    scales = torch.ones(scheme.grid(4, 128))
    codes = torch.empty(4, 16 * number.bits, dtype=torch.uint8)
    batch.quantize(0, matrix, scheme, scales, codes, scales.to(scale_dtype or number.scale_dtype))
    batch.flush()
    (listing,) = listings
    assert "div.rn.f32" in listing
