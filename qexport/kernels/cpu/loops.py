"""Compile each loop on first use, and keep it on disk."""

import functools
import hashlib
import logging
import platform
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite.binding
from numba import njit

from qexport.compat.releases import warn_if_untested
from qexport.formats.fp8 import SMALLEST_AMAX
from qexport.kernels.table import SCALES

logger = logging.getLogger(__name__)
warn_if_untested("numba")

Loop = Callable[..., Any]

FIRST, LAST, SEEN, CLIPPED = range(SCALES + 1, SCALES + 5)
"""A loop's *task* is a table's row with addresses for offsets, and these columns for the bases:
the rows of the matrix to work on, and two results, which are those of `Tally`."""


@functools.cache
def usable() -> bool:
    """False on x86 without F16C, where LLVM would call fp16 routines that Numba does not link."""
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return True
    return bool(llvmlite.binding.get_host_cpu_features().get("f16c"))


@functools.cache
def _signature() -> str:
    """A digest of everything compiled in. Numba's cache watches only the loop's own file."""
    here = Path(__file__).parent
    files = sorted([*here.glob("*.py"), *(here.parents[1] / "formats").glob("*.py")])
    files.append(here.parent / "table.py")
    sources = b"".join(file.read_bytes() for file in files)
    return hashlib.sha256(sources + SMALLEST_AMAX.hex().encode()).hexdigest()


@functools.cache
def compiled(build: Callable[..., Any], *constants: int) -> Loop:
    loop = build(*constants, _signature())
    # Numba names symbols and cache files after the function, and variants must not share them.
    loop.__qualname__ = loop.__name__ = "_".join(map(str, ("loop", *constants))).replace("-", "m")
    jit = functools.partial(njit, nogil=True, error_model="numpy")
    try:
        return jit(cache=True)(loop)
    except RuntimeError:
        logger.warning("No folder can cache compiled kernels; set NUMBA_CACHE_DIR to one.")
        return jit()(loop)
