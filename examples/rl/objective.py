"""GRPO with one optimizer step per batch."""

import torch
from torch import Tensor

import qexport

# The usual cap on the weight that corrects for an engine that differs from the trainer.
LARGEST_RATIO = 2.0


def advantages(rewards: Tensor) -> Tensor:
    """Each reward against the others of its prompt. rewards: [prompts, samples]."""
    centred = rewards - rewards.mean(dim=1, keepdim=True)
    return (centred / (rewards.std(dim=1, keepdim=True) + 1e-4)).flatten()


def logprobs(model, rollouts: qexport.Rollouts) -> Tensor:
    """A Transformers model's log-probs. Short completions often coincide, and then run once."""
    inputs, copies = rollouts.inputs.unique(dim=0, return_inverse=True)
    logits = model(inputs, logits_to_keep=rollouts.width, use_cache=False).logits
    return rollouts.score(logits[copies])


def loss(logprobs: Tensor, rollouts: qexport.Rollouts, advantages: Tensor) -> Tensor:
    """The policy gradient. `ratio` is 1 when the engine serves what the trainer trained."""
    ratio = (logprobs.detach() - rollouts.logprobs).exp().clamp(max=LARGEST_RATIO)
    return -(ratio * advantages[:, None] * logprobs).sum(dim=1).mean()


def optimizer(model, lr: float) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), lr=lr, weight_decay=0.0, fused=True)
