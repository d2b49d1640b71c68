"""What every packed layout has in common."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch

from qexport.formats import FORMATS, WHOLE, Scheme
from qexport.formats.fp8 import Fp8
from qexport.formats.fp8_ue8m0 import Fp8Ue8m0
from qexport.formats.int8 import Int8
from qexport.formats.mxfp4 import Mxfp4
from qexport.formats.mxfp8 import Mxfp8
from qexport.formats.nvfp4 import Nvfp4

Role = Literal[
    "values", "codes", "scales", "global_scale", "shape", "input_scale", "kv_scale", "attr", "baked"
]
"""What a tensor holds.

`values` is a plain or folded tensor. `attr` is a quantizer's attribute that the engine must apply
to match the trainer, and `baked` one that the folded weight already reflects. The rest belong to
packed layouts.
"""

FP8_TENSOR = Scheme(Fp8.name)
FP8_ROW = Scheme(Fp8.name, (1, WHOLE))
FP8_BLOCK = Scheme(Fp8.name, (128, 128))
FP8_PER_TOKEN = Scheme(Fp8.name, (1, WHOLE), dynamic=True)
FP8_PER_GROUP = Scheme(Fp8.name, (1, 128), dynamic=True)
UE8M0_BLOCK = Scheme(Fp8Ue8m0.name, FP8_BLOCK.block)
UE8M0_PER_GROUP = Scheme(Fp8Ue8m0.name, FP8_PER_GROUP.block, dynamic=True)
INT8_TENSOR = Scheme(Int8.name)
INT8_ROW = Scheme(Int8.name, (1, WHOLE))
NVFP4 = Scheme(Nvfp4.name, (1, 16))
MXFP4 = Scheme(Mxfp4.name, (1, 32))
MXFP8 = Scheme(Mxfp8.name, (1, 32))


class Method(NamedTuple):
    """How an engine runs a linear layer: the schemes of its weight and of its input."""

    weight: Scheme
    inputs: Scheme | None

    @classmethod
    def of(cls, weight: Scheme, inputs: Scheme | None) -> "Method":
        """An engine gets codes and scales, so how the trainer found them makes no difference."""
        return cls(Scheme(weight.format, weight.block), inputs)

    def __str__(self) -> str:
        return f"weights in {self.weight} with activations {_in(self.inputs)}"


class Field(NamedTuple):
    """One tensor of a packed layer.

    Attributes:
        inverted: It holds the reciprocal of the scale.
        transposed: It holds the codes as [input, output], and `shape` says so.
    """

    role: Role
    suffix: str
    shape: tuple[int, ...]
    dtype: torch.dtype = torch.float32
    inverted: bool = False
    transposed: bool = False


@dataclass(frozen=True, slots=True)
class Contents:
    """What an engine's `quantization_config` must describe.

    Attributes:
        methods: By the name of each packed module.
        plain: The modules with a matrix that is not packed.
        plain_stacks: The modules with a stack of experts that is not packed.
        module_names: As in `qexport.sources.source.Source`.
    """

    methods: dict[str, Method]
    plain: list[str]
    plain_stacks: list[str]
    module_names: dict[str, str]
    kv_cache: bool


class Layout(ABC):
    """An engine's names, shapes and config for codes and scales."""

    name: str
    mixes_methods = True
    stacks_of: tuple[str, ...] = ()
    """Set if it packs only whole stacks of experts: the families whose engines take those."""
    kv_scale_suffix = "{0}_scale"
    """Below the attention module, with `k` or `v` filled in."""

    @abstractmethod
    def holds(self, method: Method) -> bool: ...

    @abstractmethod
    def weight_fields(
        self, scheme: Scheme, rows: int, cols: int, dtype: torch.dtype
    ) -> list[Field]:
        """The codes, the scales, then any others. `dtype` is the one the engine computes in."""

    @abstractmethod
    def quantization_config(self, contents: Contents) -> dict[str, Any]: ...

    def model_settings(self, config: dict[str, Any]) -> dict[str, Any]:
        """Keys outside `quantization_config` by which an engine tells this model's format."""
        return {}

    def config_files(self, config: dict[str, Any]) -> dict[str, Any]:
        """JSON files beside `config.json`, by name, made from its `quantization_config`."""
        return {}

    def input_field(self, scheme: Scheme) -> Field:
        """The scale of activations that have a static amax."""
        return Field("input_scale", "input_scale", ())


def codes_field(scheme: Scheme, suffix: str, rows: int, cols: int) -> Field:
    number = FORMATS[scheme.format]
    return Field("codes", suffix, (rows, cols // number.codes_per_element), number.code_dtype)


def dynamic(scheme: Scheme) -> Scheme:
    return Scheme(scheme.format, scheme.block, dynamic=True)


def _in(scheme: Scheme | None) -> str:
    return f"in {scheme}" if scheme else "unquantized"
