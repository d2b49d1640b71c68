"""Random orders of operations and faults, against a model that knows nothing of qexport's states.

The model sees only what a user could: what each engine serves, and what each call returns or says.
A seed fixes the operations and the faults, but not the order of the threads.
"""

import itertools
import random
import re
import time
from types import SimpleNamespace

import pytest

from qexport import TransferError
from qexport.engines import lease, survey
from qexport.engines.delivery import Delivery
from qexport.engines.members import Members
from qexport.engines.patience import Patience
from qexport.engines.replica import Replica
from qexport.engines.vllm.plugin_routes import PluginRoutes
from qexport.worker import lease as worker_lease
from tests.support.engines.simulated import WAIT, Engine, Trainer, at, ctrl_c, lose_answer, refuse

MESSAGES = ["check", "start", "stage", "load", "load", "verify", "finish", "keep"]
STEPS = ["claim", "status", "pause", "pause", "flush", "label", "resume", *MESSAGES]
RECOVERY = ["cancel", "undo", "restore", "resume", "status", "release"]
FAULTS = [
    "refused",
    "unanswered",
    "late",
    "late",
    "overtaken",
    "down",
    "restart",
    "ctrl-c",
    "death",
]
MEANWHILE = ["sample", "add", "remove", "rival"]
OPERATIONS = {"send": 8, "sample": 6, "restart": 3, "step": 1, "toggle": 2, "rival": 1, "kill": 1}


class World:
    def __init__(self, seed, monkeypatch):
        self.random, self.patch, self.log = random.Random(seed), monkeypatch, []
        self.engines = [Engine(name, queues=False) for name in "abc"]
        self.members, self.tags, self.clock = self.engines[:2], itertools.count(1), 0.0
        self.number_of, self.sender_of = {0: None}, {}  # by tag
        self.rival = Trainer(self.engines, spared=True)
        # Only the time between operations lets a lease lapse, however slow the machine.
        monkeypatch.setattr(worker_lease, "time", SimpleNamespace(monotonic=lambda: self.clock))
        monkeypatch.setattr(lease, "TERM", 0.05)
        monkeypatch.setattr(survey, "_RETRY_SECONDS", 0)
        self.start_trainer()

    def start_trainer(self):
        for engine in self.members:
            engine.up or engine.restart()
        self.options = {it: self.random.random() < 0.3 for it in ("staged", "keep_copy", "sharded")}
        self.trainer = Trainer(self.members, model=self.rival.twin(), **self.options)
        self.last = None  # the tag of its last version
        self.has_bytes = self.is_alone = False
        self.doubted = set()
        self.log.append(f"trainer {self.options}")

    def run(self, count):
        try:
            for name in self.random.choices(list(OPERATIONS), OPERATIONS.values(), k=count):
                engine = self.random.choice(self.engines)
                self.log.append(f"{name} {engine.name}")
                started = time.monotonic()
                getattr(self, f"do_{name}")(engine)
                assert time.monotonic() < started + 0.7 * WAIT, "it waited for a timeout"
                self.settle()
            self.repair()
        except BaseException as error:
            error.add_note("\n".join(self.log))
            raise
        finally:
            self.trainer.connection.close()
            self.rival.connection.close()

    def settle(self):
        """No request could have met mixed weights, a stale cache, or another model's number."""
        self.clock += 1
        for engine in self.engines:
            served, engine.served = engine.served, []
            for label, tags, clean in served:
                assert (len(tags), clean) == (1, True), f"{engine.name} served {label}: {tags}"
                assert self.number_of.setdefault(*tags, label) == label
            assert not engine.went_back, f"{engine.name} got an older version"
        given = [(self.sender_of[tag], it) for tag, it in self.number_of.items() if tag]
        assert len(given) == len(set(given)), "one number for two models"
        assert all(number is not None for _, number in given)

    def repair(self):
        for engine in self.engines:
            engine.up = True
        tag = self.next_model(self.trainer)
        version = self.trainer.send(delta=self.random.random() < 0.5).version
        assert self.trainer.sample() == {(it.name, version, tag) for it in self.members}
        self.settle()

    def next_model(self, trainer):
        tag = next(self.tags)
        self.sender_of[tag] = trainer.step(tag)
        return tag

    def do_restart(self, engine):
        engine.restart()

    def do_kill(self, engine):
        engine.up = False

    def do_step(self, engine):
        self.trainer.step(-1)
        self.has_bytes = self.has_bytes == "copy" and "copy"

    def do_toggle(self, engine):
        if engine in self.members and len(self.members) > 1:
            self.trainer.connection.remove(engine)
            self.members = [each for each in self.members if each is not engine]
        elif engine not in self.members and engine.up:
            self.trainer.connection.add(engine)
            self.members = [*self.members, engine]

    def do_rival(self, engine):
        tag, self.is_alone = self.next_model(self.rival), False
        try:
            self.rival.send()
        except TransferError:
            assert not all(each.up for each in self.engines)
        assert all(each.serving[1] == tag for each in self.engines if each.up)

    def do_sample(self, engine):
        up = [each for each in self.members if each.up]
        last = self.number_of.get(self.last), self.last
        foreign = (
            any(each.label and each.tags != {self.last} and each.label >= last[0] for each in up)
            if last[0]
            else True
        )
        current = {each.name for each in up if each.serving == last and each not in self.doubted}
        answers = self.sample()
        if self.is_alone and not foreign:
            expected = {each.name for each in up} if self.has_bytes else current
            assert {(name, *last) for name in expected} <= answers
            assert not expected or {row[1:] for row in answers} == {last}

    def sample(self, **options):
        try:
            answers = self.trainer.sample(**options)
        except TransferError as error:
            self.log.append(f"  {error}")
            return set()
        for name, version, tag in answers:
            assert name in {each.name for each in self.members}
            assert self.number_of.setdefault(tag, version) == version
            assert tag or self.last is None or options, "an engine's first weights were sampled"
        return answers

    def do_send(self, engine):
        tag, delta = self.next_model(self.trainer), self.random.random() < 0.4
        members, before = self.members, {each: each.tags for each in self.engines}
        self.hurt, self.delayed, self.stopped = {it for it in members if not it.up}, [], False
        labelled = []
        with self.patch.context() as patch:
            for each in members:
                at(each, "label", lambda take, it=each: (labelled.append(it), take()))
            self.plan_faults(patch)
            try:
                report, said = self.trainer.send(delta=delta), None
            except (TransferError, KeyboardInterrupt) as error:
                report, said = None, "\n".join([str(error), *getattr(error, "__notes__", ())])
            self.trainer.wait_for_replicas()
        self.log.append(f"  tag {tag}, delta {delta}: {said or report.version}")
        for each in self.engines:
            each.heal()

        stayed = [each for each in members if each in self.members]
        if report:
            assert all(each.serving == (report.version, tag) for each in stayed)
        elif not self.trainer.dead:
            assert self.hurt or self.stopped, "it failed for no reason"
            for each in stayed:
                self.check_statement(each, said, before[each], tag)
        if not self.stopped:
            assert all(it.serving[1:] == (tag,) for it in stayed if it not in self.hurt)

        self.doubted |= self.hurt
        if labelled or any(each.tags == {tag} for each in members):
            self.last, self.is_alone = (
                tag,
                any(it.label and it.serving for it in labelled if it.tags == {tag}),
            )
            self.has_bytes = "copy" if self.options["keep_copy"] else not self.options["sharded"]
            self.doubted = set(self.hurt)
        else:
            self.has_bytes = self.has_bytes == "copy" and "copy"
        self.last = self.last if labelled or self.last != tag else None
        for deliver in self.delayed:
            deliver()
        if self.trainer.dead:
            self.trainer.connection.close()
            self.start_trainer()

    def check_statement(self, engine, said, before, tag):
        lines = re.findall(rf"^{engine.name}: (.*)", said, re.MULTILINE)
        took = re.search(rf"Version (\d+) was committed on .*\b{engine.name}\b", said)
        assert lines or took, f"nothing is said of {engine.name}"
        if took:
            assert engine.serving == (int(took[1]), tag)
        label = (
            "the weights that it started with"
            if engine.label is None
            else f"version {engine.label}"
        )
        for line in lines:
            assert re.search(r"version \d|that it started with", line)
            if "It serves" in line:
                assert f"It serves {label}." in line
                assert not engine.paused
            if "It reports" in line:
                assert f"It reports {label}" in line
            if re.search(r"is left paused[;,]|stays paused|, and is paused", line):
                assert engine.paused
            if "untouched" in line and not engine.has_restarted:
                assert engine.tags == before
            if "It holds" in line:
                assert engine.tags == {tag}

    def plan_faults(self, patch):
        chance, kinds = self.random.random(), []
        if chance < 0.7:
            kinds = [self.random.choice(FAULTS if chance < 0.55 else MEANWHILE)]
        if chance < 0.25:
            kinds.append(self.random.choice(["refused", "unanswered", "overtaken"]))
        engine = self.random.choice(self.members)
        for index, kind in enumerate(kinds):
            steps = RECOVERY if index else STEPS
            if kind in ("restart", "overtaken") and not index:
                steps = MESSAGES  # the engine's own routes take a request from anyone at any time
            elif kind == "overtaken":
                steps = ["cancel", "undo", "restore"]
            elif kind in MEANWHILE:
                steps = ["pause", "load", "finish", "label"]
            step = self.random.choice(steps)
            number = self.random.randint(1, 3) if step == "load" else 1
            self.log.append(f"  {kind} at {step} {number} of {engine.name}")
            at(engine, step, self.fault(kind, engine, patch), number=number)

    def fault(self, kind, engine, patch):
        others = [each for each in self.members if each is not engine]
        outsider = self.random.choice(self.engines)
        press = ctrl_c(patch) if kind == "ctrl-c" else None
        if kind == "late":
            patch.setattr(Patience, "grace", 0.01)

        def strike(take):
            if kind in ("refused", "unanswered", "overtaken", "down", "restart"):
                self.hurt.add(engine)
            self.stopped |= kind in ("ctrl-c", "death")
            match kind:
                case "refused":
                    refuse(take)
                case "unanswered":
                    lose_answer(take)
                case "overtaken":  # it is lost for now, and arrives after the send has ended
                    self.delayed.append(lambda: engine.up and not self.trainer.dead and take())
                    raise TransferError("No answer.")
                case "late":
                    for other in others[:1]:
                        old = other.label
                        other.wait_until(lambda it=other, old=old: it.label != old, 0.2)
                case "down":
                    engine.up = False
                case "restart":
                    engine.restart()
                    engine.has_restarted = True
                case "ctrl-c":
                    return press(take)
                case "death":
                    self.trainer.dead = True
                case "sample":
                    self.sample(timeout=0.1)
                case "add" if outsider not in self.members:
                    self.do_toggle(outsider)
                case "remove":
                    self.do_toggle(engine)
                case "rival":
                    self.refuse_rival()
            return take()

        return strike

    def refuse_rival(self):
        tag = self.next_model(self.rival)
        with pytest.raises(TransferError, match="is updating it"):
            self.rival.send()
        assert not any(tag in each.tags for each in self.engines)


@pytest.mark.parametrize("seed", range(6))
def test_random_operations_and_faults(seed, monkeypatch):
    World(seed, monkeypatch).run(40)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(100, 200))
def test_many_more(seed, monkeypatch):
    World(seed, monkeypatch).run(60)


def _never_looks(self, seconds):
    return self.submit(lambda: self.found)


def _always_serves(self, old, whole, answered):
    return f"It serves version {old.version}."


def _forgets(self):
    return self.now()[0].found.version


MUTANTS = {
    "resumes half an update": (PluginRoutes, "cancel", lambda self, maybe_written: True),
    "keeps the cache": (PluginRoutes, "flush", lambda self: None),
    "misses a restart": (Replica, "look", _never_looks),
    "guesses what is served": (Replica, "_outcome", _always_serves),
    "reuses a number": (Members, "version", property(_forgets)),
    "leaves a laggard out": (Delivery, "_finish_rounds", lambda self: None),
}


@pytest.mark.parametrize("mutant", MUTANTS)
def test_the_model_catches(mutant, monkeypatch):
    monkeypatch.setattr(*MUTANTS[mutant])

    def search():
        for seed in range(40):
            World(seed, monkeypatch).run(40)

    with pytest.raises(AssertionError):
        search()
