"""Sampling from a Transformers model through its own `generate`."""

import contextlib
import inspect
import itertools
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin, PreTrainedModel

from qexport.compat.transformers import cache_name
from qexport.engines.distribution import Sampling
from qexport.engines.sampling import Answer, SamplingRequest
from qexport.errors import InputError, UnsupportedError


@torch.no_grad()
def generate(
    model: PreTrainedModel, prompts: list[list[int]], request: SamplingRequest
) -> list[Answer]:
    """The caller must have the model to itself."""
    _require_next_tokens(model)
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

    generator = torch.Generator(model.device).manual_seed(request.seed)
    answers: dict[tuple[int, int], Answer] = {}
    for room, indices in batches.items():
        batch = [prompts[index] for index in indices]
        rows = itertools.product(indices, range(request.samples))
        found = _generate(model, batch, request._replace(max_tokens=room), generator)
        answers.update(zip(rows, found, strict=True))
    return [answers[row] for row in sorted(answers)]


def _require_next_tokens(model: PreTrainedModel) -> None:
    pixels = inspect.signature(model.forward).parameters.get("pixel_values")
    if pixels is not None and pixels.default is pixels.empty:
        cause = "needs an image with every prompt"
    elif not isinstance(model, GenerationMixin):
        cause = "does not generate token by token"
    elif getattr(model.config.get_text_config(), "use_bidirectional_attention", None) is True:
        cause = "attends to its prompt in both directions"
    else:
        return
    raise UnsupportedError(
        f"A {type(model).__name__} {cause}, so sample cannot draw from it. Call engine.model or"
        " its generate yourself."
    )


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
    with _configured(model, max_new_tokens=request.max_tokens, eos_token_id=sorted(stops) or None):
        inputs = _inputs(model, ids[rows], mask[rows])
        out = model.generate(**inputs, logits_processor=[draw], **cache)

    answers = []
    for tokens, logprobs in zip(out[:, longest:].tolist(), draw.logprobs(), strict=True):
        length = next((at + 1 for at, token in enumerate(tokens) if token in stops), len(tokens))
        reason = "stop" if tokens[length - 1] in stops else "length"
        answers.append(Answer(tokens[:length], logprobs[:length], reason))
    return answers


def _inputs(model: PreTrainedModel, ids: Tensor, mask: Tensor) -> dict[str, Any]:
    """All by keyword, since some models take their pixels first."""
    inputs = {"input_ids": ids, "attention_mask": mask, "use_cache": True}
    if "position_ids" in inspect.signature(model.forward).parameters:
        # Left to itself, a model with M-RoPE adds the offsets that its last call left behind.
        inputs["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)
    return inputs | {"synced_gpus": False}  # beside a ZeRO-3 trainer it would wait for other ranks


def _prefill(model: PreTrainedModel, ids: Tensor, mask: Tensor, rows: Tensor) -> dict[str, Any]:
    """The KV cache of all but the last token. `generate` would compute it for every sample.

    It comes from `generate` too, which alone knows each family's cache and positions.
    """
    with _configured(model, max_new_tokens=1, return_dict_in_generate=True):
        out = model.generate(**_inputs(model, ids[:, :-1], mask[:, :-1]))
    cache = out.get(name := cache_name())
    if not hasattr(cache, "reorder_cache"):
        return {}
    cache.reorder_cache(rows)
    return {name: cache}


@contextlib.contextmanager
def _configured(model: PreTrainedModel, **settings: Any) -> Iterator[None]:
    """`generate` takes whatever a call leaves unset from here, such as the checkpoint's penalty."""
    own = model.generation_config
    model.generation_config = GenerationConfig(pad_token_id=0, **settings)
    try:
        yield
    finally:
        model.generation_config = own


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
