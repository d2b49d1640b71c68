"""Real Megatron-Core models, built from a Transformers config as a trainer's script would.

This is written apart from qexport's families, so each checks the other.
"""

import re
import zlib

import torch
import torch.distributed as dist
from megatron.core import parallel_state as state
from megatron.core.enums import ModelType
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt import gpt_layer_specs as specs
from megatron.core.transformer import MLATransformerConfig, TransformerConfig

from tests.support import megatron_cpu

megatron_cpu.load_modelopt_plugin()
_GROUPS = []


def start(tp=1, pp=1, vpp=None, ep=1, etp=None, cp=1):
    """Make Megatron's groups afresh. Returns the config's settings for them."""
    megatron_cpu.enable()
    if state.model_parallel_is_initialized():
        state.destroy_model_parallel()
    # 0.16 only forgets its groups. Each has threads that poll, and a sweep would make thousands.
    live = dist.distributed_c10d._world.pg_map
    while len(_GROUPS) > 100:  # those of the last few models stay: a test may use several
        if (group := _GROUPS.pop(0)) in live:
            dist.destroy_process_group(group)
    others = set(live)
    sizes = {"expert_model_parallel_size": ep, "expert_tensor_parallel_size": etp}
    state.initialize_model_parallel(
        tp, pp, vpp, context_parallel_size=cp, create_gloo_process_groups=False, **sizes
    )
    _GROUPS.extend(group for group in live if group not in others)
    return sizes | {
        "tensor_model_parallel_size": tp,
        "pipeline_model_parallel_size": pp,
        "virtual_pipeline_model_parallel_size": vpp,
    }


def build(
    hf,
    dtype=torch.float32,
    *,
    vocabulary=None,
    mtp=False,
    te=False,
    hybrid=False,
    arguments=(),
    attributes=(),
    **changes,
):
    """This rank's chunks, with weights that are not initialized.

    Args:
        vocabulary: The padded size.
        te: Use Transformer Engine's modules.
        hybrid: Build a `HybridModel`, which needs them.
        arguments: Further ones for the model's class.
        attributes: Set on the config, which has no field for them.
        changes: The sizes that `start` takes, and the rest for Megatron's config.
    """
    names = ("tp", "pp", "vpp", "ep", "etp", "cp")
    sizes = start(**{name: changes.pop(name) for name in names if name in changes})
    tp, vpp = sizes["tensor_model_parallel_size"], sizes["virtual_pipeline_model_parallel_size"]
    fields = settings(hf, dtype, tp) | sizes | {"mtp_num_layers": 1 if mtp else None} | changes
    fields.setdefault("moe_grouped_gemm", te or hybrid)
    pattern = ""
    if hybrid:
        sparse = fields.pop("moe_layer_freq", [0] * fields["num_layers"])
        pattern = "".join("*E" if it else "*-" for it in sparse)
        fields["num_layers"] = len(pattern)
    kind = MLATransformerConfig if fields.get("multi_latent_attention") else TransformerConfig
    config, chunks = kind(**fields), []
    vars(config).update(attributes)
    for stage in range(vpp) if vpp else [None]:
        given = {
            "vocab_size": vocabulary or -(-hf.vocab_size // tp) * tp,
            "max_sequence_length": hf.max_position_embeddings,
            "pre_process": state.is_pipeline_first_stage(stage is None, stage),
            "post_process": state.is_pipeline_last_stage(stage is None, stage),
            "share_embeddings_and_output_weights": hf.tie_word_embeddings,
            "parallel_output": False,
            "position_embedding_type": "rope",
            "rotary_base": hf.rope_parameters["rope_theta"],
            "rotary_percent": hf.rope_parameters.get("partial_rotary_factor", 1.0),
            "vp_stage": stage,
            **dict(arguments),
        }
        chunk = _hybrid(config, pattern, given) if hybrid else _gpt(config, te, mtp, given)
        chunk.model_type = ModelType.encoder_or_decoder
        for parameter in chunk.parameters():
            parameter.data = parameter.data.to(dtype)
        chunks.append(chunk)
    return chunks


def _gpt(config, te, mtp, given):
    stage, norm = given["vp_stage"], config.normalization
    spec = specs.get_gpt_decoder_block_spec(config, te, norm, config.qk_l2_norm, vp_stage=stage)
    mtp_spec = specs.get_gpt_mtp_block_spec(config, spec, te, stage) if mtp else None
    return GPTModel(config, spec, mtp_block_spec=mtp_spec, **given)


def _hybrid(config, pattern, given):
    from megatron.core.models.hybrid.hybrid_model import HybridModel

    return HybridModel(config, hybrid_layer_pattern=pattern, **given)


def settings(hf, dtype, tp):
    family = hf.model_type
    fields = {
        "num_layers": hf.num_hidden_layers,
        "hidden_size": hf.hidden_size,
        "ffn_hidden_size": hf.intermediate_size,
        "num_attention_heads": hf.num_attention_heads,
        "num_query_groups": hf.num_key_value_heads,
        "kv_channels": getattr(hf, "head_dim", None),
        "normalization": "RMSNorm",
        "layernorm_epsilon": hf.rms_norm_eps,
        "qk_layernorm": family in ("qwen3", "qwen3_moe", "deepseek_v3")
        or getattr(hf, "use_qk_norm", False),
        "add_qkv_bias": family in ("qwen2", "qwen2_moe") or getattr(hf, "attention_bias", False),
        "gated_linear_unit": True,
        "activation_func": torch.nn.functional.silu,
        "add_bias_linear": getattr(hf, "mlp_bias", False),
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "use_cpu_initialization": not torch.cuda.is_available(),
        "perform_initialization": False,
        "bf16": dtype == torch.bfloat16,
        "params_dtype": dtype,
        "pipeline_dtype": dtype,
    }
    if family == "mistral" and hf.sliding_window:
        fields["window_size"] = (hf.sliding_window - 1, 0)
    counts = (
        getattr(hf, it, None) for it in ("n_routed_experts", "num_experts", "num_local_experts")
    )
    if experts := next(filter(None, counts), None):
        dense = getattr(hf, "first_k_dense_replace", 0)
        fields |= {
            "num_moe_experts": experts,
            "moe_layer_freq": [int(i >= dense) for i in range(hf.num_hidden_layers)],
            "moe_ffn_hidden_size": getattr(hf, "moe_intermediate_size", hf.intermediate_size),
            "moe_router_topk": hf.num_experts_per_tok,
            "moe_router_pre_softmax": not getattr(hf, "norm_topk_prob", True),
            "moe_router_load_balancing_type": "none",
            "moe_token_dispatcher_type": "allgather",
            "sequence_parallel": tp > 1,
        }
    if family == "qwen2_moe":
        fields["moe_shared_expert_intermediate_size"] = hf.shared_expert_intermediate_size
        fields["moe_shared_expert_gate"] = True
    if family in ("deepseek_v3", "glm4_moe"):
        fields |= {
            "moe_shared_expert_intermediate_size": hf.n_shared_experts * hf.moe_intermediate_size,
            "moe_router_enable_expert_bias": True,
            "moe_router_score_function": "sigmoid",
            "moe_router_topk_scaling_factor": hf.routed_scaling_factor,
        }
    if family == "deepseek_v3":
        fields |= {
            "multi_latent_attention": True,
            "q_lora_rank": hf.q_lora_rank,
            "kv_lora_rank": hf.kv_lora_rank,
            "qk_head_dim": hf.qk_nope_head_dim,
            "qk_pos_emb_head_dim": hf.qk_rope_head_dim,
            "v_head_dim": hf.v_head_dim,
            "kv_channels": hf.v_head_dim,
            "rope_type": "rope",
        }
    return fields


def randomized(chunks):
    """Give every tensor values of its own, which its replicas on other ranks share."""
    for chunk in chunks:
        biases = [(name, it) for name, it in chunk.named_buffers() if name.endswith("expert_bias")]
        for name, tensor in [*chunk.named_parameters(), *biases]:
            generator = torch.Generator().manual_seed(zlib.crc32(_identity(chunk, name, tensor)))
            values = torch.randn(tensor.shape, generator=generator, device="cpu")
            is_scale = tensor.ndim == 1 and "norm" in name and not name.endswith("bias")
            tensor.data.copy_(1 + 0.2 * values if is_scale else 0.08 * values)
    return chunks


def _identity(chunk, name, tensor):
    owner = chunk.get_submodule(name.rpartition(".")[0])
    if layer := re.match(r"(.*decoder\.layers\.)\d+", name):
        name = name.replace(layer[0], f"{layer[1]}{chunk.get_submodule(layer[0]).layer_number}")
    if name.endswith("output_layer.weight") and chunk.share_embeddings_and_output_weights:
        name = name.replace("output_layer", "embedding.word_embeddings")
    rank, expert = state.get_tensor_model_parallel_rank(), None
    if ".experts." in name:
        # Grouped experts get the values of sequential ones.
        name = re.sub(r"(linear_fc\d)\.(weight|bias)(\d+)$", r"local_experts.\3.\1.\2", name)
        rank, expert = (
            state.get_expert_tensor_parallel_rank(),
            state.get_expert_model_parallel_rank(),
        )
    kinds = " ".join(kind.__name__ for kind in type(owner).__mro__)
    divided = getattr(tensor, "tensor_model_parallel", False)
    if "Parallel" in kinds and "layer_norm" not in name:
        divided = "RowParallel" not in kinds or tensor.ndim == 2
    return f"{name} {expert} {rank if divided else 0}".encode()
