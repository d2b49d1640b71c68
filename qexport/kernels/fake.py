"""Fake quantization of one tensor, for a forward pass."""

import torch
from torch import Tensor

from qexport.formats import Scheme, StoredScheme, codec
from qexport.kernels import new_batch
from qexport.kernels.batch import INFINITY_BITS


def fake_quantize(tensor: Tensor, scheme: Scheme, amax: Tensor | None) -> Tensor:
    """Fold a tensor of any rank, as a matrix whose columns are its last axis. No gradient.

    It never waits for an accelerator, and there it is plain torch, so CUDA graphs can hold it.
    """
    if tensor.numel() == 0:
        return tensor.detach()
    matrix = tensor.detach().reshape(-1, tensor.shape[-1] if tensor.ndim else 1)
    amax = None if amax is None else amax.detach().to(matrix.device)
    if not matrix.is_cpu:
        folded = codec.fold(matrix, scheme, amax).to(tensor.dtype)
    elif isinstance(scheme, StoredScheme):
        assert amax is not None
        folded = codec.by_runs(_fold_stored, matrix, scheme, amax)
    elif torch.compiler.is_compiling():
        folded = _opaque_fold(matrix, amax, scheme.format, *scheme.block, scheme.narrow)
    else:
        folded = _fold_on_cpu(matrix, scheme, amax)
    return folded.reshape(tensor.shape)


def _fold_stored(matrix: Tensor, scheme: StoredScheme, scales: Tensor) -> Tensor:
    # Not compiled, since a compiler may divide otherwise.
    fold = torch.compiler.disable(_fold_on_cpu) if torch.compiler.is_compiling() else _fold_on_cpu
    return fold(matrix, scheme, scales)


def _fold_on_cpu(matrix: Tensor, scheme: Scheme, amax: Tensor | None) -> Tensor:
    out = torch.empty(matrix.shape, dtype=matrix.dtype, device=matrix.device)
    batch = new_batch(matrix.device, 1)
    batch.quantize(0, matrix, scheme, amax, out)
    # The kernels only report NaN and infinity. The definition also passes them on.
    if batch.finish().amax_bits[0] >= INFINITY_BITS:
        out.copy_(codec.fold(matrix, scheme, amax))
    return out


@torch.library.custom_op("qexport::fold", mutates_args=())
def _opaque_fold(
    matrix: Tensor, amax: Tensor | None, number: str, rows: int, cols: int, narrow: bool
) -> Tensor:
    """An operator of its own, so that `torch.compile` calls the kernel and changes no rounding."""
    return _fold_on_cpu(matrix, Scheme(number, (rows, cols), amax is None, narrow), amax)


@_opaque_fold.register_fake
def _(matrix: Tensor, *_: object) -> Tensor:
    return matrix.new_empty(matrix.shape)
