"""A sender for any number of replicas, which may come, go and restart."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import wait
from types import TracebackType
from typing import Self

import torch
from torch import Tensor

from qexport.engines.base import EngineRoutes
from qexport.engines.comparing import compare_replicas
from qexport.engines.credentials import without_locals
from qexport.engines.delivery import Delivery
from qexport.engines.distribution import Sampling
from qexport.engines.last_version import SentVersion
from qexport.engines.members import CLOSING_SECONDS, Members
from qexport.engines.opener import Opener
from qexport.engines.outcomes import Failure
from qexport.engines.outgoing import Transports
from qexport.engines.patience import TICK
from qexport.engines.replica import Replica
from qexport.engines.sampling import Answer, SamplingRequest
from qexport.engines.survey import Survey
from qexport.engines.tracebacks import drop_frames
from qexport.errors import InputError, QExportError, TransferError, UnsupportedError
from qexport.transport.base import BufferTransport
from qexport.transport.cuda_ipc import CudaIpc
from qexport.wire.bucket import Bucket
from qexport.wire.comparison import Readings
from qexport.wire.patch import Patch
from qexport.wire.plan import Plan
from qexport.wire.sender import Held, Receipt
from qexport.wire.target import Replay, Target


class Connection(Target):
    """What `connect` returns: a `Sender`, and a context manager that closes it.

    Any thread may sample from it, or add and remove replicas, at any time.
    """

    def __init__(
        self,
        engines: Sequence[EngineRoutes],
        transports: Transports,
        timeout: float,
        *,
        staged: bool = False,
        keep_copy: bool = False,
        opener: Opener | None = None,
    ) -> None:
        self._transports, self._opener = transports, opener
        self._timeout = self._contact_timeout = timeout
        self._staged, self._keep_copy = staged, keep_copy
        self._members = Members()
        self._survey = Survey(self._members, timeout, self._catch_up)
        self._replay: Replay | None = None  # these two are for the next update
        self._buffers: Sequence[int] | None = None
        self._update: Delivery | None = None  # the open one, or the last
        self._catching_up: Delivery | None = None
        self._is_open = self._has_begun = False
        self._lock = threading.RLock()  # its holder may use the transports
        self._joining = threading.RLock()
        try:
            for routes in engines:
                self._members.add(Replica(routes))
            for replica in self._replicas:
                self._first_contact(replica)
            self._members.note_versions()
        except BaseException:
            self.close()
            raise

    @property
    def version(self) -> int | None:
        """The highest version that a replica is known to have had. The next is counted from it."""
        return self._members.version

    @property
    def transports(self) -> dict[str, str | None]:
        """Each replica's transport, once an update has chosen it."""
        return {replica.name: replica.routes.transport_name for replica in self._replicas}

    @property
    def committed(self) -> list[str]:
        """The replicas that took the last update."""
        return [it.name for it in self._update.outcomes.committed()] if self._update else []

    @property
    def failed(self) -> dict[str, Failure]:
        """Those that failed it, each with the cause and how it was left."""
        failures = self._update.outcomes.failures() if self._update else {}
        return {replica.name: failure for replica, failure in failures.items()}

    def versions(self) -> dict[str, int | None]:
        """Ask each replica which version it holds. During an update, the one that it began with.

        One that does not answer has `None`, and if none does, that is an error.
        """
        with self._members.borrowed() as replicas:
            silent = {} if self.closed else self._survey.ask_all(replicas)
        if silent and len(silent) == len(replicas):
            raise TransferError("\n".join(f"{it.name}: {why}" for it, why in silent.items()))
        return {it.name: None if it in silent else it.found.version for it in replicas}

    @without_locals
    def add(self, url: str | object) -> None:
        """Take on another replica, with the options of `connect`, and send it the last version.

        If an update is open, that is left to the next `sample`. If the version's bytes are gone,
        the replica is not sampled until the next send.

        Raises:
            TransferError: It does not answer.
        """
        with self._joining:
            self._require_open()
            if self._opener is None:
                raise InputError("Only a connection from `connect` can add a replica.")
            self._opener.require_new(url, self._replicas)
            replica = Replica(self._opener.open(url, self._members.in_use()))
            try:
                self._first_contact(replica)
                self._members.add(replica)
            except BaseException:
                with contextlib.suppress(QExportError):
                    replica.routes.close()
                raise
        self._survey.welcome(replica)

    @without_locals
    def remove(self, url: str | object) -> None:
        """Send to a replica, and sample from it, no more.

        It may finish an update or requests that it has begun, but fails neither by going away.
        """
        replicas = self._replicas
        replica = Opener.find(url, replicas)
        if replica is None:
            names = ", ".join(each.name for each in replicas) or "none"
            raise InputError(f"The connection has no such replica. It has: {names}.")
        wait(self._members.remove(replica), CLOSING_SECONDS)

    def complete(
        self, prompts: list[list[int]], request: SamplingRequest
    ) -> tuple[list[Answer], Sampling]:
        self._require_open()
        return self._survey.complete(prompts, request)

    @contextlib.contextmanager
    def comparing(
        self, plan: Plan, timeout: float, readings: Readings
    ) -> Iterator[Callable[[Bucket], None]]:
        with self._lock, self._members.borrowed() as replicas:
            self._require_replicas()
            if self._is_open:
                raise InputError("The connection has an update open.")
            try:
                with compare_replicas(replicas, plan, timeout, readings) as show:
                    yield show
            finally:
                self._transports.release()

    def limit_waits(self, seconds: float) -> None:
        self._timeout, self._has_begun = seconds, self._is_open
        if (update := self._update) is not None and self._is_open:
            update.patience.timeout = seconds

    def expect_buffers(self, sizes: Sequence[int]) -> None:
        self._buffers = sizes

    def take_replay(self, replay: Replay | None) -> None:
        self._replay = replay

    def why_no_deltas(self) -> str | None:
        plain = [each.name for each in self._replicas if not each.routes.keeps_host_copy]
        return f"{plain[0]} does not run qexport's plugin, so it takes no deltas" if plain else None

    def reads_from_gpu(self) -> bool:
        return all(each.routes.device.type == "cuda" for each in self._readers())

    def allocate(self, nbytes: int) -> Tensor:
        self._require_replicas(self._readers())
        # On the GPU if any replica reads from there: the others take a copy on their way.
        routes = min((each.routes for each in self._readers()), key=_distance)
        if isinstance(routes.transport, BufferTransport):
            return routes.transport.allocate(nbytes)
        return self._transports.allocate(nbytes, routes.device)

    def begin_update(self, plan: Plan, version: int, base: Held | None) -> str | None:
        with self._turn():
            self._require_replicas()
            self._end_update(waiting=False)
            hashed = base is not None
            staged = hashed or self._staged
            sent = SentVersion(
                plan, version, self._timeout, staged, hashed, self._replay, self._buffers
            )
            self._update = Delivery(sent, self._members.borrow(), self._members, self._keep_copy)
            self._is_open = self._has_begun = True
            with self._stepping() as update:
                return update.begin(base)

    def send(self, bucket: Bucket) -> None:
        with self._stepping() as update:
            update.send(bucket)

    def send_patch(self, patch: Patch) -> None:
        self.send(Bucket(torch.from_numpy(patch.data), []))  # as protocol 1 carries it

    def commit_update(self, expected: str | None = None, replay: Replay | None = None) -> Receipt:
        with self._stepping() as update:
            self._replay = self._buffers = None
            receipt = update.commit(expected, replay)
            self._end_update()
            return receipt

    def interrupt(self) -> None:
        if (update := self._update) is not None and self._is_open:
            update.interrupt()

    def abort(self, error: BaseException) -> None:
        """Give the update up, and note on `error` which version each replica serves."""
        self.interrupt()  # before the lock, which the call in flight holds
        with self._turn():
            self._replay = self._buffers = None
            self._end_update()
            if (update := self._update) is None or not self._has_begun:
                return
            for note in update.outcomes.notes(str(error)):
                error.add_note(note)
            if any(isinstance(each.routes.transport, CudaIpc) for each in update.replicas):
                for each in (error, *(failure.error for failure in self.failed.values())):
                    drop_frames(each)

    def close(self) -> None:
        """Free the transports on both sides. An unfinished update is given up."""
        self.interrupt()
        with self._turn(), self._joining:
            if self.closed:
                return
            self.closed, self._replay = True, None
            self._end_update()
            wait(self._members.close(), 2 * CLOSING_SECONDS)
            self._has_begun = False
            self._transports.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Connection to {', '.join(self.transports)}>"

    @property
    def _replicas(self) -> list[Replica]:
        return self._members.now()

    def _readers(self) -> list[Replica]:
        update = self._update if self._is_open else None
        return self._replicas if update is None else update.active or update.replicas

    def _first_contact(self, replica: Replica) -> None:
        routes = replica.routes
        routes.deadline.restart(self._contact_timeout)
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

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        """The lock, ahead of replicas that are catching up with a version that is about to go."""
        while not self._lock.acquire(timeout=TICK):
            if (catching_up := self._catching_up) is not None:
                catching_up.interrupt()
        try:
            yield
        finally:
            self._lock.release()

    @contextlib.contextmanager
    def _stepping(self) -> Iterator[Delivery]:
        with self._lock:
            if (update := self._update) is None or not self._is_open:
                raise TransferError("No update is open. Call `begin` first.")
            try:
                yield update
            except Exception:
                if update.outcomes.is_over():
                    self._end_update()
                raise

    def _end_update(self, *, waiting: bool = True) -> None:
        update, was_open, self._is_open = self._update, self._is_open, False
        if update is not None and was_open:
            try:
                update.give_up(waiting=waiting)
            finally:
                self._members.give_back(update.replicas)
        self._transports.release()

    def _catch_up(self, replicas: list[Replica]) -> dict[Replica, str] | None:
        """Send them the last version. Returns why each failed, or `None` if now is not the time."""
        if self._is_open:
            return None
        with self._lock, self._members.borrowed() as members:
            if self._is_open:
                return None
            lacking = [it for it in replicas if it in members and self._members.lacks_last(it)]
            if (last := self._members.last) is None or not lacking:
                return {}
            self._catching_up = Delivery(last, lacking, self._members)
            try:
                return self._catching_up.repeat()
            finally:
                self._catching_up = None
                self._transports.release()

    def _require_open(self) -> None:
        if self.closed:
            raise InputError("The connection is closed. Call `connect` again.")

    def _require_replicas(self, replicas: Sequence[Replica] = ()) -> None:
        self._require_open()
        if not (replicas or self._replicas):
            raise InputError("The connection has no replica left. Call `add`.")


def _distance(routes: EngineRoutes) -> tuple[bool, bool]:
    return routes.device.type != "cuda", not isinstance(routes.transport, BufferTransport)
