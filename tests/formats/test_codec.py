"""The definitions, against ModelOpt, torchao and plain Python."""

import math
import struct

import pytest
import torch
from modelopt.torch.quantization.qtensor import MXFP4QTensor, MXFP8QTensor, NVFP4QTensor

from qexport.formats import FORMATS, Scheme, codec
from tests.support.numbers import DTYPES, SCHEMES, awkward, calibrated_amax, same_bits
from tests.support.quantizers import modelopt_quantizer

BLOCKS = [(0, 0), (1, 0), (1, 32), (1, 128), (128, 128)]
NVFP4 = Scheme("nvfp4", (1, 16))
E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
E4M3 = [(c & 7) / 512 if c < 8 else (8 + (c & 7)) * 2.0 ** ((c >> 3) - 10) for c in range(127)]


def every_bf16(limit):
    """Every bf16 number up to `limit`, so every tie is among them."""
    values = torch.arange(-(1 << 15), 1 << 15).to(torch.int16).view(torch.bfloat16)
    values = values[values.abs() <= limit]
    return torch.nn.functional.pad(values, (0, -len(values) % 256)).view(-1, 256)


@pytest.mark.parametrize("block", BLOCKS, ids=str)
@pytest.mark.parametrize(
    ("number", "narrow"), [("fp8", False), *((f"int{b}", n) for b in (8, 4) for n in (False, True))]
)
def test_fold_is_modelopts(number, narrow, block):
    scheme = Scheme(number, block, narrow=narrow)
    for dtype in DTYPES:
        for size, staleness in [(1, None), (1, 1), (0.02, 0.6), (1e-7, 1), (1e-37, 1), (1, 0)]:
            matrix = awkward(130, 160, dtype, size=size)
            amax = None if staleness is None else calibrated_amax(matrix, scheme, staleness)
            expected = modelopt_quantizer(scheme, amax)(matrix)
            assert same_bits(codec.fold(matrix, scheme, amax).to(dtype), expected)


@pytest.mark.parametrize("number", ["fp8", "int8", "int4"])
@pytest.mark.parametrize("amax", [448, 127, 7, 3.5, 1, 0.3, 0.0703125])
def test_every_tie_rounds_as_in_modelopt(number, amax):
    matrix, scheme, amax = every_bf16(2 * amax).float(), Scheme(number), torch.tensor(float(amax))
    assert same_bits(codec.fold(matrix, scheme, amax), modelopt_quantizer(scheme, amax)(matrix))


def fp32(value):
    return struct.unpack("f", struct.pack("f", value))[0]


def nearest(grid, value):
    """Ties go to the even code."""
    code = min(
        range(len(grid)), key=lambda code: (abs(grid[code] - min(abs(value), 448)), code % 2)
    )
    return math.copysign(grid[code], value)


def nvfp4_block(block, amax):
    whole = fp32(amax / (6 * 448))
    scale = fp32(nearest(E4M3, fp32(max(map(abs, block)) / fp32(6 * whole))) * whole)
    return [fp32(nearest(E2M1, fp32(value / scale)) * scale) if scale else 0 for value in block]


def mx_block(block, grid):
    largest = max(map(abs, block))
    scale = 2.0 ** math.ceil(math.log2(largest / grid[-1])) if largest else 1
    return [nearest(grid, value / scale) * scale for value in block]


@pytest.mark.parametrize("staleness", [1, 0.5, 3])
def test_nvfp4_is_the_formula(staleness):
    matrix = awkward(24, 128, torch.bfloat16)
    amax = calibrated_amax(matrix, NVFP4, staleness)
    expected = [nvfp4_block(block, amax.item()) for block in matrix.view(-1, 16).tolist()]
    assert codec.fold(matrix, NVFP4, amax).reshape(-1, 16).tolist() == expected


@pytest.mark.parametrize(("number", "grid"), [("mxfp4", E2M1), ("mxfp8", E4M3)])
def test_mx_is_the_formula(number, grid):
    matrix = awkward(24, 128, torch.bfloat16)
    expected = [mx_block(block, grid) for block in matrix.view(-1, 32).tolist()]
    assert codec.fold(matrix, Scheme(number, (1, 32)), None).reshape(-1, 32).tolist() == expected


@pytest.mark.parametrize("staleness", [1, 0.5])
def test_nvfp4_bytes_are_those_of_modelopts_packer(staleness):
    matrix = torch.randn(64, 256, generator=torch.Generator().manual_seed(0)).bfloat16()
    amax = calibrated_amax(matrix, NVFP4, staleness)
    whole = amax.float() / (6 * 448)
    packed, scales, _ = NVFP4QTensor.quantize(matrix, 16, weights_scaling_factor_2=whole)
    ours = codec.encode(matrix, NVFP4, amax)
    assert all(map(same_bits, ours, (packed._quantized_data, scales, whole)))


def test_mx_bytes_are_those_of_modelopts_packers():
    matrix = torch.randn(64, 256, generator=torch.Generator().manual_seed(0))
    for number, (packed, scales) in {
        "mxfp4": MXFP4QTensor.quantize(matrix, 32),
        "mxfp8": MXFP8QTensor.quantize(matrix),
    }.items():
        ours = codec.encode(matrix, Scheme(number, (1, 32)), None)
        assert torch.equal(ours.codes, packed._quantized_data.view(torch.uint8))
        assert torch.equal(ours.scales.flatten(), scales.flatten())


@pytest.mark.parametrize(
    ("number", "dtype"), [("mxfp4", torch.float4_e2m1fn_x2), ("mxfp8", torch.float8_e4m3fn)]
)
def test_torchao_decodes_mx_bytes_to_the_folded_values(number, dtype):
    from torchao.prototype.mx_formats.mx_tensor import to_dtype

    matrix, scheme = awkward(24, 128, torch.bfloat16), Scheme(number, (1, 32))
    codes, scales, _ = codec.encode(matrix, scheme, None)
    codes = codes.view(dtype) if number == "mxfp8" else codes
    decoded = to_dtype(codes, scales.view(torch.float8_e8m0fnu), dtype, 32, torch.float32)
    assert torch.equal(decoded, codec.fold(matrix, scheme, None))


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
@pytest.mark.parametrize(("size", "staleness"), [(1, 1), (1, 0.5), (1e-9, 1), (0, 1)])
def test_codes_decode_to_the_folded_values_under_scales_that_invert(scheme, size, staleness):
    matrix = awkward(130, 160, torch.bfloat16, size=size)
    amax = calibrated_amax(matrix, scheme, staleness)
    encoded, folded = codec.encode(matrix, scheme, amax), codec.fold(matrix, scheme, amax)
    assert torch.equal(codec.exact_values(encoded.codes, matrix, scheme, amax), folded)
    torch.testing.assert_close(codec.decode(encoded, scheme), folded, rtol=3e-7, atol=0)
    assert not folded[1].any()
    multiplier = FORMATS[scheme.format].multiplier(encoded.scales, encoded.global_scale)
    assert (multiplier.isfinite() & multiplier.reciprocal().isfinite()).all()
