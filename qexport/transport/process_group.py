# ruff: noqa: SLF001  (torch's backends have no public way to be made outside `new_group`)
"""A process group of qexport's own, so that a timeout never breaks one of the trainer's.

It is built on a store rather than by `new_group`, which needs a default group, must be called by
every rank of the world, and shifts the names of the groups that the trainer makes later.
"""

import contextlib
import os
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from qexport.errors import TransferError
from qexport.transport.deadline import Deadline, in_background

_POLL_SECONDS = 1e-4
_NEVER = timedelta(days=365)  # for NCCL's watchdog, since our own deadlines must come first
_ENVIRONMENT = threading.Lock()


class PeerBytes(NamedTuple):
    """Contiguous bytes to or from a peer. Both ends list theirs in the same order."""

    peer: int
    data: Tensor


class PeerError(TransferError):
    """Bytes did not move in time. `peer` is the rank at the other end, where that is known."""

    def __init__(self, cause: object, peer: int | None = None) -> None:
        super().__init__(str(cause))
        self.peer = peer


def nccl_version(device: torch.device) -> str | None:
    """That of the library which a group on `device` would use."""
    return ".".join(map(str, torch.cuda.nccl.version())) if device.type == "cuda" else None


def gpu_uuid(device: torch.device) -> str | None:
    """The same in every process, however it numbers GPUs. NCCL refuses two ranks on one GPU."""
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None


class ProcessGroup:
    """NCCL for a CUDA device, and gloo otherwise. Each call returns once its bytes have moved."""

    def __init__(self, store: dist.Store, rank: int, size: int, device: torch.device) -> None:
        self.device, self.closed = device, False
        self._store: dist.Store | None = store
        self._rank, self._size, self._is_nccl = rank, size, device.type == "cuda"
        self._backend: Any = None
        self._connected: Future[None] | None = None

    def connect(self, timeout: float, address: str | None = None) -> None:
        """Every rank calls this at the same time. gloo listens on `address`, if there is one."""
        assert self._store is not None
        with _AsPeerError():
            if self._is_nccl:
                self._connect_nccl(self._store)
            elif address is None:
                wait = timedelta(seconds=timeout)
                self._backend = dist.ProcessGroupGloo(self._store, self._rank, self._size, wait)
            else:
                gloo: Any = dist.ProcessGroupGloo
                options = gloo._Options()
                options._timeout = timedelta(seconds=timeout)
                options._devices = [gloo.create_device(hostname=address)]
                self._backend = gloo(self._store, self._rank, self._size, options)

    def broadcast(self, data: Tensor, timeout: float) -> None:
        """From rank 0."""
        options = dist.BroadcastOptions()
        options.rootRank = 0
        self._run_collective("broadcast", data, options, timeout)

    def all_reduce(self, values: Tensor, operation: Any, timeout: float) -> None:
        options = dist.AllreduceOptions()
        options.reduceOp = operation
        self._run_collective("allreduce", values, options, timeout)

    def exchange(
        self, sends: Sequence[PeerBytes], receives: Sequence[PeerBytes], timeout: float
    ) -> None:
        """Point-to-point sends and receives, as one batch."""
        deadline = Deadline(timeout)
        backend = self._ready(deadline)  # even with nothing to move, or the handshake would run on
        if not sends and not receives:
            return
        works: list[tuple[int | None, dist.Work]] = []
        with _AsPeerError():
            if self._is_nccl:
                backend._start_coalescing()
            for post, batch in ((backend.recv, receives), (backend.send, sends)):
                for peer, data in batch:
                    with _AsPeerError(peer):
                        works.append((peer, post([data], peer, 0)))
            if self._is_nccl:
                works = [(None, backend._end_coalescing())]
        for other, work in works:
            self._wait(work, deadline, other)

    def close(self, *, wait: bool) -> None:
        """gloo closes its sockets once it is dropped, which wakes the ranks that wait on them.

        Args:
            wait: For NCCL to abort, unless it is still in its handshake, which may never end.
        """
        self.closed = True
        backend, self._backend, self._store = self._backend, None, None
        if backend is None or not self._is_nccl:
            return
        if wait and self._connected is not None and self._connected.done():
            self._abort()
        else:
            in_background(self._abort)

    def _connect_nccl(self, store: dist.Store) -> None:
        with _nccl_errors_spare_the_process():
            options = dist.ProcessGroupNCCL.Options()
            options._timeout = _NEVER
            backend: Any = dist.ProcessGroupNCCL(store, self._rank, self._size, options)
        # `destroy_process_group` does not know of it, so it ends when it is dropped.
        self._abort = weakref.finalize(self, backend.abort)
        self._backend = backend
        # Now, since a batch that leaves ranks out could not start the communicator. And on another
        # thread, since some engines connect as they join and some at their first broadcast.
        self._connected = in_background(backend.eager_connect_single_device, self.device)

    def _ready(self, deadline: Deadline) -> Any:
        if self._connected is not None:
            try:
                deadline.wait(self._connected, "the NCCL handshake")
            except (TransferError, RuntimeError) as error:
                raise PeerError(error) from error
        if (backend := self._backend) is None:
            raise PeerError("the process group is closed")
        return backend

    def _run_collective(self, name: str, data: Tensor, options: Any, timeout: float) -> None:
        deadline = Deadline(timeout)
        if not self._is_nccl:
            options.timeout = timedelta(seconds=timeout)
        # Held until the work ends: whoever drops gloo last waits for it, and `close` must not.
        backend = self._ready(deadline)
        with _AsPeerError():
            work = getattr(backend, name)([data], options)
            if self._is_nccl:
                self._wait(work, deadline)
            else:
                work.wait()  # to its end, which its own timeout brings

    def _wait(self, work: dist.Work, deadline: Deadline, peer: int | None = None) -> None:
        with _AsPeerError(peer):
            if not self._is_nccl:
                work.wait(timedelta(seconds=max(deadline.remaining(), 0.01)))
                return
            while not work.is_completed():
                if deadline.remaining() <= 0:
                    raise PeerError(f"no answer within {deadline.seconds:g} s")
                time.sleep(_POLL_SECONDS)
            if self.closed:  # an abort completes the work without its bytes
                raise PeerError("the process group was closed meanwhile")
            work.wait()


class _AsPeerError:
    """No generator, whose frames could form a cycle that keeps gloo's sockets open."""

    def __init__(self, peer: int | None = None) -> None:
        self._peer = peer

    def __enter__(self) -> None: ...

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, RuntimeError):
            raise PeerError(error, self._peer) from error


@contextlib.contextmanager
def _nccl_errors_spare_the_process() -> Iterator[None]:
    """A group reads this setting when it is made. By default a lost peer ends the process."""
    name, clean_up_only = "TORCH_NCCL_ASYNC_ERROR_HANDLING", "2"
    with _ENVIRONMENT:
        before = os.environ.get(name)
        os.environ[name] = clean_up_only
        try:
            yield
        finally:
            if before is None:
                del os.environ[name]
            else:
                os.environ[name] = before
