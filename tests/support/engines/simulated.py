"""Engines in this process, for faults in any order. The routes and the handler are the real ones.

A model is known by its tag, a number that the trainer writes into each of its tensors. What stands
in for vLLM is its pause, version and cache, so a drain or a lost connection is only as scripted.
"""

import copy
import json
import signal
import threading

import torch

import qexport
from qexport.engines.base import Settings, Status
from qexport.engines.connection import Connection
from qexport.engines.distribution import Sampling
from qexport.engines.opener import Opener
from qexport.engines.outgoing import Transports
from qexport.engines.sampling import Answer, Sampler
from qexport.engines.vllm.plugin_routes import PluginRoutes
from qexport.errors import TransferError
from qexport.transport.base import WorkerInfo
from qexport.worker.handler import UpdateHandler
from tests.support.models import tiny

WAIT = 60
_SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
_BUCKET_SIZE = 8400


class Engine:
    """A server. Unless it `queues`, it turns requests away while it is paused.

    Attributes:
        before: Called with each step's name and a function that takes it, in place of the step.
        went_back: It was given a lower version than it had.
        served: Every `(version, tags, cache is of those weights)` that a request could have met.
    """

    def __init__(self, name, label=None, *, queues=True):
        self.name, self.steps, self.served, self._queues = name, [], [], queues
        self.went_back = False
        self.heal()
        self.changed, self._worker = threading.Condition(), threading.RLock()
        self.restart()
        self.label = label

    def heal(self):
        self.before, self.has_restarted = lambda step, take: take(), False

    def restart(self):
        with self._worker, self.changed:
            self.up, self.paused, self.label, self._cached = True, False, None, {0}
            self._tags, self._count = {}, 1
            self._handler = UpdateHandler(self, WorkerInfo(0, torch.device("cpu")), alone=True)
            self.changed.notify_all()

    @property
    def tags(self):
        return {*self._tags.values(), *([0] if len(self._tags) < self._count else [])}

    @property
    def serving(self):
        """Its version and tag, or `None`."""
        with self.changed:
            return (self.label, *self.tags) if self.up and not self.paused else None

    def wait_until(self, condition, seconds=WAIT):
        with self.changed:
            return self.changed.wait_for(condition, seconds)

    def set(self, **state):
        with self.changed:
            self.went_back |= (state.get("label", self.label) or 0) < (self.label or 0)
            vars(self).update(state)
            if not self.paused:
                self._cached = self._cached or self.tags
                self.served.append((self.label, frozenset(self.tags), self._cached == self.tags))
            self.changed.notify_all()

    def handle(self, message):
        with self._worker:
            return [self._handler.handle(message)]

    def answer(self, timeout):
        with self.changed:
            if not self.changed.wait_for(lambda: not self.paused, timeout * self._queues):
                raise TransferError("No answer to the request.")
            tokens = [ord(self.name), *self.tags]
            return Answer(tokens, [0.0] * len(tokens), "stop", self.label)

    # As the handler's loader.

    def check(self, plan):
        self._count = len(plan.tensors)
        return []

    def open(self): ...
    def seal(self): ...

    def load(self, tensors):
        tags = {name: int(tensor.flatten()[0]) for name, tensor in tensors}
        self.set(_tags=self._tags | tags)


class Link:
    """One connection's `Control` of an engine."""

    pausable = True

    def __init__(self, engine, is_cut, spared):
        self.name, self._engine, self._is_cut, self._closed = engine.name, engine, is_cut, False
        self._spared = spared

    def status(self):
        return self._step("status", lambda: Status(self._engine.label, self._engine.paused))

    def call_workers(self, method, message):
        op = json.loads(message)["op"]
        return self._step("workers" if op == "status" else op, lambda: self._engine.handle(message))

    def pause(self):
        self._step("pause", lambda: self._engine.set(paused=True))

    def flush(self):
        self._step("flush", lambda: self._engine.set(_cached=None))

    def set_label(self, label):
        self._step("label", lambda: self._engine.set(label=int(label)))

    def resume(self):
        self._step("resume", lambda: self._engine.set(paused=False))

    def sampler(self, request):
        def ask(prompt, request):
            return [self._step("generate", lambda: self._engine.answer(request.timeout))]

        def version():
            return self._step("version", lambda: self._engine.label)

        return Sampler(self.name, ask, Sampling(), version)

    def within(self, seconds):
        return self

    def world_size(self, answered):
        return answered

    def close(self):
        self._closed = True
        self._engine.steps.append("close")

    def check(self, plan): ...
    def require_idle(self): ...
    def own_address(self): ...

    def notes(self):
        return []

    wake_weights = notes

    def _step(self, name, work):
        def take():
            if self._closed or self._is_cut() or not self._engine.up:
                raise TransferError("Connection refused.")
            self._engine.steps.append(name)
            return work()

        return take() if self._spared or self._is_cut() else self._engine.before(name, take)


class Trainer:
    """A real export and connection.

    Args:
        sharded: Its export cannot give a version again, as one across ranks cannot.
        spared: Its requests meet no fault.
    """

    def __init__(self, engines, *, sharded=False, spared=False, model=None, pause=True, **options):
        self.model, self.dead = model or small_model(), False
        self.export = qexport.export_for_rollout(self.model)
        transports = Transports(torch.device("cpu"), None)

        def open_routes(engine, *rest):
            return PluginRoutes(Link(engine, lambda: self.dead, spared), *rest)

        opener = Opener(open_routes, Settings(pause=pause, transport="direct"), transports, WAIT)
        routes = [opener.open(each, []) for each in engines]
        kind = _WithoutReplay if sharded else Connection
        self.connection = kind(routes, transports, WAIT, opener=opener, **options)

    def twin(self):
        return copy.deepcopy(self.model)

    def wait_for_replicas(self):
        """For calls that a send has left running."""
        update = self.connection._update
        for replica in update.replicas if update else ():
            replica.submit(lambda: None).result(WAIT)

    def step(self, tag):
        with torch.no_grad():
            for parameter in self.model.parameters():
                parameter.view(-1)[0] = tag
        return self

    def send(self, timeout=WAIT, **options):
        options |= {"bucket_size": _BUCKET_SIZE, "timeout": timeout}
        return self.export.send(self.connection, **options)

    def sample(self, count=6, timeout=WAIT):
        """`(engine's name, version, tag)` of the answers. A mix has more tags."""
        found = qexport.sample(self.connection, [[1]] * count, timeout=timeout)
        rows = zip(found.rows(), found.versions, strict=True)
        return {(chr(row[0][0]), version, *row[0][1:]) for row, version in rows}


class _WithoutReplay(Connection):
    def take_replay(self, replay):
        super().take_replay(None)


def small_model():
    return tiny(**_SIZES)


def at(engine, step, fault, *, number=1):
    """Call `fault(take)` in place of the `number`th such step."""
    earlier, count = engine.before, iter(range(1, 1 << 30))

    def before(name, take):
        if name == step and next(count) == number:
            return fault(lambda: earlier(name, take))
        return earlier(name, take)

    engine.before = before


def refuse(take):
    raise TransferError("It was refused.")


def lose_answer(take):
    take()
    raise TransferError("No answer.")


def ctrl_c(monkeypatch, heard=None):
    """A fault that presses Ctrl-C, and takes its step once the connection has heard of that."""
    heard, interrupt = heard or threading.Event(), Connection.interrupt
    monkeypatch.setattr(Connection, "interrupt", lambda self: (interrupt(self), heard.set()))

    signal.signal(signal.SIGURG, lambda *_: None)

    def press(take):
        main = threading.main_thread().ident
        signal.pthread_kill(main, signal.SIGINT)
        for _ in range(10 * WAIT):  # Python misses a signal that comes just as a wait begins
            if heard.wait(0.1):
                break
            signal.pthread_kill(main, signal.SIGURG)
        return take()

    return press
