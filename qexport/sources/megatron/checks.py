"""Warns of layers that ModelOpt silently skips, and of weights that Megatron has not gathered."""

import importlib
import sys
import warnings
from collections.abc import Iterable
from typing import Any

from modelopt.torch.opt import ModeloptStateManager
from torch import nn

from qexport.compat.torch import own_modules, own_parameters
from qexport.sources.megatron.chunks import chunk_modules, is_quantizers

PLUGIN = "modelopt.torch.quantization.plugins.megatron"


def plugin_failure() -> str | None:
    """Why ModelOpt could not load its support for Megatron's layers, if it could not."""
    if sys.modules.get(PLUGIN) is not None:
        return None
    try:
        importlib.import_module(PLUGIN)
    except Exception as error:  # noqa: BLE001 - ModelOpt swallows whatever the import raises
        return (
            f"ModelOpt's Megatron plugin failed to load ({type(error).__name__}: {error}), so it"
            " quantizes none of Megatron's linear layers. It needs Transformer Engine, and a"
            " megatron-core release that it supports."
        )
    return None


def warn_if_unconverted(chunks: Iterable[Any]) -> None:
    """A recipe leaves a layer alone by disabling its quantizer. These layers have none at all."""
    converted = [chunk for chunk in chunks if _was_converted(chunk)]
    missed = [
        item
        for chunk in converted
        for item in chunk_modules(chunk)
        if _is_linear(item.path, item.module) and "weight_quantizer" not in own_modules(item.module)
    ]
    if not missed:
        return
    kinds = sorted({type(item.module).__name__ for item in missed})
    shown = ", ".join(item.path for item in missed[:3])
    more = f" and {len(missed) - 3} more" if len(missed) > 3 else ""
    cause = plugin_failure() or (
        f"It has no quantized form of {' or '.join(kinds)}. For experts, use TEGroupedMLP or"
        " SequentialMLP."
    )
    warnings.warn(
        f"ModelOpt put no quantizer on {shown}{more}, so they train and export unquantized."
        f" {cause}",
        stacklevel=2,
    )


def warn_if_gathering(wrapped: Iterable[Any]) -> None:
    """With `overlap_param_gather`, a step's new weights arrive during the next forward pass."""
    for chunk in wrapped:
        if not getattr(getattr(chunk, "ddp_config", None), "overlap_param_gather", False):
            continue
        groups = [*chunk.bucket_groups, *chunk.expert_parallel_bucket_groups]
        if any(not it.param_gather_dispatched or it.param_gather_handle for it in groups):
            warnings.warn(
                "Megatron has not gathered the weights since its last optimizer step"
                " (overlap_param_gather), so the export may hold old ones. Call"
                " start_param_sync(force_sync=True) on each chunk before exporting.",
                stacklevel=2,
            )
            return


def _was_converted(chunk: nn.Module) -> bool:
    return ModeloptStateManager.is_converted(chunk) or any(map(is_quantizers, chunk.modules()))


def _is_linear(path: str, module: nn.Module) -> bool:
    leaf = path.rpartition(".")[2]
    stacked = leaf == "experts" and "weight1" in own_parameters(module)
    return stacked or (leaf.startswith("linear_") and bool(own_parameters(module)))
