"""The parts that this rank holds of a Transformers model's DTensors and flattened parameters.

A rank encodes its own shard wherever qexport's formats can. What only the trainer's quantizer can
compute, on the unit as a whole, is marked to be gathered first.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

from qexport.errors import InputError, UnsupportedError
from qexport.sources import wrappers
from qexport.sources.dtensor import LocalShard, ShardFinder
from qexport.sources.flat_parts import flat_parts
from qexport.sources.layer import LayerWeight
from qexport.sources.shard_parts import LocalBox, local_parts
from qexport.sources.source import Gather, Sharding, Source, Weight
from qexport.sources.split import Run, Split, row_alignment
from qexport.sources.transformers.names import CheckpointTensor
from qexport.sources.walk import Param, QuantizerRef


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class ShardedParam(Param):
    """A stored tensor whose layers are those of its unit. Experts count from the unit's first.

    Attributes:
        factors: LoRA's A and B, for each adapter.
    """

    shard: LocalShard
    factors: dict[str, tuple[LocalShard, LocalShard]]
    sharding: Sharding

    def require_storage(self) -> None:
        self.shard.local()

    def tensor(self) -> Tensor:
        tensor = _whole(self.sharding, self.shard, None)
        return tensor.to(self.dtype) if self.factors else tensor

    def layer(self, expert: int = 0) -> LayerWeight:
        layer = Param.layer(self, expert)
        if not self.stacked:
            return dataclasses.replace(layer, shape=self.shard.unsharded_shape)
        master = functools.partial(_whole, self.sharding, self.shard, expert)
        return dataclasses.replace(layer, shape=self.shard.unsharded_shape[1:], master=master)

    def needs(self, expert: int | None) -> tuple[str, ...]:
        """Ask for the unit, or one expert of it, to be gathered whenever its layer is read."""
        # Every rank must give the same answer, even one that has all of this expert.
        if not self.factors and _holds_all(self.shard):
            return ()
        wanted = [
            (self.shard, expert),
            *((it, None) for two in self.factors.values() for it in two),
        ]
        for shard, index in wanted:
            box, local = held(shard, index)
            shape = _unsharded_shape(shard, index)
            gather = Gather((math.prod(shape),) if shard.flat else shape, shard.dtype, *box, local)
            self.sharding.gathers.setdefault(_key(shard, index), gather)
        return tuple(_key(*each) for each in wanted)


def attach(
    model: nn.Module, items: list[Param | QuantizerRef]
) -> tuple[list[Param | QuantizerRef], Sharding]:
    """`items`, with each tensor that is sharded, or whose adapters are, made `ShardedParam`."""
    shards, sharding = ShardFinder(model), Sharding()
    found: list[Param | QuantizerRef] = []
    for item in items:
        if isinstance(item, Param):
            factors = {name: list(_factor_slots(item.adapter, name)) for name in item.adapters}
            own = (item.module, item.slots, item.attr)
            if any(shards.is_sharded(*it) for it in itertools.chain([own], *factors.values())):
                item = _sharded(item, shards, sharding, factors)
        found.append(item)
    return found, sharding


def held(shard: LocalShard, expert: int | None) -> LocalBox:
    """What this rank has of the unit, or of one expert of it. Of a flattened one, a run."""
    if shard.flat is not None:
        run = shard.flat.expert(expert)
        first, last = run.held
        return LocalBox(((first,), (last - first,)), run.local)
    start, shape = shard.held
    if expert is None:
        return LocalBox(shard.held, shard.local)
    if not start[0] <= expert < start[0] + shape[0]:
        return LocalBox((start[1:], (0, *shape[2:])), shard.local)
    return LocalBox((start[1:], shape[1:]), lambda: shard.local()[expert - start[0]])


class LayerSplit(NamedTuple):
    """A piece that is rows of one layer, as far as this rank's unit has it."""

    expert: int | None
    layer: LayerWeight
    split: Split


def layer_split(piece: CheckpointTensor, source: ShardedParam) -> LayerSplit | None:
    assert piece.span is not None
    (expert, first, last), runs = piece.span, source.shard.runs
    if expert is not None:
        within = (a + expert - b for a, b, n in runs[0] if b <= expert < b + n)
        if (expert := next(within, None)) is None:
            return None
        runs = runs[1:]
    if any(len(each) > 1 for each in runs[1:]):
        raise UnsupportedError(
            f"{source.name} is sharded in interleaved columns, which qexport cannot place. Shard"
            " it by rows, or in one run of columns for each rank."
        )
    spans = [(a - b, max(b, first), min(b + n, last)) for a, b, n in runs[0]]
    rows = tuple(
        Run(low + shift, low - first, high - low) for shift, low, high in spans if low < high
    )
    if not rows or not all(runs):
        return None
    unsharded_shape = _unsharded_shape(source.shard, expert)
    if source.stacked == (expert is not None):
        layer = source.layer(expert or 0)
    else:
        master = functools.partial(_whole, source.sharding, source.shard, expert)
        layer = LayerWeight(source.name, unsharded_shape, source.dtype, master)
    offset, columns = tuple(each[0].whole for each in runs[1:]), 0
    if len(unsharded_shape) == 2:
        columns = row_alignment(runs[1], unsharded_shape[1], piece.shape[1])
    shared = (
        sum(run.length for run in rows) < last - first,
        unsharded_shape[1:] != piece.shape[1:],
    )
    alignment = (row_alignment(rows, unsharded_shape[0], last - first), columns)
    return LayerSplit(expert, layer, Split(piece.shape, rows, offset, shared, alignment))


def own_parts(weight: Weight, source: ShardedParam, rows: LayerSplit, absorb: bool) -> Weight:
    """From a weight whose parts are the unit's, the one whose parts this rank can read."""
    expert, layer, split = rows
    shard, key = source.shard, _key(source.shard, expert)
    if source.factors:
        parts = None
    elif shard.flat is not None:
        run = shard.flat.expert(expert)
        parts = flat_parts(weight, layer, split, run, absorb, source.sharding, key)
    else:
        mine = held(shard, expert)
        parts = local_parts(weight, layer, split, mine, absorb, source.sharding.dynamic_amax, key)
    if parts is None:
        return gathered(weight, source.needs(expert))
    return dataclasses.replace(weight, parts=parts)


def gathered(weight: Weight, needs: tuple[str, ...]) -> Weight:
    parts = tuple(dataclasses.replace(part, needs=needs) for part in weight.parts)
    return dataclasses.replace(weight, parts=parts)


def needs_of_whole(piece: CheckpointTensor) -> tuple[str, ...]:
    """What to gather for a piece that is not rows of one layer."""
    needs: list[str] = []
    for source in piece.sources:
        if not isinstance(source, ShardedParam):
            continue
        if source.shard.unsharded_shape != source.shape:
            raise UnsupportedError(
                f"{source.name} is under tensor or expert parallelism, and the model's checkpoint"
                " stores it stacked or rearranged. Shard it with FSDP2 alone."
            )
        for expert in range(source.shape[0]) if source.stacked else (None,):
            needs += source.needs(expert)
    return tuple(dict.fromkeys(needs))


def require_all(names: list[str], source: Source) -> Source:
    found = {weight.name for weight in source.weights}
    if missing := next((name for name in names if name not in found), None):
        raise InputError(f"No rank holds {missing}. Pass a `group` with all of the model's ranks.")
    return source


def _sharded(
    stored: Param, shards: ShardFinder, sharding: Sharding, slots: dict[str, list[Any]]
) -> ShardedParam:
    shard = shards.of(stored.name, stored.module, stored.slots, stored.attr)
    factors = {
        name: (shards.of(f"{stored.name}.{name}.A", *a), shards.of(f"{stored.name}.{name}.B", *b))
        for name, (a, b) in slots.items()
    }
    fields = {field.name: getattr(stored, field.name) for field in dataclasses.fields(stored)}
    fields["dtype"] = shard.dtype
    if factors:
        if shard.unsharded_shape != stored.shape:
            raise UnsupportedError(
                f"{stored.name} has LoRA under tensor parallelism. Shard it with FSDP2 alone."
            )

        def read(name: str) -> tuple[Tensor, Tensor]:
            a, b = (_whole(sharding, each, None).to(each.dtype) for each in factors[name])
            return a, b

        fields["adapter"] = wrappers.LoraFactors(stored.adapter.scaling, read)
    return ShardedParam(**fields, shard=shard, factors=factors, sharding=sharding)


def _factor_slots(adapter: Any, name: str) -> Iterator[tuple[Any, dict[str, Any], str]]:
    if name in adapter.lora_embedding_A:
        for table in (adapter.lora_embedding_A, adapter.lora_embedding_B):
            yield table, table._parameters, name
    else:
        for linear in map(wrappers.unwrap, (adapter.lora_A[name], adapter.lora_B[name])):
            yield linear, linear._parameters, "weight"


def _unsharded_shape(shard: LocalShard, expert: int | None) -> tuple[int, ...]:
    return shard.unsharded_shape if expert is None else shard.unsharded_shape[1:]


def _holds_all(shard: LocalShard) -> bool:
    return shard.held[1] == shard.unsharded_shape if shard.flat is None else shard.flat.ranks == 1


def _key(shard: LocalShard, expert: int | None) -> str:
    """The same on the ranks that hold shards of one unit, and on no others."""
    corner = [runs[0].whole if runs else 0 for runs in shard.runs]
    return f"{shard.name}{'' if expert is None else [expert]} at {corner}"


def _whole(sharding: Sharding, shard: LocalShard, expert: int | None) -> Tensor:
    gather = sharding.gathers.get(_key(shard, expert))
    if gather is not None and gather.value is not None:
        return gather.value.view(_unsharded_shape(shard, expert))
    (_, shape), local = held(shard, expert)
    assert math.prod(shape) == math.prod(_unsharded_shape(shard, expert)), (
        f"{shard.name} was not gathered"
    )
    return local() if shard.flat is None else local().view(_unsharded_shape(shard, expert))
