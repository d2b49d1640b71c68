"""Compares the tensors that an engine's model computes with, and those of an export."""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from qexport.mismatch.report import Finding
from qexport.sources.quantizers import AMAX
from qexport.sources.source import Source, Weight
from qexport.wire.decode import decode_weight
from qexport.wire.draft import is_draft
from qexport.wire.plan import Plan

_SKETCH = 1024  # elements by which a misplaced tensor is recognized
# Relative errors. Training, even with 4-bit codes that flip, stays below this. Unrelated tensors
# are at 1.4.
_UNRELATED = 0.5
_MUCH_NEARER = 0.25


class Difference(NamedTuple):
    differing: int
    error: float
    finding: Finding | None = None


@torch.no_grad()
def compare(
    plan: Plan, exported: Iterable[tuple[str, Tensor]], engine: Source
) -> dict[str, Difference]:
    """By the checkpoint's names. It holds one tensor at a time, and reads `exported` to its end."""
    held = {weight.name: weight for weight in engine.weights}
    found: dict[str, Difference] = {}
    ours: dict[tuple[int, ...], dict[str, Tensor]] = {}
    theirs: dict[str, tuple[tuple[int, ...], Tensor]] = {}
    for name, expected in _decoded(plan, exported):
        if name not in held and is_draft(plan.config, name):
            continue
        if name not in held and _is_attribute(name):
            continue  # of a quantizer that the engine lacks, which is reported as such
        values = _read(held[name]) if name in held else None
        if values is None or values.numel() != expected.numel():
            lack = Finding("other values", "the engine has no tensor of this name and size")
            found[name] = Difference(expected.numel(), 1.0, lack)
            continue
        shape = tuple(expected.shape)
        values, expected = values.flatten(), expected.to(values.device, values.dtype).flatten()
        wrong = values != expected
        differing = int(wrong.sum())
        found[name] = Difference(differing, _error(values, expected) if differing else 0.0)
        ours.setdefault(shape, {})[name] = _sketch(expected)
        if differing:
            theirs[name] = shape, _sketch(values)
    causes = {name: _cause(name, it, ours[shape], found) for name, (shape, it) in theirs.items()}
    return found | {name: found[name]._replace(finding=it) for name, it in causes.items()}


def _decoded(plan: Plan, exported: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """What a faultless engine makes of the export. Baked attributes change nothing there."""
    pairs = ((plan.by_name[name], tensor) for name, tensor in exported)
    for name, group in itertools.groupby(pairs, lambda pair: pair[0].weight):
        tensors = {spec.role: tensor for spec, tensor in group}
        if "baked" not in tensors:
            yield name, decode_weight(plan, name, tensors)


def _read(weight: Weight) -> Tensor:
    if len(weight.parts) == 1:
        return weight.parts[0].read()
    pieces = [(part, part.read()) for part in weight.parts]
    whole = pieces[0][1].new_empty(weight.shape)
    for part, values in pieces:
        box = (slice(at, at + size) for at, size in zip(part.start, part.shape, strict=True))
        whole[tuple(box)] = values
    return whole


def _cause(
    name: str, sketch: Tensor, candidates: dict[str, Tensor], found: dict[str, Difference]
) -> Finding:
    error = found[name].error
    if name.endswith(AMAX):
        ours, theirs = candidates[name].max(), sketch.max()
        return Finding("stale range", f"{theirs:.4g} in the engine, {ours:.4g} in the trainer")
    distances = (torch.stack(list(candidates.values())) - sketch).norm(dim=1)
    nearest = list(candidates)[int(distances.argmin())]
    nearer = distances.min() < _MUCH_NEARER * (candidates[name] - sketch).norm()
    # A stale norm may well equal another layer's that is still as it was initialized.
    if nearer and (found[nearest].differing or error > _UNRELATED):
        return Finding("swapped", f"holds {nearest}")
    if error <= _UNRELATED:
        return Finding("other version", f"{error:.2g} of its norm away")
    if error == torch.inf:
        return Finding("other values", "NaN or infinity")
    return Finding("other values", f"{error:.2g} of its norm away")


def _error(values: Tensor, expected: Tensor) -> float:
    values, expected = values.float(), expected.float()
    error = (values - expected).norm() / torch.maximum(values.norm(), expected.norm())
    return float(error.nan_to_num(torch.inf, torch.inf))


def _sketch(flat: Tensor) -> Tensor:
    """An odd stride, so as not to stay in one column."""
    stride = len(flat) // _SKETCH | 1
    return flat[::stride].to("cpu", torch.float32, copy=True)


def _is_attribute(name: str) -> bool:
    return "quantizer" in name
