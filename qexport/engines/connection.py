"""A sender for any number of replicas. One that fails drops out, and the others go on."""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from types import TracebackType
from typing import NamedTuple, Self

import torch
from torch import Tensor

from qexport.engines.base import EngineReader, EngineRoutes
from qexport.engines.distribution import Sampling
from qexport.engines.outgoing import OutgoingBucket, Transports
from qexport.engines.replica import Replica, State
from qexport.engines.sampling import Answer, SamplingRequest, complete_in_turn
from qexport.engines.tracebacks import drop_frames
from qexport.errors import InputError, QExportError, TransferError, UnsupportedError
from qexport.transport.base import BufferTransport
from qexport.transport.cuda_ipc import CudaIpc
from qexport.transport.deadline import in_background
from qexport.wire.bucket import Bucket
from qexport.wire.comparison import Readings
from qexport.wire.patch import Patch
from qexport.wire.plan import Plan
from qexport.wire.sender import Held, Receipt
from qexport.wire.target import Replay, Target, why_no_patches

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


class Connection(Target):
    """What `connect` returns: a `Sender`, and a context manager that closes it.

    Replicas that lack a delta's base get the whole version once the others serve it.

    Attributes:
        committed: The replicas that took the last update.
        failed: The others, each with the cause and how it was left.
    """

    def __init__(
        self,
        engines: Sequence[EngineRoutes],
        transports: Transports,
        timeout: float,
        *,
        staged: bool = False,
    ) -> None:
        self.committed: list[str] = []
        self.failed: dict[str, Failure] = {}
        self._replicas = [Replica(routes) for routes in engines]
        self._active: list[Replica] = []
        self._behind: list[Replica] = []
        self._transports, self._timeout, self._staged = transports, timeout, staged
        self._lock, self._given_up = threading.RLock(), threading.Event()
        self._version = 0
        try:
            for replica in self._replicas:
                self._first_contact(replica)
        except QExportError:
            self.close()
            raise

    @property
    def version(self) -> int | None:
        """The newest version that a replica is known to hold."""
        versions = [replica.found.version for replica in self._replicas]
        return max((each for each in versions if each is not None), default=None)

    @property
    def transports(self) -> dict[str, str | None]:
        """Each replica's transport, once an update has chosen it."""
        return {replica.name: replica.routes.transport_name for replica in self._replicas}

    def versions(self) -> dict[str, int | None]:
        """Ask each replica which version it holds. During an update, the one that it began with."""
        with self._lock:
            if not self._active and not self.closed:
                for replica in self._replicas:
                    replica.routes.deadline.restart(self._timeout)
                    replica.found = replica.routes.status()
            return {replica.name: replica.found.version for replica in self._replicas}

    def complete(
        self, prompts: list[list[int]], request: SamplingRequest
    ) -> tuple[list[Answer], Sampling]:
        samplers = [replica.routes.sampler(request) for replica in self._replicas]
        return complete_in_turn(samplers, prompts, request)

    @contextlib.contextmanager
    def comparing(
        self, plan: Plan, timeout: float, readings: Readings
    ) -> Iterator[Callable[[Bucket], None]]:
        readers: dict[str, EngineReader] = {}

        def on_each(step: Callable[[Replica], object]) -> None:
            def attempt(replica: Replica) -> None:
                replica.routes.deadline.restart(_STEP * timeout)
                try:
                    step(replica)
                except QExportError as error:
                    refused = isinstance(error, UnsupportedError)
                    kind = UnsupportedError if refused else TransferError
                    raise kind(f"Cannot verify {replica.name}: {error}") from error

            _at_once(self._replicas, attempt)

        def show(bucket: Bucket) -> None:
            outgoing = OutgoingBucket(bucket)
            on_each(lambda replica: readers[replica.name].load(outgoing))

        with self._lock:
            if self.closed or self._active:
                state = "is closed. Call `connect` again" if self.closed else "has an update open"
                raise InputError(f"The connection {state}.")
            try:
                on_each(lambda replica: readers.update({replica.name: replica.routes.reader()}))
                on_each(lambda replica: readers[replica.name].begin(plan))
                yield show
                readings |= {replica.name: [] for replica in self._replicas}
                on_each(lambda it: readings[it.name].extend(readers[it.name].readings()))
            finally:
                begun = [replica for replica in self._replicas if replica.name in readers]
                _at_once(begun, lambda replica: self._close(replica, readers[replica.name]))
                self._transports.release()

    def limit_waits(self, seconds: float) -> None:
        self._timeout = seconds

    def why_no_deltas(self) -> str | None:
        plain = [each.name for each in self._replicas if not each.routes.keeps_host_copy]
        return f"{plain[0]} does not run qexport's plugin, so it takes no deltas" if plain else None

    def reads_from_gpu(self) -> bool:
        return all(each.routes.device.type == "cuda" for each in self._active or self._replicas)

    def allocate(self, nbytes: int) -> Tensor:
        # On the GPU if any replica reads from there: the others take a copy on their way.
        routes = min((each.routes for each in self._active or self._replicas), key=_distance)
        if isinstance(routes.transport, BufferTransport):
            return routes.transport.allocate(nbytes)
        return self._transports.allocate(nbytes, routes.device)

    def begin_update(self, plan: Plan, version: int, base: Held | None) -> str | None:
        with self._lock:
            if self.closed:
                raise InputError("The connection is closed. Call `connect` again.")
            self._give_up()
            self._given_up.clear()
            self._active, self._behind, self._version = list(self._replicas), [], version
            self.committed, self.failed = [], {}
            delta = base is not None
            staged = delta or self._staged
            self._step(lambda replica: replica.begin(plan, version, staged=staged, hashed=delta))
            # An engine that is down may come back. One that cannot take the plan is a mistake.
            if self._refused():
                self._give_up()
            if not self._active:
                raise self._error()
            return None if base is None else self._set_aside_those_without(base)

    def send(self, bucket: Bucket) -> None:
        with self._lock:
            self._check_open()
            self._send_to_active(bucket)
            if not self._active:
                raise self._error()

    def send_patch(self, patch: Patch) -> None:
        self.send(Bucket(torch.from_numpy(patch.data), []))  # as protocol 1 carries it

    def commit_update(self, expected: str | None = None, replay: Replay | None = None) -> Receipt:
        with self._lock:
            self._check_open()
            done = self._commit_active(expected)
            if self._behind:
                assert replay is not None
                self._active, self._behind = self._behind, []
                for bucket in replay():
                    if self._given_up.is_set():
                        raise TransferError("This update was given up.")
                    self._send_to_active(bucket)
                done += self._commit_active(expected)
            if self.failed:
                raise self._error()
            self._transports.release()
            pauses = [each.paused_seconds for each in done if each.paused_seconds is not None]
            notes = dict.fromkeys(note for replica in done for note in replica.notes)
            return Receipt(paused_seconds=max(pauses, default=None), notes=tuple(notes))

    def abort(self, error: BaseException) -> None:
        self._given_up.set()  # before the lock, which a commit holds while replicas catch up
        with self._lock:
            if self._active and self.committed:
                error.add_note(f"Version {self._version} is on {', '.join(self.committed)}.")
            for note in self._give_up():
                error.add_note(note)
            if any(isinstance(each.routes.transport, CudaIpc) for each in self._replicas):
                for each in (error, *(failure.error for failure in self.failed.values())):
                    drop_frames(each)

    def close(self) -> None:
        """Free the transports on both sides. An unfinished update is given up."""
        with self._lock:
            if self.closed:
                return
            self.closed = True
            self._give_up()
            _at_once(self._replicas, self._close)
            self._transports.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Connection to {', '.join(self.transports)}>"

    def _first_contact(self, replica: Replica) -> None:
        routes = replica.routes
        routes.deadline.restart(self._timeout)
        try:
            replica.found = routes.status()
        except QExportError as error:
            kind = UnsupportedError if isinstance(error, UnsupportedError) else TransferError
            raise kind(f"Cannot connect to {routes.name}: {error}") from error
        except (LookupError, TypeError, AttributeError, ValueError) as error:
            raise UnsupportedError(
                f"Cannot connect to {routes.name}: another kind of server answers."
            ) from error
        if self._staged and not (routes.staged or routes.keeps_host_copy):
            raise UnsupportedError(
                f"{routes.name} cannot stage updates: that takes qexport's plugin for vLLM."
                " Connect without staged=True."
            )

    def _set_aside_those_without(self, base: Held) -> str | None:
        """If no replica has the base, all stay, and the reason is returned."""
        reasons = {each: why_no_patches(each.found.host_copy, base) for each in self._active}
        if all(reasons.values()):
            return reasons[self._active[0]]
        self._active = [each for each, reason in reasons.items() if not reason]
        self._behind = [each for each, reason in reasons.items() if reason]
        for each in self._behind:
            each.notes = [f"Sent in full to {each.name}: {reasons[each]}.", *each.notes]
        return None

    def _send_to_active(self, bucket: Bucket) -> None:
        outgoing = OutgoingBucket(bucket)
        self._step(lambda replica: replica.send(outgoing))

    def _commit_active(self, expected: str | None) -> list[Replica]:
        """Returns the replicas that committed."""
        self._step(lambda replica: replica.commit(expected))
        done, self._active = self._active, []
        self.committed = [*self.committed, *(replica.name for replica in done)]
        return done

    def _step(self, step: Callable[[Replica], None]) -> None:
        def attempt(replica: Replica) -> None:
            replica.routes.deadline.restart(_STEP * self._timeout)
            try:
                step(replica)
            except Exception as error:  # noqa: BLE001  (raised once the others have gone on)
                self.failed[replica.name] = Failure(error, self._recover(replica))

        _at_once(self._active, attempt)
        self._active = [each for each in self._active if each.name not in self.failed]

    def _give_up(self) -> list[str]:
        active, self._active, notes = self._active, [], []

        def recover(replica: Replica) -> None:
            touched = replica.state is not State.CHECKED
            notes.append(f"{replica.name}: {self._recover(replica)}")
            log.log(logging.WARNING if touched else logging.DEBUG, "Update given up. %s", notes[-1])

        _at_once(active, recover)
        self._transports.release()
        return notes

    def _recover(self, replica: Replica) -> str:
        replica.routes.deadline.restart(min(_RECOVERY * self._timeout, _LONGEST_RECOVERY))
        return replica.recover()

    def _close(self, replica: Replica, reader: EngineReader | None = None) -> None:
        replica.routes.deadline.restart(min(_RECOVERY * self._timeout, 5.0))
        try:
            (reader or replica.routes).close()
        except Exception as error:  # noqa: BLE001  (the engine may be gone in any way)
            log.debug("Closing %s failed: %s", replica.name, error)

    def _check_open(self) -> None:
        if not self._active:
            raise TransferError("No update is open. Call `begin` first.")

    def _refused(self) -> bool:
        return any(isinstance(each.error, UnsupportedError) for each in self.failed.values())

    def _error(self) -> QExportError:
        """Ends the update, and says how each replica that failed was left."""
        self._transports.release()
        lines = [f"{name}: {failure}" for name, failure in self.failed.items()]
        if len(self._replicas) > 1:
            took = ", ".join(self.committed) or "no replica"
            lines.append(f"Version {self._version} was committed on {took}.")
        error = (UnsupportedError if self._refused() else TransferError)("\n".join(lines))
        error.__cause__ = next(iter(self.failed.values())).error
        return error


def _distance(routes: EngineRoutes) -> tuple[bool, bool]:
    return routes.device.type != "cuda", not isinstance(routes.transport, BufferTransport)


def _at_once(replicas: list[Replica], call: Callable[[Replica], None]) -> None:
    """Their deadlines bound the wait."""
    others = [in_background(call, replica) for replica in replicas[1:]]
    try:
        if replicas:
            call(replicas[0])
    finally:
        for future in others:
            future.result()
