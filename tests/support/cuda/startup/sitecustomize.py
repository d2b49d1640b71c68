"""Gives the simulator to a Python that a simulated test starts, once it imports torch."""

import os
import runpy
import sys
from pathlib import Path

_FOLDER = Path(__file__).parents[1]
_devices, _, _prefix = os.environ.get("QEXPORT_SIMULATED_GPUS", "").partition(" ")


def _install() -> None:
    sys.path.insert(0, root := str(_FOLDER.parents[2]))
    from tests.support.cuda import simulator

    sys.path.remove(root)
    simulator.install(int(_devices))


if _prefix == sys.prefix:  # an engine in an environment of its own stays on the CPU
    os.environ["TRITON_INTERPRET"] = "1"
    runpy.run_path(str(_FOLDER / "imports.py"))["after_import"]("torch", _install)
else:
    os.environ.pop("TRITON_INTERPRET", None)
