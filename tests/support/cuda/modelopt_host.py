"""ModelOpt's CUDA extensions on the simulated device, built with g++ from the installed sources.

The arithmetic is ModelOpt's own text, cut out of its `.cu` files. Only the loops are ours.
"""

import ctypes
import functools
import hashlib
import inspect
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from filelock import FileLock
from torch import Tensor

from tests.support.cuda.counting import count
from tests.support.cuda.state import native, tensors
from tests.support.cuda.streams import current_stream

NVFP4_KERNEL = "modelopt.torch.kernels.quantization.gemm.fp4_kernel_hopper"
_TYPES = ("E4M3", "E5M2", "INT8", "E0M3", "E1M2", "E3M0", "E2M1", "E3M2", "E2M3", "E8M0")
_HEAD = """
#include <algorithm>
#include <cassert>
#include <cmath>
#include <stdexcept>
#include <cuda/std/bit>
#include <cuda/std/tuple>
using std::isinf, std::isnan;
#include "tensor_quant_mx.h"
#define CUDA_KERNEL_ASSERT assert
#define EPSILON (1. / (1 << 24))
"""
_LOOPS = """
extern "C" void integer(float *x, const float *amax, long n, int low, int high) {
  for (long i = 0; i < n; i++) x[i] = fake_tensor_quant_device(x[i], amax[i], low, high);
}
extern "C" void e4m3(float *x, long n) {
  for (long i = 0; i < n; i++) x[i] = convert_to_fp8_e4m3(x[i]);
}
extern "C" void mx(float *x, long n, int block, Types format, Types scales, const float *whole) {
  for (float *at = x; at < x + n; at += block) {
    float peak = 0;
    for (int i = 0; i < block; i++) peak = fmaxf(peak, fabsf(at[i]));
    auto [scale, unscale] = whole ? compute_scale_with_global(*whole, peak, format, scales)
                                  : compute_scale(peak, format, scales);
    for (int i = 0; i < block; i++) at[i] = quantize(at[i], scale, unscale, format);
  }
}
"""


def install(sign_of_zero: int = -1) -> None:
    """ModelOpt's MX kernel leaves the sign of a zero input unset. nvcc 13.0 makes it -1."""
    from modelopt.torch.quantization import tensor_quant

    integer = SimpleNamespace(
        fake_tensor_quant=lambda x, amax, *rest: _integer(x, amax, 0, *rest),
        fake_tensor_quant_with_axis=_integer,
    )
    fp8 = SimpleNamespace(fake_e4m3fy=_fp8, fake_e4m3fy_with_axis=_fp8)
    types = SimpleNamespace(**{name: number for number, name in enumerate(_TYPES)})
    mx = SimpleNamespace(fused_amax_convert=_mx, Types=types)
    _settings.sign_of_zero = sign_of_zero
    for name, extension in (("", integer), ("_fp8", fp8), ("_mx", mx)):
        getattr(tensor_quant, f"get_cuda_ext{name}").extension = extension


def widen_tiles() -> None:
    """The interpreter's time goes by the program, and no NVFP4 value depends on its tile."""
    function = sys.modules[NVFP4_KERNEL].fp4_fake_quant_block
    wide, parameters = {"tile_rows": 128, "tile_cols": 128}, inspect.signature(function).parameters
    optional = (each for each in parameters.values() if each.default is not each.empty)
    function.__defaults__ = tuple(wide.get(each.name, each.default) for each in optional)


_settings = SimpleNamespace()


def _includes() -> list[str]:
    """CUDA's headers: from NVIDIA's wheels, here or beside an engine, or else from a toolkit."""
    engines = Path(os.environ.get("QEXPORT_ENGINES", ".engines"))
    roots = [
        *(root for each in sys.path for root in Path(each).glob("nvidia/cu*/include")),
        *engines.glob("*/venv/lib/*/site-packages/nvidia/cu*/include"),
        *Path("/usr/local").glob("cuda*/include"),
    ]
    for root in roots:
        if all((root / each).exists() for each in ("cuda_fp8.h", "crt/host_defines.h")):
            return [f"-I{root}", f"-I{root / 'cccl'}"]
    raise RuntimeError("ModelOpt's kernels need CUDA's headers. `make test-gpu` installs them.")


@functools.cache
def _library(sign_of_zero: int) -> ctypes.CDLL:
    from modelopt.torch.quantization import extensions

    folder = extensions.kernels_gemm
    mx, integer = ((folder / f"tensor_quant_{name}.cu").read_text() for name in ("mx", "gpu"))
    mx = mx[mx.index("namespace {") : mx.index("}; // anonymous namespace") + 2]
    found = re.search(r"__device__ float fake_tensor_quant_device.*?\n}\n", integer, re.S)
    assert found
    text = _HEAD + mx.replace("int sign;", f"int sign = {sign_of_zero};") + found[0] + _LOOPS
    digest = hashlib.sha256(text.encode() + (folder / "tensor_quant_mx.h").read_bytes())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "qexport-tests"
    path = cache / f"modelopt-{digest.hexdigest()[:12]}.so"
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{path}.lock"):
        if not path.exists():
            flags = ["-std=c++17", "-O1", "-ffp-contract=off", "-shared", "-fPIC", f"-I{folder}"]
            command = ["g++", *flags, *_includes(), "-xc++", "-", "-o", f"{path}.part"]
            subprocess.run(command, input=text, text=True, check=True)
            os.replace(f"{path}.part", path)
    return ctypes.CDLL(str(path))


def _kernel(name: str, inputs: Tensor, others: list[Tensor], *arguments: Any) -> Tensor:
    """Run a loop in place on an fp32 copy of `inputs`."""
    stream, outputs = (
        current_stream(),
        torch.empty(inputs.shape, dtype=inputs.dtype, device=inputs.device),
    )
    if any(tensor.device != stream.device for tensor in (inputs, *others)):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")
    count("launch")
    stream.use([inputs, *others], [outputs])
    with native():
        values = torch.empty(inputs.shape).copy_(inputs)
        kept = [
            it.float().contiguous().clone() if isinstance(it, Tensor) else it for it in arguments
        ]
        raw = [ctypes.c_void_p(it.data_ptr()) if isinstance(it, Tensor) else it for it in kept]
        getattr(_library(_settings.sign_of_zero), name)(ctypes.c_void_p(values.data_ptr()), *raw)
        return outputs.copy_(values)


def _along(amax: Tensor, inputs: Tensor, axis: int) -> Tensor:
    return amax.reshape([-1 if dim == axis else 1 for dim in range(inputs.ndim)])


def _integer(x: Tensor, amax: Tensor, axis: int, bits: int, unsigned: bool, narrow: bool) -> Tensor:
    top, each = (1 << (bits - 1 + unsigned)) - 1, _along(amax, x, axis).expand_as(x)
    return _kernel("integer", x, [amax], each, ctypes.c_long(x.numel()), -top - (not narrow), top)


def _fp8(x: Tensor, amax: Tensor, axis: int = 0) -> Tensor:
    amax = _along(amax, x, axis).float()
    # In C++, `448.f / tensor` is a true division. In Python it multiplies by the reciprocal.
    scale = torch.full_like(amax, 448) / torch.where(amax <= 448 / torch.finfo().max, 1, amax)
    levels = _kernel("e4m3", x.float() * scale, [amax], ctypes.c_long(x.numel()))
    return (levels * scale.reciprocal()).to(x.dtype)


def _mx(x: Tensor, block: int, number: int, scales: int, whole: Tensor | None) -> Tensor:
    padded = torch.nn.functional.pad(x, (0, -x.shape[-1] % block))
    arguments = ctypes.c_long(padded.numel()), block, number, scales, whole
    return _kernel("mx", padded, tensors(whole), *arguments)[..., : x.shape[-1]].contiguous()
