"""Makes vLLM's `wait` pause finish the requests that were preempted. It runs in the engine core.

vLLM waits only for requests that hold KV blocks. One that lost them is back in the queue with the
tokens that it has, and would go on under the new weights.
"""
# ruff: noqa: SLF001

from collections.abc import Callable
from typing import Any

from vllm.v1.core.sched.interface import PauseState
from vllm.v1.core.sched.request_queue import RequestQueue
from vllm.v1.engine.core import DPEngineCoreProc, EngineCoreProc
from vllm.v1.request import RequestStatus

from qexport.worker.vllm.wrapping import wrap


class Drain:
    """Stands in for two methods of one scheduler.

    Attributes:
        wanted: A pause that waits is under way, and the model can run.
        repeated: The last pause found the engine paused, and gave it nothing more to run.
    """

    def __init__(self, scheduler: Any) -> None:
        self.wanted = self.repeated = False
        self._scheduler = scheduler
        self._schedule, self._count = scheduler.schedule, scheduler.get_num_unfinished_requests
        scheduler.schedule, scheduler.get_num_unfinished_requests = self.schedule, self.count

    def count(self) -> int:
        """Its callers only ask whether there are any, so the queues are searched last."""
        return self._count() or int(self._has_preempted())

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        """A step as if nothing were paused, and the requests that have not begun were not there."""
        if not self._has_preempted():
            return self._schedule(*args, **kwargs)
        held = [(queue, [it for it in queue if not has_begun(it)]) for queue in self._queues()]
        for queue, requests in held:
            queue.remove_requests(requests)
        self._scheduler._pause_state = PauseState.UNPAUSED  # its setter would log every step
        try:
            return self._schedule(*args, **kwargs)
        finally:
            self._scheduler._pause_state = PauseState.PAUSED_NEW
            for queue, requests in held:
                for request in requests:
                    queue.add_request(request)

    def _has_preempted(self) -> bool:
        if not self.wanted or self._scheduler.pause_state != PauseState.PAUSED_NEW:
            return False
        return any(has_begun(request) for queue in self._queues() for request in queue)

    def _queues(self) -> list[Any]:
        """Their names and their number differ between releases."""
        return [it for it in vars(self._scheduler).values() if isinstance(it, RequestQueue)]


def has_begun(request: Any) -> bool:
    """A stream that waits for its client's next input does not count: that may never come."""
    begun = request.num_preemptions or request.num_computed_tokens or request.num_output_tokens
    return bool(begun) and request.status != RequestStatus.WAITING_FOR_STREAMING_REQ


def install() -> None:
    wrap(EngineCoreProc, "pause_scheduler", _pause)
    wrap(DPEngineCoreProc, "_pause_complete", _pause_complete)


def _pause(pause: Callable[..., Any], core: Any, mode: str = "abort", *args: Any, **kw: Any) -> Any:
    if not hasattr(core, "qexport_drain"):
        core.qexport_drain = Drain(core.scheduler)
    drain, state = core.qexport_drain, core.scheduler.pause_state
    drain.wanted = mode == "wait" and not core.model_executor.is_sleeping
    unchanged = mode == "wait" and state == PauseState.PAUSED_NEW
    drain.repeated = unchanged or (mode == "keep" and state != PauseState.UNPAUSED)
    # A stream's next input may come after the pause has ended, when the model must not run.
    if (ended := pause(mode, *args, **kw)) is None:
        drain.wanted = False
    else:
        ended.add_done_callback(lambda _: setattr(drain, "wanted", False))
    return ended


def _pause_complete(complete: Callable[[], bool], core: Any) -> bool:
    """The engines of a mixture agree on a pause by dummy passes, and once is enough.

    A second round would run a model that may be half updated. And an engine that hears of it just
    after the first has ended would wait for the others for ever.
    """
    return not core.has_work() if core.qexport_drain.repeated else complete()
