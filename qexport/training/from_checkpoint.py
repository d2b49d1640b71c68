"""Sets a model's quantizers up with the formats and scales of a quantized checkpoint."""

import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from modelopt.torch.quantization.config import QuantizerAttributeConfig
from torch import Tensor, nn
from transformers import PreTrainedModel

from qexport.compat.modelopt_modes import apply_quantize
from qexport.errors import InputError, UnsupportedError
from qexport.formats import FORMATS, Scheme, StoredScheme
from qexport.formats.dtypes import COMPUTE_DTYPES
from qexport.layouts.base import FP8_TENSOR
from qexport.sources import quantizers
from qexport.sources.quantizers import Quantizer
from qexport.sources.transformers.names import CheckpointTensor, checkpoint_tensors, module_renames
from qexport.sources.walk import Param, QuantizerRef, join, walk
from qexport.sources.wrappers import unwrap
from qexport.training.loaders.recipes import Recipe
from qexport.wire.draft import is_draft
from qexport.wire.quantized import QuantizedCheckpoint, ReleasedLayer

_NUMBER = re.compile(r"\d+")
_CACHE = ("k_bmm_quantizer", "v_bmm_quantizer")


class _Rows(NamedTuple):
    """A layer of the checkpoint, which begins at row `first` of what a quantizer sees."""

    first: int
    layer: ReleasedLayer


def insert(model: nn.Module, recipe: Recipe, with_values: bool) -> None:
    """Have ModelOpt convert the model, and set its quantizers up. Scales are left on the host.

    Args:
        with_values: Without, the block scales are meta tensors, and are not read.
    """
    checkpoint, inner = recipe.checkpoint, unwrap(model)
    assert checkpoint is not None
    if not isinstance(inner, PreTrainedModel):
        raise UnsupportedError(
            f"{checkpoint.name}: a checkpoint's scales can be given to a Transformers model only,"
            f" not to a {type(inner).__name__}. Quantize it with a recipe, and export with like=."
        )
    packed = any(each.dtype not in COMPUTE_DTYPES for each in inner.parameters())
    if packed or getattr(inner, "hf_quantizer", None) is not None:
        raise InputError(
            "The model still has the packed weights or the quantized layers of its checkpoint. Load"
            f" it dequantized, as qexport.load_dequantized({checkpoint.name!r}) does."
        )
    apply_quantize(model, recipe.config, lambda: _choose(model, inner, checkpoint, with_values))


def _choose(
    model: nn.Module, inner: nn.Module, checkpoint: QuantizedCheckpoint, with_values: bool
) -> None:
    stages: list[Quantizer] = list(filter(quantizers.is_stage, model.modules()))
    for stage in stages:
        stage.disable()
    items = list(walk(model))
    params = [item for item in items if isinstance(item, Param)]
    known = checkpoint.weight_names()
    saved = checkpoint_tensors(inner, params, known=known)
    tied = getattr(inner, "all_tied_weights_keys", None) or {}
    weights: dict[Quantizer, list[_Rows]] = defaultdict(list)
    rows_of: dict[Quantizer, tuple[int, str]] = {}
    activations: dict[Quantizer, list[str]] = defaultdict(list)
    for tensor in saved:
        param = tensor.params[0]
        if tensor.name not in known and param.weight_refs and param.name not in tied:
            raise _other_model(checkpoint, f"it has no {tensor.name}")
        if (layer := checkpoint.layers.get(tensor.name)) is None:
            continue
        quantizer, first, total = _place(checkpoint, tensor, layer)
        for each in (quantizer, *_of_base_layer(param, "weight_quantizer")):
            weights[each].append(_Rows(first, layer))
            rows_of[each] = total, param.name
        if (inputs := layer.method.inputs) is not None:
            assert param.input_ref is not None
            for each in (param.input_ref.quantizer, *_of_base_layer(param, "input_quantizer")):
                if each not in activations:
                    _configure(each, inputs)
                activations[each].append(f"{layer.module}.input_quantizer")

    _require_no_more_layers(checkpoint, {tensor.name for tensor in saved})
    read = checkpoint.scale_reader()
    for quantizer, pieces in weights.items():
        pieces.sort(key=lambda piece: piece.first)
        _require_whole(checkpoint, pieces, *rows_of[quantizer])
        _set_weight(checkpoint, quantizer, pieces, read, with_values)
    renames = module_renames(saved)
    for ref in items if checkpoint.has_kv_cache else ():
        if isinstance(ref, QuantizerRef) and ref.path in _CACHE:
            name = join(renames.get(ref.module_name, ref.module_name), ref.path)
            if name in checkpoint.kv_scales:
                _configure(ref.quantizer, FP8_TENSOR)
                activations[ref.quantizer].append(name)
            elif not checkpoint.kv_scales:  # engines then take 1
                _configure(ref.quantizer, FP8_TENSOR, use_constant_amax=True)
    amax = checkpoint.activation_amax()
    for quantizer, names in activations.items():
        if found := [amax[name] for name in names if name in amax]:
            # Experts have one quantizer for their inputs, and engines too take the largest scale.
            quantizer.amax = torch.stack(found).max()


def _require_no_more_layers(checkpoint: QuantizedCheckpoint, held: set[str]) -> None:
    """A trainer may lack a tower or an MTP head, but no layer or expert of a kind that it has."""
    kinds = {_NUMBER.sub("", name) for name in held}
    for name in sorted(checkpoint.layers.keys() - held):
        if _NUMBER.sub("", name) in kinds and not is_draft(checkpoint.config, name):
            raise _other_model(checkpoint, f"the model has no {name}")


def _of_base_layer(param: Param, name: str) -> list[Quantizer]:
    """Under a LoRA layer, the quantizer that runs when the adapters are off."""
    found = getattr(param.module, name, None) if param.adapted_first else None
    return [] if found is None else [found]


def _place(
    checkpoint: QuantizedCheckpoint, tensor: CheckpointTensor, layer: ReleasedLayer
) -> tuple[Quantizer, int, int]:
    """A tensor's quantizer, its first row in the matrix which that sees, and that matrix's rows."""
    param, span = tensor.params[0], tensor.span
    if span is None or not param.weight_refs or len(tensor.params) > 1:
        raise UnsupportedError(
            f"{checkpoint.name} packs {tensor.name}, and ModelOpt has no quantizer for just those"
            f" rows of {param.name}. Quantize this model with a recipe."
        )
    seen = param.layer(span.expert or 0) if param.stacked else param.layer()
    *experts, rows, cols = seen.shape
    rows, cols = (cols, rows) if seen.transposed else (rows, cols)
    total = rows * (experts[0] if experts else 1)
    shape = (total, cols) if len(tensor.shape) == 3 else tensor.shape
    if shape != layer.shape:
        cause = f"{tensor.name} is {list(layer.shape)} there, and {list(shape)} in the model"
        raise _other_model(checkpoint, cause)
    first = span.first + (rows * (span.expert or 0) if experts else 0)
    return seen.weight_quantizer, first, total


def _require_whole(
    checkpoint: QuantizedCheckpoint, pieces: list[_Rows], rows: int, origin: str
) -> None:
    """One quantizer has one format, and one grid of blocks."""
    leader = pieces[0].layer
    height = leader.method.weight.block[0] or 1
    alike = all(it.layer.method == leader.method and it.first % height == 0 for it in pieces)
    if not alike or sum(it.layer.shape[0] for it in pieces) != rows:
        raise UnsupportedError(
            f"{checkpoint.name}: the model has one quantizer for {origin}, and the checkpoint's"
            f" layers in it, such as {leader.module}, differ in format or end inside a block."
            " Quantize this model with a recipe."
        )


def _set_weight(
    checkpoint: QuantizedCheckpoint,
    quantizer: Quantizer,
    pieces: list[_Rows],
    read: Callable[[str], Tensor],
    with_values: bool,
) -> None:
    layers = [piece.layer for piece in pieces]
    scheme = layers[0].method.weight
    whole = "scales" if scheme.granularity == "tensor" else "global_scale"
    runs = [(0, 1.0)]
    if whole in layers[0].tensors:
        runs = [(it.first, float(read(it.layer.tensors[whole]))) for it in pieces]
        runs = [run for index, run in enumerate(runs) if not index or run[1] != runs[index - 1][1]]
    grids = [scheme.grid(*layer.shape) for layer in layers]
    if scheme.granularity == "tensor":
        scales = torch.ones((1, 1), dtype=torch.float32, device="cpu")
    elif with_values:
        found = (read(it.tensors["scales"]) for it in layers)
        scales = torch.cat([it.reshape(grid) for it, grid in zip(found, grids, strict=True)])
    else:
        shape = sum(down for down, _ in grids), grids[0][1]
        scales = torch.empty(shape, dtype=torch.float32, device="meta")
    inverted = layers[0].tensors.get("global_scale", "").endswith("weight_global_scale")
    if whole == "global_scale" and not all(scale for _, scale in runs):
        raise InputError(f"{checkpoint.name} is damaged: {layers[0].module} has a scale of 0.")
    _configure(quantizer, scheme)
    stored = StoredScheme(scheme.format, scheme.block, tensor_scales=tuple(runs), inverted=inverted)
    quantizers.set_stored_scales(quantizer, stored, scales)


def _configure(quantizer: Quantizer, scheme: Scheme, **more: Any) -> None:
    """Switch it on, with the settings that a recipe for the scheme has."""
    number, (height, width) = FORMATS[scheme.format], scheme.block
    config: dict[str, Any] = {"num_bits": number.num_bits, "enable": True, **more}
    if number.scale_bits is not None:
        config["block_sizes"] = {-1: width, "type": "dynamic", "scale_bits": number.scale_bits}
    elif scheme.dynamic:
        config |= {"type": "dynamic", "block_sizes": {-1: width or None} if height else None}
    elif scheme.granularity == "row":
        config["axis"] = 0
    elif scheme.granularity != "tensor":
        config["block_sizes"] = {-1: width, -2: height} if height > 1 else {-1: width}
    if number.scale_fmt is not None:
        extra = {quantizers.SCALE_FMT: number.scale_fmt}
        config |= {"backend": quantizers.BACKEND, "backend_extra_args": extra}
    quantizer.set_from_attribute_config(QuantizerAttributeConfig(**config))


def _other_model(checkpoint: QuantizedCheckpoint, cause: str) -> InputError:
    return InputError(
        f"{checkpoint.name} is a checkpoint of another model: {cause}. Give the quantized release"
        " of this very model, or a recipe."
    )
