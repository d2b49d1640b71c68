"""An engine's end of the lease that gives its update one owner at a time.

One worker decides who gets it, so two trainers cannot each win some. It hands out a token, which
grows with every grant. The holder's messages carry that token: the other workers learn the holder
from it, and every worker refuses an older one.
"""

import contextlib
import time
from collections import Counter
from collections.abc import Iterator

from qexport.errors import TransferError
from qexport.wire.messages import ClaimMessage, Holder, LeaseState, Message, Reply

LOST = "The engine restarted, or another trainer took it over."
TERM = 5.0
"""The seconds of silence after which a holder counts as dead."""
RENEWALS = 5
"""In a term."""
POLLS = 4
"""A rival's claims in the time between two renewals."""

_UNLEASED = "A trainer with an older qexport"
_HARMLESS = ("status", "probe", "detach")
_REMEMBERED = 256  # trainers whose claims may still come to something


class LeaseHeldError(TransferError):
    """Another trainer is updating the engine, and this one has changed nothing."""

    def __init__(self, holder: str, remedy: str = "") -> None:
        remedy = remedy or "One that has died is replaced within seconds."
        super().__init__(
            f"{holder} is updating it. Send once that update is over, or end that process, or give"
            f" each trainer engines of its own. {remedy}"
        )

    def __reduce__(self) -> tuple[object, ...]:
        return TransferError, self.args


class LeaseLostError(TransferError):
    """This trainer must leave the engine alone: it may be in another's update."""


class WorkerLease:
    """For one thread at a time. It reads only its own host's clock.

    A trainer that claims nothing, as in the first release, holds the lease for as long as it sends.
    That keeps out those who claim, but not its like, which may take turns with it at any pace.

    Args:
        rank: A claim names the rank that decides it.
    """

    def __init__(self, rank: int = 0) -> None:
        self._rank, self._token = rank, 0
        self._sender: str | None = None
        self._holder: Holder | None = None  # also `None` for a sender that claimed nothing
        self._heard, self._beats = 0.0, 0
        self._claimants: dict[str, Holder] = {}
        self._unanswered: Counter[str] = Counter()  # rivals' claims since the holder was heard

    def answer(self, message: Message) -> Reply:
        """To `claim`, `renew` or `release`. It is never an error, which some engines would drop."""
        if isinstance(message, ClaimMessage):
            if not self._claim(message):
                return Reply()
            mine = message.sender == self._sender and message.holder == self._holder
        elif mine := self._holds(message):
            self._hear()
            if message.op == "release":
                self._sender = self._holder = None
        holder = _UNLEASED if self._holder is None else str(self._holder)
        token = self._token if mine else None
        return Reply(lease=LeaseState(token=token, holder=holder, beats=self._beats))

    def is_anothers(self, sender: str) -> bool:
        """Whether a trainer that lives, other than `sender`, has claimed it."""
        return self._holder is not None and sender != self._sender and not self._lapsed()

    @contextlib.contextmanager
    def admitting(self, message: Message) -> Iterator[None]:
        """Around the work for any other message. The time inside is not the holder's silence."""
        if message.lease is not None:
            if not self._holds(message):
                raise LeaseLostError(LOST)
        elif message.op in _HARMLESS:
            if message.op == "detach" and message.sender == self._sender and not self._holder:
                self._sender = None
            yield
            return
        elif self.is_anothers(message.sender):
            raise LeaseHeldError(str(self._holder))
        else:
            self._sender, self._holder = message.sender, None
        try:
            yield
        finally:
            self._hear()

    def _claim(self, message: ClaimMessage) -> bool:
        """Returns whether this worker decides."""
        sender, holder = message.sender, message.holder
        last = self._claimants.pop(sender, holder)
        is_late = holder.since < last.since and sender == self._sender and not self._lapsed()
        self._claimants[sender] = last if is_late else holder
        if len(self._claimants) > _REMEMBERED:
            oldest = next(iter(self._claimants))
            del self._claimants[oldest], self._unanswered[oldest]
        if message.rank != self._rank:
            return False
        self._unanswered[sender] += 1
        # After a long step, a renewal may be queued behind this claim. So the rival must have come
        # back for longer than a holder waits between two.
        patient = self._holder is None or self._unanswered[sender] > POLLS + 2
        if not is_late and (self._sender in (None, sender) or (self._lapsed() and patient)):
            self._sender, self._holder, self._token = sender, holder, self._token + 1
            self._hear()
        return True

    def _holds(self, message: Message) -> bool:
        token, sender = message.lease, message.sender
        # A token from before a restart is of a trainer whose claim this worker has not seen.
        if token is not None and token > self._token and sender in self._claimants:
            self._sender, self._holder, self._token = sender, self._claimants[sender], token
        return self._holder is not None and (token, sender) == (self._token, self._sender)

    def _hear(self) -> None:
        self._heard, self._beats = time.monotonic(), self._beats + 1
        self._unanswered.clear()

    def _lapsed(self) -> bool:
        term = TERM if self._holder is None else self._holder.term
        return time.monotonic() - self._heard >= term
