"""The layout and the methods that a maker's `quantization_config` stands for."""

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from qexport.errors import InputError, UnsupportedError
from qexport.formats import WHOLE, Scheme
from qexport.formats.int4 import Int4
from qexport.layouts import PACKED, base
from qexport.layouts.base import Contents, Method
from qexport.layouts.declared import declares_kv_cache, layer_formats, transforms_activations
from qexport.layouts.modelopt import QUANT_CONFIG_FILE
from qexport.wire.quantized_files import read_json

SUPPORTED = (
    "qexport continues from FP8, symmetric INT8 and INT4, NVFP4, MXFP4 and MXFP8 checkpoints of"
    " the kinds that it exports. Load this one dequantized, and quantize it with a recipe."
)
FP8_CACHE = "FP8"

_INT4 = [Scheme(Int4.name, (1, size)) for size in (WHOLE, 16, 32, 64, 128, 256, 512, 1024)]
_STATIC = (
    base.FP8_TENSOR, base.FP8_ROW, base.FP8_BLOCK, base.UE8M0_BLOCK, base.INT8_TENSOR,
    base.INT8_ROW, base.NVFP4, base.MXFP4, base.MXFP8,
)  # fmt: skip
_INPUTS = (None, *_STATIC, *map(base.dynamic, _STATIC), base.FP8_PER_GROUP, base.UE8M0_PER_GROUP)
_ANY_LAYER = "model.layers.0.mlp.experts.0.down_proj"


def quantization_of(name: str, folder: Path, config: dict[str, Any]) -> dict[str, Any]:
    """The checkpoint's `quantization_config`, wherever it keeps it."""
    sections = (config, config.get("text_config"))
    stated = (it.get("quantization_config") for it in sections if isinstance(it, dict))
    found = next(filter(None, stated), None)
    if found is None and (folder / QUANT_CONFIG_FILE).exists():
        found = _from_modelopts_file(read_json(folder / QUANT_CONFIG_FILE))
    if found is None:
        raise InputError(
            f"{name} is not a quantized checkpoint: its config has no quantization_config. Give"
            " the maker's quantized release, or a recipe such as fp8_block."
        )
    if not isinstance(found, dict):
        raise InputError(f"{name}: its quantization_config is damaged: it is no JSON object.")
    is_that_file = "quantization" in found and "quant_method" not in found
    return _from_modelopts_file(found) if is_that_file else found


def layout_of(name: str, quantization: dict[str, Any]) -> str:
    method = quantization.get("quant_method")
    if str(method).startswith("modelopt") or (method is None and "quant_algo" in quantization):
        method = "modelopt"
    if not isinstance(method, str) or method not in PACKED:
        raise UnsupportedError(f"{name} has the quant_method {method!r}. {SUPPORTED}")
    if transforms_activations(quantization):
        raise UnsupportedError(f"{name} rotates activations by its transform_config. {SUPPORTED}")
    if (cache := declares_kv_cache(quantization)) not in (None, FP8_CACHE):
        raise UnsupportedError(f"{name} has its KV cache in {cache}. {SUPPORTED}")
    return method


def method_finder(
    name: str, layout: str, quantization: dict[str, Any]
) -> Callable[[str, bool], Method]:
    """Gives a packed module's method. Its second argument says that the scales are exponents.

    The config is read as an engine reads it, and compared with what the layout would write.
    """
    describe, known = layer_formats(layout, quantization), _methods(layout)

    def find(module: str, has_exponents: bool) -> Method:
        if (words := describe(module)) is None:
            raise InputError(
                f"{name} is damaged: {module} has scales, and its quantization_config leaves that"
                " layer unquantized."
            )
        if words not in known:
            raise UnsupportedError(f"{name}: {module} is {words}. {SUPPORTED}")
        powers = has_exponents or quantization.get("scale_fmt") == "ue8m0"
        return known[words][-1 if powers else 0]

    return find


def _methods(layout: str) -> dict[str | None, list[Method]]:
    """By the words for them. Block FP8 has the same with and without ue8m0, which comes last."""
    found: dict[str | None, list[Method]] = {}
    for method in map(Method._make, itertools.product((*_STATIC, *_INT4), _INPUTS)):
        if PACKED[layout].holds(method):
            contents = Contents({_ANY_LAYER: method}, [], [], {}, False)
            words = layer_formats(layout, PACKED[layout].quantization_config(contents))(_ANY_LAYER)
            found.setdefault(words, []).append(method)
    return found


def _from_modelopts_file(content: dict[str, Any]) -> dict[str, Any]:
    """Older checkpoints have only that file, or a copy of it as their config."""
    stated = content["quantization"]
    found = {"quant_method": "modelopt", "producer": content.get("producer")}
    found |= {key: it for key, it in stated.items() if key != "exclude_modules" and it is not None}
    found["ignore"] = stated.get("exclude_modules") or []
    if found.get("kv_cache_quant_algo") == FP8_CACHE:
        found["kv_cache_scheme"] = {"dynamic": False, "num_bits": 8, "type": "float"}
    return found
