"""Checks on live values that must pass before the first byte of an export moves."""

import torch
from torch import Tensor

from qexport.errors import BadValueError, UnsupportedError
from qexport.planning.planner import BoundPlan
from qexport.sources.source import Weight


def check(bound: BoundPlan) -> None:
    bound.source.prepare()
    check_shared_scales(bound)


def check_early(bound: BoundPlan) -> None:
    """As an export is made. A model that has no weights yet can be planned all the same."""
    if bound.source.is_loaded():
        check(bound)


def check_shared_scales(bound: BoundPlan) -> None:
    """One wait for the device, however many layers there are."""
    groups = [[weight for weight in group if weight.parts] for group in bound.shared_scales]
    weights = [weight for group in groups for weight in group]
    if not weights:
        return
    device = bound.source.device()
    values = torch.stack([_range(weight).to(device, torch.float32) for weight in weights]).tolist()
    ranges = dict(zip((weight.name for weight in weights), values, strict=True))
    for name, value in ranges.items():
        if not 0 <= value < torch.inf:
            raise BadValueError(f"The range of {name} is {value}. Recalibrate the model.")
    for group in groups:
        if len({ranges[weight.name] for weight in group}) > 1:
            listed = ", ".join(f"{weight.name} has {ranges[weight.name]:g}" for weight in group)
            raise UnsupportedError(
                f"Engines fuse these layers under one scale, but their ranges differ: {listed}."
                " Call qexport.recalibrate(model), which gives them one range, or export with"
                ' layout="folded".'
            )


def _range(weight: Weight) -> Tensor:
    part = weight.parts[0]
    amax = part.read() if part.unquantized is None else part.unquantized.amax()
    assert amax is not None
    return amax.reshape(())
