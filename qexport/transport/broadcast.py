"""Buckets broadcast on a process group that holds the trainer and one engine's workers.

The group is built straight on a store of its own. `torch.distributed` never learns of it, so it
needs no default group and cannot disturb one.
"""

import contextlib
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from qexport.errors import QExportError, TransferError
from qexport.transport.base import Handle, Reader, WorkerInfo
from qexport.transport.deadline import Deadline, in_background

T = TypeVar("T")
NAME = "broadcast"
_ENVIRONMENT = threading.Lock()
# Waits have deadlines of their own. NCCL's would come first and end the process.
_NEVER = timedelta(days=1)


def local_address(peer: str) -> str:
    """The address of the interface that leads to `peer`. Nothing is sent."""
    family, _, _, _, target = min(socket.getaddrinfo(peer, 9, type=socket.SOCK_DGRAM))
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(target)
        return str(probe.getsockname()[0])


def nccl_version(device: torch.device) -> str | None:
    """That of the library which a group on `device` would use."""
    return ".".join(map(str, torch.cuda.nccl.version())) if device.type == "cuda" else None


def together(deadline: Deadline, request: Callable[[], T], collective: Callable[[], object]) -> T:
    """Make a request, and take part in the collective that it starts in the engine.

    An engine that refuses the request never joins, so its answer ends the wait.
    """
    answer, ours = in_background(request), in_background(collective)
    both: list[Future[Any]] = [answer, ours]
    wait(both, deadline.left("the broadcast"), FIRST_EXCEPTION)
    if ours.done() and ours.exception():
        wait([answer], 0.5)  # the engine's own message says more than a broken connection
    for each in both:
        if each.done():
            each.result()
    deadline.wait(ours, "the broadcast")
    return deadline.wait(answer, "the broadcast")


class Group:
    """One rank's end. The trainer is rank 0."""

    def __init__(self, store: Any, name: str, rank: int, size: int, device: torch.device) -> None:
        self.device = device
        self._rank, self._size = rank, size
        # Where torch looks, given `PrefixStore(name, store)` and a group of that name.
        for prefix in (name, f"{name}/", f"{device.type}/"):
            store = dist.PrefixStore(prefix, store)
        self._store = store
        self._backend: Any = None
        self._connected: Future[None] | None = None
        self._closed = False

    def join(self, address: str, seconds: float) -> None:
        if self.device.type == "cuda":
            with _nccl_errors_spare_the_process():
                options = dist.ProcessGroupNCCL.Options()
                options._timeout = _NEVER
                self._backend = dist.ProcessGroupNCCL(self._store, self._rank, self._size, options)
            # Some engines connect as they join and some at the first broadcast. This serves both.
            self._connected = in_background(self._backend.eager_connect_single_device, self.device)
        else:
            gloo: Any = dist.ProcessGroupGloo
            settings = gloo._Options()
            settings._timeout = timedelta(seconds=seconds)
            settings._devices = [gloo.create_device(hostname=address)]
            self._backend = gloo(self._store, self._rank, self._size, settings)

    def broadcast(self, data: Tensor, seconds: float) -> None:
        """Return once `data` is sent or received."""
        deadline, backend = Deadline(seconds), self._backend
        options = dist.BroadcastOptions()
        options.rootRank = 0
        if self._connected is None:
            options.timeout = timedelta(seconds=seconds)
            backend.broadcast([data], options).wait()
            return
        deadline.wait(self._connected, "the NCCL handshake")
        work = backend.broadcast([data], options)
        while not work.is_completed():
            deadline.left("the broadcast")
            time.sleep(1e-4)
        if self._closed:
            raise TransferError("The broadcast was cut short.")
        work.wait()

    def close(self) -> None:
        self._closed = True
        backend, self._backend, self._store = self._backend, None, None
        if backend is not None and self.device.type == "cuda":
            in_background(backend.abort)


class BroadcastRoot(Group):
    """The trainer's end, which also serves the store where the ranks meet."""

    def __init__(
        self, address: str, port: int, workers: int, device: torch.device, seconds: float
    ) -> None:
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        try:
            # torch would listen on every interface.
            listener = socket.create_server((address, port), family=family)
        except OSError as error:
            raise TransferError(
                f"Cannot listen on {address}:{port} for the engine's workers: {error.strerror}."
                " Pass another `address` or `port`."
            ) from error
        self.address, self.port = address, listener.getsockname()[1]
        self.name, self.size = f"qexport-{secrets.token_hex(8)}", workers + 1
        store = dist.TCPStore(
            address,
            self.port,
            is_master=True,
            timeout=timedelta(seconds=seconds),
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
        super().__init__(store, self.name, 0, self.size, device)

    @property
    def rendezvous(self) -> Handle:
        """In the words of SGLang's and LMDeploy's `/init_weights_update_group`."""
        return {
            "master_address": self.address,
            "master_port": self.port,
            "rank_offset": 1,
            "world_size": self.size,
            "group_name": self.name,
            "backend": "nccl" if self.device.type == "cuda" else "gloo",
        }

    def gather(
        self, deadline: Deadline, invite: Callable[[Handle], object], probe: Tensor | None = None
    ) -> None:
        """`probe` is broadcast at once, to workers that expect it: NCCL connects only then."""
        seconds = deadline.left("the invitation")

        def join() -> None:
            self.join(self.address, seconds)
            if probe is not None:
                self.broadcast(probe.to(self.device), seconds)

        with self._closed_on_error():
            together(deadline, lambda: invite(self.rendezvous), join)

    def send(self, deadline: Deadline, request: Callable[[], T], data: Tensor) -> T:
        data, seconds = data.to(self.device), deadline.left("the broadcast")
        with self._closed_on_error():
            return together(deadline, request, lambda: self.broadcast(data, seconds))

    @property
    def is_open(self) -> bool:
        return not self._closed

    @contextlib.contextmanager
    def _closed_on_error(self) -> Iterator[None]:
        """After a failure the ranks may disagree on which broadcast comes next."""
        try:
            yield
        except BaseException:
            self.close()
            raise


class BroadcastReader(Reader):
    def __init__(self, address: Handle, worker: WorkerInfo) -> None:
        host, seconds = address["master_address"], address["seconds"]
        store = dist.TCPStore(host, address["master_port"], timeout=timedelta(seconds=seconds))
        device = worker.device if address["backend"] == "nccl" else torch.device("cpu")
        rank = address["rank_offset"] + worker.rank
        self._group = Group(store, address["group_name"], rank, address["world_size"], device)
        self._group.join(local_address(host), seconds)

    def fetch(self, ticket: Handle, nbytes: int, seconds: float) -> Tensor:
        data = torch.empty(nbytes, dtype=torch.uint8, device=self._group.device)
        try:
            self._group.broadcast(data, seconds)
        except (RuntimeError, QExportError) as error:
            self.close()
            raise TransferError(f"The trainer's broadcast did not arrive: {error}") from error
        return data

    def close(self) -> None:
        self._group.close()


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
