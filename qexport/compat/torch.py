"""The private state of modules, autograd, Dynamo and FSDP2, in the admitted releases of torch."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager
from types import CodeType, FrameType
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves


def untracked_views() -> AbstractContextManager[object]:
    """Inside, autograd keeps no record of a view.

    That record is half a view's cost, and forbids some writes to the results of `unbind`.
    """
    return torch._C._AutoDispatchBelowADInplaceOrView()


def own_modules(module: nn.Module) -> dict[str, Any]:
    """The module's own dict of children. Unlike `getattr`, it bypasses wrappers that forward."""
    return module._modules


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The module's own dict of parameters. Unlike `getattr`, it bypasses ModelOpt's quantizers."""
    return module._parameters


def persistent_tensors(module: nn.Module) -> Iterator[tuple[str, torch.Tensor, bool]]:
    """The name and value of each of the module's own tensors, and whether it is a buffer."""
    for name, parameter in module._parameters.items():
        if parameter is not None and name != "_flat_param":
            yield name, parameter, False
    for name, buffer in module._buffers.items():
        if buffer is not None and name not in module._non_persistent_buffers_set:
            yield name, buffer, True


def is_fsdp2(module: nn.Module) -> bool:
    return hasattr(type(module), "_get_fsdp_state")


def fsdp2_modules(model: nn.Module) -> list[Any]:
    """Those that `fully_shard` was called on."""
    return [module for module in model.modules() if is_fsdp2(module)]


def is_fsdp1(module: object) -> bool:
    kind = getattr(sys.modules.get("torch.distributed.fsdp"), "FullyShardedDataParallel", ())
    return issubclass(type(module), kind)


def fsdp_parameters(module: Any) -> Iterator[tuple[Any, torch.dtype | None]]:
    """FSDP2's record of each parameter that `module` shards, with its policy's `param_dtype`."""
    state = module._get_fsdp_state()
    if hasattr(state, "_fsdp_param_groups"):
        groups = state._fsdp_param_groups
    else:  # torch 2.11 has one at most
        groups = [] if state._fsdp_param_group is None else [state._fsdp_param_group]
    for group in groups:
        for parameter in group.fsdp_params:
            yield parameter, parameter.mp_policy.param_dtype  # from 2.15 each has its own


def fsdp_owners(parameter: Any) -> list[tuple[nn.Module, str]]:
    """Each module that holds the parameter of one of FSDP2's records, with its name there."""
    info = parameter._module_info
    tied = zip(info.shared_modules, info.shared_param_names, strict=True)
    return [(info.module, info.param_name), *tied]


def unsharded_spec(parameter: Any) -> Any:
    """The placements that a parameter still has once FSDP2 has gathered it, or `None`."""
    if hasattr(parameter, "_unsharded_dtensor_spec"):
        return parameter._unsharded_dtensor_spec
    return parameter._tp_spec if parameter.is_dtensor else None  # torch 2.11


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def is_plain(tensor: torch.Tensor) -> bool:
    """False for a subclass that may only wrap others, as DTensor and torchao's do."""
    return type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__


def local_shard(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor inside a DTensor."""
    return getattr(tensor, "_local_tensor", None)


HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def has_pre_hook(module: nn.Module, hook: object) -> bool:
    return hook in module._forward_pre_hooks.values()


def forward_hook_code(module: nn.Module) -> set[Any]:
    """The code objects of the functions that torch calls around the module's forward pass."""
    tables: tuple[dict[int, Any], ...] = module._forward_pre_hooks, module._forward_hooks
    tables += nn.modules.module._global_forward_pre_hooks, nn.modules.module._global_forward_hooks
    hooks = (getattr(hook, "func", hook) for table in tables for hook in table.values())
    return {getattr(it, "__code__", None) or getattr(it.__call__, "__code__", None) for it in hooks}


_MODULE_CALLS = frozenset(
    id(code)
    for code in (nn.Module._call_impl.__code__, *nn.Module._call_impl.__code__.co_consts)
    if isinstance(code, CodeType)
)


def is_module_call(frame: FrameType) -> bool:
    """Whether torch calls a module's `forward` and hooks from this frame. `self` is the module."""
    return id(frame.f_code) in _MODULE_CALLS


def is_compiled(module: nn.Module) -> bool:
    """Whether `torch.compile` wraps the module, its call or its own `forward`."""
    state = vars(module)
    if state.get("_compiled_call_impl") is not None or "_orig_mod" in state["_modules"]:
        return True
    return hasattr(state.get("forward"), "_torchdynamo_orig_callable")


def is_under_dynamo() -> bool:
    """Whether this runs inside a compiled call, where Dynamo has left it to the interpreter."""
    return torch._C._dynamo.eval_frame.get_eval_frame_callback() is not None


def leaves_dynamo(frame: FrameType) -> bool:
    """Whether it is `torch.compiler.disable`'s wrapper, as around `checkpoint` and many kernels."""
    return frame.f_code.co_qualname.startswith("DisableContext.")


def top_mode() -> torch.overrides.TorchFunctionMode | None:
    return torch.overrides._get_current_function_mode()


def enter_mode(mode: torch.overrides.TorchFunctionMode) -> None:
    torch.overrides._push_mode(mode)


def leave_mode(mode: torch.overrides.TorchFunctionMode) -> None:
    """Take a mode off torch's stack, wherever in it that is."""
    stack = [torch.overrides._pop_mode() for _ in range(torch._C._len_torch_function_stack())]
    for each in reversed(stack):
        if each is not mode:
            torch.overrides._push_mode(each)


def is_alias(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first is second or torch._C._is_alias_of(first, second)  # type: ignore[attr-defined]


def next_node_number() -> int:
    """Autograd's count of this thread's nodes."""
    return torch.autograd._get_sequence_nr()


def custom_functions(outputs: Any, first_node: int) -> Iterator[tuple[type, list[Any]]]:
    """Each `autograd.Function` behind `outputs` since that node, with its inputs' nodes."""
    pending = [it.grad_fn for it in tree_leaves(outputs) if isinstance(it, torch.Tensor)]
    seen = set()
    while pending:
        node: Any = pending.pop()
        if node is None or node in seen or node._sequence_nr() < first_node:
            continue
        seen.add(node)
        inputs = [each for each, _ in node.next_functions if each is not None]
        pending += inputs
        if (function := getattr(node, "_forward_cls", None)) is not None:
            yield function, inputs
