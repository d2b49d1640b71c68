"""torch's operators on GPU tensors: checked, counted and put in order."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.cuda.counting import count
from tests.support.cuda.memory import PAGEABLE, allocate, memory, on_gpu
from tests.support.cuda.state import CPU, local, resolve, tensors
from tests.support.cuda.streams import HOST, current_stream

checks: list[Callable[[Any, Any], None]] = []
"""Called with each operator and its arguments before it runs."""

_COPIES = {"copy_", "_to_copy", "_foreach_copy_"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_WAITING = {"_local_scalar_dense", "equal", "allclose", "nonzero", "masked_select", "_unique2"}
_WAITING |= {"unique_dim", "unique_consecutive", "bincount"}
_NO_KERNEL = ("empty", "new_empty", "_unsafe_view", "set_", "resize_", "is_", "_local_scalar")


def _copy(source: Tensor, target: Tensor, non_blocking: bool) -> None:
    old, new = memory(source), memory(target)
    if on_gpu(source) == on_gpu(target):
        if old.device != new.device:  # CUDA orders a peer copy with both devices' streams
            count("p2p", target.nbytes)
            current_stream(old.device).learn(current_stream(new.device))
        stream = current_stream(old.device) if on_gpu(source) else HOST
        stream.use([source], [target])
        if stream is not HOST:
            current_stream(new.device).learn(stream)
        return
    host, gpu, kind = (new, old, "d2h") if on_gpu(source) else (old, new, "h2d")
    count(kind, target.nbytes)
    count("pageable", target.nbytes * (host is PAGEABLE))
    current_stream(gpu.device).use([source], [target])
    if not non_blocking or new is PAGEABLE:
        current_stream(gpu.device).synchronize()


def _device_of(func: Any, name: str, inputs: list[Tensor], writes: list[Tensor]) -> torch.device:
    """Raises on a mix. As CUDA does, it allows host indices, and scalars where pointwise."""
    devices = {memory(t).device for t in inputs}
    if len(devices) > 1 and name not in _COPIES:
        scalars = torch.Tag.pointwise in func.tags or "fill" in name or "_foreach" in name
        fixed = [t for t in inputs if on_gpu(t) or t.ndim or not scalars]
        if name in _INDEXING and on_gpu(inputs[0]):
            for index in (t for t in inputs if not on_gpu(t) and t.ndim):
                count("h2d", index.nbytes)
                current_stream(inputs[0].device).synchronize()
        elif len({memory(t).device for t in fixed + writes}) > 1:
            found = " and ".join(sorted(map(str, devices)))
            raise RuntimeError(f"Expected all tensors to be on the same device: {found} ({name})")
    return next((device for device in devices if device is not CPU), CPU)


def _launches(name: str, args: Any) -> int:
    """A `_foreach` operation is fused only for dense tensors of one dtype per list."""
    if not name.startswith("_foreach"):
        return int(not name.startswith(_NO_KERNEL))
    lists = [tensors(arg) for arg in args if isinstance(arg, list)]
    alike = all(t.dtype == each[0].dtype and t.is_contiguous() for each in lists for t in each)
    return -(-len(args[0]) // 64) if alike else len(args[0])


@dataclasses.dataclass(frozen=True)
class _Facts:
    """What is asked of an operator on every call."""

    name: str
    arguments: tuple[str, ...]
    written: tuple[str, ...]
    in_python: bool
    composite: bool


@functools.cache
def _facts(func: Any) -> _Facts:
    has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, func.name())
    arguments = func._schema.arguments
    return _Facts(
        func.overloadpacket.__name__,
        tuple(each.name for each in arguments),
        tuple(each.name for each in arguments if each.alias_info and each.alias_info.is_write),
        func.namespace in ("tensorrt", "fsdp", "qexport"),
        func.namespace == "aten" and has("CompositeImplicitAutograd") and not has("CPU"),
    )


class _Operators(TorchDispatchMode):
    """Checks, counts and orders each operator, and marks what it allocates."""

    _should_skip_dynamo = classmethod(lambda cls: False)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, facts = dict(kwargs or {}), _facts(func)
        if types and any(kind.__name__ in ("DTensor", "AsyncCollectiveTensor") for kind in types):
            return NotImplemented
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):
            return func(*args, **kwargs)  # DTensor works shapes out on fake tensors
        if facts.in_python:  # so look inside
            keys = torch.DispatchKeySet(torch.DispatchKey.CPU)
            with simulating():
                return torch.library.get_kernel(func, "CPU").call_boxed(keys, *args, **kwargs)
        with torch._C.DisableTorchFunction():
            if facts.composite:
                with self:  # where autograd is off, nothing has taken it apart yet
                    return func._op_dk(torch.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
            return func(*args, **kwargs) if func.is_view else _run(func, facts, args, kwargs)


def _run(func: Any, facts: _Facts, args: Any, kwargs: dict[str, Any]) -> Any:
    name = facts.name
    if name.startswith("_foreach") and len({memory(t).device for t in args[0]}) > 1:
        steps = range(len(args[0]))
        rows = ([a[i : i + 1] if isinstance(a, list) else a for a in args] for i in steps)
        return tensors([_run(func, facts, row, dict(kwargs)) for row in rows]) or None
    given = dict(zip(facts.arguments, args, strict=False)) | kwargs
    inputs, writes = tensors(*given.values()), tensors(*map(given.get, facts.written))
    device = target = _device_of(func, name, inputs, writes)
    for check in checks:
        check(func, args)
    if (asked := kwargs.get("device")) is not None:
        # torch's own C++ takes every tensor for a CPU's, so its "cpu" says nothing.
        target = local.making if asked.type == "cpu" else resolve(asked)
        kwargs["device"] = CPU if target.type == "cuda" else asked
    pinned = kwargs.pop("pin_memory", False)
    result = func(*args, **kwargs) if device is CPU else _as_cuda(func, name, args, kwargs)
    outputs = tensors(result)
    if any(t.is_meta for t in inputs + outputs):
        return result
    known = {t.untyped_storage()._cdata for t in inputs}
    fresh = [t for t in outputs if t.untyped_storage()._cdata not in known]
    non_blocking = given.get("non_blocking", False)
    stream = current_stream(target) if target.type == "cuda" else None
    if stream or pinned or (name == "_to_copy" and non_blocking and device is not CPU):
        for tensor in fresh:
            allocate(tensor.untyped_storage(), stream.device if stream else CPU, stream)

    if name in _COPIES:
        pairs = (args[0], result) if name == "_to_copy" else (args[1], args[0])
        for source, out in zip(tensors(pairs[0]), tensors(pairs[1]), strict=True):
            _copy(source, out, non_blocking)
        if all(map(on_gpu, tensors(pairs))):
            count("launch", _launches(name, args))
    elif stream is None:
        HOST.use(inputs, writes)
    else:
        count("launch", launches := _launches(name, args))
        if launches or name in _WAITING:
            stream.use(inputs, writes + fresh)
        masks = tensors(args[1]) if name in _INDEXING else ()
        if (
            name in _WAITING
            or _sized_by_values(func, kwargs)
            or any(t.dtype == torch.bool for t in masks)
        ):
            stream.synchronize()
    return result


def _sized_by_values(func: Any, kwargs: dict[str, Any]) -> bool:
    return func is torch.ops.aten.repeat_interleave.Tensor and kwargs.get("output_size") is None


def _as_cuda(func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """Only CUDA takes integers in `histc`, and multiplies by a host divisor's reciprocal."""
    if name == "histc":
        return func(args[0].double(), *args[1:], **kwargs).to(args[0].dtype)
    divides = name in ("div", "div_") and not kwargs and args[0].dtype == torch.float32
    if divides and not any(map(on_gpu, tensors(args[1]))):
        return getattr(args[0], name.replace("div", "mul"))(1 / torch.tensor(float(args[1])))
    return func(*args, **kwargs)


class Calls(TorchFunctionMode):
    """Notes the device that each call from Python names, or else that of its first tensor."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        device = kwargs.get("device")
        if type(device) is int:  # torch's own parser would ask the real accelerator
            kwargs["device"] = device = resolve(device)
        if device is None:
            device = memory(args[0]).device if args and isinstance(args[0], Tensor) else None
        elif func in (torch.tensor, torch.as_tensor) and resolve(device).type == "cuda":
            return func(*args, **kwargs | {"device": None}).to(device)
        before = local.making
        local.making = before if device is None else resolve(device)
        try:
            return func(*args, **kwargs)
        finally:
            local.making = before


@contextlib.contextmanager
def simulating() -> Iterator[None]:
    with Calls(), _Operators():
        yield
