"""Parameters of which each rank holds a shard: DTensors, and those that FSDP1 or ZeRO-3 flatten.

Their quantizers see the unsharded tensor, which is only there while it has been gathered.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from qexport.compat.torch import own_parameters
from qexport.errors import UnsupportedError
from qexport.sources import lora, wrappers
from qexport.sources.dtensor import LocalShard, ShardFinder
from qexport.sources.layer import LayerWeight
from qexport.sources.source import Gather, Sharding
from qexport.sources.walk import Param, QuantizerRef, walk

_Location = tuple[nn.Module, dict[str, Any], str]
"""A module, its dict of parameters, and a key in that."""


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class ShardedParam(Param):
    """Its layers have the unsharded tensor's shape, and its experts count from that one's first.

    Attributes:
        factors: The shards of LoRA's A and B, for each adapter.
    """

    shard: LocalShard
    factors: dict[str, tuple[LocalShard, LocalShard]]
    sharding: Sharding

    def require_storage(self) -> None:
        self.shard.local()

    def tensor(self) -> Tensor:
        tensor = self.unsharded(None)
        return tensor.to(self.dtype) if self.factors else tensor

    def unsharded(self, expert: int | None) -> Tensor:
        """The unsharded tensor, or one expert of it. It must be gathered, or all on this rank."""
        return _unsharded(self.sharding, self.shard, expert)

    def layer(self, expert: int = 0) -> LayerWeight:
        layer = Param.layer(self, expert)
        if not self.stacked:
            return dataclasses.replace(layer, shape=self.shard.unsharded_shape)
        master = self.merged(functools.partial(self.unsharded, expert), expert)
        return dataclasses.replace(layer, shape=self.shard.shape_of(expert), master=master)

    def request_gather(self, expert: int | None) -> tuple[str, ...]:
        """Register the gathers that reading its layer takes, and return them for `Part.needs`."""
        # Every rank must give the same answer, even one that has all of this expert.
        if not self.factors and self.shard.holds_all:
            return ()
        wanted = [(self.shard, expert)]
        wanted += [(factor, None) for pair in self.factors.values() for factor in pair]
        for shard, index in wanted:
            shape = shard.shape_of(index)
            if shard.flat is not None:
                shape = (math.prod(shape),)
            gather = Gather(shape, shard.dtype, *shard.box(index))
            self.sharding.gathers.setdefault(shard.key(index), gather)
        return tuple(shard.key(index) for shard, index in wanted)


def walk_sharded(model: nn.Module) -> tuple[list[Param | QuantizerRef], Sharding]:
    """As `walk`, with a `ShardedParam` for each tensor that is sharded, or whose adapters are."""
    items = list(walk(model))
    finder, sharding = ShardFinder(model), Sharding()
    for index, item in enumerate(items):
        if isinstance(item, Param):
            factors = {name: list(factor_locations(item.adapter, name)) for name in item.adapters}
            own = (item.module, item.slots, item.attr)
            if any(finder.is_sharded(*it) for it in itertools.chain([own], *factors.values())):
                items[index] = _as_sharded(item, finder, sharding, factors)
    return items, sharding


def _as_sharded(
    param: Param, finder: ShardFinder, sharding: Sharding, locations: dict[str, list[_Location]]
) -> ShardedParam:
    shard = finder.find(param.name, param.module, param.slots, param.attr)
    factors = {
        name: (finder.find(f"{param.name}.{name}.A", *a), finder.find(f"{param.name}.{name}.B", *b))
        for name, (a, b) in locations.items()
    }
    fields = {field.name: getattr(param, field.name) for field in dataclasses.fields(param)}
    fields["dtype"] = shard.dtype
    if factors:
        if shard.unsharded_shape != param.shape:
            raise UnsupportedError(
                f"{param.name} has LoRA under tensor parallelism. Shard it with FSDP2 alone."
            )

        def read(name: str) -> tuple[Tensor, Tensor]:
            a, b = (_unsharded(sharding, each, None).to(each.dtype) for each in factors[name])
            return a, b

        fields["adapter"] = lora.LoraFactors(param.adapter, read)
    return ShardedParam(**fields, shard=shard, factors=factors, sharding=sharding)


def factor_locations(adapter: Any, name: str) -> Iterator[_Location]:
    if name in adapter.lora_embedding_A:
        for table in (adapter.lora_embedding_A, adapter.lora_embedding_B):
            yield table, own_parameters(table), name
    else:
        for linear in map(wrappers.unwrap, (adapter.lora_A[name], adapter.lora_B[name])):
            yield linear, own_parameters(linear), "weight"


def _unsharded(sharding: Sharding, shard: LocalShard, expert: int | None) -> Tensor:
    shape = shard.shape_of(expert)
    gather = sharding.gathers.get(shard.key(expert))
    if gather is not None and gather.value is not None:
        return gather.value.view(shape)
    box = shard.box(expert)
    assert math.prod(box.shape) == math.prod(shape), f"{shard.name} was not gathered"
    return box.read() if shard.flat is None else box.read().view(shape)
