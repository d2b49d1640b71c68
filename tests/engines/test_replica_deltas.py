"""Replicas whose workers are processes that run the real handler. Only the model is a toy."""

import contextlib
import json
import multiprocessing
import os
import resource
import signal
import threading

import pytest
import torch

import qexport
from qexport.engines.base import Settings, Status
from qexport.engines.connection import Connection
from qexport.engines.outgoing import Transports
from qexport.engines.vllm.plugin_routes import PluginRoutes
from qexport.transport.base import WorkerInfo
from qexport.transport.deadline import Deadline
from qexport.worker.handler import UpdateHandler
from qexport.worker.shared_copy import DIRECTORY_VARIABLE
from tests.support.deltas import TENSORS, Trainer, die, in_child, is_full, plan_of, same

FORK = multiprocessing.get_context("fork")
STEPS = ["status", "stage", "load", "verify", "pause", "finish", "keep", "flush", "label", "resume"]


class Toy:
    """`weights` are shared with the test. `failures` counts down the loads that are to fail."""

    def __init__(self, weights):
        self.weights = {name: tensor.share_memory_() for name, tensor in weights.items()}
        self.failures = FORK.Value("i", 0)

    def check(self, plan):
        return []

    def open(self): ...
    def seal(self): ...

    def load(self, tensors):
        for name, tensor in tensors:
            if name == "up" and self.failures.value:
                self.failures.value -= 1
                raise MemoryError("out of memory")
            self.weights[name].copy_(tensor)


def work(pipe, toy, rank, alone, largest_file):
    torch.set_num_threads(1)
    if largest_file:
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, largest_file))
    handler = UpdateHandler(toy, WorkerInfo(rank, torch.device("cpu")), alone=alone)
    while True:
        pipe.send(handler.handle(pipe.recv()))


class Replica:
    """Stands where vLLM's scheduler does. `before(step)` is called ahead of each of `STEPS`."""

    pausable = True

    def __init__(self, name, trainer, workers=2, largest_file=None):
        self.name, self.before, self.steps = name, lambda step: None, []
        self._settings, self._processes = (trainer, workers, largest_file), []
        self._paused, self._version = FORK.Value("i", 0), FORK.Value("i", 0)
        self._turn = threading.Lock()
        self.restart()

    def restart(self):
        self.kill()
        trainer, workers, largest_file = self._settings
        self.toys = [
            Toy({n: t.clone() for n, t in trainer.history[0].items()}) for _ in range(workers)
        ]
        self._pipes, self._paused.value, self._version.value = [], 0, 0
        for rank, toy in enumerate(self.toys):
            near, far = FORK.Pipe()
            process = FORK.Process(target=work, args=(far, toy, rank, workers == 1, largest_file))
            process.start()
            far.close()
            self._pipes.append(near)
            self._processes.append(process)

    def kill(self):
        while self._processes:
            process = self._processes.pop()
            process.kill()
            process.join()

    @property
    def paused(self):
        return bool(self._paused.value)

    def serves(self, trainer, version):
        assert not self.paused
        assert self._version.value == version
        assert all(same(toy.weights, trainer.history[version]) for toy in self.toys)

    def status(self):
        return Status(self._version.value, self.paused)

    def call_workers(self, method, message):
        aside = ("claim", "renew", "release", "greet", "reserve", "receive", "poll")
        if (op := json.loads(message)["op"]) not in aside:
            self._step(op)
        with self._turn:
            if not self._processes:
                raise qexport.TransferError("Connection refused.")
            for pipe in self._pipes:
                pipe.send(message)
            return [pipe.recv() for pipe in self._pipes]

    def within(self, seconds):
        return self

    def pause(self):
        self._step("pause")
        self._paused.value = 1

    def check(self, plan): ...

    def flush(self):
        self._step("flush")

    def set_label(self, label):
        self._step("label")
        self._version.value = int(label)

    def resume(self):
        self._step("resume")
        self._paused.value = 0

    def wake_weights(self):
        return []

    def world_size(self, answered):
        return answered

    def own_address(self):
        return "127.0.0.1"

    def close(self): ...

    def _step(self, step):
        self.before(step)
        if not self._processes:
            raise qexport.TransferError("Connection refused.")
        self.steps.append(step)


def connect(*replicas, staged=False, transport="auto"):
    transports, settings = Transports(torch.device("cpu"), None), Settings(transport=transport)
    engines = [PluginRoutes(each, settings, transports, Deadline(20)) for each in replicas]
    return Connection(engines, transports, 20, staged=staged)


@pytest.fixture
def trainer():
    return Trainer()


@pytest.fixture
def start(trainer, tmp_path, monkeypatch):
    monkeypatch.setenv(DIRECTORY_VARIABLE, str(tmp_path))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with contextlib.ExitStack() as stack:

        def start(name="a", **options):
            replica = Replica(name, trainer, **options)
            stack.callback(replica.kill)
            return replica

        yield start


@pytest.mark.parametrize("transport", ["shared-memory", "broadcast"])
def test_workers_share_one_copy_and_pause_only_to_load(trainer, start, tmp_path, transport):
    replica = start(workers=3)
    with connect(replica, transport=transport) as engine:
        assert is_full(trainer.step().send(engine))
        for share in (1e-3, 1, 1e-3, 1):
            replica.steps.clear()
            receipt = trainer.step(share).send(engine)
            assert not is_full(receipt)
            assert (receipt.bytes_saved > 100 * receipt.bytes_sent) == (share < 1)
            assert list(dict.fromkeys(replica.steps)) == STEPS
            replica.serves(trainer, trainer.version)
    (copy,) = tmp_path.glob("*/weights-*")
    assert 1 <= copy.stat().st_blocks * 512 / trainer.plan.total_bytes < 1.1


def test_a_lone_worker_needs_no_file(trainer, start, monkeypatch, tmp_path):
    monkeypatch.delenv(DIRECTORY_VARIABLE)
    replica = start(workers=1)
    with connect(replica) as engine:
        assert [is_full(trainer.step().send(engine)) for _ in range(2)] == [True, False]
    replica.serves(trainer, 2)


@pytest.mark.parametrize("staged", [True, False])
def test_full_updates_are_staged_on_request(trainer, start, staged, tmp_path):
    replica = start()
    with connect(replica, staged=staged) as engine:
        trainer.step().send(engine)
        replica.steps.clear()
        trainer.step().send(engine, delta=False)
        assert (replica.steps.index("load") < replica.steps.index("pause")) == staged
        assert bool(list(tmp_path.glob("*/weights-*"))) == staged
        replica.serves(trainer, 2)
        assert is_full(trainer.step().send(engine))
        replica.serves(trainer, 3)


@pytest.mark.parametrize("how", ["restarted", "missed a step", "joined late"])
def test_a_replica_without_the_base_catches_up_after_the_others_serve(trainer, start, how):
    a, b = start("a"), start("b")
    with connect(a) if how == "joined late" else connect(a, b) as engine:
        trainer.step().send(engine)
        if how == "missed a step":
            b.before = lambda step: 1 / (step != "load")
            with pytest.raises(qexport.TransferError, match="committed on a"):
                trainer.step().send(engine)
            b.serves(trainer, 1)
        elif how == "restarted":
            b.restart()
        with connect(a, b) if how == "joined late" else engine as both:
            if how == "joined late":
                engine.close()
            b.before = lambda step: step == "stage" and a.serves(trainer, trainer.version)
            receipt = trainer.step().send(both)
            assert [note.partition(":")[0] for note in receipt.notes] == ["Sent in full to b"]
            assert receipt.bytes_saved > 100 * receipt.bytes_sent
            b.serves(trainer, trainer.version)
            b.before = lambda step: None
            assert trainer.step().send(both).notes == ()
            b.serves(trainer, trainer.version)


@pytest.mark.parametrize("delta", [True, False])
def test_a_load_that_fails_in_one_worker_is_undone_in_all(trainer, start, delta):
    replica = start()
    with connect(replica, staged=True) as engine:
        trainer.step().send(engine, delta=delta)
        replica.toys[1].failures.value = 1
        with pytest.raises(qexport.TransferError, match=r"out of memory.*keeps its old version"):
            trainer.step().step(1, ["down"]).send(engine, delta=delta)
        replica.serves(trainer, 1)
        trainer.send(engine, delta=delta)
        replica.serves(trainer, 3)


@pytest.mark.parametrize(("before", "failures"), [(0, 1), (1, 2)])
def test_without_a_way_back_the_engine_stays_paused(trainer, start, before, failures):
    replica = start()
    with connect(replica) as engine:
        for _ in range(before):
            trainer.step().send(engine)
        replica.toys[0].failures.value = failures
        with pytest.raises(qexport.TransferError, match="left paused"):
            trainer.step().send(engine)
        assert replica.paused
        trainer.send(engine)
        replica.serves(trainer, trainer.version)


def test_a_full_staging_disk_is_an_error_before_the_pause(trainer, start):
    replica = start(largest_file=1 << 20)
    with connect(replica) as engine:
        with pytest.raises(qexport.TransferError, match=r"cannot be kept in .*weights-"):
            trainer.step().send(engine)
        assert "pause" not in replica.steps
        replica.serves(trainer, 0)
        trainer.send(engine, delta=False)
        replica.serves(trainer, 2)


@pytest.mark.parametrize("step", STEPS)
def test_an_engine_killed_at_any_step_holds_no_other_back(trainer, start, step):
    a, b = start("a"), start("b")
    with connect(a, b) as engine:
        trainer.step().send(engine)
        b.before = lambda now: now == step and b.kill()
        with pytest.raises(qexport.TransferError, match="Version 2 was committed on a"):
            trainer.step().send(engine)
        a.serves(trainer, 2)
        b.before = lambda now: None
        b.restart()
        assert trainer.step().send(engine).bytes_saved > 0
        a.serves(trainer, 3)
        b.serves(trainer, 3)


@pytest.mark.parametrize("step", STEPS)
def test_a_trainer_killed_at_any_step_leaves_a_whole_version(trainer, start, step, monkeypatch):
    monkeypatch.setattr("qexport.engines.lease.TERM", 0.5)
    replica = start()

    def run():
        engine = connect(replica)
        trainer.step().send(engine)
        loads = iter(range(9))  # of the loads, the third
        replica.before = lambda now: now == step and (now != "load" or next(loads) == 2) and die()
        trainer.step().send(engine)

    assert in_child(run) == -signal.SIGKILL
    for version in (1, 2):
        trainer.history[version] = trainer.step().weights()
    loaded = 2 if STEPS.index(step) > STEPS.index("finish") else 1
    assert all(same(toy.weights, trainer.history[loaded]) for toy in replica.toys)
    assert replica.paused == (STEPS.index(step) > STEPS.index("pause"))
    with connect(replica) as engine:
        assert is_full(trainer.step().send(engine, version=7))
        assert not is_full(trainer.step().send(engine))
    replica.serves(trainer, 8)


def test_a_killed_engine_leaves_no_file(trainer, start, tmp_path):
    replica = start()
    with connect(replica) as engine:
        trainer.send(engine)
    assert os.listdir(tmp_path)
    replica.kill()
    deadline = Deadline(20)
    while os.listdir(tmp_path):
        deadline.left("the removal")


def test_a_trainer_that_orders_its_tensors_otherwise_is_undone_or_takes_over(
    trainer, start, tmp_path
):
    replica, other = start(), Trainer(seed=1, plan=plan_of(TENSORS[::-1]))
    with connect(replica) as engine:
        trainer.step().send(engine)
        replica.toys[1].failures.value = 1
        with pytest.raises(qexport.TransferError, match="keeps its old version"):
            other.send(engine, version=5)
        replica.serves(trainer, 1)
        assert [is_full(other.step().send(engine)) for _ in range(2)] == [True, False]
    replica.serves(other, 7)
    assert len(list(tmp_path.glob("*/weights-*"))) == 1
