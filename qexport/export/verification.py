"""What `Export.verify` returns."""

from dataclasses import dataclass

_ROWS_SHOWN = 20


@dataclass(frozen=True, slots=True)
class LayerCheck:
    """One tensor of the checkpoint.

    Attributes:
        wrong_values: Elements whose bits, or codes if packed, are not the trainer's.
        wrong_scales: Scales that are not the trainer's, once rounded to the stored dtype.
        rounding: The largest error that the stored scales leave, over the largest weight.
        clipped: Weights beyond their static amax. The trainer clips them too.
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
