"""Updates from a GPU to vLLM's plugin, whose worker is in a second process."""

import contextlib
import functools
import gc
import json
import multiprocessing
import os
import threading
import time

import pytest
import torch

import qexport
from qexport import TransferError, UnsupportedError
from qexport.wire.bucket import Bucket, bucket_layouts
from tests.support.cuda import ipc, nccl, simulator
from tests.support.deltas import SMALL, Trainer, costs, plan_of
from tests.support.engines.gpu_workers import GpuWorker, fingerprint, side_stream
from tests.support.engines.namespaces import constant
from tests.support.engines.workers import PLAN, send
from tests.support.models import tiny
from tests.support.ports import free_port

pytestmark = pytest.mark.gpu

BUCKET = 1 << 16
THREE = {f"w{i}": fingerprint(torch.full((1024,), 1.0 + i)) for i in range(3)}


@functools.cache
def _trained():
    model = qexport.quantize(tiny(num_hidden_layers=1).cuda(), "fp8_channel")
    export = qexport.export_for_rollout(model, layout="compressed-tensors")
    return export, {name: fingerprint(tensor) for name, tensor in export}, model


@pytest.fixture
def export():
    return _trained()[0]


@pytest.fixture
def weights():
    """As iteration gives them on the default stream, with no transport."""
    return _trained()[1]


def second_gpu():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    return 1


def worker_for(transport, **options):
    return GpuWorker(second_gpu() if transport == "broadcast" else 0, **options)


def connect(worker, transport="auto", folder=None):
    directory = folder if transport == "directory" else None
    return qexport.connect("vllm", worker, transport=transport, directory=directory, timeout=120)


def elsewhere(*transports):
    """Makes those transports fail as they do from another host."""

    def tamper(message):
        if message.get("transport") not in transports:
            return
        if message["transport"] == "broadcast":
            message["transport"] = "lost"
        message["address"]["folder"] = f"/dev/shm/qexport-{'0' * 8}-{'0' * 16}"
        if message["shipment"]:
            message["shipment"]["ticket"]["handles"] = []

    return tamper


@pytest.mark.parametrize("transport", ["cuda-ipc", "broadcast", "shared-memory", "directory"])
def test_a_send_from_a_side_stream(transport, export, weights, tmp_path):
    with worker_for(transport) as worker, connect(worker, transport, tmp_path) as sender:
        with side_stream():
            export.send(sender, bucket_size=BUCKET)
        assert worker.state()["weights"] == weights


@pytest.mark.parametrize("transport", ["cuda-ipc", "broadcast", "shared-memory"])
@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_buckets_that_the_caller_has_just_queued(transport, device):
    with worker_for(transport) as worker, connect(worker, transport) as sender, side_stream():
        sender.begin(PLAN, 1)
        values = torch.empty(1024, device=device)
        for index, layout in enumerate(bucket_layouts(PLAN.tensors, 4096)):
            data = values.fill_(1 + index).view(torch.uint8)
            sender.send(Bucket(data, layout.bucket(data).entries))
        sender.commit()
        assert worker.state()["weights"] == THREE


def steady_send(export, transport, folder=None):
    """What the trainer's second send costs, the number of its buckets, and its bytes."""
    ops = []
    with (
        worker_for(transport, tamper=lambda message: ops.append(message["op"])) as worker,
        connect(worker, transport, folder) as sender,
        side_stream(),
    ):
        export.send(sender, bucket_size=BUCKET)
        ops.clear()
        simulator.counts.clear()
        report = export.send(sender, bucket_size=BUCKET)
        assert ops.count("load") >= 4
        return simulator.totals(), ops.count("load"), report.bytes_sent


@pytest.mark.simulated
@pytest.mark.parametrize("transport", ["cuda-ipc", "broadcast"])
def test_a_steady_send_waits_twice_a_bucket_and_stays_on_the_gpu(transport, export):
    totals, buckets, nbytes = steady_send(export, transport)
    assert totals["sync"] <= 2 * buckets, simulator.counts
    assert totals["d2h"] + totals["h2d"] <= 512 * buckets, simulator.counts
    greeting = 2 * 64
    assert totals["nccl"] == (nbytes + greeting if transport == "broadcast" else 0)


@pytest.mark.simulated
@pytest.mark.parametrize("transport", ["cuda-ipc", "broadcast"])
def test_a_delta_leaves_the_encoder_one_of_a_buckets_two_waits(transport):
    trainer, whole = Trainer(plan=plan_of(SMALL), device="cuda"), []

    def note(message):
        if message["op"] == "load":
            whole.append(bool(message["shipment"].get("layout")))

    with worker_for(transport, tamper=note) as worker, connect(worker, transport) as sender:
        trainer.send(sender)
        whole.clear()
        costs()
        with side_stream():
            trainer.step().step(1, ["down"]).send(sender)
        assert set(whole) == {True, False}
        assert costs()["sync"] == len(whole)
        sent = {name: fingerprint(tensor) for name, tensor in trainer.weights().items()}
        assert worker.state()["weights"] == sent


@pytest.mark.simulated
@pytest.mark.parametrize("transport", ["shared-memory", "directory"])
def test_through_the_host_each_byte_crosses_once_into_pinned_memory(transport, export, tmp_path):
    totals, buckets, nbytes = steady_send(export, transport, tmp_path)
    assert totals["sync"] <= 2 * buckets, simulator.counts
    assert 0 <= totals["d2h"] - nbytes <= 512 * buckets, simulator.counts
    assert totals["pageable"] <= 512 * buckets, simulator.counts
    assert list(ipc.registered) == []


@pytest.mark.simulated
def test_shared_memory_that_cannot_be_pinned_still_works(export, weights, monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda.cudart(), "cudaHostRegister", lambda *arguments: 2)
    with GpuWorker(0) as worker, connect(worker, "shared-memory") as sender:
        export.send(sender, bucket_size=BUCKET)
        assert worker.state()["weights"] == weights
    assert "ulimit -l" in caplog.text


@pytest.mark.parametrize(
    ("gpu", "failing", "told", "chosen", "note"),
    [
        (0, (), {}, "cuda-ipc", None),
        (1, ("cuda-ipc",), {}, "broadcast", None),
        (0, ("cuda-ipc",), {}, "shared-memory", "shares a GPU with the trainer"),
        (1, ("cuda-ipc",), {"nccl": "2.1.0"}, "shared-memory", "it has NCCL 2.1.0"),
        (1, ("cuda-ipc", "broadcast"), {}, "shared-memory", "no transport 'lost'"),
        (1, ("cuda-ipc", "shared-memory"), {"nccl": "2.1.0"}, "broadcast", "(gloo)"),
    ],
)
def test_auto_prefers_ipc_and_then_nccl(gpu, failing, told, chosen, note):
    with (
        GpuWorker(gpu and second_gpu(), elsewhere(*failing), **told) as worker,
        connect(worker) as sender,
    ):
        for version in (1, 2):
            notes = send(sender, version=version).notes
            assert list(sender.transports.values()) == [chosen]
            assert sender.reads_from_gpu() == (note is None)
            assert [note in each for each in notes] == [True] if note else not notes
        assert worker.state()["weights"] == THREE


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("transport", "sizes"),
    [("cuda-ipc", r"take 1,048,576 \+ 1,048,576 bytes"), ("broadcast", "a bucket of 1,048,576 b")],
)
def test_gpu_buffers_that_do_not_fit_are_found_before_anything_is_written(transport, sizes):
    """The trainer lacks room for its second IPC buffer, or the worker for NCCL's."""
    export, ops = constant(7, 1 << 20, 1 << 20), []
    gc.collect()
    torch.cuda.empty_cache()

    def tamper(message):
        ops.append(message["op"])
        elsewhere(*["cuda-ipc"] * (transport == "broadcast"))(message)

    with simulator.hardware(total_memory=1 << 19 if transport == "broadcast" else 1 << 30):
        worker = worker_for(transport, tamper=tamper)
    room = 3 << 19 if transport == "cuda-ipc" else 1 << 30
    with worker, simulator.hardware(total_memory=torch.cuda.memory_reserved() + room):
        with (
            connect(worker, transport) as sender,
            pytest.raises(TransferError, match=f"{sizes}.*`bucket_size`"),
        ):
            export.send(sender, bucket_size=1 << 20)
        assert "start" not in ops
        with connect(worker) as sender:
            notes = export.send(sender, bucket_size=1 << 20).notes
            assert list(sender.transports.values()) == ["shared-memory"]
        assert any("no room" in note for note in notes)
        sevens = fingerprint(torch.full((1 << 18,), 7.0))
        assert worker.state()["weights"] == {"w0": sevens, "w1": sevens}


@pytest.mark.simulated
def test_a_trainer_with_no_room_for_nccls_buffers_goes_through_the_host():
    gc.collect()
    torch.cuda.empty_cache()
    with (
        worker_for("broadcast", tamper=elsewhere("cuda-ipc")) as worker,
        simulator.hardware(total_memory=torch.cuda.memory_reserved() + (3 << 19)),
        connect(worker) as sender,
    ):
        (note,) = constant(7, 1 << 20, 1 << 20).send(sender, bucket_size=1 << 20).notes
    assert "(shared-memory)" in note
    assert "take 1,048,576 + 1,048,576 bytes" in note


@pytest.mark.simulated
def test_an_update_goes_on_when_no_more_memory_can_be_pinned(
    export, weights, monkeypatch, tmp_path
):
    empty, refused = torch.empty, []

    def limited(*arguments, pin_memory=False, **options):
        if pin_memory and options["dtype"] == torch.uint8:
            refused.append(arguments)
            raise RuntimeError("CUDA error: out of memory")
        return empty(*arguments, pin_memory=pin_memory, **options)

    monkeypatch.setattr(torch, "empty", limited)
    with GpuWorker(0) as worker, connect(worker, "directory", tmp_path) as sender:
        export.send(sender, bucket_size=BUCKET)
        assert worker.state()["weights"] == weights
    assert refused


def test_a_staged_bucket_has_arrived_over_nccl_before_its_load(export, weights):
    ops = []
    with (
        worker_for("broadcast", tamper=lambda message: ops.append(message["op"])) as worker,
        qexport.connect("vllm", worker, transport="broadcast", staged=True) as sender,
        side_stream(),
    ):
        export.send(sender, bucket_size=BUCKET)
        assert worker.state()["weights"] == weights
    assert ops.count("receive") == ops.count("load") > 1


@pytest.mark.simulated
def test_a_worker_launches_nccls_kernels_before_its_next_step(monkeypatch):
    """Ranks that launch two communicators' kernels in different orders can deadlock."""

    def slowly(*arguments):
        if os.getpid() != trainer:
            time.sleep(0.05)
            launches.value += 1
        return post(*arguments)

    def counting(method, args):
        before, replies = launches.value, ask(method, args)
        launched.setdefault(json.loads(args[0])["op"], set()).add(launches.value - before)
        return replies

    trainer, post = os.getpid(), nccl.Nccl._post
    launches, launched = multiprocessing.Value("i"), {}
    monkeypatch.setattr(nccl.Nccl, "_post", slowly)
    with worker_for("broadcast") as worker:
        ask, worker.collective_rpc = worker.collective_rpc, counting
        with qexport.connect("vllm", worker, transport="broadcast", staged=True) as sender:
            send(sender)
            send(sender, version=2)
    assert launched["greet"] == launched["receive"] == {2}


def test_a_group_that_stalls_leaves_time_for_the_next_transport():
    def tamper(message):
        if message.get("transport") == "broadcast":
            time.sleep(message["seconds"] + 0.2)
        elsewhere("cuda-ipc", "broadcast")(message)

    with GpuWorker(second_gpu(), tamper) as worker, connect(worker) as sender:
        sender.limit_waits(6)
        (note,) = send(sender).notes
        assert "No answer" in note
        assert list(sender.transports.values()) == ["shared-memory"]
        assert worker.state()["weights"] == THREE


def test_gloo_takes_over_a_fixed_port_from_a_stalled_handshake():
    def tamper(message):
        nccl = message.get("address", {}).get("backend") == "nccl"
        elsewhere("cuda-ipc", "shared-memory", *["broadcast"] * nccl)(message)

    port = free_port()
    with GpuWorker(second_gpu(), tamper) as worker:
        for version in (1, 2):  # `close` gives the port up, though that handshake goes on
            with qexport.connect("vllm", worker, address="127.0.0.1", port=port) as sender:
                (note,) = send(sender, version=version).notes
                assert "(gloo)" in note
        assert worker.state()["weights"] == THREE


def test_nccl_is_refused_on_the_trainers_own_gpu():
    with GpuWorker(0) as worker, connect(worker, "broadcast") as sender:
        with pytest.raises(UnsupportedError, match="Send from a rank on another GPU"):
            send(sender)
        assert not worker.state()["weights"]


def test_a_worker_of_an_earlier_release_gets_a_hash_that_it_knows():
    methods = set()

    def note(message):
        if message["op"] == "load":
            methods.add(message["shipment"]["hash"].partition(":")[0])

    with GpuWorker(0, note, hashes=[]) as worker, connect(worker) as sender:
        send(sender)
        assert (methods, worker.state()["weights"]) == ({"sums"}, THREE)


def test_replicas_by_different_transports_share_one_pass(export, weights):
    with (
        GpuWorker(0, elsewhere("cuda-ipc")) as far,
        GpuWorker(0) as near,
        connect([far, near]) as sender,
        side_stream(),
    ):
        export.send(sender, bucket_size=BUCKET)
        assert list(sender.transports.values()) == ["shared-memory", "cuda-ipc"]
        assert far.state()["weights"] == near.state()["weights"] == weights


def test_a_worker_that_dies_in_a_broadcast_is_an_error(export):
    def tamper(message):
        if message["op"] == "load":
            worker.kill()

    with (
        GpuWorker(second_gpu(), tamper) as worker,
        connect(worker, "broadcast") as sender,
        pytest.raises(TransferError, match="mixed weights"),
    ):
        export.send(sender, bucket_size=BUCKET, timeout=60)
    assert torch.ones(2, device="cuda").sum().item() == 2


@pytest.mark.parametrize("end", ["commit", "refusal", "death", "nan", "close"])
def test_ipc_buffers_go_back_to_the_driver(end, export):
    reserved = []

    def tamper(message):
        if message["op"] == "load":
            reserved.append(torch.cuda.memory_reserved())
            if len(reserved) == 3 and end == "refusal":
                message["update"] = -1  # so its handle is never opened
            if len(reserved) == 3 and end == "death":
                worker.kill()

    # Left in the trainer's own cache, which keeps small blocks apart from large ones.
    cached = [torch.empty(n, dtype=torch.uint8, device="cuda") for n in [1 << 19] * 16 + [1 << 24]]
    del cached
    with GpuWorker(0, tamper) as worker, connect(worker) as sender, contextlib.ExitStack() as stack:
        gc.collect()
        gc.disable()  # an engine that wakes up does not wait for the trainer's collector
        stack.callback(gc.enable)
        if end == "nan":
            weight = _trained()[2].model.layers[-1].mlp.down_proj.weight.data
            stack.callback(weight.copy_, weight.clone())
            weight.fill_(torch.nan)
        before = torch.cuda.memory_reserved()
        if end == "close":
            sender.begin(PLAN, 1)
            sender.send(bucket_layouts(PLAN.tensors, 4096)[0].bucket(sender.allocate(BUCKET)))
            sender.close()
        elif end == "commit":
            export.send(sender, bucket_size=BUCKET)
        else:
            with pytest.raises(qexport.QExportError) as kept:
                export.send(sender, bucket_size=BUCKET)
            assert isinstance(kept.value, TransferError) != (end == "nan")
        assert max(reserved) >= before + BUCKET
        assert torch.cuda.memory_reserved() == before
        if end != "death":
            state = worker.state()
            assert state["mapped"] == 0
            assert 2 <= state["opened"] <= 4  # the probe, two buckets and an oversize one


@pytest.mark.parametrize("end", ["answer", "update", "close"])
def test_ipc_buffers_stay_while_a_slow_worker_may_map_them(end):
    go_on, ops, replies = threading.Event(), [], []

    def tamper(message):
        ops.append(message["op"])
        if ops.count("load") == 2 and message["op"] == "load":
            sender.limit_waits(300 if end == "answer" else 1)  # for the cancel
            go_on.wait(message["seconds"] + 0.3 if end == "answer" else 60)
            replies.append(worker._ask(json.dumps(message)))

    with GpuWorker(0, tamper) as worker, connect(worker, "cuda-ipc") as sender:
        gc.collect()
        before = torch.cuda.memory_allocated()
        sender.begin(PLAN, 1)
        first, second, _ = bucket_layouts(PLAN.tensors, 4096)
        buckets = [it.bucket(torch.ones(4096, dtype=torch.uint8)) for it in (first, second)]
        sender.send(buckets[0])
        sender.limit_waits(0.5)
        with pytest.raises(TransferError, match="No answer") as failure:
            sender.send(buckets[1])
        sender.abort(failure.value)
        assert torch.cuda.memory_allocated() - before == (0 if end == "answer" else 4096)
        go_on.set()
        sender.limit_waits(60)
        if end == "update":
            send(sender, version=2)
        elif end == "close":
            sender.close()
        assert "error" not in replies[0]
        assert torch.cuda.memory_allocated() == before
