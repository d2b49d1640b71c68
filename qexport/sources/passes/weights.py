"""The weights that have quantizers, and what forward passes were last seen to do with each."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from torch import Tensor, nn

from qexport.compat.modelopt import held_by_layer
from qexport.compat.torch import (
    is_compiled,
    is_fsdp1,
    is_fsdp2,
    local_shard,
    own_modules,
    own_parameters,
)
from qexport.sources import quantizers, wrappers
from qexport.sources.quantizers import Quantizer
from qexport.sources.walk import UNQUANTIZED, join

PassKind = Literal["training", "no_grad training", "evaluation", "probe"]
"""The most telling first."""

_HISTORY = "_qexport_passes"
_QUANTIZER = re.compile(r"(?:(\w+)_)?weight_quantizers?")
_GROUPED = re.compile(r"weight\d+")


@dataclass(slots=True)
class History:
    """Plain data on the weight's module, so that it is copied and pickled with the model.

    Attributes:
        readers: For each kind of pass that has reached the weight, what the last one read it with
            outside its quantizer, or `None` if nothing did.
        reported: Whether an export has been refused for one of them.
    """

    readers: dict[PassKind, str | None] = field(default_factory=dict)
    reported: bool = False

    def note(self, kind: PassKind, reader: str | None) -> None:
        """A kernel may serve one kind of pass only, so each kind speaks for itself."""
        if reader is not None:
            if kind == "probe":  # the cause is still there, so a later probe will see it go
                self.readers = {it: by for it, by in self.readers.items() if by is None}
            self.reported = False
        elif self.reported and kind in ("training", "no_grad training"):
            self.readers, self.reported = {}, False
        self.readers[kind] = reader

    @property
    def reader(self) -> str | None:
        return next(filter(None, self.readers.values()), None)


@dataclass(frozen=True, slots=True, eq=False)
class WatchedWeight:
    """The tensor `attr` of `module`.

    Attributes:
        path: The module's name in the model without its wrappers.
        holders: The module's quantizers for it, and those of a LoRA layer around the module.
    """

    path: str
    module: nn.Module
    attr: str
    holders: tuple[nn.Module, ...]

    @property
    def name(self) -> str:
        return join(self.path, self.attr)

    @property
    def is_quantized(self) -> bool:
        return any(map(quantizers.changes_values, self._quantizers()))

    @property
    def is_sent_unquantized(self) -> bool:
        return self.attr in vars(self.module).get(UNQUANTIZED, ())

    @property
    def history(self) -> History:
        histories = vars(self.module).setdefault(_HISTORY, {})
        return histories.get(self.attr) or histories.setdefault(self.attr, History())

    def tensors(self) -> list[Tensor]:
        """What reading the attribute may give now. FSDP puts another tensor there for a pass."""
        found = held_by_layer(self.module, self.attr)
        return [*found, *(local for it in found if (local := local_shard(it)) is not None)]

    def _quantizers(self) -> Iterator[Quantizer]:
        for holder in self.holders:
            if quantizers.is_quantizer(holder):
                yield holder
            elif _GROUPED.fullmatch(self.attr):  # one for each expert
                yield holder.get_submodule(self.attr.removeprefix("weight"))
            else:
                yield from holder.children()


@dataclass(slots=True)
class Inventory:
    """A model's quantized weights, and the modules that a pass goes through to reach them.

    Attributes:
        modules: Those that hold such a weight, or hold a module that does.
        units: The weights that FSDP gathers just before it calls each of these modules.
        compiled: Whether `torch.compile` runs any of the modules.
    """

    weights: list[WatchedWeight] = field(default_factory=list)
    modules: list[nn.Module] = field(default_factory=list)
    units: dict[nn.Module, list[WatchedWeight]] = field(default_factory=dict)
    compiled: bool = False

    def add(self, wrapped: nn.Module, path: str = "", adapter: nn.Module | None = None) -> None:
        """It runs before a watched pass, so it goes only where such weights can be."""
        *around, module = chain = wrappers.chain(wrapped)
        first, children = len(self.weights), own_modules(module)
        is_adapter = "base_layer" in children and wrappers.is_peft_layer(module)
        for name, child in children.items():
            if child is None:
                continue
            if name == "base_layer" and is_adapter:
                self.add(child, path, module)
            elif "quantizer" not in name:
                if own_modules(child) and not is_adapter:
                    self.add(child, join(path, name))
            elif not is_adapter and (match := _QUANTIZER.fullmatch(name)):
                outer = None if adapter is None else own_modules(adapter).get(name)
                holders = (child,) if outer is None else (outer, child)
                found = (WatchedWeight(path, module, it, holders) for it in _attrs(module, match))
                self.weights += [each for each in found if each.is_quantized]
        if len(self.weights) > first:
            self.modules.append(module)
            self.compiled = self.compiled or any(map(is_compiled, chain))
            if any(map(is_fsdp2, chain)) or any(map(is_fsdp1, around)):
                self.units[module] = self.weights[first:]


def inventory(model: nn.Module) -> Inventory:
    found = Inventory()
    found.add(model)
    return found


def _attrs(module: nn.Module, quantizer: re.Match[str]) -> list[str]:
    """Transformer Engine's grouped linear has `weight0`, `weight1` and so on."""
    if quantizer[1] is not None:
        return [quantizer[1]]
    own = own_parameters(module)
    return ["weight"] if "weight0" not in own else list(filter(_GROUPED.fullmatch, own))
