"""Checks on live values that must pass before the first byte of an export moves."""

import functools

import numpy as np
from torch import Tensor

from qexport.errors import BadValueError, UnsupportedError
from qexport.kernels.addresses import Addresses, Tracker
from qexport.kernels.stack import Stack
from qexport.planning.amax import ReplicatedAmax, all_reduce_dynamic_amax
from qexport.planning.planner import BoundPlan
from qexport.planning.shard_map import ShardMap
from qexport.sources.source import Bypass, Weight
from qexport.transport.ranks import Ranks


class Preflight:
    """Made once for a plan, and run by every rank before each pass."""

    def __init__(self, bound: BoundPlan, shard_map: ShardMap, tracker: Tracker) -> None:
        self._bound, self._shard_map, self._tracker = bound, shard_map, tracker
        self._replicated_amax = ReplicatedAmax(bound, shard_map)
        self._shared_scales = _SharedScales(bound)

    def run(self, ranks: Ranks, refuse_bypasses: bool = True) -> Addresses | None:
        """Returns the addresses of the model's tensors, if a check needed them."""
        if (passes := self._bound.source.passes) is not None:
            passes.watch_next()
            if refuse_bypasses and (bypasses := passes.bypasses()):
                passes.reported()
                raise _bypass_error(bypasses)
        all_reduce_dynamic_amax(ranks, self._bound, self._shard_map)
        addresses = None
        if self._shared_scales.weights or self._replicated_amax.boxes:
            addresses = self._tracker.addresses(self._bound.source.device())
            self._shared_scales.require_equal(addresses)
            self._replicated_amax.require_equal(ranks, addresses)
        ranks.barrier("the checks")
        return addresses


def _bypass_error(bypasses: list[Bypass]) -> UnsupportedError:
    (origin, reader), others = bypasses[0], len(bypasses) - 1
    more = f" The same goes for {others:,} more." if others else ""
    patterns = dict.fromkeys(_pattern(each.origin) for each in bypasses)
    calls = " and ".join(f'mtq.disable_quantizer(model, "{each}")' for each in patterns)
    disable = f"call {calls}, or leave those layers out of the recipe, and save the export afresh"
    if reader is None:
        return UnsupportedError(
            f"{origin} is exported unquantized, as the model's own code uses it, but a forward pass"
            f" has quantized it.{more} To settle that, {disable}."
        )
    return UnsupportedError(
        f"{origin} is exported quantized, but the trainer's forward pass reads it without its"
        f" quantizer, in {reader}.{more} Turn that kernel off and run another forward pass in"
        f" training mode. Or, to serve these weights unquantized as they train, {disable}."
    )


def _pattern(origin: str) -> str:
    """Matches the quantizers of this layer's counterparts too, inside any wrappers."""
    path = origin.split(".")[:-1]
    named = max((index for index, part in enumerate(path) if not part.isdigit()), default=0)
    return f"*{'.' if named else ''}{'.'.join(path[named:])}.*"


class _SharedScales:
    """The amax values of layers that an engine fuses under one scale."""

    def __init__(self, bound: BoundPlan) -> None:
        groups = [[weight for weight in group if weight.parts] for group in bound.shared_scales]
        self.weights = [it for group in groups for it in group]
        sizes = np.array([len(group) for group in groups], np.int64)
        self._firsts = (sizes.cumsum() - sizes).repeat(sizes)  # of each weight's group
        reads = [functools.partial(_amax_of, weight) for weight in self.weights]
        self._amax = Stack(reads, 1)

    def require_equal(self, addresses: Addresses) -> None:
        """One wait for the device, however many layers there are."""
        if not self.weights:
            return
        weights, values = self.weights, self._amax.read(addresses).cpu().numpy()[:, 0]
        if not (sound := (values >= 0) & (values < np.inf)).all():
            bad = sound.argmin()
            raise BadValueError(
                f"The amax of {weights[bad].name} is {values[bad]}. Recalibrate the model."
            )
        if (differs := values != values[self._firsts]).any():
            group = np.flatnonzero(self._firsts == self._firsts[differs.argmax()])
            listed = ", ".join(f"{weights[each].name} has {values[each]:g}" for each in group)
            raise UnsupportedError(
                f"Engines fuse these layers under one scale, but their amax differs: {listed}."
                " Call qexport.recalibrate(model), which gives them one amax, or export with"
                ' layout="folded".'
            )


def _amax_of(weight: Weight) -> Tensor:
    part = weight.parts[0]
    amax = part.read() if part.unquantized is None else part.unquantized.amax()
    assert amax is not None
    return amax
