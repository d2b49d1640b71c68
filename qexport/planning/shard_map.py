"""Joins what each rank holds into one model, the same on every rank, and says where it all is."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from qexport.errors import InputError, UnsupportedError
from qexport.formats.dtypes import dtype_named
from qexport.planning.manifest import (
    Dims,
    PartEntry,
    RankManifest,
    WeightEntry,
    manifest_json,
    read_manifest,
)
from qexport.sources.source import Source, Weight
from qexport.transport.ranks import Ranks

T = TypeVar("T")
Extent = tuple[Dims, Dims]
"""The start and the shape of a part."""

_WHOLE_GROUP = "Pass a `group` with all of the ranks that hold this model, and no others."


class Holders(NamedTuple):
    """The ranks that can each produce one part, and what must be gathered to them first."""

    ranks: list[int]
    needs: tuple[str, ...] = ()


_RANK_0 = Holders([0])


@dataclass(frozen=True)
class ShardMap:
    """Ranks are those within the group, in rising order. It is empty where nothing is sharded.

    Attributes:
        weights: The parts of each weight.
        gathers: The same for each tensor that some part needs whole.
        dynamic_amax: The size of each dynamic amax that spans ranks.
    """

    weights: dict[str, dict[Extent, Holders]] = field(default_factory=dict)
    gathers: dict[str, dict[Extent, Holders]] = field(default_factory=dict)
    dynamic_amax: dict[str, int] = field(default_factory=dict)

    def parts_of(self, weight: Weight) -> dict[Extent, Holders]:
        if self.weights:
            return self.weights[weight.name]
        return {(part.start, part.shape): _RANK_0 for part in weight.parts}


def assemble(ranks: Ranks, label: str, source: Source) -> tuple[Source, ShardMap]:
    """The whole model, in which only this rank's parts can be read."""
    if ranks.size == 1 and source.sharding is None:
        return source, ShardMap()
    gathered = ranks.all_gather_json(label, manifest_json(source))
    manifests = [(givers, read_manifest(value)) for givers, value in gathered]
    _require_one_config(ranks, manifests)
    claims = ((givers, each.claims) for givers, each in manifests)
    _agreed(ranks, claims, "{0} is in {1} and in {2}. Each belongs in one place.")
    activations = _agreed(
        ranks,
        ((givers, each.activations) for givers, each in manifests),
        "{0} is {1} and {2}. Quantize every rank alike.",
    )

    skips = {name: why for _, each in manifests for name, why in each.skips.items()}
    entries: dict[str, list[tuple[list[int], WeightEntry]]] = defaultdict(list)
    for givers, each in manifests:
        for entry in each.weights:
            if entry.name not in skips:  # an attribute that one rank could not place
                entries[entry.name].append((givers, entry))
    local = {weight.name: weight.parts for weight in source.weights}
    weights, parts = [], {}
    for name in sorted(entries, key=lambda name: entries[name][0][1].order):
        weight = dataclasses.replace(_weight(ranks, entries[name]), parts=local.get(name, ()))
        found = [(givers, part) for givers, entry in entries[name] for part in entry.parts]
        parts[name] = _holders(name, weight.shape, found)
        weights.append(weight)

    dynamic_amax = {key: size for _, each in manifests for key, size in each.dynamic_amax.items()}
    shard_map = ShardMap(parts, _gathers(manifests), dynamic_amax)
    whole = dataclasses.replace(source, weights=weights, activations=activations, skips=skips)
    return (source.sharding.complete(whole) if source.sharding else whole), shard_map


def _require_one_config(ranks: Ranks, manifests: list[tuple[list[int], RankManifest]]) -> None:
    first_givers, first = manifests[0]
    for givers, each in manifests:
        if each.config != first.config:
            raise InputError(
                f"{ranks.name(givers).capitalize()} and {ranks.name(first_givers)} have different"
                f" model configs. {_WHOLE_GROUP}"
            )


def _agreed(
    ranks: Ranks, tables: Iterable[tuple[list[int], dict[str, T]]], complaint: str
) -> dict[str, T]:
    """The union of tables that must agree wherever they share a name."""
    first: dict[str, tuple[list[int], T]] = {}
    for givers, table in tables:
        for name, value in table.items():
            others, other = first.setdefault(name, (givers, value))
            if other != value:
                sides = f"{other} on {ranks.name(others)}", f"{value} on {ranks.name(givers)}"
                raise UnsupportedError(complaint.format(name, *sides))
    return {name: value for name, (_, value) in first.items()}


def _weight(ranks: Ranks, entries: list[tuple[list[int], WeightEntry]]) -> Weight:
    first_givers, (name, _, origin, form, scheme, reason, _) = entries[0]
    for givers, other in entries[1:]:
        if other.form != form:
            raise UnsupportedError(
                f"{name} is {form.dtype}{list(form.shape)} on {ranks.name(first_givers)} and"
                f" {other.form.dtype}{list(other.form.shape)} on {ranks.name(givers)}."
                f" {_WHOLE_GROUP}"
            )
        reason = reason or other.unpackable_reason
        if other.scheme != scheme:
            scheme = None
            reason = reason or (
                f"{ranks.name(first_givers)} and {ranks.name(givers)} quantize it differently."
                " Quantize every rank alike"
            )
    dtype = dtype_named(form.dtype)
    return Weight(name, origin, form.shape, dtype, (), form.kind, scheme, reason, form.wire_shape)


def _gathers(manifests: list[tuple[list[int], RankManifest]]) -> dict[str, dict[Extent, Holders]]:
    shapes: dict[str, Dims] = {}
    parts: dict[str, list[tuple[list[int], PartEntry]]] = defaultdict(list)
    for givers, each in manifests:
        for key, (shape, part) in each.gathers.items():
            shapes[key] = shape
            if math.prod(part.shape):
                parts[key].append((givers, part))
    return {key: _holders(key, shape, parts[key]) for key, shape in shapes.items()}


def _holders(
    name: str, shape: Dims, parts: list[tuple[list[int], PartEntry]]
) -> dict[Extent, Holders]:
    found: dict[Extent, Holders] = {}
    for givers, part in parts:
        found.setdefault((part.start, part.shape), Holders([], part.needs)).ranks.extend(givers)
    covered, total = sum(math.prod(size) for _, size in found), math.prod(shape)
    if covered != total:
        raise InputError(
            f"The ranks hold {covered:,} of the {total:,} elements of {name}. {_WHOLE_GROUP}"
        )
    return {key: it._replace(ranks=sorted(set(it.ranks))) for key, it in sorted(found.items())}
