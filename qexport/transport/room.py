"""Whether host memory is there, before it is written. Linux grants any amount, and kills later."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil

from qexport.errors import TransferError

_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# By controller, which cgroup v2 leaves empty: the limit, the use, and a prefix in memory.stat.
_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}
_UNCHECKED = 16 << 20  # a process that lacks this much is lost anyway


class NoRoomError(TransferError):
    """Memory or disk is short. Another transport may not need it."""


def buffers_take(sizes: Sequence[int]) -> str:
    return f"The update's buffers take {' + '.join(f'{size:,}' for size in sizes)} bytes."


def require_host_memory(nbytes: int, what: str, remedy: str) -> None:
    if nbytes > _UNCHECKED and nbytes > (free := free_host_memory()):
        raise NoRoomError(
            f"{what} takes {nbytes:,} bytes of host memory, and {free:,} are free. {remedy}"
        )


def free_host_memory() -> int:
    """What the host and each cgroup above this process have left, counting what they can evict."""
    ram = min([psutil.virtual_memory().available, *_left_in_cgroups()])
    return int(max(ram, 0) + psutil.swap_memory().free)


def _left_in_cgroups() -> Iterator[int]:
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controller, name = line.split(":", 2)
        if controller not in _FILES:
            continue
        limit, used, prefix = _FILES[controller]
        own = Path(name.lstrip("/"))
        for folder in (_CGROUPS / controller / each for each in (own, *own.parents)):
            with contextlib.suppress(OSError, ValueError, KeyError):  # hidden, or with no limit
                left = int((folder / limit).read_text()) - int((folder / used).read_text())
                stat = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                yield left + sum(int(stat[f"{prefix}{it}_file"]) for it in ("active", "inactive"))
