import multiprocessing
import os
import shutil
import signal
import time

import psutil
import pytest

from qexport import TransferError
from qexport.transport.tempdir import TempFolder
from tests.support.engines.namespaces import isolated, tmpfs


def crash(root, with_cleaner):
    def main():
        folder = TempFolder(root)
        os.close(folder.create("bucket-0"))
        for child in psutil.Process().children() if with_cleaner else ():
            child.kill()
        os.kill(os.getpid(), signal.SIGKILL)

    process = multiprocessing.get_context("fork").Process(target=main)
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL


def test_it_is_private_whatever_the_umask(tmp_path):
    before = os.umask(0)
    try:
        folder = TempFolder(tmp_path)
        os.close(folder.create("bucket-0"))
    finally:
        os.umask(before)
    assert {path.stat().st_mode & 0o077 for path in tmp_path.rglob("*")} == {0}
    folder.close()
    assert not any(tmp_path.iterdir())


def test_it_goes_when_its_process_is_killed(tmp_path):
    crash(tmp_path, with_cleaner=False)
    deadline = time.monotonic() + 20
    while any(tmp_path.iterdir()) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not any(tmp_path.iterdir())


def test_the_next_one_sweeps_up_the_dead_and_nothing_else(tmp_path):
    living = TempFolder(tmp_path)
    (tmp_path / "qexport-notes").mkdir()
    crash(tmp_path, with_cleaner=True)
    assert len(list(tmp_path.iterdir())) == 3
    latest = TempFolder(tmp_path)
    assert set(tmp_path.iterdir()) == {living.path, latest.path, tmp_path / "qexport-notes"}


def test_a_forked_child_leaves_it_alone(tmp_path):
    folder = TempFolder(tmp_path)
    child = multiprocessing.get_context("fork").Process(target=folder.close)
    child.start()
    child.join()
    assert folder.path.is_dir()


def test_a_root_that_is_a_file(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(TransferError, match="Cannot make a temporary folder"):
        TempFolder(tmp_path / "file")


def test_a_container_that_comes_back_under_another_name_sweeps_up_too(tmp_path, monkeypatch):
    living = TempFolder(tmp_path)
    crash(tmp_path, with_cleaner=True)
    monkeypatch.setattr("socket.gethostname", lambda: "the-next-pod")
    latest = TempFolder(tmp_path)
    assert set(tmp_path.iterdir()) == {living.path, latest.path}


@pytest.mark.parametrize(("hours", "left"), [(1, {"lock", "bucket-7", "reserved"}), (25, {"lock"})])
def test_another_hosts_buckets_go_after_a_day(hours, left, tmp_path):
    (theirs := tmp_path / f"qexport-{'0' * 8}-{'0' * 16}").mkdir()
    for name in ("lock", "bucket-7", "reserved"):
        (theirs / name).write_text("of another host")
    os.utime(theirs, (time.time() - 3600 * hours,) * 2)
    TempFolder(tmp_path, shared=True)
    assert {path.name for path in theirs.iterdir()} == left


@isolated
def test_another_mount_of_a_shared_directory_does_not_see_its_locks(tmp_path, monkeypatch):
    """Two pods on one node, each with a FUSE mount of its own. A copy stands in for the second."""
    living = TempFolder(tmp_path / "first")
    (tmp_path / "second").mkdir()
    seen = shutil.copytree(living.path, tmpfs(tmp_path / "second", 1 << 20) / living.path.name)
    monkeypatch.setattr("socket.gethostname", lambda: "another-pod")
    TempFolder(tmp_path / "second", shared=True)
    assert seen.exists()
