"""Pauses a watched pass's `Reads` inside quantizers, where most of its torch calls are made.

Hooks on the quantizers would do, but ModelOpt then leaves its stacked kernel for another path, and
activation checkpointing needs a pass and its unwatched recomputation to take the same one.
"""

import threading
from typing import Any

import torch
from modelopt.torch.quantization.nn import TensorQuantizer
from torch import Tensor

from qexport.compat.torch import enter_mode, leave_mode, top_mode
from qexport.sources.passes.reads import Reads

_lock = threading.Lock()
_watching: dict[int, Reads] = {}  # by thread
_own_forward = TensorQuantizer.forward


def begin(reads: Reads) -> None:
    global _own_forward
    with _lock:
        if TensorQuantizer.forward is not _forward:
            _own_forward, TensorQuantizer.forward = TensorQuantizer.forward, _forward
        _watching[threading.get_ident()] = reads
    enter_mode(reads)


def end(reads: Reads) -> None:
    leave_mode(reads)
    with _lock:
        _watching.pop(threading.get_ident(), None)
        if not _watching and TensorQuantizer.forward is _forward:
            TensorQuantizer.forward = _own_forward


def _forward(self: Any, inputs: Tensor) -> Tensor:
    reads = None if torch.compiler.is_compiling() else _watching.get(threading.get_ident())
    if reads is None or top_mode() is not reads:  # other modes keep their order
        return _own_forward(self, inputs)
    leave_mode(reads)
    try:
        reads.reached_quantizer(inputs)
        return _own_forward(self, inputs)
    finally:
        enter_mode(reads)
