"""A connection's replicas, and which of them have the version that they should."""

import contextlib
import logging
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from enum import IntEnum

from qexport.engines.base import EngineRoutes
from qexport.engines.last_version import SentVersion
from qexport.engines.replica import Replica, State, rank
from qexport.errors import InputError

log = logging.getLogger(__name__)

CLOSING_SECONDS = 5.0


class Standing(IntEnum):
    """Only the replicas with the best are sampled, and never those that are `STALE`."""

    CURRENT = 0
    PAUSED = 1
    """It has the version, but a request would have to wait."""
    OTHER = 2
    """It serves a whole version that it was sent, but not the last one."""
    STALE = 3


class Members:
    """Any thread may call it. It never waits for an engine.

    Attributes:
        last: The last version from this connection, until a newer one is seen from elsewhere.
    """

    def __init__(self) -> None:
        self.last: SentVersion | None = None
        self._replicas: list[Replica] = []
        self._users: Counter[Replica] = Counter()
        self._newest = self._previous = -1  # the second was the last one before `last`
        # Numbers that do not stand for the last version or a later one, although they are as high.
        self._strays: dict[Replica, int | None] = {}
        self._lock = threading.RLock()

    def now(self) -> list[Replica]:
        with self._lock:
            return list(self._replicas)

    def in_use(self) -> list[EngineRoutes]:
        """With those that were removed, and are not closed yet."""
        with self._lock:
            return [each.routes for each in {*self._replicas, *self._users}]

    def is_removed(self, replica: Replica) -> bool:
        return replica not in self.now()

    @property
    def version(self) -> int | None:
        """The highest number in use. A restart does not free it."""
        with self._lock:
            highest = max([self._newest, *(rank(it.found.version) for it in self._replicas)])
            return None if highest < 0 else highest

    def add(self, replica: Replica) -> None:
        with self._lock:
            if any(each.name == replica.name for each in self._replicas):
                raise InputError(f"{replica.name} is listed twice.")
            self._replicas.append(replica)
            if (last := self.last) is not None:
                is_back = replica.name in last.holders and replica.found.version == last.number
                if not is_back:
                    self._mark_stray(replica, last)
            self.note_versions()

    def remove(self, replica: Replica) -> "list[Future[None]]":
        """Returns its closing, unless that has to wait for an update or a sample."""
        with self._lock:
            if replica not in self._replicas:
                return []
            self._replicas.remove(replica)
            self._strays.pop(replica, None)
            return [] if replica in self._users else [_close(replica)]

    def borrow(self) -> list[Replica]:
        """The replicas, which stay open until `give_back`."""
        with self._lock:
            self._users.update(self._replicas)
            return list(self._replicas)

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[list[Replica]]:
        replicas = self.borrow()
        try:
            yield replicas
        finally:
            self.give_back(replicas)

    def give_back(self, replicas: Sequence[Replica]) -> None:
        with self._lock:
            unused = [each for each in replicas if self._users[each] == 1]
            self._users -= Counter(replicas)
            for each in unused:
                if each not in self._replicas:
                    _close(each)

    def close(self) -> "list[Future[None]]":
        with self._lock:
            replicas = {*self._replicas, *self._users}
            self._forget()
            self._users.clear()
            return [_close(each) for each in replicas]

    def announce(self, sent: SentVersion) -> None:
        """A replica is about to serve it."""
        with self._lock:
            if self.last is not sent and not sent.holders:
                self._previous = -1 if self.last is None else self.last.number
                self._forget()
                self.last, self._newest = sent, sent.number
                for each in self._replicas:
                    self._mark_stray(each, sent)

    def note_commit(self, replica: Replica, sent: SentVersion) -> None:
        with self._lock:
            sent.holders.add(replica.name)
            self._strays.pop(replica, None)

    def note_versions(self) -> None:
        """Keep the highest number that a replica has told, in case it restarts."""
        with self._lock:
            self._newest = max(self._newest, self._highest_held(self._replicas))

    def judge(self, replicas: Sequence[Replica]) -> tuple[int, dict[Replica, Standing]]:
        """The version that should be served, and how each stands by what it has just said."""
        with self._lock:
            sent = -1 if self.last is None else self.last.number
            wanted = max(sent, self._highest_held(replicas))
            if self.last is not None and wanted > self.last.number:
                self._forget()  # another trainer has sent since
            self._newest = max(self._newest, wanted)
            if wanted < min(self._newest, 1):  # every engine has restarted
                wanted = self._newest
            return wanted, {each: self._standing(each, wanted) for each in replicas}

    def lacks_last(self, replica: Replica) -> bool:
        """Whether sending it the last version again would help, and replace no newer one."""
        with self._lock:
            if self.last is None or replica.state is not State.IDLE:
                return False
            held = rank(replica.found.version)
            unsound = replica.mixed or replica.stranded or self._is_stray(replica)
            return held < self.last.number or (held == self.last.number and unsound)

    def _standing(self, replica: Replica, wanted: int) -> Standing:
        found, held = replica.found, rank(replica.found.version)
        updating = replica.state is not State.IDLE and not replica.catching_up
        is_next = updating and replica.version == wanted and held >= self._previous
        current = (held == wanted or is_next) and not self._is_stray(replica)
        if replica.mixed:
            return Standing.STALE
        if current:
            return Standing.PAUSED if found.halted or replica.stranded else Standing.CURRENT
        was_sent = held > wanted or (held >= 0 and held == replica.took)
        return Standing.OTHER if was_sent and not found.halted else Standing.STALE

    def _highest_held(self, replicas: Sequence[Replica]) -> int:
        held = (rank(it.found.version) for it in replicas if not self._is_stray(it))
        return max(held, default=-1)

    def _forget(self) -> None:
        if self.last is not None:
            self.last.replay = None  # it may be a host copy
        self.last, self._strays = None, {}

    def _mark_stray(self, replica: Replica, sent: SentVersion) -> None:
        if rank(replica.found.version) >= sent.number:
            self._strays[replica] = replica.found.version

    def _is_stray(self, replica: Replica) -> bool:
        return replica in self._strays and self._strays[replica] == replica.found.version


def _close(replica: Replica) -> "Future[None]":
    def close() -> None:
        replica.routes.deadline.restart(CLOSING_SECONDS)
        try:
            replica.routes.close()
        except Exception as error:  # noqa: BLE001  (the engine may be gone in any way)
            log.debug("Closing %s failed: %s", replica.name, error)

    return replica.submit(close)
