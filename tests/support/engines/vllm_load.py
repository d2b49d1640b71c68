"""More requests than a vLLM's KV cache holds, and the versions that explain their answers."""

import contextlib
import itertools
import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
import transformers

import qexport
from tests.support.engines.cases import changed, trainer_logprobs
from tests.support.engines.servers import SMALL_CACHE, serve_vllm
from tests.support.models import tiny, tokens

PROMPT_LENGTH, NEW_TOKENS = 60, 40  # two blocks at first, and four in the end
_SEEDS = itertools.count()


class Versions:
    """Models A and B, loaded from disk. `folder` holds A."""

    def __init__(self, root, family="llama", dtype=torch.float32, tolerance=2e-3):
        self._tolerance = tolerance
        tiny(family, dtype=dtype, eos_token_id=None).save_pretrained(root / "base")
        a = transformers.AutoModelForCausalLM.from_pretrained(root / "base", dtype=dtype)
        self.models = {"A": a, "B": changed(a, quantized=False)}
        self.folder = qexport.export_for_rollout(a).save(root / "A")

    def serve(self, **options):
        extension = {"worker_extension_cls": "faulty_worker.Faults"}
        return serve_vllm(self.folder, **{**SMALL_CACHE, **extension, **options})

    def send(self, name, connection, **options):
        export = qexport.export_for_rollout(self.models[name])
        return export.send(connection, **{"timeout": 90, **options})

    def which(self, answer):
        """The model whose forward pass in Transformers gives every token's log-prob."""
        for name, model in self.models.items():
            expected = trainer_logprobs(model, answer.prompt + answer.tokens)[-len(answer.tokens) :]
            gaps = torch.tensor(expected) - torch.tensor(answer.logprobs)
            if gaps.abs().max() < self._tolerance:
                return name
        return "a mix"


class Heard(NamedTuple):
    prompt: list[int]
    tokens: list[int]
    logprobs: list[float]
    finish_reason: str = "length"


def prompts(count):
    return tokens(count, PROMPT_LENGTH, seed=next(_SEEDS)).tolist()


def ask(server, count=1, samples=1, max_tokens=NEW_TOKENS, engine=None):
    """One request of `count` prompts. They reach the engine together."""
    asked = prompts(count)
    body = {"prompt": asked, "n": samples, "max_tokens": max_tokens, "logprobs": 0}
    body |= {"return_token_ids": True, "return_tokens_as_token_ids": True}
    headers = {} if engine is None else {"X-data-parallel-rank": str(engine)}
    reply = server.http.post("/v1/completions", json=body, headers=headers).raise_for_status()
    return [
        Heard(
            asked[it["index"] // samples],
            it["token_ids"],
            (it["logprobs"] or {}).get("token_logprobs"),
            it["finish_reason"],
        )
        for it in reply.json()["choices"]
    ]


def metric(server, name):
    found = re.findall(rf"^vllm:{name}\{{.*\}} (\S+)$", server.get("/metrics"), re.MULTILINE)
    return sum(map(float, found))


def slow_down(server, seconds):
    server.post("/collective_rpc", {"method": "slow_down", "args": [str(seconds)]})


def plant(server, op, engine, ranks=(0,), skip=0, delay=0):
    fault = {"op": op, "engine": engine, "ranks": ranks, "skip": skip, "delay": delay}
    server.post("/collective_rpc", {"method": "plant", "args": [json.dumps(fault)]})


@contextlib.contextmanager
def preempting(server, count=5, samples=1, engine=None):
    """Inside, requests that have tokens wait for room, and a step takes a fifth of a second.

    All fit at first, so any that waits was preempted. The list is filled at the end.
    """
    answers = []
    with ThreadPoolExecutor(1) as pool:
        try:
            slow_down(server, 0.05)
            request = pool.submit(ask, server, count, samples, engine=engine)
            server.wait_until(
                lambda: (
                    request.done()
                    or (
                        metric(server, "num_requests_waiting")
                        and metric(server, "kv_cache_usage_perc") > 0.7
                    )
                )
            )
            slow_down(server, 0.2)
            assert not request.done(), request.result()
            yield answers
        except BaseException:
            server.post("/pause", mode="abort")
            server.post("/resume")
            raise
        finally:
            slow_down(server, 0)
        answers += request.result()


@contextlib.contextmanager
def steadily(call, clients):
    """Each client makes the call again as soon as it returns. Yields the list of results."""
    results, done = [], threading.Event()

    def run():
        while not done.is_set():
            results.append(call())

    with ThreadPoolExecutor(clients) as pool:
        running = [pool.submit(run) for _ in range(clients)]
        try:
            yield results
        finally:
            done.set()
    for client in running:
        client.result()


def speeding_up(server):
    """For `Proxy.at`: the steps speed up again once the server has heard of the pause."""

    def forward(request):
        with ThreadPoolExecutor(1) as pool:
            reply = pool.submit(request.forward)
            server.wait_until(lambda: reply.done() or is_pausing(server))
            slow_down(server, 0)
            return reply.result()

    return forward


def is_pausing(server):
    """Data-parallel engines that do not agree yet make the route fail."""
    return server.http.get("/is_paused").json().get("is_paused", False)
