"""Runs a framework's own training script, once the plug-in is in place."""

import runpy
import sys
from collections.abc import Callable
from pathlib import Path


def run_script(package: str, plug_in: Callable[[], None]) -> None:
    """As `python SCRIPT ...` would, with this process's arguments."""
    if len(sys.argv) < 2 or not Path(sys.argv[1]).is_file():
        sys.exit(f"Name the training script first: python -m {package} SCRIPT [its arguments]")
    del sys.argv[0]
    sys.path.insert(0, str(Path(sys.argv[0]).resolve().parent))
    plug_in()
    runpy.run_path(sys.argv[0], run_name="__main__")
