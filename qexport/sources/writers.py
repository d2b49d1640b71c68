"""Finds a thread that is in the middle of writing a model's weights.

A step that is held up half way leaves no trace in the weights, and a hook would miss one that began
before the hook was added. So this looks at what the other threads are running.
"""

import contextlib
import gc
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qexport.compat.torch import is_plain, local_shard

_MEGATRONS_GROUPS = "float16_groups fp32_from_fp32_groups model_float16_groups model_fp32_groups"
_LOOKING = threading.RLock()
os.register_at_fork(
    before=_LOOKING.acquire, after_in_parent=_LOOKING.release, after_in_child=_LOOKING.release
)


class _Call(NamedTuple):
    """One that is under way. `callees` are modules and functions, from the innermost outwards."""

    variables: dict[str, Any]
    callees: list[tuple[str, str]]


class _Writer(NamedTuple):
    """A function of `package`. `writes` gives the parameters that a call is writing."""

    package: str
    what: str
    writes: Callable[[_Call], Iterable[Tensor]]


def _of_optimizer(call: _Call) -> Iterable[Tensor]:
    """torch wraps the `step` of every optimizer in a function that also runs the hooks."""
    optimizer, names = call.variables.get("self"), [name for _, name in call.callees]
    if not isinstance(optimizer, torch.optim.Optimizer) or "step" not in names:
        return ()
    given = (*call.variables.get("args", ())[1:], call.variables.get("kwargs", {}).get("closure"))
    inside = call.callees[: len(names) - 1 - names[::-1].index("step")]
    if any(map(callable, given)) and not (inside and inside[-1][0].startswith("torch.optim.")):
        return ()  # Lightning runs the whole training step in the closure, before any write
    return (it for group in optimizer.param_groups for it in group["params"] if it.requires_grad)


def _of_megatron(call: _Call) -> Iterable[Tensor]:
    """Its inner optimizer holds fp32 copies, which it then writes to these."""
    optimizer = call.variables.get("self")
    groups = (it for name in _MEGATRONS_GROUPS.split() for it in getattr(optimizer, name, ()))
    return chain.from_iterable(groups)


def _of_model(variable: str) -> Callable[[_Call], Iterable[Tensor]]:
    def writes(call: _Call) -> Iterable[Tensor]:
        model = call.variables.get(variable)
        chunks = model if isinstance(model, list | tuple) else [model]
        return chain.from_iterable(it.parameters() for it in chunks if isinstance(it, nn.Module))

    return writes


# None of these has temporary tensors in its variables. Before Python 3.13, a second look at those
# would free them, which lets the other thread run on and return while its frame is being read.
_WRITERS = {
    "wrapper": _Writer("torch.optim.optimizer", "an optimizer step", _of_optimizer),
    "step_with_ready_grads": _Writer("megatron.", "an optimizer step", _of_megatron),
    "_take_model_step": _Writer("deepspeed.", "an optimizer step", _of_model("self")),
    "load_state_dict": _Writer("torch.nn.", "load_state_dict", _of_model("self")),
    "recalibrate": _Writer("qexport.", "recalibrate", _of_model("model")),
    "calibrate": _Writer("modelopt.", "a calibration", _of_model("model")),
}


def write_under_way(tensors: Callable[[], list[Tensor]]) -> str | None:
    """Words for what another thread is doing to these tensors, if one is."""
    with _without_collections():
        frames = sys._current_frames()  # noqa: SLF001
        del frames[threading.get_ident()]
        found = [it for frame in frames.values() for it in _writers_in(frame)]
    for writer, call in found:
        try:
            written = _storages(writer.writes(call))
        except (RuntimeError, ValueError):  # a model that is still being built is not the export's
            continue
        if written and not written.isdisjoint(_storages(tensors())):
            return writer.what
    return None


def _writers_in(frame: FrameType | None) -> Iterator[tuple[_Writer, _Call]]:
    callees: list[tuple[str, str]] = []
    while frame is not None:
        package, name = str(frame.f_globals.get("__name__")), frame.f_code.co_name
        if (writer := _WRITERS.get(name)) and package.startswith(writer.package):
            yield writer, _Call(dict(frame.f_locals), callees.copy())
        callees.append((package, name))
        frame = frame.f_back


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """Python 3.11 may collect as it makes a frame object, and crashes if that thread ends then."""
    with _LOOKING:
        pauses = sys.version_info < (3, 12) and gc.isenabled()
        try:
            if pauses:
                gc.disable()
            yield
        finally:
            if pauses:
                gc.enable()


def _storages(tensors: Iterable[Tensor]) -> set[int]:
    """The addresses of what this rank holds of them."""
    shards = (getattr(it, "ds_tensor", it) for it in tensors)
    local = (it if (inner := local_shard(it)) is None else inner for it in shards)
    plain = filter(is_plain, local)
    return {it.untyped_storage().data_ptr() for it in plain if it.layout == torch.strided} - {0}
