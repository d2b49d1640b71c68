"""Updates for a vLLM that has qexport's plugin."""

import contextlib
import logging
import secrets
from collections.abc import Iterator
from typing import Any

import torch

from qexport.engines import plain
from qexport.engines.base import EngineReader, EngineRoutes, Settings, Status
from qexport.engines.group import WeightUpdateGroup, check_nccl, through_the_host
from qexport.engines.http import RefusedError
from qexport.engines.lease import RenewedLease, UpdateLease
from qexport.engines.outgoing import LayoutRefs, OutgoingBucket, Transports
from qexport.engines.sampling import Sampler, SamplingRequest
from qexport.engines.vllm.control import Control, LlmControl, ServerControl
from qexport.errors import QExportError, TransferError, UnsupportedError
from qexport.transport.base import Address, Slot, Transport
from qexport.transport.cuda_ipc import CudaIpc
from qexport.transport.deadline import Deadline
from qexport.transport.direct import Direct
from qexport.transport.directory import Directory
from qexport.transport.shared_memory import SharedMemory, shared_memory_free
from qexport.wire import messages
from qexport.wire.bucket import DEFAULT_BUCKET_SIZE
from qexport.wire.comparison import Reading, from_an_error
from qexport.wire.messages import BucketRef, Message, Reply
from qexport.wire.plan import Plan
from qexport.wire.sender import Held
from qexport.worker.handler import READERS
from qexport.worker.lease import LOST, LeaseLostError
from qexport.worker.vllm import LABEL_METHOD, VERIFY_METHOD, WORKER_METHOD

log = logging.getLogger(__name__)

START_WITH_PLUGIN = """Start it with weight_transfer_config {"backend": "qexport"}"""
_OLDER = "Its plugin is from an older qexport, which"
_UPGRADE = "Install this release in vLLM's environment and restart it."
_NO_CLAIM = "there is no 'claim'"
_UNMAPPING = (messages.CancelMessage, messages.UndoMessage, messages.DetachMessage)


class PluginRoutes(EngineRoutes):
    """Speaks the protocol of `qexport.wire.messages` to every worker."""

    keeps_host_copy = takes_adapters = True
    _method = WORKER_METHOD

    def __init__(
        self, control: Control, settings: Settings, transports: Transports, deadline: Deadline
    ) -> None:
        super().__init__(settings, transports, deadline)
        plain.check_transport(settings, "vLLM", tuple(READERS))
        self.name, self.pausable = control.name, control.pausable
        self._control = control
        self._sender, self._update, self._hashed = secrets.token_hex(8), 0, False
        self._workers: list[Reply] = []  # their last status
        self._checked: tuple[Plan, list[str]] | None = None
        self._layouts: LayoutRefs | None = None  # while every worker has the checked plan
        self._group = WeightUpdateGroup(
            settings, deadline, control.own_address, lambda it: self._ask_to_attach("broadcast", it)
        )
        self._readers, self._names_adapter = 0, False
        self._slower: list[str] = []
        self._unanswered: list[Slot] = []  # GPU buffers that a slow worker may still map

    def status(self) -> Status:
        try:
            status = self._control.status()
            self._workers = self._ask(messages.StatusMessage)
        except TransferError as error:
            if WORKER_METHOD not in str(error) and LABEL_METHOD not in str(error):
                raise
            raise UnsupportedError(
                f"It does not run qexport's plugin. {START_WITH_PLUGIN}."
            ) from error
        mixed = any(reply["mixed"] for reply in self._workers)
        copies = {Held(*held) for reply in self._workers if (held := reply.get("held"))}
        host_copy = copies.pop() if len(copies) == 1 else Held(None)
        return Status(status.version, status.halted or mixed, host_copy)

    def claim(self, version: int | None = None) -> None:
        try:
            super().claim(version)
        except TransferError as error:
            if not self.lease.lost and _NO_CLAIM not in str(error):
                raise
            self._workers = []  # it has restarted, with an older plugin or other ranks
            super().claim(version)

    def new_lease(self) -> UpdateLease:
        control = self._control
        # Only this process reaches a `vllm.LLM`, and only one thread at a time may call it.
        if isinstance(control, LlmControl) and not control.is_remote:
            return super().new_lease()
        if not self._keeps_leases():
            self.status()
        if not self._keeps_leases():
            return super().new_lease()

        def ask(message: Message) -> list[Reply]:
            return control.within(message.seconds).call_workers(WORKER_METHOD, message.to_json())

        lease = RenewedLease(ask, self._sender, self.deadline, self._workers[0]["rank"])
        if isinstance(control, ServerControl):  # a pause is several requests, and may take long
            control.server.guard = lease.confirm
        return lease

    def prepare(self, plan: Plan) -> list[str]:
        self._unanswered.clear()  # every worker has answered `status` since
        self._control.check(plan)
        known = all(reply["known"] for reply in self._workers)
        woken = None
        if plan.is_adapter:
            if not all(reply.get("adapters") for reply in self._workers):
                raise UnsupportedError(f"{_OLDER} takes no adapter. {_UPGRADE}")
            # The check reads the base, which must be awake, and which a deep sleep discards.
            known = known and not self._control.sleeps()
            woken = self._control.wake_weights()
        if not (self._checked and self._layouts and self._checked[0] is plan and known):
            self._layouts = None
            replies = self._ask(messages.CheckMessage, plan=plan.to_json())
            self._checked = plan, [note for reply in replies for note in reply["notes"]]
            self._layouts = LayoutRefs(plan)
        attached = self.transport is not None or self._group.is_open
        if not attached or not all(reply["attached"] for reply in self._workers):
            self._attach(plan)
        self._names_adapter = plan.is_adapter and self._must_name_adapter()
        woken = self._control.wake_weights() if woken is None else woken
        return [*self._checked[1], *self._slower, *woken]

    def choose_staging(self, *, staged: bool, hashed: bool) -> None:
        self.staged, self._hashed = staged, hashed

    def pause(self) -> None:
        self.lease.confirm()
        self._control.pause()

    def start(self, version: int) -> None:
        self._update += 1
        if self.staged:
            self._ask(messages.StageMessage, version=version, hashed=self._hashed)
        else:
            self._ask(messages.StartMessage)

    def load(self, outgoing: OutgoingBucket) -> None:
        bucket = self._refer_to(outgoing, self.transport)
        if self.transport is not None:
            self._ask(messages.LoadMessage, bucket=bucket)
        else:
            data = outgoing.bucket.data
            self._group.broadcast(lambda: self._ask(messages.LoadMessage, bucket=bucket), data)

    def verify(self, expected: str | None) -> None:
        if self.staged:
            self._ask(messages.VerifyMessage, hash=expected)

    def finish(self) -> None:
        self._ask(messages.FinishMessage)
        if self.staged:
            self._ask(messages.KeepMessage)
        if self._names_adapter:
            self._control.name_adapter()

    def flush(self) -> None:
        self.lease.confirm()
        self._control.flush()

    def set_version(self, version: int) -> None:
        self.lease.confirm()
        self._control.set_label(str(version))

    def resume(self) -> None:
        self.lease.confirm()
        self._control.resume()

    def cancel(self, maybe_written: bool) -> bool:
        if self.staged and maybe_written:
            try:
                self._ask(messages.UndoMessage)
                self._ask(messages.RestoreMessage)
            except QExportError as error:
                log.warning("%s could not go back to its last version: %s", self.name, error)
            else:
                return True
        # An engine that an earlier update left mixed was found halted, and is not resumed.
        return not any(reply["written"] for reply in self._ask(messages.CancelMessage))

    def close(self) -> None:
        with contextlib.closing(self._control), contextlib.ExitStack() as stack:
            stack.callback(self._unanswered.clear)
            self.release()
            self._group.close()
            self._leave()
            if self._checked is not None:
                self._ask(messages.DetachMessage)

    def sampler(self, request: SamplingRequest) -> Sampler:
        return self._control.sampler(request)

    def reader(self) -> EngineReader:
        status = self.status()
        # Asked first, since a call to a method that workers lack leaves their answers unread.
        if not all(reply.get("verifies") for reply in self._workers):
            raise UnsupportedError(
                f"{_OLDER} cannot read layers. {_UPGRADE} Updates work as it is."
            )
        if status.halted or self._control.sleeps():
            raise UnsupportedError(
                "It is paused, asleep or half updated, so its weights may not be there to read."
                " Wake or resume it, or send an update, first."
            )
        if self.settings.port:
            self._group.close()  # a second group needs the port, and the next update joins again
        return _Comparison(self._control, self, self._unanswered)

    def _keeps_leases(self) -> bool:
        return bool(self._workers) and all(reply.get("leases") for reply in self._workers)

    def _must_name_adapter(self) -> bool:
        return self._control.lacks_adapter_name()

    def _attach(self, plan: Plan) -> None:
        """Take the first transport through which every worker can read."""
        self._leave()
        self._readers, self._slower = self._control.world_size(len(self._workers)), []
        candidates, passed_over = list(self._candidates(plan)), []
        for name, device in candidates:
            is_last = (name, device) == candidates[-1]
            try:
                # A group that cannot connect may only stall, and the next needs time too.
                with self.deadline.shortened(0.5 if name == "broadcast" and not is_last else 1):
                    self._attach_by(name, device)
            except (QExportError, RuntimeError) as error:
                if is_last and isinstance(error, UnsupportedError):
                    raise
                if is_last:
                    raise TransferError(
                        f"The {name} transport does not reach it: {error}"
                    ) from error
                self._leave()
                log.info("%s cannot use %s: %s", self.name, name, error)
                if device.type == "cuda":
                    passed_over.append(str(error))
            else:
                self.transport_name, self.device = name, device
                if passed_over and device.type != "cuda":
                    self._slower = [through_the_host(self.name, name, passed_over[-1])]
                return

    def _candidates(self, plan: Plan) -> Iterator[tuple[str, torch.device]]:
        """Each transport, with the device of its buckets."""
        host, asked = torch.device("cpu"), self.settings.transport
        on_gpu = self.transports.device.type == "cuda" == self._workers[0]["device"]
        shared = self.transports.device if on_gpu else host
        if asked != "auto":
            yield asked, host if asked in ("shared-memory", "directory") else shared
            return
        if isinstance(self._control, LlmControl) and not self._control.is_remote:
            yield "direct", shared
        if on_gpu:
            yield "cuda-ipc", shared
            yield "broadcast", shared
        if shared_memory_free() >= min(2 * plan.total_bytes, 3 * DEFAULT_BUCKET_SIZE):
            yield "shared-memory", host
        yield "broadcast", host

    def _attach_by(self, name: str, device: torch.device) -> None:
        if name == "broadcast":
            check_nccl(device, self._workers)
            self._group.join(self._readers, device, self.transports.probe().bucket.data)
            return
        if name == "cuda-ipc" and self.transports.device.type != "cuda":
            raise UnsupportedError("cuda-ipc needs the trainer on a GPU. Pass `device`.")
        kinds: dict[str, Any] = {
            "direct": (Direct,),
            "cuda-ipc": (CudaIpc, self.transports.device),
            "shared-memory": (SharedMemory,),
            "directory": (Directory, self.transports.directory),
        }
        transport = self.transports.get(*kinds[name])
        self._ask_to_attach(name, transport.address(), transport)
        self.transport = transport

    def _ask_to_attach(
        self, name: str, address: Address, transport: Transport | None = None
    ) -> None:
        probe = self._refer_to(self.transports.probe(), transport)
        self._ask(messages.AttachMessage, transport=name, address=address, probe=probe)

    def _leave(self) -> None:
        self._group.leave()
        self.transport = self.transport_name = None

    def _refer_to(self, outgoing: OutgoingBucket, transport: Transport | None) -> BucketRef:
        """On a GPU the hash waits for the bucket's bytes, which no other step then has to."""
        known = set.intersection(*(set(reply.get("hashes", ())) for reply in self._workers))
        layout = None
        if self._layouts and all(reply.get("layouts") for reply in self._workers):
            layout = self._layouts.find(outgoing.bucket)
        return BucketRef(
            handle={} if transport is None else outgoing.handle(transport, self._readers),
            nbytes=outgoing.bucket.data.numel(),
            hash=outgoing.digest(sorted(known)),
            entries=[] if layout else outgoing.bucket.entries,
            layout=layout,
        )

    def _ask(self, kind: type[Message], **fields: Any) -> list[Reply]:
        try:
            seconds = self.deadline.left(kind.model_fields["op"].default)
            fields |= {"sender": self._sender, "update": self._update, "lease": self.lease.token}
            message = kind(seconds=seconds, **fields)
            replies: list[Reply] = self._control.call_workers(self._method, message.to_json())
        except TransferError as failure:
            if isinstance(self.transport, CudaIpc) and not isinstance(failure, RefusedError):
                self._unanswered += self.transport.slots()
            self._raise_if_lost(str(failure))
            raise
        if kind in _UNMAPPING:
            self._unanswered.clear()
        for rank, reply in enumerate(replies):
            if "error" in reply:
                self._raise_if_lost(reply["error"])
                worker = f"Worker {rank}: " if len(replies) > 1 else ""
                error = UnsupportedError if reply["refused"] else TransferError
                raise error(worker + reply["error"])
        return replies

    def _raise_if_lost(self, error: str) -> None:
        if self.lease.token is not None and LOST.rstrip(".") in error:
            self.lease.lost = True
            raise LeaseLostError(LOST)


class _Comparison(PluginRoutes):
    """The same messages, to the workers' handler that compares and never writes."""

    _method = VERIFY_METHOD

    def __init__(self, control: Control, parent: PluginRoutes, unanswered: list[Slot]) -> None:
        super().__init__(control, parent.settings, parent.transports, parent.deadline)
        self._unanswered = unanswered  # the parent's, since the buffers must outlive a comparison

    def begin(self, plan: Plan) -> None:
        self._version = self.status().version
        self.prepare(plan)
        self.start(0)

    def _must_name_adapter(self) -> bool:
        return False

    def readings(self) -> list[Reading]:
        try:
            replies = self._ask(messages.FinishMessage)
            found = [Reading._make(each) for reply in replies for each in reply["readings"]]
        except TransferError as error:
            if (reading := from_an_error(error)) is None:
                raise
            found = [reading]
        if (now := self._control.status().version) != self._version:
            raise TransferError(
                f"It went from version {self._version} to {now} meanwhile. Verify it again."
            )
        return found

    def close(self) -> None:
        self._group.close()
        self._leave()
        if self._checked is not None:
            self._ask(messages.DetachMessage)
