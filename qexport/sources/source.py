"""A trainer's model as logical weights, under the names and shapes of its checkpoint.

Nothing here holds a tensor. Each read looks its storage up again, since trainers offload weights.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from qexport.formats import Scheme
from qexport.kernels.selfcheck import Reference
from qexport.wire.disk import TokenizerFiles
from qexport.wire.plan import Activation

MTP = "mtp"
"""The key of `skips` that says that the model's prediction layers are not sent."""

SPLIT_INPUT = (
    "its LoRA adapter was added after quantization, so it trains on unquantized inputs, and in an"
    " engine it gets quantized ones. Add LoRA before quantizing"
)


@dataclass(frozen=True, slots=True)
class Unquantized:
    """What a kernel needs to give a part's values without calling the trainer's quantizer.

    Attributes:
        matrix: Reads the part before quantization. It begins at a block's corner.
        amax: Reads its amax, as `qexport.formats.codec` takes it. Where a scale covers more than
            the part, this is the amax that the trainer uses, never `None`.
        dtype: The dtype that the forward pass quantizes in.
        reference: The trainer's own quantizer, against which a kernel checks itself.
        scheme_on: The weight's scheme, with the arithmetic that this quantizer has on a device.
    """

    matrix: Callable[[], Tensor]
    amax: Callable[[], Tensor | None]
    dtype: torch.dtype
    reference: Reference
    scheme_on: Callable[[torch.device], Scheme]


@dataclass(frozen=True, slots=True)
class Cast:
    """A `Part.read` that only casts a master, which a kernel can do as it copies."""

    master: Callable[[], Tensor]
    dtype: torch.dtype

    def __call__(self) -> Tensor:
        return self.master().to(self.dtype)


@dataclass(frozen=True, slots=True)
class Part:
    """A rectangular slice of a weight, which this process holds.

    Attributes:
        read: The values that the forward pass uses, by the trainer's own quantizer. Detached.
        unquantized: Present when the weight has a scheme.
        needs: The keys in `Sharding.gathers` of what must be gathered before it is read.
    """

    start: tuple[int, ...]
    shape: tuple[int, ...]
    read: Callable[[], Tensor]
    unquantized: Unquantized | None = None
    needs: tuple[str, ...] = ()


Kind = Literal["parameter", "buffer", "attr", "baked"]


@dataclass(frozen=True, slots=True)
class Weight:
    """A tensor of the checkpoint, or a quantizer's attribute named `<module>.<quantizer>.<attr>`.

    Attributes:
        origin: The trainer's name for it.
        dtype: Its dtype in a folded export.
        parts: Those that this process holds.
        kind: `attr` and `baked` are as in `qexport.layouts.base.Role`.
        scheme: Set where qexport's formats give exactly what the trainer's quantizer gives.
        unpackable_reason: Set where it is quantized and cannot be packed: the cause and remedy.
        wire_shape: The shape that it is sent in, if its parts are slices of another view of it.
            A stack that is packed whole has all its experts' rows in `shape`.
    """

    name: str
    origin: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    parts: tuple[Part, ...]
    kind: Kind = "parameter"
    scheme: Scheme | None = None
    unpackable_reason: str | None = None
    wire_shape: tuple[int, ...] | None = None

    @property
    def quantized(self) -> bool:
        return self.scheme is not None or self.unpackable_reason is not None


@dataclass(frozen=True, slots=True)
class ReadOptions:
    """How the caller wants a model read.

    Attributes:
        absorb: Fold pre-quant scales and low-rank terms into the weights.
        packs: The weights are for a packed layout.
        ranks: The global ranks that take part in the export, if the trainer is distributed.
        layout: The name of that layout. Only one that packs whole stacks of experts needs it.
        known: The names of an export that the model has loaded, to read it under those.
    """

    absorb: bool = False
    dtype: torch.dtype | None = None
    hf_config: Any = None
    packs: bool = False
    bridge: Any = None
    ranks: tuple[int, ...] | None = None
    layout: str | None = None
    known: frozenset[str] | None = None


@dataclass(slots=True)
class Gather:
    """A sharded tensor that must be gathered before some part is read.

    Attributes:
        local: Reads this rank's slice of it, which begins at `start` and has the shape `held`.
        value: The whole tensor, only while those parts are read.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    start: tuple[int, ...]
    held: tuple[int, ...]
    local: Callable[[], Tensor]
    value: Tensor | None = None


@dataclass(slots=True)
class DynamicAmax:
    """A dynamic amax that spans ranks. Before each pass, `measure` is all-reduced into `value`."""

    size: int
    measure: Callable[[], Tensor]
    value: Tensor | None = None


@dataclass
class Sharding:
    """What it takes to join a source with those of other ranks.

    Attributes:
        order: Each weight's place in the whole model. Ties keep their order.
        claims: Who holds what, as `{"Layer 3": "pipeline stage 1"}`. Ranks must agree on each key.
        complete: Checks and finishes the source once it lists every rank's weights.
    """

    order: dict[str, int] = field(default_factory=dict)
    claims: dict[str, str] = field(default_factory=dict)
    complete: Callable[["Source"], "Source"] = lambda source: source
    gathers: dict[str, Gather] = field(default_factory=dict)
    dynamic_amax: dict[str, DynamicAmax] = field(default_factory=dict)


class Bypass(NamedTuple):
    """A weight that the trainer's forward pass uses otherwise than the export sends it.

    Attributes:
        reader: The code that read it outside its quantizer. `None` if instead the model's own code
            does that, so that it is sent unquantized, and a pass has quantized it after all.
    """

    origin: str
    reader: str | None


@dataclass(frozen=True, slots=True)
class PassesSeen:
    """How it is known that the trainer's quantized weights go through their quantizers.

    Attributes:
        by: The most telling kind of pass that has been seen. A probe is qexport's own.
        weights: The number of quantized parameters, and `unseen` of those that no pass reached.
    """

    ORDER: ClassVar = ("training", "evaluation", "probe")

    by: Literal["training", "evaluation", "probe"] | None = None
    weights: int = 0
    unseen: int = 0

    def __str__(self) -> str:
        if not self.weights:
            return ""
        if self.by is None:
            return (
                "No forward pass has been seen, so a kernel that skips a quantizer would go"
                " unnoticed. Run one on the model, outside torch.compile."
            )
        seen = {
            "training": "A training pass",
            "evaluation": "No training pass has been seen. An evaluation pass",
            "probe": "No pass of the trainer's has been seen. A trial pass",
        }[self.by]
        rest = f" No pass has reached the other {self.unseen:,}." if self.unseen else ""
        count = self.weights - self.unseen
        return f"{seen} took {count:,} of {self.weights:,} weights through their quantizers.{rest}"


class Passes(Protocol):
    """What this rank has seen of the trainer's forward passes."""

    def bypasses(self) -> list[Bypass]: ...

    def reported(self) -> None: ...

    def watch_next(self) -> None: ...

    def seen(self) -> PassesSeen: ...


class Watched(NamedTuple):
    """Looks up what this rank holds of some tensors, in the order of the trainer's `names`.

    Attributes:
        uncounted: The names of those whose count of writes rises in a forward pass.
    """

    names: Sequence[str] = ()
    tensors: Callable[[], list[Tensor]] = list
    uncounted: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Source:
    """A whole model.

    Attributes:
        config: Its Transformers config, as `config.json` holds it.
        device: Where its weights are now.
        weights: Layer by layer. A quantizer's attributes follow their module's weight.
        activations: Enabled activation quantizers, by `<module>.<quantizer>`.
        aliases: Tied weights, which are not sent, with the weight that each is tied to.
        skips: Tensors that are not sent, with the reason.
        module_names: The model's own name for a module that its checkpoint calls otherwise.
        tokenizer_files: Finds the files that go beside a saved export's weights.
        changed: Whether the model's structure or a quantizer's settings have changed since.
        require_storage: Raises if the trainer has freed a weight.
        sharding: Set where other ranks may hold more of the model.
        deferred: The calibration still due to a model that was quantized before it was loaded.
        activation_quantizers: This rank's quantizers behind `activations`.
        split_inputs: This rank's input quantizers that a LoRA adapter goes around.
        tensors: Looks up the plain tensors that parts read views of, always in the same order.
            Until `changed`, a part that is a view of one stays the same view of whatever is in
            its place, so an encoder may follow its address. Other parts must be read each time.
        trains_on: The device that it trains on, given that of its weights.
        trained: The parameters, buffers and LoRA factors that a pass reads.
        calibrated: The quantizers' tensors that it reads, if the trainer can write to them.
    """

    config: dict[str, Any]
    dtype: torch.dtype
    device: Callable[[], torch.device]
    weights: list[Weight]
    changed: Callable[[], bool]
    require_storage: Callable[[], None] = lambda: None
    activations: dict[str, Activation] = field(default_factory=dict)
    aliases: dict[str, str] = field(default_factory=dict)
    skips: dict[str, str] = field(default_factory=dict)
    module_names: dict[str, str] = field(default_factory=dict)
    tokenizer_files: Callable[[], TokenizerFiles] = dict
    sharding: Sharding | None = None
    deferred: Callable[[], Callable[[], None] | None] = lambda: None
    passes: Passes | None = None
    activation_quantizers: dict[str, Any] = field(default_factory=dict)
    split_inputs: tuple[str, ...] = ()
    tensors: Callable[[], list[Tensor]] = list
    trains_on: Callable[[torch.device], torch.device] = lambda weights: weights
    trained: Watched = field(default_factory=Watched)
    calibrated: Watched = field(default_factory=Watched)

    def training_device(self) -> torch.device:
        """The device whose arithmetic counts. The weights may have been offloaded from it."""
        return self.trains_on(self.device())

    def is_loaded(self) -> bool:
        """Whether it is known to have its weights."""
        return self.device().type != "meta" and self.deferred() is None


def whole(shape: tuple[int, ...], read: Callable[[], Tensor]) -> tuple[Part, ...]:
    """The parts of an unquantized tensor that this process holds all of."""
    return (Part((0,) * len(shape), shape, read),)
