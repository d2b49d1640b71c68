"""Buckets broadcast on a process group of the trainer, as rank 0, and one engine's workers."""

import contextlib
import functools
import itertools
import math
import secrets
import socket
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from datetime import timedelta
from typing import Any, TypeVar

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from qexport.errors import TransferError
from qexport.transport import gpu_memory, pinned
from qexport.transport.base import Address
from qexport.transport.deadline import Deadline, in_background
from qexport.transport.process_group import ProcessGroup

T = TypeVar("T")

_REACH_SECONDS = 5.0  # TCP sends its first packet three times in that while
_GLOO_HANDSHAKE, _NCCL_HANDSHAKE = 20.0, 120.0
_FIRST_CHECKS, _CHECK_SECONDS = (0.25, 0.5), 1.0
_GREETING_BYTES = 64


def local_address(peer: str) -> str:
    """The address of the interface that leads to `peer`. Nothing is sent."""
    family, _, _, _, target = min(socket.getaddrinfo(peer, 9, type=socket.SOCK_DGRAM))
    with socket.socket(family, socket.SOCK_DGRAM) as unused:
        unused.connect(target)
        return str(unused.getsockname()[0])


def check_reachable(host: str, port: int) -> None:
    """In a worker. torch's own client would try again until its timeout, even if it is refused."""
    try:
        socket.create_connection((host, port), _REACH_SECONDS).close()
    except OSError as error:
        raise TransferError(
            f"It cannot connect to the trainer at {host}:{port}: {error.strerror or error}."
        ) from None


def handshake_seconds(device: torch.device) -> float:
    """The longest that a group takes to connect, once all its ranks have started to."""
    return _NCCL_HANDSHAKE if device.type == "cuda" else _GLOO_HANDSHAKE


def with_collective(
    deadline: Deadline,
    request: Callable[[], T],
    collective: Callable[[], object],
    check: Callable[[], object] = lambda: None,
) -> T:
    """Make a request, and take part in the collective that it starts in the engine.

    An engine that refuses the request never joins, so its answer ends the wait. So does an error
    from `check`, which is called now and then.
    """
    answer, ours = in_background(request), in_background(collective)
    both: list[Future[Any]] = [answer, ours]
    for seconds in itertools.chain(_FIRST_CHECKS, itertools.repeat(_CHECK_SECONDS)):
        done, running = wait(both, min(seconds, max(deadline.remaining(), 0)), FIRST_EXCEPTION)
        if not running or any(each.exception() for each in done):
            break
        deadline.left("the broadcast")  # only now: a check may have waited for a busy engine
        check()
    if ours.done() and ours.exception():
        wait([answer], 0.5)  # the engine's own message says more than a broken connection
    for each in both:
        if each.done() and (error := each.exception()):
            raise error
    return answer.result()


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

    def clients(self) -> set[object]:
        """The addresses that are connected to it, the trainer's own among them."""
        found = psutil.Process().net_connections("tcp")
        return {each.raddr for each in found if each.raddr and each.laddr.port == self.port}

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
        self._group = group_on(store, self._rendezvous, 0, device)

    @property
    def closed(self) -> bool:
        return self._group.closed

    def connect(
        self,
        deadline: Deadline,
        request: Callable[[Address], object],
        probe: Tensor | None,
        check: Callable[[], object],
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
            with_collective(deadline, lambda: request(self._rendezvous), connect, check)

    def connect_in_background(
        self, deadline: Deadline, request: Callable[[Address], object], poll: Callable[[], object]
    ) -> None:
        """To workers that answer `request` at once, and do the rest on another thread.

        `poll` raises if they have failed.
        """
        group, host = self._group, self._rendezvous["master_address"]

        def connect(seconds: float) -> None:
            group.connect(seconds, host)
            exchange_greetings(group, seconds)

        asked = {**self._rendezvous, "background": True}
        self._beside(
            deadline, handshake_seconds(group.device), lambda: request(asked), connect, poll
        )

    def greet(
        self, deadline: Deadline, request: Callable[[], object], poll: Callable[[], object]
    ) -> None:
        """Raise within seconds if such workers can no longer be reached."""
        greet = functools.partial(exchange_greetings, self._group)
        self._beside(deadline, 2 * _REACH_SECONDS, request, greet, poll)

    def send_in_background(
        self,
        deadline: Deadline,
        request: Callable[[], object],
        poll: Callable[[], object],
        data: Tensor,
    ) -> None:
        """Return once every such worker has the bytes, and not just this host's sockets."""
        group, data = self._group, pinned.moved(data, self._group.device)
        self._beside(deadline, math.inf, request, functools.partial(group.deliver, data), poll)

    def send(self, deadline: Deadline, request: Callable[[], T], data: Tensor) -> T:
        """`request` asks the workers to receive."""
        data, seconds = pinned.moved(data, self._group.device), deadline.left("the broadcast")
        with self._closed_on_error():
            return with_collective(deadline, request, lambda: self._group.broadcast(data, seconds))

    def close(self) -> None:
        self._group.close(wait=False)

    def _beside(
        self,
        deadline: Deadline,
        longest: float,
        request: Callable[[], object],
        collective: Callable[[float], object],
        poll: Callable[[], object],
    ) -> None:
        """`longest` counts from the answer, so an engine that is merely busy does not use it up."""
        with self._closed_on_error():
            request()
            own = Deadline(min(longest, deadline.left("the broadcast")))
            with_collective(own, lambda: None, lambda: collective(own.seconds), poll)

    @contextlib.contextmanager
    def _closed_on_error(self) -> Iterator[None]:
        """After a failure the ranks may disagree on which broadcast comes next."""
        try:
            yield
        except BaseException:
            self.close()
            raise


def exchange_greetings(
    group: ProcessGroup, seconds: float, launched: Callable[[], object] = lambda: None
) -> None:
    """The collectives of an update: NCCL connects the ranks for each at its first use."""
    group.deliver(gpu_memory.empty(_GREETING_BYTES, group.device).zero_(), seconds, launched)


def group_on(
    store: dist.Store, rendezvous: Address, rank: int, device: torch.device
) -> ProcessGroup:
    name = rendezvous["group_name"]
    # Where torch looks in an engine, given `PrefixStore(name, store)` and a group of that name.
    for prefix in (name, f"{name}/", f"{device.type}/"):
        store = dist.PrefixStore(prefix, store)
    return ProcessGroup(store, rank, rendezvous["world_size"], device)
