"""A trainer's model as logical weights, under the names and shapes of its checkpoint.

Nothing here holds a tensor. Every reader finds its storage afresh, since trainers offload.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from qexport.formats import Scheme
from qexport.kernels.selfcheck import Probe
from qexport.plan import Activation


@dataclass(frozen=True, slots=True)
class Unquantized:
    """What a kernel needs to give a part's values without calling the trainer's quantizer.

    Attributes:
        matrix: The part before quantization. Its corner is a block's corner.
        amax: Its ranges, as `qexport.formats.codec` takes them. Where a scale covers more than the
            part, this is the range that the trainer uses, never `None`.
        dtype: The dtype that the forward pass quantizes in.
    """

    matrix: Callable[[], Tensor]
    amax: Callable[[], Tensor | None]
    dtype: torch.dtype
    probe: Probe


@dataclass(frozen=True, slots=True)
class Part:
    """A box of a weight that this process holds.

    Attributes:
        read: The values that the forward pass uses, by the trainer's own quantizer. Detached.
        unquantized: Present when the weight has a scheme.
    """

    start: tuple[int, ...]
    shape: tuple[int, ...]
    read: Callable[[], Tensor]
    unquantized: Unquantized | None = None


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
        obstacle: Set where the weight is quantized and cannot be packed: the cause and the remedy.
    """

    name: str
    origin: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    parts: tuple[Part, ...]
    kind: Kind = "parameter"
    scheme: Scheme | None = None
    obstacle: str | None = None

    @property
    def quantized(self) -> bool:
        return self.scheme is not None or self.obstacle is not None


@dataclass(frozen=True, slots=True)
class Request:
    """How the caller wants a model read.

    Attributes:
        absorb: Fold pre-quant scales and low-rank terms into the weights.
    """

    absorb: bool = False
    dtype: torch.dtype | None = None
    hf_config: Any = None


@dataclass(frozen=True)
class Source:
    """A whole model.

    Attributes:
        config: Its Transformers config, as `config.json` holds it.
        weights: Layer by layer. A quantizer's attributes follow their module's weight.
        activations: Enabled quantizers of activations, by `<module>.<quantizer>`.
        module_names: The model's own name for a module that its checkpoint calls otherwise.
        companions: Finds the files that go beside a saved export's weights.
        changed: Whether the model's structure or a quantizer's settings are no longer these.
        require_storage: Raises if the trainer has freed a weight.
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
    companions: Callable[[], dict[str, Path | bytes]] = dict


def whole(shape: tuple[int, ...], read: Callable[[], Tensor]) -> tuple[Part, ...]:
    """The parts of an unquantized tensor that this process holds all of."""
    return (Part((0,) * len(shape), shape, read),)
