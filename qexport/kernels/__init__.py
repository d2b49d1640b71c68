"""Folding, packing and copying straight into a caller's memory, on any device."""

import importlib.util
import warnings

import torch

from qexport.compat.releases import warn_if_untested
from qexport.formats import Scheme
from qexport.kernels.batch import Batch, Tally
from qexport.kernels.table import can_quantize

__all__ = ["Batch", "Tally", "fuses", "new_batch"]

_HAS_TRITON = importlib.util.find_spec("triton") is not None


def new_batch(device: torch.device, slots: int) -> Batch:
    """The fastest kind of batch that `device` has."""
    if device.type == "cpu":
        from qexport.kernels.cpu.batch import CpuBatch
        from qexport.kernels.cpu.loops import usable

        if usable():
            return CpuBatch(device, slots)
    elif device.type == "cuda" and _HAS_TRITON:
        from qexport.kernels.cuda.batch import TritonBatch

        warn_if_untested("triton")
        return TritonBatch(device, slots)
    elif device.type == "cuda":
        warnings.warn(
            "Triton is missing, so qexport encodes in plain torch, which is exact but slower."
            " Install it with: pip install 'qexport[triton]'",
            stacklevel=1,
        )
    return Batch(device, slots)


def fuses(
    matrix: torch.Tensor,
    scheme: Scheme,
    dtype: torch.dtype,
    folded: torch.dtype | None,
    device: torch.device | None = None,
) -> bool:
    """Whether a batch on `device`, or the matrix's, runs a fused kernel and not the definition."""
    plain = type(new_batch(device or matrix.device, 0)) is Batch
    return not plain and can_quantize(matrix.shape, scheme, dtype, folded)
