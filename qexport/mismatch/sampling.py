"""`sample`: completions and their log-probs, from whatever takes an export."""

import logging
import secrets
from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import Field, NonNegativeInt
from torch import Tensor

from qexport.arguments import DEFAULT_TIMEOUT, Count, MustBe, Timeout, validated
from qexport.engines.distribution import MinP, Penalty, Sampling, Temperature, TopK, TopP
from qexport.engines.sampling import Answer, SamplingEngine, SamplingRequest
from qexport.errors import InputError
from qexport.mismatch.rollouts import Rollouts

log = logging.getLogger(__name__)

Seed = Annotated[
    Annotated[int, Field(ge=0, lt=1 << 62)] | None, MustBe("a whole number from 0 up, or None")
]
TokenIds = Annotated[
    list[NonNegativeInt] | tuple[NonNegativeInt, ...], MustBe("a list of token ids")
]
_EARLY_ENDS = {
    "length": "they reached the engine's context length, or its own limit on new tokens",
    "abort": "the engine aborted them each time that they were asked for",
}


@validated
def sample(
    engine: SamplingEngine,
    prompts: Sequence[Sequence[int]] | Tensor,
    *,
    max_tokens: Count = 16,
    samples: Count = 1,
    seed: Seed = None,
    timeout: Timeout = DEFAULT_TIMEOUT,
    temperature: Temperature = 1.0,
    top_k: TopK = 0,
    top_p: TopP = 1.0,
    min_p: MinP = 0.0,
    repetition_penalty: Penalty = 1.0,
    stop_token_ids: TokenIds = (),
) -> Rollouts:
    """Sample from an engine. By default at temperature 1, with nothing cut off.

    Engines differ in which of the settings their log-probs reflect. `Rollouts.score` does as this
    engine did, so that the two can be compared. A request that an update aborts is made again, and
    `Rollouts.versions` says which version answered each row.

    Args:
        engine: A `LocalEngine`, or a connection to vLLM or SGLang servers. Replicas take turns.
        prompts: Token ids, without padding.
        samples: Completions for each prompt. They are adjacent rows of the result.
        timeout: The longest that a server may take, in seconds.
        stop_token_ids: Tokens that end a completion, besides the model's own.
    """
    rows = token_lists(prompts)
    if not isinstance(engine, SamplingEngine):
        raise InputError(
            f"Only a LocalEngine or what qexport.connect returns can sample, not {engine!r:.100}."
        )
    if seed is None:
        seed = secrets.randbits(31)
    sampling = Sampling(temperature, top_k, top_p, min_p, repetition_penalty)
    request = SamplingRequest(max_tokens, samples, seed, timeout, sampling, list(stop_token_ids))
    answers, scoring = engine.complete(rows, request)
    _warn_of_early_ends(answers, max_tokens)
    return Rollouts.of([row for row in rows for _ in range(samples)], answers, scoring)


def _warn_of_early_ends(answers: list[Answer], max_tokens: int) -> None:
    cut = [it for it in answers if it.finish_reason != "stop" and len(it.tokens) < max_tokens]
    for reason in sorted({it.finish_reason for it in cut}):
        lengths = [len(it.tokens) for it in cut if it.finish_reason == reason]
        log.warning(
            "%d of %d completions were cut off, one after %d of %d tokens: %s. Rollouts.truncated"
            " marks them.",
            *(len(lengths), len(answers), min(lengths), max_tokens),
            _EARLY_ENDS.get(reason, f"the engine's finish reason is {reason!r}"),
        )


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
