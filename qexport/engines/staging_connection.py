"""Staged updates and deltas for any number of replicas."""

import threading
from abc import abstractmethod
from collections.abc import Sequence

import torch

from qexport.engines.connection import Connection
from qexport.engines.outgoing import OutgoingBucket, Transports
from qexport.engines.replica import EngineRoutes, Replica
from qexport.errors import TransferError, UnsupportedError
from qexport.wire.bucket import Bucket
from qexport.wire.index import Bytes
from qexport.wire.plan import Plan
from qexport.wire.sender import Held, Receipt
from qexport.wire.target import Replay, mismatch


class StagingEngine(EngineRoutes):
    """An engine that can keep a version in host memory. A parcel without entries is a patch.

    Attributes:
        hashed: The update is a delta, or may become the base of one.
    """

    hashed = False

    @abstractmethod
    def held(self) -> Held:
        """The version in its host memory, at the last `status`."""

    @abstractmethod
    def verify(self, expected: str | None) -> None:
        """Refuse a staged update that is incomplete, or lacks the hash `expected`."""


class StagingConnection(Connection):
    """A connection that takes deltas. With `staged`, it stages full updates as it does them.

    Replicas that lack a delta's base get the whole version once the others serve it.
    """

    def __init__(
        self,
        engines: Sequence[EngineRoutes],
        transports: Transports,
        timeout: float,
        *,
        staged: bool = False,
    ) -> None:
        super().__init__(engines, transports, timeout)
        self._staged = staged
        self._behind: list[Replica] = []
        self._given_up = threading.Event()
        for engine in engines:
            if staged and not (engine.staged or isinstance(engine, StagingEngine)):
                self.close()
                raise UnsupportedError(
                    f"{engine.name} cannot stage updates: that takes qexport's plugin for vLLM."
                    " Connect without staged=True."
                )

    @property
    def closed(self) -> bool:
        return self._closed

    def begin(self, plan: Plan, version: int) -> Held:
        return self._begin(plan, version, delta=False)

    def why_no_deltas(self) -> str | None:
        plain = [each.name for each in self.engines if not isinstance(each, StagingEngine)]
        return f"{plain[0]} does not run qexport's plugin, so it takes no deltas" if plain else None

    def begin_delta(self, plan: Plan, version: int, base: Held) -> str | None:
        with self._lock:
            self._begin(plan, version, delta=True)
            reasons = {each: mismatch(_staging(each).held(), base) for each in self._active}
            if all(reasons.values()):
                return reasons[self._active[0]]
            self._active = [each for each, reason in reasons.items() if not reason]
            self._behind = [each for each, reason in reasons.items() if reason]
            for each in self._behind:
                each.notes = [f"Sent in full to {each.engine.name}: {reasons[each]}.", *each.notes]
            return None

    def send_patch(self, patch: Bytes) -> None:
        self.send(Bucket(torch.from_numpy(patch), []))

    def commit(self) -> Receipt:
        with self._lock:
            self._check_open()
            return self._conclude(self._commit(None))

    def commit_delta(self, expected: str, replay: Replay) -> Receipt:
        with self._lock:
            self._check_open()
            done = self._commit(expected)
            self.committed = [each.engine.name for each in done]
            self._active, self._behind = self._behind, []
            for bucket in replay() if self._active else ():
                self._send_to_active(OutgoingBucket(bucket))
            return self._conclude(done + self._commit(expected))

    def abort(self, error: BaseException) -> None:
        self._given_up.set()  # before the lock, which a commit holds while replicas catch up
        with self._lock:
            if self._active and self.committed:
                error.add_note(f"Version {self._version} is on {', '.join(self.committed)}.")
            super().abort(error)

    def _begin(self, plan: Plan, version: int, *, delta: bool) -> Held:
        with self._lock:
            self._given_up.clear()
            self._behind = []
            held = super().begin(plan, version)
            for engine in self.engines:
                if isinstance(engine, StagingEngine):
                    engine.staged, engine.hashed = delta or self._staged, delta
            return held

    def _send_to_active(self, outgoing: OutgoingBucket) -> None:
        if self._given_up.is_set():
            raise TransferError("This update was given up.")
        self._step(lambda replica: replica.send(outgoing))

    def _commit(self, expected: str | None) -> list[Replica]:
        """Returns the replicas that committed."""

        def commit(replica: Replica) -> None:
            if isinstance(replica.engine, StagingEngine) and replica.engine.staged:
                replica.engine.verify(expected)
            replica.commit()

        self._step(commit)
        done, self._active = self._active, []
        return done


def _staging(replica: Replica) -> StagingEngine:
    assert isinstance(replica.engine, StagingEngine)
    return replica.engine
