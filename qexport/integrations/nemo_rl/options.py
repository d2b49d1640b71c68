"""qexport's settings in NeMo RL's `policy` config, and the jobs that it cannot serve."""

from collections.abc import Mapping
from typing import Any

from qexport.errors import InputError, UnsupportedError
from qexport.integrations.nemo_rl import GENERATION_WORKER, OVERRIDES
from qexport.integrations.policy.options import PolicyOptions

START_FROM = "qexport_start_from"  # under `generation`, which is all that a vLLM worker gets

_DRAFT = "vLLM's draft model would not be updated"
_TWICE = "the weights would be quantized once more"
# A setting under `policy`, why it is refused when it is on, and the value that turns it off.
_REFUSED = {
    "quant_cfg": (_TWICE, "null"),
    "generation.quant_cfg": (_TWICE, "null"),
    "megatron_cfg.fp8_cfg.enabled": (_TWICE, "false"),
    "megatron_cfg.peft.enabled": ("Megatron-Bridge's adapters cannot be exported", "false"),
    "draft.enabled": (_DRAFT, "false"),
    "generation.refit_transport": ("that refit sends the unquantized weights", "null"),
    "generation.vllm_cfg.async_engine": ("only the synchronous engine is updated", "false"),
}


class RefitOptions(PolicyOptions, frozen=True):
    delta: bool = False


def read_options(policy: Mapping[str, Any]) -> RefitOptions:
    options = RefitOptions.read(policy.get("qexport"), "policy.qexport")
    options.require_max_calibration()
    if not _get(policy, "megatron_cfg.enabled") or _get(policy, "generation.backend") != "vllm":
        raise UnsupportedError(
            "qexport's plug-in updates vLLM from a Megatron policy. Set"
            " policy.megatron_cfg.enabled=true and policy.generation.backend=vllm."
        )
    if _get(policy, "generation.worker_extension_cls_fqn") != GENERATION_WORKER:
        raise InputError(f"vLLM would wait for NeMo RL's own refit. Add {OVERRIDES[1]}.")
    refuse_settings(policy)
    if options.layout != "folded" and not policy["generation"].get(START_FROM):
        raise start_from_an_export(options)
    return options


def refuse_settings(policy: Mapping[str, Any]) -> None:
    for path, (cause, off) in _REFUSED.items():
        if _get(policy, path):
            raise UnsupportedError(f"With policy.{path}, {cause}. Set it to {off}.")
    drafting = "generation.vllm_kwargs.speculative_config"
    # NeMo RL drops one that drafts no tokens.
    if _get(policy, drafting) and _get(policy, f"{drafting}.num_speculative_tokens") != 0:
        raise UnsupportedError(
            f"With policy.{drafting}, {_DRAFT}. Set it to null, or its num_speculative_tokens to 0."
        )
    vllm = _get(policy, "generation.vllm_cfg") or {}
    if vllm.get("precision") == "fp8":
        raise UnsupportedError(
            f"With policy.generation.vllm_cfg.precision=fp8, {_TWICE}. Set it to bfloat16, and"
            " choose a recipe such as fp8_block with a packed layout."
        )
    if str(vllm.get("kv_cache_dtype")).startswith("fp8"):
        raise UnsupportedError(
            "NeMo RL's own KV cache scales would not reach vLLM. Set"
            " policy.generation.vllm_cfg.kv_cache_dtype=auto. For an FP8 cache, train with the"
            " recipe fp8_kv, whose export has the scales, and set"
            " policy.generation.vllm_kwargs.kv_cache_dtype=fp8_e4m3."
        )
    if vllm.get("expert_parallel_size", 1) > vllm.get("tensor_parallel_size", 1):
        raise UnsupportedError(
            "vLLM's data-parallel engines cannot be updated one by one. Set"
            " policy.generation.vllm_cfg.expert_parallel_size to 1, or to its tensor_parallel_size."
        )


def start_from_an_export(options: PolicyOptions) -> InputError:
    return InputError(
        f"vLLM must start in the export's format. Run `{options.export_command()}`, and add"
        f" +policy.generation.{START_FROM}= with that folder's absolute path."
    )


def _get(config: Any, path: str) -> Any:
    for key in path.split("."):
        config = config.get(key) if isinstance(config, Mapping) else getattr(config, key, None)
    return config
