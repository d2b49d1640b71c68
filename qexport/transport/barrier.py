"""A barrier in the store that `torch.distributed` already has: all ranks pass it, or all raise.

Each barrier has one outcome, written once: by the last rank to arrive, by a rank that failed, or by
the first to time out. A rank that fails therefore never waits for the others, and no two ranks see
different outcomes.
"""

import contextlib
import json
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist

from qexport import errors
from qexport.errors import InputError, QExportError, TransferError
from qexport.transport.store import BoundedStore

T = TypeVar("T")

_ANSWER_SECONDS = 2.0  # for the store itself, when no rank is waited for any more


class Verdict(NamedTuple):
    """A barrier's outcome. The ranks passed it if there is no `message`.

    Attributes:
        values: What each rank brought, or `None` if none brought anything.
        error: The name of the error's class. A timeout has none.
        present: The ranks that were at the barrier, unless one that failed wrote this.
        absent: The ranks that are taken to be stalled or dead.
    """

    values: list[Any] | None = None
    message: str | None = None
    error: str | None = None
    present: list[int] | None = None
    absent: Sequence[int] = ()

    def as_error(self) -> QExportError:
        return vars(errors).get(self.error or "", TransferError)(self.message)


class StoreBarrier:
    """The barriers of one process group, counted within attempts. A failure ends an attempt.

    Args:
        name_of: Words for some ranks, for messages.

    Attributes:
        attempt: The number of failures so far, the same on every rank.
    """

    def __init__(self, group: dist.ProcessGroup, name_of: Callable[[Sequence[int]], str]) -> None:
        self._rank, self._size, self._name_of = group.rank(), group.size(), name_of
        self.store = BoundedStore(group)
        self.attempt = self._passed = 0

    @property
    def key(self) -> str:
        """The same on every rank, and new after each barrier."""
        return f"{self.attempt}/{self._passed}"

    def wait(self, label: str, value: Any, timeout: float) -> Verdict:
        """All ranks must come with the same `label`. `value` is JSON."""
        at = self.attempt, self._passed
        verdict = self.store.ask(
            label,
            timeout + _ANSWER_SECONDS,
            lambda store: self._arrive(store, *at, label, value, timeout),
        )
        if verdict.message is None:
            self._passed += 1
        else:
            self._next_attempt()
        return verdict

    def fail(self, failure: Verdict) -> Verdict:
        """Make a failure the outcome of the next barrier. Returns the first that was reported."""
        attempt, first = self.attempt, self._passed

        def report(store: Any) -> Verdict:
            passed = first
            while (verdict := _settle(store, f"{attempt}/{passed}", failure)).message is None:
                passed += 1
            return verdict

        self._next_attempt()
        return self._ask_after_failure(_ANSWER_SECONDS, report, failure)

    def share_notes(
        self, note: str | None, others: Sequence[int], absent: Sequence[int], timeout: float
    ) -> dict[int, str]:
        """After a failure: leave a `note`, and get those of `others`. None waits for the absent."""
        prefix = f"{self.attempt}/notes"

        def share(store: Any) -> dict[int, str]:
            if note is not None:
                store.set(f"{prefix}/{self._rank}", note.encode(errors="replace"))
            keys = {rank: f"{prefix}/{rank}" for rank in others}
            if awaited := [key for rank, key in keys.items() if rank not in absent]:
                with contextlib.suppress(RuntimeError):
                    store.wait(awaited, timedelta(seconds=timeout))
            return {rank: store.get(it).decode() for rank, it in keys.items() if store.check([it])}

        return self._ask_after_failure(timeout + _ANSWER_SECONDS, share, {})

    def _ask_after_failure(self, seconds: float, call: Callable[[Any], T], default: T) -> T:
        """A silent store is not waited for again. It gets the call if it wakes."""
        try:
            return self.store.ask("a failure", 0 if self.store.is_silent else seconds, call)
        except TransferError:
            return default

    def _arrive(
        self, store: Any, attempt: int, passed: int, label: str, value: Any, timeout: float
    ) -> Verdict:
        """It may be left behind, so it reads and changes none of the counts."""
        key = f"{attempt}/{passed}"
        store.append(f"{key}/in", json.dumps([self._rank, label, value]) + "\n")
        if store.add(f"{key}/count", 1) == self._size:
            verdict = _settle(store, key, self._all_arrived(_arrivals(store, key)))
            for leaf in ("in", "count", "out"):
                store.delete_key(f"{attempt}/{passed - 1}/{leaf}")
            return verdict
        try:
            store.wait([f"{key}/out"], timedelta(seconds=timeout))
        except RuntimeError:
            return _settle(store, key, self._timed_out(_arrivals(store, key), label, timeout))
        return Verdict(*json.loads(store.get(f"{key}/out")))

    def _all_arrived(self, arrivals: list[list[Any]]) -> Verdict:
        _, labels, values = zip(*arrivals, strict=True)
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

    def _timed_out(self, arrivals: list[list[Any]], label: str, timeout: float) -> Verdict:
        present = [rank for rank, _, _ in arrivals]
        absent = sorted(set(range(self._size)) - set(present))
        who = self._name_of(absent) if absent else "the last rank"
        return Verdict(
            message=f"{who.capitalize()} did not reach {label} within {timeout:g} s: stalled,"
            " dead, or not making this call. Every rank must make it; `group` narrows which.",
            present=present,
            absent=absent,
        )

    def _next_attempt(self) -> None:
        self.attempt, self._passed = self.attempt + 1, 0


def _settle(store: Any, key: str, verdict: Verdict) -> Verdict:
    """The outcome of a barrier: this one, unless it already has another."""
    return Verdict(*json.loads(store.compare_set(f"{key}/out", "", json.dumps(verdict))))


def _arrivals(store: Any, key: str) -> list[list[Any]]:
    lines = store.get(f"{key}/in").splitlines()
    return sorted(map(json.loads, lines), key=lambda arrival: arrival[0])
