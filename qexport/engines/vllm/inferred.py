"""What a vLLM without the plugin will do with a plan, inferred from its `/server_info`.

It tells its options, its environment and its host's GPUs, but not which kernels it has chosen. The
rules here follow its defaults. Where they cannot tell, the report's notes say so.
"""

import re
from typing import Any

from qexport.errors import UnsupportedError
from qexport.formats import FORMATS, Scheme
from qexport.layouts import base
from qexport.wire.layers import check_kv_cache, has_kv_scales, packed_methods
from qexport.wire.plan import Plan
from qexport.worker.vllm import mismatches
from qexport.worker.vllm.humming import USE_MARLIN

AMPERE, ADA, HOPPER, BLACKWELL = 80, 89, 90, 100
_GPU_NAMES = {
    BLACKWELL: r"\bG?B[1-3]0+\b|Blackwell|RTX 50\d0\b(?! Ada)",
    HOPPER: r"\bG?H(100|200|800|20)\b",
    ADA: r"\bL(4|20|40S?)\b|\bAda\b|RTX 40[5-9]0",
    AMPERE: r"\bA(100|800|10G?|30|40|\d000)\b|RTX 30[5-9]0",
}
# The first GPUs on which vLLM quantizes activations to a format. Others get weight-only kernels.
_FIRST_TO_RUN = {"fp8": ADA, "fp8_ue8m0": ADA, "nvfp4": BLACKWELL, "mxfp8": BLACKWELL}
_REACH_DEEP_GEMM = ("auto", "flashinfer_cutlass")  # values of --linear-backend
_NO_DEEP_GEMM_ON_BLACKWELL = ("qwen3_5_text", "qwen3_5_moe_text")  # unless it is asked for
_WITH_PLUGIN = "With qexport's plugin, its layers would be asked."


def check_server(
    plan: Plan, info: dict[str, Any], release: tuple[int, int] | None = None
) -> list[str]:
    """Refuse what the server would compute otherwise than the trainer. Returns notes."""
    config = info["vllm_config"]
    if config["parallel_config"].get("enable_eplb"):
        raise mismatches.balances_experts()
    gpu = _generation(info)
    if gpu == HOPPER and release is not None and release >= (0, 35):
        _check_humming(plan, config.get("kernel_config") or {})
    kv_problems, kv_notes = _check_kv_cache(plan, config, gpu)
    problems, notes = _check_kernels(plan, info, gpu)
    environment = info.get("vllm_env") or {}
    absorbs = not environment.get("VLLM_MLA_DISABLE")
    deep_gemm = gpu not in (AMPERE, ADA) and environment.get("VLLM_USE_DEEP_GEMM", True)
    mla_problems, mla_notes = mismatches.of_mla(plan, deep_gemm) if absorbs else ([], [])
    allowed = mismatches.refuse_unless_allowed(
        problems + kv_problems + mla_problems, config.get("additional_config")
    )
    if config.get("lora_config"):
        notes.append(
            "vLLM has LoRA enabled. Some models' loaders, such as Qwen3-MoE's, then leave the"
            f" wrapped layers as they are. {_WITH_PLUGIN}"
        )
    return [*allowed, *notes, *kv_notes, *mla_notes, *mismatches.of_dequantized(plan, release)]


def _generation(info: dict[str, Any]) -> int | None:
    names = str((info.get("system_env") or {}).get("nvidia_gpu_models")).splitlines()
    found = {
        next((gpu for gpu, pattern in _GPU_NAMES.items() if re.search(pattern, name)), None)
        for name in names
        if "MIG" not in name
    }
    on_gpu = str(info["vllm_config"]["device_config"].get("device")).startswith("cuda")
    return found.pop() if on_gpu and len(found) == 1 else None


def _check_humming(plan: Plan, options: dict[str, Any]) -> None:
    for module, (weight, _) in packed_methods(plan).items():
        experts = ".experts." in module
        backend = options.get("moe_backend" if experts else "linear_backend") or "auto"
        machete = not experts and weight.format == "int4" and weight.block[1] in (0, 64, 128)
        chosen = backend == "humming" or (backend == "auto" and not machete)
        if chosen and FORMATS[weight.format].bits == 4:
            raise UnsupportedError(
                f"vLLM runs {module} on Humming, which its own reload does not restore."
                f" {USE_MARLIN} Or use qexport's plugin."
            )


def _check_kv_cache(plan: Plan, config: Any, gpu: int | None) -> tuple[list[str], list[str]]:
    dtype = config["cache_config"]["cache_dtype"]
    if not has_kv_scales(plan):
        return [] if dtype in mismatches.PLAIN_CACHES else [mismatches.other_kv_cache(dtype)], []
    if dtype != "auto" or plan.layout == "fp8":  # otherwise its workers follow the checkpoint
        check_kv_cache(plan, dtype)
    backend = str((config.get("attention_config") or {}).get("backend") or "").lower()
    remedy = "Start it with --attention-backend TRITON_ATTN, or with qexport's plugin."
    keeps = "goes on reading the KV cache with the scales that it started with"
    if "flashinfer" in backend or (not backend and gpu not in (None, HOPPER)):
        raise UnsupportedError(f"Its attention backend, FlashInfer, {keeps}. {remedy}")
    if not backend and gpu is None:
        return [], [f"vLLM's attention backend is not known. FlashInfer {keeps}. {remedy}"]
    return [], []


def _check_kernels(
    plan: Plan, info: dict[str, Any], gpu: int | None
) -> tuple[list[str], list[str]]:
    kinds = {(it, ".experts." in module): module for module, it in packed_methods(plan).items()}
    options = info["vllm_config"].get("kernel_config") or {}
    environment = info.get("vllm_env") or {}
    switches = ("VLLM_USE_DEEP_GEMM", "VLLM_USE_DEEP_GEMM_E8M0")
    may_round = all(environment.get(name, True) for name in switches)
    excluded = gpu == BLACKWELL and plan.text_config.get("model_type") in _NO_DEEP_GEMM_ON_BLACKWELL
    prefers_deep_gemm = plan.dtype == "bfloat16" and not excluded
    block_backend = (options.get("linear_backend_per_quant") or {}).get("fp8_block_w8a8")
    problems, notes = [], []
    for ((weight, trained), experts), module in kinds.items():
        backend = options.get("moe_backend" if experts else "linear_backend") or "auto"
        if weight in (base.FP8_BLOCK, base.UE8M0_BLOCK) and not experts:
            backend = block_backend or backend
        by_default = prefers_deep_gemm and not experts
        if weight == base.FP8_BLOCK and may_round and (gpu or HOPPER) >= HOPPER:
            if gpu and (backend == "deep_gemm" or (by_default and backend in _REACH_DEEP_GEMM)):
                raise mismatches.requantizes(module)
            notes.append(
                f"vLLM may run {module} on DeepGEMM, which rounds block FP8 again. Start it with"
                f" VLLM_USE_DEEP_GEMM=0, or train with the recipe fp8_block_ue8m0. {_WITH_PLUGIN}"
            )
        elif trained and trained.format == mismatches.POWER_OF_TWO:
            small = environment.get("VLLM_BLOCKSCALE_FP8_GEMM_FLASHINFER") and gpu == HOPPER
            on_deep_gemm = backend == "deep_gemm" or (by_default and backend == "auto")
            if not (may_round and (gpu or 0) >= HOPPER and on_deep_gemm) or small:
                notes.append(mismatches.other_rounding(module, trained))
        if gpu is None and backend != "marlin":
            if trained or weight == base.MXFP4:
                notes.append(
                    "vLLM's GPU is not known, so it may quantize activations otherwise than the"
                    f" trainer. {_WITH_PLUGIN}"
                )
        elif (served := _served(weight, trained, gpu, backend, experts)) != trained:
            why = "by its GPU and options"
            problems.append(
                mismatches.other_activations(module, trained, served, why, experts=experts)
            )
    return problems, list(dict.fromkeys(notes))


def _served(
    weight: Scheme, trained: Scheme | None, gpu: int | None, backend: str, experts: bool
) -> Scheme | None:
    """The activations of the kernel that vLLM would choose."""
    if weight == base.MXFP4:
        # Experts take CUTLASS where it runs, whichever backend is asked for.
        quantizes = gpu == BLACKWELL and (experts or backend != "marlin")
        return base.dynamic(base.MXFP4) if quantizes else None
    if trained is None or trained.format not in _FIRST_TO_RUN:
        return trained
    emulated = backend == "emulation" and weight == base.NVFP4
    runs = backend != "marlin" and (gpu or 0) >= _FIRST_TO_RUN[trained.format]
    return trained if runs or emulated else None
