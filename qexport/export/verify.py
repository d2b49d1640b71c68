"""Compares an export with what the trainer's own quantizers give."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from qexport.export.encoder import regions
from qexport.formats import FORMATS, Encoded, codec
from qexport.planning.planner import WriteItem
from qexport.sources.source import Part
from qexport.wire.bucket import Bucket, BucketLayout

_ROWS_SHOWN = 20


@dataclass(frozen=True, slots=True)
class LayerCheck:
    """One tensor of the checkpoint.

    Attributes:
        wrong_values: Elements whose bits, or codes if packed, are not the trainer's.
        wrong_scales: Scales that are not the trainer's, once rounded to the stored dtype.
        rounding: The largest error that the stored scales leave, over the largest weight.
        clipped: Weights beyond their stored range. The trainer clips them too.
    """

    name: str
    elements: int
    wrong_values: int = 0
    wrong_scales: int = 0
    rounding: float = 0.0
    clipped: int = 0

    @property
    def ok(self) -> bool:
        return not self.wrong_values and not self.wrong_scales


@dataclass(frozen=True)
class Verification:
    """The result of `Export.verify`. It is true if `ok` is."""

    layers: tuple[LayerCheck, ...]

    @property
    def ok(self) -> bool:
        return all(layer.ok for layer in self.layers)

    @property
    def rounding(self) -> float:
        return max((layer.rounding for layer in self.layers), default=0.0)

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        wrong = [layer for layer in self.layers if not layer.ok]
        verdict = f"{len(wrong):,} differ from" if wrong else "all equal"
        lines = [f"{len(self.layers):,} tensors checked: {verdict} the trainer's."]
        lines += [
            f"  {layer.name}: {layer.wrong_values:,} of {layer.elements:,} values"
            f" and {layer.wrong_scales:,} scales differ"
            for layer in wrong[:_ROWS_SHOWN]
        ]
        if len(wrong) > _ROWS_SHOWN:
            lines.append(f"  and {len(wrong) - _ROWS_SHOWN:,} more")
        if self.rounding:
            worst = max(self.layers, key=lambda layer: layer.rounding)
            lines.append(
                f"Stored scales leave an error of at most {worst.rounding:.2g} of the largest"
                f" weight, in {worst.name}."
            )
        return "\n".join(lines)

    def __repr__(self) -> str:
        return f"<Verification: {str(self).splitlines()[0]}>"


def verify(
    runs: Iterable[tuple[BucketLayout, list[WriteItem]]], buckets: Iterable[Bucket]
) -> Verification:
    checks = []
    for (_, items), bucket in zip(runs, buckets, strict=True):
        tensors = dict(bucket.tensors())
        checks += [check_item(item, [tensors[spec.name] for spec in item.specs]) for item in items]
    return Verification(tuple(checks))


@torch.no_grad()
def check_item(item: WriteItem, tensors: Sequence[Tensor]) -> LayerCheck:
    """Check a job's whole tensors, in the parts that this process holds."""
    check = {"values": _check_values, "pack": _check_packed, "scale": _check_scale}[item.action]
    elements = values = scales = clipped = 0
    rounding = 0.0
    for part in item.weight.parts:
        found = regions(item, part.start, part.shape)
        boxes = [region.of(tensor) for region, tensor in zip(found, tensors, strict=True)]
        trained = part.read().to(boxes[0].device)
        wrong_values, wrong_scales, error = check(item, part, trained, boxes)
        elements, values = elements + trained.numel(), values + wrong_values
        scales, rounding = scales + wrong_scales, max(rounding, error)
        clipped += _clipped(item, part)
    return LayerCheck(item.weight.name, elements, values, scales, rounding, clipped)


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
    return 0, _differing(boxes[0], scale.reciprocal() if item.fields[0].inverted else scale), 0.0


def _check_packed(item: WriteItem, part: Part, trained: Tensor, boxes: list[Tensor]) -> _Result:
    scheme, source = item.weight.scheme, part.unquantized
    assert scheme is not None
    assert source is not None
    matrix, amax = source.matrix().to(trained.device, source.dtype), source.amax()
    amax = None if amax is None else amax.to(trained.device)
    codes, scales = boxes[0].contiguous().view(torch.uint8), boxes[1].contiguous()
    expected = codec.encode(matrix, scheme, amax)
    wrong_scales, stored_global = 0, None
    if expected.global_scale is not None:
        inverted, exact = item.fields[2].inverted, expected.global_scale
        wrong_scales = _differing(boxes[2], exact.reciprocal() if inverted else exact)
        stored_global = (boxes[2].reciprocal() if inverted else boxes[2]).reshape(())
    if FORMATS[scheme.format].scale_dtype is None:
        exact = codec.exact_values(codes, matrix, scheme, amax)
        wrong_scales += _differing(scales, codec.narrow_scales(expected.scales, scales.dtype))
    else:
        # These block scales are stored unrounded, so a wrong one shows in the values.
        exact = codec.decode(Encoded(codes, scales, expected.global_scale), scheme)
    if item.fields[-1].role == "shape":
        wrong_scales += tuple(boxes[-1].tolist()) != item.weight.shape
    served = codec.decode(Encoded(codes, scales, stored_global), scheme)
    largest = float(exact.abs().max()) if exact.numel() else 0.0
    rounding = float((served - exact).abs().max()) / largest if largest else 0.0
    return int((exact.to(trained.dtype) != trained).sum()), wrong_scales, rounding


def _differing(found: Tensor, expected: Tensor) -> int:
    """How many elements have other bits."""

    def raw(tensor: Tensor) -> Tensor:
        flat = tensor.reshape(-1).contiguous()
        return flat.view(torch.uint8).view(flat.numel(), flat.element_size())

    return int((raw(found) != raw(expected)).any(dim=1).sum()) if found.numel() else 0
