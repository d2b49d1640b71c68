"""Notices, at almost no cost, that a model's code has been patched."""

import inspect
import weakref
from collections.abc import Iterator, Mapping
from itertools import repeat
from operator import call
from typing import Any

from torch import nn


class CodeOf:
    """The `forward` of some modules and of their classes, and the functions that those name."""

    def __init__(self, modules: list[nn.Module]) -> None:
        self._modules = list(map(weakref.ref, modules))
        classes = {kind for each in set(map(type, modules)) for kind in each.__mro__}
        self._names = [place for kind in classes for place in _places(kind)]

    def fingerprint(self) -> int:
        states = map(getattr, map(call, self._modules), repeat("__dict__"), repeat({}))
        own = map(dict.get, states, repeat("forward"))
        named = [names.get(name) for names, name in self._names]
        return hash((*map(id, own), *map(id, named)))


def _places(kind: Any) -> Iterator[tuple[Mapping[str, Any], str]]:
    yield vars(kind), "forward"
    if "forward" in vars(kind) and inspect.isfunction(forward := inspect.unwrap(kind.forward)):
        names = forward.__globals__
        yield from ((names, it) for it in forward.__code__.co_names if it in names)
