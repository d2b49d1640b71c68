"""Protocol 1: what a trainer says to each of an engine's workers, and the reply. All is JSON.

A trainer sends `check` and `attach` once, and `detach` when it is done. In between, an update is:

- `start`, a `load` for every bucket, and `finish`, all while the engine is paused; or
- `stage`, a `load` for every bucket or patch, and `verify`, while the engine serves. Then, paused,
  `finish`, and `keep` once every worker has loaded. If one has not, `undo` and then `restore` put
  the last version back.

`cancel` gives either kind up. `status` and `probe` may come at any time.

Where `status` has `leases`, an update lies between a `claim` and a `release`, with a `renew` every
second, and its messages carry the token that the claim got as their `lease`.

A worker whose `status` has `receives` need not wait for the network while its engine serves. It
answers these at once and goes on on another thread, about which `poll` asks: an `attach` whose
address has `background`, `greet`, and a `receive` ahead of each `load`. It takes `reserve` too.

The plan in `check` holds the layout of every bucket, so a `load` only says which run of the plan's
tensors it has. To a worker whose `status` lacks `layouts`, it lists them as `entries`.

A comparison is `check`, `attach`, `start`, a `load` for every bucket, `finish` and `detach`. They
go to a handler of their own, which writes nothing and leaves the worker to its trainer.
"""

import datetime
from typing import Annotated, Any, Literal, TypedDict

import pydantic
from pydantic import Field

from qexport.errors import TransferError, UnsupportedError
from qexport.wire.versioned import OtherVersionError, UnreadableError, read_versioned

PROTOCOL_VERSION = 1
NO_ROOM = "It has no room to receive"
"""In the error with which a worker refuses `reserve`."""


def _on_wire(name: str) -> Any:
    return Field(validation_alias=name, serialization_alias=name)


class LayoutRef(pydantic.BaseModel, strict=True, frozen=True):
    """`count` tensors of the plan from `first` on, and the key of their `BucketLayout`."""

    first: Annotated[int, Field(ge=0)]
    count: Annotated[int, Field(gt=0)]
    key: str


class BucketRef(pydantic.BaseModel, strict=True, populate_by_name=True):
    """Where a transport has a bucket's bytes. A patch has neither `entries` nor a `layout`."""

    handle: Annotated[dict[str, Any], _on_wire("ticket")]
    nbytes: Annotated[int, Field(ge=0)]
    hash: str
    entries: list[Any] = []
    layout: LayoutRef | None = None


class Holder(pydantic.BaseModel, strict=True, frozen=True):
    """A trainer in an update.

    Attributes:
        since: Seconds from the epoch, by its own clock. No other host's is compared with it.
        term: The seconds for which it may be silent.
    """

    host: Annotated[str, Field(max_length=255)]
    pid: int
    version: int | None
    since: Annotated[float, Field(ge=0, lt=2**36)]
    term: Annotated[float, Field(gt=0, le=60)]

    def __str__(self) -> str:
        since = datetime.datetime.fromtimestamp(self.since, datetime.UTC)
        what = "" if self.version is None else f"version {self.version}, "
        return f"Process {self.pid} on {self.host!r} ({what}since {since:%Y-%m-%d %H:%M:%S} UTC)"


class Message(pydantic.BaseModel, strict=True, populate_by_name=True):
    """`sender` names a connection, and `update` one attempt of its. `seconds` is the deadline."""

    protocol: int = PROTOCOL_VERSION
    op: str
    sender: str
    update: int = 0
    seconds: Annotated[float, Field(gt=0, allow_inf_nan=False)]
    lease: int | None = None

    def to_json(self) -> str:
        unset: dict[str, Any] = {
            name: {"layout"} for name, it in self if isinstance(it, BucketRef) and not it.layout
        }
        if self.lease is None:
            unset["lease"] = True
        return self.model_dump_json(by_alias=True, exclude=unset)


class StatusMessage(Message):
    op: Literal["status"] = "status"


class ClaimMessage(Message):
    """`rank` is that of the worker who decides."""

    op: Literal["claim"] = "claim"
    holder: Holder
    rank: int = 0


class RenewMessage(Message):
    op: Literal["renew"] = "renew"


class ReleaseMessage(Message):
    op: Literal["release"] = "release"


class CheckMessage(Message):
    """Makes `sender` the worker's trainer, unless `plan`, which is JSON, is refused."""

    op: Literal["check"] = "check"
    plan: str


class AttachMessage(Message):
    """`probe` is random bytes to read through the transport. Without, it is taken on trust."""

    op: Literal["attach"] = "attach"
    transport: str
    address: dict[str, Any] = {}
    probe: Annotated[BucketRef | None, _on_wire("shipment")] = None


class ProbeMessage(Message):
    """From any sender: read `probe`, if any, through `transport`, and describe the worker."""

    op: Literal["probe"] = "probe"
    transport: str = ""
    address: dict[str, Any] = {}
    probe: BucketRef | None = None


class ReserveMessage(Message):
    """Refuse now if there would be no room for a bucket of `nbytes`."""

    op: Literal["reserve"] = "reserve"
    nbytes: Annotated[int, Field(ge=0)]


class GreetMessage(Message):
    op: Literal["greet"] = "greet"


class ReceiveMessage(Message):
    op: Literal["receive"] = "receive"
    handle: dict[str, Any] = {}
    nbytes: Annotated[int, Field(ge=0)]


class PollMessage(Message):
    op: Literal["poll"] = "poll"


class StartMessage(Message):
    op: Literal["start"] = "start"


class StageMessage(Message):
    """`hashed`: the update is a delta, or may become the base of one."""

    op: Literal["stage"] = "stage"
    version: int
    hashed: bool = False


class LoadMessage(Message):
    op: Literal["load"] = "load"
    bucket: Annotated[BucketRef, _on_wire("shipment")]


class VerifyMessage(Message):
    op: Literal["verify"] = "verify"
    hash: str | None = None


class FinishMessage(Message):
    op: Literal["finish"] = "finish"


class KeepMessage(Message):
    op: Literal["keep"] = "keep"


class CancelMessage(Message):
    op: Literal["cancel"] = "cancel"


class UndoMessage(Message):
    op: Literal["undo"] = "undo"


class RestoreMessage(Message):
    op: Literal["restore"] = "restore"


class DetachMessage(Message):
    op: Literal["detach"] = "detach"


class LeaseState(TypedDict):
    """Attributes:
    token: `None` unless the sender holds the lease.
    holder: Who does, in words.
    beats: It grows whenever a holder is heard.
    """

    token: int | None
    holder: str
    beats: int


class Reply(TypedDict, total=False):
    """Plain data, since it passes through the engine's own RPC.

    Attributes:
        mixed: The model holds part of an update.
        refused: `error` is an `UnsupportedError`.
        known: To `status`: this sender is the worker's trainer.
        held: To `status`: the version and hash of the host copy, from the worker that writes it.
        verifies: To `status`: the worker also takes these messages for a comparison.
        layouts: To `status`: a `load` may have a `layout` in place of `entries`.
        adapters: To `status`: a `check` may have the plan of an adapter.
        probes: To `status`: the worker answers `probe`, with its `environment`.
        receives: To `status`: the worker takes `reserve`, `greet`, `receive` and `poll`.
        busy: To `poll`: its other thread is still at work.
        seconds: How long the message kept the worker from serving.
        gpu: To `status`: the UUID of the worker's GPU.
        hashes: To `status`: the methods by which it can check a bucket.
        leases: To `status`: the worker takes `claim`, which may name its `rank`.
        lease: To `claim`, from the worker that decides, and to `renew` and `release`.
        notes: To `check`.
        readings: To the `finish` of a comparison: `qexport.wire.comparison.Reading`s, as lists.
        written: To `cancel`: the update had reached the model.
    """

    mixed: bool
    error: str
    refused: bool
    known: bool
    attached: bool
    device: str
    nccl: str | None
    held: list[Any] | None
    verifies: bool
    layouts: bool
    adapters: bool
    probes: bool
    receives: bool
    busy: bool
    seconds: float
    environment: dict[str, Any]
    gpu: str | None
    hashes: list[str]
    leases: bool
    rank: int
    lease: LeaseState
    notes: list[str]
    readings: list[list[Any]]
    written: bool


_BY_OP = {kind.model_fields["op"].default: kind for kind in Message.__subclasses__()}


def read_message(text: str) -> Message:
    try:
        return read_versioned(text, _validate, PROTOCOL_VERSION, key="protocol")
    except OtherVersionError as error:
        raise UnsupportedError(
            f"The trainer's message {error}. Install the same qexport release on both sides."
        ) from None
    except UnreadableError as error:
        raise TransferError(f"The message {error}.") from None


def _validate(fields: dict[str, Any]) -> Message:
    op = fields.get("op")
    if not isinstance(op, str) or op not in _BY_OP:
        raise UnreadableError(f"is malformed at op: there is no {op!r:.50}")
    return _BY_OP[op].model_validate(fields)
