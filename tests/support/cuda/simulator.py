"""Simulated CUDA devices for the CPU build of torch. `pytest --simulate-gpu` installs them.

A GPU tensor is a plain CPU tensor whose storage carries a mark, so views, parameters, autograd and
FSDP2 need nothing special. CONTRIBUTING.md says what is modelled and what is not.
"""

import contextlib
import os
import sys
import threading
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from tests.support.cuda import api, ipc, kernels, modelopt_host, nccl
from tests.support.cuda.counting import counts, totals
from tests.support.cuda.imports import after_import
from tests.support.cuda.operators import simulating
from tests.support.cuda.state import gpu, native
from tests.support.cuda.streams import RaceError, finish_everything

__all__ = [
    "RaceError",
    "counts",
    "finish_everything",
    "hardware",
    "install",
    "installed",
    "native",
    "totals",
]

_modes: list[Any] = []


def installed() -> bool:
    return bool(_modes)


def install(devices: int = 2) -> None:
    """Give `devices` H100s to this process and its later threads and children, for good."""
    if installed():
        return
    if torch.cuda.is_available():
        raise RuntimeError("This machine has a GPU. Run without --simulate-gpu.")
    if "triton" in sys.modules and not os.environ.get("TRITON_INTERPRET"):
        raise RuntimeError("Install the simulator first: Triton picks its interpreter on import.")
    os.environ["TRITON_INTERPRET"] = "1"
    for part in (nccl, ipc):
        part.install()
    api.install(devices)
    after_import("triton", kernels.install)
    after_import("modelopt.torch.quantization", modelopt_host.install)
    after_import(modelopt_host.NVFP4_KERNEL, modelopt_host.widen_tiles)
    _pass_to_children(devices)
    # Modes belong to a thread.
    threading.Thread._bootstrap_inner = simulating()(threading.Thread._bootstrap_inner)
    _modes.append(simulating())
    _modes[0].__enter__()


def hardware(**changes: Any) -> contextlib.AbstractContextManager[Any]:
    """Inside, the GPUs have another `name`, `capability` or `total_memory`."""
    return mock.patch.multiple(gpu, **changes)


def _pass_to_children(devices: int) -> None:
    """A fork has it already. A new interpreter runs `startup/sitecustomize.py`."""
    startup = str(Path(__file__).with_name("startup"))
    paths = [each for each in os.environ.get("PYTHONPATH", "").split(os.pathsep) if each]
    os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys([startup, *paths]))
    os.environ["QEXPORT_SIMULATED_GPUS"] = f"{devices} {sys.prefix}"
