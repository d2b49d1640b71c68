"""The engines' own FP8 layout, per tensor or in blocks, for vLLM, SGLang and LMDeploy."""

from typing import Any

import torch

from qexport.formats import Scheme
from qexport.layouts import base
from qexport.layouts.base import Contents, Field, Layout, Method
from qexport.layouts.families import rows_for

_UE8M0 = Method(base.UE8M0_BLOCK, base.UE8M0_PER_GROUP)
_BLOCKS = (Method(base.FP8_BLOCK, base.FP8_PER_GROUP), _UE8M0)
_SETTINGS = {"deepseek_v4": (("expert_dtype", "fp8"),)}  # vLLM takes them for MXFP4 otherwise


class Fp8Layout(Layout):
    name = "fp8"
    mixes_methods = False

    def holds(self, method: Method) -> bool:
        return method in (Method(base.FP8_TENSOR, base.FP8_TENSOR), *_BLOCKS)

    def weight_fields(
        self, scheme: Scheme, rows: int, cols: int, dtype: torch.dtype
    ) -> list[Field]:
        codes = base.codes_field(scheme, "weight", rows, cols)
        if scheme.granularity == "tensor":
            return [codes, Field("scales", "weight_scale", ())]
        # A multiplier, despite its name.
        return [codes, Field("scales", "weight_scale_inv", scheme.grid(rows, cols))]

    def model_settings(self, config: dict[str, Any]) -> dict[str, Any]:
        return dict(rows_for(_SETTINGS, config))

    def quantization_config(self, contents: Contents) -> dict[str, Any]:
        methods = set(contents.methods.values())
        blocks = not methods.isdisjoint(_BLOCKS)
        plain = [*contents.plain, *contents.plain_stacks]
        own = [contents.module_names.get(module, module) for module in plain]
        return {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic" if blocks else "static",
            "weight_block_size": list(base.FP8_BLOCK.block) if blocks else None,
            **({"scale_fmt": "ue8m0"} if _UE8M0 in methods else {}),
            **({"kv_cache_quant_algo": "FP8"} if contents.kv_cache else {}),
            "ignored_layers": plain,
            "modules_to_not_convert": list(dict.fromkeys([*plain, *own])),
        }
