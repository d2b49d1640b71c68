"""Stand-ins for Transformer Engine's modules, for the stacks that lack that library.

They have the class names, parameters and attributes that Megatron-Core's and ModelOpt's sources
give the real ones, and no forward pass. Their weights and quantizers come from a local model.
"""

import torch
from modelopt.torch.quantization import nn as quantized
from modelopt.torch.quantization.nn import TensorQuantizer
from torch import nn

from qexport.sources.megatron import routing


class TELinear(nn.Module):
    def get_extra_state(self):
        raise AssertionError("an export must not ask for extra state")


class TEColumnParallelLinear(TELinear): ...


class TERowParallelLinear(TELinear): ...


class TELayerNormColumnParallelLinear(nn.Module): ...


class TEColumnParallelGroupedLinear(nn.Module): ...


class TERowParallelGroupedLinear(nn.Module): ...


class GroupedMLP(nn.Module): ...


_FUSED_NORMS = {
    "self_attention.linear_qkv": "input_layernorm",
    "self_attention.linear_q_up_proj": "self_attention.q_layernorm",
    "self_attention.linear_kv_up_proj": "self_attention.kv_layernorm",
    "mlp.linear_fc1": "pre_mlp_layernorm",
}
_PLAIN = {
    "self_attention.linear_proj": TERowParallelLinear,
    "mlp.linear_fc2": TERowParallelLinear,
    "mlp.shared_experts.linear_fc1": TEColumnParallelLinear,
    "mlp.shared_experts.linear_fc2": TERowParallelLinear,
}


def to_transformer_engine(chunk, shared=False):
    """With `shared`, a grouped layer's experts have one weight quantizer, as in older ModelOpt."""
    for layer in chunk.decoder.layers:
        modules = dict(layer.named_modules())
        for path, norm in _FUSED_NORMS.items():
            if path in modules:
                fused = _like(modules[path], TELayerNormColumnParallelLinear)
                fused.layer_norm_weight = modules[norm].weight
                layer.set_submodule(path, fused)
                layer.set_submodule(norm, nn.Identity())
        for path, kind in _PLAIN.items():
            if path in modules:
                layer.set_submodule(path, _like(modules[path], kind))
        if "mlp.experts" in modules:
            layer.mlp.experts = _grouped(layer.mlp.experts.local_experts, shared)
    return chunk


def duplicate_down_projections(chunk, tensors):
    """MLA's usual spec keeps these two whole on every rank. `tensors` is the whole checkpoint."""
    for layer in chunk.decoder.layers:
        for own, name in (("q", "q_a_proj"), ("kv", "kv_a_proj_with_mqa")):
            whole = _like(getattr(layer.self_attention, f"linear_{own}_down_proj"), TELinear)
            key = f"model.layers.{layer.layer_number - 1}.self_attn.{name}.weight"
            whole.weight = nn.Parameter(tensors[key])
            setattr(layer.self_attention, f"linear_{own}_down_proj", whole)


def add_cache_quantizers(chunk, amax):
    """As ModelOpt adds them to `TEDotProductAttention`."""
    for layer in chunk.decoder.layers:
        for name, value in zip("kv", amax, strict=True):
            quantizer = TensorQuantizer(amax=torch.tensor(value * layer.layer_number))
            quantizer.num_bits = (4, 3)
            layer.self_attention.core_attention.add_module(f"{name}_bmm_quantizer", quantizer)


def to_legacy_experts(chunk):
    """`GroupedMLP` needs a CUDA library too. It views each buffer as [experts, input, output]."""
    for layer in chunk.decoder.layers:
        experts, legacy = layer.mlp.experts.local_experts, GroupedMLP()
        first, second = (
            torch.stack([getattr(expert, name).weight.T for expert in experts])
            for name in ("linear_fc1", "linear_fc2")
        )
        legacy.weight1 = nn.Parameter(first.reshape(chunk.config.hidden_size, -1))
        legacy.weight2 = nn.Parameter(second.reshape(-1, chunk.config.hidden_size))
        layer.mlp.experts = legacy
    return chunk


def _like(linear, kind):
    module = kind()
    module.config = linear.config
    module._parameters.update(linear._parameters)
    module._modules.update(linear._modules)
    return module


def _grouped(experts, shared):
    mlp = nn.Module()
    mlp.config = experts[0].config
    routing.hook({"": mlp})
    kinds = {"linear_fc1": TEColumnParallelGroupedLinear, "linear_fc2": TERowParallelGroupedLinear}
    for name, kind in kinds.items():
        linears, grouped = [getattr(expert, name) for expert in experts], kind()
        for index, linear in enumerate(linears):
            grouped.register_parameter(f"weight{index}", linear.weight)
        grouped.config, grouped.input_quantizer = mlp.config, linears[0].input_quantizer
        each = [linear.weight_quantizer for linear in linears]
        grouped.weight_quantizer = each[0] if shared else quantized.GroupedQuantizer(*each)
        mlp.add_module(name, grouped)
    return mlp
