import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from qexport.formats import FORMATS, Scheme
from qexport.kernels.batch import INFINITY_BITS, Batch
from qexport.kernels.cpu.batch import CpuBatch
from tests.support.numbers import DTYPES, SCHEMES, awkward, calibrated_amax, check_batch, same_bits

CPU = torch.device("cpu")


@pytest.fixture
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
@settings(max_examples=20)
@given(
    rows=st.sampled_from([1, 2, 7, 130]),
    chunks=st.integers(1, 19),
    seed=st.integers(0, 1000),
    size=st.sampled_from([1.0, 0.02, 300.0, 1e-6, 1e-30, 1e-38, 0.0]),
    staleness=st.sampled_from([None, 1.0, 0.6, 0.0]),
    scale_dtype=st.sampled_from(DTYPES),
)
def test_loops_equal_the_definition(
    scheme, dtype, rows, chunks, seed, size, staleness, scale_dtype
):
    matrix = awkward(rows, 32 * chunks, dtype, seed, size)
    amax = None if staleness is None else calibrated_amax(matrix, scheme, staleness)
    check_batch(CpuBatch, matrix, scheme, amax, scale_dtype=scale_dtype)


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_every_bf16_value(scheme):
    values = torch.arange(1 << 16).to(torch.int16).view(torch.bfloat16)
    matrix = torch.where(values.abs() < 1e30, values, 0).view(256, 256)
    for amax in (None, calibrated_amax(torch.full_like(matrix, 3.0), scheme)):
        check_batch(CpuBatch, matrix, scheme, amax)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_fp32_masters_are_rounded_before_they_are_quantized(scheme, dtype):
    matrix = awkward(130, 160, torch.float32)
    for amax in (None, calibrated_amax(matrix, scheme, 0.9)):
        check_batch(CpuBatch, matrix, scheme, amax, dtype=dtype)


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_threads_share_a_large_matrix(scheme, three_threads):
    matrix = awkward(1001, 1056, torch.bfloat16)
    for amax in (None, calibrated_amax(matrix, scheme, 0.8)):
        check_batch(CpuBatch, matrix, scheme, amax)


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_odd_widths_and_strides(scheme):
    for matrix in (awkward(130, 48, torch.bfloat16), awkward(64, 96, torch.bfloat16).T):
        check_batch(CpuBatch, matrix, scheme, calibrated_amax(matrix, scheme))


@pytest.mark.parametrize("kind", [Batch, CpuBatch])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_bad_values_reach_the_tally(scheme, bad, kind):
    good = awkward(4, 64, torch.bfloat16)
    amax, spoiled = calibrated_amax(good, scheme), good.clone()
    spoiled[3, 63] = bad
    batch = kind(CPU, 4)
    batch.quantize(0, good, scheme, amax, torch.empty_like(good))
    batch.quantize(1, spoiled, scheme, amax, torch.empty_like(good))
    batch.quantize(2, spoiled.float(), scheme, amax, torch.empty_like(good), dtype=good.dtype)
    if amax is not None:
        batch.quantize(3, good, scheme, torch.full_like(amax, bad), torch.empty_like(good))
    assert (batch.finish().amax_bits >= INFINITY_BITS).tolist() == [
        False,
        True,
        True,
        amax is not None,
    ]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("count", [0, 1, 15, 31, 32, 33, 95, (1 << 20) + 5])
def test_copy_is_exact_at_any_length(count, dtype, three_threads):
    source = torch.randn(count, generator=torch.Generator().manual_seed(0)).to(dtype)
    source[-1:] = -50
    out = torch.full((count + 40,), 7, dtype=dtype)
    batch = CpuBatch(CPU, 1)
    batch.copy(0, source, out[:count])
    largest = batch.finish().amax_bits[0]
    assert same_bits(out[:count], source)
    assert (out[count:] == 7).all()
    assert largest == torch.tensor(50.0 if count else 0.0).view(torch.int32)


def test_tensor_scales_are_written_together():
    outs = [torch.empty(()), torch.empty(1), torch.empty(1)]
    batch = CpuBatch(CPU, 3)
    batch.tensor_scale(0, "fp8", torch.tensor(896.0).bfloat16(), outs[0], False)
    batch.tensor_scale(1, "nvfp4", torch.tensor([1344.0]), outs[1], True)
    batch.tensor_scale(2, "fp8", torch.tensor(torch.nan), outs[2], False)
    assert (batch.finish().amax_bits > INFINITY_BITS).tolist() == [False, False, True]
    assert [out.item() for out in outs[:2]] == pytest.approx([2.0, 2.0])


def test_an_amax_of_the_wrong_size_is_never_read():
    matrix = awkward(4, 64, torch.bfloat16)
    with pytest.raises(RuntimeError):
        CpuBatch(CPU, 1).quantize(0, matrix, Scheme("int8", (1, 0)), torch.ones(3), matrix.clone())


def test_every_format_has_a_loop():
    assert {scheme.format for scheme in SCHEMES} == set(FORMATS)


def test_a_second_process_loads_the_loops_from_disk(tmp_path):
    script = (
        "from qexport.kernels.cpu import loops, plain;"
        "import numpy as np; loop = loops.compiled(plain.build, 0, 0);"
        "loop(np.zeros((0, 14), np.int64), 0, 0);"
        "print(sum(loop.stats.cache_hits.values()))"
    )
    env = {**os.environ, "NUMBA_CACHE_DIR": str(tmp_path)}
    hits = [subprocess.check_output([sys.executable, "-c", script], env=env) for _ in range(2)]
    assert [int(count) for count in hits] == [0, 1]
