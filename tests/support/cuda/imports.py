"""Patches that wait for their module, so that a process pays only for what it imports."""

import importlib.util
import sys
from collections.abc import Callable
from typing import Any


def after_import(name: str, patch: Callable[[], None]) -> None:
    if name in sys.modules:
        patch()
    else:
        sys.meta_path.insert(0, _Finder(name, patch))


class _Finder:
    def __init__(self, name: str, patch: Callable[[], None]) -> None:
        self.name, self.patch, self.looking = name, patch, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != self.name or self.looking:
            return None
        self.looking = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.looking = False
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_patch(module: Any) -> None:
                execute(module)
                self.patch()

            spec.loader.exec_module = execute_and_patch
        return spec
