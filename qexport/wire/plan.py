"""What an export sends. One plan drives the tensors, the engine's config and the buckets."""

import functools
import json
import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import pydantic

from qexport.errors import InputError
from qexport.formats import FORMATS, Scheme
from qexport.formats.dtypes import dtype_named
from qexport.layouts import FOLDED, LAYOUTS
from qexport.layouts.base import Role
from qexport.wire.fingerprint import CONFIG_KEYS, fingerprint
from qexport.wire.unquantized import describe_unquantized
from qexport.wire.versioned import OtherVersionError, UnreadableError, read_versioned

FORMAT_VERSION = 1

ATTRIBUTE_ROLES = ("attr", "baked")

LARGEST_INPUT_SCALE = "qexport_largest_input_scale"
"""In a config: layers that get one input have scales that differ. The largest counts."""


@dataclass(frozen=True, slots=True)
class TensorSpec:
    """One tensor on the wire.

    Attributes:
        source: The trainer's name for what it is made from.
        weight: The checkpoint's name for the tensor that it is, or is a piece of.
        group: Tensors of one group are adjacent and reach the engine in one call.
    """

    name: str
    shape: tuple[int, ...]
    dtype: str
    source: str
    weight: str
    group: int
    role: Role = "values"

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * dtype_named(self.dtype).itemsize


@dataclass(frozen=True, slots=True)
class Activation:
    """An enabled quantizer of activations.

    Attributes:
        scheme: What it does, or `None` where only ModelOpt can apply it. A row is a token.
        config: ModelOpt's attributes for it.
    """

    scheme: Scheme | None
    config: dict[str, Any]


@dataclass(frozen=True)
class Plan:
    """Every tensor of an export, in the order in which it is sent.

    Attributes:
        dtype: The dtype that the engine computes in.
        config: The engine's `config.json`.
        schemes: The scheme of each quantized weight, or `None` for one that has no packed form.
        activations: By `<module>.<quantizer>`. Empty when activations run unquantized.
        aliases: Tensors that are not sent because they are another, and that other's name.
        skips: What the trainer holds and the engine does not get, with the reason.
    """

    layout: str
    keep_attrs: bool
    dtype: str
    config: dict[str, Any]
    tensors: tuple[TensorSpec, ...]
    schemes: dict[str, Scheme | None] = field(default_factory=dict)
    activations: dict[str, Activation] = field(default_factory=dict)
    aliases: dict[str, str] = field(default_factory=dict)
    skips: dict[str, str] = field(default_factory=dict)

    @functools.cached_property
    def total_bytes(self) -> int:
        return sum(spec.nbytes for spec in self.tensors)

    @functools.cached_property
    def by_name(self) -> dict[str, TensorSpec]:
        return {spec.name: spec for spec in self.tensors}

    @functools.cached_property
    def first_by_role(self) -> dict[Role, str]:
        """The name of the first tensor of each role that it has."""
        return {spec.role: spec.name for spec in reversed(self.tensors)}

    @functools.cached_property
    def fingerprint(self) -> str:
        """Equal for two plans whose buckets are interchangeable, whichever trainer made them."""
        return fingerprint(self)

    @functools.cached_property
    def passed(self) -> set[str]:
        """The costly checks that it has passed, so that a steady send repeats none."""
        return set()

    @property
    def is_adapter(self) -> bool:
        """Whether it is for a LoRA adapter alone, as `qexport.wire.adapter` describes."""
        return self.config.get("peft_type") == "LORA"

    @property
    def text_config(self) -> dict[str, Any]:
        """The language model's part of `config`."""
        nested = self.config.get("text_config")
        return nested if isinstance(nested, dict) else self.config

    def difference(
        self, other: "Plan", names: tuple[str, str] = ("the engine", "the update")
    ) -> str | None:
        """Why an engine that holds this plan cannot take `other`, or `None` if it can."""
        if other is self or other.fingerprint == self.fingerprint:
            return None
        held, sent = _terms(self), _terms(other)
        if held == sent and self.layout != other.layout:  # neither packs anything
            return None
        name = next((key for key in (*held, *sent) if held.get(key) != sent.get(key)), None)
        if name is None:
            return f"{names[0]} and {names[1]} have different fingerprints"
        return (
            f"{name} is {held.get(name, 'absent')} in {names[0]}"
            f" and {sent.get(name, 'absent')} in {names[1]}"
        )

    def require_unique_names(self) -> None:
        for spec in self.tensors:
            if (other := self.by_name[spec.name]) is not spec:
                raise InputError(
                    f"The plan has {spec.name} twice: from {spec.source} and {other.source}."
                )

    def to_json(self) -> str:
        fields = _adapter().dump_python(self, mode="json")
        return json.dumps(
            {"format_version": FORMAT_VERSION, "total_bytes": self.total_bytes, **fields}
        )

    @classmethod
    def from_json(cls, text: str | bytes) -> "Plan":
        try:
            plan = read_versioned(text, _adapter().validate_python, FORMAT_VERSION)
        except OtherVersionError as error:
            raise InputError(
                f"The plan {error}. Install the same qexport release on both sides."
            ) from None
        except UnreadableError as error:
            raise InputError(f"The plan {error}.") from None
        _check(plan)
        return plan

    def summary(self) -> str:
        """A few lines: the totals, the weights in each format, and what is unquantized and why."""
        if self.is_adapter:
            sizes = f"{len(self.tensors):,} tensors, {self.total_bytes:,} bytes"
            return f"LoRA adapter in {self.dtype}: {sizes}"
        kinds = Counter(str(scheme or "a ModelOpt quantizer") for scheme in self.schemes.values())
        lines = [
            f"{self.layout} export in {self.dtype}: {len(self.tensors):,} tensors,"
            f" {self.total_bytes:,} bytes",
            *(f"  {count:,} weights: {kind}" for kind, count in kinds.items()),
        ]
        kinds = Counter(_describe(each) for each in self.activations.values())
        lines += [f"  {count:,} activations: {kind}" for kind, count in kinds.items()]
        lines += [f"  {line}" for line in describe_unquantized(self)]
        return "\n".join(lines)

    def __str__(self) -> str:
        width = max((len(spec.name) for spec in self.tensors), default=0)
        lines = [self.summary(), ""]
        for spec in self.tensors:
            origin = "" if spec.source == spec.name else f"from {spec.source}"
            shape = str(list(spec.shape))
            lines.append(f"{spec.name:{width}}  {spec.dtype:13}  {shape:18}  {origin}".rstrip())
        lines += [f"activation {name}: {_describe(it)}" for name, it in self.activations.items()]
        lines += [f"alias {name}: same as {target}" for name, target in self.aliases.items()]
        lines += [f"skip {name}: {reason}" for name, reason in self.skips.items()]
        return "\n".join(lines)

    def __repr__(self) -> str:
        return f"<Plan: {self.summary().splitlines()[0]}>"


def _terms(plan: Plan) -> dict[str, str]:
    """What the fingerprint covers, in words for a message."""
    # The first release kept the name of a packed layout for a model with nothing to pack.
    layout = plan.layout if plan.schemes or plan.config.get("quantization_config") else FOLDED
    terms = {"the layout": layout, "the model type": str(plan.config.get("model_type"))}
    terms |= {key: json.dumps(plan.text_config.get(key), sort_keys=True) for key in CONFIG_KEYS}
    if plan.layout != FOLDED:
        terms |= {f"the format of {name}": str(it) for name, it in plan.schemes.items()}
    terms |= {name: _describe(it) for name, it in plan.activations.items()}
    return terms | {spec.name: f"{spec.dtype}{list(spec.shape)}" for spec in plan.tensors}


def _describe(activation: Activation) -> str:
    return str(activation.scheme or json.dumps(activation.config, sort_keys=True))


@functools.cache
def _adapter() -> pydantic.TypeAdapter[Plan]:
    return pydantic.TypeAdapter(Plan)


def _check(plan: Plan) -> None:
    dtype_named(plan.dtype)
    if plan.layout not in LAYOUTS:
        raise InputError(f"The plan has the layout {plan.layout!r}, which this qexport lacks.")
    for spec in plan.tensors:
        dtype_named(spec.dtype)
        if any(size < 0 for size in spec.shape):
            raise InputError(f"The plan gives {spec.name} the shape {list(spec.shape)}.")
    plan.require_unique_names()
    for scheme in (*plan.schemes.values(), *(it.scheme for it in plan.activations.values())):
        if scheme and (scheme.format not in FORMATS or min(scheme.block) < 0):
            raise InputError(f"The plan names a format that this qexport lacks: {scheme!r}.")
