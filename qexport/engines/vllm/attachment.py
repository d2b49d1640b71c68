"""How buckets get to the workers of qexport's plugin: which transport, and whether it will do."""

import functools
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from qexport.engines.base import EngineRoutes
from qexport.engines.group import WeightUpdateGroup, check_nccl, through_the_host
from qexport.engines.outgoing import LayoutRefs, OutgoingBucket
from qexport.engines.vllm.control import Control, LlmControl
from qexport.errors import QExportError, TransferError, UnsupportedError
from qexport.transport.base import Address, Transport
from qexport.transport.cuda_ipc import CudaIpc
from qexport.transport.direct import Direct
from qexport.transport.directory import Directory
from qexport.transport.room import NoRoomError
from qexport.transport.shared_memory import SHARED_MEMORY, SharedMemory, shared_memory_free
from qexport.wire import messages
from qexport.wire.bucket import DEFAULT_BUCKET_SIZE
from qexport.wire.messages import BucketRef, Reply
from qexport.wire.plan import Plan

log = logging.getLogger(__name__)

_Candidate = tuple[str, torch.device]
"""A transport, and the device of its buckets."""

_LONGEST_POLL = 0.25


class Attachment:
    """Sets the `transport`, `transport_name` and `device` of `routes`.

    Args:
        ask: Sends every worker a message of a class, with fields. Raises if one has an error.
    """

    def __init__(
        self, routes: EngineRoutes, control: Control, ask: Callable[..., list[Reply]]
    ) -> None:
        self._routes, self._control, self._ask = routes, control, ask
        self._deadline, self._transports = routes.deadline, routes.transports
        self._group = WeightUpdateGroup(
            routes.settings, routes.deadline, control.own_address, self._ask_to_join
        )
        self._workers: list[Reply] = []  # their last status
        self._readers = self._total_bytes = 0
        self._is_new = False
        self._passed_over: dict[_Candidate, TransferError] = {}

    def prepare(self, plan: Plan, workers: list[Reply]) -> None:
        """Attach, unless the workers' `status` says that they still are."""
        self._workers, self._total_bytes = workers, plan.total_bytes
        attached = self._routes.transport is not None or self._group.is_open
        self._is_new = False
        if not attached or not all(reply["attached"] for reply in workers):
            self._attach_afresh()

    def reserve(self, buffers: Sequence[int] | None) -> list[str]:
        """Make sure of the link and the memory. `auto` goes on to a transport that has both."""
        if self._group.is_open and self._in_background and not self._is_new:
            try:
                greet = functools.partial(self._ask, messages.GreetMessage)
                self._group.root.greet(self._deadline, greet, self._poll)
            except TransferError as error:
                if self._routes.lease.lost or self._deadline.remaining() <= 0:
                    raise
                log.info("%s has lost its group, and joins again: %s", self._routes.name, error)
                self._attach_afresh()
        while True:
            try:
                self._take_room(buffers)
            except NoRoomError as error:
                chosen = str(self._routes.transport_name), self._routes.device
                if chosen == list(self._candidates())[-1]:
                    raise
                self._passed_over[chosen] = NoRoomError(str(error))
                self._attach()
            else:
                return self._notes()

    def load(self, outgoing: OutgoingBucket, layouts: LayoutRefs | None, *, serving: bool) -> None:
        """While the engine is `serving`, its workers get a `load` only once the bytes are there."""
        transport, data = self._routes.transport, outgoing.bucket.data
        bucket = self._refer_to(outgoing, transport, layouts)

        def receive() -> None:
            self._ask(messages.ReceiveMessage, handle=bucket.handle, nbytes=bucket.nbytes)

        def load() -> None:
            self._ask(messages.LoadMessage, bucket=bucket)

        # Over gloo one more request costs little, and a lost trainer then holds up no successor.
        over_gloo = transport is None and self._routes.device.type == "cpu"
        ahead = (serving or over_gloo) and self._in_background
        if transport is None and not ahead:
            self._group.broadcast(load, data)
            return
        if transport is None:
            self._group.root.send_in_background(self._deadline, receive, self._poll, data)
        elif ahead and isinstance(transport, Directory):
            receive()
            started = time.monotonic()
            while self._poll():
                time.sleep(min((time.monotonic() - started) / 4, _LONGEST_POLL))
        load()

    def close_group(self) -> None:
        """Give up its port. The next update joins again."""
        self._group.close()

    def close(self) -> None:
        self._group.close()
        self._leave()

    @property
    def _in_background(self) -> bool:
        return all(reply.get("receives") for reply in self._workers)

    def _poll(self) -> bool:
        return any(reply["busy"] for reply in self._ask(messages.PollMessage))

    def _take_room(self, buffers: Sequence[int] | None) -> None:
        routes = self._routes
        if not buffers:
            guess = min(2 * self._total_bytes, 3 * DEFAULT_BUCKET_SIZE)
            chosen_now = self._is_new and routes.settings.transport == "auto"
            in_shared_memory = routes.transport_name == "shared-memory"
            if chosen_now and in_shared_memory and (free := shared_memory_free()) < guess:
                raise NoRoomError(f"{SHARED_MEMORY} has only {free:,} bytes free.")
            return
        copies = routes.transport is None or (routes.device.type == "cuda" and not routes.staged)
        if copies and self._in_background:
            try:
                self._ask(messages.ReserveMessage, nbytes=max(buffers))
            except TransferError as error:
                if messages.NO_ROOM not in str(error):
                    raise
                raise NoRoomError(str(error)) from error
        if routes.transport is not None:
            routes.transport.reserve(buffers)
        elif routes.device.type == "cuda":
            self._transports.reserve(buffers, routes.device)

    def _notes(self) -> list[str]:
        """Why the transport is slower than it could be."""
        routes, name = self._routes, str(self._routes.transport_name)
        notes, reasons = [], self._passed_over.items()
        on_gpu = [error for (_, device), error in reasons if device.type == "cuda"]
        if on_gpu and routes.device.type != "cuda":
            notes.append(through_the_host(routes.name, name, str(on_gpu[-1])))
        for (other, _), error in reasons:
            if isinstance(error, NoRoomError) and not any(str(error) in it for it in notes):
                notes.append(f"The weights go to {routes.name} by {name}, not {other}. {error}")
        return notes

    def _attach_afresh(self) -> None:
        self._passed_over = {}
        self._attach()

    def _attach(self) -> None:
        """Take the first transport through which every worker can read."""
        routes = self._routes
        self._leave()
        self._readers, self._is_new = self._control.world_size(len(self._workers)), True
        candidates = [each for each in self._candidates() if each not in self._passed_over]
        for name, device in candidates:
            is_last = (name, device) == candidates[-1]
            try:
                # A group that cannot connect may only stall, and the next needs time too.
                with self._deadline.shortened(0.5 if name == "broadcast" and not is_last else 1):
                    self._attach_by(name, device)
            except (QExportError, RuntimeError) as error:
                if routes.lease.lost or (is_last and isinstance(error, UnsupportedError)):
                    raise
                if is_last:
                    full = [it for it in self._passed_over.values() if isinstance(it, NoRoomError)]
                    reasons = " ".join(map(str, [error, *full]))
                    raise TransferError(
                        f"The {name} transport does not reach it: {reasons}"
                    ) from error
                self._leave()
                log.info("%s cannot use %s: %s", routes.name, name, error)
                kind = NoRoomError if isinstance(error, NoRoomError) else TransferError
                self._passed_over[name, device] = kind(str(error))  # frames would hold buffers
            else:
                routes.transport_name, routes.device = name, device
                return

    def _candidates(self) -> Iterator[_Candidate]:
        host, asked = torch.device("cpu"), self._routes.settings.transport
        on_gpu = self._transports.device.type == "cuda" == self._workers[0]["device"]
        shared = self._transports.device if on_gpu else host
        if asked != "auto":
            yield asked, host if asked in ("shared-memory", "directory") else shared
            return
        if isinstance(self._control, LlmControl) and not self._control.is_remote:
            yield "direct", shared
        if on_gpu:
            yield "cuda-ipc", shared
            yield "broadcast", shared
        if SHARED_MEMORY.is_dir():
            yield "shared-memory", host
        yield "broadcast", host

    def _attach_by(self, name: str, device: torch.device) -> None:
        transports = self._transports
        if name == "broadcast":
            check_nccl(device, self._workers)
            poll = self._poll if self._in_background else None
            self._group.join(self._readers, device, transports.probe().bucket.data, poll)
            return
        if name == "cuda-ipc" and transports.device.type != "cuda":
            raise UnsupportedError("cuda-ipc needs the trainer on a GPU. Pass `device`.")
        kinds: dict[str, Any] = {
            "direct": (Direct,),
            "cuda-ipc": (CudaIpc, transports.device),
            "shared-memory": (SharedMemory,),
            "directory": (Directory, transports.directory),
        }
        transport = transports.get(*kinds[name])
        probe = self._refer_to(transports.probe(), transport)
        self._ask(messages.AttachMessage, transport=name, address=transport.address(), probe=probe)
        self._routes.transport = transport

    def _ask_to_join(self, address: Address) -> None:
        probe = None if self._in_background else self._refer_to(self._transports.probe(), None)
        self._ask(messages.AttachMessage, transport="broadcast", address=address, probe=probe)

    def _leave(self) -> None:
        self._group.leave()
        self._routes.transport = self._routes.transport_name = None

    def _refer_to(
        self,
        outgoing: OutgoingBucket,
        transport: Transport | None,
        layouts: LayoutRefs | None = None,
    ) -> BucketRef:
        """On a GPU the hash waits for the bucket's bytes, which no other step then has to."""
        known = set.intersection(*(set(reply.get("hashes", ())) for reply in self._workers))
        layout = None
        if layouts and all(reply.get("layouts") for reply in self._workers):
            layout = layouts.find(outgoing.bucket)
        return BucketRef(
            handle={} if transport is None else outgoing.handle(transport, self._readers),
            nbytes=outgoing.bucket.data.numel(),
            hash=outgoing.digest(sorted(known)),
            entries=[] if layout else outgoing.bucket.entries,
            layout=layout,
        )
