"""Usage: sglang_loaders FOLDER EXPORT...

For each saved export, asks SGLang's own quantization classes which tensors a linear layer has.
Writes their names and sizes, or the error, to FOLDER/result. No kernel runs.
"""

import sys
from unittest import mock

import torch
from results import hand_back
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.layers.linear import ReplicatedLinear
from sglang.srt.layers.quantization.compressed_tensors import compressed_tensors
from sglang.srt.model_loader.weight_utils import get_quant_config

LAYER = "model.layers.0.mlp.down_proj"


def tensors(folder):
    model = ModelConfig(folder)
    config = get_quant_config(model, LoadConfig(), {})
    rows, columns = model.hf_config.hidden_size, model.hf_config.intermediate_size
    layer = ReplicatedLinear(
        columns, rows, bias=False, params_dtype=torch.bfloat16, quant_config=config, prefix=LAYER
    )
    return {name: [it.numel(), it.element_size()] for name, it in layer.named_parameters()}


result = {}
with (
    mock.patch("torch.cuda.get_device_capability", return_value=(10, 0)),
    mock.patch.object(compressed_tensors, "_is_cpu", False),
):
    for folder in sys.argv[2:]:
        try:
            result[folder] = tensors(folder)
        except Exception as error:
            result[folder] = repr(error)
hand_back(result)
