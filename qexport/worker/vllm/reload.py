# ruff: noqa: SLF001  (a reload swaps a module's buffers behind torch's back, and so must this)
"""vLLM's reload of a worker's weights, and what it would get wrong by itself."""

import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.model_loader.reload import layerwise
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info
from vllm.model_executor.model_loader.reload.meta import materialize_meta_tensor

from qexport.worker.vllm import releases
from qexport.worker.vllm.addresses import CapturedAddresses
from qexport.worker.vllm.dry_run import Destinations

_MISCOUNTED = ("w13_input_scale", "w13_weight_shape")
"""Gate and up each have one, and vLLM has room for one of the two."""


class Reload:
    """A direct reload writes in place. A layerwise one builds each layer anew and copies it.

    vLLM builds a layer once it has counted enough elements. For experts it counts some twice, and
    drops the tensors that come too late; or it waits for some that never come, and holds every
    layer's tensors until the end. So a layer is built here, once the plan has no more for it.
    """

    def __init__(self, model: nn.Module, model_config: Any, device: torch.device) -> None:
        self._model, self._config, self._device = model, model_config, device
        self._addresses = CapturedAddresses(model)
        self._constants = [
            (layer, name)
            for layer in model.modules()
            for name in layer._non_persistent_buffers_set
            if releases.OVERWRITES_CONSTANTS
        ]
        self._destinations = Destinations()
        self._awaited: dict[nn.Module, int] = {}

    def expect(self, destinations: Destinations) -> None:
        """Where the tensors of the next updates go."""
        self._destinations = destinations

    def start(self) -> None:
        if releases.reloads_directly(self._model):
            releases.start_reload(self._model, self._device)
        else:
            self._start_layerwise()
        for layer in self._model.modules():
            if "w13_input_scale" in layer._parameters:
                self._reset_input_scales(layer)

    def load(self, tensors: list[tuple[str, Tensor]], layers: Mapping[Any, int]) -> None:
        """`layers`: how many of the tensors each takes. vLLM keeps them until it is whole."""
        self._model.load_weights(tensors)  # type: ignore[operator]
        for layer, count in layers.items():
            self._awaited[layer] -= count
            if not self._awaited[layer]:
                _build(layer)

    def finish(self) -> None:
        if not releases.reloads_directly(self._model):
            for info in map(get_layerwise_info, self._model.modules()):
                # A positive count is what tells vLLM that a layer got tensors.
                info.load_numel = max(info.load_numel, 1) if info.loaded_weights else 0
        releases.finish_reload(self._model, self._config, self._device)
        self._addresses.restore()

    def _start_layerwise(self) -> None:
        self._addresses.note()
        constants = [(layer, name, layer._buffers.get(name)) for layer, name in self._constants]
        releases.start_reload(self._model, self._device)
        for layer, name, buffer in constants:
            if name in layer._buffers:
                layer._buffers[name] = buffer
        self._awaited = {layer: len(names) for layer, names in self._destinations.layers.items()}
        for layer in self._model.modules():
            if (info := get_layerwise_info(layer)).can_load():
                # What a failed update left would count as this one's, and end the layer early.
                info.loaded_weights.clear()
                # Where the model did not tell, such experts wait for the finish.
                miscounted = any(layer._parameters.get(it) is not None for it in _MISCOUNTED)
                info.load_numel = -sys.maxsize if layer in self._awaited or miscounted else 0

    @torch.no_grad()
    def _reset_input_scales(self, layer: nn.Module) -> None:
        """The loader of compressed-tensors' experts reads them, and raises unless they are 1."""
        if "CompressedTensors" in type(layer.quant_method).__name__:
            for name in ("w13_input_scale", "w2_input_scale"):
                if (scales := layer._parameters.get(name)) is not None:
                    if scales.is_meta:
                        with self._device:
                            scales = layer._parameters[name] = materialize_meta_tensor(scales)
                    scales.data.fill_(1.0)


def _build(layer: nn.Module) -> None:
    info = get_layerwise_info(layer)
    # vLLM finishes attention last, from the layers around it.
    if info.can_load() and info.loaded_weights and not releases.is_built_last(layer):
        layerwise._layerwise_process(layer, info)
        layerwise.LOADING_LAYERS.discard(layer)
