"""Where the plugin enters SGLang. Each hook calls the original unless qexport asked.

Hooks also run in servers that qexport never updates, of any release, so they pass on the arguments
that they do not know.
"""

import contextlib
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from sglang.srt.constants import GPU_MEMORY_TYPE_WEIGHTS
from sglang.srt.distributed.communication_op import control_request_all_gather_object
from sglang.srt.managers.io_struct import BeginWeightUpdateReqOutput
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.runtime_context import get_parallel
from torch import nn

from qexport.worker.sglang import MARK, control, graphs
from qexport.worker.sglang.handshake import Greeting, RequestMark, WorkerState
from qexport.worker.sglang.reload import ModelReload
from qexport.worker.sglang.state import read_state

log = logging.getLogger(__name__)

Original = Callable[..., Any]

_LOADER = "sglang.srt.model_loader.loader"
_RUNNER = "sglang.srt.model_executor.model_runner.ModelRunner"
_UPDATER = "sglang.srt.model_executor.model_runner_components.weight_updater.WeightUpdater"
_SCHEDULER = "sglang.srt.managers.scheduler.Scheduler"
_MANAGER = "sglang.srt.managers.scheduler_components.weight_updater.SchedulerWeightUpdaterManager"


@dataclass
class _Served:
    """Kept on the model, under `MARK`.

    Attributes:
        kv_scales: Those of the start, or of the last update that every rank finished.
        stale_graphs: The CUDA graphs were captured with other scales.
    """

    reload: ModelReload | None = None
    state: WorkerState = field(default_factory=lambda: WorkerState(problem=_UNSEEN))
    kv_scales: list[float | None] | None = None
    stale_graphs: bool = False


_UNSEEN = "SGLang's --load-format builds the model in a way that the plugin does not see"


def register() -> None:
    for target, hook in _HOOKS.items():
        HookRegistry.register(target, hook, HookType.AROUND)


def _served(model: nn.Module) -> _Served:
    return vars(model).setdefault(MARK, _Served())


def _claimed(model: nn.Module) -> ModelReload | None:
    reload = _served(model).reload
    return reload if reload is not None and reload.claimed else None


@contextlib.contextmanager
def _noting(model: nn.Module) -> Iterator[_Served]:
    """A server must start whatever the plugin makes of its model. The handshake tells."""
    served = _served(model)
    try:
        yield served
    except Exception as error:
        log.exception("qexport's plugin cannot reload this model.")
        served.reload, served.state = None, WorkerState(problem=f"it failed with {error!r}")


def _create_model(original: Original, *args: Any, **kwargs: Any) -> nn.Module:
    model = original(*args, **kwargs)
    with _noting(model) as served:
        served.reload = ModelReload(model)
    return model


def _load_model(original: Original, runner: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(runner, *args, **kwargs)
    with _noting(runner.model) as served:
        if served.reload is not None:
            served.reload.note_repacking(torch.device(runner.device), runner.model_config.dtype)
    return result


def _initialize(original: Original, runner: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(runner, *args, **kwargs)
    with _noting(runner.model) as served:
        if absent := _unhooked():
            served.state = WorkerState(problem=f"this release of SGLang has no {absent[0]}")
        elif served.reload is not None:
            served.state = read_state(runner, served.reload)
        if get_parallel().pp_size > 1 and not runner.is_draft_worker:
            own = Greeting(stages=[served.state])
            _store().set(f"{MARK}/{dist.get_rank()}", own.model_dump_json())
    return result


def _unhooked() -> list[str]:
    """SGLang only logs a hook that it could not apply."""
    return [target for target in _HOOKS if target not in HookRegistry._patched]  # noqa: SLF001


def _store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()  # noqa: SLF001


def _other_stages() -> Iterator[WorkerState | None]:
    """Only the first stage's replies reach a client, so the others leave theirs in the store."""
    parallel = get_parallel()
    for stage in set(range(parallel.pp_size)) - {parallel.pp_rank}:
        key = f"{MARK}/{dist.get_rank() + (stage - parallel.pp_rank) * parallel.tp_size}"
        try:
            yield Greeting.read(_store().get(key)).stages[0] if _store().check([key]) else None
        except ValueError:  # another release of the plugin
            yield None


def _check_weights(original: Original, manager: Any, request: Any) -> Any:
    names = getattr(request, "skip_tensor_list", None) or []
    if names[:1] != [MARK]:
        return original(manager, request)
    text = control.answer(names[1]) if names[1:] else _greeting(manager, request.rid)
    runner = manager.tp_worker.model_runner
    checksums = runner.check_weights

    def with_text(*args: Any, **kwargs: Any) -> dict[str, Any]:
        return {**checksums(*args, **kwargs), "checksums": {MARK: text}}

    runner.check_weights = with_text
    try:
        return original(manager, request)
    finally:
        del runner.check_weights


def _greeting(manager: Any, rid: str | None) -> str:
    runner = manager.tp_worker.model_runner
    refusal = runner.weight_updater.load_rejection("an update") or control.why_taken(rid)
    if GPU_MEMORY_TYPE_WEIGHTS in manager.offload_tags:
        refusal = "It has released its weights' memory. Call /resume_memory_occupation first."
    now = {"refusal": refusal, "groups": control.groups}
    state = _served(runner.model).state.model_copy(update=now)
    return Greeting(stages=[state, *_other_stages()]).model_dump_json()


def _claim(manager: Any) -> ModelReload:
    served = _served(manager.tp_worker.model_runner.model)
    assert served.reload is not None  # the handshake said so
    if served.kv_scales is None:
        served.kv_scales = graphs.kv_scales(served.reload)
    served.reload.claim()
    return served.reload


def _is_ours(manager: Any, request: Any) -> bool:
    marked = request.rid == MARK or RequestMark.read(request.rid) is not None
    return marked and not _served(manager.tp_worker.model_runner.model).state.problem


def _begin(original: Original, manager: Any, request: Any) -> Any:
    if not _is_ours(manager, request):
        return original(manager, request)
    was_open = _claimed(manager.tp_worker.model_runner.model)
    reload = _claim(manager)
    if was_open:
        return BeginWeightUpdateReqOutput(success=True, message="Started again")
    reply = original(manager, request)
    if not reply.success:
        reload.release()
    return reply


def _from_tensor(original: Original, updater: Any, *args: Any, **kwargs: Any) -> tuple[bool, str]:
    reload = _claimed(updater.get_model())
    try:
        return original(updater, *args, **kwargs)
    except Exception as error:
        if reload is None:
            raise
        log.exception("An update from qexport failed.")  # and SGLang would end the server
        reload.failure = reload.failure or repr(error)
        return False, reload.failure


def _repack(original: Original, updater: Any, *args: Any, **kwargs: Any) -> str | None:
    """Returns what went wrong, which SGLang gathers from its ranks."""
    reload = _claimed(updater.get_model())
    if reload is None:
        return original(updater, *args, **kwargs)
    try:
        problem = original(updater, run_post_load=False) if reload.unpacked else None
    except Exception as error:
        log.exception("An update from qexport failed.")
        problem = str(error)
    reload.release()
    return problem


def _end(original: Original, manager: Any, request: Any) -> Any:
    reload = _claimed(manager.tp_worker.model_runner.model)
    reply = original(manager, request)
    return reply if reload is None else _concluded(manager, reload, reply)


def _from_disk(original: Original, manager: Any, request: Any) -> Any:
    if not _is_ours(manager, request):
        return original(manager, request)
    reload = _claim(manager)
    draft, manager.draft_worker = manager.draft_worker, None  # this route has no selector
    try:
        reply = original(manager, request)
    finally:
        manager.draft_worker = draft
        reload.release()
    # Unlike a session's end, this route does not gather its ranks' failures.
    outcomes = control_request_all_gather_object(None if reply.success else reply.message)
    if failures := dict.fromkeys(it for it in outcomes if it is not None):
        reply.success, reply.message = False, " | ".join(failures)
    return _concluded(manager, reload, reply)


def _concluded(manager: Any, reload: ModelReload, reply: Any) -> Any:
    """`reply` is the same on every rank. A capture has collectives, so all enter it or none."""
    served = _served(manager.tp_worker.model_runner.model)
    if not reply.success:
        return reply
    scales = graphs.kv_scales(reload)
    served.stale_graphs |= scales != served.kv_scales
    served.kv_scales = scales
    try:
        _refresh_graphs(manager)
    except Exception as error:
        log.exception("An update from qexport failed.")
        reply.success, reply.message = False, f"Capturing its CUDA graphs again failed: {error!r}"
    return reply


def _resume_memory(original: Original, manager: Any, request: Any) -> Any:
    reply = original(manager, request)
    _refresh_graphs(manager)
    return reply


def _refresh_graphs(manager: Any) -> None:
    """A capture writes to the KV cache, which a colocated trainer resumes only after its update."""
    runner = manager.tp_worker.model_runner
    served = _served(runner.model)
    if not served.stale_graphs or served.reload is None:
        return
    if not manager.offload_tags and not served.reload.unpacked:
        graphs.recapture(runner)
        served.stale_graphs = False


def _restore(original: Original, model: nn.Module, *args: Any, **kwargs: Any) -> None:
    if reload := _claimed(model):
        reload.claim()  # SGLang restores again before it rolls a failed load from disk back
    else:
        original(model, *args, **kwargs)


def _postprocess(original: Original, model: nn.Module, *args: Any, **kwargs: Any) -> None:
    if reload := _claimed(model):
        reload.repack()
        return
    with _noting(model) as served:
        if served.reload is not None:
            served.reload.note_first_load()
    original(model, *args, **kwargs)


_HOOKS: dict[str, Original] = {
    f"{_LOADER}._initialize_model": _create_model,
    f"{_LOADER}.DefaultModelLoader.restore_weights_before_loading": _restore,
    f"{_LOADER}.DefaultModelLoader.postprocess_weights": _postprocess,
    f"{_RUNNER}.load_model": _load_model,
    f"{_RUNNER}.initialize": _initialize,
    f"{_UPDATER}.update_weights_from_tensor": _from_tensor,
    f"{_UPDATER}.end_weight_update": _repack,
    f"{_MANAGER}.begin_weight_update": control.fenced("BeginWeightUpdateReqOutput", _begin),
    f"{_MANAGER}.end_weight_update": control.fenced("EndWeightUpdateReqOutput", _end),
    f"{_MANAGER}.update_weights_from_disk": control.fenced(
        "UpdateWeightFromDiskReqOutput", _from_disk
    ),
    f"{_MANAGER}.update_weights_from_tensor": control.fenced("UpdateWeightsFromTensorReqOutput"),
    f"{_MANAGER}.update_weights_from_distributed": control.fenced(
        "UpdateWeightsFromDistributedReqOutput", control.receive
    ),
    f"{_MANAGER}.init_weights_update_group": control.fenced(
        "InitWeightsUpdateGroupReqOutput", control.join
    ),
    f"{_MANAGER}.resume_memory_occupation": _resume_memory,
    f"{_MANAGER}.check_weights": _check_weights,
    f"{_SCHEDULER}.pause_generation": control.fenced(None, control.pause),
    f"{_SCHEDULER}.continue_generation": control.fenced(None),
}
