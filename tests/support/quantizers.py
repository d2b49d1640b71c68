"""ModelOpt's own quantizer for a scheme."""

import dataclasses
import math

import torch
from modelopt.torch.quantization.config import QuantizerAttributeConfig
from modelopt.torch.quantization.nn import TensorQuantizer

_BITS = {"fp8": (4, 3), "int8": 8, "int4": 4, "nvfp4": (2, 1), "mxfp4": (2, 1), "mxfp8": (4, 3)}
_SCALE_BITS = {"nvfp4": (4, 3), "mxfp4": (8, 0), "mxfp8": (8, 0)}


def power_of_two_amax(amax):
    """The smallest `448 * 2 ** k` that is no less than the amax, nor than DeepGEMM's 1e-4."""
    sizes = (max(each, 1e-4) / 448 for each in amax.flatten().tolist())
    return torch.tensor([448 * 2.0 ** math.ceil(math.log2(it)) for it in sizes]).view(amax.shape)


def modelopt_quantizer(scheme, amax):
    """`amax` is as `tests.support.numbers.calibrated_amax` gives it."""
    if scheme.format == "fp8_ue8m0":
        return modelopt_quantizer(
            dataclasses.replace(scheme, format="fp8"), power_of_two_amax(amax)
        )
    rows, cols = scheme.block
    layout = {
        "tensor": {"axis": None},
        "row": {"axis": 0},
        "group": {"block_sizes": {-1: cols}},
        "block": {"block_sizes": {-1: cols, -2: rows}},
    }[scheme.granularity]
    if scheme.format in _SCALE_BITS:
        layout["block_sizes"] |= {"type": "dynamic", "scale_bits": _SCALE_BITS[scheme.format]}
    config = {"num_bits": _BITS[scheme.format], "narrow_range": scheme.narrow, **layout}
    if amax is not None and amax.numel() == 1:
        amax = amax.reshape(())
    elif amax is not None:
        amax = amax[:, None, :, None] if scheme.granularity == "block" else amax.reshape(-1, 1)
    return TensorQuantizer(QuantizerAttributeConfig(**config), amax=amax)
