"""Sampling from the servers behind a connection, each by its own route."""

import dataclasses
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from qexport.engines.connection import Connection
from qexport.engines.distribution import Sampling
from qexport.engines.http import Server
from qexport.engines.replica import EngineRoutes
from qexport.engines.sglang import SGLang
from qexport.engines.vllm.builtin import BuiltinNccl
from qexport.engines.vllm.client import Plugin
from qexport.engines.vllm.control import ServerControl
from qexport.errors import TransferError, UnsupportedError
from qexport.mismatch.rollouts import Completion

_REQUESTS_AT_ONCE = 256


class SamplingRequest(NamedTuple):
    max_tokens: int
    samples: int
    seed: int
    timeout: float
    sampling: Sampling
    stop_token_ids: list[int]


class Sampler(NamedTuple):
    """`scoring` is what the server's log-probs reflect of the settings that it samples with."""

    server: Server
    ask: Callable[[Server, list[int], SamplingRequest], list[Completion]]
    sampling: Sampling
    scoring: Sampling


def complete(
    connection: Connection, prompts: list[list[int]], request: SamplingRequest
) -> tuple[list[Completion], Sampling]:
    """Each prompt's completions, and the settings that their log-probs reflect."""
    routes = [_route(engine, request) for engine in connection.engines]
    if len({route.scoring for route in routes}) > 1:
        raise UnsupportedError(
            "The replicas' log-probs mean different things. Give them one --logprobs-mode."
        )

    def one(index: int) -> list[Completion]:
        server, ask, sampling, _ = routes[index % len(routes)]
        # vLLM counts its samples' seeds up from the request's.
        own = request._replace(seed=request.seed + index * request.samples, sampling=sampling)
        try:
            found = ask(server, prompts[index], own)
        except TransferError as error:
            raise TransferError(f"Sampling from {server.name} failed: {error}") from None
        except (LookupError, TypeError):
            found = []
        if len(found) != request.samples or not all(map(_is_whole, found)):
            raise TransferError(
                f"{server.name} did not return tokens with their log-probs for prompt {index}."
                " An update may have aborted the request."
            )
        return found

    with ThreadPoolExecutor(min(len(prompts), _REQUESTS_AT_ONCE)) as pool:
        completions = [each for found in pool.map(one, range(len(prompts))) for each in found]
    return completions, routes[0].scoring


def _route(engine: EngineRoutes, request: SamplingRequest) -> Sampler:
    sampling = request.sampling
    if isinstance(engine, SGLang):
        if sampling.repetition_penalty != 1:
            raise UnsupportedError(
                "SGLang's repetition_penalty passes over the prompt, unlike Transformers' and"
                " vLLM's. Leave it at 1."
            )
        if sampling.top_k == 1:  # it then leaves the temperature out of some batches' log-probs
            sampling = Sampling(top_k=1)
        server = engine._server.within(request.timeout)
        return Sampler(server, _ask_sglang, sampling, Sampling(sampling.temperature))
    if isinstance(engine, Plugin | BuiltinNccl) and isinstance(engine._control, ServerControl):
        mode = engine._control.config["model_config"]["logprobs_mode"]
        scoring = {"raw_logprobs": Sampling(), "processed_logprobs": sampling}.get(mode)
        if scoring is None:
            raise UnsupportedError(
                f"{engine.name} returns logits for log-probs. Start it with"
                " --logprobs-mode processed_logprobs."
            )
        return Sampler(engine._control.server.within(request.timeout), _ask_vllm, sampling, scoring)
    raise UnsupportedError(
        f"qexport samples from vLLM and SGLang servers, and {engine.name} is neither."
        " Sample through the engine's own API."
    )


def _settings(request: SamplingRequest) -> dict[str, Any]:
    """All are spelled out, since a server otherwise takes the model's generation config."""
    others = {"top_k": request.sampling.top_k or -1, "stop_token_ids": request.stop_token_ids}
    return dataclasses.asdict(request.sampling) | others


def _ask_vllm(server: Server, prompt: list[int], request: SamplingRequest) -> list[Completion]:
    body = {
        **_settings(request),
        "prompt": prompt,
        "max_tokens": request.max_tokens,
        "n": request.samples,
        "seed": request.seed,
        "logprobs": 0,
        "return_token_ids": True,
        "return_tokens_as_token_ids": True,  # a server without a tokenizer can name no token
    }
    choices = server.post("/v1/completions", body)["choices"]
    return [Completion(it["token_ids"], it["logprobs"]["token_logprobs"]) for it in choices]


def _ask_sglang(server: Server, prompt: list[int], request: SamplingRequest) -> list[Completion]:
    # No seed: that takes a kernel which not every build has, and the server dies without it.
    sampling = {**_settings(request), "max_new_tokens": request.max_tokens, "n": request.samples}
    body = {"input_ids": prompt, "sampling_params": sampling, "return_logprob": True}
    reply: Any = server.post("/generate", body)
    replies = reply if isinstance(reply, list) else [reply]
    rows = [each["meta_info"]["output_token_logprobs"] for each in replies]
    return [Completion([it[1] for it in row], [it[0] for it in row]) for row in rows]


def _is_whole(completion: Completion) -> bool:
    tokens, logprobs = completion
    return bool(tokens and logprobs) and len(tokens) == len(logprobs) and None not in logprobs
