"""Learns where a vLLM model puts a checkpoint's tensor, without writing to the model.

Every family has its own `load_weights`. It is run on a twin of the model that has no storage, and
whose parameters only note what they are given.
"""

import copy
import functools
from collections.abc import Callable
from types import MethodType
from typing import Any, NamedTuple

from torch import Tensor, nn
from vllm.lora.layers import BaseLayerWithLoRA
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info
from vllm.model_executor.model_loader.reload.meta import SKIP_TENSORS, to_meta_tensor
from vllm.model_executor.model_loader.reload.sanitize import layer_ref_sentinel
from vllm.model_executor.model_loader.weight_utils import default_weight_loader


class UnreadableLayerError(Exception):
    """The message says why, as a clause."""


class Place(NamedTuple):
    """One call of a parameter's weight loader.

    Attributes:
        layer: The live module, whose `attr` the parameter was before post-processing.
        parameter: That parameter, on the meta device.
        loaded: The tensor, as the model's own code has rearranged it.
        loader: The real loader. It is bound to the twin.
    """

    layer: Any
    attr: str
    parameter: Tensor
    loaded: Tensor
    loader: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def load_into(self, parameter: Tensor) -> Tensor:
        """Have vLLM cut this rank's share out of the tensor."""
        self.loader(parameter, self.loaded, *self.args, **self.kwargs)
        return parameter.data

    @property
    def is_stack(self) -> bool:
        """Whether it is all of this worker's experts at once, as GPT-OSS's loader gives them."""
        return self.kwargs.get("expert_id", 0) is None

    def expert(self) -> tuple[str, int, int]:
        """In a layer of experts: the projection, the expert, and its local number or -1."""
        named = dict(zip(("weight_name", "shard_id", "expert_id"), self.args, strict=False))
        named |= self.kwargs
        local = self.layer._map_global_expert_id_to_local_expert_id  # noqa: SLF001
        return named["shard_id"], named["expert_id"], int(local(named["expert_id"]))


class Twin:
    """Make one for a worker's life: vLLM remembers a pipeline stage's layers by a model's `id`."""

    def __init__(self, model: nn.Module) -> None:
        self._places: list[Place] = []
        self._model: Any = self._copy(model, {})

    def places(self, name: str, tensor: Tensor) -> list[Place]:
        """None if another pipeline stage or expert rank holds it, or the model drops it."""
        try:
            self._model.load_weights([(name, tensor.view(tensor.shape))])  # loaders tag tensors
            return self._places
        finally:
            self._places = []

    def _copy(self, layer: nn.Module, made: dict[int, nn.Module]) -> nn.Module:
        if isinstance(layer, BaseLayerWithLoRA):  # it would rename the layer's parameters
            layer = layer.base_layer
        if id(layer) in made:
            return made[id(layer)]
        twin = made[id(layer)] = object.__new__(type(layer))

        def detached(value: Any) -> Any:
            """An attribute through which the live model cannot be written."""
            if isinstance(value, nn.Module):
                return self._copy(value, made)
            if isinstance(value, Tensor):
                return to_meta_tensor(value)
            if type(value) in (list, tuple, set):
                return type(value)(map(detached, value))
            if isinstance(value, dict):
                other = copy.copy(value)
                other.update({key: detached(member) for key, member in value.items()})
                return other
            return _rebound(value, layer, twin)

        state = detached(vars(layer))
        state.pop("load_weights", None)  # a wrapper around the live model's
        if "lora_base_layer_prefix" in state:  # it would rename the tensors that experts take
            state["lora_base_layer_prefix"] = ""
        before = get_layerwise_info(layer).restore_metadata
        for kind, recorded in zip(("_parameters", "_buffers"), before, strict=True):
            live = state[kind]
            kept = {key: it for key, it in live.items() if key in SKIP_TENSORS or not recorded}
            state[kind] = {
                key: None if it is None else self._noting(layer, twin, key, it)
                for key, it in (kept | recorded).items()
            }
            for key in state[kind]:
                state.pop(key, None)  # post-processing may have left a plain attribute there
        vars(twin).update(state)
        return twin

    def _noting(self, layer: nn.Module, twin: nn.Module, attr: str, tensor: Tensor) -> Tensor:
        loader: Any = getattr(tensor, "weight_loader", default_weight_loader)
        while getattr(loader, "__name__", "") == "online_process_loader":  # a layerwise reload's
            loader = loader.__wrapped__
        loader = _rebound(loader, layer, twin)
        parameter = to_meta_tensor(tensor)

        @functools.wraps(loader)
        def note(param: Tensor, loaded_weight: Tensor, *args: Any, **kwargs: Any) -> bool:
            place = Place(layer, attr, parameter, loaded_weight, loader, args, kwargs)
            by_expert = isinstance(layer, RoutedExperts) and not place.is_stack
            is_here = not by_expert or place.expert()[2] != -1
            if is_here:
                self._places.append(place)
            return is_here

        parameter.weight_loader = note
        return parameter


def _rebound(value: Any, layer: nn.Module, twin: nn.Module) -> Any:
    bound = isinstance(value, MethodType) and (
        value.__self__ is layer or value.__self__ is layer_ref_sentinel
    )
    return MethodType(value.__func__, twin) if bound else value
