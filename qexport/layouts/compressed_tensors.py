"""The layout of the compressed-tensors library, for vLLM, SGLang and Transformers."""

import re
from typing import Any

import torch

from qexport.formats import FORMATS, Scheme
from qexport.formats.int4 import Int4
from qexport.layouts import base
from qexport.layouts.base import Contents, Field, Layout, Method

_FP8_INPUTS = (None, base.FP8_TENSOR, base.dynamic(base.FP8_TENSOR), base.FP8_PER_TOKEN)
_INT8_INPUTS = (base.INT8_TENSOR, base.dynamic(base.INT8_ROW))
_INPUTS: dict[Scheme, tuple[Scheme | None, ...]] = {
    base.FP8_TENSOR: _FP8_INPUTS,
    base.FP8_ROW: _FP8_INPUTS,
    base.FP8_BLOCK: (None, base.FP8_PER_GROUP),
    base.UE8M0_BLOCK: (None, base.UE8M0_PER_GROUP),
    base.INT8_TENSOR: _INT8_INPUTS,
    base.INT8_ROW: _INT8_INPUTS,
    base.NVFP4: (None, base.NVFP4),
    base.MXFP4: (None, base.dynamic(base.MXFP4)),
    base.MXFP8: (base.dynamic(base.MXFP8),),
}


class CompressedTensorsLayout(Layout):
    name = "compressed-tensors"

    def holds(self, method: Method) -> bool:
        if method.weight.format == Int4.name:
            return method.weight.block[0] == 1 and method.inputs is None
        return method.inputs in _INPUTS.get(method.weight, ())

    def weight_fields(
        self, scheme: Scheme, rows: int, cols: int, dtype: torch.dtype
    ) -> list[Field]:
        number = FORMATS[scheme.format]
        grid = (1,) if scheme.granularity == "tensor" else scheme.grid(rows, cols)
        # Engines keep INT4 scales in the dtype that they compute in.
        scale_dtype = number.scale_dtype or (dtype if scheme.format == Int4.name else torch.float32)
        fields = [
            base.codes_field(scheme, "weight_packed" if number.bits == 4 else "weight", rows, cols),
            Field("scales", "weight_scale", grid, scale_dtype),
        ]
        if number.has_global_scale:
            fields.append(Field("global_scale", "weight_global_scale", (1,), inverted=True))
        if scheme.format == Int4.name:
            fields.append(Field("shape", "weight_shape", (2,), torch.int64))
        return fields

    def input_field(self, scheme: Scheme) -> Field:
        if FORMATS[scheme.format].has_global_scale:
            return Field("input_scale", "input_global_scale", (1,), inverted=True)
        return Field("input_scale", "input_scale", (1,))

    def quantization_config(self, contents: Contents) -> dict[str, Any]:
        targets: dict[Method, list[str]] = {}
        for module, method in contents.methods.items():
            targets.setdefault(method, []).extend(_spellings(module, contents))
        if len(targets) == 1:
            # An engine's head is no `Linear`, so it has to be named.
            targets = {
                method: ["Linear", *(name for name in names if name.endswith("lm_head"))]
                for method, names in targets.items()
            }
        formats = {FORMATS[method.weight.format] for method in targets}
        storage = {number.compressed_tensors_name for number in formats} or {"dense"}
        ignore = [name for module in contents.plain for name in _spellings(module, contents)]
        ignore += [f"re:{re.escape(module)}(\\..*)?$" for module in contents.plain_stacks]
        return {
            "quant_method": "compressed-tensors",
            "quantization_status": "compressed",
            "format": storage.pop() if len(storage) == 1 else "mixed-precision",
            "config_groups": {
                f"group_{index}": _group(method, names)
                for index, (method, names) in enumerate(targets.items())
            },
            "ignore": ignore,
            "kv_cache_scheme": _arguments(base.FP8_TENSOR, "token") if contents.kv_cache else None,
        }


def _spellings(module: str, contents: Contents) -> list[str]:
    """Servers match the checkpoint's name, and Transformers matches its module's."""
    own = contents.module_names.get(module, module)
    return [module] if own == module else [module, own]


def _group(method: Method, targets: list[str]) -> dict[str, Any]:
    inputs = method.inputs and _arguments(method.inputs, "token")
    if inputs and method.inputs == base.NVFP4:
        inputs["dynamic"] = "local"
    return {
        "targets": targets,
        "format": FORMATS[method.weight.format].compressed_tensors_name,
        "weights": _arguments(method.weight, "channel"),
        "input_activations": inputs,
        "output_activations": None,
    }


def _arguments(scheme: Scheme, row_strategy: str) -> dict[str, Any]:
    number, granularity = FORMATS[scheme.format], scheme.granularity
    strategy = row_strategy if granularity == "row" else granularity
    arguments = {
        "num_bits": number.bits,
        "type": "int" if number.is_integer else "float",
        "symmetric": True,
        "strategy": "tensor_group" if number.has_global_scale else strategy,
        "group_size": scheme.block[1] if granularity == "group" else None,
        "block_structure": list(scheme.block) if granularity == "block" else None,
        "dynamic": scheme.dynamic,
    }
    if number.scale_dtype is not None:
        arguments["scale_dtype"] = str(number.scale_dtype)
    return arguments
