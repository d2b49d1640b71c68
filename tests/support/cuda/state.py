"""What the simulated GPUs are, and each thread's current device and streams."""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

CPU = torch.device("cpu")


@dataclasses.dataclass
class Gpu:
    name: str = "Simulated H100"
    capability: tuple[int, int] = (9, 0)
    total_memory: int = 80 << 30


class _Local(threading.local):
    index = 0  # as in CUDA, a new thread starts on device 0 and on the default streams
    making = CPU  # where the current call from Python puts what it allocates
    sync_is_error = False

    def __init__(self) -> None:
        self.streams: dict[torch.device, Any] = {}
        self.entered: list[tuple[dict[torch.device, Any], int]] = []


def resolve(device: Any = None) -> torch.device:
    return _resolve(device, local.index)


@functools.cache
def _resolve(device: Any, current: int) -> torch.device:
    device = f"cuda:{device}" if isinstance(device, int) else device
    device = torch.device("cuda" if device is None else device)
    unnumbered = device.type == "cuda" and device.index is None
    return torch.device("cuda", current) if unnumbered else device


def tensors(*trees: Any) -> list[Tensor]:
    found = []
    for each in trees:
        if isinstance(each, Tensor):
            found.append(each)
        elif isinstance(each, (list, tuple)):
            found += tensors(*each)
        elif isinstance(each, dict):
            found += tensors(*each.values())
    return found


@contextlib.contextmanager
def native() -> Iterator[None]:
    """Inside, nothing is checked or counted, and what is allocated is on the host."""
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield


gpu, local = Gpu(), _Local()
