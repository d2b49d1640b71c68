"""How a vLLM may compute otherwise than the trainer, in words and with the remedies.

The plugin learns of these from the model's layers. Without it, the trainer infers them from what
the server says of itself. So this file imports no vLLM.
"""

from collections.abc import Mapping

from qexport.errors import UnsupportedError
from qexport.formats import Scheme
from qexport.layouts import base
from qexport.wire.layers import WITHOUT_KV_B_PROJ, dequantized_in_vllm, packed_methods
from qexport.wire.plan import Plan
from qexport.worker.vllm import MISMATCH_OPTION

POWER_OF_TWO = base.UE8M0_BLOCK.format
PLAIN_CACHES = ("auto", "bfloat16", "float16")
NO_FULL_GRAPHS = (
    """Start it with --compilation-config '{"cudagraph_mode": "PIECEWISE"}', or with"""
    " --attention-backend TRITON_ATTN."
)
_FOLDED = 'export with layout="folded"'
_BLACKWELL = "Start it on Blackwell, without options that choose a kernel"
# By the formats of the activations in the trainer and in the engine. The second is for experts.
_REMEDIES = {
    (None, "mxfp4"): (
        f"Start it with --linear-backend marlin, or {_FOLDED}",
        f"Quantize their inputs to MXFP4 in the trainer too, or {_FOLDED}",
    ),
    (None, "fp8"): (
        "Start it with --linear-backend marlin, and without VLLM_MARLIN_INPUT_DTYPE",
        "Start it with --moe-backend marlin, and without VLLM_MARLIN_INPUT_DTYPE",
    ),
    ("int8", None): (
        "Start it without options that choose a kernel",
        "Use vLLM 0.35 or later, without options that choose a kernel",
    ),
    ("nvfp4", None): (f"{_BLACKWELL}, or train with the recipe nvfp4_w4a16",) * 2,
    ("mxfp8", None): (
        f"{_BLACKWELL}, or {_FOLDED}",
        f"{_BLACKWELL}, or train with the recipe fp8_block_ue8m0",
    ),
}
_OTHERWISE = (
    "Start it without options that choose a kernel or its input dtype, on a GPU that has that"
    " format, or train with the activations that it runs"
)


def requantizes(module: str) -> UnsupportedError:
    return UnsupportedError(
        f"vLLM runs {module} on DeepGEMM, which rounds block FP8 again, to scales that are powers"
        " of two. Train with the recipe fp8_block_ue8m0, or start it with VLLM_USE_DEEP_GEMM=0."
    )


def balances_experts() -> UnsupportedError:
    return UnsupportedError(
        "vLLM moves experts between GPUs to balance their load, and then loads an update into the"
        " places that they had at first. Start it without --enable-eplb."
    )


def other_rounding(module: str, trained: Scheme) -> str:
    """A note, since no set-up is free of it by default on both Hopper and Blackwell."""
    if trained.format == POWER_OF_TWO:
        return (
            f"vLLM does not always round the scales of {module}'s activations to powers of two, as"
            " the trainer does. The weights are exact. DeepGEMM does: keep it on, with"
            " VLLM_BLOCKSCALE_FP8_GEMM_FLASHINFER=0 and, for a mixture, --moe-backend deep_gemm."
        )
    return (
        f"vLLM rounds the scales of {module}'s activations to powers of two, and the trainer does"
        " not. The weights are exact. Start it with VLLM_USE_DEEP_GEMM=0."
    )


def other_activations(
    module: str, trained: Scheme | None, served: Scheme | None, kernel: str, *, experts: bool
) -> str:
    formats = (trained.format if trained else None, served.format if served else None)
    remedy = _REMEDIES.get(formats, (_OTHERWISE, _OTHERWISE))[experts]
    return (
        f"The activations of {module} are {trained or 'unquantized'} in the trainer and"
        f" {served or 'unquantized'} in vLLM ({kernel}). {remedy}."
    )


def other_kv_cache(cache_dtype: str) -> str:
    return (
        f"vLLM's KV cache is {cache_dtype}, and the export has no scales for it. Start it with"
        " --kv-cache-dtype auto (or bfloat16, for a model such as GLM-5 on Blackwell, where auto"
        " means FP8), or send a packed export of a recipe such as fp8_kv."
    )


def of_mla(plan: Plan, deep_gemm: bool) -> tuple[list[str], list[str]]:
    """Problems and notes. MLA decodes with copies of `kv_b_proj`, which no input quantizer feeds.

    vLLM makes them by passing an identity through the layer's kernel. In the fp8 layout, a
    kernel rounds that identity only with DeepGEMM on.
    """
    by_identity = plan.layout != "fp8" or deep_gemm
    for module, (_, inputs) in packed_methods(plan).items():
        if module.endswith(".kv_b_proj") and inputs is not None:
            if by_identity and not inputs.dynamic:
                cause = "multiplied by what its static input scale rounds 1 to"
                return [f"vLLM's MLA decodes with {module} {cause}. {WITHOUT_KV_B_PROJ}."], []
            cause = "without its activation quantizer, which the trainer applies"
            return [], [f"vLLM's MLA decodes with {module} {cause}. {WITHOUT_KV_B_PROJ}."]
    return [], []


def of_dequantized(plan: Plan, release: tuple[int, ...] | None) -> list[str]:
    """Notes on the packed layers that it runs in 16 bits."""
    if (module := min(dequantized_in_vllm(plan), default=None)) is None:
        return []
    if release is not None and release < (0, 35):  # 0.24 needs codes and scales in one call
        raise UnsupportedError(
            f"qexport cannot update {module} in FP8 in a vLLM before 0.35. Upgrade vLLM, or"
            " quantize with a recipe such as fp8_block, which leaves that layer in 16 bits."
        )
    return [f"vLLM dequantizes {module}, and runs it without the trainer's activation quantizer."]


def refuse_unless_allowed(problems: list[str], additional_config: object) -> list[str]:
    """Activations that differ are refused. They are notes for one who has chosen to have them."""
    allowed = isinstance(additional_config, Mapping) and additional_config.get(MISMATCH_OPTION)
    if problems and not allowed:
        raise UnsupportedError(
            f"{problems[0]} To accept the difference, start it with --additional-config"
            f""" '{{"{MISMATCH_OPTION}": true}}'."""
        )
    return problems
