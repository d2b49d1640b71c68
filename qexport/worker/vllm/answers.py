"""Says which version computed an answer, for a vLLM that does not. It runs in the engine core.

A request asks for it in `vllm_xargs`. The version then takes the place of its `stop_reason`, the
one field of each choice that goes from the scheduler to the client as it is.
"""

from collections.abc import Callable
from typing import Any

from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.engine.core import EngineCore

from qexport.worker.vllm import LABEL_METHOD, VERSION_FIELD
from qexport.worker.vllm.drain import has_begun
from qexport.worker.vllm.wrapping import wrap


def install() -> None:
    if "weight_version" in EngineCoreOutputs.__struct_fields__:
        return
    wrap(Scheduler, "_free_request", _finish)
    if hasattr(EngineCore, "set_weight_version"):  # from 0.27
        wrap(EngineCore, "set_weight_version", _set_version)
    else:
        wrap(EngineCore, "collective_rpc", _call_workers)


def _set_version(set_version: Callable[[str], None], core: Any, weight_version: str) -> None:
    set_version(weight_version)
    _relabel(core.scheduler, weight_version)


def _call_workers(
    call: Callable[..., Any],
    core: Any,
    method: object,
    timeout: float | None = None,
    args: tuple[Any, ...] = (),
    kwargs: dict[str, Any] | None = None,
) -> Any:
    replies = call(method, timeout, args, kwargs)
    if method == LABEL_METHOD and args and args[0]:
        _relabel(core.scheduler, args[0])
    return replies


def _relabel(scheduler: Any, label: str) -> None:
    """A request that is under way now has no one version."""
    scheduler.qexport_label = label
    for request in filter(has_begun, scheduler.requests.values()):
        request.qexport_spans_versions = True


def _finish(free: Callable[..., Any], scheduler: Any, request: Any, *args: Any, **kw: Any) -> Any:
    asked = getattr(request.sampling_params, "extra_args", None) or {}
    if VERSION_FIELD in asked and not hasattr(request, "qexport_spans_versions"):
        request.stop_reason = f"{VERSION_FIELD}={getattr(scheduler, 'qexport_label', 'default')}"
    return free(request, *args, **kw)
