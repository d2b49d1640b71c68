"""Context managers that keep a model as it was around a calibration."""

import contextlib
import copy
from collections.abc import Iterator
from unittest import mock

import torch
from modelopt.torch.quantization.nn import TensorQuantizer
from torch import nn

from qexport.compat.torch import is_compiled


@contextlib.contextmanager
def undone_on_error(model: nn.Module) -> Iterator[None]:
    """Put back every module's class and attributes, and every amax. Weights are not copied."""
    modules = [
        (
            module,
            type(module),
            {
                key: copy.copy(value) if isinstance(value, dict | set | list) else value
                for key, value in vars(module).items()
            },
        )
        for module in model.modules()
    ]
    buffers = [
        (buffer, buffer.clone())
        for module, _, _ in modules
        if isinstance(module, TensorQuantizer)
        for buffer in module.buffers()
    ]
    try:
        yield
    except BaseException:
        for module, kind, state in modules:
            object.__setattr__(module, "__class__", kind)
            for key, value in state.items():
                # Hook handles refer to the module's own dicts, so those are refilled.
                now = vars(module).get(key)
                if isinstance(value, dict) and isinstance(now, dict):
                    now.clear()
                    now.update(value)
                    state[key] = now
            vars(module).clear()
            vars(module).update(state)
        for buffer, before in buffers:
            buffer.copy_(before)
        raise


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Evaluation mode without gradients. Each module's mode and the RNGs are put back after."""
    modes = {module: module.training for module in model.modules()}
    gpus = {each.device.index for each in model.parameters() if each.is_cuda}
    try:
        with torch.random.fork_rng(sorted(gpus), device_type="cuda"), torch.no_grad():
            model.eval()
            yield
    finally:
        _restore_modes(model, modes, model.training)


@contextlib.contextmanager
def uncompiled(model: nn.Module) -> Iterator[None]:
    """A calibration's graphs would use up the trainer's recompilations, or break `fullgraph`."""
    with contextlib.ExitStack() as stack:
        if any(map(is_compiled, model.modules())):
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            # ModelOpt takes the truth of a layer's parents, and this wrapper's `__len__` raises.
            wrapper = torch._dynamo.OptimizedModule  # noqa: SLF001
            stack.enter_context(
                mock.patch.object(wrapper, "__bool__", create=True, return_value=True)
            )
        yield


def _restore_modes(module: nn.Module, modes: dict[nn.Module, bool], inherited: bool) -> None:
    module.training = modes.get(module, inherited)
    for child in module.children():
        _restore_modes(child, modes, module.training)
