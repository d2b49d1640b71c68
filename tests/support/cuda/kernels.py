"""Triton launches, in its interpreter, with a GPU's checks and its rounding to bf16 and FP8."""

import functools
import threading
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tests.support.cuda import interpreter_speed
from tests.support.cuda.counting import count
from tests.support.cuda.pointers import Reach, host_address
from tests.support.cuda.state import native, tensors
from tests.support.cuda.streams import current_stream

# For each of the interpreter's accesses: which arguments are the pointers and the mask, and
# whether it writes.
_ACCESSES = {
    "create_masked_load": (0, 1, False),
    "create_masked_store": (0, 2, True),
    "create_atomic_rmw": (1, 3, True),
    "create_atomic_cas": (0, None, True),
}
_NARROW = {"bf16": (torch.bfloat16, torch.int16), "fp8e4nv": (torch.float8_e4m3fn, torch.int8)}
_lock = threading.Lock()  # the interpreter's state is global
_running = SimpleNamespace(reach=None)


def install() -> None:
    from triton.language.extra.cuda import libdevice
    from triton.runtime import interpreter

    builder, executor = interpreter.InterpreterBuilder, interpreter.GridExecutor
    for name, how in _ACCESSES.items():
        setattr(builder, name, functools.partialmethod(_access, getattr(builder, name), *how))
    handle = interpreter.TensorHandle
    handle.set_attr = functools.partialmethod(_hint, handle.set_attr)
    executor.__call__ = functools.partialmethod(_launch, executor.__call__)
    executor._init_args_hst = lambda self, args, kwargs: (args, kwargs)
    executor._restore_args_dev = lambda *args: None
    interpreter._convert_float = functools.partial(_convert, interpreter._convert_float)
    interpreter_speed.install()
    libdevice.isnan = lambda values: values != values


def _launch(executor: Any, run: Any, /, *args: Any, **kwargs: Any) -> None:
    given, stream = tensors(args, kwargs), current_stream()
    for tensor in (t for t in given if t.device != stream.device and not t.is_pinned()):
        raise ValueError(f"A kernel on {stream.device} got a pointer to {tensor.device}.")
    count("launch")
    with _lock, native(), np.errstate(all="ignore"):
        _running.reach = Reach(stream.device, given)
        try:
            run(executor, *map(_pointer, args), **{k: _pointer(v) for k, v in kwargs.items()})
            stream.touch(_running.reach.uses)
            for kind, nbytes in _running.reach.pinned.items():
                count(kind, nbytes)
        finally:
            _running.reach = None


def _pointer(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return SimpleNamespace(data_ptr=lambda: host_address(value), dtype=value.dtype)


def _access(builder: Any, run: Any, at: int, mask: int | None, writes: bool, *args: Any) -> Any:
    pointers = args[at]
    size = max(1, pointers.get_element_ty().primitive_bitwidth // 8)
    lanes = np.True_ if mask is None else args[mask].data.astype(bool, copy=False)
    moved = _running.reach.access(pointers.data, lanes, size, writes)
    if moved is not pointers.data:
        args = *args[:at], type(pointers)(moved, pointers.dtype), *args[at + 1 :]
    return run(builder, *args)


def _hint(handle: Any, note: Any, name: str, values: Any) -> None:
    """The compiler trusts `tl.multiple_of`, and makes wide loads that fault if it is false."""
    if name == "tt.divisibility" and int(handle.data.flat[0]) % min(values):
        raise RuntimeError(f"CUDA error: misaligned address (not a multiple of {min(values)})")
    note(handle, name, values)


def _convert(convert: Any, data: Any, old: Any, new: Any, mode: Any) -> Any:
    """The interpreter truncates to bf16, and rounds FP8 ties away from zero."""
    if old.name == "fp32" and new.name in _NARROW:
        values, (dtype, bits) = torch.from_numpy(np.array(data, np.float32)), _NARROW[new.name]
        values = values if new.name == "bf16" else values.clamp(-448, 448)
        return values.to(dtype).view(bits).numpy()
    if new.name == "fp32" and old.name in _NARROW:
        return torch.from_numpy(np.array(data)).view(_NARROW[old.name][0]).float().numpy()
    return convert(data, old, new, mode)
