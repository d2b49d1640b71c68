"""Checks a device's kernel against the trainer's own quantizer before an export relies on it."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from qexport.formats import FORMATS, Scheme, codec
from qexport.kernels import new_batch

Reference = Callable[[Tensor, Tensor | None], Tensor]
"""The trainer's quantizer, applied to another matrix under another amax."""

_TELLING_AMAX = 196 / 64
"""One of the few for which `448 / amax` and `448 * (1 / amax)` round bf16 weights differently."""

_verdicts: dict[tuple[torch.device, Scheme, torch.dtype], bool] = {}


def agrees(device: torch.device, scheme: Scheme, dtype: torch.dtype, reference: Reference) -> bool:
    """Whether folding and packing on `device` give what `reference` gives. Warns, once, if not."""
    key = (device, scheme, dtype)
    if key not in _verdicts:
        try:
            problem = _compare(device, scheme, dtype, reference)
        except Exception as error:  # noqa: BLE001  (the trainer's quantizer still works)
            problem = f"could not be checked ({type(error).__name__}: {error})"
        if problem:
            warnings.warn(
                f"qexport's kernel for {scheme} from {dtype} on {device} {problem}. The export"
                " uses the output of the trainer's quantizer instead, which is exact but slower.",
                stacklevel=2,
            )
        _verdicts[key] = problem is None
    return _verdicts[key]


def hard_matrix(rows: int, cols: int, dtype: torch.dtype) -> Tensor:
    """Rounding ties, zero and tiny blocks, and magnitudes over many binades."""
    generator = torch.Generator().manual_seed(0)
    matrix = torch.randn(rows, cols, generator=generator, device="cpu")
    matrix[0::4] *= 2.0 ** torch.randint(-12, 1, (cols,), generator=generator, device="cpu")
    matrix[1::4] = (matrix[1::4] * 16).round().clamp(-56, 56) / 16
    matrix[2], matrix[3, : cols // 2] = 0, matrix[3, : cols // 2] * 1e-9
    return matrix.to(dtype)


def _compare(
    device: torch.device, scheme: Scheme, dtype: torch.dtype, reference: Reference
) -> str | None:
    number = FORMATS[scheme.format]
    rows, cols = max(64, 2 * scheme.block[0]), 2 * (scheme.block[1] * 4 or 128)
    if scheme.extension and scheme.granularity == "block":
        cols = scheme.block[1] or cols  # with a second column of blocks, the extension is not used
    matrix = hard_matrix(rows, cols, dtype).to(device)
    if number.has_global_scale:
        matrix[6] *= 2.0**-16  # block scales near 5e-6, which ModelOpt up to 0.47 drops on a GPU
    (height, width), (down, across) = scheme.block_in(rows, cols), scheme.grid(rows, cols)
    amax = None
    if not scheme.dynamic:
        block_amax = matrix.view(down, height, across, width).abs().amax(dim=(1, 3))
        amax = block_amax * 0.875  # stale, so it clips
        if number.has_global_scale or amax.numel() == 1:
            amax = amax.new_full((), _TELLING_AMAX)

    folded = torch.empty_like(matrix)
    codes = matrix.new_empty((rows, cols * number.bits // 8), dtype=torch.uint8)
    scales = matrix.new_empty((down, across), dtype=number.scale_dtype or torch.float32)
    batch = new_batch(device, 1)
    batch.quantize(0, matrix, scheme, amax, folded)
    batch.quantize(0, matrix, scheme, amax, codes, scales)
    batch.finish()

    # By value, since the sign of a zero depends on the compiler of the trainer's kernel.
    if not torch.equal(folded, reference(matrix, amax)):
        return "folds differently from the trainer"
    trained = reference(matrix.float(), amax)
    expected = codec.encode_trained(matrix, scheme, amax, trained)
    if not torch.equal(*map(number.from_codes, (codes, expected.codes))) or not torch.equal(
        scales.view(torch.uint8), expected.scales.contiguous().view(torch.uint8)
    ):
        return "packs differently from the trainer"
    return None
