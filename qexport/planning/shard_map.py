"""Joins what each rank holds into one model, the same on every rank."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from qexport.errors import InputError, UnsupportedError
from qexport.formats import Scheme
from qexport.formats.dtypes import dtype_name, dtype_named
from qexport.sources.source import Sharding, Source, Weight
from qexport.wire.plan import Activation

Box = tuple[tuple[int, ...], tuple[int, ...]]
Manifest = dict[str, Any]
"""What one rank holds, as JSON."""

_WHOLE_GROUP = "Pass a `group` with all of the ranks that hold this model, and no others."


class Holders(NamedTuple):
    """The ranks that can each produce one box, and what must be gathered to them first."""

    ranks: list[int]
    needs: tuple[str, ...] = ()


@dataclass(frozen=True)
class ShardMap:
    """Where everything is. Ranks are positions in the team, in rising order.

    Attributes:
        weights: The boxes of each weight.
        gathers: The same for each tensor that some part needs whole.
        dynamic_amax: The size of each set of dynamic ranges that spans ranks.
    """

    weights: dict[str, dict[Box, Holders]]
    gathers: dict[str, dict[Box, Holders]]
    dynamic_amax: dict[str, int]


def manifest(source: Source) -> Manifest:
    sharding = source.sharding or Sharding()
    return {
        "config": source.config,
        "weights": [
            [
                weight.name,
                sharding.order.get(weight.name, index),
                weight.origin,
                [weight.shape, weight.wire_shape, dtype_name(weight.dtype), weight.kind],
                _scheme_fields(weight.scheme),
                weight.unpackable_reason,
                [[part.start, part.shape, part.needs] for part in weight.parts],
            ]
            for index, weight in enumerate(source.weights)
        ],
        "activations": {
            name: [_scheme_fields(it.scheme), it.config] for name, it in source.activations.items()
        },
        "skips": source.skips,
        "claims": sharding.claims,
        "gathers": {key: [it.shape, it.start, it.held] for key, it in sharding.gathers.items()},
        "peaks": {key: it.size for key, it in sharding.dynamic_amax.items()},
    }


def assemble(
    source: Source,
    shared: Sequence[tuple[list[int], Manifest]],
    name_of: Callable[[Sequence[int]], str],
) -> tuple[Source, ShardMap]:
    """The whole model, in which only this rank's parts can be read.

    Args:
        shared: Each distinct manifest, with the ranks that gave it.
    """
    skips = {name: why for _, each in shared for name, why in each["skips"].items()}
    rows: dict[str, list[tuple[list[int], list[Any]]]] = defaultdict(list)
    for ranks, each in shared:
        if each["config"] != shared[0][1]["config"]:
            raise InputError(
                f"{name_of(ranks).capitalize()} and {name_of(shared[0][0])} have different model"
                f" configs. {_WHOLE_GROUP}"
            )
        for row in each["weights"]:
            if row[0] not in skips:  # an attribute that one rank could not place
                rows[row[0]].append((ranks, row))
    _agreed("claims", shared, name_of, "{0} is in {1} and in {2}. Each belongs in one place.")
    activations = _agreed(
        "activations", shared, name_of, "{0} is {1} and {2}. Quantize every rank alike."
    )

    local = {weight.name: weight.parts for weight in source.weights}
    weights, boxes = [], {}
    for name in sorted(rows, key=lambda name: rows[name][0][1][1]):
        weight = dataclasses.replace(_weight(rows[name], name_of), parts=local.get(name, ()))
        found = [(ranks, part) for ranks, row in rows[name] for part in row[-1]]
        boxes[name] = _holdings(name, weight.shape, found)
        weights.append(weight)

    pieces: dict[str, list[tuple[list[int], list[Any]]]] = defaultdict(list)
    shapes: dict[str, list[int]] = {}
    for ranks, each in shared:
        for key, (shapes[key], start, held) in each["gathers"].items():
            pieces[key] += [(ranks, [start, held, ()])] if math.prod(held) else []
    shard_map = ShardMap(
        boxes,
        {key: _holdings(key, shapes[key], found) for key, found in pieces.items()},
        {key: size for _, each in shared for key, size in each["peaks"].items()},
    )
    whole = dataclasses.replace(
        source,
        weights=weights,
        activations={name: Activation(_scheme(it[0]), it[1]) for name, it in activations.items()},
        skips=skips,
    )
    return (source.sharding.complete(whole) if source.sharding else whole), shard_map


def alone(source: Source) -> Source:
    """A model that could be sharded, in a process that must hold all of it."""
    if source.sharding is None:
        return source
    return assemble(source, [([0], manifest(source))], lambda _: "this rank")[0]


def _agreed(
    field: str,
    shared: Sequence[tuple[list[int], Manifest]],
    name_of: Callable[[Sequence[int]], str],
    complaint: str,
) -> dict[str, Any]:
    first: dict[str, tuple[list[int], Any]] = {}
    for ranks, each in shared:
        for name, value in each[field].items():
            others, other = first.setdefault(name, (ranks, value))
            if other != value:
                sides = f"{other} on {name_of(others)}", f"{value} on {name_of(ranks)}"
                raise UnsupportedError(complaint.format(name, *sides))
    return {name: value for name, (_, value) in first.items()}


def _weight(
    rows: list[tuple[list[int], list[Any]]], name_of: Callable[[Sequence[int]], str]
) -> Weight:
    first_ranks, (name, _, origin, form, fields, unpackable_reason, _) = rows[0]
    for ranks, (_, _, _, other_form, other_fields, other_reason, _) in rows[1:]:
        if other_form != form:
            raise UnsupportedError(
                f"{name} is {form[2]}{list(form[0])} on {name_of(first_ranks)} and"
                f" {other_form[2]}{list(other_form[0])} on {name_of(ranks)}. {_WHOLE_GROUP}"
            )
        unpackable_reason = unpackable_reason or other_reason
        if other_fields != fields:
            fields = None
            unpackable_reason = unpackable_reason or (
                f"{name_of(first_ranks)} and {name_of(ranks)} quantize it differently. Quantize"
                " every rank alike"
            )
    shape, wire_shape, dtype, kind = form
    wire_shape = None if wire_shape is None else tuple(wire_shape)
    scheme = _scheme(fields)
    return Weight(
        name,
        origin,
        tuple(shape),
        dtype_named(dtype),
        (),
        kind,
        scheme,
        unpackable_reason,
        wire_shape,
    )


def _holdings(
    name: str, shape: Sequence[int], parts: list[tuple[list[int], list[Any]]]
) -> dict[Box, Holders]:
    found: dict[Box, Holders] = {}
    for ranks, (start, size, needs) in parts:
        found.setdefault((tuple(start), tuple(size)), Holders([], tuple(needs))).ranks.extend(ranks)
    covered, total = sum(math.prod(size) for _, size in found), math.prod(shape)
    if covered != total:
        raise InputError(
            f"The ranks hold {covered:,} of the {total:,} elements of {name}. {_WHOLE_GROUP}"
        )
    return {box: it._replace(ranks=sorted(set(it.ranks))) for box, it in sorted(found.items())}


def _scheme_fields(scheme: Scheme | None) -> list[Any] | None:
    return None if scheme is None else [scheme.format, scheme.block, scheme.dynamic, scheme.narrow]


def _scheme(fields: list[Any] | None) -> Scheme | None:
    return None if fields is None else Scheme(fields[0], tuple(fields[1]), *fields[2:])
