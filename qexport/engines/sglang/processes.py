"""What SGLang's schedulers on this host tell of themselves, which its routes do not."""

import contextlib
import os

import psutil


def find() -> list[psutil.Process]:
    """Those that have this process's user and mounts."""
    found = []
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            if process.name().startswith("sglang::") and _is_like_this_one(process):
                found.append(process)
    return found


def _is_like_this_one(process: psutil.Process) -> bool:
    mounts = {os.readlink(f"/proc/{each}/ns/mnt") for each in (process.pid, "self")}
    return len(mounts) == 1 and process.uids().effective == os.getuid()


def environment(scheduler: psutil.Process) -> dict[str, str] | None:
    """A scheduler overwrites its environment with its title, so its launcher's is read."""
    try:
        settings = psutil.Process(scheduler.ppid()).environ()
    except (psutil.Error, OSError):
        return None
    return settings if "PATH" in settings else None


def sees_our_gpus(scheduler: psutil.Process) -> bool:
    settings, name = environment(scheduler), "CUDA_VISIBLE_DEVICES"
    return settings is not None and settings.get(name) in (None, os.environ.get(name))
