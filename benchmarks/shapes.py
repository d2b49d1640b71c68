"""Models with random weights and the layer shapes of real ones."""

import torch
import transformers
from transformers.initialization import no_init_weights

import qexport


def dense_8b(layers, device="cpu"):
    """Layers of Qwen3-8B. The vocabulary is small, since embeddings are only copied."""
    config = transformers.Qwen3Config(
        vocab_size=256,
        hidden_size=4096,
        intermediate_size=12288,
        num_hidden_layers=layers,
        num_attention_heads=32,
        num_key_value_heads=8,
        head_dim=128,
    )
    return filled(config, device)


def experts_30b(layers, device="cpu"):
    """Layers of Qwen3-30B-A3B: 128 experts of three 768x2048 matrices, and the attention."""
    config = transformers.Qwen3MoeConfig(
        vocab_size=256,
        hidden_size=2048,
        moe_intermediate_size=768,
        num_experts=128,
        num_hidden_layers=layers,
        num_attention_heads=32,
        num_key_value_heads=4,
        head_dim=128,
    )
    return filled(config, device)


def many_experts(layers=48, width=128, device="cpu"):
    """The 18,867 tensors of Qwen3-30B-A3B, so narrow that their data takes next to no time."""
    config = transformers.Qwen3MoeConfig(
        vocab_size=256,
        hidden_size=width,
        moe_intermediate_size=width,
        num_experts=128,
        num_hidden_layers=layers,
        num_attention_heads=width // 32,
        num_key_value_heads=width // 32,
        head_dim=32,
    )
    return filled(config, device)


def filled(config, device):
    with no_init_weights(), torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    generator = torch.Generator().manual_seed(0)
    noise = (torch.randn(1_000_003, generator=generator) * 0.02).to(device, torch.bfloat16)
    for parameter in model.parameters():
        for chunk in parameter.data.view(-1).split(len(noise)):
            chunk.copy_(noise[: len(chunk)])
        noise = noise.roll(12_345)
    return model.eval()


def quantized(model, recipe):
    tokens = torch.arange(3, 7, device=model.device)[None]
    return qexport.quantize(model, recipe, calibration=[tokens])
