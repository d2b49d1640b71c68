"""What `find_mismatch` returns."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

# Loggers have these as keys, so they keep their spelling. A "range" is an amax.
Cause = Literal[
    "swapped",
    "other values",
    "other version",
    "export",
    "skipped quantizer",
    "one-sided activations",
    "stale range",
    "scale rounding",
]

# The worst first.
REMEDIES: dict[Cause, str] = {
    "swapped": "check how layers and experts are numbered between the export and the engine",
    "other values": "check the engine's loader, and that it was started from this model",
    "other version": "send the export again; if only some tensors lag, the sender skips them",
    "export": "the export is not what the trainer's quantizer gives; see Export.verify",
    "skipped quantizer": "turn that kernel off, or disable these layers' quantizers",
    "one-sided activations": "use keep_attrs=True or a packed layout, or a weight-only recipe",
    "stale range": "call qexport.recalibrate(model), then send",
    "scale rounding": 'the layout stores scales in fewer bits; layout="folded" has none',
}
_ROWS_SHOWN = 20


class Finding(NamedTuple):
    cause: Cause
    detail: str


@dataclass(frozen=True, slots=True)
class Layer:
    """A tensor of the checkpoint, a quantizer's amax, or a quantizer of activations.

    Attributes:
        differing: Elements for which the engine has another code, scale or value than the export.
            `None` where the engine's tensors cannot be read.
        error: The norm of that difference, over the tensor's.
        clipped: Weights beyond their static amax.
        rounding: The largest error that the stored scales leave, over the largest weight.
        findings: The worst first. Empty if all is well.
    """

    name: str
    elements: int = 0
    differing: int | None = None
    error: float | None = None
    clipped: int = 0
    rounding: float = 0.0
    findings: tuple[Finding, ...] = ()

    @property
    def cause(self) -> Cause | None:
        return self.findings[0].cause if self.findings else None


@dataclass(frozen=True)
class Mismatch:
    """How far an engine is from its trainer, and why. Print it, or log `as_dict()`.

    Attributes:
        kl: KL(engine || trainer) per token, as `Rollouts.kl` estimates it.
        max_gap: The largest difference between the two log-probs of a sampled token.
        tokens: How many were sampled.
        version: The export's last update, or 0 before the first.
        engine_versions: What each replica says that it holds, or `None` if that is no number.
        layers: Every one, in the order of the plan.
        notes: Causes that belong to no layer, and what could not be seen.
    """

    kl: float
    max_gap: float
    tokens: int
    version: int
    engine_versions: dict[str, int | None] = field(default_factory=dict)
    layers: tuple[Layer, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def suspects(self) -> list[Layer]:
        """The layers that have a finding, the worst first."""
        found = [layer for layer in self.layers if layer.findings]
        return sorted(found, key=_badness)

    def as_dict(self, prefix: str = "mismatch/", *, per_layer: bool = False) -> dict[str, float]:
        """Flat numbers for a logger. The keys are the same at every step.

        Args:
            per_layer: Add `<prefix><layer>/differing`, `/clipped` and `/rounding`.
        """
        counts = Counter(each.cause for layer in self.layers for each in layer.findings)
        numbers = {
            "kl": self.kl,
            "max_gap": self.max_gap,
            "replicas_at_other_version": sum(
                held != self.version for held in self.engine_versions.values()
            ),
            **_measures(self.layers),
            **{f"layers/{it.replace(' ', '_').replace('-', '_')}": counts[it] for it in REMEDIES},
        }
        for layer in self.layers:
            if per_layer and layer.elements:
                numbers |= {f"{layer.name}/{key}": it for key, it in _measures((layer,)).items()}
        return {prefix + key: float(value) for key, value in numbers.items()}

    def table(self, rows: int | None = _ROWS_SHOWN) -> str:
        """The printed report, with this many suspects at most. `None` shows them all."""
        suspects = self.suspects
        lines = [self._headline()]
        if suspects:
            cells = [("layer", "differing", "clipped", "rounding", "cause")]
            cells += map(_cells, suspects[:rows])
            name, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
            lines.append("")
            for first, *figures, last in cells:
                middle = map(str.rjust, figures, widths)
                lines.append("  ".join([first.ljust(name), *middle, last]))
            if hidden := len(suspects) - len(cells) + 1:
                lines.append(f"and {hidden:,} more")
            counts = Counter(each.cause for layer in suspects for each in layer.findings)
            lines.append("")
            lines += [f"{it} ({counts[it]:,}): {REMEDIES[it]}." for it in REMEDIES if counts[it]]
        else:
            lines.append(f"Nothing found in {len(self.layers):,} tensors.")
        return "\n".join([*lines, *self.notes])

    def __str__(self) -> str:
        return self.table()

    def __repr__(self) -> str:
        return f"<Mismatch: {self._headline()} {len(self.suspects):,} suspects>"

    def _headline(self) -> str:
        return (
            f"KL {self.kl:.2g} over {self.tokens:,} tokens; largest log-prob gap"
            f" {self.max_gap:.2g}; version {self.version}."
        )


def _badness(layer: Layer) -> tuple[int, float]:
    assert layer.cause is not None
    size = layer.error or layer.clipped / max(1, layer.elements) or layer.rounding
    return list(REMEDIES).index(layer.cause), -size


def _measures(layers: tuple[Layer, ...]) -> dict[str, float]:
    """`differing` and `clipped` are shares of the elements."""
    elements = max(1, sum(layer.elements for layer in layers))
    measures = {
        "clipped": sum(layer.clipped for layer in layers) / elements,
        "rounding": max((layer.rounding for layer in layers), default=0.0),
    }
    if compared := [layer.differing for layer in layers if layer.differing is not None]:
        measures["differing"] = sum(compared) / elements
    return measures


def _cells(layer: Layer) -> tuple[str, str, str, str, str]:
    def share(count: int | None) -> str:
        return f"{100 * count / layer.elements:.3g}%" if count else "-"

    return (
        layer.name,
        "?" if layer.differing is None and layer.elements else share(layer.differing),
        share(layer.clipped),
        f"{layer.rounding:.1e}" if layer.rounding else "-",
        "; ".join(f"{cause}: {detail}" if detail else cause for cause, detail in layer.findings),
    )
