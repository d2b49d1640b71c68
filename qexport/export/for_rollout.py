"""`export_for_rollout`: from its arguments to how a model is read and planned."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from qexport.arguments import DEFAULT_TIMEOUT, Flag, Timeout, check_choice, validated
from qexport.errors import InputError
from qexport.export.export import Export
from qexport.export.state import ExportState
from qexport.formats.dtypes import COMPUTE_DTYPES
from qexport.layouts import FOLDED, LAYOUTS
from qexport.planning.planner import bind_plan
from qexport.sources import read_source
from qexport.sources.source import ReadOptions, Source
from qexport.transport.group_ranks import ranks_of
from qexport.wire.quantized import QuantizedCheckpoint, open_checkpoint

if TYPE_CHECKING:
    from transformers import PretrainedConfig

    from qexport.training.loaders.recipes import RecipeLike
    from qexport.training.types import Calibration, Tokenizer


class _Default(str):
    """Tells an argument that was left out from the same text given."""


_DEFAULT_LAYOUT = _Default(FOLDED)


@validated
def export_for_rollout(
    model: nn.Module | Sequence[nn.Module],
    keep_attrs: Flag = True,
    *,
    layout: str = _DEFAULT_LAYOUT,
    like: "str | os.PathLike[str] | None" = None,
    recipe: "RecipeLike | None" = None,
    calibration: "Calibration | None" = None,
    tokenizer: "Tokenizer | None" = None,
    adapter_only: Flag = False,
    weight_attrs: Flag = True,
    hf_config: "PretrainedConfig | Mapping[str, Any] | str | os.PathLike[str] | None" = None,
    bridge: Any = None,
    dtype: torch.dtype | None = None,
    group: torch.distributed.ProcessGroup | None = None,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> Export:
    """Plan the export of a model's weights to an inference engine.

    Args:
        model: A Transformers or Megatron-Core model, wrapped or not, or a list of Megatron's
            virtual-pipeline chunks.
        keep_attrs: In the folded layout, send the quantizers' attributes so that the engine can
            quantize activations as the trainer does. Otherwise the export is a plain checkpoint.
        layout: `"folded"`, `"compressed-tensors"`, `"modelopt"`, `"fp8"` or `"mxfp4"`.
        like: A quantized checkpoint, as a folder or a name on the hub. The layout, names, dtypes
            and `quantization_config` are then its own. For a model without quantizers it is the
            `recipe` too.
        recipe: For a model without quantizers: anything that `quantize` takes. Each pass then
            quantizes the current weights on their way out, and the model stays as it is.
        calibration: With `recipe`, the data for a static amax of activations, as for `quantize`.
        tokenizer: With `recipe`, for texts in `calibration` and for `Export.save`. By default, the
            one saved beside the model.
        adapter_only: Export the LoRA adapter alone, for an engine that holds the base. The layout
            and the recipe are then those of `Export.base`.
        weight_attrs: With `keep_attrs`, also send the weight quantizers' amax, which the folded
            weights already reflect. ModelOpt's fake-quant vLLM server and NeMo RL's need False.
        hf_config: The Transformers config of a Megatron model, which must agree with it. By
            default the bridge's, or else the one that follows from the model.
        bridge: The Megatron-Bridge or mbridge object that names a Megatron model's tensors.
        dtype: What the engine computes in. By default, what the forward pass computes in.
        group: The process group of the ranks that hold this model. By default, all. Each
            of them makes this call, and every later one.
        timeout: The longest that a rank waits for the others, in seconds. `send` has its own.

    Raises:
        UnsupportedError: The layout cannot hold this model exactly.
    """
    check_choice("layout", layout, LAYOUTS)
    if dtype is not None and dtype not in COMPUTE_DTYPES:
        raise InputError(f"dtype must be one of {COMPUTE_DTYPES}, not {dtype!r}.")
    release, known, named = None, None, ""
    if like is not None:
        release = open_checkpoint(like)
        layout, dtype = _layout_and_dtype(release, layout, dtype)
        known, named = frozenset(release.weight_names()), f", like={release.folder.name!r}"
        recipe = _as_recipe(release, model) if recipe is None else recipe
    layout, ranks = str(layout), ranks_of(group)
    request = ReadOptions(
        absorb=layout == FOLDED and not keep_attrs,
        dtype=dtype,
        hf_config=hf_config,
        packs=layout != FOLDED,
        bridge=bridge,
        ranks=tuple(ranks.global_ranks),
        layout=layout,
        known=known,
    )
    reader = None
    if recipe is not None:
        from qexport.export.recipe import RecipeReader  # it loads ModelOpt

        reader = RecipeReader(model, request, recipe, calibration, tokenizer, group)
        named += f", recipe={reader.name!r}"
    elif calibration is not None or tokenizer is not None:
        raise InputError(
            "calibration= and tokenizer= are for recipe=. For a model that has quantizers, pass"
            " them to qexport.recalibrate."
        )
    read = reader or functools.partial(_read_and_watch, model, request)
    bind = functools.partial(
        bind_plan, layout=layout, keep_attrs=keep_attrs, weight_attrs=weight_attrs, like=release
    )
    options = f"{layout=}, {keep_attrs=}, {weight_attrs=}, {dtype=}{named}"

    def export(read: Callable[[], Source]) -> Export:
        return Export(ExportState(ranks, read, bind, options, timeout, reader))

    if adapter_only:
        from qexport.export.adapter import AdapterExport  # it loads Transformers

        return AdapterExport(model, request.dtype, ranks, timeout, read, export)
    return export(read)


def _as_recipe(like: QuantizedCheckpoint, model: object) -> str | None:
    from qexport.export.recipe import has_quantizers  # it loads ModelOpt

    if has_quantizers(model):
        return None
    # A folder may have the name of a shipped recipe.
    return os.path.join(".", like.name) if os.path.isdir(like.name) else like.name


def _layout_and_dtype(
    like: QuantizedCheckpoint, layout: str, dtype: torch.dtype | None
) -> tuple[str, torch.dtype | None]:
    if layout is not _DEFAULT_LAYOUT and layout != like.layout:
        raise InputError(
            f'layout="{layout}" contradicts like={like.name!r}, whose layout is "{like.layout}".'
            " Leave one of them out."
        )
    return like.layout, dtype or like.dtype


def _read_and_watch(model: object, options: ReadOptions) -> Source:
    """A model that ModelOpt quantized or restored has its activations observed from here on."""
    from qexport.sources import peaks

    source = read_source(model, options)
    for quantizer in source.activation_quantizers.values():
        peaks.watch_one(quantizer, source.device())
    return source
