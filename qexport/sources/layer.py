"""A quantized tensor as a forward pass uses it, cut into the parts and attributes of an export."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from qexport.errors import UnsupportedError
from qexport.formats import FORMATS, WHOLE, Scheme
from qexport.kernels.batch import tensor_amax
from qexport.sources import quantizers
from qexport.sources.quantizers import AMAX, LOW_RANK_A, LOW_RANK_B, PRE_QUANT_SCALE, Quantizer
from qexport.sources.source import Part, Unquantized, Weight, whole
from qexport.wire.plan import Activation

USE_FOLDED = 'Export with layout="folded"'


@dataclass(frozen=True, slots=True)
class LayerWeight:
    """What one weight quantizer sees: a linear layer's weight, or one expert of a stack.

    Attributes:
        master: The tensor before quantization, read afresh.
        dtype: The dtype that the forward pass quantizes it in.
        added: A term that joins after quantization: LoRA put on a quantized model.
        transposed: The last two axes are [input, output], and the quantizer sees them swapped.
    """

    origin: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    master: Callable[[], Tensor]
    weight_quantizer: Quantizer | None = None
    input_quantizer: Quantizer | None = None
    added: Callable[[], Tensor] | None = None
    transposed: bool = False

    @property
    def quantized(self) -> bool:
        quantizer = self.weight_quantizer
        return quantizer is not None and quantizers.changes_values(quantizer)

    def absorbs(self) -> bool:
        """Whether it has a pre-quant scale or a low-rank term."""
        return self._input_scale() is not None or self._low_rank() is not None

    def values(self, absorb: bool) -> Tensor:
        """The weight that the forward pass multiplies by. Sums come back in fp32.

        Args:
            absorb: Include the pre-quant scale and the low-rank term.
        """
        values = self.master().to(self.dtype)
        if self.transposed:
            values = values.mT.contiguous()
        if self.quantized:
            values = quantizers.apply(self.weight_quantizer, values)
        scale = self._input_scale()
        scale = None if scale is None else scale.to(values.device, torch.float32).flatten()
        if absorb and (factors := self._low_rank()):
            a, b = (factor.to(values.device, torch.float32) for factor in factors)
            values = torch.addmm(values.float(), b, a)
        if absorb and scale is not None:
            values = values * scale
        if self.added is not None:
            # An adapter sees the input before its pre-quant scale, which the engine will apply.
            values = values + (self.added() if absorb or scale is None else self.added() / scale)
        return values.mT if self.transposed else values

    def _input_scale(self) -> Tensor | None:
        quantizer = self.input_quantizer
        return None if quantizer is None else quantizers.pre_quant_scale(quantizer)

    def _low_rank(self) -> tuple[Tensor, Tensor] | None:
        quantizer = self.weight_quantizer
        return None if quantizer is None else quantizers.low_rank(quantizer)


class Rows(NamedTuple):
    """Rows of a layer, with the `scheme` and `unpackable_reason` of the weight that they make."""

    part: Part
    scheme: Scheme | None
    unpackable_reason: str | None


def rows_of(layer: LayerWeight, first: int, last: int, absorb: bool) -> Rows:
    """Rows `first` to `last` of a layer, as a part whose start is the origin."""
    shape = (last - first, *layer.shape[1:])
    start = (0,) * len(shape)

    def read() -> Tensor:
        return layer.values(absorb)[first:last]

    if not layer.quantized:
        return Rows(Part(start, shape, read), None, None)
    scheme = _scheme_of_rows(layer, first, last, absorb)
    if isinstance(scheme, str):
        return Rows(Part(start, shape, read), None, scheme)
    return Rows(Part(start, shape, read, _unquantized(layer, scheme, first, last)), scheme, None)


def weight_attributes(
    layer: LayerWeight, name: str, rows: tuple[int, int] | None = None, origin: str | None = None
) -> list[Weight]:
    """The attributes of a layer's weight quantizer, which the engine calls `name`.

    Args:
        rows: The first and last row, when the engine's module holds only those.
    """
    found = []
    for attr in _attribute_names(layer.weight_quantizer):
        read = _reader(layer.weight_quantizer, attr)
        if rows is not None and attr.endswith((AMAX, LOW_RANK_B)):
            read = _rows_reader(read, layer, *rows)
        baked = attr not in (LOW_RANK_A, LOW_RANK_B)
        found.append(_attribute(f"{name}.{attr}", f"{origin or layer.origin}:{attr}", read, baked))
    return found


def activation_attributes(
    quantizer: Quantizer, name: str, origin: str
) -> tuple[Activation | None, list[Weight]]:
    """What an engine needs to repeat a quantizer of activations, which it calls `name`."""
    active = quantizers.quantizes(quantizer) or quantizers.rotates(quantizer)
    attributes = [
        _attribute(f"{name}.{attr}", f"{origin}.{attr}", _reader(quantizer, attr), baked=False)
        for attr in _attribute_names(quantizer)
        if active or attr.endswith(PRE_QUANT_SCALE)
    ]
    if not active:
        return None, attributes
    scheme = quantizers.activation_scheme(quantizer)
    return Activation(scheme, quantizers.settings(quantizer)), attributes


def require_absorbable(quantizer: Quantizer, origin: str, before_weight: bool) -> None:
    """Refuse a quantizer of activations whose effect a plain checkpoint would lose."""
    scaled = quantizers.pre_quant_scale(quantizer) is not None
    if quantizers.rotates(quantizer) or (scaled and not before_weight):
        raise UnsupportedError(
            f"{origin} rotates or scales its activations in a way that no weight can absorb."
            " Use keep_attrs=True."
        )


def _scheme_of_rows(layer: LayerWeight, first: int, last: int, absorb: bool) -> Scheme | str:
    """The scheme that gives exactly these rows, or the obstacle to packing them."""
    if layer.added is not None:
        return (
            "LoRA was added after quantization, and Q(W) + BA has no packed form."
            f" {USE_FOLDED}, or add LoRA before quantizing"
        )
    if len(layer.shape) != 2 or layer.transposed:
        return f"it is not stored as one [output, input] matrix. {USE_FOLDED}"
    if absorb and layer.absorbs():
        return "it absorbs a pre-quant scale or a low-rank term"
    scheme = quantizers.weight_scheme(layer.weight_quantizer)
    if isinstance(scheme, str):
        return f"{scheme}. {USE_FOLDED}"
    amax, (down, across) = (
        quantizers.stored_amax(layer.weight_quantizer),
        scheme.grid(*layer.shape),
    )
    if amax is not None and amax.numel() not in (1, down * across):
        return f"it has {amax.numel()} ranges for {down * across} blocks. Recalibrate it"
    height = scheme.block_in(*layer.shape)[0]
    cuts = [row for row in (first, last) if row % height and row != layer.shape[0]]
    if cuts and scheme.granularity != "tensor":
        return (
            f"it begins or ends at row {cuts[0]} of {layer.origin}, inside a block of {height}"
            f" rows. {USE_FOLDED}, or use blocks whose height divides {cuts[0]}"
        )
    return scheme


def _unquantized(layer: LayerWeight, scheme: Scheme, first: int, last: int) -> Unquantized:
    quantizer, master = layer.weight_quantizer, layer.master
    stored = functools.partial(quantizers.stored_amax, quantizer)
    reference = quantizers.reference(quantizer)
    if (first, last) == (0, layer.shape[0]):
        return Unquantized(master, stored, layer.dtype, reference)
    spans_layer = scheme.block[0] == WHOLE or FORMATS[scheme.format].has_global_scale
    height, down = scheme.block_in(*layer.shape)[0], scheme.grid(*layer.shape)[0]
    strips = slice(first // height, -(-last // height))

    def amax() -> Tensor | None:
        ranges = stored()
        if ranges is None:
            return tensor_amax(master(), layer.dtype) if spans_layer else None
        return ranges if ranges.numel() == 1 else ranges.reshape(down, -1)[strips]

    return Unquantized(lambda: master()[first:last], amax, layer.dtype, reference)


def _attribute_names(quantizer: Quantizer | None) -> list[str]:
    if quantizer is None:
        return []
    names = quantizers.attribute_names(quantizer)
    if quantizers.stages(quantizer)[0] is not quantizer:
        return names
    # A constant range is no buffer, and a format that measures its ranges may keep a stale one.
    ranged = quantizers.stored_amax(quantizer) is not None
    return [AMAX] * ranged + [name for name in names if name != AMAX]


def _reader(quantizer: Quantizer, attr: str) -> Callable[[], Tensor]:
    def read() -> Tensor:
        if attr == AMAX:
            value = quantizers.stored_amax(quantizer)
        else:
            value = quantizers.attribute(quantizer, attr)
        if value is None:
            raise UnsupportedError(f"A quantizer lost its {attr} during the export. Export again.")
        return value

    return read


def _rows_reader(
    read: Callable[[], Tensor], layer: LayerWeight, first: int, last: int
) -> Callable[[], Tensor]:
    """Cut an attribute whose first axis follows the layer's rows. Any other stays whole."""
    value, rows = read(), layer.shape[0]
    count = value.shape[0] if value.ndim > 1 else 1
    if count == 1 or first * count % rows or last * count % rows:
        return read
    return lambda: read()[first * count // rows : last * count // rows]


def _attribute(name: str, origin: str, read: Callable[[], Tensor], baked: bool) -> Weight:
    value = read()
    shape = tuple(value.shape)
    # Recalibration may store a range in another dtype, and fp32 holds them all.
    dtype = torch.float32 if name.endswith(AMAX) else value.dtype
    return Weight(name, origin, shape, dtype, whole(shape, read), "baked" if baked else "attr")
