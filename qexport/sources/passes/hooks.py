"""Hooks that watch the trainer's own forward passes.

They are plain functions that keep no reference to a model, so it can be copied and pickled.
"""

import sys
import threading
import weakref
from collections import Counter
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from qexport.compat.modelopt import CALIBRATION_MODULES
from qexport.compat.torch import has_pre_hook, is_under_dynamo, own_modules
from qexport.sources import lora, wrappers
from qexport.sources.passes import pausing
from qexport.sources.passes.code import CodeOf
from qexport.sources.passes.reads import Reads
from qexport.sources.passes.weights import Inventory, PassKind, inventory

_FIRST, _EVERY = 4, 64


class _Schedule:
    """Watching adds Python to every operation, so most passes go unwatched.

    Of each kind, these are watched: the first few, the first after an export, any whose code has
    been patched, each that follows a fault, and one now and then.
    """

    def __init__(self) -> None:
        self.code = CodeOf([])
        self.sound: dict[PassKind, int] = {}  # the code's fingerprint when it was last watched
        self._passes: Counter[PassKind] = Counter()

    def is_due(self, kind: PassKind) -> bool:
        self._passes[kind] += 1
        count = self._passes[kind]
        by_count = count <= _FIRST or (kind != "evaluation" and count % _EVERY == 0)
        return by_count or self.sound.get(kind) != self.code.fingerprint()


_schedules: "weakref.WeakKeyDictionary[nn.Module, _Schedule]" = weakref.WeakKeyDictionary()


class _OpenPass:
    """One pass, from the outermost hooked module's start to its end. `frame` calls that module."""

    def __init__(self, module: nn.Module, kind: PassKind, frame: FrameType) -> None:
        self.module, self._kind, self._frame = module, kind, frame
        self._reads: Reads | None = None
        self._handles: list[RemovableHandle] = []

    def watch(self, found: Inventory) -> None:
        self._reads = reads = Reads(found.weights)
        self._handles = [
            unit.register_forward_pre_hook(lambda *_, weights=weights: reads.find(weights))
            for unit, weights in found.units.items()
            if unit is not self.module
        ]
        pausing.begin(reads)

    def is_running(self) -> bool:
        """After a `KeyboardInterrupt`, torch calls no hook to end the pass."""
        return any(frame is self._frame for frame in _stack())

    def end(self, outputs: Any) -> None:
        """`outputs` is `None` if the pass has raised."""
        if self._reads is None:
            return
        pausing.end(self._reads)
        for handle in self._handles:
            handle.remove()
        if outputs is None:
            watch_next([self.module])
            return
        readers = self._reads.readers(outputs)
        for weight in self._reads.quantized | readers.keys():
            weight.history.note(self._kind, readers[weight].name if weight in readers else None)
        if not all(weight.is_sent_unquantized for weight in readers):
            watch_next([self.module])


class _Thread(threading.local):
    open: _OpenPass | None = None


_thread = _Thread()


def install(root: nn.Module, found: Inventory) -> list[nn.Module]:
    """Hook the model, its head and the models in it, which peft and trainers call directly.

    Returns those.
    """
    from transformers import PreTrainedModel

    parts = root.children() if isinstance(root, PreTrainedModel) else ()
    called = {root, *map(wrappers.unwrap, parts)}
    entries = [it for it in found.modules if it in called or isinstance(it, PreTrainedModel)]
    for module in entries:
        if not has_pre_hook(module, _begin):
            module.register_forward_pre_hook(_begin)
            module.register_forward_hook(_end, prepend=True, always_call=True)
    for module in found.modules:
        quantizes = "weight_quantizer" in own_modules(module) and wrappers.is_lora_layer(module)
        if quantizes or lora.adapts_parameter(module):
            lora.watch_autocast(module)
    return entries


def watch_next(entries: list[nn.Module]) -> None:
    """Have the next pass of each kind watched."""
    for module in entries:
        if (schedule := _schedules.get(module)) is not None:
            schedule.sound.clear()


def forget(model: nn.Module) -> None:
    for module in model.modules():
        _schedules.pop(module, None)


def _stack() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)  # noqa: SLF001
    while frame is not None:
        yield frame
        frame = frame.f_back


def _begin(module: nn.Module, args: Any) -> None:
    if torch.compiler.is_compiling() or is_under_dynamo():
        return
    if _thread.open is not None:
        if _thread.open.is_running():
            return
        _thread.open.end(None)
    kind: PassKind = "training"
    if not torch.is_grad_enabled():
        kind = "no_grad training" if module.training else "evaluation"
    _thread.open = _OpenPass(module, kind, sys._getframe(1))  # noqa: SLF001
    schedule = _schedules.get(module) or _schedules.setdefault(module, _Schedule())
    if not schedule.is_due(kind):
        return
    # ModelOpt's calibrations and searches run layers unquantized on purpose.
    if any(frame.f_globals.get("__name__") in CALIBRATION_MODULES for frame in _stack()):
        watch_next([module])
        return
    found = inventory(module)
    if found.weights:  # else they are folded, or switched off
        schedule.code = CodeOf(found.modules)
    schedule.sound[kind] = schedule.code.fingerprint()
    # What a compiled module does cannot be seen, and watching would have it compiled again.
    if found.weights and not found.compiled:
        _thread.open.watch(found)


def _end(module: nn.Module, args: Any, outputs: Any) -> None:
    if torch.compiler.is_compiling():
        return
    if (current := _thread.open) is not None and current.module is module:
        _thread.open = None
        current.end(outputs)
