"""A worker extension that gives vLLM's experts LoRA on a CPU, where it has no kernel for that.

vLLM still names, packs and slots the adapter, and routes the tokens. Only the experts' arithmetic
is replaced. Like the kernels, it adds slot 0 to the tokens that the last batch mapped to it.
"""

import functools

import torch
import torch.nn.functional as F
from vllm.lora.layers import BaseLayerWithLoRA, FusedMoEWithLoRA
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)


def _init(self, base_layer):
    BaseLayerWithLoRA.__init__(self)
    self.base_layer, self.moe_config = base_layer, base_layer.moe_config
    self._shared_experts, self.enable_moe_shared_loras = base_layer._shared_experts, False
    self.tp_size, self.tp_rank, self.device = 1, 0, torch.device("cpu")
    self._w13_slices, self.n_slices = 2, 3 * self.local_num_experts
    experts = base_layer.routed_experts
    if hasattr(experts, "lora_base_layer_prefix"):
        experts.lora_base_layer_prefix = "base_layer."
    experts.forward_modular = functools.partial(_routed, self)
    experts.forward_monolithic = functools.partial(_with_routing, self)


def _with_routing(layer, x, router_logits, **others):
    weights, chosen = router_logits.float().softmax(-1).topk(layer.moe_config.experts_per_token)
    if layer.base_layer.routed_experts.renormalize:
        weights = weights / weights.sum(-1, keepdim=True)
    return _routed(layer, x, weights, chosen)


def _routed(layer, x, topk_weights, topk_ids, **others):
    adapted = layer.punica_wrapper._token_lora_indices[: len(x)] == 0

    def merged(name):
        factors = (getattr(layer, f"{name}_lora_{side}_stacked") for side in "ba")
        term = torch.cat([b[0].float() @ a[0].float() for b, a in zip(*factors, strict=True)], 1)
        weight = layer.base_layer.routed_experts.unpacked[name]
        return weight[topk_ids.long()] + adapted[:, None, None, None] * term[topk_ids.long()]

    gate, up = torch.einsum("tkoi,ti->tko", merged("w13"), x.float()).chunk(2, -1)
    outputs = torch.einsum("tkoi,tki->tko", merged("w2"), F.silu(gate) * up)
    return (outputs * topk_weights[..., None]).sum(1).to(x.dtype)


def _keep_unpacked(self, layer, process=UnquantizedFusedMoEMethod.process_weights_after_loading):
    layer.unpacked = {it: getattr(layer, f"{it}_weight").data.clone() for it in ("w13", "w2")}
    process(self, layer)


UnquantizedFusedMoEMethod.process_weights_after_loading = _keep_unpacked
# Or vLLM would look for a kernel that has LoRA.
FusedMoEConfig.is_lora_enabled = property(lambda self: False, lambda self, value: None)
FusedMoEWithLoRA.__init__ = _init
FusedMoEWithLoRA.set_mapping = BaseLayerWithLoRA.set_mapping


class LoraExperts:
    """Naming it has vLLM import this file."""
