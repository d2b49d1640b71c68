"""Steady load on an SGLang server, and which version explains each answer."""

import contextlib
import itertools
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from tests.support.engines.cases import trainer_logprobs

RETRACTING = {
    "dtype": "float32",
    "max_total_tokens": 192,
    "max_running_requests": 8,
    "schedule_conservativeness": 0.01,
    "sleep_on_idle": True,
}
PREFIX = list(range(10, 22))  # of every prompt, so that a stale cache would show
TOLERANCE = 1e-3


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
