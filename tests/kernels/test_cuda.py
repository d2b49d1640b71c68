import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import qexport
from qexport.formats import FORMATS, codec
from qexport.kernels import new_batch
from qexport.sources.extensions import scheme_by_device
from qexport.sources.layer import LayerWeight
from tests.support.numbers import DTYPES, SCHEMES, awkward, calibrated_amax
from tests.support.sweeps import slow

triton = pytest.importorskip("triton")

POINTERS = {torch.int32: "*i32", torch.int64: "*i64"}


def compile_launch(program, args, named, capability):
    """Compile a launch for a GPU that need not be there, and return its PTX."""
    from triton.backends.compiler import GPUTarget

    values = {**dict(zip(program.arg_names, args, strict=False)), **named}
    constants = {name: value for name, value in values.items() if name.isupper()}
    signature = {
        name: "constexpr" if name in constants else POINTERS[values[name].dtype]
        for name in program.arg_names
    }
    source = triton.compiler.ASTSource(program, signature, constants)
    target = GPUTarget("cuda", capability, 32)
    kernel = triton.compile(source, target=target, options={"enable_fp_fusion": False})
    assert kernel.asm["cubin"]
    return kernel.asm["ptx"]


@pytest.fixture(params=[90, *slow(80, 100)])
def compiling(request, monkeypatch):
    """A batch that compiles each launch for a compute capability, and the PTX that this gives."""
    from qexport.kernels.cuda.batch import TritonBatch, TritonTable

    listings = []

    class Compiling(TritonTable):
        def _start(self, program, arguments, constants):
            listings.append(compile_launch(program, arguments, constants, request.param))
            assert f".target sm_{request.param}" in listings[-1]

        def _to_device(self, values):
            return torch.from_numpy(values)

    monkeypatch.setattr(TritonBatch, "table_type", Compiling)
    return TritonBatch(torch.device("cpu"), 1), listings


def test_scatter_compiles(compiling):
    batch, listings = compiling
    table = batch.new_table()
    memory = table.keep(torch.empty(64))
    for nbytes in (3, 8):
        table.scatter(memory, 2, nbytes, memory, 16)
    batch.run(table, np.empty(0, np.int64))
    assert ["st.global.b64" in ptx for ptx in listings] == [False, True]


def test_programs_compile_for_a_transposed_source(compiling):
    batch, listings = compiling
    table, matrix = batch.new_table(), torch.zeros(64, 64, dtype=torch.bfloat16)
    source, out = table.keep(matrix)._replace(stride=64), table.keep(matrix.clone())
    scheme = next(scheme for scheme in SCHEMES if scheme.format == "fp8")
    table.quantize(0, source, matrix.shape, scheme, matrix.dtype, None, out)
    batch.run(table, np.empty(0, np.int64))
    assert len(listings) == 2


@pytest.mark.parametrize("number", FORMATS)
def test_programs_compile(number, compiling):
    batch, listings = compiling
    scheme = next(scheme for scheme in SCHEMES if scheme.format == number)
    matrix = awkward(4, 64, torch.bfloat16)
    amax = calibrated_amax(matrix, scheme)
    codes = torch.empty(4, 8 * FORMATS[number].bits, dtype=torch.uint8)
    scales = torch.empty(scheme.grid(4, 64), dtype=FORMATS[number].scale_dtype or torch.float16)
    batch.quantize(0, matrix, scheme, None, matrix.clone())
    batch.quantize(0, matrix.float(), scheme, amax, codes, scales, dtype=torch.bfloat16)
    batch.copy(0, matrix, matrix.clone())
    batch.flush()

    assert len(listings) == (3 if amax is None else 4)  # the fourth measures an amax
    for ptx in listings:
        assert "fma.rn.f32" not in ptx
        assert "ld.global.v4.b32" in ptx  # 16 bytes at a time, although addresses are loaded


def test_modelopts_kernel_in_the_interpreter():
    # Triton reads the switch when it is imported, so this needs a process of its own.
    command = [sys.executable, "-m", "pytest", "-q", Path(__file__).with_name("interpreted.py")]
    env = {**os.environ, "TRITON_INTERPRET": "1"}
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-4000:]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
@pytest.mark.parametrize(("size", "staleness"), [(1, 1), (0.02, 0.6), (1e-6, 1)])
def test_programs_equal_modelopts_gpu_kernels(scheme, dtype, size, staleness):
    from qexport.kernels.cuda.batch import TritonBatch
    from tests.support.quantizers import modelopt_quantizer

    matrix, number = awkward(256, 384, dtype, size=size).cuda(), FORMATS[scheme.format]
    amax = calibrated_amax(matrix, scheme, staleness)
    theirs = modelopt_quantizer(scheme, amax).cuda()
    layer = LayerWeight("weight", matrix.shape, dtype, lambda: matrix, theirs)
    scheme = scheme_by_device(layer, scheme)(matrix.device)
    folded = torch.empty_like(matrix)
    codes = matrix.new_empty((256, 48 * number.bits), dtype=torch.uint8)
    scales = matrix.new_empty(scheme.grid(256, 384), dtype=number.scale_dtype or torch.float32)
    batch = new_batch(matrix.device, 1)
    assert isinstance(batch, TritonBatch)
    torch.cuda.set_sync_debug_mode("error")
    try:
        batch.quantize(0, matrix, scheme, amax, folded)
        batch.quantize(0, matrix, scheme, amax, codes, scales)
        batch.flush()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    batch.finish()

    assert torch.equal(folded, theirs(matrix))
    whole = number.tensor_scale(amax.float()) if number.has_global_scale else None
    decoded = codec.decode(codec.Encoded(codes, scales, whole), scheme)
    torch.testing.assert_close(decoded, theirs(matrix.float()), rtol=3e-7, atol=0)


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:qexport's kernel")
@pytest.mark.parametrize(
    "recipe",
    ["fp8", "fp8_channel", "fp8_block", "int8_w8a8", "int4_w4a16", "nvfp4", "mxfp4", "mxfp8"],
)
@pytest.mark.parametrize("mantissas", [(196, 255), *slow(range(128, 256))], ids=str)
def test_every_mantissa_of_an_amax_is_exported_as_modelopt_rounds_it(recipe, mantissas):
    """Each weight is one row or column of 128x128 blocks, which ModelOpt's extension takes."""
    from tests.support.models import tiny, tokens

    model = tiny(num_hidden_layers=1, hidden_size=128, intermediate_size=256).cuda()
    qexport.quantize(model, recipe, calibration=[tokens().cuda()])
    layers = {n: m for n, m in model.named_modules() if n.endswith("_proj")}
    folded = qexport.export_for_rollout(model, layout="folded")
    packed = qexport.export_for_rollout(model, layout="compressed-tensors")
    for mantissa in mantissas:
        for layer in layers.values():
            layer.weight.data.normal_(std=0.2).clamp_(-mantissa / 512, mantissa / 512)
        qexport.recalibrate(model)
        sent = dict(folded)
        for name, layer in layers.items():
            assert torch.equal(sent[f"{name}.weight"], layer.weight_quantizer(layer.weight))
        if mantissa % 7 == 0:
            assert packed.verify().ok
