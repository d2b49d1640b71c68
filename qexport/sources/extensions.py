"""When a weight is rounded by one of ModelOpt's CUDA extensions, rather than by its Python code."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from qexport.compat import modelopt as compat
from qexport.formats import FORMATS, ExtensionScheme, Scheme, StoredScheme, codec
from qexport.formats.nvfp4 import Nvfp4
from qexport.kernels.selfcheck import Reference
from qexport.sources import quantizers
from qexport.sources.layer import LayerWeight
from qexport.sources.quantizers import Quantizer

_as_extension = functools.cache(ExtensionScheme.of)


def scheme_by_device(layer: LayerWeight, scheme: Scheme) -> Callable[[torch.device], Scheme]:
    """For a device, `scheme` with the arithmetic that the layer's quantizer has there."""
    own = quantizers.needs_backend(layer.weight_quantizer)
    return functools.partial(_on, scheme, not own and _has_flat_amax(layer, scheme))


def reference_of(layer: LayerWeight, scheme: Scheme) -> Reference:
    """The layer's quantizer, which rounds a part of the layer as it rounds the whole."""
    if isinstance(scheme, StoredScheme):
        return functools.partial(_under_stored_scales, scheme)
    reference = quantizers.reference(layer.weight_quantizer)
    if _has_flat_amax(layer, scheme):
        return reference
    return functools.partial(_in_two_dimensions, reference, scheme)


def missing_kernel(number: str) -> str | None:
    """Why ModelOpt cannot train in one of `FORMATS` on this machine's GPU, and the remedy.

    The first call for a format that needs the MX extension builds it, which takes minutes.
    """
    return _missing_kernel(FORMATS[number].num_bits, FORMATS[number].scale_bits)


def missing_kernel_of(stage: Quantizer) -> str | None:
    """`missing_kernel` for a quantizer, whose format need not be one of qexport's."""
    blocks, bits = stage.block_sizes or {}, stage.num_bits
    if blocks.get("type") != "dynamic" or stage.backend not in (None, quantizers.BACKEND):
        return None
    bits = tuple(bits) if isinstance(bits, list) else bits
    return _missing_kernel(bits, tuple(blocks.get("scale_bits") or ()) or None)


def _missing_kernel(bits: object, scale_bits: object) -> str | None:
    """The other formats have Python code for ModelOpt to fall back on."""
    is_nvfp4 = (bits, scale_bits) == (Nvfp4.num_bits, Nvfp4.scale_bits)
    if scale_bits is None or (is_nvfp4 and compat.has_nvfp4_triton_kernel()):
        return None
    if (failure := compat.mx_extension_failure()) is None:
        return None
    what = "NVFP4 without Triton, or below compute capability 8.9," if is_nvfp4 else "an MX format"
    return (
        f"ModelOpt trains {what} with a CUDA extension that it builds with nvcc, and it could not"
        f" ({failure}). Install the CUDA toolkit of torch's version ({torch.version.cuda}), a C++"
        " compiler and ninja, and set CUDA_HOME. Or choose a recipe that needs no nvcc, such as"
        " int4_w4a16 or fp8_channel"
    )


def _has_flat_amax(layer: LayerWeight, scheme: Scheme) -> bool:
    """The extensions for FP8 and integers take an amax of one dimension at most."""
    axes = sum(size > 1 for size in scheme.grid(*layer.shape)) + layer.in_stack
    if scheme.granularity != "block" or axes < 2:
        return True
    amax = quantizers.stored_amax(layer.weight_quantizer)
    return amax is not None and amax.numel() == 1


def _on(scheme: Scheme, eligible: bool, device: torch.device) -> Scheme:
    if not eligible or device.type != "cuda":
        return scheme
    number = FORMATS[scheme.format]
    if number.scale_bits is None:
        used = compat.has_cuda_extension(number.is_integer)
    else:  # the MX formats have no other arithmetic to tell it from
        used = number.has_global_scale and not compat.has_nvfp4_triton_kernel()
    return _as_extension(scheme) if used else scheme


def _under_stored_scales(scheme: StoredScheme, matrix: Tensor, scales: Tensor | None) -> Tensor:
    """The definition, which the backend is held to. A part has the tensor scale of its own rows."""
    return codec.fold(matrix, scheme, scales).to(matrix.dtype)


def _in_two_dimensions(
    reference: Reference, scheme: Scheme, matrix: Tensor, amax: Tensor | None
) -> Tensor:
    """One row or column of blocks gets a second, or it would go to the extension."""
    (rows, cols), (down, across) = matrix.shape, scheme.grid(*matrix.shape)
    if not matrix.is_cuda or 1 not in (down, across):
        return reference(matrix, amax)
    height, width = scheme.block
    padded = F.pad(matrix, (0, max(0, 2 * width - cols), 0, max(0, 2 * height - rows)))
    if amax is not None:
        amax = F.pad(amax.reshape(down, across), (0, int(across == 1), 0, int(down == 1)), value=1)
    return reference(padded, amax)[:rows, :cols].contiguous()
