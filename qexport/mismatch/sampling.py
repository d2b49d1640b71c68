"""`sample`: completions and their log-probs, from whatever takes an export."""

import math
import secrets
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from qexport.engines.connection import Connection
from qexport.engines.distribution import Sampling
from qexport.errors import InputError
from qexport.mismatch import servers
from qexport.mismatch.rollouts import Completion, Rollouts


def sample(
    engine: Any,
    prompts: Sequence[Sequence[int]] | Tensor,
    *,
    max_tokens: int = 16,
    samples: int = 1,
    seed: int | None = None,
    timeout: float = 600.0,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
    repetition_penalty: float = 1.0,
    stop_token_ids: Sequence[int] = (),
) -> Rollouts:
    """Sample from an engine. By default at temperature 1, with nothing cut off.

    Engines differ in which of the settings their log-probs reflect. `Rollouts.score` does as this
    engine did, so that the two can be compared.

    Args:
        engine: A `LocalEngine`, or a connection to vLLM or SGLang servers. Replicas take turns.
        prompts: Token ids, without padding.
        samples: Completions for each prompt. They are adjacent rows of the result.
        timeout: The longest that a server may take, in seconds.
        stop_token_ids: Tokens that end a completion, besides the model's own.
    """
    rows = token_lists(prompts)
    for name, value in (("max_tokens", max_tokens), ("samples", samples)):
        if type(value) is not int or value < 1:
            raise InputError(f"{name} must be a whole number from 1 up, not {value!r}.")
    if seed is None:
        seed = secrets.randbits(31)
    if type(seed) is not int or not 0 <= seed < 1 << 62:
        raise InputError(f"seed must be a whole number from 0 up, or None, not {seed!r}.")
    if not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
        raise InputError(f"timeout must be a positive, finite number of seconds, not {timeout!r}.")
    if not isinstance(stop_token_ids, list | tuple) or not all(map(_is_token, stop_token_ids)):
        raise InputError(
            f"stop_token_ids must be a list of token ids, not {stop_token_ids!r:.100}."
        )
    sampling = Sampling(temperature, top_k, top_p, min_p, repetition_penalty)
    request = servers.SamplingRequest(
        max_tokens, samples, seed, timeout, sampling, list(stop_token_ids)
    )
    if isinstance(engine, Connection):
        completions, scoring = servers.complete(engine, rows, request)
    elif is_local(engine):
        with engine._serving:  # the cache of keys and values belongs to one version
            completions = _complete_locally(engine.model, rows, request)
        scoring = Sampling(temperature)
    else:
        raise InputError(
            f"Only a LocalEngine or what qexport.connect returns can sample, not {engine!r:.100}."
        )
    return Rollouts.of([row for row in rows for _ in range(samples)], completions, scoring)


def is_local(engine: object) -> bool:
    from qexport.engines.local.engine import LocalEngine  # it imports Transformers and ModelOpt

    return isinstance(engine, LocalEngine)


def token_lists(prompts: Any) -> list[list[int]]:
    if not isinstance(prompts, list | tuple | Tensor) or getattr(prompts, "ndim", 2) != 2:
        raise InputError(f"prompts must be a list of lists of token ids, not {prompts!r:.100}.")
    if not len(prompts):
        raise InputError("There are no prompts.")
    rows = [row.tolist() if hasattr(row, "tolist") else row for row in prompts]
    for index, row in enumerate(rows):
        filled = isinstance(row, list | tuple) and row
        if not filled or not all(map(_is_token, row)):
            raise InputError(
                f"Prompt {index} must be one or more token ids, not {row!r:.100}."
                " For texts, pass tokenizer(texts).input_ids."
            )
    return [list(row) for row in rows]


def _is_token(value: object) -> bool:
    return type(value) is int and value >= 0


@torch.no_grad()
def _complete_locally(
    model: Any, prompts: list[list[int]], request: servers.SamplingRequest
) -> list[Completion]:
    """Each prompt is read once, however many samples it has."""
    from qexport.compat.transformers import cache_name

    known = model.get_input_embeddings().num_embeddings
    if (largest := max(map(max, prompts))) >= known:
        raise InputError(
            f"A prompt has the token {largest}, and the model knows {known}. Use its tokenizer."
        )
    device, longest = model.device, max(map(len, prompts))
    ids = torch.tensor([[-1] * (longest - len(row)) + row for row in prompts], device=device)
    seen = (ids >= 0).long()
    positions = (seen.cumsum(1) - 1).clamp(min=0)
    out = model(ids.clamp(min=0), seen, position_ids=positions, use_cache=True, logits_to_keep=1)

    copies = torch.arange(len(prompts), device=device).repeat_interleave(request.samples)
    name = cache_name()
    cache, logits, seen = getattr(out, name), out.logits[copies], seen[copies]
    cache.reorder_cache(copies)
    stops = model.generation_config.eos_token_id
    stops = ids.new_tensor([] if stops is None else stops).flatten()
    stops = torch.cat([stops, ids.new_tensor(request.stop_token_ids)])
    history = torch.where(ids >= 0, ids, ids[:, -1:])[
        copies
    ]  # a token counts once, so pad with one
    generator = torch.Generator(device).manual_seed(request.seed)
    running = torch.ones_like(copies, dtype=torch.bool)
    steps = []
    while True:
        drawn = logprobs = (logits[:, -1].float() / request.sampling.temperature).log_softmax(-1)
        if not request.sampling.only_scales:
            drawn = request.sampling.apply(logits[:, -1], history).log_softmax(-1)
        # A broken engine still samples, so that its NaN reaches the caller's log-probs.
        token = drawn.exp().nan_to_num(1.0).multinomial(1, generator=generator)
        steps.append((token[:, 0], logprobs.gather(1, token)[:, 0], running))
        running = running & ~torch.isin(token[:, 0], stops)
        if len(steps) == request.max_tokens or not running.any():
            break
        history = torch.cat([history, token], dim=1)
        positions = seen.sum(1, keepdim=True)
        seen = torch.cat([seen, torch.ones_like(token)], dim=1)
        logits = model(token, seen, position_ids=positions, **{name: cache}).logits
    columns = (torch.stack(column, dim=1).cpu() for column in zip(*steps, strict=True))
    return [
        Completion(tokens[live].tolist(), logprobs[live].tolist())
        for tokens, logprobs, live in zip(*columns, strict=True)
    ]
