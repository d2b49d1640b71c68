"""Notices that a model's modules, tensors' shapes, sharding or quantizers' settings have changed.

This runs before every send, on tens of thousands of modules. So the model is walked once, and each
later look goes through those modules with `map`, which runs no line of Python for each.
"""

from itertools import chain, compress, repeat
from operator import attrgetter, eq, is_not, itemgetter, methodcaller, not_
from typing import Any

from torch import nn

from qexport.compat.torch import is_fsdp1, is_fsdp2, own_modules, persistent_tensors
from qexport.sources import flat, quantizers, wrappers

_STATE, _SHAPE, _DTYPE = map(attrgetter, ("__dict__", "shape", "dtype"))
_CHILDREN, _PARAMETERS, _BUFFERS = map(itemgetter, ("_modules", "_parameters", "_buffers"))
_KEYS, _VALUES = map(methodcaller, ("keys", "values"))


class Structure:
    """A model as it is now. It holds no tensor, nor the outermost module, which may hold it."""

    def __init__(self, model: nn.Module) -> None:
        self._inner: list[nn.Module] = []
        self._stages: list[nn.Module] = []
        pending = [model]
        while pending:
            children = [it for it in own_modules(pending.pop()).values() if it is not None]
            for child in children:
                if quantizers.is_stage(child):
                    self._stages.append(child)
                else:
                    self._inner.append(child)
                    pending.append(child)
        modules = [model, *self._inner]
        self._adapted = [i for i, it in enumerate(modules) if wrappers.is_peft_layer(it)]
        self._fsdp1 = [i for i, it in enumerate(modules) if is_fsdp1(it)]
        self._has_fsdp2 = any(map(is_fsdp2, modules))
        self._stage_states = list(map(vars, self._stages))
        self._settings = list(map(quantizers.SETTINGS, self._stage_states))
        self._attributes = list(map(tuple, map(_BUFFERS, self._stage_states)))
        self._before = self._look(model)

    def changed(self, model: nn.Module) -> bool:
        # One tuple at a time, since a list of them would set the garbage collector off.
        states = self._stage_states
        return not (
            self._look(model) == self._before
            and all(map(eq, map(quantizers.SETTINGS, states), self._settings))
            and all(map(eq, map(tuple, map(_BUFFERS, states)), self._attributes))
        )

    def _look(self, model: nn.Module) -> list[object]:
        modules: list[Any] = [model, *self._inner]
        states = list(map(_STATE, modules))
        children = list(map(_CHILDREN, states))
        handles = (modules[index]._handle for index in self._fsdp1)  # noqa: SLF001
        return [
            id(model),
            list(map(type, chain(modules, self._stages))),
            list(map(len, children)),
            list(chain.from_iterable(map(_VALUES, filter(None, children)))),
            [wrappers.adapter_state(modules[index]) for index in self._adapted],
            [flat.forward_dtype(handle) for handle in handles if handle is not None],
            self._tensors(modules, states),
        ]

    def _tensors(self, modules: list[nn.Module], states: list[dict[str, Any]]) -> list[object]:
        tables = list(map(_PARAMETERS, states))
        filled = list(filter(None, tables))
        slots = list(chain.from_iterable(map(_VALUES, filled)))
        present = list(map(is_not, slots, repeat(None)))
        tensors = list(compress(slots, present))
        marked = (any(map(hasattr, tensors, repeat(it))) for it in ("_fsdp_flattened", "ds_tensor"))
        if self._fsdp1 or any(marked):
            return self._one_by_one(modules)
        is_dtensor = any(hasattr(kind, "placements") for kind in set(map(type, tensors)))
        return [
            list(map(len, tables)),
            list(chain.from_iterable(map(_KEYS, filled))),
            present,
            list(chain.from_iterable(map(_SHAPE, tensors))),
            list(map(attrgetter("ndim"), tensors)),
            list(map(_DTYPE, tensors)),
            self._has_fsdp2 or is_dtensor,
            self._one_by_one(_with_persistent_buffers(modules, states)),
        ]

    def _one_by_one(self, modules: list[nn.Module]) -> list[object]:
        found: list[object] = []
        # FSDP2's parameters are DTensors only while it has not gathered them.
        sharded = self._has_fsdp2
        for module in modules:
            for attr, tensor, _ in persistent_tensors(module):
                # The shapes that FSDP1 and ZeRO-3 show change as they gather.
                if not hasattr(tensor, "_fsdp_flattened"):
                    shape = getattr(tensor, "ds_shape", tensor.shape)
                    found.append((id(module), attr, shape, tensor.dtype))
                    sharded = (
                        sharded or flat.is_partitioned(tensor) or hasattr(tensor, "placements")
                    )
        return [*found, sharded]


def _with_persistent_buffers(
    modules: list[nn.Module], states: list[dict[str, Any]]
) -> list[nn.Module]:
    tables = list(map(_BUFFERS, states))
    caches = map(itemgetter("_non_persistent_buffers_set"), compress(states, tables))
    only_caches = map(set.issuperset, caches, map(_KEYS, filter(None, tables)))
    return list(compress(compress(modules, tables), map(not_, only_caches)))
