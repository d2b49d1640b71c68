"""Every field of `TransformerConfig` and `MLATransformerConfig` in Megatron-Core 0.16 to 0.21.

Each is compared with the checkpoint's config, or is refused, or changes no output.
"""

import dataclasses
import fnmatch
import functools
from typing import Any, Literal

_INTERLEAVED = "its gate and up projections alternate in blocks"
_PACKED = "Transformer Engine keeps its experts' tensors in one"
_RESHARDED = "its weights are sharded beyond tensor parallelism"
_OWN_KERNEL = "a fused kernel runs its experts, past their quantizers"
_RANDOM = "its router is random"
_DROPS = "it drops the tokens that an expert has no room for"
REFUSED = {
    "fp8_param": "Transformer Engine keeps its weights in FP8",
    "fp4_param": "Transformer Engine keeps its weights in FP4",
    "mla_down_proj_fusion": "its attention fuses two projections into linear_qkv_down_proj",
    "moe_mlp_glu_interleave_size": _INTERLEAVED,
    "moe_shared_expert_glu_interleave_size": _INTERLEAVED,
    "moe_single_grouped_weight": _PACKED,
    "moe_single_grouped_bias": _PACKED,
    "gtp_weight_remat_size": _RESHARDED,
    "expert_gtp_weight_remat_size": _RESHARDED,
    "moe_megakernel_backend": _OWN_KERNEL,
    "moe_training_matches_inference": _OWN_KERNEL,
    "moe_virtual_expert_load_balance": "it runs copies of its experts, past their quantizers",
    "moe_router_force_load_balancing": _RANDOM,
    "moe_router_force_biased": _RANDOM,
    "moe_input_jitter_eps": _RANDOM,
    "moe_expert_capacity_factor": _DROPS,
    "moe_expert_rank_capacity_factor": _DROPS,
}
"""Whatever the family: no engine computes that, or qexport cannot read such weights."""

_OFF = {"gtp_weight_remat_size": 1, "expert_gtp_weight_remat_size": 1}

LATENT = ("q_lora_rank", "kv_lora_rank", "qk_head_dim", "qk_pos_emb_head_dim", "v_head_dim")
COMPARED = (
    "num_layers", "hidden_size", "num_attention_heads", "num_query_groups", "kv_channels",
    "ffn_hidden_size", "normalization", "layernorm_epsilon", "layernorm_zero_centered_gamma",
    "add_bias_linear", "add_qkv_bias",
    "gated_linear_unit", "activation_func", "glu_linear_offset", "activation_func_clamp_value",
    "activation_func_tanh_clamp_scale", "activation_func_tanh_clamp_scale_linear",
    "softmax_scale", "softmax_type", "attn_logit_softcapping", "attention_output_gate",
    "qk_layernorm", "qk_l2_norm", "window_size", "window_attn_skip_freq", "rotary_interleaved",
    "no_rope_freq", "experimental_attention_variant", "heterogeneous_block_specs", "use_mup",
    "enable_mhc_connections", "wide_residual",
    "multi_latent_attention", *LATENT, "attention_latent_norm_epsilon",
    "num_moe_experts", "moe_layer_freq", "moe_ffn_hidden_size", "moe_router_topk",
    "moe_router_score_function", "moe_router_pre_softmax", "moe_router_topk_scaling_factor",
    "moe_router_num_groups", "moe_router_group_topk", "moe_router_enable_expert_bias",
    "moe_router_load_balancing_type", "moe_shared_expert_intermediate_size",
    "moe_shared_expert_gate", "moe_apply_probs_on_input", "moe_latent_size",
    "moe_shortcut_connection", "moe_num_hash_layers",
)  # fmt: skip

_DETAILS = (
    "rope_type", "rotary_*", "original_max_position_embeddings", "beta_*", "mscale*",
    "mrope_section", "linear_*", "mamba_*", "dsa_*", "csa_*", "gdp_*", "mhc_*", "mup_*",
    "output_projection_*", "moe_shortcut_post_norm", "moe_use_norm_before_up_proj",
    "hash_moe_vocab_size",
)  # fmt: skip
"""Compared with a bridge's. In qexport's own families they shape RoPE, or layers that none has."""

_WITHOUT_EFFECT = (
    # Parallelism and communication.
    "*parallel*", "*pipeline*", "tp_*", "cp_*", "*_cp_*", "*overlap*", "*p2p*", "*gtp_*",
    "*seq_length*", "*_packing_*", "pad_packed_*", "microbatch_*", "symmetric_ar_type",
    "*_comm_stream", "nccl_*", "moe_token_dispatcher_type", "moe_*deepep*", "moe_*hybridep*",
    "moe_flex_*", "moe_ncclep_*", "moe_*_[fb]wd_dtype", "moe_extended_tp", "moe_ep_*",
    "moe_shortcut_disable_mtp", "clone_scatter_*", "distribute_saved_activations",
    # Precision, kernels and memory. These change roundings at most.
    "fp16", "bf16", "*dtype", "*autocast", "*fp32*", "*_in_bf16", "*layers_bf16", "*fp8*", "fp4*",
    "*mxfp8*", "*kitchen*", "quant_recipe", "disable_*", "*_backend", "*_impl", "*fusion*",
    "*fused_*", "*_kernel", "flash_*", "use_te_*", "*_op_fuser", "use_grouped_gemm_*",
    "moe_*grouped_*", "moe_megakernel_*", "*_layer_norm", "apply_query_key_layer_scaling",
    "deterministic_mode", "batch_invariant_*", "*recompute*", "*offload*", "*cuda_graph*",
    "mlp_chunks_*", "moe_paged_*", "moe_router_padding_*", "moe_pad_*", "gdn_conv_pad_alignment",
    "use_mamba_mem_eff_path", "*_use_quantization", "*inference*", "cache_mla_latents",
    # Training and initialization.
    "*_func", "*grad*", "*dropout", "*loss*", "*init*", "qk_clip*", "moe_router_bias_update_rate",
    "moe_router_quantile_*", "moe_router_qb_*", "moe_router_skip_muon", "moe_enable_routing_replay",
    "moe_token_drop*", "dsa_reset_*", "cross_entropy_*", "num_microbatches_*",
    # Layers that only a speculative draft uses.
    "*mtp*",
    # Bookkeeping, a deprecated spelling that the config resolves, and a field that nothing reads.
    "timers", "barrier_*", "test_mode", "*log_*", "*logg*", "*_checkpoint", "is_hybrid_model",
    "moe_router_topk_limited_devices", "apply_residual_connection_post_layernorm",
)  # fmt: skip

Kind = Literal["refused", "compared", "without effect", "detail"]


@functools.cache
def kind_of(name: str) -> Kind | None:
    if name in REFUSED:
        return "refused"
    if name in COMPARED:
        return "compared"
    if any(fnmatch.fnmatchcase(name, pattern) for pattern in _WITHOUT_EFFECT):
        return "without effect"
    return "detail" if any(fnmatch.fnmatchcase(name, it) for it in _DETAILS) else None


def defaults() -> dict[str, Any]:
    """Of every field in the installed release. One that a factory makes is `MISSING`."""
    from megatron.core.transformer import MLATransformerConfig, TransformerConfig

    fields = (*dataclasses.fields(MLATransformerConfig), *dataclasses.fields(TransformerConfig))
    return {field.name: field.default for field in fields}


def refusals(config: Any) -> list[str]:
    """Each refused setting that is on, and why."""
    return [
        f"{cause} ({name}={value!r})"
        for name, cause in REFUSED.items()
        if (value := getattr(config, name, None)) and value != _OFF.get(name)
    ]


def unknown(config: Any) -> list[str]:
    """The settings of a later release that are off their defaults."""
    return [
        name
        for name, default in defaults().items()
        if kind_of(name) is None
        and default is not dataclasses.MISSING
        and getattr(config, name, default) != default
    ]
