"""Matrices that are hard to quantize, and the checks that kernels share."""

import torch

from qexport.formats import FORMATS, Scheme, codec

SCHEMES = [
    Scheme("fp8"),
    Scheme("fp8", (1, 0)),
    Scheme("fp8", (1, 128)),
    Scheme("fp8", (128, 128)),
    Scheme("fp8_ue8m0", (128, 128)),
    Scheme("int8", (1, 0)),
    Scheme("int8", narrow=True),
    Scheme("int4", (1, 32)),
    Scheme("int4", (1, 128), narrow=True),
    Scheme("nvfp4", (1, 16)),
    Scheme("mxfp4", (1, 32), dynamic=True),
    Scheme("mxfp8", (1, 32), dynamic=True),
]
DTYPES = [torch.bfloat16, torch.float16, torch.float32]


def same_bits(left, right):
    def raw(tensor):
        return tensor.detach().reshape(-1).contiguous().view(torch.uint8)

    same_kind = left.dtype == right.dtype and left.shape == right.shape
    return same_kind and torch.equal(raw(left), raw(right))


def awkward(rows, cols, dtype, seed=0, size=1.0):
    """Random values with exact ties, both zeros, a zero row and blocks of very different sizes."""
    generator = torch.Generator().manual_seed(seed)
    matrix = torch.randn(rows, cols, generator=generator)
    matrix[::3] = (matrix[::3] * 8).round().clamp(-24, 24) / 8
    powers = torch.randint(-30, 1, (rows, -(-cols // 32)), generator=generator)
    powers[torch.rand(powers.shape, generator=generator) < 0.7] = 0
    matrix *= size * 2.0 ** powers.repeat_interleave(32, 1)[:, :cols]
    if rows > 1:
        matrix[1] = 0
    matrix[0, 0] = -0.0
    return matrix.to(dtype)


def calibrated_amax(matrix, scheme, staleness=1.0):
    """The amax that calibration would store, shrunk as if the weights had since grown."""
    if scheme.format.startswith("mx"):
        return None
    if scheme.format == "nvfp4":
        return matrix.abs().max() * staleness
    height, width = scheme.block_in(*matrix.shape)
    amax = [
        [block.abs().max() for block in strip.split(width, 1)] for strip in matrix.split(height)
    ]
    return torch.stack([torch.stack(row) for row in amax]) * staleness


def check_batch(kind, matrix, scheme, amax, *, dtype=None, scale_dtype=None, zero_signs=True):
    """A batch of this kind folds, packs and counts as the plain-torch definition does."""
    number, (rows, cols) = FORMATS[scheme.format], matrix.shape
    quantized = matrix.to(dtype or matrix.dtype)
    scale_dtype = number.scale_dtype or scale_dtype or torch.float32
    # A spare row behind each output shows a write past its end.
    folded = quantized.new_full((rows + 1, cols), 7)
    codes = matrix.new_full((rows + 1, cols * number.bits // 8), 7, dtype=torch.uint8)
    down, across = scheme.grid(rows, cols)
    scales = matrix.new_full((down + 1, across), 7).to(scale_dtype)

    batch = kind(matrix.device, 2)
    batch.quantize(0, matrix, scheme, amax, folded[:-1], dtype=dtype)
    batch.quantize(1, matrix, scheme, amax, codes[:-1], scales[:-1], dtype=dtype)
    tally = batch.finish()

    expected = codec.fold(quantized, scheme, amax).to(quantized.dtype)
    assert (same_bits if zero_signs else torch.equal)(folded[:-1], expected)
    encoded = codec.encode(quantized, scheme, amax)
    assert same_bits(codes[:-1], encoded.codes)
    assert same_bits(scales[:-1], codec.narrow_scales(encoded.scales, scale_dtype))
    assert all((spare[-1].float() == 7).all() for spare in (folded, codes, scales))
    clipped = 0 if amax is None else int(codec.count_clipped(quantized, scheme, amax))
    assert tally.clipped.tolist() == [clipped, clipped]
    assert tally.amax_bits.max() < 0x7F800000
