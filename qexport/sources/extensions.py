"""When a weight is rounded by one of ModelOpt's CUDA extensions, rather than by its Python code."""

import functools
from collections.abc import Callable

import torch

from qexport.compat.modelopt import has_cuda_extension
from qexport.formats import FORMATS, ExtensionScheme, Scheme
from qexport.sources.layer import LayerWeight


def scheme_by_device(layer: LayerWeight, scheme: Scheme) -> Callable[[torch.device], Scheme]:
    """For a device, `scheme` with the arithmetic that the layer's quantizer has there."""
    # The extensions take an amax of one dimension at most, and the format's own scales not at all.
    flat = scheme.granularity != "block" or 1 in scheme.grid(*layer.shape)
    plain = FORMATS[scheme.format].scale_bits is None
    return functools.partial(_on, scheme, flat and plain)


@functools.cache
def _on(scheme: Scheme, eligible: bool, device: torch.device) -> Scheme:
    if eligible and device.type == "cuda" and has_cuda_extension(FORMATS[scheme.format].is_integer):
        return ExtensionScheme.of(scheme)
    return scheme
