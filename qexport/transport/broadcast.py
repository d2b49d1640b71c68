"""Buckets broadcast on a process group of the trainer, as rank 0, and one engine's workers."""

import contextlib
import secrets
import socket
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from qexport.errors import TransferError
from qexport.transport import pinned
from qexport.transport.base import Address, Handle, Reader, WorkerInfo
from qexport.transport.deadline import Deadline, in_background
from qexport.transport.process_group import PeerError, ProcessGroup

T = TypeVar("T")


def local_address(peer: str) -> str:
    """The address of the interface that leads to `peer`. Nothing is sent."""
    family, _, _, _, target = min(socket.getaddrinfo(peer, 9, type=socket.SOCK_DGRAM))
    with socket.socket(family, socket.SOCK_DGRAM) as unused:
        unused.connect(target)
        return str(unused.getsockname()[0])


def with_collective(
    deadline: Deadline, request: Callable[[], T], collective: Callable[[], object]
) -> T:
    """Make a request, and take part in the collective that it starts in the engine.

    An engine that refuses the request never joins, so its answer ends the wait.
    """
    answer, ours = in_background(request), in_background(collective)
    both: list[Future[Any]] = [answer, ours]
    wait(both, deadline.left("the broadcast"), FIRST_EXCEPTION)
    if ours.done() and ours.exception():
        wait([answer], 0.5)  # the engine's own message says more than a broken connection
    for each in both:
        if each.done() and (error := each.exception()):
            raise error
    deadline.wait(ours, "the broadcast")
    return deadline.wait(answer, "the broadcast")


class StoreServer:
    """Serves the store for the rendezvous of one group after another, until it is closed.

    Each group is only a client of it, since a handshake that stalls keeps its store, and blocks it.
    """

    def __init__(self, address: str, port: int, seconds: float) -> None:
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
        self._store: dist.Store | None = dist.TCPStore(
            address,
            self.port,
            is_master=True,
            timeout=timedelta(seconds=seconds),
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )

    def close(self) -> None:
        self._store = None


class BroadcastRoot:
    """The trainer's end."""

    def __init__(
        self, server: StoreServer, workers: int, device: torch.device, seconds: float
    ) -> None:
        self.name = f"qexport-{secrets.token_hex(8)}"
        # In the words of SGLang's and LMDeploy's `/init_weights_update_group`.
        self._rendezvous: Address = {
            "master_address": server.address,
            "master_port": server.port,
            "rank_offset": 1,
            "world_size": workers + 1,
            "group_name": self.name,
            "backend": "nccl" if device.type == "cuda" else "gloo",
        }
        store = dist.TCPStore(server.address, server.port, timeout=timedelta(seconds=seconds))
        self._group = _group_on(store, self._rendezvous, 0, device)

    @property
    def closed(self) -> bool:
        return self._group.closed

    def connect(
        self, deadline: Deadline, request: Callable[[Address], object], probe: Tensor | None = None
    ) -> None:
        """`request` asks the workers to join.

        `probe` is broadcast at once, to workers that expect it: NCCL connects only then.
        """
        group, seconds = self._group, deadline.left("the rendezvous")

        def connect() -> None:
            group.connect(seconds, self._rendezvous["master_address"])
            if probe is not None:
                group.broadcast(probe.to(group.device), seconds)

        with self._closed_on_error():
            with_collective(deadline, lambda: request(self._rendezvous), connect)

    def send(self, deadline: Deadline, request: Callable[[], T], data: Tensor) -> T:
        """`request` asks the workers to receive."""
        data, seconds = pinned.moved(data, self._group.device), deadline.left("the broadcast")
        with self._closed_on_error():
            return with_collective(deadline, request, lambda: self._group.broadcast(data, seconds))

    def close(self) -> None:
        self._group.close(wait=False)

    @contextlib.contextmanager
    def _closed_on_error(self) -> Iterator[None]:
        """After a failure the ranks may disagree on which broadcast comes next."""
        try:
            yield
        except BaseException:
            self.close()
            raise


class BroadcastReader(Reader):
    def __init__(self, address: Address, worker: WorkerInfo) -> None:
        host, seconds = address["master_address"], address["seconds"]
        store = dist.TCPStore(host, address["master_port"], timeout=timedelta(seconds=seconds))
        device = worker.device if address["backend"] == "nccl" else torch.device("cpu")
        self._group = _group_on(store, address, address["rank_offset"] + worker.rank, device)
        self._group.connect(seconds, local_address(host))

    def fetch(self, handle: Handle, nbytes: int, seconds: float) -> Tensor:
        data = torch.empty(nbytes, dtype=torch.uint8, device=self._group.device)
        try:
            self._group.broadcast(data, seconds)
        except PeerError as error:
            self.close()
            raise TransferError(f"The trainer's broadcast did not arrive: {error}") from error
        return data

    def close(self) -> None:
        self._group.close(wait=False)


def _group_on(
    store: dist.Store, rendezvous: Address, rank: int, device: torch.device
) -> ProcessGroup:
    name = rendezvous["group_name"]
    # Where torch looks in an engine, given `PrefixStore(name, store)` and a group of that name.
    for prefix in (name, f"{name}/", f"{device.type}/"):
        store = dist.PrefixStore(prefix, store)
    return ProcessGroup(store, rank, rendezvous["world_size"], device)
