"""Sampling from a Transformers model through its own `generate`."""

import itertools
import sys
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel

from qexport.compat.transformers import cache_name
from qexport.engines.distribution import Sampling
from qexport.engines.sampling import Answer, SamplingRequest
from qexport.errors import InputError


@torch.no_grad()
def generate(
    model: PreTrainedModel, prompts: list[list[int]], request: SamplingRequest
) -> list[Answer]:
    """The caller must have the model to itself."""
    known = model.get_input_embeddings().num_embeddings
    if (largest := max(map(max, prompts))) >= known:
        raise InputError(
            f"A prompt has the token {largest}, and the model knows {known}. Use its tokenizer."
        )
    # A batch runs until its last row ends, so rows with less room than the rest run apart.
    batches: dict[int, list[int]] = {}
    context = context_length(model.config)
    for index, prompt in enumerate(prompts):
        if len(prompt) >= context:
            raise InputError(
                f"Prompt {index} has {len(prompt)} tokens, and the model's context holds {context}"
                " with the completion. Shorten it."
            )
        batches.setdefault(min(request.max_tokens, context - len(prompt)), []).append(index)

    generator, answers = torch.Generator(model.device).manual_seed(request.seed), {}
    for room, indices in batches.items():
        batch = [prompts[index] for index in indices]
        rows = itertools.product(indices, range(request.samples))
        found = _generate(model, batch, request._replace(max_tokens=room), generator)
        answers.update(zip(rows, found, strict=True))
    return [answers[row] for row in sorted(answers)]


def context_length(config: Any) -> int:
    """How many tokens a prompt and its completion may have together."""
    text = config.get_text_config()
    length = getattr(text, "max_position_embeddings", None)
    if not length:  # a recurrent model, or one with ALiBi
        return sys.maxsize
    rope = getattr(text, "rope_parameters", None) or {}
    for each in (rope, *(it for it in rope.values() if isinstance(it, dict))):
        # A config may state the length from before the scaling, as Qwen's advise for YaRN.
        if each.get("rope_type") in ("linear", "dynamic", "yarn") and each.get("factor"):
            trained = each.get("original_max_position_embeddings") or text.max_position_embeddings
            length = max(length, int(trained * each["factor"]))
    return int(length)


def _generate(
    model: PreTrainedModel,
    prompts: list[list[int]],
    request: SamplingRequest,
    generator: torch.Generator,
) -> list[Answer]:
    device, longest = model.device, max(map(len, prompts))
    # A repetition penalty counts each token once, so a row is padded with one that it has.
    ids = torch.tensor([row[-1:] * (longest - len(row)) + row for row in prompts], device=device)
    mask = ids.new_tensor([[0] * (longest - len(row)) + [1] * len(row) for row in prompts])
    rows = torch.arange(len(prompts), device=device).repeat_interleave(request.samples)
    cache = _prefill(model, ids, mask, rows) if request.samples > 1 and longest > 1 else {}

    own = model.generation_config
    ends = [] if own.eos_token_id is None else ids.new_tensor(own.eos_token_id).flatten().tolist()
    stops = {*ends, *request.stop_token_ids}
    draw = _Draw(request.sampling, generator)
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

    answers = []
    for tokens, logprobs in zip(out[:, longest:].tolist(), draw.logprobs(), strict=True):
        length = next((at + 1 for at, token in enumerate(tokens) if token in stops), len(tokens))
        reason = "stop" if tokens[length - 1] in stops else "length"
        answers.append(Answer(tokens[:length], logprobs[:length], reason))
    return answers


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
