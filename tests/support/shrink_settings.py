"""The sizes of a shrunk model by the names of its settings, and what some families need besides."""


def _named(sizes):
    return {name: size for size, names in sizes.items() for name in names.split()}


# Layers are 128 wide where they can be, so that every format's blocks divide them.
SIZES = _named({
    1: "n_group topk_group n_groups first_k_dense_replace",
    2: """num_attention_heads n_head num_key_value_heads num_kv_heads num_experts_per_tok moe_k
        num_experts_per_token moe_topk index_n_heads linear_num_heads linear_num_key_heads
        linear_num_value_heads swa_num_attention_heads swa_num_key_value_heads o_groups
        num_sliding_attention_heads zero_expert_num""",
    4: """num_experts num_local_experts n_routed_experts moe_num_experts mamba_n_heads
        mamba_num_heads num_heads""",
    16: "mamba_d_state ssm_state_size state_size chunk_size mamba_chunk_size",
    32: "qk_rope_head_dim qk_nope_head_dim rotary_dim",
    64: """head_dim v_head_dim qk_head_dim index_head_dim linear_head_dim linear_key_head_dim
        linear_value_head_dim swa_head_dim global_head_dim mamba_d_head mamba_head_dim""",
    128: """hidden_size n_embd word_embed_proj_dim moe_intermediate_size q_lora_rank kv_lora_rank
        o_lora_rank shared_expert_intermediate_size shared_experts_intermediate_size
        shared_intermediate_size moe_shared_expert_intermediate_size share_expert_dim
        expert_ffn_hidden_size moe_hidden_size hidden_size_per_layer_input projector_hidden_size
        projection_dim projection_hidden_size vision_hidden_size out_hidden_size ple_embed_dim
        router_hidden_size hc_lowrank""",
    256: """intermediate_size intermediate_size_mlp dense_intermediate_size ffn_dim ffn_hidden_size
        alignment_intermediate_size mamba_d_ssm""",
    384: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    512: "max_position_embeddings original_max_position_embeddings merged_hidden_size",
})  # fmt: skip
TOWER_SIZES = _named({
    1: "encoder_layers conf_num_hidden_layers",
    2: """num_attention_heads num_heads num_key_value_heads encoder_attention_heads
        conf_num_attention_heads""",
    4: "num_local_experts",
    32: "downsample_hidden_size base_channels",
    64: "head_dim",
    128: """hidden_size embed_dim d_model intermediate_size moe_intermediate_size encoder_ffn_dim
        encoder_hidden_size out_hidden_size text_hidden_size output_dim projection_dim
        projection_hidden_dim projection_intermediate_size projector_input_dim projector_output_dim
        vision_output_dim adapter_in_dim adapter_input_size adapter_out_dim codebook_size
        position_embedding_size mm_embed_dim output_proj_dims""",
})  # fmt: skip


def _text(settings, **others):
    return {"text_config": settings, **others}


def _mrope(*sections):
    return {"rope_parameters": {"mrope_section": list(sections)}}


_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_HEADS = {"head_dim": 64}
_MROPE = _text(_mrope(8, 12, 12))
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_DOTS3 = {"head_dim": 64, "swa_num_attention_heads": 2, "swa_num_key_value_heads": 2}
_DOTS3 |= {"swa_kv_lora_rank": 128, "swa_q_lora_rank": 128, "swa_qk_nope_head_dim": 32}
_DOTS3 |= {"swa_qk_rope_head_dim": 32, "swa_head_dim": 64, "swa_v_head_dim": 64}
_GEMMA3N = {"intermediate_size": 256, "activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0]}
_GEMMA3N |= {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
_GEMMA3N |= {"num_kv_shared_layers": 2}
_GEMMA4 = {"global_head_dim": 128}
_GEMMA4_MOE = _GEMMA4 | {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 128}
_QWEN4 = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 64, "indexer_budget": 8}
_QWEN4 |= {"indexer_compress_ratio": 2, "ple_layer_ids": [1], "ngram_vocab_size_base": 64}
_QWEN4 |= {"split_ngram_parts": 2, "eos_token_id": 2, "number_of_conv_states": ...}

# Merged into the shrunk config. "from" has the arguments of the config that is shrunk.
OWN = {
    "bailing_hybrid": {
        "num_expert_group": 1, "expert_swiglu_limit_list": ...,
        "share_expert_swiglu_limit_list": ...,
    },
    "blip-2": {"image_token_index": 383},
    "cohere_compass": _text({"rope_parameters": {
        "full_attention": _ROPE | {"mrope_section": [12, 10, 10]},
    }}),
    "cosmos3_edge": _MROPE,
    "deepseek_ocr2": _text({"mlp_layer_types": ["dense", "sparse"], "num_experts_per_tok": 2}),
    "deepseek_v2": {"num_experts_per_tok": 2, "first_k_dense_replace": 1},
    "diffusion_gemma": _text(_GEMMA4_MOE),
    "dory": {
        "num_hidden_layers": 6, "n_input_layers": 2, "n_recurrent_layers": 2, "n_output_layers": 2,
        "layer_types": ["sliding_attention", "mlp"] + ["full_attention", "mlp"] * 2,
    },
    "dots3_note": _text(_DOTS3),
    "dots3_note_text": _DOTS3,
    "emu3": {
        "vocabulary_map": {"<image>": 383, "<|extra_200|>": 382},
        "vq_config": {"channel_multiplier": [1, 4], "num_res_blocks": 1, "attn_resolutions": [1]},
    },
    "ernie4_5_vl_moe": _text(_mrope(12, 12, 8) | {"moe_intermediate_size": [128, 128]}),
    "gemma3n": _text(_GEMMA3N),
    "gemma3n_text": _GEMMA3N,
    "gemma4": _text(_GEMMA4_MOE | {"enable_moe_block": True}) | {"from": {"vision_config": {}}},
    "gemma4_text": _GEMMA4,
    "gemma4_unified": _text(_GEMMA4) | {"from": {"vision_config": {}}},
    "glm4v": _MROPE,
    "glm4v_moe": _text(_mrope(4, 6, 6)),
    "glmga": _MROPE,
    "granite4_vision": {
        "downsample_rate": "1/7", "deepstack_layer_map": [[-1, 0]], "spatial_target_layers": [1],
    },
    "granitemoehybrid": _HYBRID,
    "hrm_text": {"num_layers_per_stack": 1, "num_hidden_layers": 8},
    "hunyuan_v1_dense": _HEADS,
    "hunyuan_v1_moe": _HEADS,
    "hunyuan_vl": _text(_HEADS | _mrope(8, 8, 8, 8)),
    "hy_v4_vl": _text(_mrope(6, 5, 5)),
    "inkling_mm_model": {"vision_config": {"n_layers": 2, "patch_size": 4}},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "mimo_v2_flash": {"num_key_value_heads": 1, "head_dim": 192},
    "molmo2": {"adapter_config": {"vision_feature_layer": [0]}},
    "muse_spark": {"audio_config": {
        "patch_sizes": [16], "hidden_sizes": [128], "depths": [1],
    }},
    "nemotron": {"num_key_value_heads": 2},
    "ovis2_5": {"vision_config": {"vocab_size": 128}},
    "paddleocr_vl": _MROPE,
    "qwen2_5_omni_thinker": _MROPE,
    "qwen2_5_vl": _MROPE,
    "qwen2_vl": _MROPE,
    "qwen4_exp": _text(_QWEN4),
    "qwen4_exp_text": _QWEN4,
    "step3p7": _text({"sliding_window": 8}),
    "zamba2": dict.fromkeys((
        "attention_hidden_size", "attention_head_dim", "mamba_headdim", "kv_channels",
        "num_query_groups", "hybrid_layer_ids",
    ), ...),
    "zaya": {"num_experts_per_tok": 1},
}  # fmt: skip

# Transformers cannot load the names that it converts these to.
SAVED_AS_BUILT = {"shieldgemma2"}
