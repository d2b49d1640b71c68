"""Megatron-Core 0.16 to 0.21."""

from typing import Any

from torch import Tensor

from qexport.compat.releases import release

MTP_LAYER = r"(?:transformer_layer|mtp_model_layer)\."
"""A pattern for the decoder layer inside a prediction layer, which 0.17 renamed."""

_INTERLEAVED = "its gate and up projections alternate in blocks"
_PACKED = "Transformer Engine keeps its experts' tensors in one"
_RESHARDED = "its weights are sharded beyond tensor parallelism"
_CLAMPED = "its activation function is clamped"
_UNSUPPORTED = {
    "layernorm_zero_centered_gamma": "its norms store their weight minus one",
    "attention_output_gate": "its attention has an output gate",
    "rotary_interleaved": "its rotary embedding pairs other dimensions than Transformers does",
    "fp8_param": "Transformer Engine keeps its weights in FP8",
    "fp4_param": "Transformer Engine keeps its weights in FP4",
    # From 0.17.
    "mla_down_proj_fusion": "its attention fuses two projections into linear_qkv_down_proj",
    "use_mup": "it scales its embeddings, attention and logits",
    # From 0.18.
    "moe_mlp_glu_interleave_size": _INTERLEAVED,
    "moe_single_grouped_weight": _PACKED,
    "moe_single_grouped_bias": _PACKED,
    # From 0.19.
    "moe_shared_expert_glu_interleave_size": _INTERLEAVED,
    "gtp_weight_remat_size": _RESHARDED,
    "expert_gtp_weight_remat_size": _RESHARDED,
    # From 0.20.
    "activation_func_tanh_clamp_scale": _CLAMPED,
    "activation_func_tanh_clamp_scale_linear": _CLAMPED,
    "moe_shortcut_connection": "its experts read the layer before",
    "moe_megakernel_backend": "a fused kernel runs its experts, past their quantizers",
    "moe_num_hash_layers": "it routes tokens by their ids",
    "enable_mhc_connections": "it has several residual streams",
    "wide_residual": "it has several residual streams",
}
_OFF = {"gtp_weight_remat_size": 1, "expert_gtp_weight_remat_size": 1}


def unsupported_settings(config: Any) -> list[str]:
    """Each setting under which the weights mean something else than in a checkpoint, and why."""
    return [
        f"{cause} ({name}={value!r})"
        for name, cause in _UNSUPPORTED.items()
        if (value := getattr(config, name, None)) and value != _OFF.get(name)
    ]


def context_parallel_share(batch: dict[str, Tensor], group: Any) -> dict[str, Tensor]:
    """This rank's part of each sequence."""
    from megatron.core.utils import get_batch_on_this_cp_rank

    if release("megatron.core") < (0, 18):
        return get_batch_on_this_cp_rank(batch, cp_group=group)
    # `False`: the group is the same for every batch. By position, since 0.21 renamed it.
    return get_batch_on_this_cp_rank(batch, False, cp_group=group)
