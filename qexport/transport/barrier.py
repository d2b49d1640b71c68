"""A barrier in the store that `torch.distributed` already has: all ranks pass it, or all raise.

Each barrier has one outcome, written once: by the last rank to arrive, by a rank that failed, or by
the first to time out. A rank that fails therefore never waits for the others, and no two ranks see
different outcomes.
"""

import json
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch.distributed as dist

from qexport import errors
from qexport.errors import InputError, QExportError, TransferError

_KEYS_VERSION = 2  # of what the ranks write to the store


class Verdict(NamedTuple):
    """A barrier's outcome. The ranks passed it if there is no `message`.

    Attributes:
        values: What each rank brought, or `None` if none brought anything.
        error: The name of the error's class. A timeout has none.
        present: The ranks that were at the barrier, unless one that failed wrote this.
    """

    values: list[Any] | None = None
    message: str | None = None
    error: str | None = None
    present: list[int] | None = None

    def as_error(self) -> QExportError:
        return vars(errors).get(self.error or "", TransferError)(self.message)


class StoreBarrier:
    """The barriers of one process group, counted within attempts. A failure ends an attempt.

    Args:
        name_of: Words for some ranks, for messages.

    Attributes:
        store: A connection of its own, since waiting blocks it.
        attempt: The number of failures so far, the same on every rank.
    """

    def __init__(self, group: dist.ProcessGroup, name_of: Callable[[Sequence[int]], str]) -> None:
        self._rank, self._size, self._name_of = group.rank(), group.size(), name_of
        store = group.get_group_store().clone()  # type: ignore[attr-defined]
        life = store.add(f"qexport/lives/{self._rank}", 1)  # it may outlive a default group
        self.store: Any = dist.PrefixStore(f"qexport/{_KEYS_VERSION}/{life}", store)
        self.attempt = self._passed = 0

    @property
    def key(self) -> str:
        """The same on every rank, and new after each barrier."""
        return f"{self.attempt}/{self._passed}"

    def wait(self, label: str, value: Any, timeout: float) -> Verdict:
        """All ranks must come with the same `label`. `value` is JSON."""
        try:
            verdict = self._arrive(label, value, timeout)
        except RuntimeError as error:
            raise TransferError(
                f"The ranks' store did not answer at {label}, so the process that hosts it"
                f" (rank 0, or the launcher) has probably died: {error}"
            ) from error
        if verdict.message is None:
            self._passed += 1
        else:
            self._next_attempt()
        return verdict

    def fail(self, failure: Verdict) -> Verdict:
        """Make a failure the outcome of the next barrier. Returns the first that was reported."""
        try:
            while (verdict := self._settle(failure)).message is None:
                self._passed += 1
        except RuntimeError:
            verdict = failure
        self._next_attempt()
        return verdict

    def _arrive(self, label: str, value: Any, timeout: float) -> Verdict:
        store, key = self.store, self.key
        store.append(f"{key}/in", json.dumps([self._rank, label, value]) + "\n")
        if store.add(f"{key}/count", 1) == self._size:
            verdict = self._settle(self._all_arrived())
            for leaf in ("in", "count", "out"):
                store.delete_key(f"{self.attempt}/{self._passed - 1}/{leaf}")
            return verdict
        try:
            store.wait([f"{key}/out"], timedelta(seconds=timeout))
        except RuntimeError:
            return self._settle(self._timed_out(label, timeout))
        return Verdict(*json.loads(store.get(f"{key}/out")))

    def _settle(self, verdict: Verdict) -> Verdict:
        """The outcome of the current barrier: this one, unless it already has another."""
        stored = self.store.compare_set(f"{self.key}/out", "", json.dumps(verdict))
        return Verdict(*json.loads(stored))

    def _arrivals(self) -> list[list[Any]]:
        lines = self.store.get(f"{self.key}/in").splitlines()
        return sorted(map(json.loads, lines), key=lambda arrival: arrival[0])

    def _all_arrived(self) -> Verdict:
        _, labels, values = zip(*self._arrivals(), strict=True)
        odd = next((rank for rank, label in enumerate(labels) if label != labels[0]), None)
        if odd is None:
            return Verdict(list(values) if any(each is not None for each in values) else None)
        return Verdict(
            message=f"The ranks are out of step: {self._name_of([0])} is at {labels[0]}, and"
            f" {self._name_of([odd])} at {labels[odd]}. Every rank must make the same calls with"
            " the same arguments.",
            error=InputError.__name__,
            present=list(range(self._size)),
        )

    def _timed_out(self, label: str, timeout: float) -> Verdict:
        present = [rank for rank, _, _ in self._arrivals()]
        absent = sorted(set(range(self._size)) - set(present))
        who = self._name_of(absent) if absent else "the last rank"
        return Verdict(
            message=f"{who.capitalize()} did not reach {label} within {timeout:g} s: stalled,"
            " dead, or not making this call. Every rank must make it; `group` narrows which.",
            present=present,
        )

    def _next_attempt(self) -> None:
        self.attempt, self._passed = self.attempt + 1, 0
