"""The memory that buckets are encoded into."""

import functools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from qexport.transport import gpu_memory, pinned
from qexport.transport.room import require_host_memory

_SMALLER = "Lower `bucket_size`."


class Buffers:
    """Hands out memory for one pass over an export's buckets.

    Args:
        allocate: Gives a flat `uint8` tensor of at least that many bytes.
        in_flight: With 2, a bucket stays intact while the next one is filled.
        drain: Waits until earlier buckets are no longer read.
    """

    def __init__(
        self,
        allocate: Callable[[int], Tensor],
        in_flight: int = 1,
        drain: Callable[[], object] = lambda: None,
    ) -> None:
        self._allocate, self._in_flight, self._drain = allocate, in_flight, drain

    def each(self, sizes: Sequence[int], bucket_size: int) -> Iterator[Tensor]:
        """A buffer for each size: `in_flight` ordinary ones in turn, and one for oversize ones."""
        # All at once: when the first bucket is ready, an engine is paused for it.
        ring = list(map(self._allocate, buffer_sizes(sizes, bucket_size, self._in_flight)))
        oversize = ring.pop() if max(sizes, default=0) > bucket_size else None
        turn = previous = 0
        for size in sizes:
            if oversize is not None and size > bucket_size:
                if previous > bucket_size:
                    self._drain()
                yield oversize
            else:
                yield ring[turn % len(ring)]
                turn += 1
            previous = size


def buffer_sizes(sizes: Sequence[int], bucket_size: int, in_flight: int) -> list[int]:
    """What `Buffers.each` allocates for buckets of these sizes, in its order."""
    ordinary = [size for size in sizes if size <= bucket_size]
    oversize = [max(sizes)] if len(ordinary) < len(sizes) else []
    return [max(ordinary, default=0)] * min(in_flight, len(ordinary)) + oversize


class HostPool:
    """Keeps host buffers from one pass to the next: faulting in fresh pages costs several copies.

    An accelerator's buffers go back to torch's allocator, so that training can use them.
    """

    def __init__(self) -> None:
        self._free: list[Tensor] = []

    def lease(self, device: torch.device, *, pinned: bool = False) -> "Lease":
        """`pinned` is for host buffers that a GPU fills. torch keeps those itself."""
        free, self._free = self._free, []
        kept = device.type == "cpu" and not pinned
        return Lease(self if kept else None, device, free if kept else [], pinned)

    def take_back(self, buffers: list[Tensor]) -> None:
        self._free = buffers


class Lease:
    """Buffers for one pass. One that is never released is simply not reused."""

    def __init__(
        self, pool: HostPool | None, device: torch.device, free: list[Tensor], pinned: bool
    ) -> None:
        self._pool, self._device, self._free = pool, device, free
        self._pinned = pinned and device.type == "cpu"
        self._taken: list[Tensor] = []
        self._unwritten = 0  # new pages count as free until they are written

    def allocate(self, nbytes: int) -> Tensor:
        index = next((i for i, kept in enumerate(self._free) if len(kept) == nbytes), None)
        if index is None:
            self._free.clear()
            buffer = self._new(nbytes)
        else:
            buffer = self._free.pop(index)
        self._taken.append(buffer)
        return buffer

    def release(self) -> None:
        if self._pool is not None:
            self._pool.take_back(self._taken)

    def _new(self, nbytes: int) -> Tensor:
        if self._pinned:
            _require_room_to_pin(nbytes)
        elif self._device.type == "cpu":
            self._unwritten += nbytes
            require_host_memory(self._unwritten, "Room for the buckets", _SMALLER)
        try:
            return pinned.empty(nbytes) if self._pinned else gpu_memory.empty(nbytes, self._device)
        except torch.OutOfMemoryError as error:
            error.add_note(f"qexport needed a buffer of {nbytes:,} bytes. {_SMALLER}")
            raise


@functools.cache
def _require_room_to_pin(nbytes: int) -> None:
    """Only the first time: torch keeps that memory, and hands it out again."""
    require_host_memory(nbytes, "A bucket", _SMALLER)
