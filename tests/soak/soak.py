"""Updates into one engine under load, with a fault in some of them."""

import collections
import contextlib
import logging
import random
import re
import signal
import statistics
import time

import qexport
from tests.soak.engines import Engine
from tests.soak.link import Link
from tests.soak.load import Load, draw_prompt
from tests.soak.policy import Heard, Policy, judge, save_base
from tests.soak.trainer import DEAD, Trainer
from tests.soak.usage import Leftovers, family, usage

log = logging.getLogger(__name__)

TIMEOUT = 4.0  # of a send that meets a fault
PATIENT = 120.0  # of the others
RESTARTS = ("engine killed", "engine restarted")
SUCCESSIONS = ("trainer killed", "trainer frozen", "second trainer")
STALLS = ("trainer interrupted", "engine frozen", "link stalled", "link cut")


class Soak:
    """With `defaults`, every trainer connects with them. Otherwise the dice choose its options.

    Attributes:
        refusals: How often a trainer was refused because another held the lease.
        struck: How often each fault came while a send was under way.
        longest_wait: From a fault to the end of the send that it met, over that send's timeout.
    """

    def __init__(self, name, folder, seed, *, defaults=False):
        self.version, self.struck, self.longest_wait, self.pauses = 0, collections.Counter(), 0, []
        self._defaults, self._failed, self.refusals = defaults, 0, 0
        self._dice, self._base = random.Random(seed), folder / "base"
        save_base(self._base)
        self._policy = Policy(self._base)
        self._policy.become(0)
        self.engine = Engine(
            name, qexport.export_for_rollout(self._policy.model).save(folder / "0")
        )
        self.load, self._link = Load(self.engine, seed), Link(self.engine.port)
        self._trainer, self._requests, self._preemptions = None, 99, 0
        self._leftovers, self._trainers = Leftovers(), []

    def __enter__(self):
        self.engine.start()
        self.replace_trainer()
        self.load.start()
        return self

    def __exit__(self, *exception):
        self.load.down = 1
        self.load.stop(wait=False)
        for trainer in self._trainers:
            trainer.kill()
        self._link.close()
        self.engine.server.__exit__(*exception)

    def update(self, fault=None):
        """Whatever the fault does, the engine then takes this version and answers from it."""
        self._next_version()
        before = self.struck[fault]
        log.info("Version %d: %s, with %s", self.version, fault, self._trainer.options)
        if fault is not None:
            getattr(self, "_" + fault.replace(" ", "_"))()
        self._send(self._trainer)
        self.load.wait_for_an_answer()
        if fault is not None and self.struck[fault] == before:  # the send was over too soon
            self.update(fault)

    def replace_trainer(self, **options):
        if self._trainer is not None:
            self._kill(self._trainer)
        self._trainer = self._new_trainer(**options)

    def usage(self):
        """Of the engine and of the trainer, at rest after a full update and a delta."""
        self.load.stop()
        for delta in (False, True):
            self._next_version()
            self._send(self._trainer, delta=delta)
        self._trainer.call("collect")
        found = usage(self.engine.server.members()), usage(family(self._trainer.pid))
        self.load.start()
        return found

    def finish(self):
        """The faults that were found, and the figures."""
        self.load.stop()
        self._trainer.call("close")
        self._kill(self._trainer)
        faults, near, far = judge(self._policy, self.load.answers)
        return [*self.load.errors, *faults, *self._leftovers.remaining()], {
            "updates": self.version,
            "sends that a fault ended": self._failed,
            "refusals of a second trainer": self.refusals,
            "answers": len(self.load.answers),
            "answers across an update": sum(len(it.possible) > 1 for it in self.load.answers),
            "answers with a version": sum(it.named is not None for it in self.load.answers),
            "preemptions": self._preemptions + self.engine.preemptions(),
            "largest gap to the right version": near,
            "least gap to another": far,
            "median pause": statistics.median(self.pauses),
            "longest wait over the timeout": self.longest_wait,
            "faults": dict(self.struck),
        }

    # The faults. Each comes at a request of the send that the dice choose.

    def _trainer_killed(self):
        self._strike("trainer killed", lambda: self._trainer.signal(signal.SIGKILL))
        self.replace_trainer(**self._any_options())

    def _trainer_interrupted(self):
        self._strike("trainer interrupted", lambda: self._trainer.signal(signal.SIGINT))

    def _trainer_frozen(self):
        """It wakes during an update of its successor's, and must spoil nothing."""
        frozen = self._trainer
        if self._strike("trainer frozen", lambda: frozen.signal(signal.SIGSTOP), ends=False):
            self._trainer = self._new_trainer(**self._any_options())
            self._next_version()
            self._send(self._trainer)
            self._next_version()
            self._arm(lambda: frozen.signal(signal.SIGCONT))
            self._both_end(frozen, self._trainer)

    def _second_trainer(self):
        first, self._trainer = self._trainer, self._new_trainer(**self._any_options())
        first.start("send_slowly", self.version, timeout=PATIENT)
        time.sleep(self._dice.choice([0, 0.5, 0.5]))
        self._next_version()
        self._both_end(first, self._trainer)
        self.struck["second trainer"] += 1

    def _engine_frozen(self):
        self._strike("engine frozen", lambda: self.engine.server.signal(signal.SIGSTOP))

    def _engine_killed(self):
        with self._restarting():
            self._strike("engine killed", self.engine.server.stop)

    def _engine_restarted(self):
        """Between two sends. The trainer's next sample must come from its last version."""
        self._send(self._trainer)
        with self._restarting():
            self.struck["engine restarted"] += 1
        prompt = draw_prompt(self._dice)
        (tokens, logprobs), named = self._trainer.call("sample", prompt)
        assert named == self.version
        self.load.answers.append(Heard(prompt, tokens, logprobs, frozenset([named]), named))
        self._next_version()

    def _link_stalled(self):
        self._strike("link stalled", self._link.flowing.clear)

    def _link_cut(self):
        self._strike("link cut", self._link.cut)

    def _strike(self, name, fault, ends=True):
        """Whether the fault came before the send was over. It lasts until the send has ended."""
        times = []

        def strike():
            self._leftovers.note(self._trainer.pid, self.engine.server.members())
            times.append(time.monotonic())
            fault()

        self._arm(strike)
        self._trainer.start("send", self.version, timeout=TIMEOUT, delta=self._wants_delta())
        deadline = time.monotonic() + PATIENT
        while not (outcome := self._trainer.wait(0.05)) and (ends or not times):
            assert time.monotonic() < deadline, f"The send hangs: {name}."
        self._link.disarm()
        log.info("%s", outcome)
        self.struck[name] += bool(times)
        self._failed += bool(outcome and outcome.error)
        if times and outcome:
            self.longest_wait = max(self.longest_wait, (outcome.ended - times[0]) / TIMEOUT)
        if outcome and not ends:
            self._trainer.signal(signal.SIGCONT)
        self._link.mend()
        self.engine.server.signal(signal.SIGCONT)
        if outcome and outcome.error and name != "trainer killed":
            self._hold_to_its_word(outcome.error, is_up=name != "engine killed")
        return outcome is None

    def _hold_to_its_word(self, error, is_up):
        """The error names a version. If it says that the engine serves it, so it does."""
        assert re.search(r"version \d|started with", error, re.IGNORECASE), error
        if is_up and (found := re.search(r"It serves version (\d+)\.", error)):
            self.load.expect(int(found[1]))

    def _arm(self, strike):
        delay = self._dice.choice([0, 0.003, 0.03])
        self._link.at(1 + int(self._dice.random() * self._requests), delay, strike)

    def _both_end(self, other, trainer):
        """Either may be refused. The other one is ended."""
        trainer.start("send", self.version, timeout=PATIENT)
        outcomes = [trainer.wait(2 * PATIENT)]
        self._link.disarm()
        other.signal(signal.SIGCONT)
        outcomes.append(other.wait(2 * PATIENT))
        log.info("%s", outcomes)
        assert all(outcomes), "A send hangs beside another."
        assert DEAD not in [it.error for it in outcomes]
        self.refusals += any("is updating it" in (it.error or "") for it in outcomes)
        self._kill(other)

    @contextlib.contextmanager
    def _restarting(self):
        self._preemptions += self.engine.preemptions()
        self.load.sent += [0, self.version]
        self.load.down += 1
        yield
        self.engine.server.stop()
        self.engine.start()
        self.load.down += 1

    def _send(self, trainer, delta=None):
        """It counts the requests of a send, leaving out those that only a first one makes."""
        before, delta = self._link.requests, self._wants_delta() if delta is None else delta
        self.pauses.append(trainer.call("send", self.version, timeout=PATIENT, delta=delta))
        self._requests = min(self._link.requests - before, self._requests + 2)
        self.load.settled = len(self.load.sent) - 1

    def _next_version(self):
        self.version += 1
        self.load.sent.append(self.version)
        self._note_aborts(self._trainer.options)

    def _note_aborts(self, options):
        if options.get("in_flight") == "abort":
            self.load.aborting.add(self.version)

    def _wants_delta(self):
        return self._dice.random() < 0.3

    def _any_options(self):
        if self._defaults:
            return {}
        return {
            "transport": self._dice.choice(["auto", "auto", "broadcast"]),
            "in_flight": self._dice.choice(["wait", "wait", "wait", "abort"]),
            "staged": self.engine.kind == "vllm" and self._dice.random() < 0.3,
        }

    def _new_trainer(self, **options):
        self._note_aborts(options)
        engine = self.engine
        key = engine.server.key
        self._trainers.append(
            Trainer(self._base, engine.kind, self._link.url, api_key=key, **options)
        )
        return self._trainers[-1]

    def _kill(self, trainer):
        self._leftovers.note(trainer.pid)
        trainer.kill()
