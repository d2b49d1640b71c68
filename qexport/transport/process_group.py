"""A process group of qexport's own, so that a timeout never breaks one of the trainer's.

It is built from a store rather than by `new_group`, which every rank of the world must call and
which shifts the names of the groups that the trainer makes later.
"""

import time
import weakref
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

_POLL_SECONDS = 2e-4
# NCCL's watchdog ends the process when its own timeout passes, so ours must always come first.
_NEVER = timedelta(days=365)


class PeerBytes(NamedTuple):
    """Contiguous bytes to or from a peer. Both ends list their messages in the same order."""

    peer: int
    data: Tensor


class BrokenLinkError(Exception):
    """Bytes did not move in time. `peer` is the rank at the other end, where that is known."""

    def __init__(self, cause: object, peer: int | None = None) -> None:
        super().__init__(str(cause))
        self.peer = peer


class ProcessGroup:
    """NCCL for a CUDA device, and gloo otherwise. Every rank makes it at the same time."""

    def __init__(
        self, store: dist.Store, rank: int, size: int, device: torch.device, timeout: float
    ) -> None:
        self._device = device
        self._backend: Any
        try:
            if device.type == "cuda":
                options = dist.ProcessGroupNCCL.Options()
                options._timeout = _NEVER
                self._backend = dist.ProcessGroupNCCL(store, rank, size, options)
                # A later batch may leave ranks out, and could not start the communicator.
                self._backend.eager_connect_single_device(device)
                # `destroy_process_group` does not know of it, so it ends when it is dropped.
                self._abort = weakref.finalize(self, self._backend.abort)
            else:
                self._backend = dist.ProcessGroupGloo(store, rank, size, timedelta(seconds=timeout))
        except RuntimeError as error:
            raise BrokenLinkError(error) from error

    def exchange(
        self, sends: Sequence[PeerBytes], takes: Sequence[PeerBytes], timeout: float
    ) -> None:
        """Move all messages as one batch, and return once they have arrived."""
        if not sends and not takes:
            return
        backend, batched = self._backend, self._device.type == "cuda"
        works: list[tuple[int | None, Any]] = []
        peer = None
        try:
            if batched:
                backend._start_coalescing()
            for post, messages in ((backend.recv, takes), (backend.send, sends)):
                for peer, data in messages:
                    works.append((peer, post([data], peer, 0)))
            if batched:
                works = [(None, backend._end_coalescing())]
        except RuntimeError as error:
            raise BrokenLinkError(error, peer) from error
        self._wait(works, timeout)

    def reduce(self, values: Tensor, operation: Any, timeout: float) -> None:
        """Replace `values` by their elementwise reduction over all ranks."""
        options = dist.AllreduceOptions()
        options.reduceOp = operation
        if self._device.type != "cuda":
            options.timeout = timedelta(seconds=timeout)
        self._wait([(None, self._backend.allreduce([values], options))], timeout)

    def close(self) -> None:
        """Gloo closes its sockets once it is dropped, which wakes the ranks that wait on them."""
        self._backend = None
        if self._device.type == "cuda":
            self._abort()

    def _wait(self, works: list[tuple[int | None, Any]], timeout: float) -> None:
        deadline = time.monotonic() + timeout
        for peer, work in works:
            try:
                if self._device.type != "cuda":
                    work.wait(timedelta(seconds=max(deadline - time.monotonic(), 0.01)))
                    continue
                while not work.is_completed():
                    if time.monotonic() > deadline:
                        raise BrokenLinkError(f"no answer within {timeout:g} s")
                    time.sleep(_POLL_SECONDS)
                work.wait()
            except RuntimeError as error:
                raise BrokenLinkError(error, peer) from error
