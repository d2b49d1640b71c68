"""The checkpoint's names for Megatron's modules, local or from Transformer Engine."""

from typing import Literal, NamedTuple

FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "deepseek_v3")

Fusion = Literal["none", "qkv", "gated", "vocabulary"]


class CheckpointModules(NamedTuple):
    """The checkpoint's modules that one of Megatron's holds.

    Attributes:
        norm: The norm that Transformer Engine fuses into it, as `layer_norm_weight`.
    """

    modules: tuple[str, ...]
    fusion: Fusion = "none"
    norm: str | None = None

    def under(self, prefix: str) -> "CheckpointModules":
        modules = tuple(f"{prefix}.{module}" for module in self.modules)
        return CheckpointModules(modules, self.fusion, self.norm and f"{prefix}.{self.norm}")


def _one(module: str, norm: str | None = None) -> CheckpointModules:
    return CheckpointModules((module,), norm=norm)


def _gated(prefix: str, norm: str | None = None) -> CheckpointModules:
    return CheckpointModules((f"{prefix}gate_proj", f"{prefix}up_proj"), "gated", norm)


EMBEDDING, HEAD = "model.embed_tokens", "lm_head"

MODEL = {
    "embedding.word_embeddings": CheckpointModules((EMBEDDING,), "vocabulary"),
    "decoder.final_layernorm": _one("model.norm"),
    "output_layer": CheckpointModules((HEAD,), "vocabulary"),
}
LAYER = {
    "input_layernorm": _one("input_layernorm"),
    "self_attention.linear_qkv": CheckpointModules(
        tuple(f"self_attn.{x}_proj" for x in "qkv"), "qkv", "input_layernorm"
    ),
    "self_attention.q_layernorm": _one("self_attn.q_norm"),
    "self_attention.k_layernorm": _one("self_attn.k_norm"),
    "self_attention.core_attention": _one("self_attn"),
    "self_attention.linear_proj": _one("self_attn.o_proj"),
    "pre_mlp_layernorm": _one("post_attention_layernorm"),
    "mlp.linear_fc1": _gated("mlp.", "post_attention_layernorm"),
    "mlp.linear_fc2": _one("mlp.down_proj"),
    "mlp.router": _one("mlp.gate"),
    "mlp.shared_experts.linear_fc1": _gated("mlp.shared_experts."),
    "mlp.shared_experts.linear_fc2": _one("mlp.shared_experts.down_proj"),
}
LATENT_LAYER = LAYER | {
    "self_attention.linear_q_proj": _one("self_attn.q_proj"),
    "self_attention.linear_q_down_proj": _one("self_attn.q_a_proj"),
    "self_attention.q_layernorm": _one("self_attn.q_a_layernorm"),
    "self_attention.linear_q_up_proj": _one("self_attn.q_b_proj", "self_attn.q_a_layernorm"),
    "self_attention.linear_kv_down_proj": _one("self_attn.kv_a_proj_with_mqa"),
    "self_attention.kv_layernorm": _one("self_attn.kv_a_layernorm"),
    "self_attention.linear_kv_up_proj": _one("self_attn.kv_b_proj", "self_attn.kv_a_layernorm"),
}
EXPERT = {"linear_fc1": _gated(""), "linear_fc2": _one("down_proj")}
MTP = {
    "enorm": _one("enorm"),
    "hnorm": _one("hnorm"),
    "eh_proj": _one("eh_proj"),
    "final_layernorm": _one("shared_head.norm"),
}
MTP_COPIES = {"embedding.word_embeddings": "embed_tokens", "output_layer": "shared_head.head"}
"""DeepSeek-V3's checkpoint repeats these in each prediction layer."""

TENSORS = {"weight": "weight", "bias": "bias", "expert_bias": "e_score_correction_bias"}
NORM_TENSORS = {"layer_norm_weight": "weight", "layer_norm_bias": "bias"}
