"""The `config.json` and the dtypes of a Transformers model's checkpoint."""

import json
import math
import re
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from qexport.compat.transformers import kept_in_fp32, older_spellings
from qexport.errors import UnsupportedError
from qexport.formats.dtypes import COMPUTE_DTYPES, dtype_name
from qexport.sources.transformers.architecture import architecture
from qexport.sources.walk import Param

ROUNDED = "_qexport_rounded"
"""A module that has this attribute set is sent in the engine's dtype, even if kept in fp32."""


def engine_config(
    model: Any, dtype: torch.dtype, untied: bool, without_heads: bool = False
) -> dict[str, Any]:
    config = json.loads(model.config.to_json_string(use_diff=True))
    config.pop("quantization_config", None)
    config["architectures"] = [architecture(model, without_heads)]
    for section in (config, *(config.get(name) for name in model.config.sub_configs)):
        if isinstance(section, dict):
            section["dtype"] = dtype_name(dtype)
            section |= older_spellings(section)
            if untied:
                section["tie_word_embeddings"] = False
    return config


def wire_dtypes(
    model: Any, params: list[Param], asked: torch.dtype | None
) -> tuple[torch.dtype, Callable[[Param], torch.dtype]]:
    """The dtype that the engine computes in, and a function that gives each tensor's.

    Tensors that the model keeps in fp32 on purpose, such as a router's bias, stay in fp32.
    """
    sizes: Counter[torch.dtype] = Counter()
    for each in params:
        if each.dtype in COMPUTE_DTYPES and not each.is_buffer:
            sizes[each.dtype] += math.prod(each.shape)
    if not sizes:
        raise UnsupportedError("The model has no bf16, fp16 or fp32 parameters to export.")
    main = sizes.most_common(1)[0][0]
    device = params[0].device.type
    autocast = device != "meta" and torch.is_autocast_enabled(device)
    dtype = asked or (torch.get_autocast_dtype(device) if autocast else main)
    kept = [re.compile(name.replace("*", ".*")) for name in kept_in_fp32(model, dtype)]

    def dtype_of(tensor: Param) -> torch.dtype:
        if getattr(tensor.module, ROUNDED, False) and tensor.dtype in COMPUTE_DTYPES:
            return dtype
        on_purpose = tensor.dtype == torch.float32 and (
            tensor.is_buffer or main != torch.float32 or any(p.search(tensor.name) for p in kept)
        )
        return dtype if tensor.dtype in COMPUTE_DTYPES and not on_purpose else tensor.dtype

    return dtype, dtype_of
