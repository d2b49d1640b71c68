"""A quantizer's forward pass during a probe. `Reads` knows it by this module's name."""

from torch import Tensor


def forward(inputs: Tensor) -> Tensor:
    """Another tensor with the same values, at no cost and on any device."""
    return inputs.view_as(inputs)
