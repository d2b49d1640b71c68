"""Where a model that was quantized before it had weights keeps the calibration that is due."""

from collections.abc import Callable

from torch import nn

KEY = "_qexport_deferred"
"""An attribute of the unwrapped model, until it has been calibrated."""


def calibration_of(model: nn.Module) -> Callable[[], None] | None:
    return vars(model).get(KEY)
