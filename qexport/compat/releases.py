"""The releases that qexport has been tested with, and the warning for any other."""

import functools
import importlib.metadata
import sys
import warnings
from typing import NamedTuple

from packaging.version import Version

Release = tuple[int, int]


class Tested(NamedTuple):
    distribution: str
    oldest: Release
    newest: Release


TESTED = {
    "torch": Tested("torch", (2, 11), (2, 15)),
    "transformers": Tested("transformers", (5, 8), (5, 27)),
    "modelopt": Tested("nvidia-modelopt", (0, 44), (0, 49)),
    "megatron.core": Tested("megatron-core", (0, 16), (0, 21)),
    "peft": Tested("peft", (0, 20), (0, 22)),
    "deepspeed": Tested("deepspeed", (0, 20), (0, 20)),
    "numba": Tested("numba", (0, 65), (0, 68)),
    "triton": Tested("triton", (3, 6), (3, 9)),
}
"""By module: the libraries whose private state or generated code qexport depends on."""


def release(module: str) -> Release:
    """The major and minor version of a module that has been imported."""
    return _parse(sys.modules[module].__version__)


def installed(module: str) -> Release:
    """The release of a module, without importing it. If there is none, the newest tested."""
    try:
        return _parse(importlib.metadata.version(TESTED[module].distribution))
    except importlib.metadata.PackageNotFoundError:
        return TESTED[module].newest


def warn_if_untested(*modules: str) -> None:
    """Warn, once in a process, of each imported module whose release is outside `TESTED`."""
    for module in modules:
        if hasattr(sys.modules.get(module), "__version__"):
            _check(module, sys.modules[module].__version__)


def _parse(version: str) -> Release:
    parsed = Version(str(version))
    return parsed.major, parsed.minor


@functools.cache
def _check(module: str, version: str) -> None:
    name, oldest, newest = TESTED[module]
    if oldest <= _parse(version) <= newest:
        return
    first, last = (".".join(map(str, each)) for each in (oldest, newest))
    remedy = (
        f"Install '{name}>={first}'."
        if _parse(version) < oldest
        else f"Run verify() on an export before relying on it, or install '{name}=={last}.*'."
    )
    warnings.warn(
        f"qexport has been tested with {name} {first} to {last}, and this is {version}. {remedy}",
        stacklevel=3,
    )
