# ruff: noqa: SLF001  (a reload swaps a module's buffers behind torch's back, and so must this)
"""vLLM's reload of a worker's weights, and what it would get wrong by itself."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info

from qexport.worker.vllm import releases
from qexport.worker.vllm.addresses import Addresses


class Reload:
    """A direct reload writes in place. A layerwise one builds each layer anew and copies it."""

    def __init__(self, model: nn.Module, vllm_config: Any, device: torch.device) -> None:
        self._model, self._config, self._device = model, vllm_config.model_config, device
        self._addresses = Addresses(model)
        self._constants = [
            (layer, name)
            for layer in model.modules()
            for name in layer._non_persistent_buffers_set
            if releases.OVERWRITES_CONSTANTS
        ]
        quantization = getattr(self._config.hf_config, "quantization_config", None) or {}
        dummy = vllm_config.load_config.load_format == "dummy"
        self._lacks_kv_scales = dummy and not quantization.get("kv_cache_scheme")
        self._reset_kv_scales()

    def start(self) -> None:
        if releases.reloads_directly(self._model):
            releases.start_reload(self._model, self._device)
            return
        self._addresses.note()
        constants = [(layer, name, layer._buffers.get(name)) for layer, name in self._constants]
        releases.start_reload(self._model, self._device)
        for layer, name, buffer in constants:
            if name in layer._buffers:
                layer._buffers[name] = buffer
        for layer in self._model.modules():
            if (info := get_layerwise_info(layer)).can_load():
                # What a failed update left would count as this one's, and end the layer early.
                info.loaded_weights.clear()
                # Not taken off the total, which vLLM from 0.25 counts again at every tensor.
                info.load_numel = _missing_elements(layer)

    def load(self, tensors: list[tuple[str, Tensor]]) -> None:
        if not releases.reloads_directly(self._model):
            # They are kept until their layer is whole, past the bucket's life.
            tensors = [(name, tensor.clone()) for name, tensor in tensors]
        self._model.load_weights(tensors)  # type: ignore[operator]

    def finish(self) -> None:
        if not releases.reloads_directly(self._model):
            for info in map(get_layerwise_info, self._model.modules()):
                # A positive count is what tells vLLM that a layer got tensors.
                info.load_numel = max(info.load_numel, 1) if info.loaded_weights else 0
        releases.finish_reload(self._model, self._config, self._device)
        self._reset_kv_scales()
        self._addresses.restore()

    @torch.inference_mode()
    def _reset_kv_scales(self) -> None:
        """Dummy weights have random ones, and FlashInfer applies them even to a bf16 cache.

        A deep sleep then discards those that are parameters. They are set in place: vLLM's own
        function makes new tensors, which it could not write to outside inference mode.
        """
        if not self._lacks_kv_scales:
            return
        for layer in self._model.modules():
            if hasattr(layer, "_k_scale_float"):
                for name in ("_q_scale", "_k_scale", "_v_scale", "_prob_scale"):
                    getattr(layer, name).fill_(1.0)
                    setattr(layer, f"{name}_float", 1.0)
                    if hasattr(layer, f"{name}_cpu"):
                        getattr(layer, f"{name}_cpu").fill_(1.0)


def _missing_elements(layer: nn.Module) -> int:
    """Elements that vLLM waits for in a layer of INT4 experts, less those that it gets.

    With too few, it would hold every layer's tensors, unsharded, until the end of the update. With
    too many, it could build a layer before its last scales have come.
    """
    sizes = {name: each.numel() for name, each in layer.named_parameters(recurse=False)}
    if "w13_weight_shape" not in sizes:
        return 0
    never_sent = sum(size for name, size in sizes.items() if "g_idx" in name)
    # Gate and up each have a shape, and vLLM has room for one. Some experts have no gate.
    gated = layer.moe_config.is_act_and_mul  # type: ignore[union-attr]
    return never_sent - (sizes["w13_weight_shape"] if gated else 0)
