"""Updates for a vLLM that has qexport's plugin."""

import contextlib
import logging
import secrets
import time
from collections.abc import Iterator, Sequence
from typing import Any

from qexport.engines import plain
from qexport.engines.base import EngineReader, EngineRoutes, Settings, Status
from qexport.engines.http import RefusedError
from qexport.engines.lease import RenewedLease, UpdateLease
from qexport.engines.outgoing import LayoutRefs, OutgoingBucket, Transports
from qexport.engines.sampling import Sampler, SamplingRequest
from qexport.engines.vllm.attachment import Attachment
from qexport.engines.vllm.control import Control, LlmControl, ServerControl
from qexport.errors import QExportError, TransferError, UnsupportedError
from qexport.transport.base import Slot
from qexport.transport.cuda_ipc import CudaIpc
from qexport.transport.deadline import Deadline
from qexport.wire import messages
from qexport.wire.comparison import Reading
from qexport.wire.messages import Message, Reply
from qexport.wire.plan import Plan
from qexport.wire.sender import Held
from qexport.worker.handler import READERS
from qexport.worker.lease import LOST, LeaseLostError
from qexport.worker.vllm import LABEL_METHOD, VERIFY_METHOD, WORKER_METHOD

log = logging.getLogger(__name__)

START_WITH_PLUGIN = """Start it with weight_transfer_config {"backend": "qexport"}"""
_OLDER = "Its plugin is from an older qexport, which"
_UPGRADE = "Install this release in vLLM's environment and restart it."
_NO_CLAIM = "is malformed at op"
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
        self._attachment = Attachment(self, control, self._ask)
        self._names_adapter = False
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
        if isinstance(self._control, LlmControl):
            self._control.require_idle()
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

        return RenewedLease(ask, self._sender, self.deadline, self._workers[0]["rank"])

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
            woken = self._wake_weights()
        if not (self._checked and self._layouts and self._checked[0] is plan and known):
            self._layouts = None
            replies = self._ask(messages.CheckMessage, plan=plan.to_json())
            self._checked = plan, [note for reply in replies for note in reply["notes"]]
            self._layouts = LayoutRefs(plan)
        self._attachment.prepare(plan, self._workers)
        self._names_adapter = plan.is_adapter and self._must_name_adapter()
        woken = self._wake_weights() if woken is None else woken
        pausing = self._control.notes() if isinstance(self._control, ServerControl) else []
        return [*self._checked[1], *woken, *pausing]

    def choose_staging(self, *, staged: bool, hashed: bool) -> None:
        self.staged, self._hashed = staged, hashed

    def reserve(self, buffers: Sequence[int] | None) -> list[str]:
        return self._attachment.reserve(buffers)

    def pause(self) -> list[str]:
        with self._as_holder():
            return self._control.pause()

    def start(self, version: int) -> None:
        self._update += 1
        if self.staged:
            self._ask(messages.StageMessage, version=version, hashed=self._hashed)
        else:
            self._ask(messages.StartMessage)

    def load(self, outgoing: OutgoingBucket) -> None:
        serving = self.staged or self._method == VERIFY_METHOD
        self._attachment.load(outgoing, self._layouts, serving=serving)

    def verify(self, expected: str | None) -> None:
        if self.staged:
            self._ask(messages.VerifyMessage, hash=expected)

    def finish(self) -> None:
        self._ask(messages.FinishMessage)
        if self.staged:
            self._ask(messages.KeepMessage)
        if self._names_adapter:
            with self._as_holder():
                self._control.name_adapter()

    def flush(self) -> None:
        with self._as_holder():
            self._control.flush()

    def set_version(self, version: int) -> None:
        with self._as_holder():
            self._control.set_label(str(version))

    def resume(self) -> None:
        control, token = self._control, self.lease.token
        with self._as_holder():
            if not (token and isinstance(control, ServerControl) and control.refuses_late_resumes):
                control.resume()
                return
            seconds = self.deadline.left("the resume")
            renewal = messages.RenewMessage(sender=self._sender, lease=token, seconds=seconds)
            try:
                control.resume(renewal.to_json())
            except RefusedError as error:
                self._raise_if_lost(str(error))
                raise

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
            self._attachment.close()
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
            self._attachment.close_group()  # a second group needs the port
        return _Comparison(self._control, self, self._unanswered)

    @contextlib.contextmanager
    def _as_holder(self) -> Iterator[None]:
        """Around vLLM's own routes, which take no token. A step may be several slow requests."""
        with contextlib.ExitStack() as stack:
            if isinstance(self._control, ServerControl):
                stack.callback(setattr, self._control.server, "guard", None)
                self._control.server.guard = self.lease.confirm
            else:
                self.lease.confirm()
            yield

    def _wake_weights(self) -> list[str]:
        with self._as_holder():
            return self._control.wake_weights()

    def _keeps_leases(self) -> bool:
        return bool(self._workers) and all(reply.get("leases") for reply in self._workers)

    def _must_name_adapter(self) -> bool:
        return self._control.lacks_adapter_name()

    def _ask(self, kind: type[Message], **fields: Any) -> list[Reply]:
        started = time.perf_counter()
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
        waited = time.perf_counter() - started  # an older worker does not tell its share of it
        self.busy_seconds += max((reply.get("seconds", waited) for reply in replies), default=0)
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
        self.reserve(None)
        self.start(0)

    def _must_name_adapter(self) -> bool:
        return False

    def readings(self) -> list[Reading]:
        replies = self._ask(messages.FinishMessage)
        found = [Reading._make(each) for reply in replies for each in reply["readings"]]
        if (now := self._control.status().version) != self._version:
            raise TransferError(
                f"It went from version {self._version} to {now} meanwhile. Verify it again."
            )
        return found

    def close(self) -> None:
        self._attachment.close()
        if self._checked is not None:
            self._ask(messages.DetachMessage)
