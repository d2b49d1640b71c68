"""Trainers in processes of their own, and one engine whose workers run the real handler."""

import contextlib
import functools
import gc
import json
import os
import re
import signal
import socket
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Client, Listener
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import qexport
from qexport import TransferError
from qexport.engines import lease
from qexport.engines.base import Settings, Status
from qexport.engines.connect import ENGINES
from qexport.engines.connection import Connection
from qexport.engines.host_lease import HostLease
from qexport.engines.outgoing import Transports
from qexport.engines.vllm.plugin_routes import PluginRoutes
from qexport.transport.deadline import Deadline
from qexport.wire import messages
from qexport.worker import lease as worker_lease
from qexport.worker.lease import LeaseHeldError
from tests.support.engines.trainers import FORK, TrainerProcess
from tests.support.engines.workers import PLAN, Workers, send

LIVE_TERM, DEAD_TERM = 3.0, 0.3  # a holder that must last gets a margin for a loaded machine
LOOKS = {"claim", "renew", "release", "status", "state", "detach", "probe"}


class Engine:
    """DP 2 by TP 2 behind a socket. As in vLLM, anyone may pause, relabel or resume it.

    Attributes:
        log: The trainer and the step of each request that was taken.
        leases: Without, it answers as the first release's plugin does.
    """

    def __init__(self, folder):
        self.address, self.log, self.leases = str(folder / "s"), [], True
        self.reached, self.go, self._held = threading.Event(), threading.Event(), None
        self._turns, self.paused, self.label = [threading.Lock(), threading.Lock()], False, 0
        self.restart()
        self._listener = Listener(self.address, backlog=16)
        threading.Thread(target=self._accept, daemon=True).start()

    def restart(self):
        self.workers = Workers(0, 0, 0, 0)

    def hold(self, trainer, step, count=1):
        """That request has its effect, and its answer waits for `go`."""
        self._held = trainer, step, count

    def steps(self, trainer):
        return [step for who, step in self.log if who == trainer]

    def serves(self, first, version):
        assert (self.paused, self.label) == (False, version)
        for model, handler in zip(self.workers.models, self.workers.handlers, strict=True):
            assert (model.values(), handler.mixed) == ([[first], [first + 1], [first + 2]], False)

    def call(self, text, index):
        if not self.leases and json.loads(text)["op"] in ("claim", "renew", "release"):
            error = "The message is malformed at op: Input should be 'status', 'check' or so."
            return [{"error": error, "refused": False, "mixed": False}] * 2
        with self._turns[index]:
            replies = [it.handle(text) for it in self.workers.handlers[2 * index :][:2]]
        return replies if self.leases else [it | {"leases": None} for it in replies]

    def close(self):
        self.go.set()
        Client(self.address).close()
        self._listener.close()

    def _take(self, trainer, step, argument):
        reply = None
        if step == "workers":
            step = json.loads(argument)["op"]
            reply, unheard = (self.call(argument, index) for index in (0, 1))
            reply = next(([it] for it in unheard if "error" in it), reply)
        elif step == "state":
            reply = Status(self.label, self.paused)
        elif step == "label":
            self.label = int(argument)
        elif step != "flush":
            self.paused = step == "pause"
        self.log.append((trainer, step))
        if self._held == (trainer, step, self.steps(trainer).count(step)):
            self.reached.set()
            self.go.wait(120)
        return reply

    def _accept(self):
        def answer(client):
            with client, contextlib.suppress(OSError, EOFError):
                client.send(self._take(*client.recv()))

        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=answer, args=(self._listener.accept(),)).start()


class Control:
    """A trainer's way to an `Engine`."""

    pausable = True

    def __init__(self, engine, trainer):
        self.name, self._address, self._trainer = (
            f"unix://{engine.address}",
            engine.address,
            trainer,
        )
        for step in ("pause", "flush", "resume"):
            setattr(self, step, functools.partial(self._ask, step))
        self.status = functools.partial(self._ask, "state")
        self.set_label = functools.partial(self._ask, "label")

    def call_workers(self, method, argument):
        return self._ask("workers", argument)

    def within(self, seconds):
        return self

    def world_size(self, answered):
        return 4

    def __getattr__(self, name):
        """The rest have nothing to do and nothing to say."""
        return lambda *arguments: []

    def _ask(self, step, argument=None):
        with Client(self._address) as client:
            client.send((self._trainer, step, argument))
            return client.recv()


class FirstRelease(PluginRoutes):
    """`tests/first_release` shows that its messages are the first release's."""

    def claim(self, version=None):
        pass


def connect(engines, trainer, kind=PluginRoutes, staged=False):
    transports, settings = (
        Transports(torch.device("cpu"), None),
        Settings(transport="shared-memory"),
    )
    engines = engines if isinstance(engines, list) else [engines]
    routes = [kind(Control(it, trainer), settings, transports, Deadline(60)) for it in engines]
    return Connection(routes, transports, 60, staged=staged)


def held_at(engine, step, count=1, **options):
    """Trainer a, whose version 1 begins with the number 1, once it has got there."""
    engine.hold("a", step, count)
    trainer = TrainerProcess(lambda: send(connect(engine, "a", **options)))
    assert engine.reached.wait(60)
    return trainer


def until(condition):
    end = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.01)


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.setenv("QEXPORT_STAGING_DIR", str(tmp_path))
    with contextlib.ExitStack() as stack:

        def start():
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            return stack.enter_context(contextlib.closing(Engine(folder)))

        yield start


@pytest.fixture
def engine(start):
    return start()


@pytest.fixture(autouse=True)
def term(monkeypatch):
    def set_term(seconds):
        monkeypatch.setattr(lease, "TERM", seconds)

    set_term(LIVE_TERM)
    return set_term


@pytest.fixture
def clock(monkeypatch):
    """The workers' own, which moves only when told to."""
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(worker_lease, "time", clock)
    return clock


def test_a_second_trainer_is_refused_during_a_long_drain(engine, clock):
    with held_at(engine, "pause") as first, connect(engine, "b") as second:
        clock.now += 3600
        with pytest.raises(TransferError) as caught:
            send(second, first=5, version=2)
        holder = rf"Process {first.pid} on '{re.escape(socket.gethostname())}' \(version 1, since 2"
        assert re.search(holder + ".* UTC.*Send once that update is over", str(caught.value))
        assert set(engine.steps("b")) <= LOOKS
        engine.go.set()
        assert first.outcome() == "committed"
        engine.serves(1, version=1)
        send(second, first=5, version=2)
    engine.serves(5, version=2)


def test_the_lease_outlasts_a_slow_encoder_and_one_refusal_stops_every_replica(start, clock):
    free, taken = start(), start()
    with connect(taken, "a") as first, connect([free, taken], "b") as second:
        first.begin(PLAN, 1)
        clock.now += 3600
        with pytest.raises(TransferError, match="is updating it"):
            send(second)
    assert not {"pause", "load"} & {*free.steps("b"), *taken.steps("b")}
    assert free.steps("b").count("release") == 1


@pytest.mark.parametrize(("step", "count"), [("claim", 1), ("pause", 1), ("load", 2), ("label", 1)])
def test_a_successor_takes_over_from_a_killed_trainer(step, count, engine, term):
    term(DEAD_TERM)
    with connect(engine, "b") as second:  # which sees an engine that serves
        held_at(engine, step, count).kill()
        send(second, first=5, version=2)
    engine.serves(5, version=2)


def test_a_successor_that_fails_does_not_resume_the_half_update_that_it_found(engine, term):
    term(DEAD_TERM)
    with connect(engine, "b") as second:
        held_at(engine, "load", 2).kill()
        second.begin(PLAN, 2)
        with pytest.raises(TransferError, match="not serving before"):
            second.commit()
    assert engine.paused


@pytest.mark.parametrize("successor_is", ["writing", "done"])
@pytest.mark.parametrize(
    ("step", "staged"),
    [
        *((it, False) for it in ("attach", "pause", "load", "finish", "flush", "label")),
        ("verify", True),
    ],
)
def test_a_frozen_trainer_that_wakes_under_its_successor_changes_nothing(
    step, staged, successor_is, engine, term
):
    term(DEAD_TERM)
    with held_at(engine, step, staged=staged) as first, connect(engine, "b") as second:
        first.freeze()
        engine.go.set()

        def wake():
            before = len(engine.steps("a"))
            first.wake()
            assert "another trainer took it over" in first.outcome()
            assert not {"pause", "flush", "label", "resume"} & set(engine.steps("a")[before:])

        if successor_is == "writing":
            commit = second.commit
            second.commit = lambda: (wake(), commit())
        send(second, first=5, version=2)
        if successor_is == "done":
            wake()
    engine.serves(5, version=2)


def test_an_answer_from_before_a_freeze_confirms_nothing(term):
    def ask(message):
        if message.op == "renew" and threading.current_thread().name == "qexport-lease":
            raise TransferError("The link is down.")
        reply = workers.answer(message)
        if message.op == "renew" and not successor.token:
            successor.claim(2)  # while the answer waits to be read
        return [reply]

    term(DEAD_TERM)
    workers = worker_lease.WorkerLease()
    first = lease.RenewedLease(ask, "a", Deadline(60))
    successor = lease.RenewedLease(lambda it: [workers.answer(it)], "b", Deadline(60))
    first.claim(1)
    time.sleep(DEAD_TERM)
    with pytest.raises(worker_lease.LeaseLostError):
        first.confirm()
    first.release()
    successor.release()


def test_a_frozen_trainer_that_nobody_replaced_goes_on(engine, term):
    term(DEAD_TERM)
    with held_at(engine, "finish") as first:
        first.freeze()
        time.sleep(2 * DEAD_TERM)
        engine.go.set()
        first.wake()
        assert first.outcome() == "committed"
    engine.serves(1, version=1)


def test_a_timeout_shorter_than_the_term_names_the_remedy(engine, clock):
    with connect(engine, "b") as second:
        held_at(engine, "claim").kill()
        routes = PluginRoutes(Control(engine, "c"), Settings(), second._transports, Deadline(1))
        with pytest.raises(LeaseHeldError, match="`timeout` of"):
            routes.claim()


def test_a_send_adds_two_requests_and_leaves_no_thread(engine, term):
    term(60)
    with connect(engine, "new") as new, connect(engine, "old", FirstRelease) as old:
        for sender in (new, new, old, old):
            before = len(engine.log)
            send(sender)
            steps = [step for _, step in engine.log[before:]]
            assert "qexport-lease" not in [it.name for it in threading.enumerate()]
            if sender is new:
                leased = steps
    assert leased == ["claim", *steps, "release"]


def test_a_remote_llm_gets_no_renewal_during_another_call(term):
    class OneCallAtATime(Workers):
        """As the `vllm.LLM` in an actor with several threads needs."""

        is_remote = True

        def collective_rpc(self, method, args):
            inside.append(json.loads(args[0])["op"])
            calls.append(tuple(inside))
            replies = super().collective_rpc(method, args)
            inside.pop()
            return replies

    term(0.05)
    inside, calls = [], []
    with qexport.connect("vllm", OneCallAtATime(0.1)) as sender:
        commit = sender.commit
        sender.commit = lambda: (until(lambda: any("renew" in it for it in calls)), commit())
        send(sender)
    assert [it for it in calls if len(it) > 1] == []


@pytest.mark.gpu
def test_renewals_stay_on_the_trainers_gpu(term):
    """A new thread starts on the first GPU, where a call would cost each rank a context."""
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")

    def ask(message):
        devices[message.op] = torch.cuda.current_device()
        return [workers.answer(message)]

    term(DEAD_TERM)
    devices, workers = {}, worker_lease.WorkerLease()
    held = lease.RenewedLease(ask, "a", Deadline(60))
    with torch.cuda.device(1):
        torch.ones(1, device="cuda")
        held.claim(1)
        until(lambda: "renew" in devices)
        held.release()
    assert devices == {"claim": 1, "renew": 1, "release": 1}


def test_a_version_may_be_a_numpy_integer():
    with qexport.connect("vllm", engine := Workers()) as sender:
        send(sender, version=np.int64(3))
    assert engine.version == "3"


def test_a_connection_that_is_dropped_in_an_update_stops_renewing(engine, term):
    term(DEAD_TERM)
    connect(engine, "a").begin(PLAN, 1)
    until(
        lambda: (gc.collect(), "qexport-lease" not in [it.name for it in threading.enumerate()])[1]
    )
    with connect(engine, "b") as second:
        send(second)


def test_a_first_release_trainer_is_refused_at_its_check(engine, clock):
    with connect(engine, "old", FirstRelease) as old, connect(engine, "new") as new:
        send(old)
        clock.now += 3600
        routes = PluginRoutes(Control(engine, "new"), Settings(), new._transports, Deadline(60))
        routes.claim(2)  # and has not checked yet, so the workers still know the old one
        routes.status()
        before = len(engine.steps("old"))
        with pytest.raises(TransferError, match=f"Process {os.getpid()} .* is updating it"):
            send(old, first=5, version=3)
        assert set(engine.steps("old")[before:]) - LOOKS == {"check"}
        routes.release()
        send(old, first=5, version=3)
    engine.serves(5, version=3)


def test_first_release_trainers_take_turns_and_hold_a_newer_one_off_while_they_send(engine, clock):
    with connect(engine, "a", FirstRelease) as a, connect(engine, "b", FirstRelease) as b:
        for sender in (a, b, a):
            send(sender)
        with connect(engine, "new") as new, ThreadPoolExecutor() as pool:
            refused = pool.submit(send, new)
            while not refused.done():
                send(a)
            assert "older qexport is updating it" in str(refused.exception())
            clock.now += 3600
            send(new, first=5, version=2)
    engine.serves(5, version=2)


def test_a_first_release_plugin_is_guarded_among_the_trainers_of_a_host(engine):
    with connect(engine, "b") as second:
        send(second, first=9)
        engine.restart()
        engine.leases = False
        send(second, first=7)  # it finds out by claiming
        with held_at(engine, "load", 2) as first:
            before = len(engine.steps("b"))
            with pytest.raises(TransferError, match=rf"Process {first.pid} on .*version 1, since"):
                send(second, first=5, version=2)
            assert set(engine.steps("b")[before:]) <= LOOKS
        send(second, first=5, version=2)
    assert "claim" not in engine.steps("a")
    engine.serves(5, version=2)


class TestWorkers:
    """Messages in orders that only a race brings about."""

    @staticmethod
    def claim(sender, since=0.0):
        holder = messages.Holder(host=sender, pid=1, version=1, since=since, term=5.0)
        return messages.ClaimMessage(sender=sender, seconds=1, holder=holder).to_json()

    @staticmethod
    def say(engine, kind, sender, token, **fields):
        text = kind(sender=sender, seconds=1, lease=token, **fields).to_json()
        return engine.call(text, 0) + engine.call(text, 1)

    def token(self, engine, sender, since=0.0):
        first, _ = (engine.call(self.claim(sender, since), index) for index in (0, 1))
        return first[0]["lease"]["token"]

    def admits(self, engine, sender, token):
        replies = self.say(engine, messages.CheckMessage, sender, token, plan=PLAN.to_json())
        return ["error" not in reply for reply in replies]

    def test_two_claims_that_reach_the_engines_in_different_orders(self, engine):
        a, b = self.claim("a"), self.claim("b")
        unheard = engine.call(b, 1) + engine.call(a, 1)
        won, lost = (engine.call(it, 0)[0]["lease"] for it in (a, b))
        assert not any("error" in reply for reply in unheard)
        assert (lost["token"], lost["holder"]) == (None, won["holder"])
        assert self.admits(engine, "a", won["token"]) == [True] * 4
        assert self.admits(engine, "b", won["token"]) == [False] * 4
        assert self.admits(engine, "b", None) == [False] * 4

    def test_a_renewal_that_waits_behind_a_rivals_claim_keeps_the_lease(self, engine, clock):
        token = self.token(engine, "a")
        for _ in range(20):
            clock.now += 3600  # one long forward pass
            assert [self.token(engine, "b") for _ in range(2)] == [None, None]
            assert self.say(engine, messages.RenewMessage, "a", token)[0]["lease"]["token"] == token

    def test_time_spent_on_the_holders_message_is_not_silence(self, engine, clock):
        engine.workers.models[0].check = lambda plan: setattr(clock, "now", clock.now + 3600) or []
        token = self.token(engine, "a")
        assert self.admits(engine, "a", token) == [True] * 4
        assert not any(self.token(engine, "b") for _ in range(20))

    def test_a_token_from_before_a_restart(self, engine):
        old = [self.token(engine, "a", since=float(it)) for it in range(3)][-1]
        engine.restart()
        new = self.token(engine, "b")
        assert self.admits(engine, "a", old) == [False] * 4
        assert self.admits(engine, "b", new) == [True] * 4

    def test_a_trainers_own_late_claim_and_release_do_not_end_its_next_update(self, engine):
        first, second = (self.token(engine, "a", since) for since in (1.0, 3.0))
        assert self.token(engine, "a", since=2.0) is None
        self.say(engine, messages.ReleaseMessage, "a", first)
        assert self.admits(engine, "a", second) == [True] * 4

    def test_a_probe_or_a_status_is_no_claim(self, engine):
        token = self.token(engine, "a")
        for kind in (messages.StatusMessage, messages.ProbeMessage):
            assert not any("error" in reply for reply in self.say(engine, kind, "doctor", None))
        assert self.admits(engine, "a", token) == [True] * 4


class TestHostLease:
    URL = "http://127.0.0.1:8000"  # only a name: nothing is sent to it

    @pytest.fixture(autouse=True)
    def folder(self, tmp_path, monkeypatch):
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    def test_one_holder_at_a_time_and_no_file_is_left(self, tmp_path):
        inside, overlaps, grants = (FORK.Value("i", 0) for _ in range(3))

        def contend():
            mine = HostLease(self.URL)
            for _ in range(300):
                with contextlib.suppress(LeaseHeldError):
                    mine.claim(1)
                    for step in (1, -1):
                        with inside.get_lock():
                            inside.value += step
                            overlaps.value += inside.value > 1
                            grants.value += 1
                        os.sched_yield()
                    mine.release()

        with TrainerProcess(contend) as a, TrainerProcess(contend) as b:
            contend()
            assert a.outcome() == b.outcome() == "committed"
        assert (overlaps.value, list(tmp_path.glob(".qexport*"))) == (0, [])
        assert grants.value

    def test_a_child_that_was_forked_during_an_update_does_not_keep_it(self):
        first, second = HostLease(self.URL), HostLease("http://localhost:8000")
        first.claim(1)
        with TrainerProcess(threading.Event().wait):
            with pytest.raises(LeaseHeldError):
                second.claim(2)
            first.release()
            second.claim(2)
        second.release()

    def test_the_child_of_a_killed_trainer_does_not_keep_it(self):
        def train():
            held = HostLease(self.URL)
            held.claim(1)
            if not os.fork():  # as a pool of workers does
                children.put(os.getpid())
            threading.Event().wait()

        children, successor = FORK.Queue(), HostLease(self.URL)
        with TrainerProcess(train):
            child = children.get(timeout=60)
        try:
            successor.claim(2)
        finally:
            os.kill(child, signal.SIGKILL)
        successor.release()

    def test_a_child_does_not_release_it(self):
        first = HostLease(self.URL)
        first.claim(1)
        with TrainerProcess(first.release) as child:
            assert child.outcome() == "committed"
        with pytest.raises(LeaseHeldError):
            HostLease(self.URL).claim(2)
        first.release()

    def test_without_a_temporary_folder_the_update_goes_on(self, tmp_path, monkeypatch, caplog):
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "gone"))
        with qexport.connect("vllm", engine := Workers()) as sender:
            send(sender, first=5)
            send(sender, version=2)
        assert engine.models[0].values() == [[1], [2], [3]]
        assert caplog.text.count("Other trainers are not kept from") == 1

    @pytest.mark.parametrize("engine", ["lmdeploy", "ms-swift"])
    def test_an_unmodified_engine(self, engine):
        transports, deadline = Transports(torch.device("cpu"), None), Deadline(60)
        with socket.create_server(("127.0.0.1", 0)) as unanswering:
            url = f"http://127.0.0.1:{unanswering.getsockname()[1]}"
            first, second = (ENGINES[engine](url, Settings(), transports, deadline) for _ in "ab")
        first.claim(7)
        with pytest.raises(LeaseHeldError, match="version 7"):
            second.claim(8)
        first.release()
        second.claim(8)
        second.release()
