"""The shortcuts inside the CPU loops, and the loops on other processors than this one."""

import os
import platform
import subprocess
import sys

import pytest
import torch

from qexport.formats import Scheme
from qexport.kernels.cpu.batch import CpuBatch
from tests.support.numbers import awkward, calibrated_amax, check_batch

NVFP4 = Scheme("nvfp4", (1, 16))


def beside_every_tie(amax):
    """Blocks of each E4M3 scale, with the five bf16 around each tie between two E2M1 levels."""
    scales = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).double()
    factors = scales[:, None, None] * amax.double() / (6 * 448)
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0])
    steps = torch.arange(-2, 3, dtype=torch.int16)[:, None]
    near = ((factors * ties).bfloat16().view(torch.int16) + steps).clamp(min=0).view(torch.bfloat16)
    largest = (6 * factors).bfloat16().expand(-1, 5, 1)
    return torch.cat([near, -near, largest, torch.full_like(largest, -0.0)], 2).view(-1, 16)


@pytest.mark.parametrize("power", [-128, -115, -104, -103, -102, -3, 126])
def test_nvfp4_rounds_beside_every_tie_for_every_mantissa_of_an_amax(power):
    """Around 2 ** -103 the loop changes between thresholds and division."""
    exact = (1 + torch.arange(128) / 128) * 2.0**power
    finer = (1 + torch.rand(32, generator=torch.Generator().manual_seed(0))) * 2.0**power
    for amax in torch.cat([exact, finer])[:: 1 if power == -3 else 7]:
        check_batch(CpuBatch, beside_every_tie(amax).repeat(2, 1).view(-1, 32), NVFP4, amax)


@pytest.mark.parametrize("number", ["mxfp4", "mxfp8"])
def test_mx_at_both_ends_of_the_range(number):
    bits = torch.arange(0x7F70, dtype=torch.int16)
    rising = torch.cat([bits, bits | -0x8000]).view(torch.bfloat16)
    for stride in (1, 73):  # blocks within one binade, and blocks across 18
        matrix = rising[: len(rising) // (32 * stride) * 32 * stride].view(-1, 32, stride).mT
        matrix = torch.where(matrix.abs() < 2.0**127, matrix, 0).reshape(-1, 32)
        check_batch(CpuBatch, matrix, Scheme(number, (1, 32), dynamic=True), None)


@pytest.mark.parametrize(
    ("block", "shape"),
    [
        ((1, 32), (3, 32 * 131)),
        ((1, 64), (3, 64 * 130 + 32)),
        ((1, 96), (7, 96 * 9)),
        ((2, 32), (5, 32 * 259)),
        ((1, 0), (37, 160)),
    ],
    ids=str,
)
def test_tiles_that_end_within_a_row_or_span_several(block, shape):
    scheme, matrix = Scheme("int4", block), awkward(*shape, torch.bfloat16)
    for amax in (
        None,
        calibrated_amax(matrix, scheme, 0.9),
        calibrated_amax(matrix.float(), scheme, 0.9),
    ):
        check_batch(CpuBatch, matrix, scheme, amax)


_CHECK = """
import torch
from qexport.kernels.cpu.batch import CpuBatch
from tests.support.numbers import SCHEMES, awkward, calibrated_amax, check_batch

matrix = awkward(37, 160, torch.bfloat16)
for scheme in (each for each in SCHEMES if each.format in ("fp8", "nvfp4")):
    check_batch(CpuBatch, matrix, scheme, calibrated_amax(matrix, scheme, 0.9))
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it runs x86 code")
def test_the_loops_are_exact_with_avx2_alone():
    """Without FMA too, since `add_product` must give the same either way."""
    env = {**os.environ, "NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": "+avx2,+f16c,+popcnt"}
    subprocess.run([sys.executable, "-c", _CHECK], env=env, check=True)
