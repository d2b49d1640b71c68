"""Whether memory or disk is there, before it is written. Linux grants memory, and kills later."""

import contextlib
import shutil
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
_NO_LIMIT = 1 << 60  # cgroup v1 has a number for it
_ZFS_CACHE = Path("/proc/spl/kstat/zfs/arcstats")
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


def disk_lacks(path: Path, nbytes: int) -> bool:
    """Some file systems tell no size, such as a tmpfs without a limit and many through FUSE."""
    usage = shutil.disk_usage(path)
    return usage.total > 0 and nbytes > usage.free


def free_host_memory() -> int:
    """What the host and each cgroup above this process have left, counting what they can evict."""
    ram = min([psutil.virtual_memory().available + _zfs_cache(), *_left_in_cgroups()])
    return int(max(ram, 0) + psutil.swap_memory().free)


def _zfs_cache() -> int:
    """It may fill most of the host. ZFS gives it up on demand, but Linux counts it as used."""
    with contextlib.suppress(OSError, ValueError, KeyError):
        rows = {row[0]: row[-1] for row in map(str.split, _ZFS_CACHE.read_text().splitlines())}
        return max(int(rows["size"]) - int(rows["c_min"]), 0)
    return 0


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
                if left > _NO_LIMIT:  # its memory.stat would be slow to sum, for nothing
                    continue
                stat = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                files = sum(int(stat[f"{prefix}{it}_file"]) for it in ("active", "inactive"))
                yield left + files + int(stat.get("slab_reclaimable", 0))
