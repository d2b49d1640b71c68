"""Reading offloaded weights with the arithmetic of the device that they train on."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

import torch
from torch import Tensor

_DEVICE: ContextVar[torch.device | None] = ContextVar("device", default=None)


@contextlib.contextmanager
def computing_on(device: torch.device) -> Iterator[None]:
    """Inside, a read that rounds first copies the weights that are on the host to `device`."""
    token = _DEVICE.set(device if device.type not in ("cpu", "meta") else None)
    try:
        yield
    finally:
        _DEVICE.reset(token)


def onloaded(tensor: Tensor) -> Tensor:
    """`tensor`, on the device of `computing_on` if it is on the host."""
    device = _DEVICE.get()
    return tensor.to(device, non_blocking=True) if device is not None and tensor.is_cpu else tensor
