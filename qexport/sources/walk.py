"""Walks a model for the tensors that it stores, and the quantizers that act on each."""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from string import digits
from typing import Any

import torch
from torch import Tensor, nn

from qexport.compat.torch import is_fsdp1
from qexport.errors import UnsupportedError
from qexport.sources import flat, quantizers, wrappers
from qexport.sources.flat import FlatShard, FlatShards
from qexport.sources.layer import LayerWeight
from qexport.sources.quantizers import Quantizer


@dataclass(frozen=True, slots=True, eq=False)
class QuantizerRef:
    """Where a quantizer hangs: the child `attr` of `owner`, a module named `module`."""

    module: str
    owner: Any
    attr: str

    @property
    def name(self) -> str:
        return join(self.module, self.attr)

    @property
    def quantizer(self) -> Quantizer:
        return self.owner._modules[self.attr]


@dataclass(frozen=True, slots=True, eq=False)
class Param:
    """A parameter or a persistent buffer, named as in the model without its wrappers.

    Attributes:
        weights: Its weight quantizer, or one for each expert if `stacked`.
        adapter: The peft layer around it, and `adapters` the names of the live LoRA adapters.
        adapted_first: The weight quantizer sees `W + BA` rather than `W`.
        flat: Set where FSDP1 or ZeRO-3 has flattened it. The module's own tensor is then no use.
    """

    name: str
    module: Any
    attr: str
    is_buffer: bool
    shape: tuple[int, ...]
    dtype: torch.dtype
    weights: tuple[QuantizerRef, ...] = ()
    inputs: QuantizerRef | None = None
    stacked: bool = False
    adapter: Any = None
    adapters: tuple[str, ...] = ()
    adapted_first: bool = False
    flat: FlatShard | None = None

    @property
    def slots(self) -> dict[str, Any]:
        """The dict that holds it under `attr`."""
        if self.flat is not None:
            return {self.attr: self.flat}
        return self.module._buffers if self.is_buffer else self.module._parameters

    @property
    def offload_hook(self) -> Any:
        """Accelerate's hook, if that holds the values and the module only a meta tensor."""
        hook = wrappers.offload_hook(self.module)
        return hook if hook is not None and self.slots[self.attr].is_meta else None

    @property
    def device(self) -> torch.device:
        hook = self.offload_hook
        return self.slots[self.attr].device if hook is None else torch.device(hook.execution_device)

    @property
    def is_linear(self) -> bool:
        """Whether it is a matrix or a stack of them, rather than a convolution's kernel."""
        return len(self.shape) == 2 or self.attr != "weight"

    def changes(self, absorb: bool) -> bool:
        """Whether folding changes it."""
        layers = self.layers() if self.weights else ()
        return any(layer.quantized or (absorb and layer.absorbs()) for layer in layers)

    def tensor(self) -> Tensor:
        """Its storage as it is now, detached."""
        assert self.flat is None, f"{self.name} is read through its shard"
        tensor = self.slots[self.attr].detach()
        if (hook := self.offload_hook) is not None:
            return hook.weights_map[self.attr].detach().to(tensor.dtype)
        if flat.is_partitioned(self.slots[self.attr]):
            raise UnsupportedError(
                f"ZeRO-3 partitioned {self.name} again while it was being exported. Finish inside"
                " GatheredParameters, or export outside it on every rank."
            )
        return with_storage(self.name, tensor)

    def require_storage(self) -> None:
        if self.offload_hook is None:
            self.tensor()

    def layer(self, expert: int = 0) -> LayerWeight:
        """The tensor as the forward pass uses it; of a stack, one expert."""
        inputs = self.inputs.quantizer if self.inputs else None
        quantizer = self.weights[expert].quantizer if self.weights else None
        if self.stacked:
            origin, shape = f"{self.name}[{expert}]", self.shape[1:]
            return LayerWeight(
                origin, shape, self.dtype, lambda: self.tensor()[expert], quantizer, inputs
            )
        master, added, adapters = self.tensor, None, list(self.adapters)
        if self.adapted_first:
            master = lambda: wrappers.merged_as_trained(self.adapter, adapters, self.tensor())  # noqa: E731
        elif adapters:
            rows_are_inputs = isinstance(self.module, nn.Embedding) or _is_conv1d(self.module)
            added = functools.partial(wrappers.lora_term, self.adapter, adapters, rows_are_inputs)
        # ModelOpt's rule for a stack under one quantizer, as GPT-OSS and Llama 4 have.
        transposed = quantizer is not None and len(self.shape) == 3 and self.attr != "weight"
        return LayerWeight(
            self.name, self.shape, self.dtype, master, quantizer, inputs, added, transposed
        )

    def layers(self) -> list[LayerWeight]:
        return [self.layer(expert) for expert in range(len(self.weights) if self.stacked else 1)]


def with_storage(name: str, tensor: Tensor) -> Tensor:
    if tensor.is_meta or (not tensor.untyped_storage().nbytes() and tensor.numel()):
        raise UnsupportedError(
            f"{name} has no storage: the trainer freed it, or it is on the meta device."
            " Load the weights back, to the CPU or a GPU, before exporting."
        )
    return tensor


def await_offload(devices: Iterable[torch.device]) -> None:
    """Trainers copy weights to the host without waiting, and the host may be about to read them."""
    if torch.cuda.is_initialized() and any(device.type == "cpu" for device in devices):
        torch.cuda.current_stream().synchronize()


def walk(model: nn.Module, prefix: str = "") -> Iterator[Param | QuantizerRef]:
    """Every stored tensor, and every quantizer that belongs to none, in the model's order."""
    return _walk(model, prefix, flat.find(model))


def _walk(model: nn.Module, prefix: str, flats: FlatShards) -> Iterator[Param | QuantizerRef]:
    module: Any = wrappers.unwrap(model)
    adapter, adapters = None, []
    if wrappers.is_adapter(module):
        adapter, adapters = module, wrappers.live_adapters(module, prefix)
        module = wrappers.unwrap(module.base_layer)
    adapted_first = bool(adapters) and "weight_quantizer" in adapter._modules  # type: ignore[union-attr]
    owner: Any = adapter if adapted_first else module

    claimed = set()
    flattened = flats.get(module, {})
    tensors: list[tuple[str, Tensor | FlatShard, bool]] = [(*it, False) for it in flattened.items()]
    tensors += [it for it in _tensors(module) if it[0] not in flattened]
    for attr, tensor, is_buffer in tensors:
        weights, stacked = _weight_sites(prefix, owner, attr)
        lead = "" if attr.rstrip(digits) == "weight" else f"{attr}_"
        inputs = None
        if weights and f"{lead}input_quantizer" in owner._modules:
            inputs = QuantizerRef(prefix, owner, f"{lead}input_quantizer")
        if weights:
            claimed |= {
                f"{lead}{kind}_quantizer{s}" for kind in ("weight", "input") for s in ("", "s")
            }
        adapted = tuple(adapters) if attr == "weight" else ()
        yield Param(
            join(prefix, attr), module, attr, is_buffer, tuple(tensor.shape), tensor.dtype,
            weights, inputs, stacked, adapter, adapted, adapted_first and bool(adapted),
            flattened.get(attr),
        )  # fmt: skip
    for attr, child in module._modules.items():
        if child is None or attr in claimed:
            continue
        if not quantizers.is_quantizer(child):
            yield from _walk(child, join(prefix, attr), flats)
        elif attr in owner._modules:
            yield QuantizerRef(prefix, owner, attr)


def signature(model: nn.Module) -> list[object]:
    """A cheap value that changes with the model's structure, sharding and quantizers' settings."""
    marks: list[object] = []
    pending: list[Any] = [model]
    sharded = False
    while pending:
        module = pending.pop()
        marks += id(module), type(module)
        # FSDP2's parameters are DTensors only while it has not gathered them.
        sharded = sharded or hasattr(type(module), "_get_fsdp_state")
        if quantizers.is_quantizer(module):
            marks.append(quantizers.signature(module))
            continue
        if wrappers.is_adapter(module):
            marks.append(wrappers.adapter_state(module))
        if is_fsdp1(module) and module._handle is not None:
            marks.append(flat.forward_dtype(module._handle))
        for attr, tensor, _ in _tensors(module):
            # The shapes that FSDP1 and ZeRO-3 show change as they gather.
            if not hasattr(tensor, "_fsdp_flattened"):
                marks.append((attr, getattr(tensor, "ds_shape", tensor.shape), tensor.dtype))
                sharded = sharded or flat.is_partitioned(tensor) or hasattr(tensor, "placements")
        pending += [child for child in module._modules.values() if child is not None]
    return [*marks, sharded]


def join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def was_conv1d(module: nn.Module) -> bool:
    """ModelOpt turns GPT-2's `Conv1D` into a linear layer, and transposes its weight."""
    return hasattr(module, "nf") and isinstance(module, nn.Linear)


def _is_conv1d(module: nn.Module) -> bool:
    return hasattr(module, "nf") and not isinstance(module, nn.Linear)


def _tensors(module: nn.Module) -> Iterator[tuple[str, Tensor, bool]]:
    for attr, parameter in module._parameters.items():
        if parameter is not None and attr != "_flat_param":
            yield attr, parameter, False
    for attr, buffer in module._buffers.items():
        if buffer is not None and attr not in module._non_persistent_buffers_set:
            yield attr, buffer, True


def _weight_sites(prefix: str, owner: Any, attr: str) -> tuple[tuple[QuantizerRef, ...], bool]:
    """A tensor's weight quantizers, and whether there is one for each expert."""
    grouped = owner._modules.get("weight_quantizer")
    if isinstance(grouped, nn.ModuleList) and (index := attr.removeprefix("weight")).isdigit():
        # Transformer Engine's grouped linear: `weight0`, `weight1` and so on.
        return (QuantizerRef(join(prefix, "weight_quantizer"), grouped, index),), False
    # Older ModelOpt gives the experts of such a layer one quantizer.
    single = "weight_quantizer" if attr.rstrip(digits) == "weight" else f"{attr}_weight_quantizer"
    if quantizers.is_quantizer(owner._modules.get(single)):
        return (QuantizerRef(prefix, owner, single),), False
    experts = owner._modules.get(f"{single}s")
    if experts is None:
        return (), False
    return tuple(
        QuantizerRef(join(prefix, f"{single}s"), experts, e) for e in experts._modules
    ), True
