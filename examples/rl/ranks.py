"""Under torchrun, the first rank talks to the engine and writes the run's files for all."""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist

import qexport


def is_first_rank() -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0


def from_first_rank(function: Callable[[], Any]) -> Any:
    """Every rank gets its result, or its refusal."""
    if not dist.is_initialized():
        return function()
    outcome = [None]
    if is_first_rank():
        try:
            outcome = [function()]
        except qexport.QExportError as error:
            outcome = [error]
    dist.broadcast_object_list(outcome)
    if isinstance(outcome[0], qexport.QExportError):
        raise outcome[0]
    return outcome[0]
