"""Pauses that leave no request half answered. SGLang has none that waits.

Its front end has a gate for new requests, and its schedulers a pause. `/pause_generation` closes
the one and sets the other, and `/continue_generation` undoes both. So the engine is paused, asked
whether a request is under way, and if one is, drained and paused again. Only that answer is
trusted: a drain that lets a request slip in costs another, and mixes nothing.
"""

import time
from concurrent import futures

from qexport.engines.base import Settings
from qexport.engines.http import RefusedError, Server
from qexport.transport.deadline import in_background
from qexport.worker.sglang import DRAIN, MARK

_FEWEST_WRITERS, _MOST_WRITERS = 16, 128
_RUNNING = "the pause, which waits for running requests"


class Pause:
    """Args:
    plugin_drains: The plugin lets the schedulers run behind a closed gate.
    from_disk: Updates open no session, so there is none to end by mistake.
    """

    def __init__(
        self, server: Server, settings: Settings, *, plugin_drains: bool, from_disk: bool
    ) -> None:
        self._server, self._settings = server, settings
        self._plugin_drains, self._from_disk = plugin_drains, from_disk

    def take(self, half_written: bool) -> None:
        if self._settings.in_flight == "keep":
            # Retracted requests give their cache up, which a flush needs, and go on afterwards.
            self._pause("retract" if self._settings.flush_cache else "in_place")
            return
        writers = _FEWEST_WRITERS
        self._pause("in_place")
        while not self._is_idle():
            if half_written:  # they can go on with neither version
                self._pause("retract")
                self._pause("abort")
            elif self._settings.in_flight == "abort":
                resume(self._server)  # an aborted request leaves with its next step
                self._pause("abort")
                self._wait_until_idle()
            elif self._plugin_drains:
                self._pause("in_place", rid=DRAIN)
                self._wait_until_idle()
            else:
                resume(self._server)
                self._drain_behind(writers)
                writers = min(2 * writers, _MOST_WRITERS)
            self._pause("in_place")

    def _pause(self, mode: str, **more: str) -> None:
        self._server.post("/pause_generation", {"mode": mode, **more})

    def _is_idle(self) -> bool:
        """Both routes refuse unless every scheduler is idle. One that is paused may have a queue.

        That queue holds only new requests: a scheduler takes a retracted one back in the step in
        which it lets go of its last running one.
        """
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
            interval = min(0.005 + (time.monotonic() - started) / 20, 0.25)
            time.sleep(min(interval, self._server.deadline.left(_RUNNING)))
            self._server.deadline.left(_RUNNING)

    def _drain_behind(self, count: int) -> None:
        """Returns when running requests have ended, and new ones are still held for a moment.

        An update waits for the front end's lock, which each running request shares, and new ones
        wait for every such writer. These write nothing. The first to return tells that the engine
        is drained, and the others hold new requests back until the pause arrives. Nobody waits for
        them: if a request does slip in, they return only after the update.
        """
        writers = [in_background(self._write_nothing) for _ in range(count)]
        waiting = [each for each in writers if not each.done()] or writers
        seconds = self._server.deadline.left(_RUNNING)
        done, _ = futures.wait(waiting, seconds, futures.FIRST_COMPLETED)
        self._server.deadline.left(_RUNNING)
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


def resume(server: Server) -> None:
    server.post("/continue_generation", {"torch_empty_cache": False})
