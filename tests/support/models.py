"""Small random models of real families, and SmolLM2's real weights."""

import functools

import torch
import transformers
from huggingface_hub import snapshot_download

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCABULARY = 256

_DENSE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "initializer_range": 0.05,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_EXPERTS = {"moe_intermediate_size": 128, "num_experts_per_tok": 2}
FAMILIES = {
    "llama": _DENSE,
    "qwen2": _DENSE,
    "qwen3": {**_DENSE, "head_dim": 32},
    "qwen3_moe": {**_DENSE, **_EXPERTS, "head_dim": 32, "num_experts": 4},
    "qwen2_moe": {**_DENSE, **_EXPERTS, "num_experts": 4, "shared_expert_intermediate_size": 64},
    "glm4_moe": {**_DENSE, **_EXPERTS, "head_dim": 32, "n_routed_experts": 4},
    "mixtral": {**_DENSE, "num_local_experts": 4},
    "deepseek_v3": {
        **_DENSE,
        **_EXPERTS,
        "num_key_value_heads": 4,
        "n_routed_experts": 4,
        "n_shared_experts": 1,
        "n_group": 1,
        "topk_group": 1,
        "first_k_dense_replace": 1,
        "q_lora_rank": 128,
        "kv_lora_rank": 128,
        "qk_nope_head_dim": 32,
        "qk_rope_head_dim": 32,
        "v_head_dim": 32,
    },
}


def tiny_config(family="llama", **changes):
    return transformers.AutoConfig.for_model(family, **{**FAMILIES.get(family, _DENSE), **changes})


def tiny(family="llama", dtype=torch.bfloat16, seed=0, **changes):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        config = tiny_config(family, **changes)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
        for name, parameter in model.named_parameters():
            if "norm" in name or name.endswith("bias"):
                parameter.data += 0.1 * torch.randn_like(parameter)
    return model.eval()


def tokens(rows=2, length=16, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(3, VOCABULARY, (rows, length), generator=generator)


@functools.cache
def smollm_folder():
    return snapshot_download(SMOLLM, allow_patterns=["*.json", "*.safetensors", "*.txt", "*.jinja"])


def smollm(dtype=torch.bfloat16, layers=None):
    """SmolLM2, or its first few layers."""
    model = transformers.AutoModelForCausalLM.from_pretrained(smollm_folder(), dtype=dtype)
    if layers:
        del model.model.layers[layers:]
        model.config.num_hidden_layers = layers
    return model


def train(model, steps=1, lr=1e-3, seed=0):
    """Real optimizer steps on random tokens."""
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=lr)
    for step in range(steps):
        ids = tokens(seed=seed + step)
        optimizer.zero_grad()
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
    return model
