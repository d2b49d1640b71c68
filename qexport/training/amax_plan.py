"""The plan by which `recalibrate` refreshes the weights' amax, kept from step to step."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from qexport.sources import quantizers
from qexport.sources.structure import Structure
from qexport.sources.transformers.fused import fusion_settings
from qexport.sources.walk import enabled_quantizers
from qexport.sources.wrappers import autocast_dtype
from qexport.training.amax_reading import AmaxReader
from qexport.training.amax_storing import AmaxWriter
from qexport.training.megatron import chunks_of
from qexport.training.stored_scales import StoredScales

_KEY = "_qexport_amax_plan"


class AmaxPlan:
    """An attribute of the model, so that it goes when that does. A copy of the model has none.

    It holds neither the model nor a weight.

    Args:
        model: As ModelOpt is given it, and `outer` as the caller passed it.
    """

    def __init__(self, model: nn.Module, outer: Any) -> None:
        chunks, refs = chunks_of(model), enabled_quantizers(model)
        self._states: list[Any] = [vars(ref.quantizer) for ref in refs]
        self._settings = self._other_settings(model, outer)
        with torch.no_grad():
            self._reader = AmaxReader(model)
            self._writer = AmaxWriter(model, refs, self._reader.spans)
        self.stored_scales = StoredScales(model)
        self._structures = list(map(Structure, chunks))  # last: peft reorders what it has read
        self.is_empty = not refs

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()

    def fitted(self, model: nn.Module, outer: Any) -> Callable[[], None] | None:
        """A function that recalibrates once, on every rank. `None` if the model has changed."""
        chunks = chunks_of(model)
        if len(chunks) != len(self._structures):
            return None
        if any(map(Structure.changed, self._structures, chunks)):
            return None
        return self.located(model, outer)

    def located(self, model: nn.Module, outer: Any) -> Callable[[], None] | None:
        """`fitted`, for a caller who knows that the model's structure is the same."""
        weights, stored = self._reader.locate(), self._writer.locate()
        if not (weights and stored) or self._other_settings(model, outer) != self._settings:
            return None

        @torch.no_grad()
        def run() -> None:
            self.stored_scales.refresh(model)
            self._writer.write(self._reader.read(model, weights), stored)

        return run

    def _other_settings(self, model: nn.Module, outer: Any) -> list[object]:
        """What `Structure` leaves out, since an export does not depend on it."""
        autocast = autocast_dtype(outer) if isinstance(outer, nn.Module) else None
        return [quantizers.fixed_amax(self._states), fusion_settings(model), autocast]


def plan(model: nn.Module, outer: Any) -> Callable[[], None]:
    """Plan afresh, and return what `kept` will."""
    made = AmaxPlan(model, outer)
    # Whether a model without quantizers is refused depends on the other pipeline stages.
    vars(chunks_of(model)[0])[_KEY] = None if made.is_empty else made
    run = made.fitted(model, outer)
    assert run is not None
    return run


def kept(model: nn.Module, outer: Any) -> Callable[[], None] | None:
    """A function that recalibrates once, if the model has a plan that still fits it."""
    known = vars(chunks_of(model)[0]).get(_KEY)
    return None if known is None else known.fitted(model, outer)
