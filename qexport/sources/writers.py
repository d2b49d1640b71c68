"""Finds a thread that is in the middle of writing a model's weights.

A step that is held up half way leaves no trace in the weights, and a hook would miss one that began
before the hook was added. So this looks at what the other threads are running.
"""

import gc
import sys
import threading
from collections.abc import Callable, Iterable, Mapping
from itertools import chain
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qexport.compat.torch import local_shard

_MEGATRONS_GROUPS = "float16_groups fp32_from_fp32_groups model_float16_groups model_fp32_groups"


class _Writer(NamedTuple):
    """A function of `package`. `writes` gives the parameters, from the variables of a call."""

    package: str
    what: str
    writes: Callable[[Mapping[str, Any]], Iterable[Tensor]]


def _of_optimizer(variables: Mapping[str, Any]) -> Iterable[Tensor]:
    optimizer = variables.get("self")
    if not isinstance(optimizer, torch.optim.Optimizer):
        return ()
    if variables.get("closure") is not None and variables.get("loss") is None:
        return ()  # Lightning runs the whole training step in the closure, before any write
    return (it for group in optimizer.param_groups for it in group["params"] if it.requires_grad)


def _of_megatron(variables: Mapping[str, Any]) -> Iterable[Tensor]:
    """Its inner optimizer holds fp32 copies, which it then writes to these."""
    optimizer = variables.get("self")
    groups = (it for name in _MEGATRONS_GROUPS.split() for it in getattr(optimizer, name, ()))
    return chain.from_iterable(groups)


def _of_model(variable: str) -> Callable[[Mapping[str, Any]], Iterable[Tensor]]:
    def writes(variables: Mapping[str, Any]) -> Iterable[Tensor]:
        model = variables.get(variable)
        chunks = model if isinstance(model, list | tuple) else [model]
        return chain.from_iterable(it.parameters() for it in chunks if isinstance(it, nn.Module))

    return writes


_WRITERS = {
    "step": _Writer("", "an optimizer step", _of_optimizer),
    "step_with_ready_grads": _Writer("megatron.", "an optimizer step", _of_megatron),
    "_take_model_step": _Writer("deepspeed.", "an optimizer step", _of_model("self")),
    "load_state_dict": _Writer("torch.", "load_state_dict", _of_model("self")),
    "recalibrate": _Writer("qexport.", "recalibrate", _of_model("model")),
    "calibrate": _Writer("modelopt.", "a calibration", _of_model("model")),
}


def write_under_way(tensors: Callable[[], list[Tensor]]) -> str | None:
    """Words for what another thread is doing to these tensors, if one is."""
    for writer, frame in _calls_of_writers():
        written = _storages(writer.writes(frame.f_locals))
        if written and not written.isdisjoint(_storages(tensors())):
            return writer.what
    return None


def _calls_of_writers() -> list[tuple[_Writer, FrameType]]:
    # Before Python 3.12, making a frame's object may run the collector, and with it other threads.
    # One that returns from that frame meanwhile crashes the process.
    collects, calls = gc.isenabled(), []
    gc.disable()
    try:
        frames = sys._current_frames()  # noqa: SLF001
        del frames[threading.get_ident()]
        frame: FrameType | None
        for frame in frames.values():
            while frame is not None:
                writer = _WRITERS.get(frame.f_code.co_name)
                if writer and frame.f_globals.get("__name__", "").startswith(writer.package):
                    calls.append((writer, frame))
                frame = frame.f_back
    finally:
        if collects:
            gc.enable()
    return calls


def _storages(tensors: Iterable[Tensor]) -> set[int]:
    """The addresses of what this rank holds of them."""
    shards = (getattr(it, "ds_tensor", it) for it in tensors)
    local = (it if (inner := local_shard(it)) is None else inner for it in shards)
    plain = (it for it in local if type(it).__torch_dispatch__ is Tensor.__torch_dispatch__)
    return {it.untyped_storage().data_ptr() for it in plain if it.layout == torch.strided} - {0}
