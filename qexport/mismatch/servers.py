"""Sampling from the servers behind a connection, each by its own route."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from qexport.engines.http import Server
from qexport.engines.sglang import SGLang
from qexport.engines.vllm.builtin import BuiltinNccl
from qexport.engines.vllm.client import Plugin
from qexport.engines.vllm.control import ServerControl
from qexport.errors import TransferError, UnsupportedError
from qexport.mismatch.rollouts import Completion
from qexport.transfer.connection import Connection
from qexport.transfer.replica import Engine

_REQUESTS_AT_ONCE = 256
# Spelled out, since a server otherwise takes them from the model's generation config.
_UNALTERED = {"temperature": 1, "top_k": -1, "top_p": 1, "min_p": 0, "repetition_penalty": 1}


class Request(NamedTuple):
    max_tokens: int
    samples: int
    seed: int
    timeout: float


Ask = Callable[[Server, list[int], Request], list[Completion]]


def complete(
    connection: Connection, prompts: list[list[int]], request: Request
) -> list[Completion]:
    routes = [_route(engine, request.timeout) for engine in connection.engines]

    def one(index: int) -> list[Completion]:
        server, ask = routes[index % len(routes)]
        # vLLM counts its samples' seeds up from the request's.
        own = request._replace(seed=request.seed + index * request.samples)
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
        return [each for found in pool.map(one, range(len(prompts))) for each in found]


def _route(engine: Engine, timeout: float) -> tuple[Server, Ask]:
    if isinstance(engine, SGLang):
        return engine._server.within(timeout), _ask_sglang
    if isinstance(engine, Plugin | BuiltinNccl) and isinstance(engine._control, ServerControl):
        return engine._control.server.within(timeout), _ask_vllm
    raise UnsupportedError(
        f"qexport samples from vLLM and SGLang servers, and {engine.name} is neither."
        " Sample through the engine's own API."
    )


def _ask_vllm(server: Server, prompt: list[int], request: Request) -> list[Completion]:
    body = {
        **_UNALTERED,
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


def _ask_sglang(server: Server, prompt: list[int], request: Request) -> list[Completion]:
    # No seed: that takes a kernel which not every build has, and the server dies without it.
    sampling = {**_UNALTERED, "max_new_tokens": request.max_tokens, "n": request.samples}
    body = {"input_ids": prompt, "sampling_params": sampling, "return_logprob": True}
    reply: Any = server.post("/generate", body)
    replies = reply if isinstance(reply, list) else [reply]
    rows = [each["meta_info"]["output_token_logprobs"] for each in replies]
    return [Completion([it[1] for it in row], [it[0] for it in row]) for row in rows]


def _is_whole(completion: Completion) -> bool:
    tokens, logprobs = completion
    return bool(tokens and logprobs) and len(tokens) == len(logprobs) and None not in logprobs
