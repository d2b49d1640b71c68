"""A worker's end of a broadcast, which can wait for the network while its engine serves."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from qexport.errors import TransferError
from qexport.transport import broadcast, gpu_memory
from qexport.transport.base import Address, Handle, Reader, WorkerInfo
from qexport.transport.deadline import Deadline, in_background
from qexport.transport.process_group import PeerError, ProcessGroup
from qexport.transport.room import require_host_memory

_STORE_SECONDS = 10.0  # for which torch goes on dialling a trainer that has just died
_LAUNCH_SECONDS = 2.0  # should NCCL wait for the trainer, which waits for the worker's answer


class BroadcastReader(Reader):
    """If the address has `background`, it joins on another thread and then greets the trainer."""

    def __init__(self, address: Address, worker: WorkerInfo) -> None:
        self._device = worker.device if address["backend"] == "nccl" else torch.device("cpu")
        self._joined: ProcessGroup | None = None
        self._closed = False
        # As text: an error's frames would hold the group, and with it its sockets and threads.
        self._failure: str | None = None
        self._last: Future[None] | None = None  # what the other thread does last
        self._ahead: tuple[Tensor, Future[None]] | None = None
        if address.get("background"):
            self._queue(self._join_and_greet, address, worker)
        else:
            self._join(address, worker, address["seconds"])

    def reserve(self, nbytes: int) -> None:
        if self._device.type == "cpu":
            require_host_memory(nbytes, "A bucket", "Lower `bucket_size`.")
        else:
            gpu_memory.empty(nbytes, self._device)  # torch's cache keeps it for `fetch`

    def prefetch(self, handle: Handle, nbytes: int, seconds: float) -> None:
        self.is_busy()
        data = gpu_memory.empty(nbytes, self._device)
        self._ahead = data, self._launch(lambda done: self._group.deliver(data, seconds, done))

    def greet(self, seconds: float) -> None:
        self.is_busy()
        self._launch(lambda done: broadcast.exchange_greetings(self._group, seconds, done))

    def is_busy(self) -> bool:
        busy = self._last is not None and not self._last.done()
        if self._failure is not None:
            raise TransferError(self._failure)
        return busy

    def fetch(self, handle: Handle, nbytes: int, seconds: float) -> Tensor:
        (data, earlier), self._ahead = self._ahead or (None, self._last), None
        if earlier is not None:
            Deadline(seconds).wait(earlier, "the trainer's broadcast")
        self.is_busy()
        if data is None:
            data = torch.empty(nbytes, dtype=torch.uint8, device=self._device)
            self._attempt(lambda: self._group.broadcast(data, seconds))
            self.is_busy()
        if len(data) != nbytes:
            raise TransferError(f"{len(data):,} bytes were received for a bucket of {nbytes:,}.")
        return data

    def release(self) -> None:
        self._ahead = None

    def close(self) -> None:
        self._closed = True
        if self._joined is not None:
            self._joined.close(wait=False)

    @property
    def _group(self) -> ProcessGroup:
        assert self._joined is not None
        return self._joined

    def _join(self, address: Address, worker: WorkerInfo, seconds: float) -> None:
        host, port = address["master_address"], address["master_port"]
        broadcast.check_reachable(host, port)
        # The trainer gives up first, so that its own limit is the one that counts.
        seconds = min(seconds, 2 * broadcast.handshake_seconds(self._device))
        store = dist.TCPStore(host, port, timeout=timedelta(seconds=min(seconds, _STORE_SECONDS)))
        store.set_timeout(timedelta(seconds=seconds))
        rank = address["rank_offset"] + worker.rank
        self._joined = broadcast.group_on(store, address, rank, self._device)
        if self._closed:  # meanwhile
            self.close()
        self._joined.connect(seconds, broadcast.local_address(host))

    def _join_and_greet(self, address: Address, worker: WorkerInfo) -> None:
        seconds = min(address["seconds"], 2 * broadcast.handshake_seconds(self._device))
        with _JOINING.inside(worker):
            self._join(address, worker, seconds)
            broadcast.exchange_greetings(self._group, seconds)

    def _launch(self, collective: Callable[[Callable[[], None]], None]) -> "Future[None]":
        """Return once NCCL's kernels are queued: on every rank ahead of the engine's same step.

        Ranks that launch the kernels of two communicators in different orders can deadlock.
        """
        launched = threading.Event()
        future = self._queue(collective, launched.set)
        future.add_done_callback(lambda _: launched.set())
        if self._device.type == "cuda":
            launched.wait(_LAUNCH_SECONDS)
        return future

    def _queue(self, call: Callable[..., object], *arguments: Any) -> "Future[None]":
        earlier = self._last

        def run() -> None:
            if earlier is not None:
                earlier.result()
            if self._failure is None:
                self._attempt(lambda: call(*arguments))

        self._last = in_background(run)
        return self._last

    def _attempt(self, call: Callable[[], object]) -> None:
        """After a failure the ranks may disagree on which collective comes next."""
        try:
            call()
        except Exception as error:  # noqa: BLE001  (`is_busy` raises it)
            lost = "The trainer's broadcast did not arrive: " * isinstance(error, PeerError)
            self._failure = f"{lost}{error}"
            self.close()


class _Joining:
    """`WorkerInfo.joining` changes the environment, so joins that overlap must share one change."""

    def __init__(self) -> None:
        self._lock, self._stack, self._count = threading.Lock(), contextlib.ExitStack(), 0

    @contextlib.contextmanager
    def inside(self, worker: WorkerInfo) -> Iterator[None]:
        with self._lock:
            if not self._count:
                self._stack.enter_context(worker.joining())
            self._count += 1
        try:
            yield
        finally:
            with self._lock:
                self._count -= 1
                if not self._count:
                    self._stack.close()


_JOINING = _Joining()
