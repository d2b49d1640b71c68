"""What the plugin adds to a scheduler's control requests: the lease, the drain and the way back."""

import functools
import json
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from sglang.srt.distributed.communication_op import control_request_all_gather_object
from sglang.srt.managers import io_struct
from sglang.srt.runtime_context import get_parallel

from qexport.errors import QExportError, TransferError
from qexport.transport.broadcast import check_reachable
from qexport.wire.messages import Reply, read_message
from qexport.worker.lease import LOST, LeaseLostError, WorkerLease
from qexport.worker.sglang.handshake import RequestMark

Hook = Callable[..., Any]

# Ranks must all refuse a request or all take it, or some would wait for the others. The rank that
# decides is ahead of the rest, and reads a clock. So requests are judged by a second record, which
# on every rank learns only from the messages that all of them get.
_decider, _follower = WorkerLease(rank=0), WorkerLease(rank=-1)

_admitted: tuple[str, int | None] | None = None  # the sender and token of the last marked request

groups: list[str] = []
"""The last that a holder of the lease had this scheduler join."""


def answer(text: str) -> str:
    """To one of the lease's messages. All ranks but the first say nothing."""
    try:
        message = read_message(text)
    except QExportError as error:
        return json.dumps(Reply(error=str(error)))
    _follower.answer(message)
    parallel = get_parallel()
    decides = not (parallel.dp_rank or parallel.pp_rank or parallel.tp_rank)
    return json.dumps(_decider.answer(message) if decides else Reply())


def why_taken(rid: str | None) -> str | None:
    """For the handshake, which is all that a trainer with the first release asks."""
    mark = RequestMark.read(rid)
    if _decider.is_anothers(mark.sender if mark else ""):
        return "Another trainer is updating it. Send once that update is over."
    return None


def fenced(reply: str | None, hook: Hook | None = None) -> Hook:
    """A hook that refuses a request whose lease has ended. `reply` names the answer's class."""

    def run(original: Hook, owner: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        if _is_late(getattr(request, "rid", None), may_be_held=reply is None):
            return getattr(io_struct, reply)(success=False, message=LOST) if reply else None
        call = functools.partial(hook, original) if hook else original
        return call(owner, request, *args, **kwargs)

    return run


def _is_late(rid: object, may_be_held: bool) -> bool:
    """While its KV cache is released, SGLang holds pauses and resumes back, past their update's
    end. They count until another update has begun."""
    global _admitted
    if (mark := RequestMark.read(rid)) is None:
        return False
    try:
        with _follower.admitting(mark):
            _admitted = mark.sender, mark.lease
            return False
    except LeaseLostError:
        return not (may_be_held and _admitted == (mark.sender, mark.lease))


def pause(original: Hook, scheduler: Any, request: Any) -> Any:
    """The front end has closed its gate by now. For a drain, what has passed it runs on."""
    mark = RequestMark.read(getattr(request, "rid", None))
    if mark is None or mark.op != "drain":
        return original(scheduler, request)
    resume = io_struct.ContinueGenerationReqInput(torch_empty_cache=False)
    return scheduler.continue_generation(resume)


def join(original: Hook, manager: Any, request: Any) -> Any:
    """The earlier group goes, as its trainer may be dead. One that lives joins again."""
    if RequestMark.read(getattr(request, "rid", None)) is None:
        return original(manager, request)
    if problem := _why_unreachable(request.master_address, request.master_port):
        return io_struct.InitWeightsUpdateGroupReqOutput(success=False, message=problem)
    while groups:
        earlier = io_struct.DestroyWeightsUpdateGroupReqInput(group_name=groups.pop())
        manager.destroy_weights_update_group(earlier)
    groups.append(request.group_name)
    return original(manager, request)


def receive(original: Hook, manager: Any, request: Any) -> Any:
    """SGLang would wait 30 minutes for a frozen trainer. Under NCCL a timeout would end it."""
    mark = RequestMark.read(getattr(request, "rid", None))
    joined = manager.tp_worker.model_runner.weight_updater._model_update_group  # noqa: SLF001
    group = joined.get(request.group_name)
    if mark is not None and group is not None and dist.get_backend(group) == "gloo":
        group.set_timeout(timedelta(seconds=mark.seconds))
    return original(manager, request)


def _why_unreachable(host: str, port: int) -> str | None:
    """The same on every rank. SGLang would try for 30 minutes, and serve nothing meanwhile."""
    problem = None
    try:
        check_reachable(host, port)
    except TransferError as error:
        problem = str(error)
    return next(filter(None, control_request_all_gather_object(problem)), None)
