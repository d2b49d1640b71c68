"""`torch.cuda`, and the methods of a tensor that ask or change where it is."""

import contextlib
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from tests.support.cuda.memory import PAGEABLE, accounts, address, allocate, memory, on_gpu, resize
from tests.support.cuda.operators import Calls
from tests.support.cuda.state import CPU, gpu, local, native, resolve
from tests.support.cuda.streams import (
    HOST,
    Event,
    TorchStream,
    current_stream,
    default_stream,
    set_stream,
    streams,
)

_NATIVE: Any = torch._C.TensorBase


def _to(tensor: Tensor, *args: Any, copy: bool = False, **kwargs: Any) -> Tensor:
    if args and isinstance(args[0], Tensor):
        args = args[0].device, args[0].dtype, *args[1:]
    elif args and type(args[0]) is int:
        args = resolve(args[0]), *args[1:]
    if type(kwargs.get("device")) is int:
        kwargs["device"] = resolve(kwargs["device"])
    device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
    how = {"dtype": dtype or tensor.dtype, "non_blocking": non_blocking, "memory_format": layout}
    if device is None or resolve(device) == tensor.device:
        return _NATIVE.to(tensor, copy=copy, **how)
    return torch.ops.aten._to_copy(tensor, device=resolve(device), **how)


def _type(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    found = _NATIVE.type(tensor, *args, **kwargs)
    named = isinstance(found, str) and on_gpu(tensor)
    return found.replace("torch.", "torch.cuda.") if named else found


def _numpy(tensor: Tensor, *, force: bool = False) -> Any:
    if on_gpu(tensor) and not force:
        raise TypeError(f"can't convert {tensor.device} device type tensor to numpy.")
    tensor = tensor.cpu()
    HOST.use([tensor], [])
    with native():
        return _NATIVE.numpy(tensor, force=force)


def _tolist(tensor: Tensor) -> Any:
    HOST.use([tensor := tensor.cpu()], [])
    return _NATIVE.tolist(tensor)


def _data_ptr(tensor: Tensor) -> int:
    with torch._C.DisableTorchFunction():
        real = _NATIVE.data_ptr(tensor)
        if not real or not on_gpu(tensor):
            return real
        return address(tensor.untyped_storage()) + tensor.storage_offset() * tensor.element_size()


def _deepcopy(tensor: Tensor, memo: Any, original: Any = Tensor.__deepcopy__) -> Tensor:
    with native():
        twin = original(tensor, memo)
    if on_gpu(tensor):
        allocate(getattr(twin, "_local_tensor", twin).untyped_storage(), tensor.device)
    return twin


def _backward(*args: Any, run: Any = torch.autograd._engine_run_backward, **kwargs: Any) -> Any:
    with Calls():
        return run(*args, **kwargs)


def _record_stream(tensor: Tensor, stream: Any) -> None:
    if not on_gpu(tensor):
        raise NotImplementedError("Could not run 'aten::record_stream' on the 'CPU' backend.")
    memory(tensor).recorded.add(stream)


def _set_device(device: Any) -> int:
    before = local.index
    if device != -1:
        local.index = device if isinstance(device, int) else resolve(device).index
    return before


def _synchronize(device: Any = None) -> None:
    everything = Event()
    for stream in (each for each in streams if each.device == resolve(device)):
        everything.learn(stream)
    everything.synchronize()


def _properties(device: Any = None) -> Any:
    return SimpleNamespace(
        name=gpu.name,
        major=gpu.capability[0],
        minor=gpu.capability[1],
        total_memory=gpu.total_memory,
        multi_processor_count=132,
        uuid=resolve(device).index,
    )


def _empty_cache() -> None:
    for account in accounts.values():
        account.reserved = account.allocated


def _reset_peak(device: Any = None) -> None:
    account = accounts[resolve(device)]
    account.peak, account.peak_reserved = account.allocated, account.reserved


def _memory_info(device: Any = None) -> tuple[int, int]:
    return max(gpu.total_memory - accounts[resolve(device)].reserved, 0), gpu.total_memory


def install(devices: int) -> None:
    members = {
        "device": property(lambda t: memory(t).device if on_gpu(t) else _NATIVE.device.__get__(t)),
        "is_cuda": property(on_gpu),
        "is_cpu": property(lambda t: t.device.type == "cpu"),
        "get_device": lambda t: t.device.index if on_gpu(t) else -1,
        "type": _type,
        "to": _to,
        "cpu": lambda t: _to(t, CPU),
        "cuda": lambda t, device=None, **options: _to(t, resolve(device), **options),
        "type_as": _to,
        "new_tensor": lambda t, x, **k: torch.tensor(x).to(t).to(**k),
        "numpy": _numpy,
        "tolist": _tolist,
        "data_ptr": _data_ptr,
        "pin_memory": lambda t: torch.empty_like(t, pin_memory=True).copy_(t),
        "is_pinned": lambda t: memory(t) is not PAGEABLE and not on_gpu(t),
        "record_stream": _record_stream,
        "__deepcopy__": _deepcopy,
    }
    shared = {
        "is_available": lambda: True,
        "device_count": lambda: devices,
        "current_stream": current_stream,
        "set_stream": set_stream,
        "max_memory_reserved": lambda device=None: accounts[resolve(device)].peak_reserved,
        "synchronize": _synchronize,
        "empty_cache": _empty_cache,
        "memory_allocated": lambda device=None: accounts[resolve(device)].allocated,
        "max_memory_allocated": lambda device=None: accounts[resolve(device)].peak,
        "memory_reserved": lambda device=None: accounts[resolve(device)].reserved,
        "reset_peak_memory_stats": _reset_peak,
    }
    cuda = shared | {
        **dict.fromkeys(("is_initialized", "is_bf16_supported"), lambda *args, **kwargs: True),
        **dict.fromkeys(("_lazy_init", "_lazy_call"), lambda *args, **kwargs: None),
        **dict.fromkeys(("manual_seed_all", "set_rng_state"), lambda *args: None),
        **dict.fromkeys(("set_device", "_exchange_device", "_maybe_exchange_device"), _set_device),
        "current_device": lambda: local.index,
        "get_rng_state": lambda device=None: torch.get_rng_state(),
        "is_current_stream_capturing": lambda: False,
        "get_device_capability": lambda device=None: gpu.capability,
        "get_device_name": lambda device=None: gpu.name,
        "mem_get_info": _memory_info,
        "get_device_properties": _properties,
        "set_sync_debug_mode": lambda mode: setattr(local, "sync_is_error", mode == "error"),
        "default_stream": lambda device=None: default_stream(resolve(device)),
        "stream": lambda stream: stream or contextlib.nullcontext(),
        "Stream": TorchStream,
        "Event": Event,
    }
    for owner, patches in ((Tensor, members), (torch.cuda, cuda), (torch.accelerator, shared)):
        for name, value in patches.items():
            setattr(owner, name, value)
    torch._C._get_accelerator = lambda check=False: torch.device("cuda")
    torch.accelerator.current_accelerator = lambda check_available=False: torch.device("cuda")

    torch.UntypedStorage.data_ptr, torch.UntypedStorage.resize_ = address, resize
    torch.autograd._engine_run_backward = _backward  # torch leaves function modes for it
