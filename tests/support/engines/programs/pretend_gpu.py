"""Makes vLLM choose and prepare its kernels as it would on a GPU, with its tensors on the CPU.

vLLM's Python all runs as it is. What is compiled, and FlashInfer, which needs CUDA to import, have
stand-ins. Those of repacks do not give the real layouts. They give the real shapes, and move every
element, so a repack that is done twice or left out changes the result. No matrix product runs.
"""

import contextlib
import enum
import functools
import importlib.abc
import importlib.machinery
import os
import sys
import types
from unittest import mock

import torch

GPUS = {"ampere": (8, 0), "hopper": (9, 0), "blackwell": (10, 0)}
# Layers look these operators up as they are built, and call them only in a forward pass.
_LOOKED_UP = (
    "gelu_tanh_and_mul",
    "silu_and_mul",
    "silu_and_mul_quant",
    "silu_and_mul_per_block_quant",
)


def shuffled_indices(size):
    """One cycle through all of them, so that neither it nor its square leaves one in place."""
    order = torch.randperm(size, generator=torch.Generator().manual_seed(size), device="cpu")
    return torch.empty_like(order).index_put_((order,), order.roll(1))


def shuffled(tensor, *_, **__):
    data = tensor.contiguous().flatten().view(torch.uint8).view(-1, tensor.element_size())
    return data[shuffled_indices(len(data))].view(tensor.dtype).view(tensor.shape)


def shuffled_scales(scales, *_, **__):
    """Padded to tiles of 128 by 4, and flat."""
    rows, columns = scales.shape[-2:]
    padded = torch.nn.functional.pad(scales.view(torch.uint8), (0, -columns % 4, 0, -rows % 128))
    return shuffled(padded).flatten()


def row_indices(cache, weight, *_, **__):
    return shuffled_indices(len(weight))


def block_layout(weight, block):
    return weight.view(len(weight), -1, block).transpose(0, 1).contiguous()


def marlin_repack(codes, *arguments):
    size_k, size_n, bits = arguments[-3:] if arguments[-1] in (4, 8) else arguments[-4:-1]
    return shuffled(codes).view(size_k // 16, size_n * bits // 2)


def scaled_fp8_quant(values, scale, **_):
    return (values.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale


def scaled_mm(out, a, b, scale_a, scale_b, bias):
    """For MLA, which reads `kv_b_proj` through its kernel as it loads."""
    out.copy_((a.float() * scale_a) @ (b.float() * scale_b.reshape(1, -1)))


def deep_gemm_scales(sf, mn, k, recipe, num_groups=None, is_sfa=False, disable_ue8m0_cast=False):
    """Hopper's kernels take them as they are. Blackwell's take exponents, four to a word."""
    from vllm.platforms import current_platform

    if disable_ue8m0_cast or current_platform.is_device_capability(90):
        return sf
    exponents = (sf.view(torch.int32) >> 23).to(torch.uint8)
    exponents = exponents.repeat_interleave(recipe[1], -2)[..., :mn, :]
    words = torch.nn.functional.pad(exponents, (0, -sf.shape[-1] % 4)).view(torch.int32)
    return words.mT.contiguous().mT


_STAND_INS = {
    "block_scale_interleave": shuffled_scales,
    "nvfp4_block_scale_interleave": shuffled_scales,
    "shuffle_matrix_sf_a": shuffled_scales,
    "shuffle_matrix_a": shuffled,
    "reorder_rows_for_gated_act_gemm": shuffled,
    "convert_to_block_layout": block_layout,
    "_maybe_get_cached_w3_w1_permute_indices": row_indices,
    "get_w2_permute_indices_with_cache": row_indices,
    "get_shuffle_matrix_a_row_indices": lambda weight, *_: row_indices(None, weight),
    "get_reorder_rows_for_gated_act_gemm_row_indices": lambda it: row_indices(None, it),
    "ActivationType": enum.IntEnum("ActivationType", "Gelu Relu Silu Swiglu Geglu Relu2"),
    "transform_sf_into_required_layout": deep_gemm_scales,
    "prepare_bf16_fp4_weights": lambda codes, scales, scale, backend: (
        shuffled(codes),
        shuffled(scales),
        scale * 2,
    ),
    "set_pdl": lambda enable: None,
    "get_trtllm_gen_multi_ctas_kv_counter_bytes": lambda *_: 4,
    "get_device_sm_count": lambda device: 132,
    "get_mk_alignment_for_contiguous_layout": lambda: 128,
}


class Library(types.ModuleType):
    """It has every function, so that vLLM selects it. One without a stand-in raises if called."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)

        def missing(*_, **__):
            raise NotImplementedError(f"{self.__name__}.{name} has no stand-in")

        return _STAND_INS.get(name) or type(name, (), {"__new__": missing, "run": missing})


class _Libraries(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    NAMES = ("flashinfer", "flashinfer_cubin", "deep_gemm")
    EXTENSIONS = ("_C_stable_libtorch", "_vllm_fa2_C", "_vllm_fa3_C")

    def find_spec(self, name, path=None, target=None):
        if name.partition(".")[0] in self.NAMES or name.endswith(self.EXTENSIONS):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return Library(spec.name)

    def exec_module(self, module):
        pass


def install():
    """Call it before anything imports vLLM."""
    os.environ["VLLM_PLUGINS"] = "qexport"
    sys.meta_path.insert(0, _Libraries())
    sys.modules["humming"] = None
    _install_platform()
    _install_operators()


@contextlib.contextmanager
def machine(gpu, variables):
    """vLLM looks at its GPU and its environment once in a process, so what it found is dropped."""
    from vllm.platforms import current_platform
    from vllm.utils.deep_gemm import DeepGemmQuantScaleFMT

    type(current_platform).gpu, DeepGemmQuantScaleFMT._oracle_cache = gpu, None
    homes = (
        "vllm.utils.deep_gemm",
        "vllm.utils.flashinfer",
        "vllm.v1.attention",
        "vllm.model_executor.layers",
    )
    for module in [it for name, it in sys.modules.items() if name.startswith(homes)]:
        for value in list(vars(module).values()):
            if isinstance(value, functools._lru_cache_wrapper):
                value.cache_clear()
    torch.set_default_dtype(torch.float32)  # a start that fails leaves the model's
    with mock.patch.dict(os.environ, variables):
        yield


def _install_platform():
    import vllm.platforms
    from vllm.platforms.cuda import CudaPlatformBase
    from vllm.platforms.interface import DeviceCapability

    class PretendPlatform(CudaPlatformBase):
        device_type, dispatch_key, dist_backend = "cpu", "CPU", "gloo"
        gpu = "hopper"
        get_device_capability = classmethod(lambda cls, *_, **__: DeviceCapability(*GPUS[cls.gpu]))
        get_device_name = classmethod(lambda *_, **__: "NVIDIA")
        get_device_total_memory = classmethod(lambda *_, **__: 80 << 30)
        num_compute_units = classmethod(lambda *_, **__: 132)
        is_integrated_gpu = classmethod(lambda *_, **__: False)
        is_pin_memory_available = classmethod(lambda _: False)
        import_kernels = classmethod(lambda _: None)

    vllm.platforms._current_platform = PretendPlatform()
    for name in ("empty_cache", "synchronize"):
        setattr(torch.accelerator, name, lambda *_: None)
    torch.accelerator.max_memory_allocated = torch.accelerator.current_device_index = lambda *_: 0
    torch.Tensor.cuda = lambda self, *_, **__: self
    torch.cuda.Stream, torch.cuda.Event = (type(name, (), {}) for name in ("Stream", "Event"))


def _install_operators():
    from vllm import _custom_ops as ops
    from vllm.utils import deep_gemm

    deep_gemm._deep_gemm_nvcc_path = lambda: "nvcc"
    deep_gemm._nvcc_version = lambda nvcc: (13, 0)
    ops.scaled_fp8_quant = scaled_fp8_quant
    ops.machete_prepack_B = shuffled
    compiled = {
        "gptq_marlin_repack": marlin_repack,
        "cutlass_scaled_mm": scaled_mm,
        "cutlass_scaled_mm_supports_fp4": lambda capability: capability >= 100,
        "mxfp4_experts_quant_supported": lambda capability: capability >= 100,
        "cutlass_scaled_mm_supports_fp8": lambda capability: capability >= 89,
        "cutlass_scaled_mm_supports_block_fp8": lambda capability: capability >= 90,
        "cutlass_group_gemm_supported": lambda capability: capability >= 90,
    }
    vars(torch.ops._C).update(compiled)
    for name in _LOOKED_UP:
        torch.library.define(f"_C::{name}", "() -> ()")

    from vllm.v1.attention.backends import flashinfer

    flashinfer._get_multi_ctas_kv_counter_buffer = lambda size, device: torch.zeros(size)
