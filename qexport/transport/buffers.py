"""The memory that buckets are encoded into."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor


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
        ordinary = max((size for size in sizes if size <= bucket_size), default=0)
        ring: list[Tensor] = []
        oversize, turn, previous = None, 0, 0
        for size in sizes:
            if size > bucket_size:
                if oversize is None:
                    oversize = self._allocate(max(sizes))
                elif previous > bucket_size:
                    self._drain()
                yield oversize
            else:
                if len(ring) < self._in_flight:
                    ring.append(self._allocate(ordinary))
                yield ring[turn % self._in_flight]
                turn += 1
            previous = size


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

    def allocate(self, nbytes: int) -> Tensor:
        index = next((i for i, kept in enumerate(self._free) if len(kept) == nbytes), None)
        if index is None:
            self._free.clear()
            # A buffer made in inference mode could not be written outside it.
            with torch.inference_mode(False):
                buffer = torch.empty(
                    nbytes, dtype=torch.uint8, device=self._device, pin_memory=self._pinned
                )
        else:
            buffer = self._free.pop(index)
        self._taken.append(buffer)
        return buffer

    def release(self) -> None:
        if self._pool is not None:
            self._pool.take_back(self._taken)
