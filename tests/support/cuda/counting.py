"""What the work would cost on a GPU, charged to the line of code that asked for it."""

import functools
import sys
from collections import Counter
from typing import Any

counts: Counter[tuple[str, str]] = Counter()
"""By kind and line of code: launch, sync, poll, and the bytes h2d, d2h, p2p, nccl, pageable."""
_INNER = ("torch.", "triton.", "tests.support.cuda.", "contextlib.")


@functools.cache
def _is_inner(module: str | None) -> bool:
    return f"{module}.".startswith(_INNER)


def caller() -> str:
    """The innermost line outside torch, Triton and the simulator."""
    frame: Any = sys._getframe(1)
    while _is_inner(module := frame.f_globals.get("__name__")) and frame.f_back:
        frame = frame.f_back
    return f"{module}:{frame.f_lineno}"


def count(kind: str, amount: int = 1) -> None:
    if amount:
        counts[kind, caller()] += amount


def totals() -> Counter[str]:
    """`counts` by kind. A kind that did not occur reads as 0."""
    found: Counter[str] = Counter()
    for (kind, _), amount in list(counts.items()):
        found[kind] += amount
    return found
