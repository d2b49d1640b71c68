"""Fake quantization of one tensor, for a forward pass."""

import torch
from torch import Tensor

from qexport.formats import Scheme, codec
from qexport.kernels import new_batch
from qexport.kernels.batch import INFINITY_BITS


def fake_quantize(tensor: Tensor, scheme: Scheme, amax: Tensor | None) -> Tensor:
    """Fold a tensor of any rank, as a matrix whose columns are its last axis. No gradient.

    It never waits for an accelerator, and there it is plain torch, so CUDA graphs can hold it.
    """
    if tensor.numel() == 0:
        return tensor.detach()
    matrix = tensor.detach().reshape(-1, tensor.shape[-1] if tensor.ndim else 1)
    amax = None if amax is None else amax.to(matrix.device)
    if matrix.is_cpu and not torch.compiler.is_compiling():
        out = torch.empty(matrix.shape, dtype=matrix.dtype, device=matrix.device)
        batch = new_batch(matrix.device, 1)
        batch.quantize(0, matrix, scheme, amax, out)
        # The kernels only report NaN and infinity. The definition also passes them on.
        if batch.finish().peaks[0] < INFINITY_BITS:
            return out.view(tensor.shape)
    return codec.fold(matrix, scheme, amax).to(tensor.dtype).reshape(tensor.shape)
