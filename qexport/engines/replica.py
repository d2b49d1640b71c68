"""The state machine of one engine's update. Engines differ only in how they take each step."""

import logging
import time
from enum import Enum, auto

from qexport.engines.base import EngineRoutes, Status
from qexport.engines.outgoing import OutgoingBucket
from qexport.errors import UnsupportedError
from qexport.wire.adapter import SEND_WHOLE
from qexport.wire.plan import Plan

log = logging.getLogger(__name__)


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

    def __init__(self, routes: EngineRoutes) -> None:
        self.routes, self.name = routes, routes.name
        self.state = State.IDLE
        self.found = Status()
        self.notes: list[str] = []
        self.paused_seconds: float | None = None
        self._paused_at: float | None = None
        self._version = 0

    def begin(self, plan: Plan, version: int, *, staged: bool, hashed: bool) -> None:
        self.state, self._version = State.IDLE, version
        self._paused_at = self.paused_seconds = None
        self.routes.claim(version)
        self.found = self.routes.status()  # only now can no other trainer change it
        if plan.is_adapter and not self.routes.takes_adapters:
            raise UnsupportedError(
                "It takes no adapter from qexport. Only LocalEngine does, and vLLM with qexport's"
                f" plugin and --enable-lora. Use one of those, or {SEND_WHOLE}."
            )
        self.notes = self.routes.prepare(plan)
        self.routes.choose_staging(staged=staged or plan.is_adapter, hashed=hashed)
        self.state = State.CHECKED

    def send(self, outgoing: OutgoingBucket) -> None:
        self._open()
        if not self.routes.staged:
            self.state = State.WRITTEN
        self.routes.load(outgoing)

    def commit(self, expected: str | None) -> None:
        routes = self.routes
        self._open()
        routes.verify(expected)
        self._pause()
        self.state = State.WRITTEN
        routes.finish()
        self.state = State.FINISHED
        if routes.settings.flush_cache:
            routes.flush()
        routes.set_version(self._version)
        self.state = State.RESUMING
        if self._paused_at is not None:
            routes.resume()
            self.paused_seconds = time.perf_counter() - self._paused_at
        self.state, self.found = State.IDLE, Status(self._version)
        self._release()

    def recover(self) -> str:
        """Resume the old version if that is safe. Returns a sentence on how the engine is left."""
        try:
            return self._make_safe()
        finally:
            self._release()

    def _release(self) -> None:
        try:
            self.routes.release()
        except Exception as error:  # noqa: BLE001  (the lease then runs out)
            log.debug("%s did not take its lease back: %s", self.name, error)

    def _make_safe(self) -> str:
        state, self.state = self.state, State.IDLE
        if state is State.RESUMING:
            return f"It holds version {self._version} but may be paused; the next send resumes it."
        whole = state is not State.WRITTEN and state is not State.FINISHED
        try:
            if state is State.OPEN or state is State.WRITTEN:
                whole = self.routes.cancel(maybe_written=not whole)
            if whole and self._paused_at is not None and not self.found.halted:
                self.routes.resume()
        except Exception as error:  # noqa: BLE001  (the first failure is the one to report)
            log.debug("%s failed again during recovery: %s", self.name, error)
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
            if not self.routes.staged:
                self._pause()
            self.state = State.OPEN
            self.routes.start(self._version)

    def _pause(self) -> None:
        if self._paused_at is None and self.routes.settings.pause and self.routes.pausable:
            self._paused_at = time.perf_counter()
            self.routes.pause()
