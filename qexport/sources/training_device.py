"""Where a model trains, which is not where its weights are while they are offloaded.

A CPU rounds otherwise than ModelOpt's GPU kernels, and cannot repeat their approximate division.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from qexport.compat.modelopt import calibration_device
from qexport.compat.torch import fsdp_parameters, is_fsdp1, is_fsdp2
from qexport.sources import quantizers, wrappers
from qexport.sources.megatron.chunks import bare_chunks, is_megatron

# Not a handle's number: `torch.compile` would then compile each copy of a model anew.
_KEY = -0x71657871
_CPU = torch.device("cpu")


class LastDevice:
    """A forward hook that keeps the last GPU of a pass, until one with gradients runs on the CPU.

    As a hook it is copied and pickled with the model, and stays out of its checkpoints.
    """

    def __init__(self) -> None:
        self.device: torch.device | None = None

    def __call__(self, module: nn.Module, args: Any, outputs: Any) -> None:
        values = outputs.values() if isinstance(outputs, dict) else outputs
        first = next(iter(values), None) if isinstance(outputs, dict | tuple) else outputs
        if isinstance(first, Tensor) and (first.is_cuda or (first.is_cpu and first.requires_grad)):
            self.device = first.device


def compute_device(model: nn.Module) -> torch.device:
    """Where a forward pass would run now. A model partly on a GPU has the rest offloaded."""
    if (first := next(model.parameters(), None)) is not None and first.is_cuda:
        return first.device
    devices = [parameter.device for parameter in model.parameters()]
    module: Any
    for module in model.modules():
        if is_fsdp1(module):
            devices.append(module.compute_device)
        elif is_fsdp2(module):
            devices += [parameter.device for parameter, _ in fsdp_parameters(module)]
    return next((each for each in devices if each.type not in ("cpu", "meta")), _CPU)


def follow(model: Any) -> Callable[[torch.device], torch.device]:
    """From now on, note where the model runs.

    Returns a function from the device of its weights to the one that it trains on.
    """
    if not torch.cuda.is_available():
        return lambda weights: weights
    roots = bare_chunks(model) if is_megatron(model) else [model]
    last = _install(roots)
    is_known = last.device is not None and last.device.type == "cuda"
    if not is_known and (now := compute_device(roots[0])).type == "cuda":
        last.device = now
    guess = _guess(roots) if last.device is None else None
    return functools.partial(_training_device, last, guess)


def training_device(model: nn.Module) -> torch.device:
    """For one use."""
    return follow(model)(next((it.device for it in model.parameters()), _CPU))


def _training_device(
    last: LastDevice, guess: torch.device | None, weights: torch.device
) -> torch.device:
    if weights.type == "cuda":
        last.device = weights
    device = last.device or guess
    if weights.type != "cpu" or device is None:
        return weights
    if device.type == "cuda" and device.index >= torch.cuda.device_count():  # it was unpickled
        return _current_gpu()
    return device


def _install(roots: list[nn.Module]) -> LastDevice:
    """On the models inside too, which peft and trainers call directly."""
    from transformers import PreTrainedModel

    entries = [wrappers.unwrap(root) for root in roots]
    if (known := _hooks(entries[0]).get(_KEY)) is not None:
        return known
    modules = [module for entry in entries for module in entry.modules()]
    entries += [module for module in modules if isinstance(module, PreTrainedModel)]
    last = next(filter(None, (_hooks(entry).get(_KEY) for entry in entries)), LastDevice())
    if any(map(quantizers.is_quantizer, modules)):  # otherwise no device rounds anything
        for entry in entries:
            _hooks(entry)[_KEY] = last
    return last


def _hooks(module: nn.Module) -> dict[int, Any]:
    return module._forward_hooks  # noqa: SLF001


def _guess(roots: list[nn.Module]) -> torch.device | None:
    """For a model that qexport first meets on the host: a sign that it was offloaded."""
    if not torch.cuda.is_initialized():
        return None
    modules = (module for root in roots for module in root.modules())
    enabled = list(filter(quantizers.is_enabled_stage, modules))
    for quantizer in enabled:
        if (device := calibration_device(quantizer)) is not None and device.type == "cuda":
            return device
    has_nccl = dist.is_available() and dist.is_initialized() and "nccl" in dist.get_backend_config()
    return _current_gpu() if has_nccl or any(map(_runs_only_on_gpus, enabled)) else None


def _runs_only_on_gpus(quantizer: Any) -> bool:
    return quantizer.backend is None and bool((quantizer.block_sizes or {}).get("scale_bits"))


def _current_gpu() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device())
