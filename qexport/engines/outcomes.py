"""How an update ends for each replica, and the words that tell its caller."""

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import NamedTuple

from qexport.engines.patience import Patience
from qexport.engines.replica import Replica, State
from qexport.errors import QExportError, TransferError, UnsupportedError
from qexport.worker.lease import LeaseHeldError

log = logging.getLogger(__name__)


class Failure(NamedTuple):
    error: Exception
    outcome: str

    def __str__(self) -> str:
        cause = str(self.error).rstrip()
        kind = "" if isinstance(self.error, QExportError) else f"{type(self.error).__name__}: "
        return f"{kind}{cause}{'' if cause.endswith(('.', '?')) else '.'} {self.outcome}"


class Outcomes:
    """A replica commits, or fails a step, or is dropped while it may still be in one.

    Attributes:
        dropped: They take no further step.
    """

    def __init__(
        self,
        replicas: Sequence[Replica],
        version: int,
        patience: Patience,
        is_removed: Callable[[Replica], bool],
    ) -> None:
        self.dropped: set[Replica] = set()
        self._replicas, self._version = replicas, version
        self._patience, self._is_removed = patience, is_removed
        self._committed: set[Replica] = set()
        self._errors: dict[Replica, Exception] = {}
        self._left: dict[Replica, str] = {}  # how each was, once it has been made safe
        self._reported: str | None = None

    def is_open(self, replica: Replica) -> bool:
        return not (replica in self._committed or replica in self._left or replica in self.dropped)

    def is_settled(self, replica: Replica) -> bool:
        """Whether the last word on it is known, or of no interest."""
        is_gone = replica in self.dropped and self._is_removed(replica)
        return is_gone or replica in self._committed or replica in self._left

    def is_over(self) -> bool:
        return not any(map(self.is_open, self._replicas))

    def committed(self) -> list[Replica]:
        return [each for each in self._replicas if each in self._committed]

    def failures(self) -> dict[Replica, Failure]:
        failed = [it for it in self._replicas if it in self._errors and it not in self._committed]
        return {each: Failure(self._errors[each], self._sentence(each)) for each in failed}

    def refusal(self) -> Exception | None:
        """An engine that is down may come back. One that refuses a plan or a trainer will not."""
        errors = (each.error for each in self.failures().values())
        return next(
            (it for it in errors if isinstance(it, UnsupportedError | LeaseHeldError)), None
        )

    def note_commit(self, replica: Replica) -> None:
        self._committed.add(replica)

    def fail(self, replica: Replica, error: Exception) -> None:
        """On the replica's own thread."""
        self._errors.setdefault(replica, error)
        self._left[replica] = self.recover(replica)

    def recover(self, replica: Replica) -> str:
        """On the replica's own thread."""
        replica.routes.deadline.restart(self._patience.recovery)
        return replica.recover()

    def drop(self, replica: Replica, error: Exception | None = None) -> "Future[None]":
        """Go on without it. It is made safe once it has answered."""

        def leave() -> None:
            if replica not in self._committed and replica not in self._left:
                touched = replica.is_paused or replica.state not in (State.IDLE, State.CHECKED)
                self._left[replica] = self.recover(replica)
                level = logging.WARNING if touched else logging.DEBUG
                log.log(level, "Update given up. %s: %s", replica.name, self._left[replica])

        self.dropped.add(replica)
        if error is not None:
            self._errors.setdefault(replica, error)
        return replica.submit(leave)

    def require_success(self) -> None:
        """Raises with how every replica was left. One that was removed counts only if all fail."""
        committed, failures = self.committed(), self.failures()
        if committed:
            failures = {each: why for each, why in failures.items() if not self._is_removed(each)}
            if not failures:
                return
        lines = [f"{each.name}: {failure}" for each, failure in failures.items()]
        others = [each for each in self._replicas if each not in (*failures, *committed)]
        lines += [f"{each.name}: {self._sentence(each)}" for each in others]
        if len(self._replicas) > 1:
            took = ", ".join(each.name for each in committed) or "no replica"
            lines.append(f"Version {self._version} was committed on {took}.")
        refusal = self.refusal()
        kind = UnsupportedError if isinstance(refusal, UnsupportedError) else TransferError
        self._reported = str(kind("\n".join(lines)))
        raise kind("\n".join(lines)) from refusal or next(iter(self._errors.values()), None)

    def notes(self, message: str) -> list[str]:
        """What an error has yet to say of the replicas, if it says `message`."""
        if message == self._reported:
            return []
        failures = self.failures()
        return [f"{it.name}: {failures.get(it) or self._sentence(it)}" for it in self._replicas]

    def _sentence(self, replica: Replica) -> str:
        if replica in self._committed:
            return f"It serves version {self._version}."
        return self._left.get(replica) or replica.unfinished()
