"""Pauses that leave no request half answered. SGLang has none that waits.

Its front end has a gate for new requests, and its schedulers a pause. `/pause_generation` closes
the one and sets the other, and `/continue_generation` undoes both. So the engine is paused, asked
whether a request is under way, and if one is, drained and paused again. So a drain that lets a
request slip in costs another, and mixes nothing.
"""

import time
from concurrent import futures

from qexport.engines.base import Settings
from qexport.engines.http import RefusedError, Server
from qexport.transport.deadline import in_background
from qexport.worker.sglang import MARK
from qexport.worker.sglang.handshake import RequestMark

_LONGEST_WAIT = 0.25
_FEWEST_WRITERS, _MOST_WRITERS = 16, 128
_RUNNING = "the pause, which waits for running requests"


class Pause:
    """Args:
    mark: For a plugin that keeps the lease. It lets the schedulers run behind a closed gate.
    from_disk: Updates open no session, so there is none to end by mistake.
    """

    def __init__(
        self, server: Server, settings: Settings, mark: RequestMark | None, *, from_disk: bool
    ) -> None:
        self._server, self._settings, self._mark = server, settings, mark
        self._from_disk = from_disk

    def take(self, half_written: bool) -> None:
        if self._settings.in_flight == "keep":
            # Retracted requests give their cache up, which a flush needs, and go on afterwards.
            self._pause("retract" if self._settings.flush_cache else "in_place")
            return
        writers = _FEWEST_WRITERS
        # A paused scheduler overlooks its queue, where a retracted request may be: the overlap
        # scheduler takes one back only in the step after its last running one has ended. So it is
        # asked while it runs, too. With the plugin, that also holds if somebody else has paused it.
        may_have_queue = not half_written and (self._mark is not None or not self._is_idle())
        self._pause("in_place")
        while may_have_queue or not self._is_idle():
            may_have_queue = False
            if half_written:  # they can go on with neither version
                self._pause("retract")
                self._pause("abort")
            elif self._mark is not None:
                self._pause("in_place", op="drain")
                if self._settings.in_flight == "abort":
                    self._pause("abort")
                self._wait_until_idle()
            elif self._settings.in_flight == "abort":
                self.resume()  # an aborted request leaves with its next step
                self._pause("abort")
                self._wait_until_idle()
            else:
                self.resume()
                self._drain_behind(writers)
                writers = min(2 * writers, _MOST_WRITERS)
            self._pause("in_place")

    def resume(self) -> None:
        self._server.post("/continue_generation", {"torch_empty_cache": False, **self._rid()})

    def _pause(self, mode: str, op: str = "update") -> None:
        self._server.post("/pause_generation", {"mode": mode, **self._rid(op)})

    def _rid(self, op: str = "update") -> dict[str, str]:
        return {"rid": self._mark.model_copy(update={"op": op}).rid} if self._mark else {}

    def _is_idle(self) -> bool:
        """Both routes refuse unless every scheduler is idle. A paused one may have a queue."""
        try:
            if self._settings.flush_cache:
                self._server.post("/flush_cache")
            else:  # no memory has this tag
                self._server.post("/release_memory_occupation", {"tags": [MARK]})
        except RefusedError as error:
            if error.status != 400:
                raise
            return False
        return True

    def _wait_until_idle(self) -> None:
        # The flush could wait, but would turn others away meanwhile, even if its trainer had died.
        started = time.monotonic()
        while not self._is_idle():
            time.sleep(min(0.005 + (time.monotonic() - started) / 20, self._patience()))
            self._patience()  # or the next request would take the blame

    def _patience(self) -> float:
        """How long to wait before asking again. Raises if the update is out of time or given up."""
        self._server.deadline.check()
        return min(self._server.deadline.left(_RUNNING), _LONGEST_WAIT)

    def _drain_behind(self, count: int) -> None:
        """Returns when running requests have ended, and new ones are still held for a moment.

        An update waits for the front end's lock, which each running request shares, and new ones
        wait for every such writer. These write nothing. The first to return tells that the engine
        is drained, and the others hold new requests back until the pause arrives. Nobody waits for
        them: if a request does slip in, they return only after the update.
        """
        writers = [in_background(self._write_nothing) for _ in range(count)]
        waiting = [each for each in writers if not each.done()] or writers
        while not (done := futures.wait(waiting, self._patience(), futures.FIRST_COMPLETED).done):
            pass
        self._patience()
        for each in done:
            each.result()

    def _write_nothing(self) -> None:
        # Data parallelism refuses the second route before it takes the lock.
        route = "/end_weight_update" if self._from_disk else "/plugin_weight_update"
        try:
            self._server.post(route, {"handler": MARK, "flush_cache": False})
        except RefusedError as error:
            if error.status != 400:  # there is no such session, or no such handler
                raise
