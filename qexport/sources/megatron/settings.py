"""What a Megatron model computes, in a form in which equal functions have equal settings.

The names are Megatron's, but for `norm_topk_prob` and `n_shared_experts`, which it only implies.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from transformers.activations import ACT2FN

from qexport.compat import megatron_settings as fields
from qexport.compat.megatron import layer_pattern
from qexport.compat.torch import own_modules
from qexport.sources.megatron.chunks import is_paired

Settings = dict[str, Any]

_ACTIVATIONS = ("silu", "gelu", "gelu_pytorch_tanh", "quick_gelu", "relu", "relu2")


class Disagreement(NamedTuple):
    name: str
    held: Any
    expected: Any


def longest(model: Any, config: Any) -> int:
    """The most tokens that either side may be given. With RoPE, Megatron enforces no limit."""
    stated = None if config is None else config.get_text_config()
    return max(model.max_sequence_length, getattr(stated, "max_position_embeddings", None) or 0)


def of_model(model: Any, longest: int, in_pairs: bool) -> Settings:
    """With `in_pairs`, a hybrid model's attention and the MLP after it count as one layer."""
    found = of_config(model.config, longest)
    found["position_embedding_type"] = model.position_embedding_type
    attention = (own_modules(layer).get("self_attention") for layer in model.decoder.layers)
    if in_pairs and (first := next((it for it in attention if hasattr(it, "linear_proj")), None)):
        # The spec decides on these, and need not agree with the config.
        norms = [getattr(first, name, None) for name in ("k_layernorm", "kv_layernorm")]
        fused = hasattr(getattr(first, "linear_kv_up_proj", None), "layer_norm_weight")
        found["qk_layernorm"] = fused or any(hasattr(norm, "weight") for norm in norms)
        found["qk_l2_norm"] = any(type(norm).__name__ == "L2Norm" for norm in norms)
    if (pattern := layer_pattern(model)) is not None:
        found["moe_layer_freq"] = [int(symbol == "E") for symbol in pattern]
        if in_pairs and is_paired(model):
            found["num_layers"] //= 2
            found["moe_layer_freq"] = found["moe_layer_freq"][1::2]
            found["window_size"] = found["window_size"][::2]
        else:
            found["hybrid_layer_pattern"] = pattern
    return found


def of_config(config: Any, longest: int) -> Settings:
    """From a `TransformerConfig`. A window no shorter than the `longest` sequence is none."""
    from megatron.core.transformer.utils import is_layer_window_attention

    found = {name: getattr(config, name, None) for name in fields.COMPARED}
    layers, window, step = range(config.num_layers), config.window_size, config.moe_layer_freq
    skip = found.pop("window_attn_skip_freq")
    windowed = (is_layer_window_attention(window, skip, layer + 1) for layer in layers)
    # Gemma's provider has the length itself there.
    length = window[0] + 1 if isinstance(window, list | tuple) else window
    found["window_size"] = windows((length if it else None for it in windowed), longest)
    sparse = step if isinstance(step, list) else [layer % step == 0 for layer in layers]
    found["moe_layer_freq"] = [int(bool(it and config.num_moe_experts)) for it in sparse]
    found["no_rope_freq"] = config.no_rope_freq if any(config.no_rope_freq or ()) else None
    found["add_qkv_bias"] = config.add_qkv_bias or config.add_bias_linear
    fused_gelu = config.bias_activation_fusion and config.activation_func is F.gelu
    activation = ACT2FN["gelu_pytorch_tanh"] if fused_gelu else config.activation_func
    found["activation_func"] = activation_name(activation)

    topk, by_softmax = config.moe_router_topk, config.moe_router_score_function == "softmax"
    before = found.pop("moe_router_pre_softmax")
    found["norm_topk_prob"] = not before if by_softmax else topk > 1
    found["experts that score a group"] = topk // (config.moe_router_group_topk or 1)
    balancing = config.moe_router_load_balancing_type
    chosen = {balancing} if isinstance(balancing, str) else {*balancing}
    rerouting = sorted(it for it in chosen if it != "none" and not it.endswith("aux_loss"))
    found["moe_router_load_balancing_type"] = rerouting[0] if rerouting else None

    scale = config.softmax_scale
    if config.multi_latent_attention:
        scale = scale or (config.qk_head_dim + config.qk_pos_emb_head_dim) ** -0.5
        scale *= yarn_mscale(config.rotary_scaling_factor, config.mscale_all_dim) ** 2
    found["softmax_scale"] = scale or config.kv_channels**-0.5
    if found["attention_latent_norm_epsilon"] == config.layernorm_epsilon:
        found["attention_latent_norm_epsilon"] = None
    return found


def windows(lengths: Iterable[int | None], longest: int) -> list[int | None]:
    """For each layer, how many tokens a query sees, itself included."""
    return [length if length and length < longest else None for length in lengths]


def yarn_mscale(factor: float, mscale: float) -> float:
    return 1.0 if factor <= 1 else 0.1 * mscale * math.log(factor) + 1.0


def activation_name(function: Callable[[torch.Tensor], torch.Tensor]) -> str:
    """Transformers' name for it, by its values."""
    inputs = torch.linspace(-4, 4, 17, device="cpu")
    with torch.compiler.set_stance("force_eager"):
        values = function(inputs)
    known = (it for it in _ACTIVATIONS if torch.allclose(ACT2FN[it](inputs), values, 0, 1e-5))
    return next(known, getattr(function, "__name__", repr(function)))


def differences(held: Settings, expected: Mapping[str, Any]) -> list[Disagreement]:
    """Among the settings that count. One that `expected` lacks must be off."""
    ours, theirs = _in_effect(held), _in_effect(expected)
    return [
        Disagreement(name, value, theirs.get(name))
        for name, value in ours.items()
        if not same(value, theirs.get(name))
    ]


def _in_effect(settings: Mapping[str, Any]) -> Settings:
    found, sparse = dict(settings), settings["moe_layer_freq"]
    unused = ["num_query_groups", "kv_channels"]
    if not found.get("multi_latent_attention"):
        unused = [*fields.LATENT, "attention_latent_norm_epsilon"]
    if all(sparse):
        unused.append("ffn_hidden_size")
    if not found.get("moe_shared_expert_intermediate_size"):
        unused.append("moe_shared_expert_gate")
    if found.get("moe_router_group_topk") in (None, found.get("moe_router_num_groups")):
        found |= dict.fromkeys(
            ("moe_router_num_groups", "moe_router_group_topk", "experts that score a group")
        )
    found["moe_router_topk_scaling_factor"] = found.get("moe_router_topk_scaling_factor") or 1.0
    if not any(sparse):
        unused += [name for name in found if name.startswith(("moe_", "norm_topk", "experts "))]
    return {name: value for name, value in found.items() if name not in unused}


def same(held: Any, expected: Any) -> bool:
    if isinstance(held, float) and isinstance(expected, int | float):
        return math.isclose(held, expected, rel_tol=1e-6)
    if isinstance(held, list | tuple) and isinstance(expected, list | tuple):
        return list(held) == list(expected)
    return bool(held == expected or (not held and not expected))
