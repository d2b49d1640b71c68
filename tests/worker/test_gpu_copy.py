"""Staged updates into an engine on a GPU."""

import pytest
import torch

import qexport
from qexport.transport.base import WorkerInfo
from qexport.transport.gpu_memory import DEVICE_VARIABLE
from qexport.worker.handler import UpdateHandler
from tests.support.cuda import simulator
from tests.support.deltas import Engine, Trainer, costs, is_full, plan_of, same
from tests.support.engines.workers import Workers

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _by_default(monkeypatch):
    monkeypatch.delenv(DEVICE_VARIABLE, raising=False)


@pytest.fixture
def pair():
    trainer = Trainer()
    engine = Engine(trainer, "cuda")
    trainer.send(engine)
    return trainer, engine


def mixed_step(trainer):
    """Some buckets come whole, and some blocks of others."""
    trainer.step().step(1, ["down", "norm"]).raw["embed"][-100_000:] ^= 1
    return trainer


@pytest.mark.parametrize("asked", ["auto", "cpu"])
def test_the_engine_ends_as_after_a_full_update_from_any_stream(pair, asked, monkeypatch):
    trainer, engine = pair
    monkeypatch.setenv(DEVICE_VARIABLE, asked)
    for delta, size in ((True, 150_000), (True, 1), (False, 7000), (True, 1 << 30), (True, 7000)):
        with torch.cuda.stream(torch.cuda.Stream()):
            mixed_step(trainer).send(engine, delta=delta, bucket_size=size)
        assert same(engine.served(), trainer.weights())


@pytest.mark.parametrize("name", ["embed", "down"])
def test_a_load_that_fails_is_undone(pair, name):
    (trainer, engine), failures = pair, [torch.OutOfMemoryError("out of memory")]

    def fail_once(loading):
        if loading == name and failures:
            raise failures.pop()

    engine.on_load = fail_once
    with pytest.raises(qexport.TransferError, match="out of memory"):
        mixed_step(trainer).send(engine)
    assert same(engine.served(), trainer.history[1])
    for _ in range(2):
        trainer.step().send(engine)
        assert same(engine.served(), trainer.weights())


def test_an_update_that_is_given_up_leaves_no_trace(pair):
    trainer, engine = pair
    other = Trainer(seed=1)
    engine.begin_update(trainer.plan, 7, engine._held)
    engine.send(next(other.buckets()))
    engine.abort()
    assert not is_full(trainer.step().send(engine))
    assert same(engine.served(), trainer.weights())


def test_a_loader_that_works_in_place_spoils_no_later_version(pair):
    trainer, engine = pair
    load = engine._load
    engine._load = lambda tensors: (load(tensors), tensors["up"].data.zero_())
    for _ in range(2):
        assert not is_full(trainer.step().send(engine))
        assert same(engine.served(), trainer.weights())


@pytest.mark.parametrize("asked", ["auto", "cpu"])
def test_workers_that_share_a_host_copy(asked, monkeypatch, tmp_path):
    monkeypatch.setenv(DEVICE_VARIABLE, asked)
    monkeypatch.setenv("QEXPORT_STAGING_DIR", str(tmp_path))
    trainer, workers, device = Trainer(), Workers(0, 0), torch.device("cuda", 0)
    infos = [WorkerInfo(rank, device) for rank in range(2)]
    workers.handlers = list(map(UpdateHandler, workers.models, infos))
    with qexport.connect("vllm", workers, transport="shared-memory") as engine:
        for step in range(3):
            assert is_full(mixed_step(trainer).send(engine)) == (step == 0)
            for model in workers.models:
                assert all(tensor.is_cuda for tensor in model.weights.values())
                assert same({n: it.cpu() for n, it in model.weights.items()}, trainer.weights())


def many(count):
    return plan_of([(f"w{n}", (256_000 // count,), "uint8", n, "values") for n in range(count)])


@pytest.mark.simulated
def test_only_changes_cross_and_the_work_does_not_grow_with_the_tensors():
    work = []
    for count in (2, 50):
        trainer = Trainer(plan=many(count))
        engine = Engine(trainer, "cuda")
        costs()
        trainer.send(engine, bucket_size=128_000)
        assert costs()["h2d"] == 256_000
        for changes in (10, 1000):
            trainer.raw["w1"][:changes] ^= 1
            trainer.send(engine, bucket_size=128_000)
            found = costs()
            assert (found["h2d"], found["d2h"], found["pageable"]) == (9 * changes, 16, 0)
            work.append((found["launch"], found["sync"]))
    assert len(set(work)) == 1


@pytest.mark.simulated
@pytest.mark.parametrize("delta", [True, False])
def test_without_a_copy_there_the_reload_is_from_pinned_memory_and_never_waits(delta, monkeypatch):
    monkeypatch.setenv(DEVICE_VARIABLE, "cpu")
    trainer = Trainer(plan=many(50))
    engine = Engine(trainer, "cuda")
    trainer.send(engine, delta=delta)
    simulator.counts.clear()
    trainer.step().send(engine, delta=delta)
    assert simulator.totals()["pageable"] == 0
    assert +costs() == {"h2d": 256_000}


@pytest.mark.simulated
@pytest.mark.parametrize("asked", ["auto", "cuda"])
@pytest.mark.parametrize("held", [True, False])
def test_a_full_gpu_still_gets_its_update(asked, held, monkeypatch):
    monkeypatch.setenv(DEVICE_VARIABLE, asked if held else "cpu")
    trainer = Trainer()
    engine = Engine(trainer, "cuda")
    trainer.send(engine)
    monkeypatch.setenv(DEVICE_VARIABLE, asked)
    with simulator.hardware(total_memory=torch.cuda.memory_allocated()):
        assert not is_full(mixed_step(trainer).send(engine))
    assert same(engine.served(), trainer.weights())
    trainer.step().send(engine)
    assert same(engine.served(), trainer.weights())


@pytest.mark.simulated
def test_one_wait_takes_a_gpus_bucket_into_both_copies(pair):
    trainer, engine = pair
    trainer.device = "cuda"
    engine.begin_update(trainer.plan, 2, engine._held)
    for bucket in trainer.step().buckets():
        costs()
        engine.send(bucket)
        assert costs()["sync"] == 1
        with torch.cuda.stream(torch.cuda.Stream()):
            bucket.data.zero_()  # it is the sender's again
        torch.cuda.synchronize()
    engine.commit_update()
    assert same(engine.served(), trainer.weights())


def test_a_gpus_bucket_that_the_host_copy_refuses_is_not_loaded(pair):
    trainer, engine = pair
    engine.begin_update(trainer.plan, 2, engine._held)
    engine._staged.put_all(trainer.step().weights().items())
    with pytest.raises(qexport.TransferError, match="came twice"):
        engine.send(next(Trainer(seed=1, device="cuda").buckets()))
    engine.commit_update()
    assert same(engine.served(), trainer.weights())
