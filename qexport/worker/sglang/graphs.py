"""Captures CUDA graphs again when a reload changes numbers that they hold as constants."""

from typing import Any

from sglang.srt.runtime_context import attention_backends, get_exec

from qexport.worker.sglang.reload import ModelReload

# Other backends pass the KV cache's scales to their kernels as Python floats.
_READ_SCALES_FROM_TENSORS = {"fa3", "fa4"}


def kv_scales(reload: ModelReload) -> list[float | None]:
    keys = ("k_scale_float", "v_scale_float")
    return [getattr(module, key, None) for module in reload.layers for key in keys]


def recapture(runner: Any) -> None:
    """For new KV scales. `runner` is SGLang's `ModelRunner`."""
    if set(attention_backends()) <= _READ_SCALES_FROM_TENSORS:
        return
    if getattr(runner, "decode_cuda_graph_captured", False):
        runner.recapture_decode_cuda_graph()
    # Its other kinds of prefill graph leave attention out.
    if get_exec().graph.cuda_graph_config.prefill.backend == "full":
        runner.init_prefill_cuda_graph()
