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
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from concurrent.futures import wait as wait_for
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from qexport.errors import TransferError
from qexport.transport.deadline import Deadline, in_background

_POLL_SECONDS = 1e-4
_NEVER = timedelta(days=365)  # for NCCL's own timeouts, since our deadlines must come first
_ABORT_SECONDS = 10.0
_RECEIPT_BYTES = 64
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


def why_no_nccl(device: torch.device, peers: Iterable[Mapping[str, Any]]) -> str | None:
    """Why NCCL cannot join `device` with peers that told their `nccl` version and their `gpu`."""
    version, gpu = nccl_version(device), gpu_uuid(device)
    for peer in peers if version else ():
        if peer.get("nccl") not in (None, version):
            return (
                f"it has NCCL {peer['nccl']} and the trainer {version}, and a broadcast needs the"
                " same on both sides. Install the same torch"
            )
        if gpu and peer.get("gpu") == gpu:
            return (
                "it shares a GPU with the trainer, and NCCL takes one rank on each. Send from a"
                " rank on another GPU"
            )
    return None


class ProcessGroup:
    """NCCL for a CUDA device, and gloo otherwise. Each call returns once its bytes have moved."""

    def __init__(self, store: dist.Store, rank: int, size: int, device: torch.device) -> None:
        self.device, self.closed = device, False
        self._store: dist.Store | None = store
        self._rank, self._size, self._is_nccl = rank, size, device.type == "cuda"
        self._backend: Any = None
        self._connected: Future[None] | None = None
        self._in_use: list[Tensor] = []  # by NCCL's kernels, until they end or are aborted

    def connect(self, timeout: float, address: str | None = None) -> None:
        """Every rank calls this at the same time. gloo listens on `address`, if there is one."""
        if (store := self._store) is None:
            raise PeerError("the process group is closed")
        with _AsPeerError():
            if self._is_nccl:
                self._connect_nccl(store)
            elif address is None:
                wait = timedelta(seconds=timeout)
                self._backend = dist.ProcessGroupGloo(store, self._rank, self._size, wait)
            else:
                gloo: Any = dist.ProcessGroupGloo
                options = gloo._Options()
                options._timeout = timedelta(seconds=timeout)
                options._devices = [gloo.create_device(hostname=address)]
                self._backend = gloo(store, self._rank, self._size, options)
        if self.closed:  # meanwhile, by another thread
            self.close(wait=False)

    def broadcast(self, data: Tensor, timeout: float) -> None:
        """From rank 0."""
        options = dist.BroadcastOptions()
        options.rootRank = 0
        self._run_collective("broadcast", data, options, timeout)

    def deliver(
        self, data: Tensor, timeout: float, launched: Callable[[], object] = lambda: None
    ) -> None:
        """A broadcast that returns on no rank before every rank has the bytes.

        `launched` is called once nothing more of it will be queued on a GPU.
        """
        receipt = torch.zeros(_RECEIPT_BYTES, dtype=torch.uint8, device=self.device)
        if not self._is_nccl:
            launched()
            self.broadcast(data, timeout)
            self.all_reduce(receipt, dist.ReduceOp.SUM, timeout)
            return
        deadline, options = Deadline(timeout), dist.BroadcastOptions()
        backend, options.rootRank = self._ready(deadline), 0
        works: list[dist.Work] = []

        def post() -> dist.Work:
            works.append(backend.broadcast([data], options))
            works.append(backend.allreduce([receipt], dist.AllreduceOptions()))
            launched()
            return works[1]

        self._run_nccl(post, [data, receipt], deadline)
        with _AsPeerError():
            works[0].wait()  # it is over, and torch holds its tensor until this call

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

        def post() -> Iterator[tuple[int, dist.Work]]:
            for method, batch in ((backend.recv, receives), (backend.send, sends)):
                for peer, data in batch:
                    with _AsPeerError(peer):
                        work = method([data], peer, 0)
                    yield peer, work

        def post_as_one() -> dist.Work:
            backend._start_coalescing()
            list(post())
            return backend._end_coalescing()

        if self._is_nccl:
            self._run_nccl(post_as_one, [each.data for each in (*sends, *receives)], deadline)
            return
        for peer, work in list(post()):
            with _AsPeerError(peer):
                work.wait(timedelta(seconds=max(deadline.remaining(), 0.01)))

    def close(self, *, wait: bool) -> None:
        """gloo closes its sockets once it is dropped, which wakes the ranks that wait on them.

        Args:
            wait: A while, for NCCL to abort. Until then its kernels hold up the device.
        """
        self.closed = True
        backend, self._backend, self._store = self._backend, None, None
        if backend is None or not self._is_nccl:
            return
        aborted = in_background(self._abort)
        if wait:
            wait_for([aborted], _ABORT_SECONDS)

    def _connect_nccl(self, store: dist.Store) -> None:
        with _without_watchdog():
            options = dist.ProcessGroupNCCL.Options()
            options._timeout = _NEVER
            backend: Any = dist.ProcessGroupNCCL(store, self._rank, self._size, options)
        # Now, since a batch that leaves ranks out could not start the communicator. And on another
        # thread, since some engines connect as they join and some at their first broadcast.
        self._connected = in_background(backend.eager_connect_single_device, self.device)
        # `destroy_process_group` does not know of it, so it ends when it is dropped.
        self._abort = weakref.finalize(self, _abort, backend, self._connected, self._in_use)
        self._backend = backend  # last, since `close` goes by it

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
        # Held until the work ends: whoever drops gloo last waits for it, and `close` must not.
        backend = self._ready(deadline)
        if self._is_nccl:
            self._run_nccl(lambda: getattr(backend, name)([data], options), [data], deadline)
            return
        options.timeout = timedelta(seconds=timeout)
        with _AsPeerError():
            getattr(backend, name)([data], options).wait()  # its own timeout brings its end

    def _run_nccl(
        self, post: Callable[[], dist.Work], tensors: list[Tensor], deadline: Deadline
    ) -> None:
        """The caller's stream never waits for a peer, so a lost one cannot block it."""
        self._in_use[:] = tensors
        # NCCL connects two ranks when they first talk, inside this call and with no timeout.
        posted = in_background(post)
        wait_for([posted], max(deadline.remaining(), 0))
        with _AsPeerError():
            while not (posted.done() and posted.result().is_completed()):
                if deadline.remaining() <= 0:
                    raise PeerError(f"no answer within {deadline.seconds:g} s")
                time.sleep(_POLL_SECONDS)
            if self.closed:  # an abort completes the work without its bytes
                raise PeerError("the process group was closed meanwhile")
            posted.result().wait()  # raises NCCL's error, if that is what completed it
        self._in_use.clear()


def _abort(backend: Any, connected: "Future[None]", in_use: list[Tensor]) -> None:
    if connected.done():
        backend.abort()
    else:  # torch has no communicator to abort until the handshake ends, which it may never do
        connected.add_done_callback(lambda _: backend.abort())
    in_use.clear()


class _AsPeerError:
    """No generator, whose frames could form a cycle that keeps gloo's sockets open."""

    def __init__(self, peer: int | None = None) -> None:
        self._peer = peer

    def __enter__(self) -> None: ...

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, RuntimeError):
            raise PeerError(error, self._peer) from error


@contextlib.contextmanager
def _without_watchdog() -> Iterator[None]:
    """A group reads this setting when it is made, and then starts no watchdog thread.

    A watchdog that sees an NCCL error ends the process. TORCH_NCCL_ASYNC_ERROR_HANDLING only puts
    that off: the watchdog still signals the default group's monitor on every rank, which ends its
    process eight minutes later.
    """
    name = "TORCH_NCCL_BLOCKING_WAIT"
    with _ENVIRONMENT:
        before = os.environ.get(name)
        os.environ[name] = "1"
        try:
            yield
        finally:
            if before is None:
                del os.environ[name]
            else:
                os.environ[name] = before
