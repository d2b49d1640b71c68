"""Looks up the tensors that a model holds now, with no line of Python for each."""

import functools
from collections.abc import Callable, Iterable
from operator import getitem
from typing import Any

import torch
from torch import Tensor, nn

from qexport.compat.torch import local_shard, own_buffers, own_parameters
from qexport.sources import quantizers
from qexport.sources.sharded import ShardedParam
from qexport.sources.walk import Param

Slot = tuple[nn.Module, str, str]
"""A module, the name of its dict of parameters or of buffers, and a key in that."""

_PLAIN = frozenset({Tensor, nn.Parameter})
_ABSENT = torch.empty(0, device="meta")


class Slots:
    """Reads each slot, also after `Module.to` or a loader has put another tensor or dict there."""

    def __init__(self, slots: Iterable[Slot]) -> None:
        unique = dict.fromkeys(slots)
        self._states = [vars(module) for module, _, _ in unique]
        self._tables = [table for _, table, _ in unique]
        self._keys = [key for _, _, key in unique]

    def __call__(self) -> list[Any]:
        """`None` for a slot that has been emptied."""
        return list(map(dict.get, map(getitem, self._states, self._tables), self._keys))


class LiveTensors:
    """`Source.tensors` for `params` and for the quantizers in `models`.

    A slot that no longer holds a plain tensor gives an empty one on the meta device.
    """

    def __init__(self, params: Iterable[Param], models: Iterable[nn.Module]) -> None:
        slots: list[Slot] = []
        shards: dict[object, Callable[[], Tensor]] = {}
        for param in params:
            if not isinstance(param, ShardedParam):
                if type(param.slots[param.attr]) in _PLAIN:
                    slots.append(slot_of(param))
            elif (flat := param.shard.flat) is not None:
                shards[flat.storage] = flat.storage
            else:
                shards[param.module, param.attr] = functools.partial(_local, param.shard.sharded)
        for module in (module for model in models for module in model.modules()):
            if quantizers.is_quantizer(module):
                slots += _slots_in(module, "_buffers", own_buffers(module))
                slots += _slots_in(module, "_parameters", own_parameters(module))
        self._slots, self._shards = Slots(slots), list(shards.values())

    def __call__(self) -> list[Tensor]:
        found = self._slots()
        if not _PLAIN.issuperset(map(type, found)):
            found = [it if type(it) in _PLAIN else _ABSENT for it in found]
        return found + [read() for read in self._shards]


def slot_of(param: Param) -> Slot:
    return param.module, "_buffers" if param.is_buffer else "_parameters", param.attr


def _slots_in(module: nn.Module, table: str, tensors: dict[str, Any]) -> list[Slot]:
    return [(module, table, key) for key, tensor in tensors.items() if type(tensor) in _PLAIN]


def _local(sharded: Callable[[], Tensor]) -> Tensor:
    tensor = sharded()
    local = local_shard(tensor)
    return tensor if local is None else local
