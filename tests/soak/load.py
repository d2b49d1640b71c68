"""Clients that keep more requests in an engine than its KV cache holds."""

import contextlib
import random
import threading
import time

import httpx

import qexport
from tests.soak.policy import Heard
from tests.support.models import VOCABULARY

CLIENTS = 12
PATIENCE = 240  # seconds; the engine is left paused until the next send after some faults
BLOCK = 32  # tokens, of vLLM's KV cache


def draw_prompt(dice):
    """It ends just before a block does. Some begin alike, so the prefix cache is used."""
    start = random.Random(dice.randrange(3)).choices(range(3, VOCABULARY), k=BLOCK)
    return start + dice.choices(range(3, VOCABULARY), k=BLOCK - dice.randint(2, 8))


class Load:
    """All but one go to the engine's own routes, and that one through `qexport.sample`.

    Attributes:
        sent: Each version that the engine may have been given, in order. A restart adds 0.
        settled: The place in `sent` of the oldest version that the engine can still hold.
        aborting: The versions that were sent with `in_flight="abort"`.
        down: How often the engine has gone down or come up. It is odd while it is down.
    """

    def __init__(self, engine, seed):
        self.answers, self.errors, self.aborting = [], [], set()
        self.sent, self.settled, self.down = [0], 0, 0
        self._engine, self._dice = engine, random.Random(seed)
        self._stopping, self._threads = threading.Event(), []

    def start(self):
        self._stopping.clear()
        asks = [self._sampling, *[self._asking] * (CLIENTS - 1)]
        for ask in asks:
            dice = random.Random(self._dice.random())
            self._threads.append(threading.Thread(target=self._run, args=(ask, dice), daemon=True))
            self._threads[-1].start()

    def stop(self, wait=True):
        self._stopping.set()
        while wait and self._threads:
            thread = self._threads.pop()
            thread.join(PATIENCE)
            assert not thread.is_alive(), "A request hangs."

    def wait_for_an_answer(self):
        """To a request that is made from now on, or was under way."""
        count, deadline = len(self.answers), time.monotonic() + PATIENCE
        while len(self.answers) == count:
            assert not self.errors, self.errors
            assert time.monotonic() < deadline, "The engine does not answer."
            time.sleep(0.005)

    def expect(self, version):
        """The engine answers now, and from this version."""
        prompt = draw_prompt(self._dice)
        tokens, logprobs, _ = self._engine.server.generate(prompt, 8)
        self.answers.append(Heard(prompt, tokens, logprobs, frozenset([version])))

    @contextlib.contextmanager
    def _asking(self):
        def ask(prompt, max_tokens):
            # SGLang keeps room for all tokens of a request that ignores stop tokens.
            settings = {"temperature": 1, "ignore_eos": False}
            return *self._engine.server.generate(prompt, max_tokens, **settings), None

        yield ask

    @contextlib.contextmanager
    def _sampling(self):
        def ask(prompt, max_tokens):
            first = self.settled
            found = qexport.sample(connection, [prompt], max_tokens=max_tokens, timeout=PATIENCE)
            assert found.versions[0] is not None or 0 in self.sent[first:], "No version is named."
            return *found.rows()[0], found.finish_reasons[0], found.versions[0]

        server = self._engine.server
        with qexport.connect(self._engine.kind, server.url, api_key=server.key) as connection:
            yield ask

    def _run(self, client, dice):
        while not self._stopping.is_set():
            down = self.down
            try:
                with client() as ask:
                    while not self._stopping.is_set() and down == self.down:
                        self._ask(ask, dice)
            except (httpx.TransportError, qexport.TransferError, RuntimeError) as error:
                if down == self.down and down % 2 == 0:
                    self.errors.append(repr(error))
                time.sleep(0.2)
            except Exception as error:
                self.errors.append(repr(error))
                return

    def _ask(self, ask, dice):
        prompt, max_tokens, first = draw_prompt(dice), dice.randint(10, 30), self.settled
        tokens, logprobs, reason, named = ask(prompt, max_tokens)
        possible = frozenset(self.sent[first:])
        if reason == "abort":
            assert possible & self.aborting, f"An answer was aborted among {set(possible)}."
        else:
            assert len(tokens) == max_tokens, f"An answer was cut off for {reason!r}."
        if tokens:
            self.answers.append(Heard(prompt, tokens, logprobs, possible, named))
