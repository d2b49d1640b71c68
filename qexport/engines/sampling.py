"""What is asked of an engine that samples, and how prompts are dealt out to its replicas."""

import dataclasses
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Protocol, runtime_checkable

from qexport.engines.distribution import Sampling
from qexport.errors import TransferError, UnsupportedError

_REQUESTS_AT_ONCE = 256


class Completion(NamedTuple):
    tokens: list[int]
    logprobs: list[float]


class Answer(NamedTuple):
    """A completion as its engine gave it.

    Attributes:
        finish_reason: "stop" after a stop token. Anything else, such as "length" or "abort", means
            that it was cut off.
        version: The version that computed it, if the engine says so.
    """

    tokens: list[int]
    logprobs: list[float]
    finish_reason: str
    version: int | None = None


class SamplingRequest(NamedTuple):
    max_tokens: int
    samples: int
    seed: int
    timeout: float
    sampling: Sampling
    stop_token_ids: list[int]

    def server_settings(self) -> dict[str, Any]:
        """All are spelled out, since a server otherwise takes the model's generation config."""
        others = {"top_k": self.sampling.top_k or -1, "stop_token_ids": self.stop_token_ids}
        return dataclasses.asdict(self.sampling) | others


@runtime_checkable
class SamplingEngine(Protocol):
    """A `LocalEngine` or a `Connection`."""

    def complete(
        self, prompts: list[list[int]], request: SamplingRequest
    ) -> tuple[list[Answer], Sampling]:
        """Each prompt's completions, and the settings that their log-probs reflect."""

    def versions(self) -> dict[str, int | None]: ...


class Sampler(NamedTuple):
    """One server.

    Attributes:
        scoring: What its log-probs reflect of the settings that it samples with.
        version: Asks which version it holds now. Any thread may call it, during an update too.
    """

    name: str
    ask: Callable[[list[int], SamplingRequest], list[Answer]]
    scoring: Sampling
    version: Callable[[], int | None] = lambda: None


def complete_in_turn(
    samplers: Sequence[Sampler], prompts: list[list[int]], request: SamplingRequest
) -> tuple[list[Answer], Sampling]:
    if len({sampler.scoring for sampler in samplers}) > 1:
        raise UnsupportedError(
            "The replicas' log-probs mean different things. Give them one --logprobs-mode."
        )

    def one(index: int) -> list[Answer]:
        name, ask, *_ = samplers[index % len(samplers)]
        # vLLM counts its samples' seeds up from the request's.
        own = request._replace(seed=request.seed + index * request.samples)
        try:
            found = ask(prompts[index], own)
        except TransferError as error:
            raise TransferError(f"Sampling from {name} failed: {error}") from None
        except (LookupError, TypeError):
            found = []
        if len(found) != request.samples or not all(map(_is_usable, found)):
            raise TransferError(
                f"{name} did not return tokens with their log-probs for prompt {index}."
                " An update may have aborted the request."
            )
        return found

    with ThreadPoolExecutor(min(len(prompts), _REQUESTS_AT_ONCE)) as pool:
        completions = [each for found in pool.map(one, range(len(prompts))) for each in found]
    return completions, samplers[0].scoring


def _is_usable(answer: Answer) -> bool:
    tokens, logprobs, reason, _ = answer
    filled = bool(tokens and logprobs and reason)
    return filled and len(tokens) == len(logprobs) and None not in logprobs
