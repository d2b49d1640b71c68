"""A worker's end of the protocol in `qexport.wire.messages`."""

import contextlib
import logging
import time
from collections.abc import Callable

import torch
from torch import Tensor

from qexport.errors import QExportError, TransferError, UnsupportedError
from qexport.transport import gpu_memory, pinned
from qexport.transport.base import Address, Reader, WorkerInfo
from qexport.transport.broadcast_reader import BroadcastReader
from qexport.transport.cuda_ipc import CudaIpcReader
from qexport.transport.direct import DirectReader
from qexport.transport.directory import DirectoryReader
from qexport.transport.process_group import gpu_uuid, nccl_version
from qexport.transport.room import NoRoomError
from qexport.transport.shared_memory import SharedMemoryReader
from qexport.wire import messages
from qexport.wire.bucket import Bucket, BucketLayout, aligned
from qexport.wire.digest import METHODS, check_digest
from qexport.wire.messages import BucketRef, LayoutRef, Message, Reply
from qexport.wire.patch import Patch
from qexport.wire.plan import Plan
from qexport.worker.checker import BucketChecker
from qexport.worker.diagnosis import Prober
from qexport.worker.kept_views import KeptViews
from qexport.worker.lease import LOST, WorkerLease
from qexport.worker.loader import Loader
from qexport.worker.shared_copy import open_folder
from qexport.worker.staged import StagedWeights

log = logging.getLogger(__name__)

READERS: dict[str, Callable[[Address, WorkerInfo], Reader]] = {
    "direct": DirectReader,
    "cuda-ipc": CudaIpcReader,
    "shared-memory": SharedMemoryReader,
    "directory": DirectoryReader,
    "broadcast": BroadcastReader,
}
_LARGEST_PROBE = 4096
_ROOM_TO_LOAD = 4  # times a bucket: a loader may hold earlier ones, and builds a layer from them
_MAKE_ROOM = (
    " Send with a smaller `bucket_size`, or start the engine with a lower --gpu-memory-utilization."
)

_Attempt = tuple[str | None, int | None]
"""A sender, and one of its updates."""


class UpdateHandler:
    """Checks what arrives, and touches the model only once a sound bucket or version is in hand.

    Each message goes to the method `_on_<op>`.

    Args:
        alone: It is its engine's only worker.

    Attributes:
        mixed: The model has been opened and not sealed.
    """

    def __init__(self, loader: Loader, worker: WorkerInfo, *, alone: bool = False) -> None:
        self.mixed = False
        self.loader, self.worker, self._alone = loader, worker, alone
        self._sender: str | None = None
        self._lease = WorkerLease(worker.rank)
        self._checker: BucketChecker | None = None
        self._layouts: dict[int, BucketLayout] = {}  # by their first tensor
        self._views, self._prober = KeptViews(), Prober(worker, READERS)
        self._reader: Reader | None = None
        self._staged: StagedWeights | None = None
        self._largest_bucket = 0
        self._update: int | None = None  # the open one
        self._newest = 0
        self._staged_by: _Attempt | None = None
        self._written_by: _Attempt | None = None

    def handle(self, text: str) -> Reply:
        """Errors are replies too, so that every worker answers every message."""
        started = time.perf_counter()
        try:
            reply = self._dispatch(messages.read_message(text))
        except QExportError as error:
            log.error("Weight update: %s", error)  # noqa: TRY400  (its message says it all)
            reply = Reply(error=str(error), refused=isinstance(error, UnsupportedError))
        except Exception as error:
            log.exception("Weight update failed.")
            advice = _MAKE_ROOM if isinstance(error, torch.OutOfMemoryError) else ""
            reply = Reply(error=f"{type(error).__name__}: {error}{advice}", refused=False)
        return reply | {"mixed": self.mixed, "seconds": time.perf_counter() - started}

    def close(self) -> None:
        reader, self._reader, self._update = self._reader, None, None
        self._views.clear()
        if reader is not None:
            reader.close()

    def _dispatch(self, message: Message) -> Reply:
        if message.op in ("claim", "renew", "release"):
            return self._lease.answer(message)
        if message.op not in ("status", "probe", "check") and message.sender != self._sender:
            raise TransferError(LOST)
        with self._lease.admitting(message):
            return getattr(self, f"_on_{message.op}")(message) or Reply()

    def _on_status(self, message: messages.StatusMessage) -> Reply:
        known, held = message.sender == self._sender, self._staged and self._staged.held
        return Reply(
            # Not knowing it sends a trainer that claims nothing to `check`, ahead of its pause.
            known=known and not self._lease.is_anothers(message.sender),
            leases=True,
            rank=self.worker.rank,
            verifies=True,
            layouts=True,
            adapters=True,
            probes=True,
            receives=True,
            attached=known and self._reader is not None,
            device=self.worker.device.type,
            nccl=nccl_version(self.worker.device),
            gpu=gpu_uuid(self.worker.device),
            hashes=list(METHODS),
            held=list(held) if held else None,
        )

    def _on_probe(self, message: messages.ProbeMessage) -> Reply:
        return Reply(environment=self._prober.answer(message))

    def _on_check(self, message: messages.CheckMessage) -> Reply:
        plan = Plan.from_json(message.plan)
        notes = self.loader.check(plan)
        if message.sender != self._sender:
            self.close()
            self._sender, self._newest = message.sender, 0
        if self._staged and self._checker and plan.is_adapter != self._checker.plan.is_adapter:
            self._staged.drop()  # loading that copy again would not bring its version back
        self._checker, self._layouts, self._update = BucketChecker(plan), {}, None
        self._largest_bucket = sum(aligned(spec.nbytes) for spec in plan.tensors)
        return Reply(notes=notes)

    def _on_attach(self, message: messages.AttachMessage) -> None:
        self.close()
        if message.transport not in READERS:
            raise TransferError(f"The engine has no transport {message.transport!r:.50}.")
        address = {**message.address, "seconds": message.seconds}
        with contextlib.nullcontext() if address.get("background") else self.worker.joining():
            self._reader = READERS[message.transport](address, self.worker)
            if message.probe is not None:
                try:
                    data = self._fetch(message.probe, _LARGEST_PROBE, message.seconds)
                    check_digest(data, message.probe.hash)
                except Exception:
                    self.close()
                    raise

    def _on_detach(self, message: messages.DetachMessage) -> None:
        self.close()

    def _on_reserve(self, message: messages.ReserveMessage) -> None:
        reader, device = self._attached(message.nbytes, self._largest_bucket), self.worker.device
        try:
            reader.reserve(message.nbytes)
            keeps = getattr(self.loader, "keeps_tensors", False)
            if device.type == "cuda" and keeps and not isinstance(reader, BroadcastReader):
                gpu_memory.empty(message.nbytes, device)  # torch's cache keeps it for `_take`
        except (NoRoomError, torch.OutOfMemoryError) as error:
            advice = _MAKE_ROOM * (device.type == "cuda")
            raise NoRoomError(
                f"{messages.NO_ROOM} a bucket of {message.nbytes:,} bytes: {error}{advice}"
            ) from None

    def _on_greet(self, message: messages.GreetMessage) -> None:
        self._attached().greet(message.seconds)

    def _on_receive(self, message: messages.ReceiveMessage) -> None:
        self._open_checker(message)
        reader = self._attached(message.nbytes, self._largest_bucket)
        reader.prefetch(message.handle, message.nbytes, message.seconds)

    def _on_poll(self, message: messages.PollMessage) -> Reply:
        return Reply(busy=self._attached().is_busy())

    def _on_start(self, message: Message) -> None:
        if message.update <= self._newest:
            raise TransferError("This update was given up.")
        self._update = self._newest = message.update
        self._release()
        self._open_checker(message).begin()

    def _on_stage(self, message: messages.StageMessage) -> None:
        self._on_start(message)
        if self._staged is None:
            folder = open_folder(message.sender, message.seconds, alone=self._alone)
            self._staged = StagedWeights(self.loader, folder, self.worker.device)
        plan = self._open_checker(message).plan
        self._staged.stage(plan, message.version, hashed=message.hashed)
        self._staged_by = _attempt(message)

    def _on_load(self, message: messages.LoadMessage) -> None:
        checker, sent = self._open_checker(message), message.bucket
        # On every worker, whether it writes the host copy or not: a broadcast needs them all.
        data = self._fetch(sent, self._largest_bucket, message.seconds)
        if not self._is_staged(message):
            self._write(checker, sent, data)
        elif sent.entries or sent.layout:
            check_digest(data, sent.hash)
            self._staged_for(message).put(self._bucket(checker.plan, sent, data))
        else:
            data = data.clone() if data.is_cpu else pinned.downloaded(data)
            check_digest(data, sent.hash)
            self._staged_for(message).put(Patch(data.numpy()))

    def _on_verify(self, message: messages.VerifyMessage) -> None:
        self._open_checker(message)
        self._release()
        self._staged_for(message).verify(message.hash)

    def _on_finish(self, message: messages.FinishMessage) -> None:
        checker = self._open_checker(message)
        self._release()
        if self._is_staged(message):
            staged = self._staged_for(message)
            staged.require_verified()
            self._written_by, self.mixed = _attempt(message), True
            staged.load()
            self.mixed = False
            return
        checker.require_all()
        self._update = None
        if self._written_by == _attempt(message):
            self.loader.seal()
            self.mixed = False

    def _on_keep(self, message: messages.KeepMessage) -> None:
        self._open_checker(message)
        self._staged_for(message).keep()
        self._update = self._staged_by = None

    def _on_cancel(self, message: Message) -> Reply:
        """A message of this update that is still on its way will be refused."""
        if self._is_staged(message):
            self._staged_for(message).roll_back()
        self._newest = max(self._newest, message.update)
        if self._update is not None and self._update <= message.update:
            self._update = None
            self._release()
        return Reply(written=self._written_by == _attempt(message))

    def _on_undo(self, message: messages.UndoMessage) -> None:
        self._on_cancel(message)
        self._staged_for(message).undo()

    def _on_restore(self, message: messages.RestoreMessage) -> None:
        staged = self._staged_for(message)
        if self._update is not None:
            raise TransferError("The update has not been undone.")
        if self._written_by == _attempt(message):
            self.mixed = True
            staged.restore()
            self._written_by, self.mixed = None, False

    def _open_checker(self, message: Message) -> BucketChecker:
        if self._checker is None or message.update != self._update:
            raise TransferError("This update was given up, or never started.")
        return self._checker

    def _is_staged(self, message: Message) -> bool:
        return self._staged_by == _attempt(message)

    def _staged_for(self, message: Message) -> StagedWeights:
        if self._staged is None or not self._is_staged(message):
            raise TransferError("This update is not staged, or is over.")
        return self._staged

    def _release(self) -> None:
        """The trainer's buffers go back once no worker maps them."""
        if self._reader is not None:
            self._reader.release()

    def _attached(self, nbytes: int = 0, limit: int = 0) -> Reader:
        if self._reader is None:
            raise TransferError("No transport is attached.")
        if nbytes > limit:
            raise TransferError(f"A bucket of {nbytes:,} bytes exceeds the whole plan.")
        return self._reader

    def _fetch(self, bucket: BucketRef, limit: int, seconds: float) -> Tensor:
        return self._attached(bucket.nbytes, limit).fetch(bucket.handle, bucket.nbytes, seconds)

    def _bucket(self, plan: Plan, sent: BucketRef, data: Tensor) -> Bucket:
        if sent.layout is None:
            return Bucket(data, sent.entries)
        if sent.entries:
            raise TransferError("The bucket has both a layout and entries.")
        return self._layout(plan, sent.layout).bucket(data)

    def _layout(self, plan: Plan, sent: LayoutRef) -> BucketLayout:
        layout = self._layouts.get(sent.first)
        if layout is None or len(layout.specs) != sent.count:
            layout = BucketLayout(plan.tensors[sent.first : sent.first + sent.count])
        if layout.key != sent.key or len(layout.specs) != sent.count:
            raise TransferError(
                f"The bucket is not laid out as the {sent.count} tensors from number {sent.first}"
                " on in the plan that the engine has. Connect again."
            )
        self._layouts[sent.first] = layout
        return layout

    def _write(self, checker: BucketChecker, sent: BucketRef, data: Tensor) -> None:
        """A bucket of an update that is not staged."""
        data, borrowed = self._take(data, sent.hash)
        layout = checker.check(self._bucket(checker.plan, sent, data))
        tensors = self._views.of(layout, data)
        on_gpu = self.worker.device.type == "cuda"
        try:
            if self._written_by != (self._sender, self._update):
                if self._staged is not None:
                    self._staged.drop()
                self._written_by, self.mixed = (self._sender, self._update), True
                self.loader.open()
            self.loader.load(tensors)
        finally:  # a loader may have queued its reads on any stream
            if borrowed and (data.is_cuda or (on_gpu and data.is_pinned())):
                torch.cuda.synchronize(self.worker.device if on_gpu else data.device)
        checker.add(layout)

    def _take(self, data: Tensor, expected: str) -> tuple[Tensor, bool]:
        """The checked bucket where the loader is to read it, and whether that is borrowed."""
        device, keeps = self.worker.device, getattr(self.loader, "keeps_tensors", False)
        borrowed = not isinstance(self._reader, BroadcastReader)
        # From the host, a loader would wait for the GPU once a tensor. But one of several workers
        # may read only its share of each.
        uploads = data.is_cpu and device.type == "cuda" and (keeps or self._alone)
        if uploads and gpu_memory.available(device) >= _ROOM_TO_LOAD * len(data):
            check_digest(data, expected)
            own = gpu_memory.empty(len(data), device)
            pinned.upload(data, own)
            return own, False
        if borrowed and keeps:
            # Before the hash, whose wait then frees the trainer's buffer too.
            own = torch.empty_like(data, device=data.device if data.is_cpu else device)
            data, borrowed = own.copy_(data), False
        check_digest(data, expected)
        return data, borrowed


def _attempt(message: Message) -> _Attempt:
    return message.sender, message.update
