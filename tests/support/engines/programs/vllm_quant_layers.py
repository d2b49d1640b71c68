"""Usage: vllm_quant_layers FOLDER EXPORT...

For each saved export, asks vLLM's own classes what they make of its config. No model is built.
A `fused.pt` in an export holds the names of a fused layer's parts and an input to run it on.
"""

import sys
from pathlib import Path
from unittest import mock

import torch
from results import hand_back
from safetensors.torch import load_file
from vllm.config import LoadConfig, ModelConfig, VllmConfig, set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.model_executor.layers.linear import MergedColumnParallelLinear
from vllm.model_executor.model_loader.weight_utils import get_quant_config
from vllm.model_executor.models import registry
from vllm.utils.torch_utils import resolve_kv_cache_dtype_string

QKV = ["q_proj", "k_proj", "v_proj"]


def fused_layer(model, folder, parent, leaves):
    """The layer as vLLM builds it, with the export's tensors loaded."""
    config = get_quant_config(model, LoadConfig())
    config.packed_modules_mapping = {"fused": leaves}
    tensors = load_file(next(folder.glob("*.safetensors")))
    weights = [tensors[f"{parent}.{leaf}.weight"] for leaf in leaves]
    layer = MergedColumnParallelLinear(
        model.hf_text_config.hidden_size,
        [len(each) for each in weights],
        bias=False,
        params_dtype=torch.bfloat16,
        quant_config=config,
        prefix=f"{parent}.fused",
    )
    for name, parameter in layer.named_parameters():
        for shard, leaf in enumerate(leaves):
            parameter.weight_loader(parameter, tensors[f"{parent}.{leaf}.{name}"], shard)
    return layer


def describe(folder, config):
    model = config.model_config = ModelConfig(str(folder), skip_tokenizer_init=True)
    found = {"cache": resolve_kv_cache_dtype_string("auto", model)}
    if (folder / "fused.pt").exists():
        parent, leaves, inputs = torch.load(folder / "fused.pt")
        layer = fused_layer(model, folder, parent, leaves)
        layer.quant_method.process_weights_after_loading(layer)
        return found | {"outputs": layer(inputs)[0].tolist()}
    layer = fused_layer(model, folder, "model.layers.0.self_attn", QKV)
    return found | {"parameters": sorted(dict(layer.named_parameters()))}


result, config = {}, VllmConfig()
torch.set_default_dtype(torch.bfloat16)
# vLLM would start another interpreter to look at each model's class.
with (
    set_current_vllm_config(config),
    mock.patch.object(registry, "_run_in_subprocess", lambda it: it()),
):
    init_distributed_environment(1, 0, f"file://{sys.argv[1]}/store", 0, "gloo")
    initialize_model_parallel(1, 1)
    for each in sys.argv[2:]:
        try:
            result[Path(each).name] = describe(Path(each), config)
        except Exception as error:
            result[Path(each).name] = repr(error)
hand_back(result)
