"""Whether a copy of an export may stay on a GPU from one update to the next."""

import os

import torch

from qexport.errors import InputError

DEVICE_VARIABLE = "QEXPORT_DELTA_DEVICE"
_CHOICES = ("auto", "cuda", "cpu")
_SPARE_SHARE = 1 / 4


def asked_device() -> str:
    asked = os.environ.get(DEVICE_VARIABLE) or "auto"
    if asked not in _CHOICES:
        raise InputError(f"{DEVICE_VARIABLE} is {asked!r:.50}. Set it to auto, cuda or cpu.")
    return asked


def why_no_room(device: torch.device, nbytes: int, share: float, *, held: bool) -> str | None:
    """Why `auto` keeps no copy of `nbytes` on `device`.

    What is free during an update says little: the optimizer may have no state yet, and a colocated
    engine may be asleep. So a copy also takes at most `share` of the whole GPU.

    Args:
        held: It is there already. It then stays while as much again is spare.
    """
    free, total = torch.cuda.mem_get_info(device)
    # What torch's cache has, or once had, is what the next step will need.
    given_back = torch.cuda.max_memory_reserved(device) - torch.cuda.memory_reserved(device)
    spare = max(free - given_back, 0)
    room = int(min(share * total, spare if held else _SPARE_SHARE * spare))
    if nbytes <= room:
        return None
    return (
        f"a copy of the export takes {nbytes / 1e6:,.1f} MB, and {device} can spare"
        f" {room / 1e6:,.1f} MB. Set {DEVICE_VARIABLE} to cuda to keep it there anyway, or to cpu"
    )


def available(device: torch.device) -> int:
    """What this process could allocate now, for a moment."""
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def empty(nbytes: int, device: torch.device) -> torch.Tensor:
    with torch.inference_mode(False):  # or it could not be written outside that mode
        return torch.empty(nbytes, dtype=torch.uint8, device=device)
