"""Replicas that join, leave, restart, stall and are interrupted, behind the real handler."""

import gc
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

import qexport
from qexport import InputError, TransferError
from qexport.engines import delivery
from qexport.engines.base import Settings
from qexport.engines.opener import Opener
from qexport.engines.patience import Patience
from qexport.transport.deadline import in_background
from tests.support.engines.gpu_workers import GpuWorker
from tests.support.engines.simulated import (
    WAIT,
    Engine,
    Trainer,
    at,
    ctrl_c,
    lose_answer,
    refuse,
    small_model,
)
from tests.support.engines.workers import Workers


@pytest.fixture
def a():
    return Engine("a")


@pytest.fixture
def b():
    return Engine("b")


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(Patience, "grace", 0.05)


def until(engine, condition):
    """A fault that stalls until `engine` is in that condition."""

    def stall(take):
        assert engine.wait_until(condition)
        return take()

    return stall


def sent(*engines, count=3, **options):
    """A trainer that has sent versions 1 to `count`, with the tags 10, 20 and so on."""
    delta, trainer = options.pop("delta", False), Trainer(engines, **options)
    for version in range(1, count + 1):
        trainer.step(10 * version).send(delta=delta)
    return trainer


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({}, False),
        ({"pause": False}, False),
        ({"delta": True}, True),
        ({"keep_copy": True}, True),
        ({"keep_copy": True, "sharded": True}, True),
        ({"keep_copy": True, "sharded": True, "delta": True}, True),
    ],
)
@pytest.mark.parametrize("how", ["restarts", "joins"])
def test_a_replica_gets_the_last_version_before_it_is_sampled(a, b, how, options, steps):
    trainer = sent(*([a, b] if how == "restarts" else [a]), **options)
    if steps:
        trainer.step(99)
    b.restart()
    b.served.clear()
    if how == "joins":
        trainer.connection.add(b)
        assert b.serving == (3, 30)
    assert trainer.sample() == {("a", 3, 30), ("b", 3, 30)}
    assert b.served == [(3, {30}, True)]
    assert trainer.step(40).send(delta="delta" in options).notes == ()


@pytest.mark.parametrize("gone", ["stepped", "sharded", "dropped"])
def test_without_the_bytes_it_is_left_out_until_the_next_send(a, b, gone):
    trainer = sent(a, b, sharded=gone == "sharded")
    if gone == "stepped":
        trainer.step(99)
    elif gone == "dropped":
        trainer.export = qexport.export_for_rollout(trainer.model)
        gc.collect()
    b.restart()
    b.steps.clear()
    assert trainer.sample() == {("a", 3, 30)}
    assert "pause" not in b.steps
    a.restart()
    with pytest.raises(
        TransferError, match=r"(?s)keep_copy=True.*a: .*started with, not version 3"
    ):
        trainer.sample()
    assert trainer.step(40).send().version == 4
    assert trainer.sample() == {("a", 4, 40), ("b", 4, 40)}


@pytest.mark.parametrize("delta", [False, True])
def test_a_kept_copy_outlasts_an_update_that_fails(a, delta):
    trainer = sent(a, keep_copy=True, delta=delta)
    at(a, "load", refuse, number=2)
    with pytest.raises(TransferError):
        trainer.step(40).send(delta=delta)
    a.restart()
    assert trainer.sample() == {("a", 3, 30)}


def test_a_step_while_a_replica_catches_up_is_not_committed(a, b):
    trainer = sent(a, b)
    b.restart()
    at(b, "load", lambda take: (take(), trainer.step(99))[0])
    assert trainer.sample() == {("a", 3, 30)}
    assert b.serving is None


@pytest.mark.parametrize("step", ["version", "generate"])
@pytest.mark.parametrize("label", [None, 1])
def test_a_restart_just_after_the_check_gives_no_old_answer(a, step, label):
    trainer = sent(a)
    at(a, step, lambda take: (a.restart(), a.set(label=label), take())[-1])
    assert trainer.sample(1) == {("a", 3, 30)}


def test_a_restart_frees_no_version_number(a):
    trainer = sent(a)
    a.restart()
    assert (trainer.connection.versions(), trainer.connection.version) == ({"a": None}, 3)
    trainer.export = qexport.export_for_rollout(trainer.model)  # it has counted nothing
    assert trainer.step(40).send().version == 4


def test_a_commit_in_doubt_uses_its_number_up(a):
    trainer = sent(a)
    at(a, "label", lambda take: (take(), a.set(up=False), refuse(take)))
    with pytest.raises(TransferError, match="holds the weights of version 4"):
        trainer.step(40).send()
    a.restart()
    assert trainer.step(50).send().version == 5


def test_a_replica_that_is_down_is_not_sampled(a, b):
    trainer = sent(a, b)
    b.up = False
    assert trainer.sample() == {("a", 3, 30)}
    assert trainer.connection.versions() == {"a": 3, "b": None}
    a.up = False
    with pytest.raises(TransferError, match=r"a: Connection refused.\nb: Connection refused"):
        trainer.sample()


def test_a_frozen_replica_does_not_hold_a_sample(a, b, impatient):
    trainer, thawed = sent(a, b), threading.Event()
    at(b, "status", lambda take: thawed.wait(WAIT) and take())
    assert trainer.sample() == {("a", 3, 30)}
    assert b.steps[-1] == "release"
    thawed.set()


@pytest.mark.parametrize(("step", "last_resort"), [("pause", {("b", 3, 30)}), ("flush", None)])
def test_one_that_failed_the_update_is_sampled_only_if_whole_and_alone(a, b, step, last_resort):
    trainer = sent(a, b, sharded=True)
    at(b, step, refuse)
    with pytest.raises(TransferError):
        trainer.step(40).send()
    assert trainer.sample() == {("a", 4, 40)}
    a.up = False
    if last_resort:
        assert trainer.sample() == last_resort
    else:
        with pytest.raises(TransferError, match="b: A failed update may have left it with mixed"):
            trainer.sample()


def test_a_connection_that_only_samples_follows_the_sender(a, b):
    sampler = Trainer([a, b])
    assert sampler.sample() == {("a", None, 0), ("b", None, 0)}
    trainer = sent(a, b)
    b.restart()
    assert sampler.sample() == {("a", 3, 30)}
    a.restart()
    with pytest.raises(TransferError, match="not version 3"):
        sampler.sample()
    trainer.step(40).send()
    assert sampler.sample() == {("a", 4, 40), ("b", 4, 40)}


def test_an_old_version_is_not_sent_once_another_trainer_has_sent_a_newer(a, b):
    old = sent(a, b, keep_copy=True)
    Trainer([a, b]).step(40).send()
    b.restart()
    assert old.sample() == {("a", 4, 40)}
    a.restart()
    with pytest.raises(TransferError, match="not version 4"):
        old.sample()
    assert (a.serving, b.serving) == ((None, 0), (None, 0))


def test_a_newer_version_that_comes_just_before_the_claim_stays(a):
    old = sent(a)
    a.restart()
    at(a, "claim", lambda take: (Trainer([a]).step(70).send(version=7), take())[1])
    assert old.sample() == {("a", 7, 70)}


@pytest.mark.parametrize(("label", "then"), [(3, (3, 30)), (50, (50, 0))])
def test_a_newcomers_number_from_another_job_is_not_believed(a, label, then):
    trainer, other = sent(a), Engine("b", label)
    trainer.connection.add(other)
    assert other.serving == then
    assert {row[1:] for row in trainer.sample()} == {(3, 30)}
    assert trainer.step(60).send().version == label + 1


def test_going_back_to_a_lower_number_leaves_out_one_that_missed_it(a, b):
    trainer = sent(a, b)
    at(b, "pause", refuse)
    with pytest.raises(TransferError):
        trainer.step(40).send(version=1)
    assert trainer.sample() == {("a", 1, 40)}


def test_adding_and_removing_refuse_mistakes(a, b):
    trainer = sent(a)
    connection, b.up = trainer.connection, False
    with pytest.raises(TransferError, match="Cannot connect to b"):
        connection.add(b)
    with pytest.raises(InputError, match="a is a replica of the connection already"):
        connection.add(a)
    with pytest.raises(InputError, match=r"no such replica. It has: a\.$"):
        connection.remove("http://user:secret@127.0.0.1:1")
    connection.remove("a")
    assert a.steps[-2:] == ["detach", "close"]
    with pytest.raises(InputError, match="no replica left"):
        trainer.send()
    with pytest.raises(TransferError, match="no replica"):
        trainer.sample()
    a.steps.clear()
    connection.add(a)
    assert (trainer.sample(), "pause" in a.steps) == ({("a", 3, 30)}, False)
    connection.close()
    with pytest.raises(InputError, match="closed"):
        connection.add(b)


def test_a_replica_added_during_a_send_is_not_fed_half_of_it(a, b):
    trainer = sent(a)
    at(a, "load", lambda take: (trainer.connection.add(b), take())[1], number=2)
    trainer.step(40).send()
    assert trainer.sample() == {("a", 4, 40), ("b", 4, 40)}
    assert (b.serving, {row[0] for row in b.served} - {None}) == ((4, 40), {4})


@pytest.mark.parametrize("then", ["lives", "dies", "stalls"])
def test_a_replica_removed_during_a_send_does_not_fail_it(a, b, then, impatient):
    trainer, ended = sent(a, b), threading.Event()

    def remove(take):
        trainer.connection.remove(b)
        b.up = then != "dies"
        assert then != "stalls" or ended.wait(WAIT)
        return take()

    at(b, "load", remove, number=2)
    assert trainer.step(40).send().version == 4
    ended.set()
    assert trainer.sample() == {("a", 4, 40)}
    assert b.serving in (None, (4, 40))


def test_a_replica_removed_during_a_sample_ends_its_requests_first(a, b):
    trainer = sent(a, b)
    at(b, "generate", lambda take: (trainer.connection.remove(b), take())[1])
    assert trainer.sample() == {("a", 3, 30), ("b", 3, 30)}
    assert trainer.sample() == {("a", 3, 30)}


def test_a_sample_during_a_send_waits_for_a_restarted_replica(a):
    trainer = sent(a)
    a.restart()
    with ThreadPoolExecutor() as pool:
        samples = []
        at(a, "pause", lambda take: (samples.append(pool.submit(trainer.sample)), take()))
        trainer.step(40).send()
        assert samples[0].result() == {("a", 4, 40)}


def test_a_send_goes_ahead_of_a_replica_that_is_catching_up(a, b):
    trainer, started = sent(a, b, keep_copy=True), threading.Event()
    b.restart()
    b.served.clear()
    claimed = threading.Event()
    at(b, "load", lambda take: (started.set(), claimed.wait(WAIT), take())[-1])
    at(a, "claim", lambda take: (claimed.set(), take())[1])
    with ThreadPoolExecutor() as pool:
        sample = pool.submit(trainer.sample)
        assert started.wait(WAIT)
        trainer.step(40).send()
        assert {row[1:] for row in sample.result()} <= {(3, 30), (4, 40)}
    assert (b.serving, {row[0] for row in b.served} - {None}) == ((4, 40), {4})


@pytest.mark.parametrize(
    ("step", "number", "options"),
    [
        *[(step, 1, {}) for step in ("pause", "start", "load", "finish", "flush")],
        ("load", 2, {}),
        ("pause", 1, {"sharded": True}),
        ("load", 2, {"sharded": True, "keep_copy": True}),
        ("pause", 1, {"staged": True}),
    ],
)
def test_a_stalled_replica_holds_no_other_paused_and_still_gets_the_version(
    a, b, step, number, options, impatient
):
    trainer = sent(a, b, count=1, **options)
    at(b, step, until(a, lambda: a.serving == (2, 20)), number=number)
    trainer.step(20).send()
    assert (a.serving, b.serving, trainer.connection.committed) == ((2, 20), (2, 20), ["a", "b"])
    assert set(b.served) == {(1, frozenset([10]), True), (2, frozenset([20]), True)}


def test_a_bucket_that_was_written_again_under_a_slow_reader_is_not_trusted(a, b, impatient):
    trainer, load = sent(a, b, count=1), b.load

    def slowly(tensors):  # after the worker has checked the hash
        b.load = load
        assert a.wait_until(lambda: a.serving == (2, 20))
        load((name, tensor + 1) for name, tensor in tensors)

    b.load = slowly
    trainer.step(20).send()
    assert b.serving == (2, 20)


def test_one_that_has_drained_is_not_held_by_one_that_then_stalls(a, b, impatient, monkeypatch):
    monkeypatch.setattr(Patience, "long", 0.1)
    trainer, loading = sent(a, b, count=1), threading.Event()
    at(b, "pause", lambda take: loading.wait(WAIT) and take())
    at(a, "load", lambda take: (loading.set(), until(b, lambda: b.serving == (2, 20))(take))[1])
    trainer.step(20).send()
    assert (a.serving, b.serving) == ((2, 20), (2, 20))


def test_without_a_copy_one_that_stalls_over_a_bucket_drops_out(a, b, monkeypatch):
    trainer = sent(a, b, count=1, sharded=True)
    monkeypatch.setattr(Patience, "long", 1.0)
    at(b, "load", until(a, lambda: a.serving == (2, 20)), number=2)
    with pytest.raises(TransferError, match=r"(?s)b: .*keep_copy.*left paused.*committed on a"):
        trainer.step(20).send()
    assert (a.serving, b.serving) == ((2, 20), None)


def test_without_room_for_a_copy_a_slow_drain_is_waited_for(a, b, impatient, monkeypatch):
    trainer, asked = sent(a, b, count=1, sharded=True), threading.Event()
    monkeypatch.setattr(delivery, "free_host_memory", lambda: asked.set() or 0)
    at(b, "pause", lambda take: asked.wait(WAIT) and take())
    at(b, "start", lambda take: None if a.serving == (2, 20) else take())
    trainer.step(20).send()
    assert b.serving == (2, 20)


def test_an_engine_that_never_answers_costs_one_timeout(a, b):
    trainer, ended = sent(a, b, count=1), threading.Event()
    at(b, "pause", lambda take: ended.wait(WAIT) and take())
    with pytest.raises(TransferError, match=r"b: No answer within 2 s.*untouched, at version 1"):
        trainer.step(20).send(timeout=2)
    ended.set()
    assert trainer.step(30).send().version == 3


@pytest.mark.parametrize(
    ("step", "staged", "serving"),
    [
        *[(step, False, (1, 10)) for step in ("claim", "pause", "start")],
        *[(step, True, (1, 10)) for step in ("load", "verify", "pause")],
        *[(step, False, (2, 20)) for step in ("finish", "label", "resume")],
        ("finish", True, (2, 20)),
        ("load", False, None),
    ],
)
def test_ctrl_c_stops_at_the_next_safe_point_and_says_what_is_served(
    a, monkeypatch, step, staged, serving
):
    trainer = sent(a, count=1, staged=staged)
    at(a, step, ctrl_c(monkeypatch))
    with pytest.raises(KeyboardInterrupt) as caught:
        trainer.step(20).send()
    assert a.serving == serving
    said = (
        f"It serves version {serving[0]}."
        if serving
        else "version 1 and version 2, so it is left paused"
    )
    assert any(note.startswith("a: ") and said in note for note in caught.value.__notes__)
    assert trainer.step(30).send().version > (serving[0] if serving else 1)


@pytest.mark.parametrize(
    ("step", "said", "serving"),
    [
        ("pause", "It serves version 1.", (1, 10)),
        ("finish", "of version 1 and version 2, so it is left paused", None),
        ("label", "holds the weights of version 2, but is left paused", None),
        ("resume", "It serves version 2.", (2, 20)),
    ],
)
def test_a_step_that_is_not_answered_is_followed_by_a_question(a, step, said, serving):
    trainer = sent(a, count=1)
    at(a, step, lose_answer)
    with pytest.raises(TransferError, match=said):
        trainer.step(20).send()
    assert a.serving == serving


def test_an_engine_that_dies_is_not_said_to_keep_its_version(a):
    trainer = sent(a)
    at(a, "check", lambda take: (a.set(up=False), take()))
    trainer.export = qexport.export_for_rollout(trainer.model)  # whose plan has to be checked
    with pytest.raises(TransferError, match=r"untouched\. It does not say .* last had version 3"):
        trainer.send()


def test_ctrl_c_in_add_says_what_is_served(a, b, monkeypatch):
    trainer, given_up, give_up = sent(a), threading.Event(), delivery.Delivery.give_up
    monkeypatch.setattr(
        delivery.Delivery, "give_up", lambda it, **how: (given_up.set(), give_up(it, **how))
    )
    at(b, "pause", ctrl_c(monkeypatch, heard=given_up))
    with pytest.raises(KeyboardInterrupt) as caught:
        trainer.connection.add(b)
    assert b.serving == (None, 0)
    assert "It serves the weights that it started with." in caught.value.__notes__[0]


def test_a_call_whose_start_is_interrupted_is_not_made(a, monkeypatch):
    replica, started, made = Trainer([a]).connection._replicas[0], [], []

    def interrupted(*arguments):
        started.append(in_background(*arguments))
        raise KeyboardInterrupt

    monkeypatch.setattr("qexport.engines.replica.in_background", interrupted)
    with pytest.raises(KeyboardInterrupt):
        replica.submit(lambda: made.append("pause"))
    started[0].exception(WAIT)
    assert not made


def test_catching_up_does_not_undo_the_callers_own_pause(a):
    trainer = sent(a, pause=False)
    a.restart()
    at(a, "finish", lambda take: (a.set(paused=True), take())[1])  # from another thread, for a send
    trainer.sample()
    a.served.clear()
    trainer.step(40).send()
    assert all(len(tags) == 1 for _, tags, _ in a.served)
    a.steps.clear()
    trainer.step(50).send()
    assert "pause" not in a.steps


def test_the_next_send_ends_a_pause_that_catching_up_left(a):
    trainer = sent(a, pause=False)
    a.restart()
    at(a, "load", lose_answer, number=2)
    with pytest.raises(TransferError):
        trainer.sample()
    trainer.step(40).send()
    assert a.serving == (4, 40)


def test_a_connection_closes_while_the_interpreter_exits(a, monkeypatch):
    """Python 3.12.1 refuses a thread in `atexit`, and 3.11 hangs on one in a late `__del__`."""
    trainer = sent(a)
    monkeypatch.setattr(threading.Thread, "start", lambda thread: pytest.fail("It would hang."))
    monkeypatch.setattr(sys, "is_finalizing", lambda: True)
    trainer.connection.close()
    monkeypatch.undo()
    assert a.steps[-1] == "close"


def test_a_restart_in_an_update_is_not_called_the_old_version(a):
    trainer = sent(a)
    at(a, "start", lambda take: (a.restart(), take())[1])
    with pytest.raises(TransferError, match=r"has restarted.*reports the weights that it started"):
        trainer.step(40).send()


def test_a_connection_that_is_dropped_is_freed_at_once(a):
    trainer = sent(a, keep_copy=True)
    trainer.sample()
    connection = weakref.ref(trainer.connection)
    trainer.connection = None
    assert connection() is None


def test_threads_add_remove_and_sample_while_another_sends(a, b):
    trainer, ended = sent(a, count=1, keep_copy=True), threading.Event()

    def come_and_go():
        while not ended.is_set():
            trainer.connection.add(b)
            trainer.connection.remove(b)
            while b.steps[-1] != "close" and not ended.wait(0.005):
                pass

    def sample():
        rows = trainer.sample()
        while not ended.is_set():
            rows |= trainer.sample()
        return rows

    with ThreadPoolExecutor() as pool:
        futures = pool.submit(come_and_go), pool.submit(sample)
        try:
            for version in range(2, 12):
                assert trainer.step(10 * version).send().version == version
        finally:
            ended.set()
    futures[0].result()
    assert all(tags == [10 * version] for _, version, *tags in futures[1].result())


def test_engines_without_a_url_come_and_go_by_connect():
    first, second, export = Workers(), Workers(), qexport.export_for_rollout(small_model())
    with qexport.connect("vllm", first) as engine:
        export.send(engine)
        engine.add(second)
        engine.remove(first)
        assert list(engine.versions().values()) == [1]
        assert all(torch.equal(second.models[0].weights[name], it) for name, it in export)
        export.send(engine)
    assert (first.version, second.version) == ("1", "2")


def test_a_newcomer_takes_the_first_port_that_is_free():
    opener = Opener(lambda _, settings, *rest: settings, Settings(port=65533), None, 1)
    taken = [SimpleNamespace(settings=Settings(port=port)) for port in (65533, 65535, 65534)]
    assert opener.open("http://127.0.0.1:1", taken[:2]).port == 65534
    with pytest.raises(InputError, match="No port is left"):
        opener.open("http://127.0.0.1:1", taken)


def test_a_copy_that_would_not_fit_is_refused_before_the_pause(a, monkeypatch):
    monkeypatch.setattr("qexport.transport.room._UNCHECKED", 0)
    monkeypatch.setattr("qexport.transport.room.free_host_memory", lambda: 20_000)
    with pytest.raises(TransferError, match=r"A copy of the version takes .*keep_copy"):
        sent(a, keep_copy=True)
    assert "pause" not in a.steps


@pytest.mark.gpu
@pytest.mark.parametrize("keep_copy", [False, True])
def test_a_replica_joins_a_trainer_on_a_gpu(keep_copy):
    export = qexport.export_for_rollout(small_model().cuda())
    with (
        GpuWorker(0) as first,
        GpuWorker(0) as second,
        qexport.connect("vllm", first, keep_copy=keep_copy) as engine,
    ):
        export.send(engine)
        engine.add(second)
        assert set(engine.transports.values()) == {"cuda-ipc"}
        assert second.state()["weights"] == first.state()["weights"] != {}
