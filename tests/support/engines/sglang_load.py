"""Steady load on an SGLang server, and which version explains each answer."""

import contextlib
import itertools
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest
import torch

import qexport
from tests.support.engines import serve_sglang
from tests.support.engines.cases import SMALL_BUCKETS, changed, trainer_logprobs
from tests.support.models import tiny

RETRACTING = {
    "dtype": "float32",
    "max_total_tokens": 192,
    "max_running_requests": 8,
    "schedule_conservativeness": 0.01,
    "sleep_on_idle": True,
}
PREFIX = list(range(10, 22))  # of every prompt, so that a stale cache would show
TOLERANCE = 1e-3
SERVERS = [pytest.param({}, id="plugin"), pytest.param({"plugin": False}, id="no plugin")]
_OTHERS = {
    "DP 2": {"dp_size": 2},
    "DP 2, no plugin": {"dp_size": 2, "plugin": False},
    "TP 2": {"tp_size": 2},
    "PP 2": {"pp_size": 2},
    "overlap": {"disable_overlap_schedule": False, "chunked_prefill_size": 16},
}


def also_on(*names):
    """For a test of the `engine` fixture, which otherwise has one worker and no overlap."""
    more = [pytest.param(_OTHERS[it], id=it, marks=pytest.mark.slow) for it in names]
    return pytest.mark.parametrize("engine", [*SERVERS, *more], indirect=True)


class Reply(NamedTuple):
    prompt: list[int]
    info: dict

    @property
    def reason(self):
        return self.info["finish_reason"]["type"]

    def explained_by(self, model):
        """Whether Transformers gives every one of its tokens the same log-prob."""
        rows = self.info["output_token_logprobs"]
        expected = trainer_logprobs(model, self.prompt + [row[1] for row in rows])[-len(rows) :]
        return all(abs(row[0] - it) < TOLERANCE for row, it in zip(rows, expected, strict=True))


def ask(server, prompt, max_tokens):
    # With `ignore_eos`, SGLang would reserve room for every token, and never retract.
    sampling = {"max_new_tokens": max_tokens, "temperature": 0}
    body = {"input_ids": prompt, "sampling_params": sampling, "return_logprob": True}
    return Reply(prompt, server.post("/generate", body)["meta_info"])


@contextlib.contextmanager
def steady_load(server, clients=8, lengths=(1, 8, 30, 45)):
    """Each client asks again as soon as it is answered. Yields the growing list of replies."""
    replies, done = [], threading.Event()

    def client(seed):
        draw = random.Random(seed)
        for length in itertools.cycle(draw.sample(lengths, len(lengths))):
            if done.is_set():
                return
            replies.append(ask(server, PREFIX + draw.sample(range(3, 250), 12), length))

    with ThreadPoolExecutor(clients) as pool:
        running = [pool.submit(client, seed) for seed in range(clients)]
        try:
            yield replies
        except BaseException:
            with contextlib.suppress(Exception):  # or the clients would wait behind a pause
                server.post("/continue_generation")
            raise
        finally:
            done.set()
        for each in running:
            each.result()


def wait_for_more(server, replies, count=4):
    before = len(replies)
    server.wait_until(lambda: len(replies) >= before + count, timeout=120)


class Engine:
    """Holds one model in its even versions, and another in its odd ones."""

    def __init__(self, server, models, options, directory):
        self.server, self.models, self.options = server, models, options
        self._directory = directory if "dp_size" in options else None

    def connect(self, url=None, **options):
        url = url or self.server.url
        options |= {"api_key": self.server.key, "directory": self._directory}
        return qexport.connect("sglang", url, **options)

    def send(self, sender, **options):
        """The model that the server does not have."""
        held = int("0" + "".join(filter(str.isdigit, self.server.version)))
        version = held + 1
        # A new one has counted no versions. It is kept, for a server that restarts.
        self._export = qexport.export_for_rollout(self.models[version % 2])
        self._export.send(sender, version=version, bucket_size=SMALL_BUCKETS, **options)
        return version

    def judge(self, replies):
        """The versions that answered."""
        versions = set()
        for reply in replies:
            [span] = reply.info["weight_versions"]
            versions.add(version := int(span["version"]))
            assert reply.explained_by(self.models[version % 2])
        assert not reply.explained_by(self.models[1 - version % 2])
        return versions

    def running(self):
        return sum(it.get("num_running_reqs", 0) for it in self.server.get("/v1/loads")["loads"])

    @contextlib.contextmanager
    def slowed(self):
        """A request of a few dozen tokens then outlasts any test."""
        self.server.post("/slow_down", {"forward_sleep_time": 0.2})
        try:
            yield
        finally:
            self.server.post("/slow_down", {"forward_sleep_time": None})


@contextlib.contextmanager
def serving(folder, **options):
    first = qexport.quantize(tiny(dtype=torch.float32, eos_token_id=None), "int4_w4a16")
    saved = qexport.export_for_rollout(first).save(folder / "model")
    with serve_sglang(saved, weight_version="0", **RETRACTING, **options) as server:
        yield Engine(server, (first, changed(first)), options, folder / "updates")
