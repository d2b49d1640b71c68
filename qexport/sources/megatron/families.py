"""The model families that qexport exports from Megatron without a bridge, one record each."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from qexport.sources.megatron import names
from qexport.sources.megatron.names import PredictionLayers, Table


@dataclass(frozen=True)
class Family:
    """Settings are those of `qexport.sources.megatron.settings`.

    Attributes:
        fields: The setting that each field of its config gives, beyond those of `FIELDS`.
        fixed: The settings that its class has no field for, where they differ from Llama's.
        windows: Whether `sliding_window` holds for all layers, or by `layer_types`.
        sparse: Which layers have experts: all, those after `first_k_dense_replace`, or those that
            `decoder_sparse_step` and `mlp_only_layers` leave.
        partial_rope: Whether it can rotate only a part of each head.
        computes_as: The model type of Transformers' that does the same, if it lacks this one.
    """

    architecture: str
    fields: Mapping[str, str] = field(default_factory=dict)
    fixed: Mapping[str, Any] = field(default_factory=dict)
    layer: Table = field(default_factory=lambda: names.LAYER)
    mtp: PredictionLayers | None = None
    windows: Literal["all", "by type"] | None = None
    sparse: Literal["all", "after dense", "by step"] | None = None
    partial_rope: bool = False
    computes_as: str | None = None


FIELDS = {
    "num_hidden_layers": "num_layers",
    "hidden_size": "hidden_size",
    "intermediate_size": "ffn_hidden_size",
    "num_attention_heads": "num_attention_heads",
    "num_key_value_heads": "num_query_groups",
    "head_dim": "kv_channels",
    "rms_norm_eps": "layernorm_epsilon",
    "hidden_act": "activation_func",
}
_QKV_BIAS = {"attention_bias": "add_qkv_bias"}
_EXPERTS = {
    "moe_intermediate_size": "moe_ffn_hidden_size",
    "num_experts_per_tok": "moe_router_topk",
    "norm_topk_prob": "norm_topk_prob",
}
_QWEN_EXPERTS = _EXPERTS | {"num_experts": "num_moe_experts"}
_DEEPSEEK_EXPERTS = _EXPERTS | {
    "n_routed_experts": "num_moe_experts",
    "n_shared_experts": "n_shared_experts",
    "n_group": "moe_router_num_groups",
    "topk_group": "moe_router_group_topk",
    "routed_scaling_factor": "moe_router_topk_scaling_factor",
}
_DEEPSEEK_ROUTER = {"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True}
_DEEPSEEK_MTP = PredictionLayers(
    "model.layers.{layer}",
    names.renamed(
        enorm="enorm", hnorm="hnorm", eh_proj="eh_proj", final_layernorm="shared_head.norm"
    ),
    copies={names.EMBEDDING: "embed_tokens", names.HEAD: "shared_head.head"},
)

# A model without a config gets the first that computes what it does.
FAMILIES = {
    "llama": Family("LlamaForCausalLM", _QKV_BIAS | {"mlp_bias": "add_bias_linear"}),
    "mistral": Family("MistralForCausalLM", windows="all"),
    "qwen2": Family("Qwen2ForCausalLM", fixed={"add_qkv_bias": True}, windows="by type"),
    "qwen3": Family("Qwen3ForCausalLM", fixed={"qk_layernorm": True}, windows="by type"),
    "mixtral": Family(
        "MixtralForCausalLM",
        {
            "num_local_experts": "num_moe_experts",
            "num_experts_per_tok": "moe_router_topk",
            "intermediate_size": "moe_ffn_hidden_size",
        },
        layer={
            **names.LAYER,
            **names.renamed(**{"mlp.router": "block_sparse_moe.gate"}),
            **names.mlp("mlp.experts", "block_sparse_moe.experts.{}", "w1 w3 w2"),
        },
        windows="all",
        sparse="all",
    ),
    "qwen2_moe": Family(
        "Qwen2MoeForCausalLM",
        _QWEN_EXPERTS
        | {
            "qkv_bias": "add_qkv_bias",
            "shared_expert_intermediate_size": "moe_shared_expert_intermediate_size",
        },
        {"moe_shared_expert_gate": True},
        layer={
            **names.LAYER,
            **names.mlp("mlp.shared_experts", "mlp.shared_expert"),
            **names.renamed(**{"mlp.shared_experts": "mlp.shared_expert_gate"}),
        },
        windows="by type",
        sparse="by step",
    ),
    "qwen3_moe": Family(
        "Qwen3MoeForCausalLM",
        _QWEN_EXPERTS,
        {"qk_layernorm": True},
        windows="all",
        sparse="by step",
    ),
    "glm4_moe": Family(
        "Glm4MoeForCausalLM",
        _DEEPSEEK_EXPERTS | _QKV_BIAS | {"use_qk_norm": "qk_layernorm"},
        _DEEPSEEK_ROUTER,
        mtp=_DEEPSEEK_MTP,
        sparse="after dense",
        partial_rope=True,
    ),
    "deepseek_v3": Family(
        "DeepseekV3ForCausalLM",
        _DEEPSEEK_EXPERTS
        | {
            "q_lora_rank": "q_lora_rank",
            "kv_lora_rank": "kv_lora_rank",
            "qk_nope_head_dim": "qk_head_dim",
            "qk_rope_head_dim": "qk_pos_emb_head_dim",
            "v_head_dim": "v_head_dim",
        },
        _DEEPSEEK_ROUTER | {"multi_latent_attention": True, "qk_layernorm": True},
        layer=names.LATENT_LAYER,
        mtp=_DEEPSEEK_MTP,
        sparse="after dense",
    ),
    "mimo": Family(
        "MiMoForCausalLM",
        fixed={"add_qkv_bias": True},
        mtp=PredictionLayers(
            "model.mtp_layers.{index}",
            names.renamed(
                enorm="token_layernorm",
                hnorm="hidden_layernorm",
                eh_proj="input_proj",
                final_layernorm="final_layernorm",
            ),
            hidden_first=True,
        ),
        windows="by type",
        computes_as="qwen2",
    ),
}
