"""Looks up the tensors that a model holds now, with no line of Python for each."""

import functools
import sys
from collections.abc import Callable, Iterable
from itertools import chain, compress, repeat
from operator import attrgetter, getitem, not_, or_
from typing import Any

import torch
from torch import Tensor, nn

from qexport.compat.torch import is_plain, local_shard, own_buffers, own_parameters
from qexport.sources import quantizers
from qexport.sources.dtensor import LocalShard
from qexport.sources.sharded import ShardedParam, factor_locations
from qexport.sources.source import Watched
from qexport.sources.walk import Param, await_offload

Slot = tuple[nn.Module, str, str]
"""A module, the name of its dict of parameters or of buffers, and a key in that."""

_PLAIN = frozenset({Tensor, nn.Parameter})
_ABSENT = torch.empty(0, device="meta")


class Slots:
    """Reads each slot, also after `Module.to` or a loader has put another tensor or dict there."""

    def __init__(self, slots: Iterable[Slot]) -> None:
        unique = dict.fromkeys(slots)
        # A scripted module has a wrapper in place of each dict.
        self._states = [
            vars(module) if isinstance(vars(module)[table], dict) else {table: {}}
            for module, table, _ in unique
        ]
        self._tables = [table for _, table, _ in unique]
        self._keys = [key for _, _, key in unique]

    def __call__(self) -> list[Tensor]:
        """A slot that holds no plain tensor gives an empty one on the meta device."""
        found: list[Any] = list(map(dict.get, map(getitem, self._states, self._tables), self._keys))
        if _PLAIN.issuperset(map(type, found)):
            return found
        return [it if type(it) in _PLAIN else _ABSENT for it in found]


class ParamTensors:
    """Looks up the tensor that holds each of `params` on this rank, in the order of `self.params`.

    Those in one slot or one flat parameter are there once.
    """

    def __init__(self, params: Iterable[Param]) -> None:
        plain: dict[Slot, Param] = {}
        shards: dict[object, tuple[Param, Callable[[], Tensor]]] = {}
        for param in params:
            if not isinstance(param, ShardedParam):
                plain.setdefault(_slot_of(param), param)
            elif (flat := param.shard.flat) is not None:
                shards.setdefault(flat.storage, (param, flat.storage))
            else:
                shards[_slot_of(param)] = param, functools.partial(_local, param.shard.sharded)
        self.params = [*plain.values(), *(param for param, _ in shards.values())]
        self._slots, self._shards = Slots(plain), [read for _, read in shards.values()]

    def __call__(self) -> list[Tensor]:
        return self._slots() + [read() for read in self._shards]

    def require_storage(self) -> None:
        """Raise if the trainer has freed one, and wait for those on their way to the host."""
        tensors = self()
        # What passes here passes `Param.require_storage`, which judges the rest.
        sizes = map(torch.UntypedStorage.nbytes, map(Tensor.untyped_storage, tensors))
        doubtful = list(map(or_, map(not_, sizes), map(attrgetter("is_meta"), tensors)))
        if "deepspeed" in sys.modules:
            doubtful = list(map(or_, doubtful, map(hasattr, tensors, repeat("ds_tensor"))))
        others = list(compress(self.params, doubtful))
        for param in others:
            param.require_storage()
        on_host = compress(tensors, map(attrgetter("is_cpu"), tensors))
        await_offload(map(attrgetter("device"), chain(on_host, others)))


class LiveTensors:
    """`Source.tensors` for `params` and for the quantizers in `models`.

    Attributes:
        calibrated: The quantizers' tensors alone.
    """

    def __init__(self, params: Iterable[Param], models: Iterable[nn.Module]) -> None:
        names: dict[Slot, str] = {}
        for name, module in chain.from_iterable(model.named_modules() for model in models):
            if quantizers.is_stage(module):
                slots = _slots_in(module, "_buffers", own_buffers(module))
                slots += _slots_in(module, "_parameters", own_parameters(module))
                names |= {slot: f"{name}.{slot[2]}" for slot in slots}
        self._params, self._attributes = ParamTensors(params), Slots(names)
        self.calibrated = Watched(list(names.values()), self._attributes)

    def __call__(self) -> list[Tensor]:
        return self._params() + self._attributes()


def trained_tensors(params: Iterable[Param]) -> Watched:
    """`params` and their LoRA factors. Each in a flat parameter is apart, since few may train."""
    plain: dict[Slot, str] = {}
    shards: list[LocalShard] = []
    adapted: set[str] = set()  # on a stack, peft's every pass registers a parametrization
    for param in params:
        if isinstance(param, ShardedParam):
            shards += [param.shard, *chain.from_iterable(param.factors.values())]
            continue
        plain.setdefault(_slot_of(param), param.name)
        for adapter in param.adapters:
            adapted.add(param.name)
            for module, _, attr in factor_locations(param.adapter, adapter):
                plain[module, "_parameters", attr] = f"The LoRA adapter of {param.name}"
    slots = Slots(plain)
    names = [*plain.values(), *(shard.name for shard in shards)]
    return Watched(names, lambda: slots() + list(map(_held_of, shards)), frozenset(adapted))


def _held_of(shard: LocalShard) -> Tensor:
    if shard.flat is None:
        local = _local(shard.sharded)
        return local if is_plain(local) else _ABSENT
    return shard.flat.local() if shard.flat.storage().untyped_storage().nbytes() else _ABSENT


def _slot_of(param: Param) -> Slot:
    return param.module, "_buffers" if param.is_buffer else "_parameters", param.attr


def _slots_in(module: nn.Module, table: str, tensors: dict[str, Any]) -> list[Slot]:
    return [(module, table, key) for key, tensor in tensors.items() if type(tensor) in _PLAIN]


def _local(sharded: Callable[[], Tensor]) -> Tensor:
    tensor = sharded()
    local = local_shard(tensor)
    return tensor if local is None else local
