"""Adds to the methods of vLLM's own classes, for engines that have qexport's backend."""

import functools
from collections.abc import Callable
from typing import Any

from qexport.worker.vllm import BACKEND


def wrap(owner: type, name: str, wrapper: Callable[..., Any]) -> None:
    """Calls of the method go to `wrapper(method, self, ...)`, with the method bound."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        transfer = self.vllm_config.weight_transfer_config
        if transfer is None or transfer.backend != BACKEND:
            return original(self, *args, **kwargs)
        return wrapper(functools.partial(original, self), self, *args, **kwargs)

    setattr(owner, name, method)
