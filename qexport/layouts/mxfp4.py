"""The layout of GPT-OSS's release, for vLLM, SGLang and Transformers. It packs experts only."""

from typing import Any

import torch

from qexport.formats import Scheme
from qexport.layouts import base
from qexport.layouts.base import Contents, Field, Layout, Method

_BYTES_IN_A_BLOCK = base.MXFP4.block[1] // 2


class Mxfp4Layout(Layout):
    name = "mxfp4"
    mixes_methods = False
    stacks_of = ("gpt_oss",)

    def holds(self, method: Method) -> bool:
        return method == Method(base.MXFP4, None)

    def weight_fields(
        self, scheme: Scheme, rows: int, cols: int, dtype: torch.dtype
    ) -> list[Field]:
        grid = scheme.grid(rows, cols)
        return [
            Field("codes", "blocks", (*grid, _BYTES_IN_A_BLOCK), torch.uint8),
            Field("scales", "scales", grid, torch.uint8),
        ]

    def quantization_config(self, contents: Contents) -> dict[str, Any]:
        return {"quant_method": "mxfp4", "modules_to_not_convert": contents.plain}
