import errno
import fcntl
import json
import os
import random
import resource
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

import qexport
from qexport.transport.lock import locked
from qexport.wire import checkpoint
from tests.support.deltas import Trainer, die, in_child, is_full, same


def rebuilt(root, out, version=None):
    found = qexport.rebuild_version(root, out, version, shard_size=1 << 20)
    return found, dict(checkpoint.read_tensors(out, checkpoint.read_plan(out)))


def kinds(root):
    return [(entry.version, entry.snapshot) for entry in qexport.list_versions(root)]


def assert_all_rebuild(root, trainer, out):
    for version, _ in kinds(root):
        shutil.rmtree(out, ignore_errors=True)
        assert same(rebuilt(root, out, version)[1], trainer.history[version])


@pytest.fixture
def run(tmp_path):
    """A snapshot and three deltas, one of which has whole buckets."""
    trainer, directory = Trainer(), qexport.VersionDirectory(tmp_path / "versions")
    for share in (1e-3, 1e-3, 1, 1e-3):
        trainer.step().step(share, ["down"]).send(directory)
    return trainer, directory, directory.path, tmp_path / "out"


def test_every_version_is_rebuilt(run):
    trainer, directory, root, out = run
    trainer.step().send(directory, delta=False)
    assert is_full(trainer.step().send(directory))
    trainer.step().send(directory)
    assert [version for version, snapshot in kinds(root) if snapshot] == [1, 5, 6]
    assert_all_rebuild(root, trainer, out)
    assert rebuilt(root, out)[0] == directory.version == 7
    sizes = [entry.nbytes for entry in qexport.list_versions(root)]
    assert sizes[1] < sizes[0] / 100


def test_snapshots_come_at_the_interval_asked_for(tmp_path):
    trainer, directory = Trainer(), qexport.VersionDirectory(tmp_path, snapshot_every=3)
    notes = [trainer.step().send(directory).notes for _ in range(7)]
    assert [version for version, snapshot in kinds(tmp_path) if snapshot] == [1, 4, 7]
    assert notes[3] == ("Sent in full: a snapshot was due.",)


def test_a_restarted_trainer_goes_on_from_the_version_it_is_given(run):
    first, _, root, out = run
    trainer, directory = Trainer(seed=1), qexport.VersionDirectory(root)
    assert is_full(trainer.send(directory, version=2))
    trainer.step().send(directory)
    assert [version for version, _ in kinds(root)] == [1, 2, 3, 4, 2, 3]
    assert same(rebuilt(root, out)[1], trainer.history[3])
    assert same(rebuilt(root, out, 4)[1], first.history[4])


def test_a_follower_needs_only_the_new_deltas(run):
    trainer, _, root, out = run
    rebuilt(root, out, 2)
    for entry in qexport.list_versions(root)[:2]:
        shutil.rmtree(entry.path)
    assert same(rebuilt(root, out)[1], trainer.history[4])
    with pytest.raises(qexport.InputError, match=r"entry before .*v3\.delta is missing"):
        rebuilt(root, out.with_name("fresh"))


def test_a_followers_damaged_checkpoint_is_not_built_upon(run):
    trainer, _, root, out = run
    rebuilt(root, out, 2)
    shard = min(out.glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-4] + b"oops")
    assert same(rebuilt(root, out)[1], trainer.history[4])


def test_a_trainer_starts_a_snapshot_when_the_chain_is_broken(run):
    trainer, directory, root, out = run
    shutil.rmtree(qexport.list_versions(root)[1].path)
    assert is_full(trainer.step().send(directory))
    assert same(rebuilt(root, out)[1], trainer.weights())


@pytest.mark.parametrize("keep", [1, 2, 4, 9])
def test_pruning_keeps_the_last_versions_and_the_chain(run, keep):
    trainer, directory, root, out = run
    assert qexport.prune_versions(root, keep) == [1, 2, 3, 4][:-keep]
    assert not is_full(trainer.step().send(directory))
    assert [version for version, _ in kinds(root)] == [1, 2, 3, 4, 5][-keep - 1 :]
    assert len(os.listdir(root)) == len(kinds(root))
    assert_all_rebuild(root, trainer, out)


def damage(path, rng):
    data = bytearray(path.read_bytes())
    how = rng.choice(["flip", "flip early", "cut", "repeat", "delete"])
    if how == "delete":
        path.unlink()
        return
    if how == "cut":
        del data[rng.randrange(len(data) - 2) :]
    elif how == "repeat":
        data *= 2
    else:
        data[rng.randrange(len(data) if how == "flip" else 16)] ^= 1 << rng.randrange(8)
    path.write_bytes(data)


def test_a_damaged_file_is_named_and_the_checkpoint_stays(run, tmp_path):
    trainer, _, root, out = run
    rng, failures = random.Random(0), 0
    for _ in range(60):
        shutil.rmtree(out, ignore_errors=True)
        path = rng.choice(sorted(path for path in root.rglob("*") if path.is_file()))
        sound = path.read_bytes()
        damage(path, rng)
        try:
            weights = rebuilt(root, out)[1]
        except qexport.InputError as error:
            failures, message = failures + 1, str(error)
            assert str(root) in message
            assert not out.exists()
        else:  # such as a flip in a field that nothing reads
            assert same(weights, trainer.history[4])
        path.write_bytes(sound)
    assert failures > 50


def test_deltas_in_the_wrong_order_are_refused(run):
    _, _, root, out = run
    (root / "00000002-v2.delta").rename(root / "00000003-v2.delta")
    (root / "00000003-v3.delta").rename(root / "00000002-v3.delta")
    with pytest.raises(qexport.InputError, match="other weights than version 1"):
        rebuilt(root, out)
    before = sorted(os.listdir(root))
    with pytest.raises(qexport.InputError):
        qexport.prune_versions(root, 1)
    assert sorted(os.listdir(root)) == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 2}, "format version 2"),
        ({"files": ["../x"]}, "manifest.json is malformed at files"),
    ],
)
def test_a_manifest_that_cannot_be_followed_is_refused(run, change, message):
    _, _, root, out = run
    path = qexport.list_versions(root)[0].path / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(qexport.InputError, match=message):
        rebuilt(root, out)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda root, out: qexport.rebuild_version(root, out, 9), "no version 9.*from 1 to 4"),
        (lambda root, out: qexport.rebuild_version(out, root), "cannot be listed"),
        (lambda root, out: qexport.rebuild_version(root.parent, out), "holds no versions"),
        (lambda root, out: qexport.rebuild_version(root, root), "another folder"),
        (lambda root, out: qexport.prune_versions(root, 0), "from 1 up"),
        (lambda root, out: qexport.VersionDirectory(root, snapshot_every=0), "from 1 up"),
    ],
)
def test_bad_arguments(run, call, message):
    with pytest.raises(qexport.InputError, match=message):
        call(*run[2:])


def test_two_trainers_cannot_interleave(run):
    trainer, directory, root, out = run
    directory.begin(trainer.plan, 5)
    second = qexport.VersionDirectory(root)
    with pytest.raises(qexport.TransferError, match="Another trainer is writing"):
        Trainer(seed=1).send(second, version=5)
    for bucket in trainer.buckets():
        directory.send(bucket)
    directory.commit()
    assert same(rebuilt(root, out)[1], trainer.weights())
    Trainer(seed=1).send(second, version=6)
    assert len(os.listdir(root)) == len(kinds(root)) == 6


def at_file_operation(count, act):
    """From here on, call `act` before the `count`th file operation. For a child process only."""
    left = [count]

    def hook(event, arguments):
        if event in ("open", "os.rename", "os.mkdir", "os.remove", "os.rmdir"):
            left[0] -= 1
            if left[0] == 0:
                act()

    sys.addaudithook(hook)


def fill_the_disk():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize("act", [die, fill_the_disk])
@pytest.mark.parametrize("job", ["delta", "snapshot", "prune", "rebuild"])
def test_a_failure_at_each_file_operation_loses_nothing(run, job, act, tmp_path):
    trainer, directory, root, out = run
    rebuilt(root, out, 1)
    trainer.history[5] = trainer.step().weights()
    jobs = {
        "delta": lambda: trainer.send(directory),
        "snapshot": lambda: trainer.send(directory, delta=False),
        "prune": lambda: qexport.prune_versions(root, 2),
        "rebuild": lambda: qexport.rebuild_version(root, out),
    }
    pristine, struck = tmp_path / "pristine", tmp_path / "struck"
    for folder in (root, out):
        shutil.copytree(folder, pristine / folder.name)

    def work():
        marker = os.open(struck, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        at_file_operation(count, lambda: (os.write(marker, b"yes"), act()))
        try:
            jobs[job]()
        except qexport.QExportError:
            assert act is fill_the_disk

    # Every one of the first operations, then a seeded sample: a fork each would take too long.
    rng, count = random.Random(0), 1
    while in_child(work) in (0, -signal.SIGKILL) and struck.read_bytes():
        versions = [version for version, _ in kinds(root)]
        assert {3, 4} <= set(versions)
        if job != "rebuild":
            assert same(rebuilt(root, tmp_path / "check")[1], trainer.history[versions[-1]])
            shutil.rmtree(tmp_path / "check")
        elif (out / "qexport/saving.json").exists():
            assert same(rebuilt(root, out)[1], trainer.history[4])
        else:
            held = dict(checkpoint.read_tensors(out, trainer.plan))
            assert same(held, trainer.history[1]) or same(held, trainer.history[4])
        for folder in (root, out):
            shutil.rmtree(folder, ignore_errors=True)
            shutil.copytree(pristine / folder.name, folder)
        count += 1 if count < 6 else rng.randint(1, 4)
    assert count > 6
    assert not struck.read_bytes()


@pytest.mark.parametrize("delta", [True, False])
def test_a_write_that_the_file_system_cuts_short_is_cleaned_up(run, delta):
    trainer, directory, root, out = run
    before = sorted(os.listdir(root))

    def work():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
        with pytest.raises(qexport.TransferError, match=r"cannot be written.*untouched"):
            trainer.step().send(directory, delta=delta)

    assert in_child(work) == 0
    assert sorted(os.listdir(root)) == before
    assert same(rebuilt(root, out)[1], trainer.history[4])


def test_what_a_killed_trainer_left_is_swept_away(run):
    trainer, directory, root, _ = run

    def work():
        directory.begin(trainer.plan, 5)
        directory.send(next(trainer.buckets()))
        die()

    assert in_child(work) == -signal.SIGKILL
    assert len(list(root.glob(".sending-*"))) == 1
    trainer.send(qexport.VersionDirectory(root))
    assert len(os.listdir(root)) == len(kinds(root)) == 5


def test_a_second_prune_waits_for_the_first(run):
    trainer, _, root, out = run
    with ThreadPoolExecutor(2) as pool:
        with locked(root / ".pruning.lock", 1):
            prunes = [pool.submit(qexport.prune_versions, root, keep) for keep in (1, 2)]
            assert not wait(prunes, 0.3).done
        deleted = [version for prune in prunes for version in prune.result()]
    assert sorted(deleted) == [1, 2, 3]
    assert os.listdir(root) == ["00000004-v4.snapshot"]
    assert_all_rebuild(root, trainer, out)


def test_pruning_where_the_file_system_has_no_locks(run, monkeypatch, caplog):
    def no_locks(*arguments):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr(fcntl, "flock", no_locks)
    assert qexport.prune_versions(run[2], 1) == [1, 2, 3]
    assert os.listdir(run[2]) == ["00000004-v4.snapshot"]
    assert "has no file locks" in caplog.text
