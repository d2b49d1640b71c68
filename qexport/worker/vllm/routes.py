"""Where each tensor of a bucket goes in a vLLM worker. It is worked out once for a layout."""

import operator
from collections import Counter
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from qexport.wire.plan import ATTRIBUTE_ROLES, Plan

_NAME = operator.itemgetter(0)


@dataclass(frozen=True)
class BucketRoute:
    """The numbers count within the bucket.

    Attributes:
        weights: What vLLM's loader takes.
        attributes: What the plugin's own quantizers take.
        copies: The weights that get memory of their own, and its dtype if that is another.
        layers: How many tensors each of vLLM's layers takes.
    """

    names: tuple[str, ...]
    weights: list[int]
    attributes: list[int]
    copies: dict[int, torch.dtype | None]
    layers: Mapping[Hashable, int]

    def split(
        self, tensors: list[tuple[str, Tensor]]
    ) -> tuple[list[tuple[str, Tensor]], list[tuple[str, Tensor]]]:
        """The weights and the attributes."""
        tensors = tensors.copy()
        for number, dtype in self.copies.items():
            name, tensor = tensors[number]
            tensors[number] = name, tensor.to(dtype or tensor.dtype, copy=True)
        take = tensors.__getitem__
        return list(map(take, self.weights)), list(map(take, self.attributes))


class Routes:
    """Args:
    layers: `Destinations.layers` for a layerwise reload, and `None` for a direct one.
    built_last: Those of them whose tensors vLLM holds until the update ends.
    """

    def __init__(
        self,
        plan: Plan,
        layers: Mapping[Hashable, Mapping[str, torch.dtype | None]] | None,
        built_last: Collection[Hashable] = (),
    ) -> None:
        self._plan = plan
        self._routes: dict[str | None, BucketRoute] = {}  # by their first tensor
        self._takers: dict[str, list[Hashable]] = {}
        # Some models' loaders change a norm's weight in place, and others read the same memory.
        self._copies: dict[str, torch.dtype | None] = {
            spec.name: None
            for spec in plan.tensors
            if spec.role == "values" and len(spec.shape) < 2
        }
        if layers is not None and not layers:  # any scale may be of a layer that is built last
            self._copies |= {spec.name: None for spec in plan.tensors if len(spec.shape) < 2}
        for layer, names in (layers or {}).items():
            for name in names:
                self._takers.setdefault(name, []).append(layer)
            # A view would hold its whole bucket. And a cold load has KV cache scales in the
            # model's dtype, where a reload has them in fp32.
            if layer in built_last:
                self._copies |= names

    def find(self, tensors: list[tuple[str, Tensor]]) -> BucketRoute:
        names = tuple(map(_NAME, tensors))
        first = next(iter(names), None)
        if first not in self._routes or self._routes[first].names != names:
            self._routes[first] = self._route(names)
        return self._routes[first]

    def _route(self, names: tuple[str, ...]) -> BucketRoute:
        roles = [self._plan.by_name[name].role for name in names]
        weights = [number for number, role in enumerate(roles) if role not in ATTRIBUTE_ROLES]
        return BucketRoute(
            names,
            weights,
            attributes=[number for number, role in enumerate(roles) if role == "attr"],
            copies={it: self._copies[names[it]] for it in weights if names[it] in self._copies},
            layers=Counter(layer for it in weights for layer in self._takers.get(names[it], ())),
        )
