"""GRPO with one optimizer step per batch."""

from argparse import Namespace

import torch
import torch.distributed as dist
from torch import Tensor

import qexport

# The usual cap on the weight that corrects for an engine that differs from the trainer.
LARGEST_RATIO = 2.0


def advantages(rewards: Tensor) -> Tensor:
    """Each reward against the others of its prompt. rewards: [prompts, samples]."""
    centred = rewards - rewards.mean(dim=1, keepdim=True)
    return (centred / (rewards.std(dim=1, keepdim=True) + 1e-4)).flatten()


def loss(logprobs: Tensor, rollouts: qexport.Rollouts, advantages: Tensor) -> Tensor:
    """The policy gradient. `ratio` is 1 when the engine serves what the trainer trained."""
    ratio = (logprobs.detach() - rollouts.logprobs).exp().clamp(max=LARGEST_RATIO)
    return -(ratio * advantages[:, None] * logprobs).sum(dim=1).mean()


def backward(model, batch: qexport.Rollouts, advantages: Tensor, options: Namespace) -> Tensor:
    """The gradient of the batch's loss, a micro-batch at a time. Returns all the log-probs."""
    sharded = dist.is_initialized()
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if sharded else (0, 1)
    # Rows of similar length share a micro-batch, so that little of it is padding.
    ends = (batch.mask * torch.arange(1, batch.width + 1, device=batch.mask.device)).amax(dim=1)
    mine = ends.argsort(stable=True)[rank::ranks]
    widths = ends[mine].tolist()
    logprobs = torch.zeros_like(batch.logprobs)
    in_bf16 = options.dtype == torch.bfloat16 and not sharded  # FSDP casts the weights itself
    for start in range(0, len(mine), options.micro_batch):
        rows = mine[start : start + options.micro_batch]
        part = _part(batch, rows, widths[start + len(rows) - 1])
        with torch.autocast(options.device.type, torch.bfloat16, enabled=in_bf16):
            output = model(input_ids=part.inputs, logits_to_keep=part.width, use_cache=False)
        scores = part.score(output.logits)
        (loss(scores, part, advantages[rows]) * len(rows) / len(mine)).backward()
        logprobs[rows, : part.width] = scores.detach()
    if sharded:
        dist.all_reduce(logprobs)
    return logprobs


def optimizer(model, lr: float) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), lr=lr, weight_decay=0.0, fused=True)


def _part(batch: qexport.Rollouts, rows: Tensor, width: int) -> qexport.Rollouts:
    tokens = batch.tokens[rows, : batch.tokens.shape[1] - batch.width + width]
    mask, logprobs = batch.mask[rows, :width], batch.logprobs[rows, :width]
    return qexport.Rollouts(tokens, mask, logprobs, batch.scoring)
