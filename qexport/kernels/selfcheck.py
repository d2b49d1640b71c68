"""Checks a device's kernel against the trainer's own quantizer before an export relies on it."""

import warnings
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from qexport.formats import FORMATS, Scheme, StoredScheme, codec, integer, stored
from qexport.kernels import new_batch

Reference = Callable[[Tensor, Tensor | None], Tensor]
"""The trainer's quantizer, applied to another matrix under another amax."""

_Case = tuple[Tensor, Tensor | None]
"""A matrix and its static amax."""

_MANTISSAS = range(128, 256)
"""Every one of bf16's, with its leading bit."""
_TELLING = (196, 138, 147, 184, 192, 240, 245, 252)
"""Those for which `448 / amax` and `448 * (1 / amax)` round bf16 weights differently."""

NO_FUSED_KERNEL = (
    "repeats ModelOpt's Triton kernel, and this trainer rounds with its CUDA extension, as it does"
    " below compute capability 8.9"
)

_verdicts: dict[tuple[torch.device, Scheme, torch.dtype], bool] = {}


def agrees(device: torch.device, scheme: Scheme, dtype: torch.dtype, reference: Reference) -> bool:
    """Whether folding and packing on `device` give what `reference` gives. Warns, once, if not."""
    is_stored = isinstance(scheme, StoredScheme)  # each layer's has a tensor scale of its own
    key = (device, StoredScheme(scheme.format, scheme.block) if is_stored else scheme, dtype)
    if key not in _verdicts:
        if found := problem(device, scheme, dtype, reference):
            warnings.warn(
                f"qexport's kernel for {scheme} from {dtype} on {device} {found}. The export"
                " uses the output of the trainer's quantizer instead, which is exact but slower.",
                stacklevel=2,
            )
        _verdicts[key] = found is None
    return _verdicts[key]


def problem(
    device: torch.device, scheme: Scheme, dtype: torch.dtype, reference: Reference
) -> str | None:
    """What the kernel does otherwise than `reference`, if anything."""
    if scheme.extension and FORMATS[scheme.format].has_global_scale:
        return NO_FUSED_KERNEL
    try:
        cases = [_hard_case(scheme, dtype), *_amax_cases(scheme, dtype)]
        if isinstance(scheme, StoredScheme):
            cases = [(matrix, _scales_for(matrix, scheme)) for matrix, _ in cases[:2]]
        moved = [(it.to(device), None if scheme.dynamic else amax.to(device)) for it, amax in cases]
        return _compare(device, scheme, reference, moved)
    except Exception as error:  # noqa: BLE001  (the trainer's quantizer still works)
        return f"could not be checked ({type(error).__name__}: {error})"


def hard_matrix(rows: int, cols: int, dtype: torch.dtype) -> Tensor:
    """Rounding ties, zero and tiny blocks, and magnitudes over many binades."""
    generator = torch.Generator().manual_seed(0)
    matrix = torch.randn(rows, cols, generator=generator, device="cpu")
    matrix[0::4] *= 2.0 ** torch.randint(-12, 1, (cols,), generator=generator, device="cpu")
    matrix[1::4] = (matrix[1::4] * 16).round().clamp(-56, 56) / 16
    matrix[2], matrix[3, : cols // 2] = 0, matrix[3, : cols // 2] * 1e-9
    return matrix.to(dtype)


def _hard_case(scheme: Scheme, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    number, (height, width) = FORMATS[scheme.format], scheme.block
    rows, cols = 64, 2 * (width * 4 or 128)
    if scheme.granularity == "block":
        # With a second column of blocks, the extension is not used.
        rows, cols = max(rows, height + 8), (1 if scheme.extension else 2) * (width or 256)
    matrix = hard_matrix(rows, cols, dtype)
    if number.has_global_scale:
        matrix[6] *= 2.0**-16  # block scales near 5e-6, which ModelOpt up to 0.47 drops on a GPU
    amax = codec.block_amax(matrix, scheme).to(dtype) * 0.875  # stale, so it clips
    if number.has_global_scale or amax.numel() == 1:
        return matrix, amax.new_full((), _TELLING[0] / 64)
    if number.is_integer:
        amax[-1, -1] = integer.SMALLEST_AMAX  # all zeros in Python, and not in the extension
    return matrix, amax


def _scales_for(matrix: Tensor, scheme: StoredScheme) -> Tensor:
    """Block scales under which some of the matrix is clipped."""
    amax = codec.block_amax(matrix, scheme) * 0.75
    return stored.measured(FORMATS[scheme.format], amax, scheme.tensor_scale())


def _amax_cases(scheme: Scheme, dtype: torch.dtype) -> Iterator[tuple[Tensor, Tensor]]:
    """Every mantissa of an amax where a row has its own, and otherwise the telling ones."""
    width = scheme.block[1]
    if FORMATS[scheme.format].has_global_scale:
        for mantissa in _TELLING:
            matrix = _under(_MANTISSAS, width, dtype).view(-1, 4 * width)
            matrix[0, 0] = 2 * mantissa / 64
            yield matrix, matrix[0, 0].clone()
    elif scheme.granularity == "tensor":
        for mantissa in _TELLING:
            matrix = _under([mantissa], 256, dtype)
            yield matrix, matrix[0, 0].clone()
    elif scheme.granularity == "block":
        height, width = scheme.block[0] or 8, width or 256
        blocks = _under(_TELLING, height * width, dtype).view(-1, height, width)
        across = 1 if scheme.extension or not scheme.block[1] else 2
        matrix = blocks.view(-1, across, height, width).transpose(1, 2).reshape(-1, across * width)
        yield matrix, codec.block_amax(matrix, scheme).to(dtype)
    else:
        groups = -(-256 // (width or 256))
        mantissas = [each for each in _MANTISSAS for _ in range(groups)]
        matrix = _under(mantissas, width or 256, dtype).view(len(_MANTISSAS), -1)
        yield matrix, codec.block_amax(matrix, scheme).to(dtype)


def _under(mantissas: Sequence[int], cols: int, dtype: torch.dtype) -> Tensor:
    """Rows that begin with their amax. Any 256 elements have every bf16 of two binades below it."""
    amax = torch.tensor(mantissas, dtype=torch.float32, device="cpu")[:, None] / 64
    index = torch.arange(len(mantissas) * cols, device="cpu").view(-1, cols)
    sizes = (128 + index % 128) / (128 << (index // 128 % 2))
    matrix = torch.where(index % 3 == 0, -sizes, sizes)
    matrix[:, :1] = amax
    return matrix.to(dtype)


def _compare(
    device: torch.device, scheme: Scheme, reference: Reference, cases: list[_Case]
) -> str | None:
    number, batch, outputs = FORMATS[scheme.format], new_batch(device, 1), []
    for matrix, amax in cases:
        rows, cols = matrix.shape
        folded = torch.empty_like(matrix)
        codes = matrix.new_empty((rows, cols * number.bits // 8), dtype=torch.uint8)
        scale_dtype = number.scale_dtype or torch.float32
        scales = matrix.new_empty(scheme.grid(rows, cols), dtype=scale_dtype)
        batch.quantize(0, matrix, scheme, amax, folded)
        batch.quantize(0, matrix, scheme, amax, codes, scales)
        outputs.append((folded, codes, scales))
    batch.finish()

    # By value, since the sign of a zero depends on the compiler of the trainer's kernel.
    for (matrix, amax), (folded, codes, scales) in zip(cases, outputs, strict=True):
        if not torch.equal(folded, reference(matrix, amax)):
            return "folds differently from the trainer"
        expected = codec.encode_trained(matrix, scheme, amax, reference(matrix.float(), amax))
        if not torch.equal(*map(number.from_codes, (codes, expected.codes))) or not torch.equal(
            scales.view(torch.uint8), expected.scales.contiguous().view(torch.uint8)
        ):
            return "packs differently from the trainer"
    return None
