"""One version on its way to some replicas. One that fails or stalls holds no other back."""

import contextlib
import functools
import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, wait

from qexport.engines.last_version import BucketCopies, SentVersion
from qexport.engines.members import Members
from qexport.engines.outcomes import Outcomes
from qexport.engines.outgoing import OutgoingBucket
from qexport.engines.patience import TICK, Patience
from qexport.engines.replica import Replica, State
from qexport.errors import QExportError, TransferError
from qexport.transport.room import free_host_memory, require_host_memory
from qexport.wire.bucket import Bucket
from qexport.wire.sender import Held, Receipt
from qexport.wire.target import Replay, why_no_patches

_SLOWER = 4  # times the quickest replica's time for a bucket still counts as keeping up
_CANNOT_CATCH_UP = (
    "No answer to a bucket in time, while other replicas were paused. It could have caught up from"
    " a whole copy, which this process lacks: connect with keep_copy=True, or with staged=True."
)


class _StoppedError(TransferError):
    """At a point where that is safe."""


class Delivery:
    """Replicas take each step together, since a bucket's memory is written again after it.

    One that keeps paused ones waiting is left behind. It gets the whole version in a later round,
    once they serve, as does one that lacks a delta's base.

    Args:
        keep_copy: Keep the version's buckets in host memory.

    Attributes:
        active: The replicas of the current round.
    """

    def __init__(
        self,
        sent: SentVersion,
        replicas: Sequence[Replica],
        members: Members,
        keep_copy: bool = False,
    ) -> None:
        self.sent, self.replicas, self.active = sent, list(replicas), list(replicas)
        self._members, self._keep_copy, self._repeats = members, keep_copy, False
        self.patience = Patience(sent.timeout)
        self.outcomes = Outcomes(self.replicas, sent.number, self.patience, members.is_removed)
        self._behind: list[Replica] = []
        self._overtaken: set[Replica] = set()  # the bucket that they read may have been reused
        self._gave_way: set[Replica] = set()
        self._seconds: dict[Replica, float] = {}  # of the last step
        self._lag: defaultdict[Replica, float] = defaultdict(float)
        self._replay = sent.replay
        self._copies = BucketCopies() if keep_copy and not sent.hashed else None
        self._stop = threading.Event()
        self._end = math.inf

    def begin(self, base: Held | None = None) -> str | None:
        """If no replica has the `base`, the reason is returned."""
        if self._keep_copy:
            remedy = "Connect without keep_copy=True."
            require_host_memory(self.sent.plan.total_bytes, "A copy of the version", remedy)
        self._step(self._begin)
        self._members.note_versions()
        if self.outcomes.refusal():
            self.give_up()
        self._require_replicas()
        if base is None:
            return None
        reasons = {each: why_no_patches(each.found.host_copy, base) for each in self.active}
        if all(reasons.values()):
            return reasons[self.active[0]]
        self.active = [each for each, reason in reasons.items() if not reason]
        self._behind = [each for each, reason in reasons.items() if reason]
        for each in self._behind:
            each.notes = [f"Sent in full to {each.name}: {reasons[each]}.", *each.notes]
        return None

    def send(self, bucket: Bucket) -> None:
        self._open()
        if self._behind and not self.sent.hashed and not self._can_repeat():
            self._copies = BucketCopies()  # `_open` left them behind, so this is the first bucket
        self._load(bucket)
        if self._copies is not None:
            self._copies.add(bucket)
        self._require_replicas()

    def commit(self, expected: str | None, replay: Replay | None) -> Receipt:
        """All rounds end within one timeout. `replay` holds only until this returns."""
        self.sent.hash, self._end = expected, time.monotonic() + self.patience.whole
        self._replay = self._copies or replay or self._replay
        try:
            self._commit()
            self._finish_rounds()
        finally:
            if self._keep_copy and (self._members.last is self.sent or self._stop.is_set()):
                self._leave_copy()
        self.outcomes.require_success()
        done = self.outcomes.committed()
        pauses = [each.paused_seconds for each in done if each.paused_seconds is not None]
        notes = dict.fromkeys(note for replica in done for note in replica.notes)
        return Receipt(paused_seconds=max(pauses, default=None), notes=tuple(notes))

    def repeat(self) -> dict[Replica, str] | None:
        """In place of `begin` to `commit`, for a version that these replicas have missed.

        Returns why each that failed did, or `None` if it was interrupted.
        """
        self._repeats = True
        try:
            self.sent.buckets()  # if they are gone, no engine need hear of it
        except QExportError as error:
            return dict.fromkeys(self.replicas, str(error))
        try:
            self._step(self._begin)
            self.active, self._behind = [], self.active
            self._end = time.monotonic() + self.patience.whole
            self._finish_rounds()
        except _StoppedError:
            return None
        except KeyboardInterrupt as error:
            self.give_up()
            for note in self.outcomes.notes(str(error)):
                error.add_note(note)
            raise
        finally:
            self.give_up(waiting=False)
        return {replica: str(failure) for replica, failure in self.outcomes.failures().items()}

    def interrupt(self) -> None:
        self._stop.set()

    def give_up(self, *, waiting: bool = True) -> None:
        """Leave every replica safe. One that is slow to answer is seen to when it does."""
        self._stop.set()
        self.active, self._behind = [], []
        self._copies = self._replay = None
        futures = list(map(self.outcomes.drop, filter(self.outcomes.is_open, self.replicas)))
        wait(futures, self.patience.stopping if waiting else 0)

    def _begin(self, replica: Replica, *, again: bool = False) -> None:
        sent = self.sent
        options = {"staged": sent.staged, "hashed": sent.hashed, "catching_up": self._repeats}
        buffers = sent.buffers
        if buffers and (sent.hashed or again or self._repeats):  # each bucket is copied in turn
            buffers = [max(buffers)]
        replica.begin(sent.plan, sent.number, buffers=buffers, again=again, **options)

    def _open(self) -> None:
        """A step of its own, as a replica that is still draining has no hold on any bucket."""
        for each in [it for it in self.active if self._members.is_removed(it)]:
            if each.state is State.CHECKED:
                self._drop(each, TransferError("It was removed."))
        if any(each.state is State.CHECKED for each in self.active):
            self._behind += self._step(self._open_one, self._is_late_to_open)

    def _open_one(self, replica: Replica) -> None:
        replica.open(functools.partial(self._check, replica))

    def _load(self, bucket: Bucket) -> None:
        outgoing = OutgoingBucket(bucket)
        late = self._step(lambda replica: replica.send(outgoing), self._is_late_to_load)
        allowed = _SLOWER * min((self._seconds[each] for each in self.active), default=0)
        for each in self.active:
            self._lag[each] += max(self._seconds[each] - allowed, 0)
        for each in late:
            if not self._can_repeat():
                self._drop(each, TransferError(_CANNOT_CATCH_UP))
                continue
            self._overtaken.add(each)
            each.submit(functools.partial(self._rewind, each))
            self._behind.append(each)

    def _commit(self) -> None:
        def commit(replica: Replica) -> None:
            check = functools.partial(self._check, replica)
            replica.commit(self.sent.hash, check, functools.partial(self._announce, replica))
            self._members.note_commit(replica, self.sent)
            self.outcomes.note_commit(replica)

        self._step(commit, lambda *_: self._keeps_laggards_paused())
        self.active = []

    def _announce(self, replica: Replica) -> None:
        if not self._repeats:
            self._members.announce(self.sent)

    def _finish_rounds(self) -> None:
        while self._behind:
            self._next_round()
        # Also for those that were dropped, so that the error can say how they are left.
        while busy := [each for each in self.replicas if not self.outcomes.is_settled(each)]:
            self._check()
            is_overdue = time.monotonic() > self._end
            self._drop_overdue(busy, self._end)
            if is_overdue:
                return
            time.sleep(TICK)

    def _next_round(self) -> None:
        """For those left behind that have answered by now. Paused ones with a clean start first."""
        while not (ready := [each for each in self._behind if each.busy_for() is None]):
            self._check()
            self._drop_overdue(self._behind, self._end)
            self._behind = [each for each in self._behind if self.outcomes.is_open(each)]
            if not self._behind:
                return
            time.sleep(TICK)
        self._behind = [
            each for each in self._behind if self.outcomes.is_open(each) or each not in ready
        ]
        ready = [each for each in ready if self.outcomes.is_open(each)]
        self.active = [each for each in ready if each.state is not State.IDLE] or ready
        self._behind = [each for each in self._behind if each not in self.active]
        if not self.active:
            return
        self.active[0].routes.transports.take_back()
        try:
            buckets = self._buckets()
            if self.active[0].state is State.IDLE:
                self._overtaken.difference_update(self.active)
                self._step(functools.partial(self._begin, again=True))
            for bucket in buckets:
                self._open()
                self._load(bucket)
                if not self.active:
                    break
        except Exception as error:  # noqa: BLE001  (raised once the others have gone on)
            self._check()
            for each in list(self.active):
                self._drop(each, error)
        self._commit()

    def _step(
        self,
        step: Callable[[Replica], None],
        is_late: Callable[[Replica, float, float | None], bool] = lambda *_: False,
    ) -> list[Replica]:
        """Returns the replicas that were not waited for.

        `is_late` gets the seconds so far, and those of the quickest that is paused and waits.
        """
        self._check()
        patience, started = self.patience, time.monotonic()
        due = min(started + patience.whole, self._end) - (patience.whole - patience.step)
        seconds = self._seconds = {}

        def attempt(replica: Replica) -> None:
            deadline = replica.routes.deadline
            if replica in self.outcomes.dropped:
                return
            deadline.restart(max(due - time.monotonic(), 0))
            try:
                step(replica)
            except _StoppedError:
                pass  # whoever stopped it has it made safe
            except Exception as error:  # noqa: BLE001  (raised once the others have gone on)
                if replica not in self._overtaken or deadline.remaining() <= 0:
                    self.outcomes.fail(replica, error)
            seconds[replica] = time.monotonic() - started

        pending: dict[Replica, Future[None]] = {
            each: each.submit(functools.partial(attempt, each)) for each in self.active
        }
        futures, late = list(pending.values()), list[Replica]()
        while wait(pending.values(), TICK).not_done:
            self._check()
            end = min(started + patience.whole, self._end)
            self._drop_overdue([it for it in pending if not pending[it].done()], end)
            waiting = [
                seconds[it] for it in list(seconds) if it.is_paused and self.outcomes.is_open(it)
            ]
            so_far, quickest = time.monotonic() - started, min(waiting, default=None)
            pending = {
                it: f for it, f in pending.items() if not (f.done() or it in self.outcomes.dropped)
            }
            late += [each for each in pending if is_late(each, so_far, quickest)]
            pending = {it: future for it, future in pending.items() if it not in late}
        for future in futures:
            if future.done():
                future.result()  # an exit or an interrupt that an engine in this process raised
        self.active = [
            each for each in self.active if self.outcomes.is_open(each) and each not in late
        ]
        self._check()
        return late

    def _is_late_to_open(self, replica: Replica, so_far: float, quickest: float | None) -> bool:
        """A slow drain is no fault, so without a way to catch up it is waited for."""
        if quickest is None or so_far < quickest + self.patience.grace:
            return False
        return self._can_repeat() or free_host_memory() >= 2 * self.sent.plan.total_bytes

    def _is_late_to_load(self, replica: Replica, so_far: float, quickest: float | None) -> bool:
        if quickest is None:  # only once, or two slow replicas would take turns for ever
            late = so_far > self.patience.long and self._keeps_laggards_paused()
            if not late or replica in self._gave_way:
                return False
            self._gave_way.add(replica)
            return True
        if not self._can_repeat():
            return so_far > _SLOWER * quickest + self.patience.long
        return so_far + self._lag[replica] > _SLOWER * quickest + self.patience.grace

    def _keeps_laggards_paused(self) -> bool:
        return any(each.is_paused and each.busy_for() is None for each in self._behind)

    def _can_repeat(self) -> bool:
        return self._replay is not None or self._copies is not None

    def _buckets(self) -> Iterable[Bucket]:
        return (self._replay or self.sent.buckets)()

    def _leave_copy(self) -> None:
        """A delta's buckets did not come this way, so they are copied from its baseline."""
        if (copies := self._copies) is not None:
            self.sent.replay = copies
            return
        with contextlib.suppress(QExportError):  # a replica that needs it will be told why
            copies = BucketCopies()
            for bucket in self._buckets():
                copies.add(bucket)
            self.sent.replay = copies

    def _drop_overdue(self, busy: Sequence[Replica], end: float) -> None:
        for each in list(busy):
            if self._members.is_removed(each) and (each.busy_for() or 0) > self.patience.grace:
                self._drop(each, TransferError("It was removed."))
            elif time.monotonic() > end:
                self._drop(each, TransferError(f"No answer within {self.patience.timeout:g} s."))

    def _drop(self, replica: Replica, error: Exception) -> None:
        if self.outcomes.is_open(replica):
            is_idle = replica.busy_for() is None
            self.active = [each for each in self.active if each is not replica]
            wait([self.outcomes.drop(replica, error)], self.patience.grace if is_idle else 0)

    def _rewind(self, replica: Replica) -> None:
        if self.outcomes.is_open(replica):
            self.outcomes.recover(replica)

    def _check(self, replica: Replica | None = None) -> None:
        if self._stop.is_set() or replica in self.outcomes.dropped:
            raise _StoppedError("This update was given up.")

    def _require_replicas(self) -> None:
        if self.outcomes.is_over():
            self.outcomes.require_success()
