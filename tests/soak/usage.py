"""What processes hold of the things that leak."""

import contextlib
from pathlib import Path

import psutil

# How much each may grow while the load and the faults go on.
ALLOWED = {"processes": 0, "descriptors": 4, "threads": 4, "mappings": 0, "memory MiB": 32}


def usage(pids):
    """`mappings` are those of files in /dev/shm, deleted ones too."""
    total = dict.fromkeys(ALLOWED, 0)
    for pid in pids:
        with contextlib.suppress(psutil.NoSuchProcess):
            process = psutil.Process(pid)
            total["processes"] += 1
            total["descriptors"] += process.num_fds()
            total["threads"] += process.num_threads()
            total["mappings"] += len(_shared(pid))
            total["memory MiB"] += process.memory_info().rss >> 20
    return total


def segments(pids):
    """The files in /dev/shm that these processes map."""
    return {path for pid in pids for path in _shared(pid)}


def _shared(pid):
    with contextlib.suppress(OSError):
        lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
        return {Path(line.split()[5]) for line in lines if " /dev/shm/" in line}
    return set()
