"""The state machine of one engine's update. Engines differ only in how they take each step."""

import logging
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal

import torch

from qexport.engines.outgoing import OutgoingBucket, Transports
from qexport.transport.base import Transport
from qexport.transport.deadline import Deadline
from qexport.wire.plan import Plan

log = logging.getLogger(__name__)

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
    """

    version: int | None = None
    halted: bool = False


class EngineRoutes(ABC):
    """The steps of an update, in one engine's protocol. Every wait draws on `deadline`.

    Attributes:
        name: For messages. It holds no secret.
        transport: The one in use, once `prepare` has chosen.
        transport: Where the engine reads buckets, unless they are sent to it.
        device: Where buckets are best encoded, unless the medium has memory of its own.
        staged: `load` only sets buckets aside and `finish` writes them, so the engine serves
            until then.
        pausable: False if the engine has no way to hold requests back.
    """

    name: str
    transport_name: str | None = None
    transport: Transport | None = None
    device = torch.device("cpu")
    staged = False
    pausable = True

    def __init__(self, settings: Settings, transports: Transports, deadline: Deadline) -> None:
        self.settings, self.transports, self.deadline = settings, transports, deadline

    @abstractmethod
    def status(self) -> Status: ...

    @abstractmethod
    def prepare(self, plan: Plan) -> list[str]:
        """Refuse a plan that the engine cannot serve, and set a transport up. Returns notes."""

    @abstractmethod
    def pause(self) -> None:
        """Return once no forward pass runs."""

    @abstractmethod
    def start(self, version: int) -> None:
        """Open the update, and close any that a failure left open. Changes no weight."""

    @abstractmethod
    def load(self, outgoing: OutgoingBucket) -> None:
        """Return once every worker is done with the bucket's memory."""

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


class State(Enum):
    """The furthest that the engine may have got. It is set before the step is asked for."""

    IDLE = auto()
    CHECKED = auto()
    OPEN = auto()
    WRITTEN = auto()
    FINISHED = auto()
    RESUMING = auto()


class Replica:
    """Takes one engine through updates, and leaves it safe when one fails.

    The engine is paused at the last moment: when the first bucket is ready, or for a staged
    engine, when the last has arrived.
    """

    def __init__(self, engine: EngineRoutes) -> None:
        self.engine = engine
        self.state = State.IDLE
        self.found = Status()
        self.notes: list[str] = []
        self.paused_seconds: float | None = None
        self._paused_at: float | None = None
        self._version = 0

    def begin(self, plan: Plan, version: int) -> None:
        self.state, self._version = State.IDLE, version
        self._paused_at = self.paused_seconds = None
        self.found = self.engine.status()
        self.notes = self.engine.prepare(plan)
        self.state = State.CHECKED

    def send(self, outgoing: OutgoingBucket) -> None:
        self._open()
        if not self.engine.staged:
            self.state = State.WRITTEN
        self.engine.load(outgoing)

    def commit(self) -> None:
        engine = self.engine
        self._open()
        self._pause()
        self.state = State.WRITTEN
        engine.finish()
        self.state = State.FINISHED
        if engine.settings.flush_cache:
            engine.flush()
        engine.set_version(self._version)
        self.state = State.RESUMING
        if self._paused_at is not None:
            engine.resume()
            self.paused_seconds = time.perf_counter() - self._paused_at
        self.state, self.found = State.IDLE, Status(self._version)

    def recover(self) -> str:
        """Resume the old version if that is safe. Returns a sentence on how the engine is left."""
        state, self.state = self.state, State.IDLE
        if state is State.RESUMING:
            return f"It holds version {self._version} but may be paused; the next send resumes it."
        whole = state is not State.WRITTEN and state is not State.FINISHED
        try:
            if state is State.OPEN or state is State.WRITTEN:
                whole = self.engine.cancel(maybe_written=not whole)
            if whole and self._paused_at is not None and not self.found.halted:
                self.engine.resume()
        except Exception as error:
            log.debug("%s failed again during recovery: %s", self.engine.name, error)
            if whole:
                return "Its weights are untouched but it may be paused; the next send resumes it."
        if whole and self.found.halted:
            return "It was not serving before, and stays paused until a send succeeds."
        if whole:
            return "Its weights are untouched, and it keeps its old version."
        if self._paused_at is None:
            return "It may hold mixed weights: let it generate nothing until a send succeeds."
        return "It may hold mixed weights, so it is left paused; the next send repairs it."

    def _open(self) -> None:
        if self.state is State.CHECKED:
            if not self.engine.staged:
                self._pause()
            self.state = State.OPEN
            self.engine.start(self._version)

    def _pause(self) -> None:
        if self._paused_at is None and self.engine.settings.pause and self.engine.pausable:
            self._paused_at = time.perf_counter()
            self.engine.pause()
