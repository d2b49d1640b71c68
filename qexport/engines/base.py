"""The steps of an update, which each engine takes by routes of its own."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

import torch

from qexport.engines.host_lease import HostLease
from qexport.engines.lease import UpdateLease
from qexport.engines.outgoing import OutgoingBucket, Transports
from qexport.engines.sampling import Sampler, SamplingRequest
from qexport.errors import UnsupportedError
from qexport.transport.base import Transport
from qexport.transport.deadline import Deadline
from qexport.wire.comparison import Reading
from qexport.wire.plan import Plan
from qexport.wire.sender import Held

InFlight = Literal["wait", "abort", "keep"]


@dataclass(frozen=True)
class Settings:
    """The options of `connect`, which describes them."""

    in_flight: InFlight = "wait"
    pause: bool = True
    flush_cache: bool = True
    transport: str = "auto"
    api_key: str | None = None
    address: str | None = None
    port: int = 0

    def __repr__(self) -> str:
        return f"<Settings: {self.transport} transport, in_flight={self.in_flight!r}>"


@dataclass(frozen=True, slots=True)
class Status:
    """An engine between updates.

    Attributes:
        halted: It is paused, asleep or half updated. Only a commit may set it going.
        host_copy: The version that it could apply patches to.
    """

    version: int | None = None
    halted: bool = False
    host_copy: Held = Held(None)  # noqa: RUF009  (a tuple)


class EngineReader(Protocol):
    """One comparison of an export with what an engine holds. It changes nothing there."""

    def begin(self, plan: Plan) -> None: ...
    def load(self, outgoing: OutgoingBucket) -> None: ...
    def readings(self) -> list[Reading]: ...
    def close(self) -> None: ...


class EngineRoutes(ABC):
    """One engine's protocol. Every wait draws on `deadline`.

    Attributes:
        name: For messages. It holds no secret.
        transport_name: The one in use, once `prepare` has chosen.
        transport: Where the engine reads buckets, unless they are sent to it.
        device: Where buckets are best encoded, unless the transport has memory of its own.
        staged: `load` only sets buckets aside and `finish` writes them, so the engine serves
            until then.
        keeps_host_copy: It can be asked to stage an update, and so takes deltas.
        takes_adapters: It has a way to load a LoRA adapter.
        pausable: False if the engine has no way to hold requests back.
        lease: The one that the last `claim` asked for.
        busy_seconds: How long qexport's requests have kept its workers from serving, in all.
    """

    name: str
    transport_name: str | None = None
    transport: Transport | None = None
    device = torch.device("cpu")
    staged = False
    keeps_host_copy = False
    takes_adapters = False
    pausable = True
    lease: UpdateLease = HostLease("")  # never claimed
    busy_seconds = 0.0

    def __init__(self, settings: Settings, transports: Transports, deadline: Deadline) -> None:
        self.settings, self.transports, self.deadline = settings, transports, deadline

    @abstractmethod
    def status(self) -> Status: ...

    def claim(self, version: int | None = None) -> None:
        """Take the lease on the engine's update. Raises if a trainer that is alive holds it."""
        self.release()
        self.lease = self.new_lease()
        self.lease.claim(version)

    def new_lease(self) -> UpdateLease:
        """Unless the engine keeps one, it binds the trainers of this host only."""
        return HostLease(self.name)

    def release(self) -> None:
        """Give the lease back, if this trainer holds it. It never raises."""
        self.lease.release()

    @abstractmethod
    def prepare(self, plan: Plan) -> list[str]:
        """Refuse a plan that the engine cannot serve, and set a transport up. Returns notes."""

    def choose_staging(self, *, staged: bool, hashed: bool) -> None:  # noqa: B027
        """For the next update of an engine that `keeps_host_copy`. Others have no choice."""

    def reserve(self, buffers: Sequence[int] | None) -> list[str]:
        """Take what the update will need, and raise now if it is not to be had. Returns notes.

        Args:
            buffers: The bytes of each buffer that its buckets use, if they are known.
        """
        if self.transport is not None and buffers:
            self.transport.reserve(buffers)
        return []

    @abstractmethod
    def pause(self) -> list[str] | None:
        """Return once no forward pass runs, with any notes for the report."""

    @abstractmethod
    def start(self, version: int) -> None:
        """Open the update, and close any that a failure left open. Changes no weight."""

    @abstractmethod
    def load(self, outgoing: OutgoingBucket) -> None:
        """Return once every worker is done with the bucket's memory."""

    def verify(self, expected: str | None) -> None:  # noqa: B027
        """Refuse a host copy that is incomplete, or lacks the hash `expected`."""

    @abstractmethod
    def finish(self) -> None: ...

    @abstractmethod
    def flush(self) -> None:
        """Drop whatever was computed with the old weights."""

    @abstractmethod
    def set_version(self, version: int) -> None: ...

    @abstractmethod
    def resume(self) -> None: ...

    @abstractmethod
    def cancel(self, maybe_written: bool) -> bool:
        """Give the update up. True if the old weights are certain to be whole, and to stay so."""

    @abstractmethod
    def close(self) -> None: ...

    def reader(self) -> EngineReader:
        """Raises unless the engine can be read as it is now."""
        raise UnsupportedError(
            "Its layers cannot be read: that takes qexport's plugin for vLLM. Call verify without"
            " an engine, and compare log-probs with qexport.find_mismatch."
        )

    def sampler(self, request: SamplingRequest) -> Sampler:
        raise cannot_sample(self.name)


def cannot_sample(name: str) -> UnsupportedError:
    return UnsupportedError(
        f"qexport samples from vLLM and SGLang servers, and {name} is neither."
        " Sample through the engine's own API."
    )
