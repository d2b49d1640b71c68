"""The layout of ModelOpt's Hugging Face export, for vLLM, SGLang and TensorRT-LLM."""

from typing import Any

import torch

from qexport.formats import FORMATS, Scheme
from qexport.layouts import base
from qexport.layouts.base import Contents, Field, Layout, Method
from qexport.layouts.declared import declares_kv_cache

QUANT_CONFIG_FILE = "hf_quant_config.json"

_ALGORITHMS = {
    Method(base.FP8_TENSOR, base.FP8_TENSOR): "FP8",
    Method(base.FP8_ROW, base.FP8_PER_TOKEN): "FP8_PER_CHANNEL_PER_TOKEN",
    # "Weight only" by name, but engines quantize its activations in groups of 128.
    Method(base.FP8_BLOCK, base.FP8_PER_GROUP): "FP8_PB_WO",
    Method(base.UE8M0_BLOCK, base.UE8M0_PER_GROUP): "FP8_PB_WO",
    Method(base.NVFP4, base.NVFP4): "NVFP4",
    Method(base.NVFP4, None): "W4A16_NVFP4",
    Method(base.MXFP8, base.dynamic(base.MXFP8)): "MXFP8",
}
_EVERY_LAYER = "*"


class ModelOptLayout(Layout):
    name = "modelopt"
    kv_scale_suffix = "{0}_proj.{0}_scale"

    def holds(self, method: Method) -> bool:
        return method in _ALGORITHMS

    def weight_fields(
        self, scheme: Scheme, rows: int, cols: int, dtype: torch.dtype
    ) -> list[Field]:
        number, (down, across) = FORMATS[scheme.format], scheme.grid(rows, cols)
        shapes: dict[str, tuple[int, ...]] = {
            "tensor": (),
            "row": (down,),
            "group": (down, across),
            "block": (down, 1, across, 1),
        }
        scale_dtype = number.scale_dtype or torch.float32
        fields = [
            base.codes_field(scheme, "weight", rows, cols),
            Field("scales", "weight_scale", shapes[scheme.granularity], scale_dtype),
        ]
        if number.has_global_scale:
            fields.append(Field("global_scale", "weight_scale_2", ()))
        return fields

    def quantization_config(self, contents: Contents) -> dict[str, Any]:
        methods = set(contents.methods.values())
        config: dict[str, Any] = {"quant_method": "modelopt", "producer": {"name": "qexport"}}
        ignore = [*contents.plain, *contents.plain_stacks]
        if not methods:
            # Engines need an algorithm even for the KV cache alone, so it applies to no layer.
            config["quant_algo"] = "FP8"
            ignore.append(_EVERY_LAYER)
        elif len(methods) == 1:
            config |= _algorithm(methods.pop())
        else:
            layers = {module: _algorithm(method) for module, method in contents.methods.items()}
            config |= {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
        config["ignore"] = ignore
        if contents.kv_cache:
            config["kv_cache_scheme"] = {"dynamic": False, "num_bits": 8, "type": "float"}
        return config

    def config_files(self, config: dict[str, Any]) -> dict[str, Any]:
        """TensorRT-LLM reads this file, and so does SGLang for a mixture of formats."""
        config = config.get("quantization") or config
        ignore = config.get("ignore", config.get("exclude_modules")) or []
        quantization: dict[str, Any] = {
            "quant_algo": None if _EVERY_LAYER in ignore else config.get("quant_algo"),
            "kv_cache_quant_algo": declares_kv_cache(config),
            **{key: config[key] for key in ("group_size", "quantized_layers") if key in config},
            "exclude_modules": ignore,
        }
        if "NVFP4" in str(quantization["quant_algo"]):  # a maker's config.json leaves it out
            quantization.setdefault("group_size", base.NVFP4.block[1])
        # Readers tell the file's kind by its producer.
        producer = {"name": "modelopt", "exporter": "qexport"}
        return {QUANT_CONFIG_FILE: {"producer": producer, "quantization": quantization}}


def _algorithm(method: Method) -> dict[str, Any]:
    grouped = method.weight.granularity == "group"
    return {"quant_algo": _ALGORITHMS[method]} | (
        {"group_size": method.weight.block[1]} if grouped else {}
    )
