"""The state machine of one engine's update. Engines differ only in how they take each step."""

import dataclasses
import logging
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future, wait
from enum import Enum, auto
from typing import Any, TypeVar

from qexport.engines.base import EngineRoutes, Status
from qexport.engines.outgoing import OutgoingBucket
from qexport.errors import TransferError, UnsupportedError
from qexport.transport.deadline import in_background
from qexport.wire.adapter import SEND_WHOLE
from qexport.wire.plan import Plan

log = logging.getLogger(__name__)

T = TypeVar("T")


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
    engine, when the last has arrived. Calls that reach the engine go through `submit`.

    Attributes:
        found: What the engine last said of itself, or was last made to be.
        version: That of the open update, or the last one.
        took: The last version that it was given here.
        restarts: How often its version was seen to fall.
        mixed: An update from here may have left it with parts of two versions.
        stranded: An update from here may have left it paused.
    """

    def __init__(self, routes: EngineRoutes) -> None:
        self.routes, self.name = routes, routes.name
        self.state = State.IDLE
        self.found = Status()
        self.version = self.restarts = 0
        self.took: int | None = None
        self.catching_up = self.mixed = self.stranded = False
        self.notes: list[str] = []
        self.paused_seconds: float | None = None
        self._pauses = self._has_paused = self._has_answered = False
        self._paused_to_catch_up = False  # since its last update
        self._paused_at: float | None = None
        self._calls: list[tuple[float, Future[Any]]] = []
        self._look: Future[Status] | None = None
        self._lock = threading.RLock()

    def submit(self, call: Callable[[], T]) -> "Future[T]":
        """Run `call` on another thread, once the calls before it have ended."""

        unlisted = False

        def run(earlier: list[Future[Any]]) -> T:
            with self._lock:
                if unlisted:
                    raise CancelledError
            if not sys.is_finalizing():  # or their threads are gone
                wait(earlier)
            return call()

        with self._lock:
            self._calls = [each for each in self._calls if not each[1].done()]
            try:
                future = in_background(run, [future for _, future in self._calls])
                self._calls.append((time.monotonic(), future))
            except BaseException:  # Ctrl-C as the thread starts: the recovery would overtake it
                unlisted = True
                raise
            return future

    def busy_for(self) -> float | None:
        """The age of the oldest call that has not ended."""
        starts = [started for started, future in list(self._calls) if not future.done()]
        return time.monotonic() - starts[0] if starts else None

    def look(self, seconds: float) -> "Future[Status]":
        """Ask the engine for its status, unless it is being updated. Callers share a request."""

        def ask() -> Status:
            if self.state is State.IDLE:
                self.routes.deadline.restart(seconds)
                self._read_status()
            return self.found

        with self._lock:
            if self._look is None or self._look.done():
                self._look = self.submit(ask)
            return self._look

    @property
    def is_paused(self) -> bool:
        """By the open update."""
        return self._has_paused and self.state is not State.IDLE

    def begin(
        self,
        plan: Plan,
        version: int,
        *,
        staged: bool,
        hashed: bool,
        buffers: Sequence[int] | None = None,
        again: bool = False,
        catching_up: bool = False,
    ) -> None:
        """Check the engine, and pause nothing.

        Args:
            again: It fell behind in this update, and starts over.
            catching_up: The update is long over, so its caller pauses nothing.
        """
        routes, before = self.routes, self.found.version
        self.state, self.version, self.catching_up = State.IDLE, version, catching_up
        self._has_paused = self._has_answered = False
        routes.busy_seconds = 0.0
        routes.claim(version)
        self._read_status()  # only now can no other trainer change it
        self._has_answered, found = True, self.found
        if rank(found.version) > version and (catching_up or (again and found.version != before)):
            raise TransferError(f"It has been given a newer version than {version} meanwhile.")
        self.paused_seconds, self._paused_at = None, self._paused_at if again else None
        # Catching up may have ended the caller's own pause, or left one that it does not know of.
        unattended = catching_up or self._paused_to_catch_up
        unattended &= self.stranded or not found.halted
        self._pauses = routes.pausable and (routes.settings.pause or unattended)
        if plan.is_adapter and not routes.takes_adapters:
            raise UnsupportedError(
                "It takes no adapter from qexport. Only LocalEngine does, and vLLM with qexport's"
                f" plugin and --enable-lora. Use one of those, or {SEND_WHOLE}."
            )
        self.notes = routes.prepare(plan)
        routes.choose_staging(staged=staged or plan.is_adapter, hashed=hashed)
        self.notes = [*self.notes, *routes.reserve(buffers)]
        self.state = State.CHECKED

    def open(self, check: Callable[[], None] = lambda: None) -> None:
        """`check` raises if the update is to stop. It is called only where stopping is safe."""
        if self.state is State.CHECKED:
            if not self.routes.staged:
                self._pause(check)
                check()
            self.state = State.OPEN
            self.routes.start(self.version)

    def send(self, outgoing: OutgoingBucket) -> None:
        self.open()
        if not self.routes.staged:
            self.state = State.WRITTEN
        self.routes.load(outgoing)

    def commit(
        self,
        expected: str | None,
        check: Callable[[], None] = lambda: None,
        announce: Callable[[], None] = lambda: None,
    ) -> None:
        """`announce` is called before the engine can be seen to have the version."""
        routes = self.routes
        self.open(check)
        if self.state is State.OPEN:  # once it is written, the only safe way is on
            check()
            routes.verify(expected)
            check()
            self._pause(check)
            check()
        self.state = State.WRITTEN
        routes.finish()
        self.state = State.FINISHED
        if routes.settings.flush_cache:
            routes.flush()
        announce()
        self.took = self.version
        routes.set_version(self.version)
        self.state, self.found = State.RESUMING, Status(self.version)
        self.mixed = False
        if self._has_paused:
            routes.resume()
        if self._paused_at is not None:
            self.paused_seconds = time.perf_counter() - self._paused_at
        self._paused_to_catch_up &= self.catching_up
        self.state, self.stranded, self._paused_at = State.IDLE, False, None
        self.routes.release()

    def recover(self) -> str:
        """Let the engine serve if that is safe. Returns a sentence on how it is left."""
        old = self.found
        try:
            whole, resumed, failed = self._make_safe()
            self.mixed |= not whole
            if self._has_paused and not (old.halted and whole):
                self.stranded = not resumed
            if resumed:
                self._paused_at = None
            # qexport's plugin would have refused the cancel if anything else had happened to it.
            cancelled = self.state in (State.OPEN, State.WRITTEN) and not failed
            self.routes.release()  # a lease that was lost would refuse the question too
            answered = (cancelled and self.routes.keeps_host_copy) or self._tries_status()
            return self._outcome(old, whole, answered=answered)
        finally:
            self.state, self._has_paused = State.IDLE, False
            self.routes.release()

    def unfinished(self) -> str:
        """A sentence on an engine that has yet to answer a call."""
        old, state = called(self.found.version), self.state
        if state is State.RESUMING:
            return f"It holds version {self.version}, and has not answered the resume yet."
        if state in (State.WRITTEN, State.FINISHED):
            return (
                f"It has not answered yet, and may hold mixed weights, of {old} and version"
                f" {self.version}. If it is left paused, the next send repairs it."
            )
        if self.is_paused:
            return (
                f"Its weights are untouched, at {old}, and it has not answered yet. If it is left"
                " paused, the next send resumes it."
            )
        return f"Its weights are untouched, and it has not answered yet. It last had {old}."

    def _read_status(self) -> None:
        old, new = self.found, self.routes.status()
        if new.halted and new.version == 0 and old.version is None:  # as `plain.incomplete` has it
            new = dataclasses.replace(new, version=None)
        self.restarts += rank(new.version) < rank(old.version)
        # qexport's plugin always shows a pause. Another engine does if it has shown this one.
        was_halted = old.halted or (self.stranded and self.routes.keeps_host_copy)
        if new.version != old.version:  # a version is set only on whole weights
            self.mixed, self.stranded = False, self.stranded and new.version == self.took
        elif was_halted and not new.halted and self.state is State.IDLE:
            self.mixed = self.stranded = False
        self.found = new

    def _tries_status(self) -> bool:
        try:
            self._read_status()
        except Exception as error:  # noqa: BLE001  (the first failure is the one to report)
            log.debug("%s did not tell its version: %s", self.name, error)
            return False
        return True

    def _make_safe(self) -> tuple[bool, bool, bool]:
        """Whether this update left the weights whole, the engine was resumed, and a call failed."""
        state = self.state
        whole = state is not State.WRITTEN and state is not State.FINISHED
        if self.routes.lease.lost:
            return whole, False, True
        try:
            if state is State.OPEN or state is State.WRITTEN:
                whole = self.routes.cancel(maybe_written=not whole)
            resumes = whole and self._has_paused and not (self.found.halted or self.mixed)
            if resumes:
                self.routes.resume()
        except Exception as error:  # noqa: BLE001  (the first failure is the one to report)
            log.debug("%s failed again during recovery: %s", self.name, error)
            return whole, False, True
        return whole, resumes, False

    def _outcome(self, old: Status, whole: bool, *, answered: bool) -> str:
        """`answered`: it has told its version since the failure."""
        state, now, new = self.state, self.found, f"version {self.version}"
        has = called(now.version)
        says = f"It reports {has}{', and is paused' * now.halted}."
        if not answered:
            says = f"It does not say what it serves now, and last had {has}."
        if not self._has_answered:
            return f"This update left its weights untouched. {says}"
        labelled = state is State.FINISHED and now.version == self.version
        if self.routes.lease.lost or (now.version != old.version and not labelled):
            return f"It has restarted, or another trainer has it, so it was left alone. {says}"
        if state is State.RESUMING and not self.stranded:
            return f"It serves {new}."
        if state is State.RESUMING:
            return f"It holds {new} but may be paused; the next send resumes it."
        if state is State.FINISHED and self._has_paused:
            return f"It holds the weights of {new}, but is left paused; the next send repairs it."
        if self.mixed:
            mixed = f"It may hold mixed weights, of {has} and {'a later one' if whole else new}"
            if self._has_paused and not whole:
                return f"{mixed}, so it is left paused; the next send repairs it."
            if self.stranded:
                return f"{mixed}, so it stays paused until a send succeeds."
            return f"{mixed}: let it generate nothing until a send succeeds."
        if old.halted and now.halted:
            return f"It was not serving before, and stays paused until a send succeeds. {says}"
        if self.stranded or now.halted:
            return (
                f"Its weights are untouched, at {has}, but it may be paused; the next send"
                " resumes it."
            )
        if not answered:
            return f"This update left its weights untouched. {says}"
        return f"Its weights are untouched, and it keeps its old version. It serves {has}."

    def _pause(self, check: Callable[[], None]) -> None:
        if self._pauses and not self._has_paused:
            # Clients have waited already, whenever the workers were busy with this update.
            self._paused_at = self._paused_at or time.perf_counter() - self.routes.busy_seconds
            self._has_paused = True
            self._paused_to_catch_up |= self.catching_up
            with self.routes.deadline.checking(check):  # a drain may take minutes
                self.notes = [*self.notes, *(self.routes.pause() or ())]


def rank(version: int | None) -> int:
    """For ordering. The weights that an engine starts with come before every version."""
    return -1 if version is None else version


def called(version: int | None) -> str:
    return "the weights that it started with" if version is None else f"version {version}"
