"""Quantized experts in plain torch, in place of vLLM's CPU kernels, which need AMX.

vLLM still loads them, routes the tokens and chooses the kernel. Only its repacking is left out.
"""

import torch
import torch.nn.functional as F
from vllm.model_executor.layers.fused_moe.experts import cpu_moe

from testbed_vllm.kernels import FP8_BLOCK, FP8_MAX, mxfp4_values

ACTIVATIONS = {"silu": F.silu, "gelu": F.gelu, "gelu_tanh": lambda x: F.gelu(x, approximate="tanh")}


class InTorch:
    @staticmethod
    def _supports_current_device():
        return True

    @staticmethod
    def _supports_routing_method(*args, **kwargs):
        return True

    def apply(
        self, output, hidden_states, w1, w2, topk_weights, topk_ids, activation, expert_map,
        apply_router_weight_on_input, **unused,
    ):  # fmt: skip
        config, total = self.quant_config, torch.zeros(hidden_states.shape)
        local_ids = topk_ids if expert_map is None else expert_map[topk_ids]
        for expert in range(len(w1)):
            tokens, places = torch.where(local_ids == expert)
            if not len(tokens):
                continue
            biases = [None if it is None else it[expert] for it in (config.w1_bias, config.w2_bias)]
            hidden = self.linear(
                hidden_states[tokens], w1[expert], self.w1_scale[expert], biases[0]
            )
            hidden = self.gated(hidden, activation.value)
            hidden = self.linear(hidden, w2[expert], self.w2_scale[expert], biases[1]).float()
            share = 1 if apply_router_weight_on_input else topk_weights[tokens, places, None]
            total.index_add_(0, tokens, hidden * share)
        output.copy_(total)

    def gated(self, hidden, activation):
        if activation != "swigluoai":
            gate, up = hidden.chunk(2, dim=-1)
            return ACTIVATIONS[activation](gate) * up
        alpha, limit = self.quant_config.gemm1_alpha, self.quant_config.gemm1_clamp_limit
        gate, up = hidden[:, ::2].clamp(max=limit), hidden[:, 1::2].clamp(-limit, limit)
        return (up + 1) * (gate * torch.sigmoid(gate * alpha))


class DequantMxfp4Experts(InTorch, cpu_moe.CPUExpertsMxfp4):
    def linear(self, x, codes, scales, bias):
        weight = mxfp4_values(codes, scales).to(x.dtype)
        return F.linear(x, weight, None if bias is None else bias.to(x.dtype))


class DequantBlockFp8Experts(InTorch, cpu_moe.CPUExpertsFp8W8A8):
    @staticmethod
    def prepare_fp8_weights(layer, w13, w2, w13_scale, w2_scale, *args, **kwargs):
        return w13, w2, w13_scale, w2_scale

    def linear(self, x, codes, scales, bias):
        groups = x.float().unflatten(1, (-1, FP8_BLOCK))
        steps = groups.abs().amax(dim=-1, keepdim=True).clamp(min=1e-10) / FP8_MAX
        inputs = ((groups / steps).to(torch.float8_e4m3fn).float() * steps).flatten(1)
        spread = scales.repeat_interleave(FP8_BLOCK, dim=0).repeat_interleave(FP8_BLOCK, dim=1)
        return F.linear(inputs, codes.float() * spread).to(x.dtype)


def install():
    cpu_moe.CPUExpertsMxfp4 = DequantMxfp4Experts
    cpu_moe.CPUExpertsFp8W8A8 = DequantBlockFp8Experts
    cpu_moe.prepare_mxfp4_moe_layer_for_cpu = lambda *tensors: tensors
