"""The state machine, over engines that only note their steps and fail on cue."""

import threading

import pytest
import torch

import qexport
from qexport import InputError, TransferError, UnsupportedError
from qexport.engines.base import EngineRoutes, Settings, Status
from qexport.engines.connection import Connection
from qexport.engines.outgoing import Transports
from qexport.transport.deadline import Deadline, in_background
from tests.support.adapters import with_lora
from tests.support.engines.workers import PLAN, send
from tests.support.models import tiny

GOOD = ["prepare", "pause", "start", "load", "load", "load", "finish", "flush", "version", "resume"]


class Scripted(EngineRoutes):
    def __init__(self, name="engine", fails=None, error=None, halted=False, **settings):
        super().__init__(Settings(**settings), None, Deadline(1))
        self.name, self.steps, self.halted, self.version = name, [], halted, None
        self.fails, self.error = fails, error or TransferError("out of memory")

    def step(self, name, result=None):
        self.steps.append(name)
        if self.fails in (name, f"{name} {self.steps.count(name)}"):
            if self.error == "stall":
                self.deadline.wait(in_background(threading.Event().wait, 30), name)
            raise self.error
        return result

    def status(self):
        return Status(self.version, self.halted)

    def prepare(self, plan):
        return self.step("prepare", [])

    def pause(self):
        self.step("pause")

    def start(self, version):
        self.step("start")

    def load(self, outgoing):
        self.step("load")

    def finish(self):
        self.step("finish")

    def flush(self):
        self.step("flush")

    def set_version(self, version):
        self.version = self.step("version", version)

    def resume(self):
        self.step("resume")

    def cancel(self, maybe_written):
        return self.step("cancel", not maybe_written)

    def close(self):
        self.step("close")


def connect(*engines):
    return Connection(engines, Transports(torch.device("cpu"), None), 60)


@pytest.mark.parametrize(
    ("settings", "left_out"),
    [({}, ()), ({"pause": False}, ("pause", "resume")), ({"flush_cache": False}, ("flush",))],
)
def test_a_good_update(settings, left_out):
    engine = Scripted(**settings)
    receipt = send(connect(engine))
    assert engine.steps == [step for step in GOOD if step not in left_out]
    assert (receipt.paused_seconds is None) == ("pause" in left_out)


def test_a_staged_engine_serves_until_the_last_bucket_has_come():
    engine = Scripted()
    engine.staged = True
    send(connect(engine))
    assert engine.steps[:7] == ["prepare", "start", "load", "load", "load", "pause", "finish"]


@pytest.mark.parametrize(
    ("fails", "then", "outcome"),
    [
        ("prepare", [], "keeps its old version"),
        ("pause", ["resume"], "keeps its old version"),
        ("start", ["cancel", "resume"], "keeps its old version"),
        ("load 2", ["cancel"], "left paused"),
        ("finish", ["cancel"], "left paused"),
        ("flush", [], "left paused"),
        ("version", [], "left paused"),
        ("resume", ["resume"], "holds version 1 but may be paused"),
    ],
)
def test_a_failure_and_the_retry(fails, then, outcome):
    engine = Scripted(fails=fails)
    sender = connect(engine)
    with pytest.raises(TransferError, match=f"engine: out of memory.*{outcome}"):
        send(sender)
    reached = 5 if fails == "load 2" else GOOD.index(fails) + 1
    assert engine.steps == GOOD[:reached] + then
    engine.fails, engine.steps = None, []
    send(sender)
    assert engine.steps == GOOD


def test_an_engine_found_halted_is_resumed_only_by_a_commit():
    engine = Scripted(fails="start", halted=True)
    with pytest.raises(TransferError, match="stays paused"):
        send(connect(engine))
    assert "resume" not in engine.steps


def test_a_stalled_replica_does_not_keep_the_others_from_committing():
    stalled, sound = Scripted("stalled", "load 2", "stall"), Scripted("sound")
    sender, export = connect(stalled, sound), qexport.export_for_rollout(tiny())
    with pytest.raises(TransferError, match=r"(?s)stalled: No answer.*committed on sound"):
        export.send(sender, bucket_size=200_000, timeout=2)
    assert (sound.steps[-1], stalled.steps[-1]) == ("resume", "cancel")
    stalled.fails = None
    assert export.send(sender).version == 2
    assert sender.committed == ["stalled", "sound"]


def test_one_refusal_stops_all_replicas_before_any_is_paused():
    engines = Scripted("right"), Scripted("wrong", "prepare", UnsupportedError("another model"))
    with pytest.raises(UnsupportedError, match=r"(?s)wrong: another model.*no replica"):
        send(connect(*engines))
    assert [engine.steps for engine in engines] == [["prepare"], ["prepare"]]


def test_a_trainer_that_fails_before_its_first_bucket_never_pauses_the_engine():
    engine, error = Scripted(), ValueError()
    sender = connect(engine)
    sender.begin(PLAN, 1)
    sender.abort(error)
    assert engine.steps == ["prepare"]
    assert "keeps its old version" in error.__notes__[0]


def test_out_of_order_and_after_closing():
    engine = Scripted()
    with connect(engine) as sender, pytest.raises(TransferError, match="Call `begin` first"):
        sender.commit()
    sender.close()
    with pytest.raises(InputError, match="closed"):
        send(sender)
    assert engine.steps == ["close"]


def test_an_engine_without_adapters_refuses_one_before_it_is_paused():
    engine, model = Scripted(), with_lora(tiny(num_hidden_layers=1))
    with pytest.raises(UnsupportedError, match=r"takes no adapter.*leave out adapter_only"):
        qexport.export_for_rollout(model, adapter_only=True).send(connect(engine))
    assert engine.steps == []
