"""What the kernel that vLLM has chosen for a layer does to its weights and its activations."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from vllm import envs
from vllm.model_executor.layers.attention import MLAAttention
from vllm.model_executor.layers.quantization.utils import quant_utils
from vllm.utils import deep_gemm

from qexport.formats import WHOLE, Scheme
from qexport.layouts import base

_HOME = "vllm.model_executor.kernels.linear."
# What a family of kernels asks for, where its config does not say.
_FAMILY_KEYS = {
    "NvFp4LinearKernel": quant_utils.kNvfp4Dynamic,
    "MxFp4LinearKernel": quant_utils.kMxfp4Dynamic,
    "Mxfp8LinearKernel": quant_utils.kMxfp8Dynamic,
}
# For releases whose kernels do not tell which activations they run.
_WEIGHT_ONLY = ("Marlin", "EmulationMxfp8", "CPUFp8BlockScaledMM", "XPUW8A16")
_BY_DTYPE = {torch.float8_e4m3fn: "fp8", torch.float8_e4m3fnuz: "fp8", torch.int8: "int8"}
_MICROSCALED = {
    "nvfp4": base.NVFP4,
    "mxfp4": base.dynamic(base.MXFP4),
    "mxfp8": base.dynamic(base.MXFP8),
}


@dataclass(frozen=True)
class LayerKernel:
    """Attributes:
    inputs: How it quantizes activations. FP8's scales count as plain; see `powers_of_two`.
    powers_of_two: Whether it rounds the scales of FP8 groups so. It may do both.
    requantizes: It rounds block FP8 weights again, to scales that are powers of two.
    """

    name: str
    inputs: Scheme | None
    powers_of_two: frozenset[bool] = frozenset()
    requantizes: bool = False
    experts: bool = False


def absorbed_layers(model: nn.Module) -> dict[Any, nn.Module]:
    """Each `kv_b_proj`, without LoRA's wrapper, and the MLA that decodes with copies of it."""
    found = (it for it in model.modules() if isinstance(it, MLAAttention))
    return {getattr(it.kv_b_proj, "base_layer", it.kv_b_proj): it for it in found}


def kernel_of(layer: nn.Module, trained: Scheme | None) -> LayerKernel | None:
    """`None` for a method that has no kernel of a kind known here.

    Args:
        trained: The trainer's activations, from which vLLM's config for the layer was made.
    """
    try:
        return _kernel_of(layer, trained)
    except AttributeError:  # a kernel from another package, or of a release that differs
        return None


def _kernel_of(layer: nn.Module, trained: Scheme | None) -> LayerKernel | None:
    method = getattr(layer, "quant_method", None)
    if (kernel := getattr(method, "moe_kernel", None)) is not None:
        return _experts(kernel.fused_experts)
    for holder in (getattr(layer, "scheme", None), method):
        for value in getattr(holder, "__dict__", {}).values():
            families = [it.__name__ for it in type(value).__mro__ if _HOME in it.__module__]
            if hasattr(value, "apply_weights") and families:
                return _linear(value, families, trained)
    return None


def _linear(kernel: Any, families: list[str], trained: Scheme | None) -> LayerKernel:
    name, config = type(kernel).__name__, kernel.config
    if "MPLinearKernel" in families:
        return LayerKernel(name, _per_token(config.act_type))
    key = getattr(config, "activation_quant_key", None)
    if key is None and "NvFp4LinearKernel" in families and trained is None:
        return LayerKernel(name, None)  # vLLM offers such a layer its weight-only kernels alone
    if "Int8ScaledMMLinearKernel" in families:
        static = config.is_static_input_scheme
        inputs = base.INT8_TENSOR if static else _per_token(torch.int8)
        return LayerKernel(name, None if name.startswith("Humming") else inputs)
    if hasattr(kernel, "executed_activation_key"):
        declares = hasattr(config, "activation_quant_key")
        key = kernel.executed_activation_key(key if declares else _family_key(families))
    else:
        key = None if name.startswith(_WEIGHT_ONLY) else key or _family_key(families)
    # FlashInfer takes Hopper's small batches, with plain scales, and DeepGEMM the others.
    large = getattr(kernel, "fallback", kernel)
    requantizes = getattr(large, "use_deep_gemm_e8m0", False)
    both = large is not kernel and not envs.VLLM_BATCH_INVARIANT
    rounding = frozenset({requantizes, False} if both else {requantizes})
    return LayerKernel(name, _scheme(key), rounding, requantizes)


def _experts(experts: Any) -> LayerKernel:
    name, config = type(experts).__name__, experts.quant_config
    if "Marlin" in name:  # its config may name a format that it does not quantize to
        inputs = _per_token(getattr(experts, "input_dtype", None))
    elif config.quant_dtype not in _BY_DTYPE:
        inputs = config.quant_dtype and _MICROSCALED.get(
            config.quant_dtype, Scheme(str(config.quant_dtype))
        )
    elif config.block_shape:
        inputs = Scheme(_BY_DTYPE[config.quant_dtype], (1, config.block_shape[1]), dynamic=True)
    elif config.per_act_token_quant:
        inputs = _per_token(config.quant_dtype)
    else:
        inputs = Scheme(_BY_DTYPE[config.quant_dtype], dynamic=config.a1_scale is None)
    # vLLM's own quantizer follows DeepGEMM's setting for every kernel. FlashInfer's does not.
    rounds = deep_gemm.is_deep_gemm_e8m0_used()
    own = "DeepGemm" in name or "Triton" in name
    rounding = frozenset({rounds} if own else {rounds, False})
    return LayerKernel(name, inputs, rounding, rounds and "DeepGemm" in name, experts=True)


def _family_key(families: list[str]) -> Any:
    return next((_FAMILY_KEYS[name] for name in families if name in _FAMILY_KEYS), None)


def _per_token(dtype: object) -> Scheme | None:
    return Scheme(_BY_DTYPE[dtype], (1, WHOLE), dynamic=True) if dtype in _BY_DTYPE else None


def _scheme(key: Any) -> Scheme | None:
    """One of vLLM's `QuantKey`s."""
    if key is None:
        return None
    if key.scale2 is not None:
        return replace(base.NVFP4, dynamic=not key.scale2.static)
    if key.scale.dtype == torch.uint8:
        return _MICROSCALED["mxfp4" if key.dtype == torch.uint8 else "mxfp8"]
    rows, columns = (max(size, WHOLE) for size in key.scale.group_shape)
    name = _BY_DTYPE.get(key.dtype, str(key.dtype))
    return Scheme(name, (rows, columns), dynamic=not key.scale.static)
