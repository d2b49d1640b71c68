import gc
import json
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import torch

import qexport
from qexport import Bucket, TransferError
from qexport.wire.bucket import with_data
from tests.support.buckets import contents, described, lines_run, mixture, random_buckets, update

PLAN = mixture()


def as_json(buckets):
    return [Bucket(it.data, json.loads(json.dumps(it.entries))) for it in buckets]


@pytest.mark.parametrize("form", [list, as_json])
def test_views_of_a_buffer_that_stays_are_kept_and_show_its_new_bytes(form):
    buckets, got = random_buckets(PLAN, 2000), []
    receiver = qexport.Receiver(PLAN, lambda tensors: got[-1].extend(tensors))
    for _ in range(3):
        got.append([])
        for bucket in buckets:
            bucket.data.add_(1)
        update(receiver, PLAN, form(buckets))
        assert described(got[-1]) == contents(PLAN, buckets)
    assert all(before[1] is after[1] for before, after in zip(got[1], got[2], strict=True))


def test_another_buffer_or_place_or_bucket_size_gets_other_views():
    got = {}
    receiver = qexport.Receiver(PLAN, lambda tensors: got.update(described(tensors)))
    memory = torch.empty(20_000, dtype=torch.uint8)
    for seed, (size, start) in enumerate([(9999, 0), (9999, 64), (9999, 3), (2000, 0), (1, 0)]):
        buckets = random_buckets(PLAN, size, seed=seed)
        for _ in range(3):
            moved = (with_data(it, memory[start:][: len(it.data)].copy_(it.data)) for it in buckets)
            update(receiver, PLAN, moved)
            assert got == contents(PLAN, buckets)


@pytest.mark.parametrize(
    "change",
    [
        lambda it: it[1][1].t_(),
        lambda it: it[1][1].unsqueeze_(0),
        lambda it: it[1][1].set_(it[1][1].clone().zero_()),
        lambda it: setattr(it[1][1], "data", it[1][1].data.t()),
        lambda it: setattr(it[1][1], "data", it[1][1].view(torch.int8)),
        lambda it: setattr(it[1][1], "is_loaded", True),
        lambda it: it[0][1].requires_grad_(),
        lambda it: it.clear(),
    ],
)
def test_what_a_loader_does_to_a_view_is_gone_at_the_next_update(change):
    buckets = random_buckets(PLAN)

    def load(tensors):
        assert described(tensors) == contents(PLAN, buckets)
        assert not any(vars(it) or it.requires_grad for _, it in tensors)
        change(tensors)

    receiver = qexport.Receiver(PLAN, load)
    for _ in range(4):
        update(receiver, PLAN, buckets)
    assert receiver.version == 1


def test_a_buffer_that_comes_once_is_not_kept_alive():
    receiver = qexport.Receiver(PLAN, len)
    for _ in range(3):
        buckets = random_buckets(PLAN, 2000)
        storages = [weakref.ref(it.data.untyped_storage()) for it in buckets]
        update(receiver, PLAN, buckets)
        del buckets
        gc.collect()
        assert not any(storage() is not None for storage in storages)


@pytest.mark.parametrize("form", [list, as_json])
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda it: it[2].update(name="other"), "not in the plan"),
        (lambda it: it[2]["shape"].reverse(), r"is int16\[4, 1\] in the plan"),
        (lambda it: it[2].update(offset=0), "overlapping"),
        (lambda it: it[2].update(offset=torch.zeros(2)), "in the plan"),
        (lambda it: it.pop(), "without its scales"),
    ],
)
def test_entries_that_are_edited_after_a_steady_send_are_checked(change, cause, form):
    buckets, calls = form(random_buckets(PLAN)), []
    receiver = qexport.Receiver(PLAN, calls.append)
    update(receiver, PLAN, buckets)
    change(buckets[0].entries)
    with pytest.raises(TransferError, match=cause):
        update(receiver, PLAN, buckets)
    assert (len(calls), receiver.mixed) == (1, False)


def test_a_known_layout_is_still_refused_twice_short_or_alone():
    buckets, receiver = random_buckets(PLAN, 2000), qexport.Receiver(PLAN, len)
    update(receiver, PLAN, buckets)
    for sent, cause in [
        ([buckets[0], buckets[0]], "layers.0.norm.weight came twice"),
        ([with_data(buckets[0], buckets[0].data[:-64])], "ends at byte"),
        (buckets[1:], "lacks 28 of 74 tensors, layers.0.norm.weight first"),
    ]:
        with pytest.raises(TransferError, match=cause):
            update(receiver, PLAN, sent)


@pytest.mark.parametrize("form", [list, as_json, lambda it: [with_data(*it, it[0].data.clone())]])
def test_a_steady_update_runs_no_line_for_each_tensor(form):
    def cost(experts):
        plan = mixture(experts, layers=1)
        text, buckets = plan.to_json(), random_buckets(plan)
        receiver = qexport.Receiver(plan, len)
        return [lines_run(lambda: update(receiver, text, form(buckets))) for _ in range(3)][-1]

    assert cost(4) == cost(64) > 0


def test_a_load_that_outlives_its_update_does_not_land_in_the_next():
    got, (entered, go) = {}, (threading.Event() for _ in range(2))

    def load(tensors):
        if not entered.is_set():
            entered.set()
            go.wait(60)
        got.update(described(tensors))

    receiver = qexport.Receiver(PLAN, load)
    old, new = (random_buckets(PLAN, 2000, seed=seed) for seed in (1, 2))
    with ThreadPoolExecutor() as pool:
        receiver.begin(PLAN, 1)
        pool.submit(receiver.send, old[0])
        entered.wait(60)
        receiver.abort()
        retry = pool.submit(update, receiver, PLAN, new)
        wait([retry], 0.3)  # its chance to overtake
        go.set()
    retry.result()
    assert (got, receiver.mixed) == (contents(PLAN, new), False)


def test_a_receiver_can_be_sent_to_another_process():
    receiver = pickle.loads(pickle.dumps(qexport.Receiver(PLAN, len)))
    update(receiver, PLAN, random_buckets(PLAN, 2000))
    assert receiver.version is not None
