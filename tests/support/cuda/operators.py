"""torch's operators on GPU tensors: checked, counted and put in order."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.cuda.counting import count
from tests.support.cuda.memory import PAGEABLE, allocate, memory, on_gpu
from tests.support.cuda.state import CPU, local, resolve, setting, tensors
from tests.support.cuda.streams import HOST, current_stream

checks: list[Callable[[Any, Any], None]] = []
"""Called with each operator and its arguments before it runs."""

_COPIES = {"copy_", "_to_copy", "_foreach_copy_"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_WAITING = {"_local_scalar_dense", "equal", "allclose", "nonzero", "masked_select", "_unique2"}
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


def _device_of(func: Any, inputs: list[Tensor], writes: list[Tensor]) -> torch.device:
    """Raises on a mix. As CUDA does, it allows host indices, and scalars where pointwise."""
    name, devices = func.overloadpacket.__name__, {memory(t).device for t in inputs}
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


class _Operators(TorchDispatchMode):
    """Checks, counts and orders each operator, and marks what it allocates."""

    _should_skip_dynamo = classmethod(lambda cls: False)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = dict(kwargs or {}), func.overloadpacket.__name__
        if any(kind.__name__ in ("DTensor", "AsyncCollectiveTensor") for kind in types):
            return NotImplemented
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):
            return func(*args, **kwargs)  # DTensor works shapes out on fake tensors
        if func.namespace in ("tensorrt", "fsdp", "qexport"):  # written in Python, so look inside
            keys = torch.DispatchKeySet(torch.DispatchKey.CPU)
            with simulating():
                return torch.library.get_kernel(func, "CPU").call_boxed(keys, *args, **kwargs)
        with torch._C.DisableTorchFunction():
            has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, func.name())
            if func.namespace == "aten" and has("CompositeImplicitAutograd") and not has("CPU"):
                with self:  # where autograd is off, nothing has taken it apart yet
                    return func._op_dk(torch.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
            return func(*args, **kwargs) if func.is_view else self._run(func, name, args, kwargs)

    def _run(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if name.startswith("_foreach") and len({memory(t).device for t in args[0]}) > 1:
            steps = range(len(args[0]))
            rows = ([a[i : i + 1] if isinstance(a, list) else a for a in args] for i in steps)
            return tensors([self._run(func, name, row, dict(kwargs)) for row in rows]) or None
        given = dict(zip((each.name for each in func._schema.arguments), args, strict=False))
        given |= kwargs
        written = (a.name for a in func._schema.arguments if a.alias_info and a.alias_info.is_write)
        inputs, writes = tensors(given), tensors([given.get(each) for each in written])
        device = target = _device_of(func, inputs, writes)
        for check in checks:
            check(func, args)
        if (asked := kwargs.get("device")) is not None:
            # torch's own C++ takes every tensor for a CPU's, so its "cpu" says nothing.
            target = local.making if asked.type == "cpu" else resolve(asked)
            kwargs["device"] = CPU if target.type == "cuda" else asked
        pinned = kwargs.pop("pin_memory", False)
        result = func(*args, **kwargs) if device is CPU else _as_cuda(func, name, args, kwargs)
        if any(t.is_meta for t in inputs + tensors(result)):
            return result
        known = {t.untyped_storage()._cdata for t in inputs}
        fresh = [t for t in tensors(result) if t.untyped_storage()._cdata not in known]
        non_blocking = given.get("non_blocking", False)
        pinned |= name == "_to_copy" and non_blocking and device is not CPU
        for tensor in fresh if target.type == "cuda" or pinned else ():
            allocate(tensor.untyped_storage(), target if target.type == "cuda" else CPU)

        if name in _COPIES:
            pairs = (args[0], result) if name == "_to_copy" else (args[1], args[0])
            for source, out in zip(tensors(pairs[0]), tensors(pairs[1]), strict=True):
                _copy(source, out, non_blocking)
            if all(map(on_gpu, tensors(pairs))):
                count("launch", _launches(name, args))
        elif target.type != "cuda":
            HOST.use(inputs, writes)
        else:
            if launches := _launches(name, args):
                count("launch", launches)
            if launches or name in _WAITING:
                current_stream(target).use(inputs, writes + fresh)
            masks = tensors(args[1]) if name in _INDEXING else ()
            if name in _WAITING or any(t.dtype == torch.bool for t in masks):
                current_stream(target).synchronize()
        return result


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
        if device is None:
            device = memory(args[0]).device if args and isinstance(args[0], Tensor) else None
        elif func in (torch.tensor, torch.as_tensor) and resolve(device).type == "cuda":
            return func(*args, **kwargs | {"device": None}).to(device)
        with setting("making", local.making if device is None else resolve(device)):
            return func(*args, **kwargs)


@contextlib.contextmanager
def simulating() -> Iterator[None]:
    with Calls(), _Operators():
        yield
