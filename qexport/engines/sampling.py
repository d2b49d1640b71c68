"""What is asked of an engine that samples, and how prompts are dealt out to its replicas."""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Protocol, runtime_checkable

from qexport.engines.distribution import Sampling
from qexport.errors import TransferError, UnsupportedError

log = logging.getLogger(__name__)

_REQUESTS_AT_ONCE = 256
_ATTEMPTS = 16  # of a request that updates keep disturbing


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
        keeps_requests: Its user chose to let requests go on through an update.
    """

    name: str
    ask: Callable[[list[int], SamplingRequest], list[Answer]]
    scoring: Sampling
    version: Callable[[], int | None] = lambda: None
    keeps_requests: bool = False


def complete_in_turn(
    samplers: Sequence[Sampler], prompts: list[list[int]], request: SamplingRequest
) -> tuple[list[Answer], Sampling]:
    if len({sampler.scoring for sampler in samplers}) > 1:
        raise UnsupportedError(
            "The replicas' log-probs mean different things. Give them one --logprobs-mode."
        )

    dealer = _Dealer(samplers, request.timeout)

    def one(index: int) -> list[Answer]:
        # vLLM counts its samples' seeds up from the request's.
        own = request._replace(seed=request.seed + index * request.samples)
        return dealer.complete(index, prompts[index], own)

    with ThreadPoolExecutor(min(len(prompts), _REQUESTS_AT_ONCE)) as pool:
        completions = [each for found in pool.map(one, range(len(prompts))) for each in found]
    return completions, samplers[0].scoring


class _Dealer:
    """The replicas of one `sample`. One that fails drops out, and the others take its prompts."""

    def __init__(self, samplers: Sequence[Sampler], timeout: float) -> None:
        self._samplers = samplers
        # From then on, asking again could lose an answer to the timeout.
        self._halfway = time.monotonic() + timeout / 2
        self._versions: dict[str, int | None] = {}  # as last read
        self._failures: dict[str, str] = {}
        for sampler in samplers:
            with self._dropping(sampler):
                self._versions[sampler.name] = sampler.version()

    def complete(self, index: int, prompt: list[int], request: SamplingRequest) -> list[Answer]:
        while left := [it for it in self._samplers if it.name not in self._failures]:
            sampler = left[index % len(left)]
            with self._dropping(sampler):
                for _ in range(_ATTEMPTS):
                    found, disturbed = self._ask(sampler, prompt, request)
                    usable = len(found) == request.samples and all(map(_is_usable, found))
                    if not disturbed or (usable and time.monotonic() > self._halfway):
                        break
                if not usable:
                    raise TransferError(
                        f"It did not return tokens with their log-probs for prompt {index}."
                        " An update may have aborted the request."
                    )
                return found
        raise TransferError("\n".join(self._failures.values()))

    def _ask(
        self, sampler: Sampler, prompt: list[int], request: SamplingRequest
    ) -> tuple[list[Answer], bool]:
        """The answers, and whether an update cut one off or left its version in doubt."""
        before = self._versions[sampler.name]
        try:
            found = sampler.ask(prompt, request)
        except (LookupError, TypeError):
            return [], True
        aborted = any(it.finish_reason == "abort" for it in found)
        if all(it.version is not None for it in found):
            return found, aborted
        after = sampler.version()
        if after is None and before is not None:
            raise TransferError(f"It has restarted, and lost version {before}.")
        self._versions[sampler.name] = after
        if after != before:
            return found, aborted or not sampler.keeps_requests
        return [it._replace(version=after) for it in found], aborted

    @contextlib.contextmanager
    def _dropping(self, sampler: Sampler) -> Iterator[None]:
        try:
            yield
        except TransferError as error:
            failure = f"Sampling from {sampler.name} failed: {error}"
            first = self._failures.setdefault(sampler.name, failure) is failure
            if first and len(self._failures) < len(self._samplers):
                log.warning("%s The other replicas take its prompts.", failure)


def _is_usable(answer: Answer) -> bool:
    tokens, logprobs, reason, _ = answer
    filled = bool(tokens and logprobs and reason)
    return filled and len(tokens) == len(logprobs) and None not in logprobs
