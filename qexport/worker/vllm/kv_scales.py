# ruff: noqa: SLF001  (vLLM's attention layers keep their scales in private attributes)
"""The scales of the KV cache, which attention backends copy and CUDA graphs capture."""

from typing import Any

import torch
from torch import nn

from qexport.errors import UnsupportedError
from qexport.wire.layers import check_kv_cache, has_kv_scales
from qexport.wire.plan import Plan
from qexport.worker.vllm import mismatches

# Backends that pass the scales to their kernels as numbers, and where they keep their products.
_CACHED = {
    "FlashInfer": ("bmm1_scale", "bmm2_scale", "o_sf_scale"),
    "Tokenspeed": ("softmax_scale", "output_scale"),
}
_CAPTURED = "vLLM's CUDA graphs hold the scales with which {} reads the KV cache"


class KvScales:
    """Make it before CUDA graphs are captured, and call `refresh` after each reload."""

    def __init__(self, model: nn.Module, vllm_config: Any) -> None:
        self._config = vllm_config
        self._layers: list[Any] = [it for it in model.modules() if hasattr(it, "_k_scale_float")]
        quantization = getattr(vllm_config.model_config.hf_config, "quantization_config", None)
        self._dummy = vllm_config.load_config.load_format == "dummy"
        self._are_sent = bool((quantization or {}).get("kv_cache_scheme"))
        self._reset_dummies()
        self._at_start = {layer: _numbers(layer) for layer in self._layers}

    def check(self, plan: Plan) -> tuple[list[str], list[str]]:
        """Returns how the engine's activations differ from the trainer's, and notes."""
        dtypes = dict.fromkeys(map(_cache_dtype, self._layers))
        if not has_kv_scales(plan):
            quantized = [it for it in dtypes if it not in mismatches.PLAIN_CACHES]
            return [mismatches.other_kv_cache(it) for it in quantized], []
        for dtype in dtypes:
            check_kv_cache(plan, dtype)
        notes = []
        if any(getattr(layer, "query_quant", None) for layer in self._layers):
            notes.append("With an FP8 KV cache, vLLM's attention rounds the queries to FP8 too.")
        for layer in self._in_graphs()[:1]:
            captured = _CAPTURED.format(_backend(layer))
            if self._dummy:
                raise UnsupportedError(
                    f"{captured}, and they are dummy weights'. {mismatches.NO_FULL_GRAPHS}"
                )
            if getattr(layer, "_o_scale_float", None) is not None:
                raise UnsupportedError(
                    f"{captured} and quantizes its output. {mismatches.NO_FULL_GRAPHS}"
                )
            notes.append(
                f"{captured}, so an update that changes them will be refused."
                f" {mismatches.NO_FULL_GRAPHS}"
            )
        return [], notes

    def expect(self, plan: Plan) -> None:
        self._are_sent = has_kv_scales(plan)

    def refresh(self) -> None:
        self._reset_dummies()
        for layer in self._in_graphs():
            if _numbers(layer) != self._at_start[layer]:
                raise UnsupportedError(
                    f"{_CAPTURED.format(_backend(layer))}, and this update changes those"
                    f" of {layer.layer_name}. {mismatches.NO_FULL_GRAPHS} Until then, only an"
                    " update with the first scales resumes it."
                )
        for layer in self._layers:
            cached = _cached(layer)
            if cached:  # the next forward pass works them out again
                vars(layer.impl).update(dict.fromkeys(cached))
                layer._o_scale_float = None

    def _in_graphs(self) -> list[Any]:
        """The layers whose scales a graph has captured by value. Piecewise ones leave them out."""
        if not self._config.compilation_config.cudagraph_mode.has_full_cudagraphs():
            return []
        quantized = (it for it in self._layers if _cache_dtype(it).startswith("fp8"))
        return [it for it in quantized if _backend(it).startswith(tuple(_CACHED))]

    @torch.inference_mode()
    def _reset_dummies(self) -> None:
        """Dummy weights have random scales, and FlashInfer applies them even to a bf16 cache.

        A deep sleep then discards those that are parameters. They are set in place: vLLM's own
        function makes new tensors, which it could not write to outside inference mode.
        """
        if self._are_sent or not self._dummy:
            return
        for layer in self._layers:
            for name in ("_q_scale", "_k_scale", "_v_scale", "_prob_scale"):
                getattr(layer, name).fill_(1.0)
                setattr(layer, f"{name}_float", 1.0)
                if hasattr(layer, f"{name}_cpu"):
                    getattr(layer, f"{name}_cpu").fill_(1.0)


def _numbers(layer: Any) -> tuple[float, ...]:
    return layer._q_scale_float, layer._k_scale_float, layer._v_scale_float


def _cache_dtype(layer: Any) -> str:
    return str(getattr(layer, "kv_cache_dtype", "auto"))


def _backend(layer: Any) -> str:
    return type(getattr(layer, "impl", None)).__name__


def _cached(layer: Any) -> list[str]:
    names = (it for key, it in _CACHED.items() if _backend(layer).startswith(key))
    return [name for name in next(names, ()) if hasattr(layer.impl, name)]
