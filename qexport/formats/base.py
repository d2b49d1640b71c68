"""What every number format has in common."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

WHOLE = 0
"""A block size that spans the whole axis."""


@dataclass(frozen=True, slots=True)
class Scheme:
    """How a matrix is quantized. For activations, a row is a token.

    Attributes:
        format: A key of `qexport.formats.FORMATS`.
        block: The rows and columns that share a scale. The last block may be short.
        dynamic: The amax is measured on every pass instead of being stored.
        narrow: Integer codes stop at `-max` instead of `-max - 1`.
    """

    format: str
    block: tuple[int, int] = (WHOLE, WHOLE)
    dynamic: bool = False
    narrow: bool = False
    extension: ClassVar[bool] = False

    @property
    def granularity(self) -> str:
        """`"tensor"`, `"row"`, `"group"` or `"block"`."""
        if self.block[0] == 1:
            return "row" if self.block[1] == WHOLE else "group"
        return "tensor" if self.block == (WHOLE, WHOLE) else "block"

    def block_in(self, rows: int, cols: int) -> tuple[int, int]:
        return self.block[0] or rows, self.block[1] or cols

    def grid(self, rows: int, cols: int) -> tuple[int, int]:
        """The number of blocks down and across a matrix."""
        height, width = self.block
        return -(-rows // height) if height else 1, -(-cols // width) if width else 1

    def at_row(self, row: int) -> "Scheme":
        """The scheme of the checkpoint's tensor that begins at this row of the matrix."""
        return self

    def plain(self) -> "Scheme":
        """As a plan holds it."""
        return Scheme(self.format, self.block, self.dynamic, self.narrow)

    def __str__(self) -> str:
        extent = {
            "tensor": "per tensor",
            "row": "per row",
            "group": f"in groups of {self.block[1]}",
            "block": f"in {self.block[0]}x{self.block[1]} blocks",
        }[self.granularity]
        return f"{'dynamic ' if self.dynamic else ''}{self.format} {extent}"


class ExtensionScheme(Scheme):
    """A scheme as ModelOpt's CUDA extensions compute it. A plan never holds one."""

    __slots__ = ()
    extension = True

    @classmethod
    def of(cls, scheme: Scheme) -> "ExtensionScheme":
        return cls(scheme.format, scheme.block, scheme.dynamic, scheme.narrow)


class Scales(NamedTuple):
    """The scales of a matrix, one per block.

    Attributes:
        factor: fp32, the number that the trainer's arithmetic uses.
        stored: What an engine is given, before a layout narrows it.
    """

    factor: Tensor
    stored: Tensor


class Format(ABC):
    """A number format in plain torch. It defines what the fused kernels must give.

    Values become *levels* (fp32 numbers on the format's grid), and levels become *codes* (bytes).
    Each formula repeats ModelOpt's order of operations, since another order rounds ties otherwise.
    """

    name: ClassVar[str]
    """What plans call it."""
    bits: ClassVar[int]
    span: ClassVar[float]
    """An amax divided by its `tensor_scale`."""
    num_bits: ClassVar[int | tuple[int, int]]
    """ModelOpt's setting: an integer's bits, or a float's exponent and mantissa bits."""
    scale_bits: ClassVar[tuple[int, int] | None] = None
    """ModelOpt's setting for its block scales, where the format fixes them."""
    scale_dtype: ClassVar[torch.dtype | None] = None
    """The dtype of such scales. They follow the weights."""
    block_size: ClassVar[int | None] = None
    """The elements that share one of them."""
    has_global_scale: ClassVar[bool] = False
    scale_fmt: ClassVar[str | None] = None
    """What checkpoints call the rule for its floating-point scales, if they are not free."""
    code_dtype: ClassVar[torch.dtype]
    """The dtype that engines keep its codes in."""
    compressed_tensors_name: ClassVar[str]
    kernel: ClassVar[str | None] = None
    """The branch of the fused kernels that computes it. Without one it runs in plain torch."""

    @abstractmethod
    def scales(self, block_amax: Tensor, amax: Tensor) -> Scales:
        """Scales from each block's amax and, for a global scale, the tensor's."""

    @abstractmethod
    def levels(self, values: Tensor, factor: Tensor, narrow: bool) -> Tensor: ...

    @abstractmethod
    def values(self, levels: Tensor, factor: Tensor) -> Tensor: ...

    @abstractmethod
    def to_codes(self, levels: Tensor) -> Tensor:
        """levels: fp32 [rows, cols]. Returns uint8 [rows, cols * bits / 8]."""

    @abstractmethod
    def from_codes(self, codes: Tensor) -> Tensor: ...

    def extension_scales(self, block_amax: Tensor, amax: Tensor) -> Scales:
        """`scales`, as ModelOpt's CUDA extension computes them."""
        return self.scales(block_amax, amax)

    def rounded_amax(self, amax: Tensor) -> Tensor:
        """The magnitude that the largest level stands for, and beyond which values are clipped."""
        return amax

    def multiplier(self, stored: Tensor, global_scale: Tensor | None) -> Tensor:
        """What an engine multiplies the levels by."""
        return stored.float()

    def tensor_scale(self, amax: Tensor) -> Tensor:
        """The fp32 scale of a whole tensor."""
        return self.scales(amax, amax).stored

    @property
    def is_integer(self) -> bool:
        return isinstance(self.num_bits, int)

    @property
    def codes_per_element(self) -> int:
        """How many codes one element of `code_dtype` holds."""
        return 8 * self.code_dtype.itemsize // self.bits
