"""A worker extension that makes vLLM's layers hold something else than they were sent."""

import json

import torch
from vllm.lora.layers import BaseLayerWithLoRA
from vllm.model_executor.layers.quantization.utils import fp8_utils


def scale(tensor, factor):
    tensor.mul_(factor)


def roll(tensor, dim):
    tensor.copy_(tensor.view(torch.uint8).roll(tensor.element_size(), dim).view(tensor.dtype))


def nudge(tensor):
    """One element, by its last bit."""
    tensor[(0,) * (tensor.ndim - 1)][:1].view(torch.uint8)[0] ^= 1


def under_a_larger_scale(layer, factor):
    """As for a layer that is fused with one of a larger amax."""
    layer.weight.data.copy_((layer.weight.float() / factor).to(layer.weight.dtype))
    layer.weight_scale.data.mul_(factor)


def to_powers_of_two(layer):
    """vLLM's own requantization for DeepGEMM."""
    fp8_utils.requant_weight_ue8m0_inplace(layer.weight.data, layer.weight_scale_inv.data)


def keep_a_copy(layer):
    """As a kernel does that has packed its own, which no update reaches."""
    weight = layer.weight.data * 1.01
    layer.cpu_linear = lambda x, _, bias: torch.nn.functional.linear(x, weight, bias)


def wrap_experts_for_lora(block):
    """What vLLM's wrapper for experts does to their names. It cannot be made on a CPU."""
    wrapper = BaseLayerWithLoRA()
    wrapper.base_layer, block.experts = block.experts, wrapper
    if hasattr(experts := wrapper.base_layer.routed_experts, "lora_base_layer_prefix"):
        experts.lora_base_layer_prefix = "base_layer."


class Planted:
    @torch.no_grad()
    def plant(self, request):
        """`request` is JSON: the ranks, a path from the model, a function, and its arguments."""
        ranks, path, fault, *arguments = json.loads(request)
        parallel, target = self.vllm_config.parallel_config, self.get_model()
        if parallel.data_parallel_index * parallel.world_size + parallel.rank not in ranks:
            return
        for key in path.split("."):
            target = target.data[int(key)] if torch.is_tensor(target) else getattr(target, key)
        with torch.inference_mode():
            globals()[fault](target.data if torch.is_tensor(target) else target, *arguments)
