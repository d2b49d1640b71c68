# ruff: noqa: SLF001  (vLLM has no public way to load an adapter from memory)
"""A LoRA adapter that the trainer sends, in one of vLLM's adapter slots.

vLLM loads an adapter from a folder: at a request's first use of it, and again after evicting it.
For the name `NAME` it gets the tensors that this worker last took instead, under the same id.
"""

import copy
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from vllm.lora.layers import BaseLayerWithLoRA, LoRAMapping
from vllm.lora.lora_model import LoRAModel
from vllm.lora.peft_helper import PEFTHelper
from vllm.lora.worker_manager import WorkerLoRAManager
from vllm.model_executor.layers.linear import LinearBase

from qexport.errors import TransferError, UnsupportedError
from qexport.wire import adapter
from qexport.wire.comparison import Reading, compare_exactly
from qexport.wire.plan import Plan
from qexport.worker.vllm import adapter_checks, releases
from qexport.worker.vllm.linear import first_columns

_SLOT = "_qexport_slot"
Tensors = Mapping[str, Tensor]


class AdapterSlot:
    """Attributes:
    manager: vLLM's `LoRAModelManager`, or `None` without --enable-lora.
    held: The last adapter that was sent, in host memory.
    """

    def __init__(self, model: nn.Module) -> None:
        self.manager: Any = getattr(model, "lora_manager", None)
        self.held: Tensors = {}
        # By id, of which each API server, or an `LLM`'s owner, chooses one.
        self._folders: dict[int, Callable[[], LoRAModel]] = {}
        self._is_off = False
        if self.manager is not None:
            setattr(self.manager, _SLOT, self)

    def requested(self, number: int, from_folder: Callable[[], LoRAModel]) -> LoRAModel:
        """vLLM is about to load the adapter as `number`. The folder serves until the first send."""
        self._folders[number] = from_folder
        return self._current(number)

    def build(self, number: int, tensors: Tensors) -> LoRAModel:
        manager, rank = self.manager, self.manager.lora_config.max_lora_rank
        built = LoRAModel.from_lora_tensors(
            number,
            dict(tensors),
            PEFTHelper(r=rank, lora_alpha=rank, target_modules=[]),  # B has the scaling in it
            device="cpu",
            dtype=manager.lora_config.lora_dtype,
            weights_mapper=releases.renamer(manager.model),
            skip_prefixes=getattr(manager.model, "lora_skip_prefixes", None),
        )
        built.is_3d_lora_weight = any(".experts.lora_A." in name for name in tensors)
        return built

    def packed(self, tensors: Tensors) -> LoRAModel:
        """As vLLM would hold them, with the factors of each fused layer together."""
        built = self.build(1, tensors)
        self.manager._create_merged_loras_inplace(built)
        return built

    def replace(self, tensors: Tensors) -> None:
        """Between two forward passes. The new adapter takes the old one's place in both caches."""
        self.held, self._is_off = tensors, False
        self._reload()

    def switch_off(self) -> None:
        """Requests for the adapter get the model alone from now on."""
        if self.manager is not None and not self._is_off:
            self._is_off = True
            self._reload()

    def bypass(self, tokens: int) -> None:
        """Until the next batch. Kernels of experts would add the last batch's adapters."""
        if self.manager is not None:
            self.manager.set_adapter_mapping(LoRAMapping((0,) * tokens, (0,), is_prefill=True))

    def serving(self) -> Tensors:
        return {} if self._is_off else self.held

    def slots(self) -> list[int]:
        return [at for at, it in enumerate(self.manager.lora_index_to_id) if it in self._folders]

    def _current(self, number: int) -> LoRAModel:
        built = self.build(number, self.held) if self.held else self._folders[number]()
        for layer in built.loras.values() if self._is_off else ():
            layer.lora_b = torch.zeros_like(layer.lora_b)
        return built

    def _reload(self) -> None:
        manager = self.manager
        for built in [self._current(it) for it in self._folders if it in manager.list_adapters()]:
            was_active = built.id in manager.lora_index_to_id
            manager.remove_adapter(built.id)
            manager.add_adapter(built)
            if was_active:
                manager.activate_adapter(built.id)
        manager._last_mapping = None  # it names slots, and vLLM 0.24 would keep it


class AdapterLoader:
    """A `Loader` of adapters. It changes nothing before `seal`."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend
        self._slot: AdapterSlot = backend.adapter
        self._tensors: dict[str, Tensor] = {}

    @torch.inference_mode()
    def check(self, plan: Plan) -> list[str]:
        backend = self._backend
        adapter_checks.check_settings(plan, self._slot.manager)
        if backend.is_half_updated:
            raise UnsupportedError("An update left its base half written. Send `export.base`.")
        config = dict(backend.hf_config)
        if method := backend.model_config.quantization:  # it may have been a flag
            config["quantization_config"] = {"quant_method": method}
        dtype = backend.model_config.dtype
        notes = adapter.check_base(plan, config, dtype, backend.started_from, self._sample)
        adapter_checks.check_layers(plan, self._slot.manager)
        zeros = {it.name: torch.zeros(it.shape, dtype=dtype) for it in plan.tensors}
        try:
            self._slot.packed(zeros)
        except Exception as error:
            raise UnsupportedError(
                f"vLLM cannot load this adapter: {type(error).__name__}: {error!s:.300}. It needs"
                " LoRA on all projections of a layer's experts or on none. Or"
                f" {adapter.SEND_WHOLE}."
            ) from error
        return notes

    def open(self) -> None:
        self._tensors = {}

    def load(self, tensors: list[tuple[str, Tensor]]) -> None:
        self._tensors |= {name: tensor.to("cpu", copy=True) for name, tensor in tensors}

    @torch.inference_mode()
    def seal(self) -> None:
        tensors, self._tensors = self._tensors, {}
        self._slot.replace(tensors)
        if self._backend.device.type != "cpu":
            torch.accelerator.synchronize()

    def _sample(self, sample: adapter.Sample) -> Tensor | None:
        """The first rows and columns of a layer are on the first tensor-parallel rank."""
        model = self._backend.model
        name = releases.renamed(model, sample.name) or sample.name
        parent, _, leaf = name.removesuffix(".weight").rpartition(".")
        modules = dict(model.named_modules(remove_duplicate=False))
        for fused, leaves in {leaf: [leaf], **self._slot.manager.packed_modules_mapping}.items():
            layer = modules.get(f"{parent}.{fused}")
            layer = layer.base_layer if isinstance(layer, BaseLayerWithLoRA) else layer
            if leaf not in leaves or not isinstance(layer, LinearBase) or layer.tp_rank:
                continue
            sizes = getattr(layer, "output_partition_sizes", [layer.output_size])
            if len(leaves) not in (1, len(sizes)):
                continue
            at, rows = leaves.index(leaf), sample.values
            columns = first_columns(layer, len(rows[0]), self._backend.device)
            return columns[sum(sizes[:at]) :][: min(sizes[at], len(rows))]
        return None


class AdapterComparison:
    """A `Loader` that compares an adapter with the buffers that vLLM's kernels read.

    Attributes:
        finished: The readings of a comparison that has just been sealed.
    """

    def __init__(self, slot: AdapterSlot) -> None:
        self.finished: list[Reading] | None = None
        self._slot, self._tensors = slot, dict[str, Tensor]()

    def check(self, plan: Plan) -> list[str]:
        adapter_checks.check_settings(plan, self._slot.manager)
        self._layers = adapter_checks.check_layers(plan, self._slot.manager)
        return []

    def open(self) -> None:
        self._tensors = {}

    def load(self, tensors: list[tuple[str, Tensor]]) -> None:
        self._tensors |= {name: tensor.to("cpu", copy=True) for name, tensor in tensors}

    @torch.inference_mode()
    def seal(self) -> None:
        sent, self._tensors = self._tensors, {}
        self.finished = list(self._in_slots(sent) if self._slot.slots() else self._on_host(sent))

    def _on_host(self, sent: Tensors) -> Iterator[Reading]:
        """No request has used it yet, or others have evicted it."""
        for name, tensor in sent.items():
            if (held := self._slot.serving().get(name)) is None:
                yield Reading(
                    name, "tensor", tensor.numel(), tensor.numel(), "it has not been sent"
                )
            else:
                yield compare_exactly(name, held, tensor)

    def _in_slots(self, sent: Tensors) -> Iterator[Reading]:
        manager, packed = self._slot.manager, self._slot.packed(sent)

        @functools.cache
        def differs(layer: str) -> bool:
            weights = manager._get_lora_layer_weights(packed, layer)
            return any(_differs(manager.modules[layer], at, weights) for at in self._slot.slots())

        for name, tensor in sent.items():
            if (layer := self._layers.get(adapter.module_of(name))) is not None:
                wrong, detail = (
                    (tensor.numel(), f"in the slot of {layer}") if differs(layer) else (0, "")
                )
                yield Reading(name, "tensor", tensor.numel(), wrong, detail)


def _differs(layer: Any, slot: int, weights: Any) -> bool:
    """vLLM's own code cuts this rank's share into a copy of the layer's buffers."""
    if weights is None:
        raise TransferError(f"vLLM found no adapter for a {type(layer).__name__}.")
    twin, pairs = copy.copy(layer), list[tuple[Tensor, Tensor]]()
    for name, value in vars(layer).items():
        if name.endswith("_stacked") or name == "adapter_enabled":
            own = [value] if isinstance(value, Tensor) else value
            copies = [it.clone() for it in own]
            vars(twin)[name] = copies[0] if isinstance(value, Tensor) else type(value)(copies)
            pairs += zip(own, copies, strict=True)
    twin.set_lora(slot, weights.lora_a, weights.lora_b)
    return not all(torch.equal(*pair) for pair in pairs)


_load_from_folder = WorkerLoRAManager._load_adapter


def _load_adapter(self: Any, lora_request: Any) -> LoRAModel:
    slot = getattr(self._adapter_manager, _SLOT, None)
    from_folder = functools.partial(_load_from_folder, self, lora_request)
    if slot is None or lora_request.lora_name != adapter.NAME:
        return from_folder()
    return slot.requested(lora_request.lora_int_id, from_folder)


WorkerLoRAManager._load_adapter = _load_adapter
