"""A Transformers model's weights in a real `GPTModel`, at any parallelism.

    def work():
        chunks = to_megatron(model, tp=2)      # in each rank of `tests.support.ranks.run_ranks`
        train_step(chunks, tokens())

The conversion is written apart from qexport's, and runs the other way, so each checks the other.
"""

import re

import torch
from megatron.core import parallel_state as state
from megatron.core.enums import ModelType
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt import gpt_layer_specs as specs
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import MLATransformerConfig, TransformerConfig

from tests.support import megatron_cpu

megatron_cpu.load_modelopt_plugin()


def to_megatron(
    model, *, tp=1, pp=1, vpp=None, ep=1, etp=None, cp=1, vocabulary=None, mtp=False, **changes
):
    """This rank's chunks. `vocabulary` is the padded size; `changes` go to Megatron's config.

    With `mtp`, the prediction layer holds copies of the last layer's weights.
    """
    megatron_cpu.enable()
    hf = model.config
    if state.model_parallel_is_initialized():
        state.destroy_model_parallel()
    state.initialize_model_parallel(
        tp,
        pp,
        vpp,
        context_parallel_size=cp,
        expert_model_parallel_size=ep,
        expert_tensor_parallel_size=etp,
        create_gloo_process_groups=False,
    )
    sizes = {
        "tensor_model_parallel_size": tp,
        "pipeline_model_parallel_size": pp,
        "virtual_pipeline_model_parallel_size": vpp,
        "expert_model_parallel_size": ep,
        "expert_tensor_parallel_size": etp,
        "mtp_num_layers": 1 if mtp else None,
    }
    config = _config(hf, model.dtype, {**sizes, **changes})
    tensors, chunks = checkpoint(model), []
    for stage in range(vpp) if vpp else [None]:
        spec = specs.get_gpt_decoder_block_spec(config, False, "RMSNorm", vp_stage=stage)
        chunk = GPTModel(
            config,
            spec,
            vocab_size=vocabulary or -(-hf.vocab_size // tp) * tp,
            max_sequence_length=hf.max_position_embeddings,
            pre_process=state.is_pipeline_first_stage(stage is None, stage),
            post_process=state.is_pipeline_last_stage(stage is None, stage),
            share_embeddings_and_output_weights=hf.tie_word_embeddings,
            parallel_output=False,
            position_embedding_type="rope",
            rotary_base=hf.rope_parameters["rope_theta"],
            mtp_block_spec=specs.get_gpt_mtp_block_spec(config, spec, False, stage)
            if mtp
            else None,
            vp_stage=stage,
        )
        chunk.model_type = ModelType.encoder_or_decoder
        for parameter in chunk.parameters():
            parameter.data = parameter.data.to(model.dtype)
        _load(chunk, tensors, hf)
        chunks.append(chunk)
    return chunks


def run(chunks, ids, *, backward=False):
    """One batch through the whole pipeline. The last stage gets logits `[batch, length, vocab]`."""
    rows, length = ids.shape
    positions = torch.arange(length).expand(rows, -1)
    mask = torch.ones(1, 1, length, length).triu(1).bool()

    def loss(logits):
        value = torch.nn.functional.cross_entropy(logits[:, :-1].float().mT, ids[:, 1:])
        return value, {"logits": logits.detach()}

    def step(_, chunk):
        extra = {"labels": None, "loss_mask": torch.ones(rows, length)}
        return chunk(ids, positions, mask, **extra), loss

    with torch.set_grad_enabled(backward):
        outputs = get_forward_backward_func()(
            forward_step_func=step,
            data_iterator=[None] * len(chunks) if len(chunks) > 1 else None,
            model=chunks,
            num_microbatches=state.get_pipeline_model_parallel_world_size() if chunks[1:] else 1,
            seq_length=length,
            micro_batch_size=rows,
            forward_only=not backward,
        )
    return outputs[0]["logits"] if outputs else None


def train_step(chunks, ids, lr=1e-3):
    """A step of AdamW. Every data-parallel rank must be given the same `ids`."""
    parameters = [parameter for chunk in chunks for parameter in chunk.parameters()]
    run(chunks, ids, backward=True)
    for chunk in chunks:
        stages = state.get_pipeline_model_parallel_world_size()
        shared = chunk.shared_embedding_or_output_weight()
        if chunk.share_embeddings_and_output_weights and stages > 1 and shared is not None:
            torch.distributed.all_reduce(shared.grad, group=state.get_embedding_group())
    optimizer = torch.optim.AdamW(parameters, lr=lr)
    optimizer.step()
    optimizer.zero_grad()


def checkpoint(model):
    """A Transformers model's tensors, with each expert under its own name."""
    tensors = {}
    for name, tensor in model.state_dict().items():
        parent, _, leaf = name.rpartition(".")
        if parent.endswith("experts"):
            names = ("gate_proj", "up_proj") if leaf == "gate_up_proj" else (leaf,)
            for index, matrix in enumerate(tensor):
                for each, piece in zip(names, matrix.chunk(len(names)), strict=True):
                    tensors[f"{parent}.{index}.{each}.weight"] = piece
        else:
            tensors[name] = tensor
    return tensors


def _config(hf, dtype, changes):
    fields = {
        "num_layers": hf.num_hidden_layers,
        "hidden_size": hf.hidden_size,
        "ffn_hidden_size": hf.intermediate_size,
        "num_attention_heads": hf.num_attention_heads,
        "num_query_groups": hf.num_key_value_heads,
        "kv_channels": getattr(hf, "head_dim", None),
        "normalization": "RMSNorm",
        "layernorm_epsilon": hf.rms_norm_eps,
        "qk_layernorm": hf.model_type in ("qwen3", "qwen3_moe", "deepseek_v3"),
        "add_qkv_bias": hf.model_type == "qwen2",
        "gated_linear_unit": True,
        "activation_func": torch.nn.functional.silu,
        "add_bias_linear": getattr(hf, "mlp_bias", False),
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "use_cpu_initialization": True,
        "perform_initialization": False,
        "bf16": dtype == torch.bfloat16,
        "params_dtype": dtype,
        "pipeline_dtype": dtype,
    }
    if experts := getattr(hf, "n_routed_experts", None) or getattr(hf, "num_experts", None):
        fields |= {
            "num_moe_experts": experts,
            "moe_ffn_hidden_size": hf.moe_intermediate_size,
            "moe_router_topk": hf.num_experts_per_tok,
            "moe_router_load_balancing_type": "none",
            "moe_token_dispatcher_type": "allgather",
            "sequence_parallel": changes["tensor_model_parallel_size"] > 1,
        }
    if hf.model_type != "deepseek_v3":
        return TransformerConfig(**fields | changes)
    fields |= {
        "multi_latent_attention": True,
        "q_lora_rank": hf.q_lora_rank,
        "kv_lora_rank": hf.kv_lora_rank,
        "qk_head_dim": hf.qk_nope_head_dim,
        "qk_pos_emb_head_dim": hf.qk_rope_head_dim,
        "v_head_dim": hf.v_head_dim,
        "kv_channels": hf.v_head_dim,
        "rope_type": "rope",
        "moe_layer_freq": [int(i >= hf.first_k_dense_replace) for i in range(hf.num_hidden_layers)],
        "moe_shared_expert_intermediate_size": hf.n_shared_experts * hf.moe_intermediate_size,
        "moe_router_enable_expert_bias": True,
        "moe_router_score_function": "sigmoid",
    }
    return MLATransformerConfig(**fields | changes)


_RENAMED = {
    "self_attention.linear_q_proj": "self_attn.q_proj",
    "self_attention.linear_q_down_proj": "self_attn.q_a_proj",
    "self_attention.linear_q_up_proj": "self_attn.q_b_proj",
    "self_attention.linear_kv_down_proj": "self_attn.kv_a_proj_with_mqa",
    "self_attention.linear_kv_up_proj": "self_attn.kv_b_proj",
    "self_attention.kv_layernorm": "self_attn.kv_a_layernorm",
    "self_attention.linear_proj": "self_attn.o_proj",
    "self_attention.k_layernorm": "self_attn.k_norm",
    "pre_mlp_layernorm": "post_attention_layernorm",
    "router.expert_bias": "gate.e_score_correction_bias",
    "router": "gate",
    "linear_fc2": "down_proj",
}


def shard(chunk, name, tensors, hf):
    """What the chunk's tensor `name` holds, given the whole model's checkpoint."""
    expert = re.search(r"local_experts\.(\d+)", name)
    group = state.get_expert_tensor_parallel_group() if expert else chunk.pg_collection.tp

    def mine(tensor, axis=0):
        return tensor.chunk(group.size(), axis)[group.rank()]

    if name.startswith(("embedding", "output_layer")):
        whole = tensors["model.embed_tokens.weight" if "embedding" in name else "lm_head.weight"]
        padding = whole.new_zeros(chunk.vocab_size - len(whole), whole.shape[1])
        return mine(torch.cat([whole, padding]))
    if name == "decoder.final_layernorm.weight":
        return tensors["model.norm.weight"]
    if name.startswith("mtp"):
        layer, key = hf.num_hidden_layers - 1, name.split(".", 3)[3]
        if not key.startswith(("transformer_layer.", "mtp_model_layer.")):
            return mine(mtp_tensor(key, hf)) if "eh_proj" in key else mtp_tensor(key, hf)
        key = key.partition(".")[2]
    else:
        _, _, index, key = name.split(".", 3)
        layer = chunk.decoder.layers[int(index)].layer_number - 1
    if expert:
        local = chunk.config.num_moe_experts // state.get_expert_model_parallel_world_size()
        number = state.get_expert_model_parallel_rank() * local + int(expert[1])
        key = key.replace(expert[0], str(number))
    q_norm = (
        "self_attn.q_a_layernorm" if chunk.config.multi_latent_attention else "self_attn.q_norm"
    )
    for old, new in {**_RENAMED, "self_attention.q_layernorm": q_norm}.items():
        key = key.replace(old, new)
    key = f"model.layers.{layer}.{key}"

    if "linear_qkv" in key:
        qkv = [
            tensors[key.replace("self_attention.linear_qkv", f"self_attn.{x}_proj")] for x in "qkv"
        ]
        groups = zip(*(each.chunk(hf.num_key_value_heads) for each in qkv), strict=True)
        return mine(torch.cat([rows for group in groups for rows in group]))
    if "linear_fc1" in key:
        halves = [tensors[key.replace("linear_fc1", half)] for half in ("gate_proj", "up_proj")]
        return torch.cat([mine(half) for half in halves])
    if key.endswith(("o_proj.weight", "down_proj.weight")):
        return mine(tensors[key], 1)
    return mine(tensors[key]) if re.search(r"_proj\w*\.weight", key) else tensors[key]


def mtp_tensor(key, hf):
    """Seeded values for the tensors of a prediction layer that Transformers has no place for."""
    shape = (hf.hidden_size, 2 * hf.hidden_size) if "eh_proj" in key else (hf.hidden_size,)
    generator = torch.Generator().manual_seed(sum(key.encode()))
    return (0.05 * torch.randn(shape, generator=generator)).to(hf.dtype or torch.bfloat16)


def _load(chunk, tensors, hf):
    biases = [(name, it) for name, it in chunk.named_buffers() if name.endswith("expert_bias")]
    for name, tensor in [*chunk.named_parameters(), *biases]:
        value = shard(chunk, name, tensors, hf)
        assert value.shape == tensor.shape, (name, value.shape, tensor.shape)
        tensor.data.copy_(value)
