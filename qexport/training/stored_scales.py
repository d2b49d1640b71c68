"""Keeps a checkpoint's scales for as long as the weights fit them.

Measuring afresh would move every scale at once, since a dequantized block's amax is not the one
that the maker saw. So a scale changes only when a weight has outgrown it, and only upwards.
"""

import math
import weakref
from collections import defaultdict
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from qexport.formats import FORMATS, StoredScheme, stored
from qexport.formats.elements import E4M3_MAX, round_e4m3
from qexport.formats.nvfp4 import SMALLEST_SCALE
from qexport.sources import quantizers
from qexport.sources.quantizers import Quantizer
from qexport.sources.transformers.fused import trainer_fusion_key
from qexport.sources.walk import enabled_quantizers
from qexport.training import amax
from qexport.training.amax_reading import AmaxReader

_STACKED = 1 << 24
"""The most scales that are copied to be compared at once."""

_ORIGINALS: "weakref.WeakKeyDictionary[Quantizer, Tensor]" = weakref.WeakKeyDictionary()
"""On the host: the scales that a quantizer had before any of them grew."""


class StoredScales:
    """Those of one model, for as long as its structure stays. It does not hold the model."""

    def __init__(self, model: nn.Module) -> None:
        refs = enabled_quantizers(model)
        self._refs = [ref for ref in refs if quantizers.has_stored_scales(ref.quantizer)]
        self._reader: AmaxReader | None = None

    @torch.no_grad()
    def refresh(self, model: nn.Module) -> int:
        """Raise the outgrown scales, and count the quantizers that had one. Every rank calls it.

        It waits for the device once, unless there is one.
        """
        if not self._refs:
            return 0
        addresses = None if self._reader is None else self._reader.locate()
        if self._reader is None or addresses is None:
            self._reader = AmaxReader(model, quantizers.has_stored_scales)
            addresses = self._reader.locate()
        assert addresses is not None
        values = self._reader.read(model, addresses)
        measured = {stage: values[span] for stage, span in self._reader.spans.items()}
        ratios = _largest_ratios(measured)
        if not all(map(math.isfinite, ratios.values())):
            amax.check_finite(measured, self._refs)
        suspects = [stage for stage in measured if _may_be_outgrown(stage, ratios[stage])]
        if not suspects:
            return 0
        doubled = self._double_tensor_scales(model, {it: measured[it] for it in suspects})
        grown = {it for it in (*suspects, *doubled) if _grow_blocks(it, measured[it])}
        return len(grown | doubled)

    @torch.no_grad()
    def restart(self) -> None:
        """Put the checkpoint's scales back, so that the next `refresh` has no history."""
        for stage in [ref.quantizer for ref in self._refs] if _ORIGINALS else ():
            if (original := _ORIGINALS.get(stage)) is not None:
                _scales(stage).copy_(original)
                if _scheme(stage).doublings:
                    quantizers.set_doublings(stage, 0)

    def doublings(self) -> dict[Quantizer, int]:
        """When this changes, an export must plan again."""
        changed = [ref.quantizer for ref in self._refs] if _ORIGINALS else []
        return {it: n for it in changed if it in _ORIGINALS and (n := _scheme(it).doublings)}

    def _double_tensor_scales(
        self, model: nn.Module, measured: dict[Quantizer, Tensor]
    ) -> set[Quantizer]:
        """In all the layers that an engine fuses. Doubling moves no FP8 or NVFP4 value."""
        layers = {ref.module_name.removesuffix(".base_layer") for ref in self._refs}
        fusion_key, groups = trainer_fusion_key(model, layers), defaultdict(list)
        for ref in self._refs:
            key = fusion_key(ref.module_name.removesuffix(".base_layer"))
            groups[key, ref.path].append(ref.quantizer)
        doubled = set()
        for group in groups.values():
            needed = (_doublings_needed(it, measured[it]) for it in group if it in measured)
            if count := max(needed, default=0):
                doubled |= {stage for stage in group if _double(stage, count)}
        return doubled


def _scheme(stage: Quantizer) -> StoredScheme:
    scheme = quantizers.stored_scheme(stage)
    assert scheme is not None
    return scheme


def _scales(stage: Quantizer) -> Any:
    return quantizers.stored_amax(stage)


def _reach(scheme: StoredScheme) -> float:
    return stored.REACH[FORMATS[scheme.format].num_bits]


def _tensor_scales(scheme: StoredScheme) -> list[float]:
    return [own.tensor_scale() for _, own in scheme.runs(0)]


def _largest_ratios(measured: dict[Quantizer, Tensor]) -> dict[Quantizer, float]:
    """Of a block's amax to its scale. Quantizers of one size are stacked, for fewer launches."""
    alike, ratios = defaultdict(list), []
    for stage, values in measured.items():
        alike[len(values)].append(stage)
    for size, stages in alike.items():
        step = max(1, _STACKED // size)
        for batch in (stages[start : start + step] for start in range(0, len(stages), step)):
            found = torch.stack([measured[stage] for stage in batch])
            scales = torch.stack([_scales(stage).flatten() for stage in batch]).to(found)
            ratios.append(found.div_(scales.clamp_(min=torch.finfo(found.dtype).tiny)).amax(dim=1))
    return dict(zip(chain(*alike.values()), torch.cat(ratios).tolist(), strict=True))


def _may_be_outgrown(stage: Quantizer, ratio: float) -> bool:
    """With a margin for the division's rounding. `_grow_blocks` decides."""
    scheme = _scheme(stage)
    return ratio * (1 + 2**-20) > _reach(scheme) * min(_tensor_scales(scheme))


def _runs(stage: Quantizer, measured: Tensor) -> list[tuple[Tensor, Tensor, float]]:
    """The amax, the scales and the tensor scale of each of the checkpoint's layers."""
    scheme, scales = _scheme(stage), _scales(stage)
    measured = measured.view(scales.shape).to(scales.device)
    if scheme.granularity == "tensor":  # one amax was measured for them all
        return [(measured, scales, max(_tensor_scales(scheme)))]
    return [(measured[it], scales[it], own.tensor_scale()) for it, own in scheme.runs(len(scales))]


def _doublings_needed(stage: Quantizer, measured: Tensor) -> int:
    scheme = _scheme(stage)
    number = FORMATS[scheme.format]
    if not (number.has_global_scale or scheme.granularity == "tensor"):
        return 0
    count = 0
    for found, scales, scale in _runs(stage, measured):
        largest_scale = scale * (E4M3_MAX if number.has_global_scale else float(scales))
        if largest_scale and (top := float(found.max())) > largest_scale * _reach(scheme):
            span = number.span / E4M3_MAX if number.has_global_scale else number.span
            count = max(count, math.ceil(math.log2(top / (largest_scale * span))))
    return count


def _double(stage: Quantizer, count: int) -> bool:
    scheme, scales = _scheme(stage), _scales(stage)
    if scheme.granularity == "tensor":
        _write(stage, scales, scales * 2.0**count)
    elif FORMATS[scheme.format].has_global_scale:
        smaller = round_e4m3(scales.float() / 2.0**count).clamp(min=SMALLEST_SCALE)
        _write(stage, scales, torch.where(scales == 0, 0.0, smaller))
        quantizers.set_doublings(stage, scheme.doublings + count)
    else:
        return False
    return True


def _grow_blocks(stage: Quantizer, measured: Tensor) -> bool:
    scheme, grew = _scheme(stage), False
    for found, scales, scale in () if scheme.granularity == "tensor" else _runs(stage, measured):
        outgrown = found > scales.float() * scale * _reach(scheme)
        if outgrown.any():
            fresh = stored.measured(FORMATS[scheme.format], found, scale).to(scales.dtype)
            _write(stage, scales, torch.where(outgrown, fresh, scales))
            grew = True
    return grew


def _write(stage: Quantizer, scales: Tensor, values: Tensor) -> None:
    """In place, so that compiled graphs and CUDA graphs see it."""
    if stage not in _ORIGINALS:
        _ORIGINALS[stage] = _scales(stage).to("cpu", copy=True)
    scales.copy_(values)
