"""Acts before each file operation, and reads and restores folders, without a fork."""

import builtins
import contextlib
import errno
import io
import json
import os
import shutil
from unittest import mock

from safetensors import SafetensorError
from safetensors.torch import load_file

_TAKING_ROOM = ("mkdir", "rename", "replace", "fsync")


@contextlib.contextmanager
def before_file_operations(act):
    """Calls `act(takes_room)` before each one, on any thread, but for those of `act` itself.

    Nothing is synced, which only a power cut would show.
    """
    acting = False

    def wrap(function, takes_room):
        def wrapped(*args, **kwargs):
            nonlocal acting
            if not acting:
                acting = True
                try:
                    act(takes_room(*args, **kwargs))
                finally:
                    acting = False
            return function(*args, **kwargs)

        return wrapped

    opening = wrap(open, lambda file, mode="r", *_, **__: "r" not in mode)
    patches = {"open": wrap(os.open, lambda path, flags, *_, **__: bool(flags & os.O_CREAT))}
    for name in (*_TAKING_ROOM, "unlink", "rmdir"):
        function = (lambda descriptor: None) if name == "fsync" else getattr(os, name)
        patches[name] = wrap(function, lambda *_, name=name, **__: name in _TAKING_ROOM)
    with (
        mock.patch.multiple(os, **patches),
        mock.patch.object(builtins, "open", opening),
        mock.patch.object(io, "open", opening),
    ):
        yield


def disk_full():
    return OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def contents(folder):
    """What a kill would leave now: each file's bytes, and `None` for each folder."""
    found = {}
    for parent, _, names in os.walk(folder):
        found[os.path.relpath(parent, folder)] = None
        for path in (os.path.join(parent, name) for name in names):
            with open(path, "rb") as file:
                found[os.path.relpath(path, folder)] = file.read()
    return found


def restore(folder, wanted):
    """What is the same stays untouched."""
    for name, content in contents(folder).items():
        if name not in wanted and content is None:
            shutil.rmtree(folder / name, ignore_errors=True)
        elif name not in wanted:
            (folder / name).unlink(missing_ok=True)
    now = contents(folder)
    for name, content in wanted.items():
        if content is None:
            (folder / name).mkdir(exist_ok=True)
        elif now.get(name) != content:
            (folder / name).write_bytes(content)


def left_by_kills(folder, work):
    """Each state that a kill during `work` could leave, and last the one that `work` leaves."""
    states = [contents(folder)]

    def note(_):
        if (now := contents(folder)) != states[-1]:
            states.append(now)

    with before_file_operations(note):
        work()
    note(False)
    return states


def loaded_carelessly(folder):
    """The tensors that vLLM and SGLang would read, or `None` if they would raise.

    They take every safetensors file that the index names, or all without one, and miss no other.
    """
    files, index = sorted(folder.glob("*.safetensors")), folder / "model.safetensors.index.json"
    try:
        if index.exists():
            named = json.loads(index.read_bytes())["weight_map"].values()
            files = [file for file in files if file.name in named]
        return {name: it.clone() for file in files for name, it in load_file(file).items()} or None
    except (SafetensorError, ValueError):
        return None


def cut_short(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
