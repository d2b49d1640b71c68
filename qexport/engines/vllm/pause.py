"""Stops a vLLM server so that no answer goes on under other weights, and sets it going again."""

import contextlib
import copy
import logging
import math
import time
from concurrent.futures import wait
from typing import Any

from qexport.engines.base import InFlight
from qexport.engines.http import RefusedError, Server
from qexport.errors import TransferError
from qexport.transport.deadline import in_background
from qexport.worker.vllm import LEASE_TAG

log = logging.getLogger(__name__)

_REMEDY = "With this release's plugin, they are finished first."
_ABORTED = (
    "The requests in vLLM's queue were aborted, since it may have preempted some, and its own pause"
    f' does not wait for those. {_REMEDY} With in_flight="keep", they go on under the new version.'
)
_CANNOT_TELL = (
    "vLLM's own pause does not wait for preempted requests, and its metrics may not show them."
    f' Such an answer can come from two versions, unless in_flight="abort". {_REMEDY}'
)
_PREEMPTIONS = "vllm:num_preemptions_total"
_WAITING = "vllm:num_requests_waiting"
_COUNTS_AT_ONCE = (0, 35)  # 0.24 counts a preemption only when the request runs again
_METRICS_LAG_SECONDS = 1.0
_ADMISSION_SECONDS = 1.0
_CHECK_SECONDS = 0.1
_SHRINKS_TO = 0.75


class ServerPause:
    """Sleep at level 0 only stops the scheduler. New requests queue, where /pause turns them away.

    Attributes:
        drains: The server's plugin has `wait` finish preempted requests too.
    """

    def __init__(
        self, server: Server, mode: InFlight, config: Any, release: tuple[int, int] | None
    ) -> None:
        self.drains = False
        self._server, self._mode = server, mode
        parallel = config.get("parallel_config") or {}
        self._in_lockstep = parallel.get("data_parallel_size", 1) > 1 and parallel["is_moe_model"]
        self._counts_at_once = release is not None and release >= _COUNTS_AT_ONCE
        self._unanswered = False
        self._settled = 0.0  # the preemptions whose requests are known to have left the queue

    def notes(self) -> list[str]:
        if self.drains or self._mode != "wait":
            return []
        tells = self._counts_at_once and self._server.gauge(_PREEMPTIONS) is not None
        return [] if tells else [_CANNOT_TELL]

    def pause(self, *, paused: bool, asleep: bool, half_updated: bool) -> list[str]:
        """One that is `paused` may be draining still, for a trainer that has died or given up."""
        if paused and half_updated:
            return []  # it stopped before it was written, and a mixture would run it to pause again
        if asleep:  # nothing can run, and /sleep would erase the metrics' record of what sleeps
            mode = "keep" if self._mode == "wait" else self._mode
            self._server.post("/pause", mode=mode, clear_cache=False)
        elif self._mode == "wait" and not self.drains:
            return self._drain_by_metrics(may_resume=not paused)
        else:
            self._stop(self._mode)
        return []

    def resume(self, renewal: str | None = None) -> None:
        """Unlike /resume, this leaves a server stopped while any of its memory sleeps.

        With a `renewal`, the plugin checks the lease itself. So the request waits for no
        confirmation, and an engine that has stalled finds it when it goes on.
        """
        if self._unanswered and self._in_lockstep:
            self._stop("keep")  # such engines refuse to resume until their pause has ended
        server, tags = copy.copy(self._server), ["scheduling"]
        if renewal is not None:
            server.guard, tags = None, [*tags, LEASE_TAG + renewal]
        server.post("/wake_up", tags=tags)
        self._unanswered = False

    def _stop(self, mode: InFlight) -> None:
        self._unanswered = True
        reply = in_background(lambda: self._server.post("/sleep", level=0, mode=mode))
        while not wait([reply], _CHECK_SECONDS).done:  # the request has the deadline
            try:
                self._server.deadline.check()
            except TransferError:
                with contextlib.suppress(RefusedError):  # its engines do not agree yet
                    if self._server.get("/is_sleeping")["is_sleeping"]:
                        raise  # no sooner, or the resume could overtake the pause
        reply.result()
        self._unanswered = False

    def _drain_by_metrics(self, *, may_resume: bool) -> list[str]:
        """vLLM does not tell preempted requests from new ones, so its queue may have to be emptied.

        It runs on for as long as each drain leaves it markedly shorter. The rest is aborted.
        """
        before, notes = math.inf, list[str]()
        self._settle(0)
        while True:
            self._stop("wait")
            self._wait_for_metrics()
            count = self._server.gauge(_PREEMPTIONS)
            if not count or count == self._settled:
                return notes
            if not (waiting := self._server.gauge(_WAITING)):
                break
            if not may_resume or waiting > _SHRINKS_TO * before:
                log.warning("%s: %s", self._server.name, _ABORTED)
                self._stop("abort")
                notes.append(_ABORTED)
                break
            before = waiting
            self.resume()
            self._settle(_ADMISSION_SECONDS)
        self._settled = count
        return notes

    def _settle(self, seconds: float) -> None:
        """Once the queue is seen empty, every request that was preempted before runs or is done."""
        end = time.monotonic() + seconds
        while self._counts_at_once and (count := self._server.gauge(_PREEMPTIONS)):
            if self._server.gauge(_WAITING) == 0:
                self._settled = count
            if count == self._settled or time.monotonic() >= end:
                return
            time.sleep(_CHECK_SECONDS)

    def _wait_for_metrics(self) -> None:
        """Until they are those of the drain's last step. A pause's reply can overtake them."""
        end = time.monotonic() + _METRICS_LAG_SECONDS
        while self._server.gauge("vllm:num_requests_running") and time.monotonic() < end:
            time.sleep(0.01)
