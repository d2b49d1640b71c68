"""What SGLang 1.0.1 can reload without qexport's plugin, judged by its `/server_info`.

Most of its packed layers lose their loaders when they are repacked, and a load that raises ends
the server. So only the kinds in `_RELOADS` are sent.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from qexport.engines.checks import read_config
from qexport.engines.sglang.layers import DEEPGEMM_REMEDIES, check_cache, is_expert, kinds
from qexport.errors import UnsupportedError
from qexport.formats.int4 import Int4
from qexport.layouts import FOLDED, base
from qexport.layouts.base import Method
from qexport.wire.layers import has_kv_scales
from qexport.wire.plan import Plan

# SGLang does not tell its GPU, but picks these attention backends by it.
_GENERATIONS = {
    "fa3": "hopper",
    "flashmla": "hopper",
    "fa4": "blackwell",
    "trtllm_mha": "blackwell",
    "trtllm_mla": "blackwell",
    "cutlass_mla": "blackwell",
}
_UNQUANTIZED_CACHES = ("bf16", "bfloat16")
_REPACKED = (
    "it does not undo its repacking before a load, and the first bucket would end the server"
)


class Launch(NamedTuple):
    """How the server was started: its `/server_info`, and what is known of its environment."""

    info: Mapping[str, Any]
    environment: Mapping[str, str]

    @property
    def gpu(self) -> str | None:
        """`"hopper"`, which stands for older ones too, `"blackwell"`, or `None` if unknown."""
        backends = (self.info.get(key) for key in ("decode_attention_backend", "attention_backend"))
        return next((_GENERATIONS[it] for it in backends if it in _GENERATIONS), None)

    def backend(self, name: str) -> str:
        return str(self.info.get(f"{name}_backend") or "auto")

    def experts_on_deepgemm(self) -> bool:
        runner, all_to_all = self.backend("moe_runner"), self.backend("moe_a2a")
        by_default = runner == "auto" and all_to_all in ("deepep", "mooncake", "nixl")
        return runner == "deep_gemm" or by_default

    def experts_on_trtllm(self) -> bool:
        return self.backend("moe_runner").startswith("flashinfer_trtllm")


def check(plan: Plan, launch: Launch, why_absent: str) -> list[str]:
    """Refuse what would end the server or be served wrongly. Returns notes for the report."""
    _check_llama(plan)
    for kind, module in kinds(plan).items():
        rule = _RELOADS.get((plan.layout, _without_group_size(kind.method), kind.experts))
        if problem := rule(plan, launch) if rule else _REPACKED:
            raise UnsupportedError(
                f"SGLang cannot reload {module} in the {plan.layout} layout by itself: {problem}."
                f' {why_absent}, or use layout="{FOLDED}".'
            )
    if (cache := launch.info.get("kv_cache_dtype", "auto")) != "auto":
        check_cache(plan, None if cache in _UNQUANTIZED_CACHES else cache)
    elif plan.layout == "fp8" and _config_omits_cache(launch.info.get("model_path")):
        check_cache(plan, None)
    if not kinds(plan):
        return []
    notes = [_INFERRED if launch.gpu else _UNKNOWN_GPU]
    return [*notes, _UNKNOWN_KV] if has_kv_scales(plan) else notes


_WITHOUT = "SGLang runs without qexport's plugin, so"
_INFERRED = f"{_WITHOUT} its kernels were inferred from its flags, not checked."
_UNKNOWN_GPU = (
    f"{_WITHOUT} its GPU and kernels are not known. On Blackwell, DeepGEMM rounds block FP8 again;"
    " on older GPUs, NVFP4 runs weight-only."
)
_UNKNOWN_KV = (
    f"{_WITHOUT} new KV scales may not take effect: some models' loaders drop them, and CUDA graphs"
    " keep the old ones unless attention is fa3 or fa4."
)


def begin_changes_layers(plan: Plan, launch: Launch) -> bool:
    """Whether `/begin_weight_update` reshapes experts, so that they cannot serve until a load."""
    formats = {kind.method.weight.format for kind in kinds(plan) if kind.experts}
    plain = any(spec.role == "values" and is_expert(spec.name) for spec in plan.tensors)
    return (
        Int4.name in formats
        or (base.MXFP8.format in formats and launch.experts_on_deepgemm())
        or (plain and launch.experts_on_trtllm())
    )


def _config_omits_cache(folder: object) -> bool:
    """As that of an fp8 checkpoint may, although it has KV scales."""
    config = (read_config(folder) or {}).get("quantization_config")
    return config is not None and not config.get("kv_cache_quant_algo")


def _check_llama(plan: Plan) -> None:
    """Its loader renames `weight_scale_inv`, which is what these layers call their scales."""
    blocks = any(kind.method in (_BLOCKS, _UE8M0, _MXFP8) for kind in kinds(plan))
    if blocks and plan.layout != "compressed-tensors" and plan.config.get("model_type") == "llama":
        raise UnsupportedError(
            f"SGLang's loader for Llama passes over block scales in the {plan.layout} layout, so it"
            " has not served this export since it started. Start it from block FP8 in"
            ' layout="compressed-tensors".'
        )


def _without_group_size(method: Method) -> Method | str:
    return Int4.name if method.weight.format == Int4.name else method


def _block_fp8(plan: Plan, launch: Launch) -> str | None:
    on_deepgemm = launch.backend("fp8_gemm_runner") in ("auto", "deep_gemm")
    return _requantized(plan, launch) if on_deepgemm else None


def _block_fp8_experts(plan: Plan, launch: Launch) -> str | None:
    if plan.layout == "compressed-tensors" and launch.experts_on_trtllm():
        return _REPACKED
    return _requantized(plan, launch) if launch.experts_on_deepgemm() else None


def _requantized(plan: Plan, launch: Launch) -> str | None:
    off = launch.environment.get("SGLANG_ENABLE_JIT_DEEPGEMM", "1").lower() in ("0", "false")
    if launch.gpu != "blackwell" or off or plan.dtype != "bfloat16":
        return None
    return f"on Blackwell, DeepGEMM rounds it again to power-of-two scales. {DEEPGEMM_REMEDIES}"


def _nvfp4(plan: Plan, launch: Launch) -> str | None:
    backend = launch.backend("fp4_gemm_runner")
    return _REPACKED if backend == "marlin" or launch.gpu == "hopper" else None


def _nvfp4_experts(plan: Plan, launch: Launch) -> str | None:
    padded = launch.experts_on_trtllm() and plan.text_config.get("hidden_size", 0) % 256
    marlin = launch.backend("moe_runner") == "marlin" or launch.gpu == "hopper"
    return _REPACKED if padded or marlin else None


def _weight_only_nvfp4_experts(plan: Plan, launch: Launch) -> str | None:
    backend = launch.backend("moe_runner")
    if backend == "flashinfer_cutedsl":  # weight-only or not, by an environment variable
        return None
    if backend == "marlin" or launch.gpu == "hopper":
        return _REPACKED
    return "only Marlin leaves its activations unquantized, and a reload of that ends the server"


def _int4_experts(plan: Plan, launch: Launch) -> str | None:
    backend = launch.backend("moe_runner")
    on_triton = backend == "triton" or (backend == "auto" and launch.gpu == "blackwell")
    return _REPACKED if on_triton else None


_BLOCKS = Method(base.FP8_BLOCK, base.FP8_PER_GROUP)
_UE8M0 = Method(base.UE8M0_BLOCK, base.UE8M0_PER_GROUP)
_NVFP4 = Method(base.NVFP4, base.NVFP4)
_MXFP8 = Method(base.MXFP8, base.dynamic(base.MXFP8))
_PACKED = ("compressed-tensors", "fp8", "modelopt")
_UNTOLD = "it does not tell which of its kernels use power-of-two scales"

_RELOADS: dict[tuple[str, Method | str, bool], Callable[[Plan, Launch], str | None]] = {
    # By layout, method, and whether the layers are experts. A rule gives the exception.
    **{(layout, _BLOCKS, False): _block_fp8 for layout in _PACKED},
    **{(layout, _BLOCKS, True): _block_fp8_experts for layout in _PACKED},
    **{(it, _UE8M0, experts): lambda *_: _UNTOLD for it in _PACKED for experts in (False, True)},
    ("compressed-tensors", Method(base.FP8_ROW, base.FP8_PER_TOKEN), True): lambda *_: None,
    ("compressed-tensors", Int4.name, True): _int4_experts,
    ("modelopt", _MXFP8, False): lambda *_: None,
    ("modelopt", _MXFP8, True): lambda *_: None,
    ("modelopt", _NVFP4, False): _nvfp4,
    ("modelopt", _NVFP4, True): _nvfp4_experts,
    ("modelopt", Method(base.NVFP4, None), True): _weight_only_nvfp4_experts,
}
