import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import qexport
from qexport.export.export import state_of
from tests.support.deltas import TENSORS, Engine, Trainer, is_full, plan_of, same


@pytest.fixture
def pair():
    trainer = Trainer()
    engine = Engine(trainer)
    assert is_full(trainer.send(engine))
    return trainer, engine


def codes_changed(before, after):
    """By plain comparison of the four quantized weights' elements."""

    def codes(weights):
        packed = weights["k"].view(torch.uint8)
        wide = (weights["up"].view(torch.int16), weights["down"].view(torch.int32))
        return (weights["q"].view(torch.uint8), packed & 15, packed >> 4, *wide)

    pairs = list(zip(codes(before), codes(after), strict=True))
    return sum(int((a != b).sum()) for a, b in pairs) / sum(a.numel() for a, _ in pairs)


@settings(max_examples=20)
@given(
    steps=st.lists(
        st.tuples(
            st.sampled_from([0, 1e-5, 1e-3, 0.1, 0.28, 0.5, 1]),
            st.sets(st.sampled_from([name for name, *_ in TENSORS]), min_size=1),
            st.sampled_from([1, 7000, 150_000, 1 << 30]),
        ),
        min_size=1,
        max_size=3,
    ),
    threads=st.sampled_from([1, 3]),
)
def test_any_change_arrives_exactly_and_is_counted(steps, threads):
    trainer, before = Trainer(), torch.get_num_threads()
    engine = Engine(trainer)
    trainer.send(engine)
    torch.set_num_threads(threads)
    try:
        for share, names, bucket_size in steps:
            old = trainer.weights()
            receipt = trainer.step(share, sorted(names)).send(engine, bucket_size=bucket_size)
            assert not is_full(receipt)
            assert same(engine.served(), trainer.weights())
            assert receipt.changed == codes_changed(old, trainer.weights())
            whole = sum(len(bucket.data) for bucket in trainer.buckets())
            assert receipt.bytes_sent + receipt.bytes_saved == whole
            assert receipt.bytes_saved >= 0
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize(
    "positions",
    [[0], [65535], [65536], [0, 65536], [0, 65537], [131072], [(1 << 20) - 1, 1 << 20], [2199999]],
)
def test_gaps_at_the_limits_of_their_field(pair, positions):
    trainer, engine = pair
    trainer.raw["embed"][positions] ^= 0x80
    assert trainer.send(engine).bytes_sent < 1000
    assert same(engine.served(), trainer.weights())


def test_a_bucket_of_many_sections():
    trainer = Trainer(plan=plan_of([(name, (9 << 20,), "uint8", 0, "values") for name in "ab"]))
    engine = Engine(trainer)
    trainer.send(engine)
    trainer.raw["b"][-(1 << 20) :] ^= 1
    assert 1 << 20 < trainer.step(1e-4).send(engine).bytes_sent < (1 << 20) + 10_000
    assert same(engine.served(), trainer.weights())


def test_a_bucket_goes_whole_where_that_is_no_larger(pair):
    trainer, engine = pair
    assert trainer.step(1).send(engine).bytes_saved == 0
    down = trainer.plan.by_name["down"].nbytes
    assert down <= trainer.step(1, ["down"]).send(engine).bytes_sent < down + 1000
    assert same(engine.served(), trainer.weights())


def test_the_hash_depends_on_the_weights_and_not_on_how_they_came():
    hashes = []
    for bucket_size, detour in ((1, False), (1 << 30, False), (7000, True)):
        trainer = Trainer()
        engine = Engine(trainer)
        if detour:
            Trainer(seed=1).send(engine)
        trainer.send(engine, bucket_size=bucket_size)
        hashes.append(engine.begin(trainer.plan, 9).hash)
    trainer.raw["norm"][0] ^= 1
    trainer.send(engine)
    assert len(set(hashes)) == 1
    assert engine.begin(trainer.plan, 9).hash not in hashes


@pytest.mark.parametrize(
    ("upset", "why"),
    [
        (lambda t, e: t.step().send(e, delta=False), "no copy of version 1"),
        (lambda t, e: t.restart(), "no earlier version"),
    ],
)
def test_a_receiver_without_the_base_gets_everything_and_then_deltas_again(pair, upset, why):
    trainer, engine = pair
    upset(trainer, engine)
    receipt = trainer.step().send(engine, version=40)
    assert why in receipt.notes[0]
    assert (engine.version, receipt.bytes_saved) == (40, 0)
    assert not is_full(trainer.step().send(engine))
    assert engine.version == 41
    assert same(engine.served(), trainer.weights())


def test_each_receiver_has_a_base_of_its_own(pair):
    trainer, often = pair
    seldom = Engine(trainer)
    trainer.send(seldom)
    for _ in range(3):
        assert not is_full(trainer.step().send(often))
    assert not is_full(trainer.send(seldom))
    assert same(seldom.served(), often.served())


def test_a_trainer_that_orders_its_tensors_otherwise_takes_over(pair):
    _, engine = pair
    other = Trainer(seed=1, plan=plan_of(TENSORS[::-1]))
    assert is_full(other.send(engine))
    assert not is_full(other.step().send(engine))
    assert same(engine.served(), other.weights())


def test_a_sender_that_takes_no_deltas_gets_everything_with_a_note():
    trainer, got = Trainer(), {}
    receiver = qexport.Receiver(trainer.plan, lambda it: got.update((n, t.clone()) for n, t in it))
    for _ in range(2):
        assert trainer.step().send(receiver).notes == ("Sent in full: a Receiver takes no deltas.",)
    assert same(got, trainer.weights())


def test_a_new_sender_inherits_the_base_of_one_that_is_gone(tmp_path):
    trainer = Trainer()
    receipts = [trainer.step().send(qexport.VersionDirectory(tmp_path)) for _ in range(3)]
    assert [is_full(receipt) for receipt in receipts] == [True, False, False]
    assert len(state_of(trainer.export).baselines._owners) == 1


def test_the_copies_do_not_grow(pair):
    def resident():
        with open("/proc/self/statm") as file:
            return int(file.read().split()[1]) * 4096

    trainer, engine = pair
    sizes = []
    for step in range(70):
        trainer.history.clear()
        trainer.step(1 if step % 3 else 0.01).send(engine, delta=step % 10 > 0)
        sizes.append(resident())
    assert np.median(sizes[-20:]) - np.median(sizes[10:30]) < 10 * trainer.plan.total_bytes
