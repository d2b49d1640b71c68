"""Sampling from a Transformers model through its own `generate`."""

from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel

from qexport.compat.transformers import cache_name
from qexport.engines.distribution import Sampling
from qexport.engines.sampling import Completion, SamplingRequest
from qexport.errors import InputError


@torch.no_grad()
def generate(
    model: PreTrainedModel, prompts: list[list[int]], request: SamplingRequest
) -> list[Completion]:
    """The caller must have the model to itself."""
    known = model.get_input_embeddings().num_embeddings
    if (largest := max(map(max, prompts))) >= known:
        raise InputError(
            f"A prompt has the token {largest}, and the model knows {known}. Use its tokenizer."
        )
    device, longest = model.device, max(map(len, prompts))
    # A repetition penalty counts each token once, so a row is padded with one that it has.
    ids = torch.tensor([row[-1:] * (longest - len(row)) + row for row in prompts], device=device)
    mask = ids.new_tensor([[0] * (longest - len(row)) + [1] * len(row) for row in prompts])
    rows = torch.arange(len(prompts), device=device).repeat_interleave(request.samples)
    cache = _prefill(model, ids, mask, rows) if request.samples > 1 and longest > 1 else {}

    own = model.generation_config
    ends = [] if own.eos_token_id is None else ids.new_tensor(own.eos_token_id).flatten().tolist()
    stops = {*ends, *request.stop_token_ids}
    draw = _Draw(request.sampling, torch.Generator(device).manual_seed(request.seed))
    # `generate` takes whatever a call leaves unset from here, such as the checkpoint's penalty.
    model.generation_config = GenerationConfig(
        max_new_tokens=request.max_tokens, eos_token_id=sorted(stops) or None, pad_token_id=0
    )
    try:
        out = model.generate(
            ids[rows],
            attention_mask=mask[rows],
            logits_processor=[draw],
            use_cache=True,
            synced_gpus=False,  # beside a ZeRO-3 trainer it would wait for the other ranks
            **cache,
        )
    finally:
        model.generation_config = own

    completions = []
    for tokens, logprobs in zip(out[:, longest:].tolist(), draw.logprobs(), strict=True):
        length = next((at + 1 for at, token in enumerate(tokens) if token in stops), len(tokens))
        completions.append(Completion(tokens[:length], logprobs[:length]))
    return completions


def _prefill(model: PreTrainedModel, ids: Tensor, mask: Tensor, rows: Tensor) -> dict[str, Any]:
    """The KV cache of all but the last token. `generate` would compute it for every sample."""
    ids, mask, name = ids[:, :-1], mask[:, :-1], cache_name()
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    out = model(ids, attention_mask=mask, position_ids=positions, use_cache=True, logits_to_keep=1)
    cache = getattr(out, name)
    cache.reorder_cache(rows)
    return {name: cache}


class _Draw:
    """A logits processor that samples, and leaves a greedy `generate` no other choice.

    `generate` itself would draw on the trainer's random state, and its `output_logits` would keep
    the whole vocabulary for every token.
    """

    def __init__(self, sampling: Sampling, generator: torch.Generator) -> None:
        self._sampling, self._generator = sampling, generator
        self._logprobs: list[Tensor] = []

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        drawn = logprobs = (scores.float() / self._sampling.temperature).log_softmax(-1)
        if not self._sampling.only_scales:
            drawn = self._sampling.apply(scores, input_ids).log_softmax(-1)
        # A broken engine still samples, so that its NaN reaches the caller's log-probs.
        token = drawn.exp().nan_to_num(1.0).multinomial(1, generator=self._generator)
        self._logprobs.append(logprobs.gather(1, token))
        return torch.zeros_like(scores).scatter_(1, token, 1.0)

    def logprobs(self) -> list[list[float]]:
        return torch.cat(self._logprobs, dim=1).tolist()
