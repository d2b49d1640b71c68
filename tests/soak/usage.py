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


def family(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return [pid, *(it.pid for it in psutil.Process(pid).children(recursive=True))]
    return []


class Leftovers:
    """Trainers' shared memory and child processes, which must not outlast them."""

    def __init__(self):
        self._files, self._children = set(), set()

    def note(self, trainer, engine=()):
        mapped = {path for pid in (trainer, *engine) for path in _shared(pid)}
        self._files |= {it for it in mapped if it.parts[3].startswith(("qexport", "torch_"))}
        with contextlib.suppress(psutil.NoSuchProcess):
            self._children.update(psutil.Process(trainer).children(recursive=True))

    def remaining(self):
        alive = psutil.wait_procs(self._children, timeout=10)[1]
        return [f"{it} is left behind." for it in (*alive, *filter(Path.exists, self._files))]


def _shared(pid):
    with contextlib.suppress(OSError):
        lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
        return {Path(line.split()[5]) for line in lines if " /dev/shm/" in line}
    return set()
