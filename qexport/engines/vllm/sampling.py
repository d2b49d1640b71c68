"""Sampling from vLLM's `/v1/completions`."""

from qexport.engines.distribution import Sampling
from qexport.engines.http import Server
from qexport.engines.sampling import Answer, Sampler, SamplingRequest
from qexport.errors import UnsupportedError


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
        }
        choices = server.post("/v1/completions", body)["choices"]
        return [
            Answer(it["token_ids"], it["logprobs"]["token_logprobs"], it["finish_reason"])
            for it in choices
        ]

    return Sampler(server.name, ask, scoring)
