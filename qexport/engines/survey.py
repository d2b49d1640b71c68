"""Finds the replicas that a `sample` may use, and has those that lack the version sent it."""

import logging
import time
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import NamedTuple

from qexport.engines.base import Status
from qexport.engines.distribution import Sampling
from qexport.engines.members import Members, Standing
from qexport.engines.patience import TICK, Patience
from qexport.engines.replica import Replica, State, called, rank
from qexport.engines.sampling import Answer, Sampler, SamplingRequest, complete_in_turn
from qexport.errors import TransferError
from qexport.transport.deadline import in_background

log = logging.getLogger(__name__)

_ATTEMPTS = 3  # of a sample whose replicas all restart
_NO_ANSWER = "It does not answer."
_LONGEST_LOOK = 60.0
_RETRY_SECONDS = 30.0  # before a replica that could not catch up is tried again, if others serve

CatchUp = Callable[[list[Replica]], dict[Replica, str] | None]
"""Sends the last version. Returns why each that failed did, or `None` during an update."""


class Findings(NamedTuple):
    wanted: int
    standings: dict[Replica, Standing]
    silent: dict[Replica, str]

    def best(self) -> Standing:
        return min(self.standings.values(), default=Standing.STALE)


class Survey:
    """Asks every replica for its version before each sample, since any may have restarted."""

    def __init__(self, members: Members, timeout: float, catch_up: CatchUp) -> None:
        self._members, self._timeout = members, timeout
        self._catch_up = weakref.WeakMethod(catch_up)  # so that its connection can be freed
        self._tried: dict[str, tuple[float, int, str]] = {}  # when, which version, why it failed

    def welcome(self, replica: Replica) -> None:
        """Send a new replica the last version, unless the others show that there is a newer."""
        if self._members.lacks_last(replica):
            with self._members.borrowed() as replicas:
                wanted = self._look(replicas, self._timeout, Patience(self._timeout).grace).wanted
                self._note(self._send_last([replica]) or {}, wanted)

    def complete(
        self, prompts: list[list[int]], request: SamplingRequest
    ) -> tuple[list[Answer], Sampling]:
        end, attempts = time.monotonic() + request.timeout, 0
        while True:
            attempts += 1
            with self._members.borrowed() as replicas:
                watches = []
                try:
                    chosen = self._choose(replicas, Patience(request.timeout), end)
                    watches = [_Watch(each, request, self._members) for each in chosen]
                    return complete_in_turn(_samplers(watches), prompts, request)
                except TransferError:
                    restarted = any(each.has_restarted() for each in watches)
                    joined = not set(self._members.now()) <= set(replicas)
                    if not (restarted or joined) or attempts == _ATTEMPTS:
                        raise

    def ask_all(self, replicas: Sequence[Replica]) -> dict[Replica, str]:
        """Wait for each to tell its version. Returns why those that did not."""
        return self._look(replicas, self._timeout, self._timeout).silent

    def _look(self, replicas: Sequence[Replica], seconds: float, grace: float) -> Findings:
        """Once one replica is known to serve, a silent one is waited for only within `grace`."""
        end = time.monotonic() + seconds
        looks = {each: each.look(seconds) for each in replicas if each.state is State.IDLE}
        while True:
            silent = {it: why for it, look in looks.items() if (why := _why_silent(it, look))}
            wanted, standings = self._members.judge([it for it in replicas if it not in silent])
            slow = {each for each in replicas if (each.busy_for() or 0) > grace}
            for each in slow.intersection(standings):
                standings[each] = max(standings[each], Standing.PAUSED)
            found = Findings(wanted, standings, silent)
            pending = {it for it in silent if silent[it] == _NO_ANSWER}
            enough = pending <= slow and found.best() is Standing.CURRENT
            if not pending or enough or time.monotonic() > end:
                return found
            wait([looks[each] for each in pending], TICK)

    def _choose(self, replicas: list[Replica], patience: Patience, end: float) -> list[Replica]:
        has_tried = False
        while True:
            asked, was_idle = time.monotonic(), _are_idle(replicas)
            # A question that is lost holds up that replica's next update, so it is asked again.
            seconds = min(_LONGEST_LOOK, patience.step, max(end - asked, patience.grace))
            found = self._look(replicas, seconds, patience.grace)
            serves, left = found.best() is Standing.CURRENT, end - time.monotonic()
            lacking = [it for it in found.standings if self._members.lacks_last(it)]
            lacking = [it for it in lacking if not (serves and self._failed_lately(it, found))]
            if lacking and not has_tried:
                future = in_background(self._send_last, lacking)
                wait([future], min(patience.long, left) if serves else left)
                failures = future.result() if future.done() else dict.fromkeys(lacking, _NO_ANSWER)
                if failures is not None:
                    self._note(failures, found.wanted)
                    has_tried = True
                    continue
            elif was_idle and _are_idle(replicas) and time.monotonic() < asked + _LONGEST_LOOK:
                left = 0  # all have answered, and no update is going to change anything
            if (best := found.best()) is not Standing.STALE:
                return [each for each, standing in found.standings.items() if standing is best]
            if left <= 0:
                raise self._none_left(replicas, found)
            time.sleep(min(10 * TICK, left))

    def _send_last(self, replicas: list[Replica]) -> dict[Replica, str] | None:
        catch_up = self._catch_up()
        return {} if catch_up is None else catch_up(replicas)

    def _failed_lately(self, replica: Replica, found: Findings) -> bool:
        when, version, _ = self._tried.get(replica.name, (0.0, None, ""))
        return version == found.wanted and time.monotonic() < when + _RETRY_SECONDS

    def _note(self, failures: dict[Replica, str], version: int) -> None:
        self._tried = {name: it for name, it in list(self._tried.items()) if it[1] == version}
        for replica, why in failures.items():
            if self._tried.get(replica.name, ())[1:] != (version, why):
                log.warning("%s could not be brought to version %d: %s", replica.name, version, why)
            self._tried[replica.name] = time.monotonic(), version, why

    def _none_left(self, replicas: list[Replica], found: Findings) -> TransferError:
        if not replicas:
            return TransferError("The connection has no replica to sample from. Call `add`.")
        lines = [
            "No replica can be sampled. The next send brings back each that is up. With"
            " connect(keep_copy=True), one that restarts gets the last version without a send."
        ]
        for each in replicas:
            _, version, why = self._tried.get(each.name, (0.0, None, ""))
            if each in found.silent:
                state = found.silent[each]
            elif each.mixed:
                state = "A failed update may have left it with mixed weights."
            else:
                state = f"It has {called(each.found.version)}, not version {found.wanted}."
            if version == found.wanted and each not in found.silent:
                state += f" It could not be brought to that version: {why}"
            lines.append(f"{each.name}: {state}")
        return TransferError("\n".join(lines))


class _Watch:
    """Refuses a replica's answers once it has restarted, and new requests once it is removed."""

    def __init__(self, replica: Replica, request: SamplingRequest, members: Members) -> None:
        self._members = members
        self._replica, self._request, self._restarts = replica, request, replica.restarts
        self._held, self._lost = replica.found.version, False

    def has_restarted(self) -> bool:
        return self._lost or self._replica.restarts != self._restarts

    def sampler(self) -> Sampler:
        inner = self._replica.routes.sampler(self._request)

        def ask(prompt: list[int], request: SamplingRequest) -> list[Answer]:
            if self._members.is_removed(self._replica):
                raise TransferError("It was removed.")
            answers = inner.ask(prompt, request)
            for version in {each.version for each in answers} - {None}:
                self._checked(version)
            return answers

        keeps = self._replica.routes.settings.in_flight == "keep"
        return inner._replace(
            ask=ask, version=lambda: self._checked(inner.version()), keeps_requests=keeps
        )

    def _checked(self, version: int | None) -> int | None:
        self._lost |= rank(version) < rank(self._held)
        if self.has_restarted():
            raise TransferError(f"It has restarted, and lost {called(self._held)}.")
        return version


def _are_idle(replicas: list[Replica]) -> bool:
    return all(each.state is State.IDLE for each in replicas)


def _samplers(watches: list[_Watch]) -> list[Sampler]:
    samplers, failure = [], None
    for each in watches:
        try:
            samplers.append(each.sampler())
        except TransferError as error:
            failure = error
    if failure is not None and not samplers:
        raise failure
    return samplers


def _why_silent(replica: Replica, look: "Future[Status]") -> str | None:
    if not look.done():
        return _NO_ANSWER if replica.state is State.IDLE else None
    return None if (error := look.exception()) is None else str(error)
