"""The trainer's quantizers, applied without any of qexport's fused kernels."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Literal, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from qexport import kernels
from qexport.formats import FORMATS, Scheme, StoredScheme, codec
from qexport.sources import quantizers
from qexport.sources.quantizers import Quantizer


class Use(NamedTuple):
    """One tensor that a quantizer rounded.

    Attributes:
        ours: In the trainer, qexport's backend stands behind that quantizer.
        fused: That backend would have run a fused kernel.
    """

    reference: Literal["modelopt", "definition"]
    ours: bool
    fused: bool = False


@contextlib.contextmanager
def independent() -> Iterator[list[Use]]:
    """Inside, a source's reads round as ModelOpt does, or as the definition where it cannot run.

    The trainer's own forward passes are not affected. A quantizer with another library's backend
    keeps it, and adds no `Use` to the list.
    """
    uses: list[Use] = []
    token = quantizers.ARITHMETIC.set(functools.partial(_round, uses))
    try:
        yield uses
    finally:
        quantizers.ARITHMETIC.reset(token)


def _round(uses: list[Use], inputs: Tensor, quantizer: Quantizer) -> Tensor:
    ours = quantizer.backend == quantizers.BACKEND
    found = quantizers.as_matrix(quantizer, inputs)
    if found is not None:
        matrix, scheme, amax = found
        needs_gpu = FORMATS[scheme.format].scale_bits is not None and not inputs.is_cuda
        only_ours = isinstance(scheme, StoredScheme) or quantizers.loses_small_blocks(quantizer)
        if needs_gpu or (ours and only_ours):
            fused = matrix.is_cpu and kernels.fuses(matrix, scheme, matrix.dtype, matrix.dtype)
            uses.append(Use("definition", ours, ours and fused))
            return codec.fold(matrix, scheme, amax).to(inputs.dtype).view(inputs.shape)
        if ours and quantizers.needs_backend(quantizer):
            uses.append(Use("modelopt", ours))
            return _by_groups(quantizer, matrix, scheme).reshape(inputs.shape)
    uses.append(Use("modelopt", ours))
    return quantizers.without_backend(quantizer, inputs)


def _by_groups(quantizer: Quantizer, matrix: Tensor, scheme: Scheme) -> Tensor:
    """ModelOpt has no dynamic groups, so each becomes a row.

    On the host, since the trainer divides exactly there and ModelOpt's GPU kernels need not.
    """
    rows, cols = matrix.shape
    width = scheme.block_in(rows, cols)[1]
    groups = F.pad(matrix.cpu(), (0, -cols % width)).reshape(-1, width)
    return quantizers.by_rows(quantizer, groups).view(rows, -1)[:, :cols].to(matrix.device)
