"""A worker's end of qexport's own protocol: JSON messages in, JSON replies out.

A trainer `check`s its plan, `attach`es a transport, then for each update sends `start`, a `load`
for every bucket, and `finish` or `cancel`. It `detach`es when it is done.
"""

import json
import logging
from collections.abc import Callable
from typing import Annotated, Any, Literal, Protocol

import pydantic
import torch
from torch import Tensor

from qexport.errors import QExportError, TransferError, UnsupportedError
from qexport.transport.base import Handle, Reader, WorkerInfo
from qexport.transport.broadcast import BroadcastReader, nccl_version
from qexport.transport.cuda_ipc import CudaIpcReader
from qexport.transport.direct import DirectReader
from qexport.transport.files import DirectoryReader, SharedMemoryReader
from qexport.wire.bucket import Bucket, aligned
from qexport.wire.digest import check_digest
from qexport.wire.plan import Plan
from qexport.worker.receiver import Receiver

log = logging.getLogger(__name__)

PROTOCOL_VERSION = 1
READERS: dict[str, Callable[[Handle, WorkerInfo], Reader]] = {
    "direct": DirectReader,
    "cuda-ipc": CudaIpcReader,
    "shared-memory": SharedMemoryReader,
    "directory": DirectoryReader,
    "broadcast": BroadcastReader,
}
_LARGEST_PROBE = 4096
_MAKE_ROOM = (
    " Send with a smaller `bucket_size`, or start the engine with a lower --gpu-memory-utilization."
)

Reply = dict[str, Any]


class Loader(Protocol):
    """The engine's model, as an endpoint needs it."""

    def check(self, plan: Plan) -> list[str]:
        """Refuse a plan that the model cannot serve. Returns notes for the report."""

    def open(self) -> None:
        """Make the weights writable. From here until `seal` succeeds, the model must not run."""

    def load(self, tensors: list[tuple[str, Tensor]]) -> None:
        """Return once nothing reads the tensors."""

    def seal(self) -> None: ...


class BucketRef(pydantic.BaseModel, strict=True):
    ticket: dict[str, Any]
    nbytes: Annotated[int, pydantic.Field(ge=0)]
    hash: str
    entries: list[Any] = []


class Message(pydantic.BaseModel, strict=True):
    """`sender` names a connection, and `update` one attempt of its."""

    op: Literal[
        "status", "check", "attach", "start", "load", "finish", "cancel", "detach",
        "stage", "verify", "keep", "undo", "restore",  # for a `StagingEndpoint`
    ]  # fmt: skip
    sender: str
    seconds: Annotated[float, pydantic.Field(gt=0, allow_inf_nan=False)]
    update: int = 0
    plan: str | None = None
    transport: str = ""
    address: dict[str, Any] = {}
    shipment: BucketRef | None = None
    version: int | None = None
    hashed: bool = False
    hash: str | None = None


class UpdateHandler:
    """Checks what arrives, and touches the model only once a sound bucket is in hand.

    Attributes:
        mixed: The model has been opened and not sealed.
    """

    def __init__(self, loader: Loader, worker: WorkerInfo) -> None:
        self.mixed = False
        self._loader, self._worker = loader, worker
        self._sender: str | None = None
        self._receiver: Receiver | None = None
        self._reader: Reader | None = None
        self._limit = 0
        self._update: int | None = None
        self._newest = 0
        self._written_by: tuple[str | None, int | None] | None = None

    def handle(self, text: str) -> Reply:
        """Errors are replies too, so that every worker answers every message."""
        try:
            message = _parse(text)
            if message.op not in ("status", "check") and message.sender != self._sender:
                raise TransferError("The engine restarted, or another trainer took it over.")
            reply = getattr(self, f"_{message.op}")(message) or {}
        except Exception as error:
            foreign = not isinstance(error, QExportError)
            log.error("Weight update: %s", error, exc_info=foreign)
            reply = {
                "error": f"{type(error).__name__}: {error}" if foreign else str(error),
                "refused": isinstance(error, UnsupportedError),
            }
            if isinstance(error, torch.OutOfMemoryError):
                reply["error"] += _MAKE_ROOM
        return {**reply, "mixed": self.mixed}

    def close(self) -> None:
        reader, self._reader, self._update = self._reader, None, None
        if reader is not None:
            reader.close()

    def _status(self, message: Message) -> Reply:
        known = message.sender == self._sender
        return {
            "known": known,
            "attached": known and self._reader is not None,
            "device": self._worker.device.type,
            "nccl": nccl_version(self._worker.device),
        }

    def _check(self, message: Message) -> Reply:
        plan = Plan.from_json(message.plan or "")
        notes = self._loader.check(plan)
        if message.sender != self._sender:
            self.close()
            self._sender, self._newest = message.sender, 0
        self._receiver, self._update = Receiver(plan, self._write), None
        self._limit = sum(aligned(spec.nbytes) for spec in plan.tensors)
        return {"notes": notes}

    def _attach(self, message: Message) -> None:
        """Without a shipment to prove it by, a transport is taken on trust."""
        self.close()
        if message.transport not in READERS:
            raise TransferError(f"The engine has no transport {message.transport!r:.50}.")
        address = {**message.address, "seconds": message.seconds}
        with self._worker.joining():
            self._reader = READERS[message.transport](address, self._worker)
            if message.shipment is not None:
                try:
                    self._fetch(message, _LARGEST_PROBE)
                except Exception:
                    self.close()
                    raise

    def _start(self, message: Message) -> None:
        if message.update <= self._newest:
            raise TransferError("This update was given up.")
        assert self._receiver is not None
        self._receiver.begin()
        self._update = self._newest = message.update

    def _load(self, message: Message) -> None:
        receiver = self._current(message)
        data = self._fetch(message, self._limit)
        assert message.shipment is not None
        receiver.send(Bucket(data, message.shipment.entries))

    def _finish(self, message: Message) -> None:
        self._current(message).commit()
        self._update = None
        if self._written_by == (message.sender, message.update):
            self._loader.seal()
            self.mixed = False

    def _cancel(self, message: Message) -> Reply:
        """A message of this update that is still on its way will be refused."""
        self._newest = max(self._newest, message.update)
        if self._update is not None and self._update <= message.update:
            self._update = None
        return {"written": self._written_by == (message.sender, message.update)}

    def _detach(self, message: Message) -> None:
        self.close()

    def _current(self, message: Message) -> Receiver:
        if self._receiver is None or message.update != self._update:
            raise TransferError("This update was given up, or never started.")
        return self._receiver

    def _fetch(self, message: Message, limit: int) -> Tensor:
        shipment = message.shipment
        if self._reader is None or shipment is None:
            raise TransferError("No transport is attached, or the message names no bucket.")
        if shipment.nbytes > limit:
            raise TransferError(f"A bucket of {shipment.nbytes:,} bytes exceeds the whole plan.")
        data = self._reader.fetch(shipment.ticket, shipment.nbytes, message.seconds)
        check_digest(data, shipment.hash)
        return data

    def _write(self, tensors: list[tuple[str, Tensor]]) -> None:
        if self._written_by != (self._sender, self._update):
            self._written_by, self.mixed = (self._sender, self._update), True
            self._loader.open()
        self._loader.load(tensors)


def _parse(text: str) -> Message:
    try:
        fields = json.loads(text)
    except (TypeError, ValueError, RecursionError):
        raise TransferError("The message is not JSON.") from None
    version = fields.get("protocol") if isinstance(fields, dict) else None
    if version != PROTOCOL_VERSION:
        raise UnsupportedError(
            f"The trainer speaks protocol {version!r:.20} and the engine {PROTOCOL_VERSION}."
            " Install the same qexport release on both sides."
        )
    try:
        return Message.model_validate(fields)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise TransferError(f"The message is malformed at {place}: {first['msg']}.") from None
