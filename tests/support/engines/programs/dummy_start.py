"""Usage: dummy_start FOLDER ARGUMENTS EXPORT [--no-g-idx]

Starts vLLM from dummy weights, sends it packed INT4 experts twice, and looks into its model. The
experts have vLLM's own parameters and loaders. They compute nothing, for lack of a CPU kernel.
"""

import importlib
import json
import sys
from pathlib import Path

import torch
import vllm
from results import hand_back
from safetensors.torch import load_file
from saved_export import send
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.model_loader.reload.layerwise import get_layer_size, get_layerwise_info
from vllm.model_executor.models.qwen3_moe import Qwen3MoeSparseMoeBlock

import qexport
from qexport.worker.vllm import releases
from qexport.worker.vllm.reload import Reload

arguments, saved = json.loads(sys.argv[2]), Path(sys.argv[3])
PACKAGE = "vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe"
choice = importlib.import_module(f"{PACKAGE}.compressed_tensors_moe")
choice.check_moe_marlin_supports_layer = lambda *arguments: False
Method = importlib.import_module(f"{PACKAGE}.compressed_tensors_moe_wna16")
Method = Method.CompressedTensorsWNA16MoEMethod
Qwen3MoeSparseMoeBlock.forward = lambda self, hidden_states: hidden_states


def derive(self, layer):
    """A plain tensor, as GPU kernels make them."""
    layer.derived = layer.w2_weight_scale.float().sum((1, 2))


def without_g_idx(self, layer, *args, **kwargs):
    """As from vLLM 0.31."""
    plain_create(self, layer, *args, **kwargs)
    for name in [name for name in layer._parameters if "g_idx" in name]:
        delattr(layer, name)


def with_a_constant(self, *args, **kwargs):
    """As Gemma 4's router and CLIP's embeddings have."""
    plain_norm(self, *args, **kwargs)
    self.register_buffer("constant", torch.arange(64), persistent=False)


def start(self):
    """From 0.25, vLLM counts a layer's elements again at every tensor."""
    plain_start(self)
    for layer in self._model.modules():
        if (info := get_layerwise_info(layer)).can_load():
            info.load_numel_total = get_layer_size(layer)


def finish_reload(model, *rest):
    infos = {name: get_layerwise_info(it) for name, it in model.named_modules()}
    waiting.extend(name for name, it in infos.items() if it.loaded_weights and "experts" in name)
    plain_finish(model, *rest)


waiting, plain_norm, plain_finish = [], RMSNorm.__init__, releases.finish_reload
plain_start, Reload.start = Reload.start, start
Method.process_weights_after_loading = derive
if "--no-g-idx" in sys.argv:
    plain_create, Method.create_weights = Method.create_weights, without_g_idx
RMSNorm.__init__, releases.finish_reload = with_a_constant, finish_reload

llm = vllm.LLM(**arguments, load_format="dummy")
(layer,) = llm.apply_model(lambda model: model.model.layers[-1])
(experts,) = (each for each in layer.modules() if hasattr(each, "derived"))
attention, captured = layer.self_attn.attn, experts.derived
scales = [attention._q_scale_float, attention._k_scale_float, attention._v_scale_float]
with qexport.connect("vllm", llm) as sender:
    for _ in range(2):
        attention._k_scale.data.zero_()  # as a deep sleep leaves it
        send(saved, sender)

(tensors,) = map(load_file, saved.glob("model*.safetensors"))
last = f"model.layers.{max(int(name.split('.')[2]) for name in tensors if '.layers.' in name)}"
sent = (tensors[f"{last}.mlp.experts.{i}.down_proj.weight_scale"] for i in range(len(captured)))
hand_back(
    {
        "scales": [*scales, attention._k_scale.item()],
        "constant": layer.input_layernorm.constant.tolist(),
        "waiting": waiting,
        "captured": captured.tolist(),
        "sent": [each.float().sum().item() for each in sent],
    }
)
