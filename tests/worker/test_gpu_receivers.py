"""Receivers on a GPU: no race on any stream, few waits, and no memory held after an update."""

import functools
import gc
import weakref

import pytest
import torch

import qexport
from qexport.transport import gpu_memory
from qexport.transport.base import WorkerInfo
from qexport.wire.bucket import with_data
from qexport.worker.handler import UpdateHandler
from tests.support.buckets import contents, described, mixture, random_buckets, update
from tests.support.cuda import simulator
from tests.support.engines.workers import Model, Workers
from tests.support.exports import quantized
from tests.support.models import tiny, tokens

pytestmark = pytest.mark.gpu

PLAN = mixture(2, layers=1)
SMALL = {"num_hidden_layers": 1, "hidden_size": 32, "moe_intermediate_size": 32, "head_dim": 8}


class Queues(Model):
    """Leaves its copies queued. With `keeps_tensors` it makes them only at the end."""

    def __init__(self, keeps_tensors=False):
        super().__init__()
        self.keeps_tensors, self.kept = keeps_tensors, []

    def load(self, tensors):
        self.kept += tensors
        if not self.keeps_tensors:
            self.copy()

    def copy(self):
        self.weights |= {
            name: it.to("cuda", non_blocking=True, copy=True) for name, it in self.kept
        }
        self.kept = []

    def seal(self):
        self.copy()
        torch.cuda.synchronize()


def worker(model, alone=True):
    engine = Workers()
    engine.handlers = [UpdateHandler(model, WorkerInfo(0, torch.device("cuda", 0)), alone=alone)]
    return qexport.connect("vllm", engine, transport="direct", device="cuda")


def through_one_buffer(buckets, buffer):
    """Each is written as soon as the last was sent, on a stream that waits for no other."""
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    for bucket in buckets:
        with torch.cuda.stream(stream):
            data = buffer[: len(bucket.data)].copy_(bucket.data)
        stream.synchronize()
        yield with_data(bucket, data)


def costs(call):
    simulator.counts.clear()
    call()
    return {kind: simulator.totals()[kind] for kind in ("launch", "sync")}


@pytest.mark.parametrize("where", [{"device": "cuda"}, {"pin_memory": True}])
def test_a_receiver_is_done_with_a_bucket_when_it_returns(where):
    buckets, model = random_buckets(PLAN, 600), Queues()
    sent = through_one_buffer(buckets, torch.empty(1000, dtype=torch.uint8, **where))
    with torch.cuda.stream(torch.cuda.Stream()):
        update(qexport.Receiver(PLAN, model.load), PLAN, sent)
    assert described(model.weights.items()) == contents(PLAN, buckets)


@pytest.mark.parametrize("where", [{"device": "cuda"}, {"pin_memory": True}])
@pytest.mark.parametrize(("keeps_tensors", "alone"), [(False, False), (False, True), (True, False)])
def test_a_worker_is_done_with_a_bucket_when_it_answers(keeps_tensors, alone, where):
    buckets, model = random_buckets(PLAN, 600), Queues(keeps_tensors)
    sent = through_one_buffer(buckets, torch.empty(1000, dtype=torch.uint8, **where))
    with torch.cuda.stream(torch.cuda.Stream()), worker(model, alone) as sender:
        update(sender, PLAN, sent)
    assert described(model.weights.items()) == contents(PLAN, buckets)


@pytest.mark.parametrize("make", [lambda: qexport.Receiver(PLAN, len), lambda: worker(Queues())])
def test_no_view_keeps_a_gpus_buffer_after_the_update(make):
    buckets, sender = random_buckets(PLAN, device="cuda"), make()
    for _ in range(3):
        update(sender, PLAN, buckets)
    storage = weakref.ref(buckets.pop().data.untyped_storage())
    gc.collect()
    assert storage() is None


@pytest.mark.simulated
@pytest.mark.parametrize(("kind", "waits"), [("receiver", 1), ("keeps", 1), ("reads in place", 2)])
def test_launches_and_waits_do_not_grow_with_the_experts(kind, waits):
    """A worker that reads the trainer's buffer in place waits for the hash, and to give it back."""

    def cost(experts):
        plan, model = mixture(experts, layers=1), Model()
        model.keeps_tensors, model.load = kind == "keeps", len
        buckets = random_buckets(plan, device="cuda")
        sender = qexport.Receiver(plan, len) if kind == "receiver" else worker(model)
        update(sender, plan, buckets)
        return costs(lambda: update(sender, plan, buckets))

    few, trainers_hash = cost(4), kind != "receiver"
    assert few == cost(64)
    assert few["sync"] == waits + trainers_hash


@pytest.mark.simulated
@pytest.mark.parametrize("room", [True, False])
def test_a_bucket_from_the_host_goes_up_at_once_where_there_is_room(room, monkeypatch):
    if not room:
        monkeypatch.setattr(gpu_memory, "available", lambda device: 0)
    buckets, model = random_buckets(PLAN), Queues(keeps_tensors=True)
    model.seal = lambda: None
    with worker(model) as sender:
        assert costs(lambda: update(sender, PLAN, buckets))["sync"] == 0
    expected = contents(PLAN, buckets)
    buckets[0].data.zero_()
    assert {it.is_cuda for _, it in model.kept} == {room}
    assert described(model.kept) == expected


def served(model, tmp_path, **options):
    export = qexport.export_for_rollout(model, **options)
    export.save(tmp_path)
    return export, qexport.LocalEngine(tmp_path, device="cuda")


def test_a_local_engine_loads_between_forward_passes_on_other_streams(tmp_path):
    model, ids = tiny(num_hidden_layers=1), tokens(1, 4).cuda()
    export, engine = served(model, tmp_path)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        before = engine.model(ids).logits
    model.lm_head.weight.data *= 2
    with torch.cuda.stream(torch.cuda.Stream()):
        export.send(engine)
    with torch.cuda.stream(torch.cuda.Stream()):
        after = engine.model(ids).logits
    torch.cuda.synchronize()
    assert torch.equal(after, 2 * before)


@pytest.mark.simulated
@pytest.mark.parametrize(("recipe", "experts"), [("fp8", 4), (None, 4), (None, 64)])
def test_a_local_engines_waits_do_not_grow_with_the_experts(recipe, experts, tmp_path):
    """Its launches do: it decodes weight by weight, as an engine's own loader copies them."""
    make = functools.partial(quantized, recipe) if recipe else tiny
    model = make("qwen3_moe", num_experts=experts, **SMALL)
    export, engine = served(model, tmp_path, layout="compressed-tensors" if recipe else "folded")
    (bucket,) = [with_data(it, it.data.cuda()) for it in export.buckets()]
    update(engine, export.plan, [bucket])
    # One for the bucket, and one on each side of the load.
    assert costs(lambda: update(engine, export.plan, [bucket]))["sync"] == 3
