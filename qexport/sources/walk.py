"""Walks a model for the tensors that it stores, and the quantizers that act on each."""

# ruff: noqa: SLF001
# ModelOpt and the wrappers override `getattr`, so the walk reads each module's own dicts.

import functools
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from string import digits
from typing import Any

import torch
from torch import Tensor, nn

from qexport.compat.torch import persistent_tensors
from qexport.errors import UnsupportedError
from qexport.sources import flat, lora, quantizers, wrappers
from qexport.sources.flat import FlatShard, FlatShards
from qexport.sources.layer import LayerWeight
from qexport.sources.quantizers import Quantizer
from qexport.sources.source import Kind

UNQUANTIZED = "_qexport_unquantized"
"""On a module: the names of its weights that the model multiplies by without calling the module."""

_WRAPPER = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_QUANTIZER_PATH = re.compile(r"(?:(.*)\.)?(\w*quantizers?(?:\.\d+)*)")


@dataclass(frozen=True, slots=True, eq=False)
class QuantizerRef:
    """Where a quantizer is in a model.

    Attributes:
        module_name: The name of its layer, as in the model without its wrappers. Only
            `enabled_quantizers` leaves peft's in, to tell a base layer from its adapters.
        path: Its name within that layer: `input_quantizer`, or `down_proj_weight_quantizers.3`.
        owner: Its parent: the layer, or a list of quantizers in it.
    """

    module_name: str
    path: str
    owner: nn.Module

    @property
    def name(self) -> str:
        return join(self.module_name, self.path)

    @property
    def attr(self) -> str:
        """Its name in `owner`."""
        return self.path.rpartition(".")[2]

    @property
    def quantizer(self) -> Quantizer:
        return self.owner._modules[self.attr]

    @property
    def is_weight(self) -> bool:
        return "weight_quantizer" in self.path

    @property
    def is_input(self) -> bool:
        return self.path.startswith("input_quantizer")

    @property
    def is_in_attention_kernel(self) -> bool:
        """Whether ModelOpt reads its settings into a GPU attention kernel instead of calling it."""
        return self.path.startswith(("gdn_", "p_bmm_"))

    def replace(self, quantizer: Quantizer) -> None:
        self.owner._modules[self.attr] = quantizer


@dataclass(frozen=True, slots=True, eq=False)
class Param:
    """A parameter or a persistent buffer, named as in the model without its wrappers.

    Attributes:
        weight_refs: Its weight quantizer, or one for each expert if `stacked`.
        input_ref: The quantizer of its layer's input.
        stacked: It is read one expert at a time, since each has a quantizer or an adapter.
        adapter: The peft layer around it, and `adapters` the names of the live LoRA adapters.
        adapted_first: The weight quantizer sees `W + BA` rather than `W`.
        flat: Set where FSDP1 or ZeRO-3 has flattened it. The module's own tensor is then not read.
    """

    name: str
    module: Any
    attr: str
    is_buffer: bool
    shape: tuple[int, ...]
    dtype: torch.dtype
    weight_refs: tuple[QuantizerRef, ...] = ()
    input_ref: QuantizerRef | None = None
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
    def kind(self) -> Kind:
        return "buffer" if self.is_buffer else "parameter"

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
        if not self.weight_refs:
            return False
        return any(layer.quantized or (absorb and layer.absorbs()) for layer in self.layers())

    def tensor(self) -> Tensor:
        """Its storage as it is now, detached."""
        if (hook := self.offload_hook) is not None:
            return hook.weights_map[self.attr].detach().to(self.slots[self.attr].dtype)
        return with_storage(self.name, self._module_tensor()).detach()

    def _module_tensor(self) -> Tensor:
        assert self.flat is None, f"{self.name} is read through its shard"
        tensor = self.slots[self.attr]
        if flat.is_partitioned(tensor):
            raise UnsupportedError(
                f"ZeRO-3 partitioned {self.name} again while it was being exported. Finish inside"
                " GatheredParameters, or export outside it on every rank."
            )
        return tensor

    def require_storage(self) -> None:
        if self.offload_hook is None:
            with_storage(self.name, self._module_tensor())

    def layer(self, expert: int = 0) -> LayerWeight:
        """The tensor as the forward pass uses it; of a stack, one expert."""
        inputs = self.input_ref.quantizer if self.input_ref else None
        quantizer = self.weight_refs[expert].quantizer if self.weight_refs else None
        if self.stacked:
            origin, shape = f"{self.name}[{expert}]", self.shape[1:]
            master = self.merged(lambda: self.tensor()[expert], expert)
            added = self._added(expert)
            return LayerWeight(origin, shape, self.dtype, master, quantizer, inputs, added)
        master, added = self.merged(self.tensor), self._added(None)
        # ModelOpt's rule for a stack under one quantizer, as GPT-OSS and Llama 4 have.
        transposed = quantizer is not None and len(self.shape) == 3 and self.attr != "weight"
        return LayerWeight(
            self.name, self.shape, self.dtype, master, quantizer, inputs, added, transposed
        )

    def _added(self, expert: int | None) -> Callable[[], Tensor] | None:
        """Reads a `BA` that joins after the quantizer, in the orientation that this sees."""
        layer, adapters = self.adapter, list(self.adapters)
        if not adapters or self.adapted_first:
            return None
        if not lora.adapts_parameter(layer):
            rows_are_inputs = isinstance(self.module, nn.Embedding) or _is_conv1d(self.module)
            return functools.partial(lora.lora_term, layer, adapters, rows_are_inputs)
        term = functools.partial(lora.parameter_term, layer, adapters, self.dtype, expert)
        return (lambda: term().mT) if expert is None and len(self.shape) == 3 else term

    def layers(self) -> list[LayerWeight]:
        count = (len(self.weight_refs) or self.shape[0]) if self.stacked else 1
        return [self.layer(expert) for expert in range(count)]

    def merged(self, read: Callable[[], Tensor], expert: int | None = None) -> Callable[[], Tensor]:
        """`read` gives the tensor, or that expert of it. This adds `BA` if a quantizer sees it."""
        layer, adapters = self.adapter, list(self.adapters)
        if not self.adapted_first:
            return read
        if lora.adapts_parameter(layer):
            return lambda: lora.merged_parameter(layer, adapters, read().to(self.dtype), expert)
        return lambda: lora.merged_as_trained(layer, adapters, read())


def with_storage(name: str, tensor: Tensor) -> Tensor:
    """`tensor`, unless the trainer has freed it."""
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
    return _walk(model, prefix, flat.find(model), model)


def _walk(
    model: nn.Module, prefix: str, flats: FlatShards, root: nn.Module
) -> Iterator[Param | QuantizerRef]:
    module: Any = wrappers.unwrap(model)
    view, around = lora.VIEW.get(), dict[str, Any]()  # the peft layer around each tensor
    while wrappers.is_peft_layer(module):
        if view != "apart" or not wrappers.is_lora_layer(module):
            require_plain_lora(module, prefix, root)
        around[module.parameter_name if lora.adapts_parameter(module) else "weight"] = module
        module = wrappers.unwrap(module.base_layer)
    live = {attr: wrappers.live_adapters(it) for attr, it in around.items() if view == "merged"}
    quantizes_sum = live.get("weight") and "weight_quantizer" in around["weight"]._modules
    owner: Any = around["weight"] if quantizes_sum else module

    claimed = set()
    flattened = flats.get(module, {})
    tensors: list[tuple[str, Tensor | FlatShard, bool]] = [(*it, False) for it in flattened.items()]
    tensors += [it for it in persistent_tensors(module) if it[0] not in flattened]
    if view == "apart":
        for attr, layer in around.items():
            for kind in lora.FACTORS:
                yield from _walk(layer._modules[kind], join(prefix, f"{attr}.{kind}"), flats, root)
    for attr, tensor, is_buffer in tensors:
        weight_refs, stacked = _weight_refs(prefix, owner, attr)
        lead = "" if attr.rstrip(digits) == "weight" else f"{attr}_"
        input_ref = None
        if weight_refs and f"{lead}input_quantizer" in owner._modules:
            input_ref = QuantizerRef(prefix, f"{lead}input_quantizer", owner)
        if weight_refs:
            claimed |= {
                f"{lead}{kind}_quantizer{s}" for kind in ("weight", "input") for s in ("", "s")
            }
        adapter, adapted = around.get(attr, around.get("weight")), tuple(live.get(attr, ()))
        if attr in vars(module).get(UNQUANTIZED, ()):
            weight_refs, stacked, input_ref, adapted = (), False, None, ()
        adapted_first = bool(adapted) and (owner is adapter or lora.is_inside_quantizer(adapter))
        stacked = stacked or (adapted_first and len(tensor.shape) == 3 and not weight_refs)
        yield Param(
            join(prefix, attr), module, attr, is_buffer, tuple(tensor.shape), tensor.dtype,
            weight_refs, input_ref, stacked, adapter, adapted, adapted_first, flattened.get(attr),
        )  # fmt: skip
    for attr, child in module._modules.items():
        if child is None or attr in claimed:
            continue
        if not quantizers.is_quantizer(child):
            yield from _walk(child, join(prefix, attr), flats, root)
        elif attr in owner._modules:
            yield QuantizerRef(prefix, attr, owner)


def require_plain_lora(layer: nn.Module, name: str, model: nn.Module) -> None:
    """Merging gives `Q(W + delta)`, where an adapter on a quantized layer trains `Q(W) + delta`."""
    if lora.adapts_parameter(layer):
        _require_parameter(layer, name)
        return
    if (cause := wrappers.unreadable_adapter(layer)) is None:
        return
    adapted = filter(wrappers.is_peft_layer, model.modules())
    inside = (each for it in adapted for each in it.modules())
    remedy = "Call merge_and_unload() on a copy of the model, and export that."
    if any(quantizers.is_quantizer(it) and quantizers.changes_values(it) for it in inside):
        remedy = (
            "The adapters are on quantized layers, so merging them would give another model than"
            " the one that was trained. Train plain LoRA on linear layers instead, added before"
            " quantizing."
        )
    raise UnsupportedError(
        f"{name} {cause}, and qexport reads plain LoRA on linear layers, embeddings and experts"
        f" only. {remedy}"
    )


def _require_parameter(layer: Any, name: str) -> None:
    """ModelOpt's own LoRA for a stack under one quantizer takes the stack out of its module."""
    base, attr = layer.get_base_layer(), layer.parameter_name
    if f"{attr}_weight_quantizer" in base._modules and attr not in base._parameters:
        raise UnsupportedError(
            f"{join(name, attr)} has LoRA and one quantizer for all its experts, and ModelOpt's"
            " forward pass has removed it from the model's parameters. Load the model afresh,"
            " and call qexport.register_backend() before it runs."
        )


def enabled_quantizers(model: nn.Module) -> list[QuantizerRef]:
    """Every enabled `TensorQuantizer`, also inside chains of them and inside peft's layers.

    Names keep peft's `base_model.model` and `base_layer`, so they are not an engine's.
    """
    found = []
    modules = dict(model.named_modules())
    for name, module in modules.items():
        if quantizers.is_enabled_stage(module):
            plain = _WRAPPER.sub("", name)
            if match := _QUANTIZER_PATH.fullmatch(plain):
                module_name, path = match.groups("")
            else:
                module_name, _, path = plain.rpartition(".")
            found.append(QuantizerRef(module_name, path, modules[name.rpartition(".")[0]]))
    return found


def join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def was_conv1d(module: nn.Module) -> bool:
    """ModelOpt turns GPT-2's `Conv1D` into a linear layer, and transposes its weight."""
    return hasattr(module, "nf") and isinstance(module, nn.Linear)


def _is_conv1d(module: nn.Module) -> bool:
    return hasattr(module, "nf") and not isinstance(module, nn.Linear)


def _weight_refs(prefix: str, owner: Any, attr: str) -> tuple[tuple[QuantizerRef, ...], bool]:
    """A tensor's weight quantizers, and whether there is one for each expert."""
    grouped = owner._modules.get("weight_quantizer")
    if isinstance(grouped, nn.ModuleList) and (index := attr.removeprefix("weight")).isdigit():
        # Transformer Engine's grouped linear: `weight0`, `weight1` and so on.
        return (QuantizerRef(prefix, f"weight_quantizer.{index}", grouped),), False
    # Older ModelOpt gives the experts of such a layer one quantizer.
    single = "weight_quantizer" if attr.rstrip(digits) == "weight" else f"{attr}_weight_quantizer"
    if quantizers.is_quantizer(owner._modules.get(single)):
        return (QuantizerRef(prefix, single, owner),), False
    experts = owner._modules.get(f"{single}s")
    if experts is None:
        return (), False
    return tuple(QuantizerRef(prefix, f"{single}s.{e}", experts) for e in experts._modules), True
