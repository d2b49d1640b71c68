"""A `load` names a run of the plan's tensors, to workers that take that for entries."""

import dataclasses

import pytest

import qexport
from qexport import Bucket, TransferError, UnsupportedError
from qexport.worker.handler import UpdateHandler
from tests.support.buckets import contents, described, lines_run, mixture, random_buckets, update
from tests.support.engines.workers import Workers

PLAN = mixture()
# The same tensors, so that only their order tells the two apart.
REORDERED = dataclasses.replace(PLAN, tensors=PLAN.tensors[37:] + PLAN.tensors[:37])


def watched(*delays, **options):
    loads = []

    def note(message):
        if message["op"] == "load":
            loads.append(message["shipment"])

    return Workers(*delays, tamper=note, **options), loads


def assert_arrives(engine, sender, plan=PLAN, bucket_size=2000, seed=0):
    buckets = random_buckets(plan, bucket_size, seed=seed)
    update(sender, plan, buckets)
    for model in engine.models:
        assert described(model.weights.items()) == contents(plan, buckets)


@pytest.mark.parametrize("staged", [False, True])
def test_no_entries_travel_whatever_changes(staged):
    engine, loads = watched(0, 0)
    with qexport.connect("vllm", engine, staged=staged) as sender:
        assert_arrives(engine, sender)
        assert_arrives(engine, sender, bucket_size=700, seed=1)
        assert_arrives(engine, sender, REORDERED, seed=2)
        if not staged:  # restarted workers would elect a writer while the old ones hold the lock
            engine.handlers = [UpdateHandler(it.loader, it.worker) for it in engine.handlers]
        assert_arrives(engine, sender, REORDERED, seed=3)
    assert loads
    assert not any(load["entries"] for load in loads)


def test_entries_follow_whether_the_workers_need_them():
    engine, loads = watched()
    with qexport.connect("vllm", engine) as sender:
        for seed, engine.layouts in enumerate([False, True, False]):
            loads.clear()
            assert_arrives(engine, sender, seed=seed)
            forms = {(bool(load["entries"]), "layout" in load) for load in loads}
            assert forms == {(not engine.layouts, engine.layouts)}


def test_buckets_that_are_no_run_of_the_plan_bring_their_entries():
    engine, loads = watched()
    reordered, planned = random_buckets(REORDERED), random_buckets(PLAN, seed=1)
    with qexport.connect("vllm", engine) as sender:
        update(sender, PLAN, reordered)
        assert described(engine.models[0].weights.items()) == contents(REORDERED, reordered)
        update(sender, PLAN, [Bucket(it.data, it.entries) for it in planned])
        assert described(engine.models[0].weights.items()) == contents(PLAN, planned)
        planned[0].entries[0]["name"] = "other"
        with pytest.raises(TransferError, match="not in the plan"):
            update(sender, PLAN, planned)
    assert all(load["entries"] for load in loads)


def test_a_plan_that_only_some_workers_took_is_replaced():
    def refuse(plan):
        raise UnsupportedError("Not this plan.")

    engine = Workers(0, 0)
    with qexport.connect("vllm", engine) as sender:
        assert_arrives(engine, sender)
        engine.models[1].check = refuse
        with pytest.raises(UnsupportedError, match="Not this plan"):
            sender.begin(REORDERED, 2)
        del engine.models[1].check
        assert_arrives(engine, sender, seed=1)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda it: it["layout"].update(first=37), "not laid out as"),
        (lambda it: it["layout"].update(first=1000), "not laid out as"),
        (lambda it: it["layout"].update(count=10), "not laid out as"),
        (lambda it: it["layout"].update(key="0"), "not laid out as"),
        (lambda it: it["layout"].update(first=-1), "malformed at shipment.layout.first"),
        (lambda it: it.update(entries=[{}]), "both a layout and entries"),
    ],
)
def test_a_layout_that_is_not_the_workers_writes_nothing(change, cause):
    engine = Workers()
    with qexport.connect("vllm", engine) as sender:
        assert_arrives(engine, sender)
        engine.tamper = lambda message: message["op"] == "load" and change(message["shipment"])
        with pytest.raises(TransferError, match=f"{cause}.*untouched"):
            assert_arrives(engine, sender, seed=1)
    assert engine.models[0].events == ["open", "seal"]


def test_neither_side_of_a_steady_update_runs_a_line_for_each_tensor():
    def cost(experts):
        plan, engine = mixture(experts, layers=1), Workers()
        engine.collective_rpc = lambda method, args: [engine.handlers[0].handle(*args)]
        buckets = random_buckets(plan)
        with qexport.connect("vllm", engine) as sender:
            return [lines_run(lambda: update(sender, plan, buckets)) for _ in range(4)][-1]

    assert 0 < cost(64) < cost(4) + 30  # threads make a few lines vary, but not one an expert
