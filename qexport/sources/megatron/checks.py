"""Finds the layers that ModelOpt silently skips, and the heads that no engine has."""

import importlib
import sys
import warnings
from collections.abc import Iterable
from typing import Any

from modelopt.torch.opt import ModeloptStateManager
from torch import nn

from qexport.compat.torch import own_modules, own_parameters
from qexport.errors import UnsupportedError
from qexport.sources.megatron.chunks import chunk_modules, is_quantizers, language_model
from qexport.sources.walk import enabled_quantizers

PLUGIN = "modelopt.torch.quantization.plugins.megatron"

_FUSED_MLPS = ("TEFusedMLP", "FusedSharedExpertMLP")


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


def require_language_head(chunks: Iterable[Any]) -> None:
    for text in map(language_model, chunks):
        head = own_modules(text).get("output_layer")
        if head is not None and not any(
            "ColumnParallel" in it.__name__ for it in type(head).__mro__
        ):
            raise UnsupportedError(
                f"The model's output_layer is a {type(head).__name__}, as in a critic or a reward"
                " model, so it gives no token's logits and an engine cannot sample from it. Export"
                " the policy. quantize and recalibrate take a critic, which needs no export."
            )


def fused_past_quantizers(chunks: Iterable[Any]) -> str | None:
    """A quantized MLP whose weights Transformer Engine's operation fuser takes from its layers."""
    for item in (item for chunk in chunks for item in chunk_modules(chunk)):
        fused = any(kind.__name__.startswith(_FUSED_MLPS) for kind in type(item.module).__mro__)
        if (fused or vars(item.module).get("_with_fused_impl")) and enabled_quantizers(item.module):
            return item.name
    return None


def fuser_error(name: str) -> UnsupportedError:
    return UnsupportedError(
        f"{name} runs in Transformer Engine's operation fuser, which never calls its quantizers."
        " Build the model without use_te_op_fuser, use_transformer_engine_op_fuser and"
        " use_grouped_gemm_for_shared_expert."
    )


def _was_converted(chunk: nn.Module) -> bool:
    return ModeloptStateManager.is_converted(chunk) or any(map(is_quantizers, chunk.modules()))


def _is_linear(path: str, module: nn.Module) -> bool:
    leaf = path.rpartition(".")[2]
    stacked = leaf == "experts" and "weight1" in own_parameters(module)
    return stacked or (leaf.startswith("linear_") and bool(own_parameters(module)))
