"""Whether a plan is for the model, dtype and format that an engine was started with."""

from collections.abc import Mapping
from typing import Any

from qexport.errors import UnsupportedError
from qexport.wire.plan import Plan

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


def check_same_plan(held: Plan, sent: Plan) -> None:
    if problem := held.difference(sent):
        raise UnsupportedError(
            f"The engine was started from another model or format: {problem}. {RESTART}"
        )


def check_config(plan: Plan, config: Mapping[str, Any]) -> None:
    """Compare the `config.json` that an engine was started from with the plan's."""
    _check_shapes(plan.config, config)
    _check_shapes(plan.config.get("text_config") or {}, config.get("text_config") or {})
    ours, theirs = (each.get("quantization_config") or {} for each in (plan.config, config))
    check_quantization(plan, theirs.get("quant_method"))
    for key in _FORMAT_KEYS:
        if (ours.get(key) or None) != (theirs.get(key) or None):
            raise other_model(f"quantization_config.{key}", theirs.get(key), ours.get(key))


def check_quantization(plan: Plan, method: str | None) -> None:
    """`method` is the engine's name for how it quantizes. It may have been a flag."""
    ours = (plan.config.get("quantization_config") or {}).get("quant_method")
    # Engines spell out ModelOpt's algorithm, and SGLang gives two of them other names.
    modelopt = ours == "modelopt" and str(method).startswith(("modelopt", "mxfp8"))
    if ours != method and not modelopt:
        raise other_model("the quantization method", method, ours)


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


def other_model(what: str, theirs: object, ours: object) -> UnsupportedError:
    return UnsupportedError(
        f"The engine was started from another model or format: {what} is {theirs!r:.300} in the"
        f" engine and {ours!r:.300} in the update. {RESTART}"
    )


def _check_shapes(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> None:
    for key in _SHAPE_KEYS:
        if None not in (ours.get(key), theirs.get(key)) and ours[key] != theirs[key]:
            raise other_model(key, theirs[key], ours[key])
