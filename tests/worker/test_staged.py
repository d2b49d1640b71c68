"""Whatever goes wrong, the engine serves a whole version that the trainer had."""

import errno
import os
import random
import struct
import threading

import numpy as np
import pytest
import xxhash

import qexport
from qexport.wire.bucket import Bucket
from qexport.wire.index import PlanIndex
from qexport.wire.patch import Patch
from qexport.wire.target import Target
from qexport.worker.host_copy import HostCopy
from tests.support.deltas import Engine, Trainer, is_full, same


class Channel(Target):
    """Holds an update's messages until the commit, and lets `tamper` at the list of them."""

    def __init__(self, engine):
        self.engine, self.tamper, self.past = engine, lambda messages: None, []

    def begin_update(self, plan, version, base):
        assert base is not None, "only deltas come this way"
        self.messages = []
        return self.engine.begin_update(plan, version, base)

    def send(self, bucket):
        self.messages.append([bucket.data.numpy().copy(), bucket])

    def send_patch(self, patch):
        self.messages.append([patch.data, None])

    def commit_update(self, expected, replay):
        sent = [[data.copy(), bucket] for data, bucket in self.messages]
        self.tamper(self.messages)
        self.past = sent
        for data, bucket in self.messages:
            if bucket is None:
                self.engine.send_patch(Patch(data))
            else:
                self.engine.send(Bucket(bucket.data.new_tensor(data), bucket.entries))
        return self.engine.commit_update(expected, replay)

    def abort(self, error):
        self.engine.abort(error)


def resealed(data):
    return np.frombuffer(
        data[:-8].tobytes() + struct.pack("<Q", xxhash.xxh3_64_intdigest(data[:-8].tobytes())),
        np.uint8,
    )


def drop(messages, rng, past):
    messages.pop(rng.randrange(len(messages)))


def repeat(messages, rng, past):
    messages.insert(rng.randrange(len(messages)), rng.choice(messages))


def reorder(messages, rng, past):
    rng.shuffle(messages)


def truncate(messages, rng, past):
    message = rng.choice(messages)
    message[0] = message[0][: rng.randrange(len(message[0]) - 64 * (message[1] is not None))]


def corrupt(messages, rng, past):
    message = rng.choice(messages)
    message[0][rng.randrange(min(len(message[0]), 6400))] ^= 1 << rng.randrange(8)
    return message


def corrupt_before_the_checksum(messages, rng, past):
    message = corrupt(messages, rng, past)
    if message[1] is None:
        message[0] = resealed(message[0])


def stale(messages, rng, past):
    index = rng.randrange(len(messages))
    messages[index] = past[index]


@pytest.fixture
def trio():
    trainer = Trainer()
    engine = Engine(trainer)
    channel = Channel(engine)
    trainer.send(channel)
    return trainer, engine, channel


@pytest.mark.parametrize(
    "fault", [drop, repeat, reorder, truncate, corrupt, corrupt_before_the_checksum, stale]
)
def test_a_damaged_delta_changes_nothing(trio, fault):
    trainer, engine, channel = trio
    rng, failures = random.Random(0), 0
    for _ in range(30):
        good = engine.version
        trainer.history = {good: trainer.history[good]}
        channel.tamper = lambda messages: fault(messages, rng, channel.past)
        # Some buckets come whole, and some blocks of others.
        trainer.step().step(1, [rng.choice(["down", "q", "norm"])])
        trainer.raw["embed"][-100_000:] ^= rng.randrange(2)
        try:
            trainer.send(channel)
        except qexport.QExportError:
            failures += 1
            assert engine.version == good
            assert engine.host_copy().intact()
        assert same(engine.served(), trainer.history[engine.version])
        channel.tamper = lambda messages: None
        trainer.step().send(channel)
        assert same(engine.served(), trainer.weights())
    # Order does not matter. Nor does a bit that the compressor does not read.
    assert failures == 0 if fault is reorder else failures >= 25


def test_a_patch_of_a_later_format_is_named(trio):
    trainer, _, channel = trio

    def later(messages):
        messages[0][0][4] = 2
        messages[0][0] = resealed(messages[0][0])

    channel.tamper = later
    with pytest.raises(qexport.UnsupportedError, match="format version 2"):
        trainer.step().send(channel)


def test_damage_to_the_receivers_copy_is_never_loaded(trio):
    trainer, engine, channel = trio
    engine.host_copy().buffer.block(1)[5] ^= 1
    with pytest.raises(qexport.TransferError, match="does not have the sender's hash"):
        trainer.step(names=["norm"]).send(channel)
    assert same(engine.served(), trainer.history[1])
    assert is_full(trainer.send(channel))
    assert same(engine.served(), trainer.weights())


@pytest.mark.parametrize("delta", [True, False])
@pytest.mark.parametrize("name", ["embed", "k", "down"])
def test_a_load_that_fails_is_undone(name, delta):
    trainer, failures = Trainer(), [MemoryError("out of memory")]
    engine = Engine(trainer)
    trainer.send(engine, delta=delta)

    def fail_once(loading):
        if loading == name and failures:
            raise failures.pop()

    engine.on_load = fail_once
    with pytest.raises(qexport.TransferError, match="out of memory"):
        trainer.step().step(1, ["up"]).send(engine, delta=delta)
    assert engine.version == 1
    assert same(engine.served(), trainer.history[1])
    trainer.send(engine, delta=delta)
    assert same(engine.served(), trainer.weights())


def test_an_engine_that_can_load_neither_version_stays_paused(trio):
    trainer, engine, channel = trio
    engine.on_load = lambda name: 1 / (name != "up")
    with pytest.raises(qexport.TransferError, match="ZeroDivisionError"):
        trainer.step().send(channel)
    with pytest.raises(qexport.TransferError, match="paused"):
        engine.served()
    engine.on_load = lambda name: None
    trainer.send(channel)
    assert same(engine.served(), trainer.weights())


def test_a_delta_is_applied_and_checked_while_the_engine_serves(trio):
    trainer, engine, channel = trio
    checked, check = threading.Event(), engine._check
    engine._check = lambda tensors: (check(tensors), checked.set())
    sending = threading.Thread(target=trainer.step().send, args=(channel,))
    with engine._serving():
        sending.start()
        assert checked.wait(30)
        assert same(engine.host_copy().buffer.tensors(), trainer.weights())
        assert same(engine.served(), trainer.history[1])
    sending.join()
    assert same(engine.served(), trainer.weights())


def test_a_trainer_that_fails_halfway_leaves_no_trace(trio):
    trainer, engine, _ = trio
    trainer.send(engine)
    buckets = trainer.step().buckets

    def broken(size):
        yield from list(buckets(size))[:2]
        raise qexport.BadValueError("NaN")

    trainer.buckets = broken
    with pytest.raises(qexport.BadValueError):
        trainer.send(engine)
    assert same(engine.host_copy().buffer.tensors(), trainer.history[2])
    trainer.buckets = buckets
    trainer.send(engine)
    assert same(engine.served(), trainer.weights())


def test_a_disk_that_fills_up_during_an_update_keeps_the_last_version(tmp_path, monkeypatch):
    trainer = Trainer()
    host_copy = HostCopy(PlanIndex(trainer.plan), tmp_path / "copy")
    host_copy.begin(0)
    host_copy.put_all(trainer.weights().items())
    host_copy.check()
    host_copy.keep()

    def no_room(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    first, second, *_ = trainer.step(1).buckets()
    host_copy.begin(1)
    host_copy.put(first)
    monkeypatch.setattr(os, "posix_fallocate", no_room)
    with pytest.raises(qexport.TransferError, match=r"copy: .*No space left"):
        host_copy.put(second)
    host_copy.roll_back()
    assert host_copy.intact()
    assert same(host_copy.buffer.tensors(), trainer.history[0])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("delta", [True, False])
def test_a_loader_that_points_its_tensors_elsewhere_gets_every_version(device, delta):
    trainer, failures = Trainer(), []
    engine = Engine(trainer, device)
    load = engine._load

    def load_and_rebind(tensors):
        load(tensors)
        tensors["up"].data = tensors["up"].data.clone()
        if failures:
            raise failures.pop()

    engine._load = load_and_rebind
    for _ in range(3):
        trainer.step().send(engine, delta=delta)
        assert same(engine.served(), trainer.weights())
    failures.append(RuntimeError("the loader broke"))
    with pytest.raises(qexport.TransferError, match="the loader broke"):
        trainer.step().send(engine, delta=delta)
    assert same(engine.served(), trainer.history[3])
