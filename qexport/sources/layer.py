"""A layer's weight as its forward pass uses it."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from qexport.errors import UnsupportedError
from qexport.formats import Scheme
from qexport.sources import quantizers
from qexport.sources.devices import onloaded
from qexport.sources.quantizers import Quantizer

USE_FOLDED = 'Export with layout="folded"'
EXPORT_FOLDED = 'export with layout="folded"'


@dataclass(frozen=True, slots=True)
class LayerWeight:
    """What one weight quantizer sees: a linear layer's weight, or one expert of a stack.

    Attributes:
        origin: The trainer's name for it.
        master: Reads the tensor before quantization.
        dtype: The dtype that the forward pass quantizes it in.
        added: Reads `BA` of a LoRA adapter that was added after quantization.
        transposed: The last two axes are [input, output], and the quantizer sees them swapped.
        in_stack: Its quantizer stands for its share of one that sees a whole stack of experts.
    """

    origin: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    master: Callable[[], Tensor]
    weight_quantizer: Quantizer | None = None
    input_quantizer: Quantizer | None = None
    added: Callable[[], Tensor] | None = None
    transposed: bool = False
    in_stack: bool = False

    @property
    def quantized(self) -> bool:
        quantizer = self.weight_quantizer
        return quantizer is not None and quantizers.changes_values(quantizer)

    @property
    def splits_input(self) -> bool:
        """Whether the weight meets a quantized input, and its adapter the unquantized one."""
        inputs = self.input_quantizer
        return self.added is not None and inputs is not None and quantizers.is_active(inputs)

    def swapped(self) -> "LayerWeight":
        """A matrix that is stored as [input, output], read through transposed views."""
        master, added = self.master, self.added
        return replace(
            self,
            shape=self.shape[::-1],
            master=lambda: master().mT,
            added=None if added is None else lambda: added().mT,
        )

    def absorbs(self) -> bool:
        """Whether it has a pre-quant scale or a low-rank term."""
        return self._input_scale() is not None or self._low_rank() is not None

    def is_plain(self, absorb: bool) -> bool:
        """Whether `values` is the master itself, in `dtype`."""
        return not (self.quantized or self.added is not None or (absorb and self.absorbs()))

    def scheme(self, absorb: bool) -> Scheme | str:
        """The scheme that gives exactly a quantized layer's `values`, or why none does."""
        if self.added is not None:
            # Folded, an engine would give BA the quantized input that the trainer keeps from it.
            remedy = "Add" if self.splits_input else f"{USE_FOLDED}, or add"
            return (
                "LoRA was added after quantization, and Q(W) + BA has no packed form."
                f" {remedy} LoRA before quantizing"
            )
        if len(self.shape) != 2 or self.transposed:
            return f"it is not stored as one [output, input] matrix. {USE_FOLDED}"
        if absorb and self.absorbs():
            return "it absorbs a pre-quant scale or a low-rank term"
        scheme = quantizers.weight_scheme(self.weight_quantizer)
        if isinstance(scheme, str):
            return f"{scheme}. {USE_FOLDED}"
        amax = quantizers.stored_amax(self.weight_quantizer)
        down, across = scheme.grid(*self.shape)
        if amax is not None and amax.numel() not in (1, down * across):
            return f"it has {amax.numel()} amax values for {down * across} blocks. Recalibrate it"
        return scheme

    def values(self, absorb: bool) -> Tensor:
        """The weight that the forward pass multiplies by. Sums come back in fp32.

        Args:
            absorb: Include the pre-quant scale and the low-rank term.
        """
        values = onloaded(self.master()).to(self.dtype)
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


def require_absorbable(quantizer: Quantizer, origin: str, before_weight: bool) -> None:
    """Refuse an activation quantizer whose effect a plain checkpoint would lose."""
    scaled = quantizers.pre_quant_scale(quantizer) is not None
    if quantizers.rotates(quantizer) or (scaled and not before_weight):
        raise UnsupportedError(
            f"{origin} rotates or scales its activations in a way that no weight can absorb."
            " Use keep_attrs=True."
        )
