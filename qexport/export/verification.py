"""What `Export.verify` returns."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from qexport.errors import printable
from qexport.sources.source import SPLIT_INPUT, PassesSeen
from qexport.wire.comparison import METHODS, Method

_ROWS_SHOWN = 20
_REFERENCES = {
    "modelopt": "compared with ModelOpt's own arithmetic",
    "definition": "compared with the format's plain definition",
    "backend": "compared with the quantizer's own backend",
    "tensor": "compared with the trainer's tensors",
    "none": "not checked independently: the only reference that runs here also computes them",
}


@dataclass(frozen=True, slots=True)
class EngineCheck:
    """One tensor of the checkpoint, as one replica holds it.

    Attributes:
        method: How it was read. `"none"` if it could not be.
        elements: Summed over the workers, as are the `wrong_values` among them.
        detail: How it differs, or why it could not be read.
    """

    replica: str
    method: Method
    elements: int = 0
    wrong_values: int = 0
    detail: str = ""

    @property
    def ok(self) -> bool:
        return not self.wrong_values


@dataclass(frozen=True, slots=True)
class LayerCheck:
    """One tensor of the checkpoint.

    Attributes:
        wrong_values: Elements whose values, or codes if packed, are not the reference's.
        wrong_scales: Scales that are not the reference's, once rounded to the stored dtype.
        rounding: The largest error that the stored scales leave, over the largest weight.
        clipped: Weights beyond their static amax. The trainer clips them too.
        reference: What it was compared with. `"none"` if that also wrote it, and empty for a
            saved export that was compared with an engine alone.
        wrong_trained: Elements for which the trainer's own kernel differs from the reference.
        wrong_amax: Blocks whose amax qexport's kernels measure wrongly.
        engine: What each replica holds, if an engine was given.
    """

    name: str
    elements: int
    wrong_values: int = 0
    wrong_scales: int = 0
    rounding: float = 0.0
    clipped: int = 0
    reference: str = "tensor"
    wrong_trained: int = 0
    wrong_amax: int = 0
    engine: tuple[EngineCheck, ...] = ()

    @property
    def ok(self) -> bool:
        return not self.problem

    @property
    def problem(self) -> str:
        """What differs, in words. Empty if nothing does."""
        found = []
        if self.wrong_values or self.wrong_scales:
            found.append(
                f"{self.wrong_values:,} of {self.elements:,} values"
                f" and {self.wrong_scales:,} scales differ"
            )
        if self.wrong_trained:
            found.append(f"the trainer's own kernel gets {self.wrong_trained:,} values wrong")
        if self.wrong_amax:
            found.append(f"the amax kernel gets {self.wrong_amax:,} blocks wrong")
        found += [
            f"{it.wrong_values:,} of {it.elements:,} values differ in {it.replica} ({it.detail})"
            for it in self.engine
            if not it.ok
        ]
        return "; ".join(found)


@dataclass(frozen=True, slots=True)
class ActivationCheck:
    """One of the trainer's quantizers of inputs or of the KV cache.

    Attributes:
        wrong_values: Those of a test input for which its kernel differs from the `reference`.
        outgrown: The largest magnitude that it has met since calibration, over its static amax.
            It clips above 1. `None` if it has no such amax, or has seen no forward pass.
        skipped_by_adapter: The layer's LoRA adapter takes the input from before the quantizer.
    """

    name: str
    reference: str
    wrong_values: int = 0
    outgrown: float | None = None
    skipped_by_adapter: bool = False

    @property
    def ok(self) -> bool:
        return not self.problem

    @property
    def problem(self) -> str:
        if self.wrong_values:
            return f"the trainer's own kernel gets {self.wrong_values:,} values wrong"
        return SPLIT_INPUT if self.skipped_by_adapter else ""


@dataclass(frozen=True)
class Verification:
    """The result of `Export.verify`. It is true if `ok` is.

    Attributes:
        recipe: The name of the export's `recipe=`. The trainer does not compute in that format, so
            the reference is its weights as ModelOpt rounds them.
        unchecked: For an adapter whose base could not be compared, the reason.
    """

    layers: tuple[LayerCheck, ...]
    activations: tuple[ActivationCheck, ...] = ()
    passes: PassesSeen | None = None
    recipe: str | None = None
    unchecked: str | None = None

    @property
    def forward_pass(self) -> str | None:
        """The kind of pass in which the weights were seen to go through their quantizers."""
        return None if self.passes is None else self.passes.by

    @property
    def ok(self) -> bool:
        return self.first_difference is None

    @property
    def first_difference(self) -> str | None:
        """The name of the first tensor that is not `ok`, or else of the first such quantizer."""
        checks: Sequence[LayerCheck | ActivationCheck] = (*self.layers, *self.activations)
        return next((check.name for check in checks if not check.ok), None)

    @property
    def rounding(self) -> float:
        return max((layer.rounding for layer in self.layers), default=0.0)

    @property
    def outgrown(self) -> float | None:
        """The largest `outgrown` of the `activations`."""
        return max((it.outgrown for it in self.activations if it.outgrown), default=None)

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        wrong = [layer for layer in self.layers if not layer.ok]
        kernels = [check for check in self.activations if not check.ok]
        whose = "trainer's" if any(layer.reference for layer in self.layers) else "export's"
        if self.recipe is not None:
            whose = f"trainer's weights as {self.recipe} rounds them"
        verdict = f"all equal the {whose}."
        if wrong:
            verdict = f"{len(wrong):,} differ from the {whose}, {wrong[0].name} first."
        elif kernels:
            verdict = f"all equal the {whose}, but {len(kernels):,} activation quantizers differ."
        if self.recipe is not None:
            verdict += " The trainer computes unquantized, so its outputs are not the engine's."
        lines = [f"{len(self.layers):,} tensors checked: {verdict}{self._unseen()}"]
        if self.unchecked is not None:
            lines = [f"{lines[0]} The base was not compared.", f"  {self.unchecked}"]
        checks: Sequence[LayerCheck | ActivationCheck] = (*wrong, *kernels)
        lines += _rows([f"{check.name}: {check.problem}" for check in checks])
        lines += [*self._references(), *self._engines(), *self._ranges()]
        return printable("\n".join(lines), None)

    def __repr__(self) -> str:
        return f"<Verification: {str(self).splitlines()[0]}>"

    def _unseen(self) -> str:
        """For the first line, which is all that many logs show."""
        ways = [{check.method for check in layer.engine} for layer in self.layers]
        unread = sum("none" in each for each in ways)
        rough = sum("outputs" in each and "none" not in each for each in ways)
        alone = sum(layer.reference == "none" for layer in self.layers)
        limits = {
            "could not be read in the engine": unread,
            "were compared in the engine only roughly": rough,
            "had no independent reference": alone,
        }
        parts = [f"{count:,} {text}" for text, count in limits.items() if count]
        return f" But {', and '.join(parts)}." if parts else ""

    def _references(self) -> list[str]:
        lines = []
        for what, checks in (("Tensors", self.layers), ("Activation quantizers", self.activations)):
            if counts := Counter(check.reference for check in checks if check.reference):
                parts = (f"{counts[k]:,} {text}" for k, text in _REFERENCES.items() if counts[k])
                lines.append(f"{what}: {'; '.join(parts)}.")
        return [*lines, str(self.passes)] if self.passes and self.passes.weights else lines

    def _engines(self) -> list[str]:
        replicas: dict[str, list[tuple[str, EngineCheck]]] = {}
        for layer in self.layers:
            for check in layer.engine:
                replicas.setdefault(check.replica, []).append((layer.name, check))
        lines = []
        for replica, checks in replicas.items():
            counts = Counter(check.method for _, check in checks)
            parts = (f"{counts[key]:,} {text}" for key, text in METHODS.items() if counts[key])
            lines.append(f"In {replica}: {'; '.join(parts)}.")
            lines += _rows([f"{name}: {it.detail}" for name, it in checks if it.method == "none"])
        return lines

    def _ranges(self) -> list[str]:
        lines = []
        if self.rounding:
            worst = max(self.layers, key=lambda layer: layer.rounding)
            lines.append(
                f"Stored scales leave an error of at most {worst.rounding:.2g} of the largest"
                f" weight, in {worst.name}."
            )
        if clipped := sum(layer.clipped for layer in self.layers):
            remedy = " Call recalibrate." if self.recipe is None else ""
            lines.append(f"{clipped:,} weights are clipped at their static amax.{remedy}")
        beyond = [(it.outgrown, it.name) for it in self.activations if it.outgrown]
        if beyond := sorted((each for each in beyond if each[0] > 1), reverse=True):
            lines.append(
                f"Activations have outgrown their static amax and are clipped, in {len(beyond):,}"
                " quantizers. Call recalibrate with calibration data."
            )
            lines += _rows([f"{name}: {ratio:.2f} times its amax" for ratio, name in beyond], 5)
        return lines


def _rows(rows: list[str], shown: int = _ROWS_SHOWN) -> list[str]:
    more = [f"and {len(rows) - shown:,} more"] if len(rows) > shown else []
    return [f"  {row}" for row in (*rows[:shown], *more)]
