"""Whether an engine can serve a plan. All of it is decided before the engine is paused."""

import json
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from qexport.errors import UnsupportedError
from qexport.plan import Plan

RESTART = "Restart it from what this export's `save` writes."
WAYS_OUT = "Use a packed layout, or keep_attrs=False to leave activations unquantized."

_SHAPE_KEYS = (
    "model_type", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads",
    "num_key_value_heads", "head_dim", "vocab_size", "tie_word_embeddings", "num_experts",
    "num_local_experts", "n_routed_experts", "moe_intermediate_size", "q_lora_rank", "kv_lora_rank",
    "attention_bias", "mlp_bias",
)  # fmt: skip
_FORMAT_KEYS = (
    "format", "quant_algo", "group_size", "activation_scheme", "weight_block_size",
    "quantized_layers", "config_groups", "kv_cache_scheme", "ignore", "ignored_layers",
)  # fmt: skip


def check_config(plan: Plan, config: Mapping[str, Any]) -> None:
    """Compare the `config.json` that an engine was started from with the plan's."""
    _check_shapes(plan.config, config)
    _check_shapes(plan.config.get("text_config") or {}, config.get("text_config") or {})
    ours, theirs = (each.get("quantization_config") or {} for each in (plan.config, config))
    check_quantization(plan, theirs.get("quant_method"))
    for key in _FORMAT_KEYS:
        if (ours.get(key) or None) != (theirs.get(key) or None):
            raise mismatch(f"quantization_config.{key}", theirs.get(key), ours.get(key))


def check_quantization(plan: Plan, method: str | None) -> None:
    """`method` is the engine's name for how it quantizes. It may have been a flag."""
    ours = (plan.config.get("quantization_config") or {}).get("quant_method")
    # Engines spell out ModelOpt's algorithm, and SGLang gives two of them other names.
    modelopt = ours == "modelopt" and str(method).startswith(("modelopt", "mxfp8"))
    if ours != method and not modelopt:
        raise mismatch("the quantization method", method, ours)


def check_dtype(plan: Plan, dtype: object) -> None:
    name = str(dtype).removeprefix("torch.")
    name = {"half": "float16", "float": "float32"}.get(name, name)
    if name != plan.dtype:
        raise UnsupportedError(
            f"The engine computes in {name} and the export is {plan.dtype}, so it would round the"
            f" weights. Start it with --dtype {plan.dtype}, or export with dtype=torch.{name}."
        )


def check_no_activations(plan: Plan, engine: str) -> None:
    """For an engine that takes a folded export as a plain checkpoint."""
    attributes = (spec.name for spec in plan.tensors if spec.role == "attr")
    name = next(iter(plan.activations), None) or next(attributes, None)
    if plan.layout == "folded" and name:
        raise UnsupportedError(
            f"{engine} cannot apply {name}, so it would not match the trainer. {WAYS_OUT}"
        )


def check_layout(plan: Plan, engine: str) -> None:
    """Refuse a layout, or a format in it, that the engine has no loader for."""
    rule = _RULES.get((engine, plan.layout))
    if problem := rule and rule(plan):
        raise UnsupportedError(f"{engine} cannot serve this {plan.layout} export: {problem}.")


def check_folder(plan: Plan, folders: Iterable[object]) -> list[str]:
    """For an engine that tells only where its model came from. Returns notes for the report."""
    config = next(filter(None, map(read_config, folders)), None)
    if config is None:
        return ["The engine's model folder is not on this host, so its shapes were not checked."]
    check_config(plan, config)
    return []


def read_config(folder: object) -> dict[str, Any] | None:
    """The `config.json` in an engine's model folder, if this host has that folder."""
    path = Path(str(folder)) / "config.json"
    try:
        config = json.loads(path.read_bytes()) if path.is_absolute() and path.is_file() else None
    except (OSError, ValueError, RecursionError):
        return None
    nested = ("text_config", "quantization_config")
    sound = isinstance(config, dict) and all(isinstance(config.get(k) or {}, dict) for k in nested)
    return config if sound else None


def mismatch(what: str, theirs: object, ours: object) -> UnsupportedError:
    return UnsupportedError(
        f"The engine was started from another model or format: {what} is {theirs!r:.300} in the"
        f" engine and {ours!r:.300} in the update. {RESTART}"
    )


def _check_shapes(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> None:
    for key in _SHAPE_KEYS:
        if None not in (ours.get(key), theirs.get(key)) and ours[key] != theirs[key]:
            raise mismatch(key, theirs[key], ours[key])


def _sglang_modelopt(plan: Plan) -> str | None:
    config = plan.config["quantization_config"]
    layers = {layer["quant_algo"] for layer in config.get("quantized_layers", {}).values()}
    if "FP8_PER_CHANNEL_PER_TOKEN" in (config["quant_algo"], *layers):
        return 'it has no FP8_PER_CHANNEL_PER_TOKEN. Use layout="compressed-tensors"'
    if config["quant_algo"] == "FP8_PB_WO":
        return 'it reads FP8_PB_WO only in mixed checkpoints. Use layout="fp8"'
    if layers and not any("NVFP4" in each for each in layers):
        return 'it reads mixed formats only if one is NVFP4. Use layout="compressed-tensors"'
    return None


def _lmdeploy_compressed_tensors(plan: Plan) -> str:
    return (
        "it packs only experts, whose loader takes neither an export's `weight_shape` and `ignore`"
        ' nor a second update. Use layout="folded", or layout="fp8" with an FP8 recipe'
    )


def _swift_packed(plan: Plan) -> str:
    return 'it does not undo vLLM\'s repacking before it loads again. Use layout="folded"'


_RULES: dict[tuple[str, str], Callable[[Plan], str | None]] = {
    ("SGLang", "modelopt"): _sglang_modelopt,
    ("LMDeploy", "modelopt"): lambda plan: 'it has no such loader. Use layout="fp8" or "folded"',
    ("LMDeploy", "compressed-tensors"): _lmdeploy_compressed_tensors,
    ("ms-swift", "compressed-tensors"): _swift_packed,
    ("ms-swift", "modelopt"): _swift_packed,
    ("ms-swift", "fp8"): _swift_packed,
}
