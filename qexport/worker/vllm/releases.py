"""What differs inside vLLM between 0.24 and 0.35."""

import contextlib
import inspect
from typing import Any

import torch
import vllm
from torch import nn
from vllm.distributed.weight_transfer.base import WeightTransferEngine
from vllm.model_executor.layers import attention
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.model_loader import reload
from vllm.model_executor.model_loader.reload.types import LayerReloadingInfo
from vllm.utils import nccl
from vllm.v1.worker.worker_base import WorkerBase

VERSION: str = vllm.__version__

WORKER_CALLS_BACKEND = hasattr(WeightTransferEngine, "start_weight_update")
"""From 0.25, a worker leaves the start and the finish of an update to its backend."""

OVERWRITES_CONSTANTS = "kernel_non_persistent_buffers" not in LayerReloadingInfo.__annotations__
"""Up to 0.25, a layerwise reload copies uninitialized memory over buffers that no file holds."""

unpinned_nccl_env = getattr(nccl, "unpinned_nccl_env", contextlib.nullcontext)
"""From 0.32, vLLM pins NCCL settings that a trainer does not have."""

# The first release that serves each of ModelOpt's algorithms: alone, and mixed with others.
_FIRST_TO_SERVE = {
    "MXFP8": ((0, 25), (0, 25)),
    "FP8_PB_WO": ((0, 24), (0, 29)),
    "FP8_PER_CHANNEL_PER_TOKEN": ((0, 24), (0, 30)),
}


def why_too_old(quantization_config: dict[str, Any] | None) -> str | None:
    """Why this vLLM cannot serve a checkpoint with that config, though a later one can."""
    config, release = quantization_config or {}, vllm.__version_tuple__[:2]
    if config.get("quant_method") != "modelopt" or release < (0, 24):  # built from a branch
        return None
    mixed = config.get("quantized_layers")
    names = {each.get("quant_algo") for each in (mixed.values() if mixed else [config])}
    needs = ((first[bool(mixed)], name) for name, first in _FIRST_TO_SERVE.items() if name in names)
    first, name = max(needs, default=(release, None))
    if first <= release:
        return None
    where = "beside other formats in the modelopt layout" if mixed else "in the modelopt layout"
    return (
        f"vLLM {VERSION} cannot serve {name} {where}."
        f' Use vLLM {first[0]}.{first[1]} or later, or layout="compressed-tensors".'
    )


def calling_worker() -> Any:
    """0.24 gives a backend neither its config nor its device. The worker that makes it has both."""
    callers = (each.frame.f_locals.get("self") for each in inspect.stack(context=0))
    return next(each for each in callers if isinstance(each, WorkerBase))


def config_as_built(model: nn.Module, model_config: Any) -> dict[str, Any]:
    """The Transformers config of a model that is not being reloaded.

    vLLM 0.35 unties the config of a checkpoint that holds a copy of its tied head, as Qwen3-0.6B
    does. It then finds the two equal, and ties the model again but not the config.
    """
    config: dict[str, Any] = model_config.hf_config.to_dict()
    if getattr(model_config, "word_embeddings_untied_by_checkpoint", False):
        tables = (it for it in model.modules() if isinstance(it, VocabParallelEmbedding))
        weights = [id(it.weight) for it in tables if hasattr(it, "weight")]
        for section in (config, config.get("text_config") or {}):
            section["tie_word_embeddings"] = len(set(weights)) < len(weights)
    return config


def reloads_directly(model: nn.Module) -> bool:
    """From 0.34, weights may be loaded in place. Otherwise each layer is built anew and copied."""
    direct = getattr(reload, "direct", None)
    if direct is None:
        return False
    if hasattr(direct, "reloads_directly"):
        return bool(direct.reloads_directly(model))
    return bool(direct.direct_reload_enabled())


def reload_layerwise(model: nn.Module) -> None:
    """From now on. vLLM 0.35 reloads directly the models whose first layout it has recorded."""
    vars(model).pop("_ckpt_param_names", None)


def why_no_reload(model: nn.Module) -> str | None:
    """Why this vLLM serves the model's format but would be wrong after an update."""
    if reloads_directly(model):
        return None
    for name, layer in model.named_modules():
        kernel = getattr(getattr(layer, "scheme", None), "kernel", None)
        # oneDNN would keep the address of scales that a layerwise reload then frees.
        if hasattr(kernel, "dnnl_handler"):
            return (
                f"vLLM {VERSION} reloads this model layer by layer, which its INT8 kernel for CPUs"
                f" does not survive ({name}). Use vLLM 0.35 or later with its default reload mode,"
                ' or layout="folded".'
            )
    return None


def start_reload(model: nn.Module, device: torch.device) -> None:
    with torch.device(device):
        getattr(reload, "start_reload", reload.initialize_layerwise_reload)(model)


def finish_reload(model: nn.Module, model_config: Any, device: torch.device) -> None:
    if hasattr(reload, "finish_reload"):
        reload.finish_reload(model, model_config, device)
        return
    with torch.device(device):
        reload.finalize_layerwise_reload(model, model_config)


def renamer(model: nn.Module) -> Any:
    """What maps a checkpoint's names to the model's own prefixes, and fuses none. Or `None`."""
    mapper = getattr(model, "hf_to_vllm_mapper", None)
    for method in ("get_rename_mapper", "get_unstacked_mapper"):  # from 0.29, and from 0.25
        if hasattr(mapper, method):
            return getattr(mapper, method)()
    return mapper


def renamed(model: nn.Module, name: str) -> str | None:
    """A checkpoint's tensor under the model's own prefixes, but not fused with others."""
    mapper = renamer(model)
    return name if mapper is None else next(iter(mapper.apply_list([name])), None)


def is_built_last(layer: nn.Module) -> bool:
    """Whether a layerwise reload leaves this layer to its finish, as it does attention."""
    if hasattr(attention, "is_deferred_attention_layer"):
        return bool(attention.is_deferred_attention_layer(layer))
    return isinstance(layer, attention.Attention | attention.MLAAttention)
