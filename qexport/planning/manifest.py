"""What one rank holds of a model, as it tells the other ranks."""

import functools
from typing import Any, NamedTuple

import pydantic

from qexport.formats import Scheme
from qexport.formats.dtypes import dtype_name
from qexport.sources.source import Kind, Sharding, Source
from qexport.wire.plan import Activation

Dims = tuple[int, ...]


class PartEntry(NamedTuple):
    start: Dims
    shape: Dims
    needs: tuple[str, ...] = ()


class WeightForm(NamedTuple):
    shape: Dims
    wire_shape: Dims | None
    dtype: str
    kind: Kind


class WeightEntry(NamedTuple):
    name: str
    order: int
    origin: str
    form: WeightForm
    scheme: Scheme | None
    unpackable_reason: str | None
    parts: list[PartEntry]


class RankManifest(NamedTuple):
    """The fields are those of `Source` and `Sharding`.

    Attributes:
        gathers: Each tensor's whole shape, and this rank's box of it.
        dynamic_amax: The size of each.
    """

    config: dict[str, Any]
    weights: list[WeightEntry]
    activations: dict[str, Activation]
    skips: dict[str, str]
    claims: dict[str, str]
    gathers: dict[str, tuple[Dims, PartEntry]]
    dynamic_amax: dict[str, int]


def manifest_json(source: Source) -> Any:
    sharding = source.sharding or Sharding()
    weights = [
        WeightEntry(
            weight.name,
            sharding.order.get(weight.name, index),
            weight.origin,
            WeightForm(weight.shape, weight.wire_shape, dtype_name(weight.dtype), weight.kind),
            weight.scheme,
            weight.unpackable_reason,
            [PartEntry(part.start, part.shape, part.needs) for part in weight.parts],
        )
        for index, weight in enumerate(source.weights)
    ]
    manifest = RankManifest(
        source.config,
        weights,
        source.activations,
        source.skips,
        sharding.claims,
        {key: (it.shape, PartEntry(it.start, it.held)) for key, it in sharding.gathers.items()},
        {key: it.size for key, it in sharding.dynamic_amax.items()},
    )
    return _adapter().dump_python(manifest, mode="json")


def read_manifest(value: Any) -> RankManifest:
    return _adapter().validate_python(value)


@functools.cache
def _adapter() -> pydantic.TypeAdapter[RankManifest]:
    return pydantic.TypeAdapter(RankManifest)
