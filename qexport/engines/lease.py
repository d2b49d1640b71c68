"""A trainer's end of the lease on an engine's update. `qexport.worker.lease` is the other."""

import logging
import os
import socket
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, Protocol

from qexport.errors import TransferError
from qexport.transport.deadline import Deadline, on_callers_streams
from qexport.wire import messages
from qexport.wire.messages import Holder, LeaseState, Message, Reply
from qexport.worker.lease import LOST, POLLS, RENEWALS, TERM, LeaseHeldError, LeaseLostError

log = logging.getLogger(__name__)

_SIGNS_OF_LIFE = 2  # the first may be a message that outlived its trainer


class UpdateLease(Protocol):
    """Attributes:
    token: For the messages to the workers, while they have granted the lease.
    lost: Since the last `claim`, the engine restarted or another trainer took it over.
    """

    token: int | None
    lost: bool

    def claim(self, version: int | None) -> None:
        """Raises `LeaseHeldError` if a trainer that lives has it."""

    def confirm(self) -> None:
        """Call before a request that the engine takes from anyone. Raises `LeaseLostError`."""

    def release(self) -> None:
        """Never raises, and does nothing unless the lease is held."""


class RenewedLease:
    """The lease in an engine's workers. A thread renews it from `claim` to `release`.

    Args:
        ask: Returns each worker's reply within the message's `seconds`. Two threads may call it.
        deadline: Bounds every call but the renewals.
        rank: That of the worker whose reply comes first.
    """

    def __init__(
        self,
        ask: Callable[[Message], list[Reply]],
        sender: str,
        deadline: Deadline,
        rank: int = 0,
    ) -> None:
        self.token: int | None = None
        self.lost = False
        self._ask, self._sender, self._deadline, self._rank = ask, sender, deadline, rank
        self._confirmed = 0.0  # when the last message that found it held was sent
        self._renewer: tuple[threading.Thread, threading.Event] | None = None

    def claim(self, version: int | None) -> None:
        """Asks until the lease is free, or its holder has shown that it lives."""
        self.release()
        self.lost, holder, beats = False, this_trainer(version), set()
        pause = holder.term / RENEWALS / POLLS
        while True:
            sent, seconds = time.monotonic(), self._deadline.left("claim")
            state = self._tell(messages.ClaimMessage, seconds, holder=holder, rank=self._rank)
            if state is None:
                self.lost = True
                raise LeaseLostError(LOST)
            if state["token"] is not None:
                break
            beats.add(state["beats"])
            if len(beats) > _SIGNS_OF_LIFE:
                raise LeaseHeldError(state["holder"])
            if self._deadline.remaining() < 2 * pause:
                remedy = f"To replace one that has died, send with a `timeout` of {2 * TERM:g} s."
                raise LeaseHeldError(state["holder"], remedy)
            time.sleep(pause)
        self.token, self._confirmed = state["token"], sent
        stop = threading.Event()
        # By a weak reference, so that a connection that is dropped in an update lets it lapse.
        arguments = weakref.WeakMethod(self._renew), self.token, stop
        keep = on_callers_streams(_keep)  # or its requests would make a context on the first GPU
        thread = threading.Thread(target=keep, args=arguments, name="qexport-lease", daemon=True)
        thread.start()
        self._renewer = thread, stop

    def confirm(self) -> None:
        """It asks only if the renewals have fallen behind, as they do while a trainer is frozen."""
        token = self.token
        if token is None:
            return
        # A late answer may be from before a freeze. Two in a row are from an engine that is busy.
        for _ in range(2):
            # The other half of the term is the request's, to get there.
            if not self.lost and time.monotonic() - self._confirmed > TERM / 2:
                self._renew(token, self._deadline.left("renew"))
        if self.lost:
            raise LeaseLostError(LOST)

    def release(self) -> None:
        (token, self.token), (renewer, self._renewer) = (self.token, None), (self._renewer, None)
        if renewer is None:
            return
        thread, stop = renewer
        stop.set()
        try:
            if not self.lost:
                seconds = min(self._deadline.left("release"), TERM)
                self._tell(messages.ReleaseMessage, seconds, lease=token)
        except Exception as error:  # noqa: BLE001  (the engine may be gone in any way)
            log.debug("The lease is left to lapse: %s", error)
        thread.join(max(0.0, min(self._deadline.remaining(), TERM)))

    def _renew(self, token: int, seconds: float) -> bool:
        sent = time.monotonic()
        state = self._tell(messages.RenewMessage, seconds, lease=token)
        held = state is not None and state["token"] == token
        if token == self.token:  # or the answer has come after its update
            if held:
                self._confirmed = max(self._confirmed, sent)
            else:
                self.lost = True
        return held

    def _tell(self, kind: type[Message], seconds: float, **fields: Any) -> LeaseState | None:
        reply = self._ask(kind(sender=self._sender, seconds=seconds, **fields))[0]
        if "error" in reply:
            raise TransferError(reply["error"])
        return reply.get("lease")


def this_trainer(version: int | None) -> Holder:
    host, version = socket.gethostname(), None if version is None else int(version)
    return Holder(host=host, pid=os.getpid(), version=version, since=time.time(), term=TERM)


def _keep(
    renew: "weakref.WeakMethod[Callable[[int, float], bool]]", token: int, stop: threading.Event
) -> None:
    while not stop.wait(TERM / RENEWALS) and (call := renew()) is not None:
        try:
            if not call(token, TERM):
                return
        except Exception as error:  # noqa: BLE001  (a busy engine answers late)
            log.debug("The lease was not renewed: %s", error)
        del call
