"""Models with LoRA adapters whose B is not zero."""

import peft
import torch

EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]


def with_lora(model, targets="all-linear", **options):
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": targets, **options})
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return stepped(peft.get_peft_model(model, config).eval(), 0)


@torch.no_grad()
def stepped(model, seed):
    """New values for every adapter, as after many optimizer steps."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        if ".lora_" in name:
            parameter.copy_(0.06 * torch.randn(parameter.shape, generator=generator))
    return model
