"""Usage: sglang_quant_configs FOLDER EXPORT...

For each saved export, what SGLang's own quantization config says of the cache and of one layer.
"""

import sys
from pathlib import Path
from unittest import mock

import torch
from results import hand_back
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.layers.linear import ReplicatedLinear
from sglang.srt.model_loader.weight_utils import get_quant_config

LAYER = "model.layers.0.mlp.down_proj"


def describe(folder):
    config = get_quant_config(ModelConfig(folder), LoadConfig(), {})
    layer = ReplicatedLinear(
        256, 128, bias=False, params_dtype=torch.bfloat16, quant_config=config, prefix=LAYER
    )
    return {
        "cache": config.kv_cache_quant_algo,
        "scale_fmt": getattr(config, "scale_fmt", None),
        "parameters": sorted(dict(layer.named_parameters())),
    }


with mock.patch("torch.cuda.get_device_capability", return_value=(10, 0)):
    hand_back({Path(folder).name: describe(folder) for folder in sys.argv[2:]})
