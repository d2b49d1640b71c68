"""Conversions of many tensors, planned once by address and run as one launch for each kernel."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Hashable
from typing import Any, ClassVar, Generic, Literal, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from qexport.formats import FORMATS, WHOLE, Scheme, StoredScheme, codec
from qexport.formats.dtypes import COMPUTE_DTYPES

Int64s = NDArray[np.int64]

CHUNK = 32
"""The fused kernels take rows and blocks whose width is a multiple of this."""
NO_SLOT = 0
"""The row of a tally that nobody reads. Slot `n` is row `n + 1`."""

# The columns of a table. A tensor has `ROWS` x `COLS` elements in blocks of `HEIGHT` x `WIDTH`, and
# `LOW` is the lowest integer level, or the bits of a `StoredScheme`'s tensor scale. `STRIDE` is the
# source's. Then come four offsets in bytes, and the base of each.
SLOT, ROWS, COLS, HEIGHT, WIDTH, LOW, STRIDE, SOURCE, AMAX, OUT, SCALES = range(11)
OFFSETS, BASES = slice(SOURCE, SCALES + 1), slice(SCALES + 1, SCALES + 5)

# Measuring comes before quantizing, and tensor scales are written last.
_BEFORE, _MAIN, _AFTER = range(3)
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Operand(NamedTuple):
    """A contiguous tensor, `offset` bytes after one of the addresses that `Table.run` is given.

    Attributes:
        stride: If set, it is a transposed matrix instead, whose columns are this many elements
            apart. Only the source of `Table.quantize` and `Table.measure` may be.
    """

    base: int
    offset: int
    dtype: torch.dtype
    stride: int = 0


_NULL = Operand(-1, 0, torch.uint8)  # a table's own bases count down from the null pointer's


class Kernel(NamedTuple):
    """What the tensors of one launch have in common.

    Attributes:
        dtype: What `source` is rounded to as it is read.
        scales: `None` where the matrix is folded.
        aligned: The offsets of the source and of the output are multiples of 16 bytes.
    """

    op: Literal["measure", "copy", "quantize", "scatter"]
    source: torch.dtype
    dtype: torch.dtype
    amax: torch.dtype | None
    out: torch.dtype | None
    scales: torch.dtype | None
    aligned: bool
    format: str
    extension: bool
    stored: bool
    transposed: bool


Launch = TypeVar("Launch")


class Table(ABC, Generic[Launch]):
    """Describe the work, then `run` it any number of times, wherever the tensors then are.

    The kernels trust every size. `slot` is as in `qexport.kernels.batch.Batch`, or `None`.
    """

    measures_blocks: ClassVar[bool]
    """Whether the kernel that quantizes finds a dynamic amax itself, unless that is a tensor's."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._rows: dict[tuple[int, Kernel], list[tuple[int, ...]]] = defaultdict(list)
        self._own: list[Tensor | int] = [0]  # a tensor, or the length of a temporary
        self._own_bases: dict[Hashable, int] = {}
        self._scale_bases: dict[tuple[str, bool], int] = {}
        self._launches: list[list[Launch]] | None = None
        self._bases = np.empty(0, np.int64)

    def keep(self, tensor: Tensor) -> Operand:
        """A contiguous tensor that the table keeps alive, and that does not move."""
        return Operand(self._own_base(id(tensor), tensor), 0, tensor.dtype)

    def copy(self, slot: int | None, source: Operand, count: int, out: Operand | None) -> None:
        """Copy `count` elements, where `can_copy`. Without `out` they are only inspected."""
        self._copy(_MAIN, slot, source, count, out)

    def scatter(self, source: Operand, rows: int, nbytes: int, out: Operand, stride: int) -> None:
        """Copy `rows` rows of `nbytes` each, of any dtype, to places `stride` bytes apart.

        The bases of both must be multiples of 8.
        """
        size = math.gcd(8, source.offset, out.offset, nbytes, stride)
        source, out = (each._replace(dtype=_WORDS[size]) for each in (source, out))
        sizes = rows, nbytes // size, 1, stride // size, 0
        self._add(_MAIN, "scatter", source.dtype, None, sizes, (source, None, out, None))

    def measure(
        self,
        slot: int | None,
        source: Operand,
        shape: tuple[int, ...],
        block: tuple[int, int],
        dtype: torch.dtype,
        out: Operand,
    ) -> None:
        """Raise each fp32 in `out` to its block's largest magnitude in `dtype`, or to NaN.

        `out` must not be negative before. The matrix must be one that `can_read`.
        """
        sizes = (*shape, *Scheme("", block).block_in(*shape), 0)
        self._add(_BEFORE, "measure", dtype, slot, sizes, (source, None, out, None))

    def quantize(
        self,
        slot: int,
        source: Operand,
        shape: tuple[int, ...],
        scheme: Scheme,
        dtype: torch.dtype,
        amax: Operand | None,
        out: Operand,
        scales: Operand | None = None,
    ) -> Operand | None:
        """Fold a matrix into `out`, or with `scales` write its codes there, where `can_quantize`.

        `amax` has `amax_size` elements. Returns it, or the one that is measured beforehand.
        """
        number = FORMATS[scheme.format]
        block = codec.amax_block(scheme)
        by_blocks = number.scale_dtype is None and not self.measures_blocks
        if amax is None and (block == (WHOLE, WHOLE) or by_blocks):
            amax = self._temporary("amax", amax_size(shape, scheme))
            self.measure(None, source, shape, block, dtype, amax)
        low = -int(number.span) - (not scheme.narrow)
        if isinstance(scheme, StoredScheme):
            low = int(np.float32(scheme.tensor_scale()).view(np.int32))
        sizes = (*shape, *scheme.block_in(*shape), low)
        arithmetic = scheme.format, scheme.extension, isinstance(scheme, StoredScheme)
        self._add(_MAIN, "quantize", dtype, slot, sizes, (source, amax, out, scales), arithmetic)
        return amax

    def tensor_scale(
        self, slot: int, number: str, amax: Operand, out: Operand, invert: bool
    ) -> None:
        """Write the fp32 scale for a one-element `amax`, or the scale's reciprocal."""
        scale = self._temporary((number, invert), 1)
        self._scale_bases[number, invert] = scale.base
        self._copy(_MAIN, slot, amax, 1, scale)
        self._copy(_AFTER, slot, scale, 1, out)

    def global_scale(
        self, slot: int, scheme: Scheme, amax: Operand, out: Operand, invert: bool
    ) -> None:
        """`tensor_scale` for a weight whose format has a global scale."""
        if not isinstance(scheme, StoredScheme):
            self.tensor_scale(slot, scheme.format, amax, out, invert)
            return
        scale = torch.full((1,), scheme.tensor_scale(invert), dtype=out.dtype, device=self.device)
        self._copy(_MAIN, slot, self.keep(scale), 1, out)

    @property
    def bases(self) -> Int64s:
        """Those of `run`'s addresses that it uses. Nothing can be added once this has been read."""
        self._plan()
        return self._bases[self._bases >= 0]

    def run(self, addresses: Int64s, tally: Tensor) -> None:
        """Launch everything on the current stream. It does not wait for an accelerator."""
        launches = self._plan()
        if not len(self._bases):
            return
        own = [self._allocate(each) for each in self._own]
        pointers = np.array([0 if it is None else it.data_ptr() for it in own[::-1]], np.int64)
        bases = self._upload(np.concatenate([addresses, pointers])[self._bases])
        for stage, some in enumerate(launches):
            if stage == _AFTER:
                for (number, invert), base in self._scale_bases.items():
                    _to_scales(own[~base], number, invert)
            for launch in some:
                self._launch(launch, bases, tally)

    @abstractmethod
    def _prepare(self, kernel: Kernel, rows: Int64s) -> Launch:
        """Whatever of a launch does not depend on the addresses."""

    @abstractmethod
    def _launch(self, launch: Launch, bases: Any, tally: Tensor) -> None: ...

    def _upload(self, bases: Int64s) -> Any:
        """The addresses as `_launch` takes them."""
        return bases

    def _plan(self) -> list[list[Launch]]:
        if self._launches is None:
            tables = {key: np.array(rows, np.int64) for key, rows in self._rows.items()}
            used = {base for rows in self._rows.values() for row in rows for base in row[BASES]}
            self._bases = np.array(sorted(used), np.int64)
            launches: list[list[Launch]] = [[], [], []]
            for (stage, kernel), rows in tables.items():
                rows[:, BASES] = self._bases.searchsorted(rows[:, BASES])
                launches[stage].append(self._prepare(kernel, rows))
            self._launches, self._rows, self._own_bases = launches, {}, {}
        return self._launches

    def _copy(
        self, stage: int, slot: int | None, source: Operand, count: int, out: Operand | None
    ) -> None:
        narrowed = out is not None and out.dtype == torch.bfloat16
        dtype = torch.bfloat16 if narrowed else source.dtype
        self._add(stage, "copy", dtype, slot, (count, 1, 1, 1, 0), (source, None, out, None))

    def _add(
        self,
        stage: int,
        op: Any,
        dtype: torch.dtype,
        slot: int | None,
        sizes: tuple[int, ...],
        operands: tuple[Operand, Operand | None, Operand | None, Operand | None],
        arithmetic: tuple[str, bool, bool] = ("", False, False),
    ) -> None:
        if not sizes[0] * sizes[1]:
            return
        source, others = operands[0], [it and it.dtype for it in operands[1:]]
        bases, offsets, *_ = zip(*(it or _NULL for it in operands), strict=True)
        wide = source.offset if op == "measure" else source.offset | offsets[2]
        aligned = op != "scatter" and wide % 16 == 0
        kernel = Kernel._make(
            (op, source.dtype, dtype, *others, aligned, *arithmetic, source.stride > 0)
        )
        self._rows[stage, kernel].append(
            (NO_SLOT if slot is None else slot + 1, *sizes, source.stride, *offsets, *bases)
        )

    def _own_base(self, key: Hashable, value: Tensor | int) -> int:
        if key not in self._own_bases:
            self._own_bases[key] = ~len(self._own)
            self._own.append(value)
        return self._own_bases[key]

    def _temporary(self, key: Hashable, count: int) -> Operand:
        """`count` more fp32 elements of memory that lasts for one run, and starts as zeros."""
        base = self._own_base(key, 0)
        length = int(self._own[~base])
        self._own[~base] = length + count
        return Operand(base, 4 * length, torch.float32)

    def _allocate(self, own: Tensor | int) -> Any:
        if isinstance(own, Tensor):
            return own
        return torch.zeros(own, dtype=torch.float32, device=self.device) if own else None


def _to_scales(amax: Tensor, number: str, invert: bool) -> None:
    """In place. A negative amax gives NaN, for the tally to find."""
    scales = FORMATS[number].tensor_scale(amax)
    amax.copy_(torch.where(amax < 0, torch.nan, scales.reciprocal() if invert else scales))


def can_copy(source: torch.dtype, out: torch.dtype) -> bool:
    return source in COMPUTE_DTYPES and (out == torch.float32 or _rounds(source, out))


def can_read(
    shape: tuple[int, ...], block: tuple[int, int], source: torch.dtype, dtype: torch.dtype
) -> bool:
    """Whether the kernels can read a matrix that is stored in `source` as blocks of `dtype`."""
    in_chunks = len(shape) == 2 and shape[1] % CHUNK == 0 and block[1] % CHUNK == 0
    return in_chunks and dtype in COMPUTE_DTYPES and _rounds(source, dtype)


def can_quantize(
    shape: tuple[int, ...], scheme: Scheme, dtype: torch.dtype, folded: torch.dtype | None
) -> bool:
    """Whether the kernels take a matrix quantized in `dtype` and folded into `folded`."""
    number = FORMATS[scheme.format]
    fixed = number.block_size
    return (
        number.kernel is not None
        and math.prod(shape) > 0
        and can_read(shape, (1, CHUNK) if fixed else scheme.block, dtype, dtype)
        and (not fixed or scheme.block == (1, fixed))
        # A kernel rounds its result once, and fp16 overflow needs a look at the output.
        and (folded is None or _rounds(dtype, folded))
    )


def amax_size(shape: tuple[int, ...], scheme: Scheme) -> int:
    return math.prod(codec.amax_grid(scheme, *shape))


def _rounds(source: torch.dtype, dtype: torch.dtype) -> bool:
    """The one rounding that the kernels make is that of an fp32 master to bf16."""
    return source == dtype or (source, dtype) == (torch.float32, torch.bfloat16)
