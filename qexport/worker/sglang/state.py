"""Reads from a worker's model what SGLang does to the weights, for the handshake."""

from typing import Any

import torch
from torch import nn

from qexport.worker.diagnosis import environment
from qexport.worker.sglang.handshake import PackedKernel, WorkerState
from qexport.worker.sglang.layer import PackedLayer
from qexport.worker.sglang.reload import ModelReload

_CODES = ("weight_packed", "weight", "w13_weight_packed", "w13_weight")
_SCALES = ("weight_scale_inv", "weight_scale", "w13_weight_scale_inv", "w13_weight_scale")
_GLOBAL_SCALES = ("weight_global_scale", "w13_weight_scale_2")


def read_state(runner: Any, reload: ModelReload) -> WorkerState:
    """`runner` is SGLang's `ModelRunner`, whose layers are repacked."""
    kernels: dict[PackedKernel, str] = {}
    for layer in reload.layers.values():
        if codes := layer.checkpoint_dtype(*_CODES):
            kernels.setdefault(_kernel(layer, codes, runner.model), layer.name)
    quantized = runner.kv_cache_dtype.itemsize == 1
    return WorkerState(
        problem=_problem(runner.model, reload),
        never_loaded=reload.never_loaded,
        kernels={name: kernel for kernel, name in kernels.items()},
        kv_cache_dtype=runner.kv_cache_dtype_str if quantized else None,
        has_kv_scales=any(it.checkpoint_dtype("k_scale") for it in reload.layers.values()),
        fuses_shared_expert=any(getattr(it, "num_fused_shared_experts", 0) for it in reload.layers),
        environment=dict(environment(torch.device(runner.device))),
        leases=True,
    )


def _problem(model: nn.Module, reload: ModelReload) -> str | None:
    names = {module: name for name, module in model.named_modules()}
    for module, layer in reload.layers.items():
        if names.get(module) != layer.name:
            return f"SGLang has wrapped {layer.name}, as --enable-lora does"
        if any(each.is_meta for each in module.parameters()):
            return f"SGLang keeps {layer.name} elsewhere, as --offload-group-size does"
    return None


def _kernel(layer: PackedLayer, codes: torch.dtype, model: nn.Module) -> PackedKernel:
    module = layer.module
    method = getattr(module, "scheme", None) or module.quant_method
    scale = next((it for name in _SCALES if (it := getattr(module, name, None)) is not None), None)
    floats = layer.checkpoint_dtype(*_SCALES) == torch.float32
    requantizes = floats and getattr(scale, "format_ue8m0", False)
    options = getattr(getattr(method, "w8a8_block_fp8_linear", None), "keywords", {})
    global_scales = (getattr(module, name, None) for name in _GLOBAL_SCALES)
    return PackedKernel(
        method=type(method).__name__,
        codes=str(codes).removeprefix("torch."),
        experts=layer.checkpoint_dtype("w13_weight_packed", "w13_weight") is not None,
        quantizes_inputs=not _is_weight_only(module, method),
        requantizes=requantizes,
        power_of_two_inputs=requantizes or options.get("act_scale_ue8m0", False),
        narrows_global_scale=any(it is not None and it.itemsize == 2 for it in global_scales),
        absorbed_in_fp8=_is_absorbed_in_fp8(layer.name, model),
    )


def _is_absorbed_in_fp8(name: str, model: nn.Module) -> bool:
    parent, _, leaf = name.rpartition(".")
    if leaf != "kv_b_proj":
        return False
    attention = model.get_submodule(parent)
    absorbed = getattr(attention, "w_kc", None)
    in_blocks = getattr(attention, "use_deep_gemm_bmm", False)
    return absorbed is not None and absorbed.itemsize == 1 and not in_blocks


def _is_weight_only(module: nn.Module, method: Any) -> bool:
    if type(method).__name__ == "ModelOptNvFp4FusedMoEMethod":
        from sglang.srt.layers.quantization.modelopt_quant import _keeps_w4a16_activations

        return _keeps_w4a16_activations(module.runner_backend)
    marlin = getattr(module, "workspace", None) is not None
    return marlin or "A16" in type(method).__name__ or getattr(method, "quant_mode", "") == "w4a16"
