"""A sender for any number of replicas. One that fails drops out, and the others go on."""

import logging
import threading
from collections.abc import Callable, Sequence
from types import TracebackType
from typing import NamedTuple, Self

from torch import Tensor

from qexport.engines.outgoing import OutgoingBucket, Transports
from qexport.engines.replica import EngineRoutes, Replica, State
from qexport.errors import InputError, QExportError, TransferError, UnsupportedError
from qexport.transport.base import BufferTransport
from qexport.transport.deadline import in_background
from qexport.wire.bucket import Bucket
from qexport.wire.plan import Plan
from qexport.wire.sender import Held, Receipt

log = logging.getLogger(__name__)

# Shares of the caller's timeout. A step gives up early enough to leave its engine safe, and to
# let the other replicas go on.
_STEP, _RECOVERY = 0.75, 0.2
_LONGEST_RECOVERY = 30.0


class Failure(NamedTuple):
    error: Exception
    outcome: str

    def __str__(self) -> str:
        kind = "" if isinstance(self.error, QExportError) else f"{type(self.error).__name__}: "
        return f"{kind}{str(self.error).rstrip('.')}. {self.outcome}"


class Connection:
    """What `connect` returns: a `Sender`, and a context manager that closes it.

    Attributes:
        committed: The replicas that took the last update.
        failed: The others, each with the cause and how it was left.
    """

    def __init__(
        self, engines: Sequence[EngineRoutes], transports: Transports, timeout: float
    ) -> None:
        self._timeout = timeout
        self.committed: list[str] = []
        self.failed: dict[str, Failure] = {}
        self._replicas = [Replica(engine) for engine in engines]
        self._active: list[Replica] = []
        self._transports = transports
        self._lock = threading.RLock()
        self._version = 0
        self._closed = False
        for replica in self._replicas:
            replica.engine.deadline.restart(timeout)
            try:
                replica.found = replica.engine.status()
            except QExportError as error:
                self.close()
                kind = UnsupportedError if isinstance(error, UnsupportedError) else TransferError
                raise kind(f"Cannot connect to {replica.engine.name}: {error}") from error
            except (LookupError, TypeError, AttributeError, ValueError) as error:
                self.close()
                raise UnsupportedError(
                    f"Cannot connect to {replica.engine.name}: another kind of server answers."
                ) from error

    @property
    def version(self) -> int | None:
        """The newest version that a replica is known to hold."""
        versions = [replica.found.version for replica in self._replicas]
        return max((each for each in versions if each is not None), default=None)

    @property
    def transports(self) -> dict[str, str | None]:
        """Each replica's transport, once an update has chosen it."""
        return {replica.engine.name: replica.engine.transport_name for replica in self._replicas}

    @property
    def engines(self) -> list[EngineRoutes]:
        return [replica.engine for replica in self._replicas]

    def versions(self) -> dict[str, int | None]:
        """Ask each replica which version it holds. During an update, the one that it began with."""
        with self._lock:
            for replica in () if self._active or self._closed else self._replicas:
                replica.engine.deadline.restart(self._timeout)
                replica.found = replica.engine.status()
            return {replica.engine.name: replica.found.version for replica in self._replicas}

    def limit_waits(self, seconds: float) -> None:
        self._timeout = seconds

    def begin(self, plan: Plan, version: int) -> Held:
        with self._lock:
            if self._closed:
                raise InputError("The connection is closed. Call `connect` again.")
            self._give_up()
            self._active, self._version = list(self._replicas), version
            self.committed, self.failed = [], {}
            self._step(lambda replica: replica.begin(plan, version))
            # An engine that is down may come back. One that cannot take the plan is a mistake.
            if self._refused():
                self._give_up()
            self._raise_if(not self._active)
            return Held(self.version)

    def allocate(self, nbytes: int) -> Tensor:
        engine = (self._active or self._replicas)[0].engine
        if isinstance(engine.transport, BufferTransport):
            return engine.transport.allocate(nbytes)
        return self._transports.allocate(nbytes, engine.device)

    def send(self, bucket: Bucket) -> None:
        with self._lock:
            self._check_open()
            outgoing = OutgoingBucket(bucket)
            self._step(lambda replica: replica.send(outgoing))
            self._raise_if(not self._active)

    def commit(self) -> Receipt:
        with self._lock:
            self._check_open()
            self._step(Replica.commit)
            done, self._active = self._active, []
            return self._conclude(done)

    def abort(self, error: BaseException) -> None:
        with self._lock:
            for note in self._give_up():
                error.add_note(note)

    def close(self) -> None:
        """Free the transports on both sides. An unfinished update is given up."""
        with self._lock:
            if self._closed:
                return
            self._closed = True
            self._give_up()
            self._all(self._replicas, self._close)
            self._transports.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Connection to {', '.join(self.transports)}>"

    def _conclude(self, done: list[Replica]) -> Receipt:
        self.committed = [replica.engine.name for replica in done]
        self._transports.release()
        self._raise_if(bool(self.failed))
        pauses = [each.paused_seconds for each in done if each.paused_seconds is not None]
        notes = dict.fromkeys(note for replica in done for note in replica.notes)
        return Receipt(paused_seconds=max(pauses, default=None), notes=tuple(notes))

    def _step(self, step: Callable[[Replica], None]) -> None:
        def attempt(replica: Replica) -> None:
            replica.engine.deadline.restart(_STEP * self._timeout)
            try:
                step(replica)
            except Exception as error:
                self.failed[replica.engine.name] = Failure(error, self._recover(replica))

        self._all(self._active, attempt)
        self._active = [each for each in self._active if each.engine.name not in self.failed]

    def _give_up(self) -> list[str]:
        active, self._active, notes = self._active, [], []

        def recover(replica: Replica) -> None:
            touched = replica.state is not State.CHECKED
            notes.append(f"{replica.engine.name}: {self._recover(replica)}")
            log.log(logging.WARNING if touched else logging.DEBUG, "Update given up. %s", notes[-1])

        self._all(active, recover)
        self._transports.release()
        return notes

    def _recover(self, replica: Replica) -> str:
        replica.engine.deadline.restart(min(_RECOVERY * self._timeout, _LONGEST_RECOVERY))
        return replica.recover()

    def _close(self, replica: Replica) -> None:
        replica.engine.deadline.restart(min(_RECOVERY * self._timeout, 5.0))
        try:
            replica.engine.close()
        except Exception as error:
            log.debug("Closing %s failed: %s", replica.engine.name, error)

    @staticmethod
    def _all(replicas: list[Replica], call: Callable[[Replica], None]) -> None:
        """Call for every replica at once. Their clocks bound the wait."""
        others = [in_background(call, replica) for replica in replicas[1:]]
        try:
            for replica in replicas[:1]:
                call(replica)
        finally:
            for future in others:
                future.result()

    def _check_open(self) -> None:
        if not self._active:
            raise TransferError("No update is open. Call `begin` first.")

    def _refused(self) -> bool:
        return any(isinstance(each.error, UnsupportedError) for each in self.failed.values())

    def _raise_if(self, condition: bool) -> None:
        if not condition:
            return
        self._transports.release()
        lines = [f"{name}: {failure}" for name, failure in self.failed.items()]
        if len(self._replicas) > 1:
            took = ", ".join(self.committed) or "no replica"
            lines.append(f"Version {self._version} was committed on {took}.")
        kind = UnsupportedError if self._refused() else TransferError
        raise kind("\n".join(lines)) from next(iter(self.failed.values())).error
