"""What `/proc` tells of SGLang's schedulers on this host, which its routes do not."""

import contextlib
import os
from pathlib import Path


def find() -> list[Path]:
    """The `/proc` folders of those that have this process's user and mounts."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if (process / "comm").read_text().startswith("sglang::"):
                mounts = os.readlink(process / "ns/mnt") == os.readlink("/proc/self/ns/mnt")
                found += [process] * (mounts and process.stat().st_uid == os.getuid())
    return found


def environment(scheduler: Path) -> dict[str, str] | None:
    """A scheduler overwrites its environment with its title, so its launcher's is read."""
    try:
        parent = (scheduler / "stat").read_text().rpartition(")")[2].split()[1]
        lines = os.fsdecode(Path("/proc", parent, "environ").read_bytes()).split("\0")
    except OSError:
        return None
    settings = dict(line.partition("=")[::2] for line in lines)
    return settings if "PATH" in settings else None


def sees_our_gpus(scheduler: Path) -> bool:
    settings, name = environment(scheduler), "CUDA_VISIBLE_DEVICES"
    return settings is not None and settings.get(name) in (None, os.environ.get(name))
