"""Megatron's settings, each moved off its default."""

import pytest
import torch.nn.functional as F
from megatron.core.activations import squared_relu

from tests.support.megatron_families import HAS_TE
from tests.support.megatron_served import trained_logits

YARN = {
    "yarn_rotary_scaling_factor": 4.0,
    "yarn_original_max_position_embeddings": 64,
    "yarn_beta_fast": 16.0,
    "yarn_beta_slow": 1.0,
    "yarn_mscale": None,
    "yarn_mscale_all_dim": None,
    "yarn_correction_range_round_to_int": False,
}
LATENT_YARN = {
    "rope_type": "yarn",
    "rotary_scaling_factor": 4,
    "original_max_position_embeddings": 64,
}
GROUPS = {"num_moe_experts": 8, "moe_router_num_groups": 4, "moe_router_group_topk": 2}

# Each changes the logits of the family named beside it. With `True`, some family can serve that.
MOVES = [
    ("llama", True, {"num_layers": 4}),
    ("llama", True, {"hidden_size": 256}),
    ("llama", True, {"num_attention_heads": 8}),
    ("llama", True, {"num_query_groups": 4}),
    ("llama", True, {"kv_channels": 64}),
    ("llama", True, {"ffn_hidden_size": 128}),
    ("llama", True, {"layernorm_epsilon": 1e-2}),
    ("llama", True, {"activation_func": F.gelu}),
    ("llama", True, {"activation_func": F.gelu, "bias_activation_fusion": True}),
    ("llama", True, {"activation_func": squared_relu}),
    ("llama", True, {"add_bias_linear": True}),
    ("llama", True, {"add_qkv_bias": True}),
    ("llama", True, {"qk_layernorm": True}),
    ("llama", True, {"window_size": (5, 0)}),
    ("qwen3", True, {"window_size": (5, 0), "window_attn_skip_freq": 2}),
    ("llama", True, {"arguments": {"rotary_base": 1e6}}),
    ("llama", True, {"arguments": {"rope_scaling": True, "rope_scaling_factor": 32.0}}),
    ("llama", True, {"arguments": {"seq_len_interpolation_factor": 2.0}}),
    ("llama", True, {"arguments": {"position_embedding_type": "yarn"}, "attributes": YARN}),
    ("llama", False, {"arguments": {"position_embedding_type": "none"}}),
    ("llama", False, {"arguments": {"position_embedding_type": "learned_absolute"}}),
    ("llama", False, {"arguments": {"rotary_percent": 0.5}}),
    ("llama", False, {"window_size": (5, 0), "window_attn_skip_freq": 2}),
    ("llama", False, {"normalization": "LayerNorm"}),
    ("llama", False, {"gated_linear_unit": False}),
    ("llama", False, {"glu_linear_offset": 1.0}),
    ("qwen3_moe", False, {"activation_func_clamp_value": 0.5}),
    ("llama", False, {"softmax_scale": 1.0}),
    ("llama", False, {"softmax_type": "off-by-one"}),
    ("llama", False, {"qk_l2_norm": True}),
    ("llama", False, {"rotary_interleaved": True}),
    ("llama", False, {"no_rope_freq": 2}),
    ("llama", False, {"attention_output_gate": True}),
    ("qwen3_moe", True, {"num_moe_experts": 8}),
    ("qwen3_moe", True, {"moe_ffn_hidden_size": 64}),
    ("qwen3_moe", True, {"moe_router_topk": 3}),
    ("qwen3_moe", True, {"moe_router_pre_softmax": True}),
    ("qwen3_moe", True, {"moe_layer_freq": 2}),
    ("qwen3_moe", False, {"moe_router_topk_scaling_factor": 2.0}),
    ("qwen3_moe", False, {"moe_router_score_function": "sigmoid"}),
    ("qwen3_moe", False, {"moe_router_load_balancing_type": "sinkhorn"}),
    ("qwen3_moe", False, {"moe_shared_expert_intermediate_size": 64}),
    ("qwen3_moe", False, {"moe_expert_capacity_factor": 0.5}),
    ("qwen3_moe", False, {"moe_input_jitter_eps": 0.5}),
    ("qwen3_moe", False, GROUPS),
    (
        "qwen3_moe",
        False,
        {"moe_apply_probs_on_input": True, "moe_router_topk": 1, "moe_router_pre_softmax": True},
    ),
    ("qwen2_moe", False, {"moe_shared_expert_gate": False}),
    ("glm4_moe", True, {"arguments": {"rotary_percent": 0.25}}),
    ("glm4_moe", True, {"moe_router_topk": 1}),
    ("glm4_moe", True, {"moe_shared_expert_intermediate_size": 256}),
    ("glm4_moe", False, {"moe_router_enable_expert_bias": False}),
    ("deepseek_v3", True, {"moe_router_topk_scaling_factor": 1.0}),
    ("deepseek_v3", True, GROUPS | {"moe_router_topk": 4}),
    ("deepseek_v3", False, GROUPS | {"moe_router_topk": 2}),
    # With Transformer Engine, Megatron-Core 0.21 then adds a norm that no checkpoint has.
    ("deepseek_v3", not HAS_TE, {"q_lora_rank": None}),
    ("deepseek_v3", True, {"kv_lora_rank": 64}),
    ("deepseek_v3", True, {"qk_head_dim": 64}),
    ("deepseek_v3", True, {"qk_pos_emb_head_dim": 16}),
    ("deepseek_v3", True, {"v_head_dim": 64, "kv_channels": 64}),
    ("deepseek_v3", True, {"rotary_base": 5e4}),
    ("deepseek_v3", True, LATENT_YARN),
    ("deepseek_v3", True, LATENT_YARN | {"mscale": 0.7, "mscale_all_dim": 1.0, "beta_fast": 4}),
    ("deepseek_v3", False, {"rotary_scaling_factor": 40, "mscale_all_dim": 1.0}),
]


def if_it_runs(build, sizes):
    """`build(**sizes)`, or `None` if this family cannot have such settings."""
    try:
        if "pp" in sizes:  # one stage would wait for another that has failed
            trained_logits(build())
        chunks = build(**sizes)
        trained_logits(chunks)
    except Exception:
        return None
    return chunks


def each(cases, check):
    failures = []
    for case in cases:
        try:
            check(*case)
        except (Exception, pytest.fail.Exception) as failure:
            failures.append(f"{case}: {failure!r:.300}")
    assert not failures, "\n".join(failures)
