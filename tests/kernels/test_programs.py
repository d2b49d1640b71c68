"""The Triton programs against the formats' plain definitions."""

import modelopt.torch.quantization as mtq
import pytest
import torch

import qexport
from qexport.formats import ExtensionScheme, Scheme, codec
from qexport.kernels import new_batch
from qexport.kernels.batch import INFINITY_BITS
from tests.support.exports import quantized
from tests.support.faults import spoil
from tests.support.numbers import DTYPES, SCHEMES, awkward, calibrated_amax, check_batch, same_bits

GPU = torch.device("cuda", 0)
pytestmark = pytest.mark.gpu
# A real GPU divides approximately for NVFP4, as ModelOpt's kernel does and the definition does not.
EXACT = [
    pytest.param(
        each, marks=[pytest.mark.simulated] if each.format == "nvfp4" else [], id=str(each)
    )
    for each in SCHEMES
]


def check(matrix, scheme, amax, **options):
    from qexport.kernels.cuda.batch import TritonBatch

    amax = None if amax is None else amax.cuda()
    check_batch(TritonBatch, matrix.cuda(), scheme, amax, **options)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("scheme", EXACT)
@pytest.mark.parametrize(
    ("size", "staleness"), [(1, None), (0.02, 0.6), (1e-6, 1), (1, 0), (1e-38, 1)]
)
def test_programs_equal_the_definition(scheme, dtype, size, staleness):
    matrix = awkward(130 if scheme.block[0] > 1 else 30, 160, dtype, size=size)
    amax = None if staleness is None else calibrated_amax(matrix, scheme, staleness)
    # In a dead integer block ModelOpt's CUDA and CPU code give zeros of different signs.
    signs = not scheme.format.startswith("int")
    check(matrix, scheme, amax, scale_dtype=dtype, zero_signs=signs)


@pytest.mark.parametrize(
    ("scheme", "amax"), [(Scheme("fp8"), 196 / 512), (Scheme("int4", (1, 32)), 2.0**-24)], ids=str
)
def test_programs_follow_the_arithmetic_of_modelopts_extensions(scheme, amax):
    """At these amax values, the extensions and ModelOpt's Python code round differently."""
    matrix = (torch.linspace(-1, 1, 4096).view(-1, 32) * amax).bfloat16()
    amax, extension = torch.full(scheme.grid(*matrix.shape), amax), ExtensionScheme.of(scheme)
    check(matrix, extension, amax, zero_signs=False)
    assert not torch.equal(*(codec.encode(matrix, it, amax).codes for it in (scheme, extension)))


def test_integer_zeros_keep_their_sign_in_a_live_block():
    matrix, scheme = torch.randn(8, 64).bfloat16(), Scheme("int4", (1, 32))
    matrix[:, 0] = -1e-4
    check(matrix, scheme, calibrated_amax(matrix, scheme))


@pytest.mark.parametrize("scheme", EXACT)
def test_fp32_masters_are_rounded_before_they_are_quantized(scheme):
    matrix = awkward(9, 160, torch.float32)
    for amax in (None, calibrated_amax(matrix, scheme, 0.9)):
        check(matrix, scheme, amax, dtype=torch.bfloat16, zero_signs=False)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_bad_values_reach_the_tally(scheme, bad):
    good = awkward(4, 64, torch.bfloat16).cuda()
    amax, spoiled = calibrated_amax(good, scheme), good.clone()
    spoiled[3, 63] = bad
    batch = new_batch(GPU, 4)
    batch.quantize(0, good, scheme, amax, torch.empty_like(good))
    batch.quantize(1, spoiled, scheme, amax, torch.empty_like(good))
    batch.copy(2, spoiled, torch.empty_like(good))
    if amax is not None:
        batch.quantize(3, good, scheme, torch.full_like(amax, bad), torch.empty_like(good))
    assert (batch.finish().amax_bits >= INFINITY_BITS).tolist() == [
        False,
        True,
        True,
        amax is not None,
    ]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_copy_is_exact(dtype):
    source = awkward(77, 61, dtype).cuda()
    out = torch.empty_like(source)
    batch = new_batch(GPU, 1)
    batch.copy(0, source, out)
    batch.finish()
    assert same_bits(out, source)


@pytest.mark.parametrize("layout", ["folded", "compressed-tensors"])
@pytest.mark.parametrize("recipe", ["fp8_channel", "int4_w4a16", "nvfp4", "mxfp8"])
def test_verify_fails_a_wrong_program_that_the_self_check_missed(recipe, layout, monkeypatch):
    """A recipe for each branch of the program. The interpreter is slow, so it gets one weight."""
    from qexport.kernels.cuda.batch import TritonBatch

    model = quantized(recipe, num_hidden_layers=1).cuda()
    mtq.disable_quantizer(model, lambda name: "o_proj" not in name)
    export = qexport.export_for_rollout(model, layout=layout)
    assert export.verify().ok
    spoil(monkeypatch, TritonBatch, self_check=False)
    assert export.verify().first_difference == "model.layers.0.self_attn.o_proj.weight"
