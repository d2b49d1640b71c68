"""Sampling from vLLM's `/v1/completions`."""

import time
from typing import Any

from qexport.engines import plain
from qexport.engines.distribution import Sampling
from qexport.engines.http import RefusedError, Server
from qexport.engines.sampling import Answer, Sampler, SamplingRequest
from qexport.errors import UnsupportedError
from qexport.worker.vllm import VERSION_FIELD

_RETRY_SECONDS = 0.2


def sampler(
    server: Server, logprobs_mode: str, sampling: Sampling, model: str | None = None
) -> Sampler:
    scoring = {"raw_logprobs": Sampling(), "processed_logprobs": sampling}.get(logprobs_mode)
    if scoring is None:
        raise UnsupportedError(
            f"{server.name} returns logits for log-probs. Start it with"
            " --logprobs-mode processed_logprobs."
        )

    def ask(prompt: list[int], request: SamplingRequest) -> list[Answer]:
        body = {
            **request.server_settings(),
            **({} if model is None else {"model": model}),
            "prompt": prompt,
            "max_tokens": request.max_tokens,
            "n": request.samples,
            "seed": request.seed,
            "logprobs": 0,
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,  # a server without a tokenizer can name no token
            "return_weight_versions": True,
            "vllm_xargs": {VERSION_FIELD: 1},
        }
        return [_answer(choice) for choice in _complete(server, body)["choices"]]

    return Sampler(server.name, ask, scoring)


def _complete(server: Server, body: dict[str, Any]) -> Any:
    """A server that its user has paused turns requests away, so it is asked until it resumes."""
    while True:
        try:
            return server.post("/v1/completions", body)
        except RefusedError as error:
            paused = error.status == 503 and "paused" in str(error)
            if not paused or server.deadline.remaining() < 2 * _RETRY_SECONDS:
                raise
        time.sleep(_RETRY_SECONDS)


def _answer(choice: dict[str, Any]) -> Answer:
    reason = choice["finish_reason"]
    if reason == "abort" and not choice.get("token_ids"):
        return Answer([], [], reason)
    logprobs = choice["logprobs"]["token_logprobs"]
    return Answer(choice["token_ids"], logprobs, reason, _version(choice))


def _version(choice: dict[str, Any]) -> int | None:
    """From vLLM's own field, or else from the plugin. `None` unless one version computed it."""
    labels = {span["version"] for span in choice.get("weight_versions") or ()}
    field, _, label = str(choice.get("stop_reason")).partition("=")
    if field == VERSION_FIELD:
        labels.add(label)
    return plain.sole_version(labels)
