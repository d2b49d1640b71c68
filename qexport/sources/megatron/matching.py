"""Holds a Megatron model to a family's config, or finds the config that it follows."""

import warnings
from typing import Any

from transformers.activations import ACT2FN

from qexport.compat import megatron_settings
from qexport.errors import InputError, QExportError, UnsupportedError
from qexport.sources.megatron import hf_config, rope, settings
from qexport.sources.megatron.families import FAMILIES, FIELDS, Family
from qexport.sources.megatron.hf_config import HfConfig
from qexport.sources.megatron.settings import Disagreement, Settings
from qexport.wire.settings import UNCHECKED

_LLAMA = {
    "normalization": "RMSNorm",
    "gated_linear_unit": True,
    "softmax_type": "vanilla",
    "position_embedding_type": "rope",
    "moe_router_score_function": "softmax",
    "norm_topk_prob": True,
    "experts that score a group": 2,
}
_MEGATRONS = {
    "norm_topk_prob": "moe_router_pre_softmax, or a sigmoid router's moe_router_topk",
    "experts that score a group": "moe_router_topk // moe_router_group_topk",
    "window_size": "for each layer, with the query itself",
}


def require_supported(model: Any) -> None:
    """Refuse what no engine computes, whatever the family."""
    if causes := megatron_settings.refusals(model.config):
        raise UnsupportedError(
            f"No engine can serve this Megatron model as it trains: {causes[0]}. Build the model"
            " without that, and load its weights again."
        )
    if names := megatron_settings.unknown(model.config):
        warnings.warn(
            f"qexport does not know Megatron's {', '.join(names)}. If that changes the model's"
            " outputs, an engine will compute others. qexport.find_mismatch would show it.",
            stacklevel=2,
        )


def require_match(model: Any, config: HfConfig) -> None:
    """For a family of `FAMILIES`."""
    require_none(_differences(model, config), config, "hf_config")


def require_none(found: list[Disagreement], config: HfConfig, origin: str) -> None:
    """Raise for the first difference that the config does not list as harmless."""
    found = [it for it in found if it.name not in (config.fields.get(UNCHECKED) or ())]
    if not found:
        return
    name, family = found[0].name, FAMILIES.get(config.model_type)
    stated = {} if family is None else {own: key for key, own in _fields(family).items()}
    others = f" They also differ in {', '.join(it.name for it in found[1:])}." if found[1:] else ""
    raise ConfigMismatchError(
        f"{origin} has {stated.get(name, name)}={found[0].expected}, and the Megatron model has"
        f" {_described(found[0])}, so an engine would compute other logits.{others} Pass the config"
        f" of this model, or build the model as this {config.model_type} config says."
    )


class ConfigMismatchError(InputError, UnsupportedError):
    """Either the config or the model may be what the caller has to change."""


def derive(model: Any) -> HfConfig:
    """The config of the first family that computes what the model does."""
    held, nearest = settings.of_model(model, model.max_sequence_length, in_pairs=True), []
    for model_type, family in FAMILIES.items():
        if family.computes_as is None and bool(family.sparse) == any(held["moe_layer_freq"]):
            try:
                config = hf_config.load(
                    {"model_type": model_type, **_as_fields(model, held, family)}
                )
            except QExportError:
                continue
            if not (found := _differences(model, config)):
                return config
            nearest.append((len(found), model_type, found))
    cause = ""
    if nearest:
        _, model_type, found = min(nearest, key=lambda it: it[0])
        cause = f" The nearest, {model_type}, cannot have {', '.join(map(_described, found))}."
    raise UnsupportedError(
        f"None of the families that qexport knows computes what this Megatron model does.{cause}"
        " Pass bridge=, the Megatron-Bridge or mbridge object of its family."
    )


def _described(found: Disagreement) -> str:
    hint = f" ({_MEGATRONS[found.name]})" if found.name in _MEGATRONS else ""
    return f"{found.name}={found.held}{hint}"


def _fields(family: Family) -> dict[str, str]:
    return {**FIELDS, **family.fields}


def _differences(model: Any, config: HfConfig) -> list[Disagreement]:
    family, built = FAMILIES[config.model_type], config.built
    longest = settings.longest(model, built)
    held = settings.of_model(model, longest, in_pairs=True)
    expected = _as_settings(built, family, longest)
    latent = expected.get("multi_latent_attention")
    if held["position_embedding_type"] == "yarn" or held["multi_latent_attention"]:
        held["position_embedding_type"] = "rope"  # the frequencies tell these apart
    found = settings.differences(held, expected)
    names = {it.name for it in found}
    if not names & {"position_embedding_type", "multi_latent_attention", "rotary_interleaved"}:
        head_size = expected["qk_pos_emb_head_dim" if latent else "kv_channels"]
        if not rope.agrees(model, built, head_size, family.partial_rope):
            found.append(
                Disagreement("rope_parameters", rope.parameters(model), built.rope_parameters)
            )
    if latent and not getattr(built, "rope_interleave", True):
        found.append(Disagreement("rope_interleave", True, False))
    return found


def _as_settings(config: Any, family: Family, longest: int) -> Settings:
    found: Settings = _LLAMA | dict(family.fixed)
    found |= {own: getattr(config, key, None) for key, own in _fields(family).items()}
    found["kv_channels"] = found["kv_channels"] or config.hidden_size // config.num_attention_heads
    if config.hidden_act in ACT2FN:
        found["activation_func"] = settings.activation_name(ACT2FN[config.hidden_act])
    if shared := found.pop("n_shared_experts", None):
        found["moe_shared_expert_intermediate_size"] = shared * config.moe_intermediate_size

    layers = range(config.num_hidden_layers)
    kinds = getattr(config, "layer_types", None) if family.windows == "by type" else None
    sliding = (family.windows and (not kinds or kinds[it] == "sliding_attention") for it in layers)
    lengths = (config.sliding_window if it else None for it in sliding)
    found["window_size"] = settings.windows(lengths, longest)
    found["moe_layer_freq"] = [int(_is_sparse(config, family, layer)) for layer in layers]

    found["softmax_scale"] = found["kv_channels"] ** -0.5
    if found.get("multi_latent_attention"):
        stated = config.rope_parameters
        found["softmax_scale"] = (config.qk_nope_head_dim + config.qk_rope_head_dim) ** -0.5
        if stated.get("rope_type", "default") != "default" and stated.get("mscale_all_dim"):
            mscale = settings.yarn_mscale(stated["factor"], stated["mscale_all_dim"])
            found["softmax_scale"] *= mscale**2
    return found


def _is_sparse(config: Any, family: Family, layer: int) -> bool:
    if family.sparse == "after dense":
        return layer >= config.first_k_dense_replace
    if family.sparse == "by step":
        return (layer + 1) % config.decoder_sparse_step == 0 and layer not in config.mlp_only_layers
    return family.sparse == "all"


def _as_fields(model: Any, held: Settings, family: Family) -> dict[str, Any]:
    """As near as the family comes. `_differences` tells whether that is near enough."""
    shared = held["moe_shared_expert_intermediate_size"] or 0
    known = held | {
        "n_shared_experts": shared // (held["moe_ffn_hidden_size"] or 1),
        "moe_shared_expert_intermediate_size": shared,
        "moe_router_num_groups": held["moe_router_num_groups"] or 1,
        "moe_router_group_topk": held["moe_router_group_topk"]
        or held["moe_router_num_groups"]
        or 1,
        "moe_router_topk_scaling_factor": float(held["moe_router_topk_scaling_factor"] or 1),
    }
    if known["activation_func"] not in ACT2FN:
        known["activation_func"] = "silu"
    if held["multi_latent_attention"]:
        known["num_query_groups"] = held["num_attention_heads"]
        known["kv_channels"] = held["qk_pos_emb_head_dim"]
    fields = {key: known[own] for key, own in _fields(family).items()}
    if "attention_bias" in fields and "mlp_bias" in fields:  # Llama's is also the output's
        fields["attention_bias"] = fields["mlp_bias"]
    fields |= {
        "architectures": [family.architecture],
        # Megatron-Bridge's config has the size without padding.
        "vocab_size": min(getattr(model.config, "vocab_size", None) or 2**62, model.vocab_size),
        "max_position_embeddings": model.max_sequence_length,
        "tie_word_embeddings": model.share_embeddings_and_output_weights,
        "rope_parameters": rope.parameters(model),
        "bos_token_id": None,
        "eos_token_id": None,
    }
    lengths, sparse = held["window_size"], held["moe_layer_freq"]
    if family.windows:
        fields["sliding_window"] = next(filter(None, lengths), None)
    if family.windows and any(lengths) and family.architecture.startswith("Qwen"):
        fields["use_sliding_window"] = True
    if family.windows == "by type":
        fields["layer_types"] = ["sliding_attention" if it else "full_attention" for it in lengths]
    if family.sparse == "after dense":
        fields["first_k_dense_replace"] = sparse.index(1)
    elif family.sparse == "by step":
        fields["mlp_only_layers"] = [layer for layer, it in enumerate(sparse) if not it]
    if family.mtp is not None:
        fields["num_nextn_predict_layers"] = 0  # the export counts those that it sends
    return fields
