import errno
import fcntl
import os

import pytest

import qexport
from qexport.worker.shared_copy import CopyFolder


def test_a_directory_without_file_locks_is_refused_and_left_empty(tmp_path, monkeypatch):
    def no_locks(*arguments):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr(fcntl, "flock", no_locks)
    with pytest.raises(qexport.TransferError, match=r"no file locks.*QEXPORT_STAGING_DIR"):
        CopyFolder(tmp_path, "engine", 5)
    assert os.listdir(tmp_path) == []
