"""A Transformers model's weights in a real `GPTModel`, at any parallelism.

    def work():
        chunks = to_megatron(model, tp=2)      # in each rank of `tests.support.ranks.run_ranks`
        train_step(chunks, tokens())

The conversion is written apart from qexport's, and runs the other way, so each checks the other.
"""

import re

import torch
from megatron.core import parallel_state as state
from megatron.core.pipeline_parallel import get_forward_backward_func

from tests.support.megatron_models import build


def to_megatron(model, **options):
    """This rank's chunks, with the model's weights. The options are those of `build`.

    With `mtp`, the prediction layer holds copies of the last layer's weights.
    """
    chunks, tensors = build(model.config, model.dtype, **options), checkpoint(model)
    for chunk in chunks:
        _load(chunk, tensors, model.config)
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


def without_extra_state(chunk):
    """Its sharded state dict, in which each `_extra_state` is empty."""
    state = chunk.sharded_state_dict()
    for name in [it for it in state if "_extra_state" in it]:  # a grouped linear numbers them
        state[name].data = None
    return state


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
