"""Run Transformer Engine's real Python modules on a CPU, forward and backward.

Its compiled extension is replaced by the few kernels below, and its sources are read with "cpu"
for "cuda". Call `install()` before anything imports Megatron-Core or ModelOpt. It patches
`torch.cuda` for the whole process.
"""

import enum
import importlib.machinery
import importlib.metadata
import importlib.util
import os
import re
import sys
import types
from unittest import mock

import torch

_KINDS = (
    "Byte Int32 Float32 Float16 BFloat16 Float8E4M3 Float8E5M2 Float8E8M0 Float4E2M1 Float8UE5M3"
)
DType = enum.IntEnum("DType", [f"k{it}" for it in _KINDS.split()], start=0)


def install():
    os.environ.update(NVTE_PROJECT_BUILDING="1", NVTE_FRAMEWORK="pytorch", NVTE_TORCH_COMPILE="0")
    sys.meta_path.insert(0, _Finder)
    sys.modules["transformer_engine_torch"] = _extension()
    hopper = types.SimpleNamespace(major=9, minor=0, multi_processor_count=132)
    torch.cuda.get_device_properties = lambda *_: hopper
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.is_current_stream_capturing = lambda: False
    name = "transformer_engine.pytorch.optimizers"
    fused, sys.modules[name] = importlib.import_module(name), None
    importlib.import_module("megatron.core.optimizer")  # it then takes torch's AdamW
    sys.modules[name] = fused


class _Loader(importlib.machinery.SourceFileLoader):
    def get_code(self, name):
        source = self.get_source(name)
        for old, new in _REWRITES:
            source = re.sub(old, new, source)
        return compile(source, self.path, "exec", dont_inherit=True)


_REWRITES = [
    (r'torch\.device\("cuda", torch\.cuda\.current_device\(\)\)', 'torch.device("cpu")'),
    (r'"cuda"', '"cpu"'),
    (r"\.is_cuda\b", ".is_cpu"),
    (r"\.cuda\(\)", ".cpu()"),
    (r"torch\.cuda\.is_available\(\)", "True"),
    (r'(?m)^load_framework_extension\("torch"\)', ""),
]


class _Finder:
    @staticmethod
    def find_spec(name, path, target=None):
        if name.partition(".")[0] != "transformer_engine":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        if spec and spec.origin:
            spec.loader = _Loader(name, spec.origin)
        return spec


def _extension():
    module = mock.MagicMock(name="transformer_engine_torch")
    module.__spec__ = importlib.machinery.ModuleSpec("transformer_engine_torch", None)
    module.DType = DType
    backends = {"NVTE_No_Backend": -1, "NVTE_F16_arbitrary_seqlen": 1, "NVTE_FP8": 2}
    module.NVTE_Fused_Attn_Backend = enum.IntEnum("NVTE_Fused_Attn_Backend", backends)
    module.get_fused_attn_backend.return_value = (-1, "it needs a GPU")
    module.get_cudnn_version.return_value = 92000
    module.get_cublasLt_version.return_value = 130000
    module.get_num_cublas_streams.return_value = 1
    kernels = (generic_gemm, te_general_grouped_gemm, rmsnorm_fwd, rmsnorm_bwd, layernorm_fwd)
    module.__all__ = ["get_cudnn_version", "layernorm_bwd", *(it.__name__ for it in kernels)]
    module.layernorm_bwd = None  # looked up with the others, and never called here
    module.fused_multi_row_padding = module.fused_multi_row_unpadding = _resize_splits
    for kernel in kernels:
        setattr(module, kernel.__name__, kernel)
    return module


def _product(a, transa, b, transb):
    """cuBLAS is column-major, so this is `b @ a`."""
    a = a.reshape(-1, a.shape[-1])
    return (b.reshape(-1, b.shape[-1]).T if transb else b) @ (a.T if transa else a)


def _written(out, value, accumulate):
    if out is None:
        return value
    return out.add_(value.view(out.shape)) if accumulate else out.copy_(value.view(out.shape))


def _resize_splits(rows, out, splits, out_splits):
    for source, target in zip(rows.split(splits), out.zero_().split(out_splits), strict=True):
        target[: len(source)] = source[: len(target)]


def generic_gemm(a, transa, b, transb, out, _, dtype, bias, *rest, **options):
    grad, accumulate = rest[3], rest[6]
    value, bias_grad = _product(a, transa, b, transb), None
    if bias is not None and grad:
        bias_grad = b.reshape(-1, b.shape[-1]).sum(0)
    elif bias is not None:
        value = value + bias
    return _written(out, value, accumulate), bias_grad, None, None


def te_general_grouped_gemm(a, transa, b, transb, out, _, splits, bias, *rest):
    single_output, grad, accumulate = rest[1], rest[3], rest[6]
    for index, each in enumerate(out[0].split(splits) if single_output else out):
        value = _product(a[index], transa, b[index], transb)
        if bias[index].numel() and grad:
            bias[index].copy_(b[index].sum(0))
        elif bias[index].numel():
            value = value + bias[index]
        _written(each, value, accumulate)
    return bias


def rmsnorm_fwd(x, weight, eps, out, quantizer, dtype, margin, zero_centered):
    scale = (x.float().square().mean(-1) + eps).rsqrt()
    normed = x.float() * scale[..., None] * (weight.float() + zero_centered)
    return _written(out, normed.to(x.dtype), False), None, scale


def rmsnorm_bwd(grad, x, scale, weight, margin, zero_centered):
    scale, grad = scale.view(*x.shape[:-1], 1), grad.float().view(x.shape)
    normed, inner = x.float() * scale, grad * (weight.float() + zero_centered)
    to_input = scale * (inner - normed * (inner * normed).mean(-1, keepdim=True))
    return to_input.to(x.dtype), (grad * normed).flatten(0, -2).sum(0).to(weight.dtype)


def layernorm_fwd(x, weight, bias, eps, out, quantizer, dtype, margin, zero_centered):
    variance, mean = torch.var_mean(x.float(), -1, correction=0)
    scale = (variance + eps).rsqrt()
    normed = (x.float() - mean[..., None]) * scale[..., None] * (weight.float() + zero_centered)
    return _written(out, (normed + bias).to(x.dtype), False), mean, scale
