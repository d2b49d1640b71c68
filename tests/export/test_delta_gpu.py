"""Deltas that a GPU finds: the same bytes as the host's, and only the changes cross PCIe."""

import gc
import importlib.util
import weakref

import pytest
import torch

import qexport
from qexport.export.export import state_of
from qexport.transport.gpu_memory import DEVICE_VARIABLE
from tests.support.cuda import simulator
from tests.support.deltas import SMALL, Engine, Trainer, costs, is_full, plan_of, same
from tests.support.engines.gpu_workers import GpuWorker, fingerprint
from tests.support.exports import quantized

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _by_default(monkeypatch):
    monkeypatch.delenv(DEVICE_VARIABLE, raising=False)


@pytest.fixture
def pair():
    trainer = Trainer(plan=plan_of(SMALL), device="cuda")
    engine = Engine(trainer)
    assert is_full(trainer.send(engine))
    return trainer, engine


def on_host(report):
    return [note for note in report.notes if note.startswith("Compared on the host")]


def files(folder):
    return {it.relative_to(folder): it.read_bytes() for it in folder.rglob("*") if it.is_file()}


def gpu_copy(trainer):
    (baseline,) = state_of(trainer.export).baselines._owners
    return baseline.gpu._memory and weakref.ref(baseline.gpu._memory[0])


def written(device, folder, tensors, steps):
    trainer = Trainer(plan=plan_of(tensors), device=device)
    directory, reports = qexport.VersionDirectory(folder), []
    for step in [lambda trainer: None, *steps]:
        step(trainer)
        reports.append(trainer.send(directory))
    assert not any(map(on_host, reports))
    return files(folder), [(it.changed, it.bytes_sent) for it in reports]


def test_patches_hashes_and_counts_are_the_hosts(tmp_path):
    def a_quarter(trainer):  # the most that is listed, and one more
        trainer.raw["q"][:1680] ^= 1
        trainer.raw["down"][: 4 * 30_113 : 4] ^= 1
        trainer.raw["norm"] ^= 0xFF

    steps = [
        lambda trainer: None,
        lambda trainer: trainer.step(0.002),
        lambda trainer: trainer.step(0.1, ["k", "q"]).step(0.28, ["up"]).step(1, ["down"]),
        a_quarter,
    ]
    found = [written(device, tmp_path / device, SMALL, steps) for device in ("cpu", "cuda")]
    assert found[0] == found[1]


def test_long_gaps_in_a_tensor_of_two_blocks(tmp_path):
    def step(trainer):
        trainer.raw["w"][[0, 65537, 300_000, (1 << 20) - 1, 1 << 20, -1]] ^= 0x80

    tensors = [("w", ((1 << 20) + 100,), "uint8", 0, "values")]
    found = [written(device, tmp_path / device, tensors, [step]) for device in ("cpu", "cuda")]
    assert found[0] == found[1]


def test_a_real_export_from_any_stream_equals_a_full_update(tmp_path):
    model = quantized("fp8_channel", num_hidden_layers=1).cuda()
    export = qexport.export_for_rollout(model, layout="compressed-tensors")
    engine = qexport.LocalEngine(export.save(tmp_path / "start"), device="cuda")
    for _ in range(2):
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream), torch.no_grad():
            for parameter in model.parameters():
                parameter.view(-1)[::97].neg_()
            report = export.send(engine, delta=True, bucket_size=100_000)
        torch.cuda.current_stream().wait_stream(stream)
    assert 0 < report.changed < 0.011
    assert report.notes == ()
    cold = qexport.LocalEngine(export.save(tmp_path / "cold"), device="cuda")
    assert same(engine.model.state_dict(), cold.model.state_dict())


@pytest.mark.parametrize("where", ["the trainer", "the engine", "the commit"])
def test_a_failure_leaves_no_mixed_baseline(pair, where, monkeypatch):
    trainer, engine = pair
    copy, buckets = gpu_copy(trainer), trainer.step().buckets

    def fail(*arguments):
        raise qexport.TransferError("injected")

    def two_buckets(size):
        yield from list(buckets(size))[:2]
        fail()

    with monkeypatch.context() as patched:
        if where == "the trainer":
            patched.setattr(trainer, "buckets", two_buckets)
        else:
            patched.setattr(engine, "send_patch" if where == "the engine" else "_check", fail)
        with pytest.raises(qexport.TransferError, match="injected"):
            trainer.send(engine)
    assert copy() is None
    assert same(engine.served(), trainer.history[1])
    for full in (True, False):
        assert is_full(trainer.step(names=["embed", "down"]).send(engine)) == full
        assert same(engine.served(), trainer.weights())


def test_the_copy_leaves_and_returns_as_the_user_asks(pair, monkeypatch):
    trainer, engine = pair
    for asked in ("cpu", "cuda", "cuda"):
        monkeypatch.setenv(DEVICE_VARIABLE, asked)
        assert trainer.step().send(engine).notes == ()
        assert same(engine.served(), trainer.weights())
        assert (gpu_copy(trainer) is None) == (asked == "cpu")
    monkeypatch.setenv(DEVICE_VARIABLE, "gpu")
    with pytest.raises(qexport.InputError, match=f"{DEVICE_VARIABLE} is 'gpu'"):
        trainer.send(engine)


def test_without_triton_the_host_compares(pair, monkeypatch):
    trainer, engine = pair
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda n: None if n == "triton" else find(n))
    assert "qexport[triton]" in on_host(trainer.step().send(engine))[0]
    assert same(engine.served(), trainer.weights())


@pytest.mark.parametrize(
    ("free", "once_reserved", "total", "kept"),
    [(4.1, 0, 100, True), (3.9, 0, 100, False), (50, 47, 100, False), (9, 0, 9.9, False)],
)
def test_the_copy_takes_a_quarter_of_the_spare_memory_and_a_tenth_of_all(
    free, once_reserved, total, kept, monkeypatch
):
    """In sizes of the export."""
    trainer = Trainer(plan=plan_of(SMALL), device="cuda")
    engine, size = Engine(trainer), trainer.plan.total_bytes
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free * size, total * size))
    monkeypatch.setattr(torch.cuda, "max_memory_reserved", lambda _: once_reserved * size)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 0)
    notes = on_host(trainer.send(engine))
    assert [DEVICE_VARIABLE in note for note in notes] == ([] if kept else [True])
    if kept:
        free = 1.1
        assert not on_host(trainer.send(engine))
        free = 0.9
    report = trainer.step().send(engine)
    assert on_host(report)
    assert not is_full(report)
    assert same(engine.served(), trainer.weights())
    monkeypatch.setenv(DEVICE_VARIABLE, "cuda")
    assert not on_host(trainer.send(engine))


@pytest.mark.simulated
@pytest.mark.parametrize("lacking", ["a copy of the export", "a bucket's changes"])
def test_when_memory_runs_out_the_host_takes_over(lacking, monkeypatch):
    trainer = Trainer(plan=plan_of(SMALL), device="cuda")
    engine = Engine(trainer)
    monkeypatch.setenv(DEVICE_VARIABLE, "cpu" if "copy" in lacking else "cuda")
    trainer.send(engine)
    monkeypatch.setenv(DEVICE_VARIABLE, "cuda")
    ready = list(trainer.step().buckets())
    trainer.buckets = lambda size: ready
    gc.collect()
    # Room for the changes of the first bucket, but not for those of the third.
    with simulator.hardware(total_memory=torch.cuda.memory_allocated() + 160_000):
        report = trainer.send(engine)
    assert lacking in on_host(report)[0]
    assert not is_full(report)
    assert same(engine.served(), trainer.weights())


@pytest.mark.simulated
def test_only_changes_cross_and_the_work_does_not_grow_with_the_tensors():
    work = []
    for count in (2, 32):
        tensors = [(f"w{n}", (256_000 // count,), "uint8", n, "values") for n in range(count)]
        trainer = Trainer(plan=plan_of(tensors), device="cuda")
        engine = Engine(trainer)
        costs()
        trainer.send(engine, bucket_size=128_000)
        first = costs()
        assert (first["d2h"], first["sync"], first["pageable"]) == (256_000, 2, 0)
        for changes in (16, 1600):
            trainer.raw["w1"][:changes] ^= 1
            trainer.send(engine, bucket_size=128_000)
            found = costs()
            assert found["d2h"] == 4 * changes + 4 * count
            assert found["h2d"] == found["pageable"] == 0
            work.append((found["launch"], found["sync"]))
    assert work == [(4, 2)] * 4  # for two buckets


@pytest.mark.simulated
def test_on_the_host_a_bucket_crosses_once_through_pinned_memory(pair, monkeypatch):
    trainer, engine = pair
    monkeypatch.setenv(DEVICE_VARIABLE, "cpu")
    sizes = [len(bucket.data) for bucket in trainer.step().buckets()]
    costs()
    trainer.send(engine)
    assert +costs() == {"d2h": sum(sizes), "sync": len(sizes)}


@pytest.mark.parametrize("transport", ["cuda-ipc", "broadcast", "shared-memory"])
def test_a_worker_in_another_process_gets_each_version(transport):
    if (index := int(transport == "broadcast")) >= torch.cuda.device_count():
        pytest.skip("needs two GPUs")
    trainer, spent = Trainer(plan=plan_of(SMALL), device="cuda"), []
    with GpuWorker(index) as worker, qexport.connect("vllm", worker, transport=transport) as engine:
        for step in range(2):
            costs()
            assert is_full(trainer.step().send(engine, timeout=120)) == (step == 0)
            spent.append(costs())
            expected = {name: fingerprint(it) for name, it in trainer.weights().items()}
            assert worker.state()["weights"] == expected
    if simulator.installed():  # the first crosses once, and the next in a small part
        first, second = ((it["d2h"] + it["h2d"]) / trainer.plan.total_bytes for it in spent)
        assert 1 < first < 1.2
        assert second < 0.02
        assert spent[1]["pageable"] == 0
