"""No number goes to two models, and a failed send says which version is served."""

import signal
import threading

import pytest
import torch

import qexport
from qexport.wire.sender import Held
from tests.support.models import tiny
from tests.support.ranks_checks import Recorder

BUCKET = 60_000


class Holder(Recorder):
    """It tells its engine's version only from `begin`."""

    def __init__(self, held, **hooks):
        super().__init__(**hooks)
        del self.version
        self.held, self.committed = held, []

    def begin(self, plan, version):
        super().begin(plan, version)
        return Held(self.held)

    def commit(self):
        self.committed.append(self._coming)
        self.held = self._coming
        self._called("commit")


def refuse():
    raise RuntimeError("the engine says no")


def notes(caught):
    return "\n".join(caught.value.__notes__)


@pytest.fixture
def export():
    return qexport.export_for_rollout(tiny(num_hidden_layers=1))


def test_the_version_follows_the_one_that_begin_returns(export):
    sender = Holder(41)
    assert [export.send(sender).version for _ in range(2)] == sender.committed == [42, 43]
    assert sender.calls == [
        "begin",
        "abort",
        "begin",
        "send1",
        "commit",
        "begin",
        "send1",
        "commit",
    ]
    assert export.send(Holder(90), version=5).version == 5


def test_a_begin_that_returns_its_own_argument_is_asked_once(export):
    sender = Recorder()
    sender.begin = lambda plan, version: Recorder.begin(sender, plan, version) or Held(version)
    assert export.send(sender).version == sender.version


def test_a_number_is_used_up_by_a_commit_that_failed(export):
    """The engine committed, its answer was lost, and it has restarted since."""
    sender = Holder(None, commit=refuse)
    with pytest.raises(qexport.TransferError) as caught:
        export.send(sender)
    assert "serves the version that it had or version 1" in notes(caught)
    sender.held = None
    assert export.send(Recorder()).version == 2
    qexport.export_for_rollout(tiny(seed=1)).send(sender)
    assert sender.committed == [1, 2]


def test_the_highest_version(export, tmp_path):
    directory = qexport.VersionDirectory(tmp_path)
    for version in (2**63, 10**21):
        with pytest.raises(qexport.InputError, match=r"version must be .* up to 2\*\*63 - 1"):
            export.send(directory, version=version)
    assert export.send(directory, version=2**63 - 1).version == directory.version == 2**63 - 1
    with pytest.raises(qexport.InputError, match="No version follows"):
        export.send(directory)


@pytest.fixture(params=["LocalEngine", "VersionDirectory", "Receiver"])
def own(request, export, tmp_path):
    """One of qexport's senders, at version 4."""
    sender = {
        "LocalEngine": lambda: qexport.LocalEngine(export.save(tmp_path)),
        "VersionDirectory": lambda: qexport.VersionDirectory(tmp_path),
        "Receiver": lambda: qexport.Receiver(export.plan, list),
    }[request.param]()
    export.send(sender, version=4)
    return sender


def around(sender, name, before=lambda: None, after=lambda: None):
    call = getattr(sender, name)

    def once(*arguments):
        delattr(sender, name)
        before()
        result = call(*arguments)
        after()
        return result

    setattr(sender, name, once)


class CtrlC:
    """A real SIGINT. A call returns once the main thread has had it."""

    def __init__(self):
        self._handled = threading.Semaphore(0)

    def __call__(self):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        assert self._handled.acquire(timeout=60)

    def handle(self, *arguments):
        self._handled.release()
        signal.default_int_handler(*arguments)


@pytest.fixture
def ctrl_c():
    key = CtrlC()
    before = signal.signal(signal.SIGINT, key.handle)
    yield key
    signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize("stage", ["begin", "send"])
@pytest.mark.parametrize("error", [qexport.TransferError, KeyboardInterrupt])
def test_a_failure_before_the_commit_names_the_version(export, own, ctrl_c, stage, error):
    around(own, stage, after=ctrl_c if error is KeyboardInterrupt else refuse)
    with pytest.raises(error) as caught:
        export.send(own, bucket_size=BUCKET)
    name, mixed = type(own).__name__, isinstance(own, qexport.Receiver) and stage == "send"
    served = "holds parts of two versions" if mixed else "serves version 4."
    assert f"Version 5 was not committed.\nThe {name} {served}" in notes(caught)
    assert own.version == 4
    assert export.send(own).version == own.version == 5


def test_a_local_engine_that_cannot_go_back_says_so(export, tmp_path):
    engine = qexport.LocalEngine(export.save(tmp_path))
    engine._load = lambda tensors: refuse()
    with pytest.raises(qexport.TransferError) as caught:
        export.send(engine)
    assert notes(caught).startswith("The LocalEngine holds parts of two versions")


def test_ctrl_c_once_the_commit_has_landed_names_the_new_version(export, own, ctrl_c):
    around(own, "commit", after=ctrl_c)
    with pytest.raises(KeyboardInterrupt) as caught:
        export.send(own)
    assert notes(caught) == f"The {type(own).__name__} serves version 5."
    assert export.send(own).version == 6


def test_ctrl_c_does_not_wait_for_a_local_engines_generation(export, ctrl_c, tmp_path):
    engine, ended = qexport.LocalEngine(export.save(tmp_path)), threading.Event()
    inside, commit = threading.Event(), engine.commit

    def generating(*_):
        inside.set()
        assert ended.wait(60)

    def interrupted():
        try:
            ctrl_c()
            commit()
        finally:
            refused.set()

    engine.model.lm_head.register_forward_hook(generating)
    engine.commit, refused = interrupted, threading.Event()
    generation = threading.Thread(target=engine.model, args=[torch.tensor([[1]])])
    generation.start()
    assert inside.wait(60)
    with pytest.raises(KeyboardInterrupt) as caught:
        export.send(engine)
    assert generation.is_alive()
    ended.set()
    generation.join()
    assert refused.wait(60)
    assert notes(caught) == "The LocalEngine serves version 0."
    assert engine.version == 0


@pytest.mark.parametrize(
    ("stage", "calls", "note"),
    [
        ("send1", ["begin", "send1", "abort"], "last committed version 7."),
        ("commit", ["commit"], "last committed version 8."),
    ],
)
def test_after_ctrl_c_a_users_sender_ends_its_call_and_gets_no_more(
    export, ctrl_c, stage, calls, note
):
    sender, aborted, overlaps = Holder(7), threading.Event(), []
    sender.hooks = {stage: lambda: (ctrl_c(), overlaps.append(aborted.wait(0.2)))}
    sender.hooks["abort"] = aborted.set
    with pytest.raises(KeyboardInterrupt) as caught:
        export.send(sender, bucket_size=BUCKET, version=8)
    assert (sender.calls[-len(calls) :], overlaps) == (calls, [False])
    assert notes(caught).endswith(f"The Holder {note}")


def test_a_second_ctrl_c_gets_out_while_the_abort_hangs(export, ctrl_c):
    release, returned = threading.Event(), []
    sender = Holder(7, send1=ctrl_c, abort=lambda: (ctrl_c(), returned.append(release.wait(60))))
    with pytest.raises(KeyboardInterrupt) as caught:
        export.send(sender, version=8)
    assert not returned
    release.set()
    assert isinstance(caught.value.__context__, KeyboardInterrupt)
    assert "serves version 7, unless it was left paused" in notes(caught)


def test_a_commit_that_is_not_answered_names_both_versions(export):
    release = threading.Event()
    with pytest.raises(qexport.TransferError, match="did not answer the commit") as caught:
        export.send(Holder(7, commit=lambda: release.wait(60)), version=8, timeout=1)
    release.set()
    assert "serves version 7 or version 8" in notes(caught)


def test_a_refusal_before_the_start_says_that_nothing_was_sent():
    model, sender = tiny(), Recorder()
    export = qexport.export_for_rollout(model)
    export.send(sender, version=3)
    model.lm_head.weight.untyped_storage().resize_(0)
    with pytest.raises(qexport.UnsupportedError) as caught:
        export.send(sender)
    assert "keeps its version. The last that this export sent is 3." in notes(caught)
