"""Gathers what a reader finds in a model into the fields of a `Source`."""

import logging
from typing import Any

from torch import nn

from qexport.errors import UnsupportedError
from qexport.sources import attributes, quantizer_settings, quantizers
from qexport.sources.attributes import Features
from qexport.sources.layer import LayerWeight, require_absorbable
from qexport.sources.source import SPLIT_INPUT, Weight
from qexport.sources.split import Split
from qexport.sources.walk import QuantizerRef, join
from qexport.wire.plan import Activation

log = logging.getLogger(__name__)


class Collector:
    """The weights, activation quantizers and skipped tensors found so far.

    Attributes:
        position: Where in the whole model the weights added next belong. The reader sets it, since
            other ranks hold other layers and experts.
        order: The `position` at which each weight was added, as in `Sharding.order`.
    """

    def __init__(self, absorb: bool) -> None:
        self.absorb = absorb
        self.position = 0
        self.split_inputs: list[str] = []
        self.weights: list[Weight] = []
        self.order: dict[str, int] = {}
        self.activations: dict[str, Activation] = {}
        self.activation_quantizers: dict[str, Any] = {}
        self.skips: dict[str, str] = {}

    def add(self, *weights: Weight) -> None:
        for weight in weights:
            self.weights.append(weight)
            self.order[weight.name] = self.position

    def add_weight_quantizer(self, layer: LayerWeight, split: Split, name: str) -> None:
        """Add the tensors of a layer's weight quantizer, which the engine calls `name`."""
        if quantizers.is_real(layer.weight_quantizer):
            raise UnsupportedError(
                f"{layer.origin} was compressed by mtq.compress, so it has no full-precision weight"
                " to export. Export the model without compressing it."
            )
        if layer.splits_input and not self.absorb:
            if not self.split_inputs:
                log.warning("%s: %s.", layer.origin, SPLIT_INPUT)
            self.split_inputs.append(f"{name.rpartition('.')[0]}.input_quantizer")
        found, skips = attributes.weight_attributes(layer, split, name)
        self.add(*found)
        self.skips |= skips

    def add_activation_quantizer(
        self,
        ref: QuantizerRef,
        name: str,
        features: Features | None = None,
        *,
        before_weight: bool = False,
    ) -> None:
        """Add what an engine needs to repeat an activation quantizer, which it calls `name`.

        Args:
            features: Those that it sees on this rank. `None` if it sees them all.
            before_weight: Whether it feeds a linear layer, which could absorb its pre-quant scale.
        """
        quantizer = ref.quantizer
        if not quantizers.changes_values(quantizer):
            return
        if self.absorb:
            require_absorbable(quantizer, ref.name, before_weight)
        self.add(*attributes.activation_attributes(quantizer, name, ref.name, features))
        if quantizers.is_active(quantizer):
            scheme = quantizers.activation_scheme(quantizer)
            self.activations[name] = Activation(scheme, quantizer_settings.settings(quantizer))
            self.activation_quantizers[name] = quantizer

    def skip_extra_state(self, module: nn.Module, name: str) -> None:
        """List the module's `_extra_state`, if `state_dict` would give it one."""
        if type(module).get_extra_state is not nn.Module.get_extra_state:
            self.skips[join(name, "_extra_state")] = "the trainer's own state, never read"
