import contextlib
import errno
import fcntl
import itertools
import json
import os
import random
import resource
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor, wait

import filelock
import pytest

import qexport
from qexport.transport.lock import locked
from qexport.wire import checkpoint
from tests.first_release import FILES
from tests.support import mounts
from tests.support.deltas import Trainer, die, in_child, is_full, plan_of, same
from tests.support.file_faults import (
    before_file_operations,
    contents,
    cut_short,
    disk_full,
    left_by_kills,
    restore,
)

TINY = plan_of([(name, (5000,), "float32", at, "values") for at, name in enumerate("ab")])
COMPANIONS = {
    "tokenizer.json": b'{"a": 1}',
    "chat_template.jinja": b"{{ messages }}",
    "additional_chat_templates/tools.jinja": b"{{ tools }}",
}


class WithTokenizer(qexport.VersionDirectory):
    def take_companions(self, files):
        super().take_companions(COMPANIONS)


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


@pytest.mark.parametrize("fault", ["kill", "full disk"])
@pytest.mark.parametrize("job", ["delta", "snapshot", "prune"])
def test_a_failure_at_each_file_operation_loses_nothing(job, fault, tmp_path):
    trainer, root, out = Trainer(plan=TINY), tmp_path / "versions", tmp_path / "out"
    directory = qexport.VersionDirectory(root)
    for _ in range(4):
        trainer.step().send(directory)
    trainer.history[5], pristine = trainer.step().weights(), contents(root)

    def work():
        if job == "prune":
            return qexport.prune_versions(root, 2)
        return trainer.send(directory, delta=job == "delta", version=5)

    def left_by_a_full_disk():
        for count in itertools.count():
            restore(root, pristine)
            left = iter(range(count))

            def act(takes_room, left=left):
                if takes_room and next(left, None) is None:
                    raise disk_full()

            try:
                with before_file_operations(act):
                    work()
                return
            except qexport.QExportError:
                assert kinds(root)[-1][0] == 4
            yield contents(root)

    checked = []
    for state in left_by_kills(root, work) if fault == "kill" else left_by_a_full_disk():
        if (entries := {it for it in state if not it.startswith(".")}) not in checked:
            checked.append(entries)
            restore(root, state)
            assert {3, 4} <= {version for version, _ in kinds(root)}
            assert_all_rebuild(root, trainer, out)
    assert len(checked) >= 1 + (fault == "kill")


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


def tiny_run(root, count, **options):
    trainer, directory = Trainer(plan=TINY), WithTokenizer(root, **options)
    for _ in range(count):
        trainer.step().send(directory)
    return trainer, directory


def test_two_prunes_without_locks_lose_no_version(tmp_path, monkeypatch):
    """The second runs before each file operation of the first, and sweeps its draft away."""
    root = tmp_path / "versions"
    trainer, pristine = tiny_run(root, 3)[0], contents(root)
    monkeypatch.setattr(filelock, "FileLock", lambda *_, **__: contextlib.nullcontext())
    for count in itertools.count(0, 2):
        restore(root, pristine)
        left = itertools.count(count, -1)

        def act(_, left=left):
            if next(left) == 0:
                qexport.prune_versions(root, 1)

        with contextlib.suppress(qexport.InputError), before_file_operations(act):
            qexport.prune_versions(root, 2)
        assert same(rebuilt(root, tmp_path / "out")[1], trainer.history[3])
        shutil.rmtree(tmp_path / "out")
        if next(left) >= 0:
            break
    assert count > 20


def test_a_prune_runs_during_an_update_but_not_during_its_commit(tmp_path):
    trainer, directory = tiny_run(tmp_path, 3)
    directory.begin(trainer.plan, 4)
    assert qexport.prune_versions(tmp_path, 1) == [1, 2]
    for bucket in trainer.buckets():
        directory.send(bucket)
    directory.limit_waits(0.1)
    with (
        locked(tmp_path / ".renaming.lock", 1),
        pytest.raises(qexport.TransferError, match="prunes it has stalled"),
    ):
        directory.commit()
    directory.commit()
    assert sorted(os.listdir(tmp_path)) == ["00000003-v3.snapshot", "00000004-v4.snapshot"]


def test_a_rebuild_goes_on_when_its_chain_is_pruned(tmp_path):
    root = tmp_path / "versions"
    trainer, pruned = tiny_run(root, 3)[0], []

    def act(_):
        if not pruned:
            pruned.extend(qexport.prune_versions(root, 1))

    with before_file_operations(act):
        assert same(rebuilt(root, tmp_path / "out")[1], trainer.history[3])
    assert pruned == [1, 2]


def test_pruning_keeps_a_users_files(tmp_path):
    root = tmp_path / "versions"
    tiny_run(root, 3)
    for name in ("00000001-v1.snapshot/files/mine", "00000002-v2.delta/eval/scores", "notes"):
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text(name)
    (root / "00000000-v0.delta").write_text("a file")
    assert qexport.prune_versions(root, 1) == [1, 2]
    assert {name for name, it in contents(root).items() if it and "v3" not in name} == {
        "00000000-v0.delta",
        "00000001-v1.snapshot.kept/files/mine",
        "00000002-v2.delta.kept/eval/scores",
        "notes",
    }


def test_pruning_a_linked_entry_deletes_only_the_link(tmp_path):
    root = tmp_path / "versions"
    tiny_run(root, 2)
    (root / "00000001-v1.snapshot").symlink_to(
        (root / "00000001-v1.snapshot").rename(tmp_path / "cold")
    )
    before = contents(tmp_path / "cold")
    qexport.prune_versions(root, 1)
    assert (os.listdir(root), contents(tmp_path / "cold")) == (["00000002-v2.snapshot"], before)


@pytest.mark.parametrize("name", ["plan.json", *(f"files/{it}" for it in COMPANIONS)])
def test_a_snapshots_file_that_is_cut_short_is_refused_and_the_trainer_mends_it(name, tmp_path):
    root, out = tmp_path / "versions", tmp_path / "out"
    trainer, directory = tiny_run(root, 2)
    cut_short(root / "00000001-v1.snapshot" / name)
    before = contents(tmp_path)
    for call in (lambda: rebuilt(root, out), lambda: qexport.prune_versions(root, 1)):
        with pytest.raises(qexport.InputError, match=f"{name} does not have the hash"):
            call()
    assert contents(tmp_path) == before
    assert is_full(trainer.step().send(directory))
    rebuilt(root, out)
    assert COMPANIONS.items() <= contents(out).items()


def test_a_first_release_snapshot_whose_json_is_cut_short_is_refused(tmp_path):
    root = shutil.copytree(FILES / "versions", tmp_path / "versions")
    cut_short(root / "00000001-v1.snapshot/files/generation_config.json")
    with pytest.raises(qexport.InputError, match=r"generation_config\.json is not valid JSON"):
        rebuilt(root, tmp_path / "out")


@pytest.mark.parametrize("name", COMPANIONS)
def test_a_followers_file_that_is_cut_short_does_not_stay_so(name, tmp_path):
    root, out = tmp_path / "versions", tmp_path / "out"
    tiny_run(root, 2)
    rebuilt(root, out, 1)
    cut_short(out / name)
    rebuilt(root, out)
    assert COMPANIONS.items() <= contents(out).items()


@pytest.mark.parametrize("has_hashes", [True, False])
def test_a_follower_without_the_snapshot_keeps_its_tokenizer(has_hashes, tmp_path):
    root, out = tmp_path / "versions", tmp_path / "out"
    tiny_run(root, 2)
    rebuilt(root, out)
    expected = contents(out)
    rebuilt(root, out, 1)
    shutil.rmtree(root / "00000001-v1.snapshot")
    if not has_hashes:
        (out / "qexport/files.json").unlink()
    rebuilt(root, out)
    assert contents(out) == expected


@pytest.mark.parametrize("snapshot_every", [3, None])
def test_the_advice_for_a_full_disk_works(snapshot_every, tmp_path):
    def work():
        root = mounts.tmpfs(tmp_path / "versions", 1 << 20)
        trainer, directory = tiny_run(root, 5, snapshot_every=snapshot_every)
        mounts.fill(root)
        with pytest.raises(qexport.TransferError, match="No space left") as error:
            trainer.step().send(directory)
        if snapshot_every:
            assert "Prune with keep=2, which needs no room" in str(error.value)
            assert qexport.prune_versions(root, 2) == [1, 2, 3]
            trainer.send(directory)
        else:
            assert "Pruning would first need room" in str(error.value)
            with pytest.raises(qexport.InputError, match=r"No space left.*Free some room"):
                qexport.prune_versions(root, 1)
            assert len(kinds(root)) == 5
        assert_all_rebuild(root, trainer, tmp_path / "out")

    mounts.with_own_mounts(work)


def test_pruning_a_full_disk_makes_the_room_for_its_snapshot(tmp_path):
    def work():
        root = mounts.tmpfs(tmp_path / "versions", 1 << 20)
        trainer, _ = tiny_run(root, 5, snapshot_every=3)
        mounts.fill(root)
        assert qexport.prune_versions(root, 1) == [1, 2, 3, 4]
        assert_all_rebuild(root, trainer, tmp_path / "out")

    mounts.with_own_mounts(work)


def test_a_version_too_large_to_store_is_refused(tmp_path):
    trainer, directory = Trainer(plan=TINY), qexport.VersionDirectory(tmp_path)
    for version in (10**21, 2**64):
        with pytest.raises(qexport.InputError, match="version"):
            trainer.send(directory, version=version)
        with pytest.raises(qexport.InputError, match="versions from 0 to 18446744073709551615"):
            directory.begin(trainer.plan, version)
    assert os.listdir(tmp_path) == []
    directory.begin(trainer.plan, 2**64 - 1)
    for bucket in trainer.buckets():
        directory.send(bucket)
    directory.commit()
    assert kinds(tmp_path) == [(2**64 - 1, True)]


def test_a_send_lists_the_directory_only_after_someone_else_changed_it(tmp_path, monkeypatch):
    trainer, directory = tiny_run(tmp_path, 3)
    if tmp_path.stat().st_nlink != 2 + 3:
        pytest.skip("this file system does not count a directory's folders")
    listed = []
    for name in ("listdir", "scandir"):
        real = getattr(os, name)
        monkeypatch.setattr(os, name, lambda at, real=real: (listed.append(str(at)), real(at))[1])
    for delta in (True, True, False):
        trainer.step().export.send(directory, delta=delta)
    assert str(tmp_path) not in listed
    Trainer(seed=1, plan=TINY).send(qexport.VersionDirectory(tmp_path), version=41)
    assert trainer.export.send(directory).version == 42
    assert [version for version, _ in kinds(tmp_path)] == [1, 2, 3, 4, 5, 6, 41, 42]


def test_another_user_can_wait_for_a_lock(tmp_path):
    trainer, directory = tiny_run(tmp_path, 1)
    directory.begin(trainer.plan, 2)
    assert (tmp_path / ".sending.lock").stat().st_mode & 0o666 == 0o666
    directory.abort()
