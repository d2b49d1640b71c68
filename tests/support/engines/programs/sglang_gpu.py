"""Makes SGLang take its CUDA branches on a CPU. Call `pretend` before SGLang is imported.

Tensors stay on the CPU. The compiled kernels that run at a load have stand-ins. They are not the
real layouts, but each permutes, so that applying one twice or not at all shows. Any other kernel
can be imported, and raises when it is called.
"""

import importlib
import os
import sys
import types
from importlib.machinery import ModuleSpec
from types import SimpleNamespace
from unittest import mock

import torch

GPUS = {"hopper": ("NVIDIA H100", (9, 0)), "blackwell": ("NVIDIA B200", (10, 0))}
PACKAGES = ("flashinfer", "deep_gemm")


def rotated(size):
    """A permutation that is not its own inverse."""
    return torch.arange(size).roll(3)


def shuffled(tensor, *_, **__):
    flat = tensor.contiguous().view(-1)
    return flat.view(torch.uint8).view(len(flat), -1).roll(3, 0).view(-1).view(tensor.dtype)


def marlin_repack(b_q_weight, perm, size_k, size_n, num_bits):
    """int32 [size_k / codes in one, size_n] to tiles of 16 rows."""
    assert b_q_weight.shape == (size_k * num_bits // 32, size_n), b_q_weight.shape
    return shuffled(b_q_weight).view(size_k // 16, -1)


def marlin_moe_repack(b_q_weight, perm, size_k, size_n, num_bits):
    return torch.stack([marlin_repack(each, None, size_k, size_n, num_bits) for each in b_q_weight])


def per_tensor_quant_fp8(values, output, scale, is_static):
    if not is_static:
        scale.copy_(values.float().abs().max() / 448)
    output.copy_((values.float() / scale).clamp(-448, 448))


def packed_ue8m0(scales):
    """SGLang has DeepGEMM's layout in plain torch."""
    utils = importlib.import_module("sglang.srt.layers.quantization.fp8_utils")
    return utils._get_mn_major_tma_aligned_packed_ue8m0_tensor_torch_impl(scales)


def same_shape(tensor, *_, **__):
    return shuffled(tensor).view(tensor.shape)


def row_order(tensor, *_, **__):
    return rotated(len(tensor))


def cached_row_order(cache, tensor, *_, **__):
    return rotated(len(tensor))


def bf16_fp4_weights(weight, scales, alpha, backend):
    return same_shape(weight), same_shape(scales), alpha.clone()


def block_layout(tensor, width):
    return tensor.view(len(tensor), -1, width).permute(1, 0, 2).contiguous()


STAND_INS = {
    "can_use_dual_gemm": lambda *_: False,
    "align": lambda size, step: -(-size // step) * step,
    "set_pdl": lambda enabled: None,
    "block_scale_interleave": shuffled,
    "nvfp4_block_scale_interleave": shuffled,
    "shuffle_matrix_a": same_shape,
    "shuffle_matrix_sf_a": shuffled,
    "reorder_rows_for_gated_act_gemm": same_shape,
    "get_reorder_rows_for_gated_act_gemm_row_indices": row_order,
    "get_shuffle_matrix_a_row_indices": row_order,
    "get_shuffle_matrix_sf_a_row_indices": row_order,
    "_maybe_get_cached_w3_w1_permute_indices": cached_row_order,
    "get_w2_permute_indices_with_cache": cached_row_order,
    "convert_to_block_layout": block_layout,
    "prepare_bf16_fp4_weights": bf16_fp4_weights,
    "get_mn_major_tma_aligned_packed_ue8m0_tensor": packed_ue8m0,
    "get_tma_aligned_size": lambda size, itemsize: -(-size * itemsize // 16) * 16 // itemsize,
}
OWN_KERNELS = {
    "gptq_marlin_repack": marlin_repack,
    "gptq_marlin_moe_repack": marlin_moe_repack,
    "sgl_per_tensor_quant_fp8": per_tensor_quant_fp8,
}


class Absent(type):
    """A class, since SGLang inherits from some and puts others in annotations."""

    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        if name == "is_backend_supported":
            return lambda *_: True
        return STAND_INS.get(name) or Absent(name, (), {})

    def __call__(cls, *args, **kwargs):
        raise NotImplementedError(f"{cls.__name__} has no stand-in")


class AbsentModule(types.ModuleType):
    def __getattr__(self, name):
        return "99.0" if name == "__version__" else Absent.__getattr__(Absent, name)


class Importer:
    def find_spec(self, name, path=None, target=None):
        if name.partition(".")[0] in PACKAGES:
            return ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return AbsentModule(spec.name)

    def exec_module(self, module):
        """It has no code to run."""


class ScalarType(SimpleNamespace):
    def __hash__(self):
        return id(self)


def scalar_type_module():
    module = types.ModuleType("sgl_kernel.scalar_type")
    names = ("uint4", "uint4b8", "uint8", "uint8b128", "float4_e2m1f", "float8_e4m3fn")
    kinds = {it: ScalarType(id=it, size_bits=4 if "t4" in it else 8) for it in names}
    module.ScalarType, module.scalar_types = ScalarType, SimpleNamespace(**kinds)
    return module


class OnTheCpu(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.cuda:
            return args[0]
        kwargs = dict(kwargs or {})
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = "cpu"
        return function(*args, **kwargs)


def pretend(gpu):
    name, (major, minor) = GPUS[gpu]
    memory = 80 << 30
    properties = SimpleNamespace(
        name=name,
        major=major,
        minor=minor,
        total_memory=memory,
        multi_processor_count=132,
        is_integrated=False,
        shared_memory_per_block_optin=227 << 10,
    )
    answers = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "get_device_name": name,
        "get_device_capability": (major, minor),
        "get_device_properties": properties,
        "mem_get_info": (memory, memory),
        "is_current_stream_capturing": False,
        "max_memory_allocated": 0,
        **dict.fromkeys(("set_device", "synchronize", "empty_cache", "_lazy_init")),
    }
    importlib.import_module("torch._dynamo")  # these would look for a real driver
    for function, answer in answers.items():
        setattr(torch.cuda, function, lambda *_, answer=answer, **__: answer)
    torch.cuda.Stream = torch.cuda.Event = mock.MagicMock
    torch.version.cuda = "13.0"
    os.environ.pop("SGLANG_USE_CPU_ENGINE", None)
    sys.meta_path.append(Importer())
    sys.modules["sgl_kernel.scalar_type"] = scalar_type_module()
    fused = "sglang.kernels.ops.gemm.cutedsl_dual_gemm"  # written in NVIDIA's CuTe DSL
    sys.modules[fused] = AbsentModule(fused)
    OnTheCpu().__enter__()


def replace_own_kernels():
    """After SGLang's modules are imported."""
    for name, module in list(sys.modules.items()):
        if name.startswith("sglang."):
            for kernel, stand_in in OWN_KERNELS.items():
                if callable(vars(module).get(kernel)):
                    setattr(module, kernel, stand_in)
