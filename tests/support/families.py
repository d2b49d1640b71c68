"""Small random models of families whose layers engines fuse, name or quantize in their own way."""

import pytest
import torch
import transformers

_TEXT = {
    "vocab_size": 256, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2,
    "num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.05,
    "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0, "tie_word_embeddings": False,
}  # fmt: skip
_MLA = {
    "q_lora_rank": 32, "kv_lora_rank": 32, "qk_nope_head_dim": 32, "qk_rope_head_dim": 32,
    "v_head_dim": 32,
}  # fmt: skip
_MOE = {"n_routed_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_GROUPS = {"n_group": 1, "topk_group": 1}
_MLPS = {"mlp_layer_types": ["dense", "sparse"]}
_INDEXER = {"index_head_dim": 64, "index_n_heads": 2}
_LINEAR = {"linear_head_dim": 32, "linear_num_heads": 2}
_VISION = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
_VISION |= {"num_hidden_layers": 1}
_DEEPSEEK = _TEXT | _MLA | _MOE | _GROUPS

SETTINGS = {
    "deepseek_v4": _TEXT | _MOE | _INDEXER | {
        "num_key_value_heads": 1, "head_dim": 64, "q_lora_rank": 32, "o_groups": 2,
        "o_lora_rank": 32, "mlp_layer_types": ["moe", "moe"],
        "layer_types": ["heavily_compressed_attention", "compressed_sparse_attention"],
    },
    "glm5_next": {
        "text_config": _DEEPSEEK | _MLPS | _INDEXER | _LINEAR | {
            "qk_rope_head_dim": 0, "layer_types": ["linear_attention", "indexed_attention"],
        },
        "vision_config": {
            "depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2,
            "out_hidden_size": 64, "projection_intermediate_size": 32,
        },
    },
    "glm_moe_dsa": _DEEPSEEK | _MLPS | _INDEXER,
    "hy_v4": _DEEPSEEK | _MLPS | _INDEXER,
    "kimi_k25": {
        "text_config": _DEEPSEEK | {"model_type": "deepseek_v3", "first_k_dense_replace": 1},
        "vision_config": _VISION,
        "projection_hidden_size": 32,
        "tie_word_embeddings": False,
    },
    "kimi_linear": _TEXT | _MLA | _MLPS | _LINEAR | {
        "q_lora_rank": None, "num_experts": 2, "num_experts_per_token": 2,
        "moe_intermediate_size": 32, "layer_types": ["linear_attention", "full_attention"],
    },
    "minimax_m3_vl": {
        "text_config": _TEXT | {
            "head_dim": 32, "rotary_dim": 16, "index_head_dim": 32, "index_n_heads": 2,
            "num_local_experts": 2, "num_experts_per_tok": 2, "dense_intermediate_size": 64,
            "shared_intermediate_size": 64, "layer_types": ["full_attention", "minimax_m3_sparse"],
        },
        "vision_config": _VISION,
        "projector_hidden_size": 32,
        "merged_hidden_size": 256,
    },
    "olmo_hybrid": _TEXT | {
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 32, "linear_value_head_dim": 32,
    },
}  # fmt: skip


def family_model(family, dtype=torch.bfloat16):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"Transformers {transformers.__version__} has no {family}")
    config = transformers.AutoConfig.for_model(family, **SETTINGS[family])
    multimodal = "vision_config" in SETTINGS[family]
    kind = (
        transformers.AutoModelForImageTextToText
        if multimodal
        else transformers.AutoModelForCausalLM
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return kind.from_config(config, dtype=dtype).eval()
