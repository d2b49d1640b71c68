"""Real mounts, in a forked process with a mount namespace of its own."""

import ctypes
import os
import traceback
from pathlib import Path

import pytest

from tests.support.deltas import in_child

_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000
_BIND, _RECURSIVE, _PRIVATE = 4096, 16384, 1 << 18
_NOT_ALLOWED = 77


def with_own_mounts(work):
    """Run `work`, which may call the functions below. Skips the test where that is not allowed."""

    def child():
        try:
            user, group = os.getuid(), os.getgid()
            _call("unshare", _NEW_USERS | _NEW_MOUNTS)
            Path("/proc/self/setgroups").write_text("deny")
            Path("/proc/self/uid_map").write_text(f"0 {user} 1")
            Path("/proc/self/gid_map").write_text(f"0 {group} 1")
            _mount("none", "/", "", _RECURSIVE | _PRIVATE)
        except (OSError, AttributeError):
            os._exit(_NOT_ALLOWED)
        try:
            work()
        except BaseException:
            os.write(2, traceback.format_exc().encode())
            raise

    if (code := in_child(child)) == _NOT_ALLOWED:
        pytest.skip("this machine allows no mount namespace")
    assert code == 0


def tmpfs(folder, size, mode=0o755):
    folder.mkdir(exist_ok=True)
    _mount("tmpfs", folder, "tmpfs", 0, f"size={size},mode={mode:o}")
    return folder


def bind(source, folder):
    for each in (source, folder):
        each.mkdir(exist_ok=True)
    _mount(source, folder, "", _BIND)
    return folder


def fill(folder, leaving=0):
    """Take all of the room on its file system but so many bytes. Returns the file that does."""
    room, file = os.statvfs(folder), folder / "ballast"
    file.write_bytes(bytes(room.f_bavail * room.f_frsize - leaving))
    return file


def _mount(source, target, kind, flags, options=""):
    _call(
        "mount", *map(os.fsencode, (source, target, kind)), ctypes.c_ulong(flags), options.encode()
    )


def _call(name, *arguments):
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
