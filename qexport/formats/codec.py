"""Fold, encode and decode a matrix in any format, in plain torch.

`amax` is the static amax: one number per block in row-major order, or one for the tensor where
the format has a global scale. With `None`, it is measured on the matrix. For a
`StoredScheme` it holds the block scales.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qexport.formats import stored as given
from qexport.formats.base import WHOLE, Format, Scales, Scheme
from qexport.formats.fp8 import Fp8
from qexport.formats.fp8_ue8m0 import Fp8Ue8m0
from qexport.formats.int4 import Int4
from qexport.formats.int8 import Int8
from qexport.formats.mxfp4 import Mxfp4
from qexport.formats.mxfp8 import Mxfp8
from qexport.formats.nvfp4 import Nvfp4
from qexport.formats.stored import StoredScheme

FORMATS: dict[str, Format] = {
    each.name: each for each in (Fp8(), Fp8Ue8m0(), Int8(), Int4(), Nvfp4(), Mxfp4(), Mxfp8())
}


class Encoded(NamedTuple):
    """A packed matrix.

    Attributes:
        codes: uint8 [rows, cols * bits / 8].
        scales: [blocks down, blocks across].
        global_scale: A 0-d fp32 multiplier, where the format has one.
    """

    codes: Tensor
    scales: Tensor
    global_scale: Tensor | None = None


def fold(matrix: Tensor, scheme: Scheme, amax: Tensor | None) -> Tensor:
    """The fake-quantized matrix, in fp32."""
    if isinstance(scheme, StoredScheme):
        assert amax is not None
        return by_runs(_fold_stored, matrix, scheme, amax)
    number, blocks = FORMATS[scheme.format], _to_blocks(matrix, scheme)
    factor = _scales(blocks, scheme, amax)[0].factor
    levels = number.levels(blocks, factor, scheme.narrow)
    return _from_blocks(number.values(levels, factor), matrix.shape)


def encode(matrix: Tensor, scheme: Scheme, amax: Tensor | None) -> Encoded:
    number, blocks = FORMATS[scheme.format], _to_blocks(matrix, scheme)
    scales, global_scale = _scales(blocks, scheme, amax)
    if isinstance(scheme, StoredScheme):
        levels = given.levels(number, blocks, scales.factor)
    else:
        levels = number.levels(blocks, scales.factor, scheme.narrow)
    levels = _from_blocks(levels, matrix.shape)
    return Encoded(number.to_codes(levels), scales.stored[:, 0, :, 0], global_scale)


def encode_trained(matrix: Tensor, scheme: Scheme, amax: Tensor | None, trained: Tensor) -> Encoded:
    """The codes behind `trained`, the fp32 output of another quantizer for `matrix`.

    A GPU's approximate division may put a block scale one step from ours, and a scale that the
    trainer computes in doubles is ours only to fp32's last bits. So of our scale and its two
    neighbours, the one of least error is stored.
    """
    if isinstance(scheme, StoredScheme):  # no other quantizer has these
        return encode(matrix, scheme, amax)
    number, target = FORMATS[scheme.format], _to_blocks(trained, scheme)
    (factor, stored), global_scale = _scales(_to_blocks(matrix, scheme), scheme, amax)

    def error_of(factor: Tensor) -> Tensor:
        again = number.values(number.levels(target, factor, scheme.narrow), factor)
        return (again - target).abs().amax(dim=(1, 3), keepdim=True)

    if number.scale_dtype is not None:
        own = best = stored.view(torch.uint8)
        least = error_of(factor)
        for byte in (own, own - 1, own + 1):  # `own` is not `factor` where that rounded to zero
            other = number.multiplier(byte.view(stored.dtype), global_scale)
            better = (error := error_of(other)) < least
            factor, best = torch.where(better, other, factor), torch.where(better, byte, best)
            least = torch.where(better, error, least)
        stored = best.view(stored.dtype)
    levels = number.levels(target, factor, scheme.narrow)
    levels = _from_blocks(levels, matrix.shape).copysign(trained)
    return Encoded(number.to_codes(levels), stored[:, 0, :, 0], global_scale)


def decode(encoded: Encoded, scheme: Scheme) -> Tensor:
    """The fp32 matrix that an engine computes with: each level times its stored scale."""
    number = FORMATS[scheme.format]
    levels = _levels(encoded.codes, scheme)
    multiplier = number.multiplier(encoded.scales, encoded.global_scale)
    return _from_blocks(_to_blocks(levels, scheme) * multiplier[:, None, :, None], levels.shape)


def exact_values(codes: Tensor, matrix: Tensor, scheme: Scheme, amax: Tensor | None) -> Tensor:
    """The fp32 values of `codes` under the trainer's unrounded scales for `matrix`."""
    number = FORMATS[scheme.format]
    factor = _scales(_to_blocks(matrix, scheme), scheme, amax)[0].factor
    levels = _to_blocks(_levels(codes, scheme), scheme)
    values = levels * factor if isinstance(scheme, StoredScheme) else number.values(levels, factor)
    return _from_blocks(values, matrix.shape)


def by_runs(
    function: Callable[[Tensor, StoredScheme, Tensor], Tensor],
    matrix: Tensor,
    scheme: StoredScheme,
    scales: Tensor,
) -> Tensor:
    """Apply a function that knows one tensor scale to the rows under each."""
    if len(scheme.tensor_scales) == 1:
        return function(matrix, scheme, scales)
    return torch.cat(
        [
            function(matrix[rows], own, scheme.scales_of(scales, rows, len(matrix)))
            for rows, own in scheme.runs(len(matrix))
        ]
    )


def amax_grid(scheme: Scheme, rows: int, cols: int) -> tuple[int, int]:
    """How many values a matrix's static amax has, down and across."""
    return Scheme(scheme.format, amax_block(scheme)).grid(rows, cols)


def amax_block(scheme: Scheme) -> tuple[int, int]:
    """The rows and columns that one value of a static amax covers."""
    for_tensor = FORMATS[scheme.format].has_global_scale and not isinstance(scheme, StoredScheme)
    return (WHOLE, WHOLE) if for_tensor else scheme.block


def narrow_scales(scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Round scales to the dtype that a layout stores, without letting one reach zero."""
    if dtype == torch.float16:
        scales = scales.clamp(min=2.0**-24)
    return scales.to(dtype)


def block_amax(matrix: Tensor, scheme: Scheme) -> Tensor:
    """fp32 [blocks down, blocks across]."""
    return _to_blocks(matrix, scheme).abs().amax(dim=(1, 3))


def count_clipped(matrix: Tensor, scheme: Scheme, amax: Tensor) -> Tensor:
    """The number of elements beyond their static amax, as a 0-d tensor."""
    number, blocks = FORMATS[scheme.format], _to_blocks(matrix, scheme)
    if isinstance(scheme, StoredScheme):
        limit = amax.float() * scheme.tensor_scale() * given.REACH[number.num_bits]
    else:
        limit = number.rounded_amax(amax)
    return (blocks.abs() > _per_block(limit, blocks)).sum()


def _fold_stored(matrix: Tensor, scheme: StoredScheme, scales: Tensor) -> Tensor:
    blocks = _to_blocks(matrix, scheme)
    scale = _per_block(scales, blocks) * scheme.tensor_scale()
    return _from_blocks(given.levels(FORMATS[scheme.format], blocks, scale) * scale, matrix.shape)


def _levels(codes: Tensor, scheme: Scheme) -> Tensor:
    """`Format.from_codes` as one lookup per byte, which is many times faster for floats."""
    number = FORMATS[scheme.format]
    if number.is_integer:
        return number.from_codes(codes)
    table = _level_table(scheme.format, codes.device)
    levels = table.index_select(0, codes.flatten().int()).view(torch.float32)
    return levels.view(codes.shape[0], codes.shape[1] * 8 // number.bits)


@functools.cache
def _level_table(number: str, device: torch.device) -> Tensor:
    """Each byte's levels. Two of them are held as one 64-bit element."""
    every_byte = torch.arange(256, dtype=torch.uint8, device=device)[None]
    levels = FORMATS[number].from_codes(every_byte)[0]
    return levels.view(torch.int64) if len(levels) == 512 else levels


def _scales(blocks: Tensor, scheme: Scheme, amax: Tensor | None) -> tuple[Scales, Tensor | None]:
    number = FORMATS[scheme.format]
    if isinstance(scheme, StoredScheme):
        assert amax is not None
        own, scale = _per_block(amax, blocks), scheme.tensor_scale()
        found = Scales(own * scale, given.on_the_wire(number, own, scale))
        return found, own.new_full((), scale) if number.has_global_scale else None
    if amax is None or number.scale_dtype is not None:
        largest = blocks.abs().amax(dim=(1, 3), keepdim=True)
    else:
        largest = _per_block(amax, blocks)
    if not number.has_global_scale:
        scales = number.extension_scales if scheme.extension else number.scales
        return scales(largest, largest), None
    whole = largest.max() if amax is None else amax.float().reshape(())
    return number.scales(largest, whole), number.tensor_scale(whole)


def _per_block(amax: Tensor, blocks: Tensor) -> Tensor:
    down, _, across, _ = blocks.shape
    return amax.float().reshape((1, 1, 1, 1) if amax.numel() == 1 else (down, 1, across, 1))


def _to_blocks(matrix: Tensor, scheme: Scheme) -> Tensor:
    """fp32 [blocks down, block rows, blocks across, block columns], padded with zeros."""
    rows, cols = matrix.shape
    (height, width), (down, across) = scheme.block_in(rows, cols), scheme.grid(rows, cols)
    matrix = matrix.float()
    if (down * height, across * width) != (rows, cols):
        matrix = F.pad(matrix, (0, across * width - cols, 0, down * height - rows))
    return matrix.reshape(down, height, across, width)


def _from_blocks(blocks: Tensor, shape: torch.Size) -> Tensor:
    down, height, across, width = blocks.shape
    return blocks.reshape(down * height, across * width)[: shape[0], : shape[1]]
