"""The process group in which the trainer broadcasts to one engine's workers."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from qexport.engines import plain
from qexport.engines.base import Settings
from qexport.engines.http import RefusedError, Server
from qexport.errors import TransferError, UnsupportedError
from qexport.transport.base import Address
from qexport.transport.broadcast import BroadcastRoot, StoreServer, handshake_seconds
from qexport.transport.deadline import Deadline
from qexport.transport.process_group import why_no_nccl
from qexport.worker.lease import LeaseLostError

_ARRIVAL_SECONDS = 15.0


class WeightUpdateGroup:
    """Joined when an update first needs it, and again after a failure or the engine's restart.

    Args:
        own_address: Finds this host's address, as the engine's host sees it.
        join: Asks the workers to join.
        leave: Asks them to leave the group of that name.
    """

    def __init__(
        self,
        settings: Settings,
        deadline: Deadline,
        own_address: Callable[[], str],
        join: Callable[[Address], object],
        leave: Callable[[str], object] = lambda name: None,
    ) -> None:
        self._settings, self._deadline, self._own_address = settings, deadline, own_address
        self._join, self._leave = join, leave
        self._root: BroadcastRoot | None = None
        self._server: StoreServer | None = None

    @classmethod
    def of(cls, server: Server, settings: Settings, deadline: Deadline) -> "WeightUpdateGroup":
        """By the routes that SGLang and LMDeploy share."""
        return cls(
            settings,
            deadline,
            server.own_address,
            lambda rendezvous: server.post("/init_weights_update_group", rendezvous),
            lambda name: server.post("/destroy_weights_update_group", {"group_name": name}),
        )

    @property
    def is_open(self) -> bool:
        return self._root is not None and not self._root.closed

    @property
    def root(self) -> BroadcastRoot:
        assert self._root is not None
        return self._root

    @property
    def name(self) -> str:
        return self.root.name

    def join(
        self,
        workers: int,
        device: torch.device,
        probe: Tensor | None = None,
        poll: Callable[[], object] | None = None,
    ) -> None:
        """`poll` is for workers that join on another thread. It raises if they have failed."""
        self.leave()
        address = self._settings.address or self._own_address()
        seconds = self._deadline.left("the rendezvous")
        if self._server is None or self._server.address != address:
            self.close()
            self._server = StoreServer(address, self._settings.port, seconds)
        self._root = BroadcastRoot(self._server, workers, device, seconds)
        with plain.nccl_advice(device), _address_advice(self._server):
            if poll is not None:
                self._root.connect_in_background(self._deadline, self._join, poll)
                return
            # These serve nothing while they join, so they get no longer than that takes.
            with self._deadline.shortened(min(1, handshake_seconds(device) / seconds)):
                self._root.connect(self._deadline, self._join, probe, _watch(self._server))

    def broadcast(self, request: Callable[[], object], data: Tensor) -> None:
        """`request` asks the workers to receive."""
        self.root.send(self._deadline, request, data)

    def leave(self) -> None:
        root, self._root = self._root, None
        if root is not None:
            root.close()
            with contextlib.suppress(RefusedError):
                self._leave(root.name)

    def close(self) -> None:
        """Leave, and give up the port."""
        try:
            self.leave()
        finally:
            server, self._server = self._server, None
            if server is not None:
                server.close()


def _watch(server: StoreServer) -> Callable[[], None]:
    """A check that raises once it is plain that no worker is getting through to `server`."""
    patience, earlier = Deadline(_ARRIVAL_SECONDS), server.clients()  # none, if /proc hides them

    def check() -> None:
        if patience.remaining() <= 0 and earlier and server.clients() <= earlier:
            raise TransferError(f"No worker connected within {patience.seconds:g} s.")

    return check


@contextlib.contextmanager
def _address_advice(server: StoreServer) -> Iterator[None]:
    try:
        yield
    except LeaseLostError:
        raise
    except TransferError as error:
        raise TransferError(
            f"{str(error).rstrip('.')}. Its workers must reach the trainer at"
            f" {server.address}:{server.port}, and at the other ports that gloo and NCCL choose."
            " Pass an `address` of this host that they can reach, or name a shared `directory`."
        ) from error


def check_nccl(device: torch.device, workers: Iterable[Mapping[str, Any]]) -> None:
    """Refuse a group on `device` that is bound to fail, by what the workers told."""
    if reason := why_no_nccl(device, workers):
        raise UnsupportedError(
            f'NCCL cannot reach it: {reason}, or connect with device="cpu" to use gloo.'
        )


def through_the_host(engine: str, transport: str, reason: str) -> str:
    """The note for a report, when `auto` has had to take weights off their GPU."""
    way = "gloo" if transport == "broadcast" else transport
    return (
        f"The weights go to {engine} through host memory ({way}), which is slower than CUDA IPC"
        f" or NCCL. {reason}"
    )
