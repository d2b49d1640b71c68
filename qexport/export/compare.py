"""Compares one weight's tensors, and the kernels behind them, with an independent reference."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qexport.export import encoder, route
from qexport.export.verification import ActivationCheck
from qexport.formats import FORMATS, Encoded, Scheme, StoredScheme, codec
from qexport.kernels import amax as amax_kernel
from qexport.kernels import batch
from qexport.kernels.selfcheck import hard_matrix
from qexport.planning.planner import WriteItem
from qexport.sources import arithmetic, quantizers
from qexport.sources.arithmetic import Use
from qexport.sources.devices import computing_on
from qexport.sources.quantizers import Quantizer
from qexport.sources.source import Part

REFERENCES = ("tensor", "modelopt", "backend", "definition", "none")
"""A tensor whose parts had several is reported with the last."""

_TEST_INPUT = (2, 32, 256)
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Found(NamedTuple):
    """Fields of a `LayerCheck`. The first five add up over parts, and the rest are maxima."""

    wrong_values: int = 0
    wrong_scales: int = 0
    wrong_trained: int = 0
    wrong_amax: int = 0
    clipped: int = 0
    rounding: float = 0.0
    reference: int = 0

    def joined(self, other: "Found") -> "Found":
        pairs = list(zip(self, other, strict=True))
        return Found._make([*map(sum, pairs[:5]), *map(max, pairs[5:])])


@torch.no_grad()
def check_part(
    item: WriteItem, part: Part, tensors: Sequence[Tensor], device: torch.device
) -> Found:
    """Check what lies in that part of an item's whole tensors, for a trainer on `device`."""
    rounds = item.weight.quantized or item.action == "scale"
    with computing_on(device):
        return _check_part(item, part, tensors, device if rounds else tensors[0].device)


def _check_part(
    item: WriteItem, part: Part, tensors: Sequence[Tensor], device: torch.device
) -> Found:
    check = {"values": _check_values, "pack": _check_packed, "scale": _check_scale}[item.action]
    regions = route.regions(item, part.start, part.shape)
    boxes = [region.of(it).to(device) for region, it in zip(regions, tensors, strict=True)]
    with arithmetic.independent() as uses:
        expected = part.read()
    trained = _differing(part.read(), expected) if any(use.ours for use in uses) else 0
    values, scales, rounding = check(item, part, expected.to(device), boxes)
    reference = _reference(item, part, uses, device)
    amax, clipped = _wrong_amax(item, part), _clipped(item, part)
    return Found(values, scales, trained, amax, clipped, rounding, REFERENCES.index(reference))


@torch.no_grad()
def check_activation(
    name: str, quantizer: Quantizer, dtype: torch.dtype, device: torch.device
) -> ActivationCheck:
    """Put a test input, some of it beyond the amax, through the kernel that the trainer uses."""
    backends = {stage.backend for stage in quantizers.stages(quantizer)}
    if quantizers.BACKEND not in backends:  # it is its own reference
        return ActivationCheck(name, "modelopt" if backends == {None} else "backend")
    if quantizers.activation_scheme(quantizer) is None:  # its amax fits one shape of input
        return ActivationCheck(name, "none")
    scale, amax = quantizers.pre_quant_scale(quantizer), quantizers.stored_amax(quantizer)
    rows, tokens, cols = _TEST_INPUT
    cols = cols if scale is None or scale.numel() == 1 else scale.shape[-1]
    inputs = hard_matrix(rows * tokens, cols, torch.float32).view(rows, tokens, cols).to(device)
    inputs = (inputs if amax is None else inputs * amax.to(device).reshape(()) / 3).to(dtype)
    with arithmetic.independent() as uses:
        expected = quantizers.apply(quantizer, inputs)
    wrong = _differing(quantizers.apply(quantizer, inputs), expected)
    (use,) = uses
    alone = use.reference == "definition" and not use.fused
    return ActivationCheck(name, "none" if alone else use.reference, wrong)


def _reference(item: WriteItem, part: Part, uses: list[Use], device: torch.device) -> str:
    defined = [use for use in uses if use.reference == "definition"]
    source = part.unquantized
    if not defined and not (source and isinstance(source.scheme_on(device), StoredScheme)):
        quantized = item.weight.quantized
        return "modelopt" if uses else "backend" if quantized else "tensor"
    fused = encoder.fuses(item, part, device)
    if fused is None:  # the trainer's quantizer wrote it, and the definition packs its output
        fused = item.action == "values" and all(use.fused for use in defined)
    return "definition" if fused else "none"


def _wrong_amax(item: WriteItem, part: Part) -> int:
    """A stored amax may rightly be stale, so the kernels that measure one are run here."""
    scheme, source = item.weight.scheme, part.unquantized
    if scheme is None or source is None or not (matrix := source.matrix()).numel():
        return 0
    number, matrix = FORMATS[scheme.format], matrix.to(source.dtype)
    if number.scale_dtype is not None and not number.has_global_scale:
        return 0
    tiles = Scheme(scheme.format) if number.has_global_scale else scheme
    (rows, cols), (down, across) = matrix.shape, tiles.grid(*matrix.shape)
    height, width = tiles.block_in(rows, cols)
    sizes = F.pad(matrix.abs(), (0, across * width - cols, 0, down * height - rows))
    expected = sizes.view(down, height, across, width).amax(dim=(1, 3))
    by_block = _differing(amax_kernel.measure_amax(matrix, tiles), expected)
    return by_block + _differing(batch.tensor_amax(matrix, source.dtype), expected.max())


def _clipped(item: WriteItem, part: Part) -> int:
    scheme, source = item.weight.scheme, part.unquantized
    if scheme is None or source is None or (amax := source.amax()) is None:
        return 0
    matrix = source.matrix().to(source.dtype)
    return int(codec.count_clipped(matrix, scheme, amax.to(matrix.device)))


_Result = tuple[int, int, float]


def _check_values(item: WriteItem, part: Part, trained: Tensor, boxes: list[Tensor]) -> _Result:
    return _differing(boxes[0], trained.to(boxes[0].dtype)), 0, 0.0


def _check_scale(item: WriteItem, part: Part, trained: Tensor, boxes: list[Tensor]) -> _Result:
    scale = FORMATS[item.number].tensor_scale(trained.float())
    scale = scale.reciprocal() if item.fields[0].inverted else scale
    return 0, _differing(boxes[0], scale.to(boxes[0].dtype)), 0.0


def _check_packed(item: WriteItem, part: Part, trained: Tensor, boxes: list[Tensor]) -> _Result:
    source = part.unquantized
    assert source is not None
    scheme = source.scheme_on(trained.device)
    matrix, amax = source.matrix().to(trained.device, source.dtype), source.amax()
    amax = None if amax is None else amax.to(trained.device)
    codes = boxes[0].contiguous().view(torch.uint8)
    scales = boxes[1].reshape(scheme.grid(*part.shape)).contiguous()
    expected = codec.encode(matrix, scheme, amax)
    wrong_scales, stored_global = 0, None
    if expected.global_scale is not None:
        inverted, exact = item.fields[2].inverted, expected.global_scale
        sent = exact.reciprocal() if inverted else exact
        if isinstance(scheme, StoredScheme):
            sent = boxes[2].new_full((), scheme.tensor_scale(inverted))
        wrong_scales = _differing(boxes[2], sent)
        stored_global = (boxes[2].reciprocal() if inverted else boxes[2]).reshape(())
    if FORMATS[scheme.format].scale_dtype is None:
        exact = codec.exact_values(codes, matrix, scheme, amax)
        wrong_scales += _differing(scales, codec.narrow_scales(expected.scales, scales.dtype))
    else:
        # These block scales are stored unrounded, so a wrong one shows in the values.
        exact = codec.decode(Encoded(codes, scales, expected.global_scale), scheme)
        if scheme.extension:
            exact = _with_trainers_scales(exact, source.reference(matrix.float(), amax))
    if item.fields[-1].role == "shape":
        wrong_scales += tuple(boxes[-1].tolist()) != item.weight.shape
    served = codec.decode(Encoded(codes, scales, stored_global), scheme)
    largest = float(exact.abs().max()) if exact.numel() else 0.0
    rounding = float((served - exact).abs().max()) / largest if largest else 0.0
    return int((exact.to(trained.dtype) != trained).sum()), wrong_scales, rounding


def _with_trainers_scales(decoded: Tensor, trained: Tensor) -> Tensor:
    """For NVFP4's CUDA extension, whose scales differ from the stored ones in fp32's last bits.

    Any other code or scale would move a value by 6% or more.
    """
    return torch.where((decoded - trained).abs() <= trained.abs() * 2.0**-20, trained, decoded)


def _differing(found: Tensor, expected: Tensor) -> int:
    """How many elements have other bits. The sign of a zero does not count."""
    if not found.numel():
        return 0
    found, expected = found.reshape(-1).contiguous(), expected.reshape(-1).contiguous()
    if found.is_complex():
        return int((found != expected).sum())
    bits = _BITS[found.element_size()]
    other = found.view(bits) != expected.view(bits)
    if not other.any():
        return 0
    if found.is_floating_point():
        other &= (found.double() != 0) | (expected.double() != 0)
    return int(other.sum())
