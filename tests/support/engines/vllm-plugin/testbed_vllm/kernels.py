"""Matrix products in plain torch, for formats that no kernel of vLLM's runs on this CPU.

Weights are still loaded and laid out by vLLM.
"""

import torch
import torch.nn.functional as F
from vllm.model_executor.kernels import linear
from vllm.model_executor.layers.quantization.utils import mxfp8_utils
from vllm.model_executor.layers.quantization.utils.fp8_utils import requant_weight_ue8m0_inplace

FP8_BLOCK = 128
FP8_MAX = 448.0
MXFP4_GROUP = 32
E2M1_MAGNITUDES = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]


class Anywhere:
    @classmethod
    def is_supported(cls, compute_capability=None):
        return True, None

    @classmethod
    def can_implement(cls, config):
        return True, None


class DequantBlockFp8Kernel(Anywhere, linear.Fp8BlockScaledMMLinearKernel):
    """vLLM's own CPU kernel needs AMX."""

    def apply_block_scaled_mm(self, A, B, As, Bs):
        inputs = A.float() * As.repeat_interleave(FP8_BLOCK, dim=1)
        row_scales = Bs.repeat_interleave(FP8_BLOCK, dim=0)[: B.shape[0]]
        weight = B.float() * row_scales.repeat_interleave(FP8_BLOCK, dim=1)
        return (inputs @ weight.t()).to(self.config.out_dtype)


class DequantDeepGemmKernel(DequantBlockFp8Kernel):
    """For `--linear-backend deep_gemm`. It rounds weights and activations as DeepGEMM's does."""

    use_deep_gemm_e8m0 = True

    def __init__(self, config):
        super().__init__(config)
        self.quant_fp8.use_ue8m0 = True

    def process_weights_after_loading(self, layer):
        super().process_weights_after_loading(layer)
        params = self._get_layer_params(layer)
        scales = params.weight_scale if params.weight_scale_inv is None else params.weight_scale_inv
        requant_weight_ue8m0_inplace(params.weight.data, scales.data)


class DequantMxfp8Kernel(linear.EmulationMxfp8LinearKernel):
    """vLLM's own emulation leaves activations unquantized."""

    @classmethod
    def executed_activation_key(cls, activation_quant_key):
        return activation_quant_key

    def apply_weights(self, layer, x, bias=None):
        rows = x.reshape(-1, x.shape[-1])
        rounded = mxfp8_utils.dequant_mxfp8_to_bf16(*mxfp8_utils._mxfp8_e4m3_quantize_torch(rows))
        return super().apply_weights(layer, rounded.to(x.dtype).view(x.shape), bias)


class DequantMxfp4Kernel(Anywhere, linear.MxFp4LinearKernel):
    """vLLM's own emulation needs amd-quark."""

    @classmethod
    def executed_activation_key(cls, activation_quant_key):
        return None

    def process_weights_after_loading(self, layer):
        pass

    def apply_weights(self, layer, x, bias=None):
        return F.linear(x, mxfp4_values(layer.weight, layer.weight_scale).to(x.dtype), bias)


def mxfp4_values(packed, exponents):
    magnitudes = torch.tensor(E2M1_MAGNITUDES)
    values = torch.cat([magnitudes, -magnitudes])
    codes = torch.stack([packed & 0xF, packed >> 4], dim=-1).flatten(1).long()
    return values[codes] * 2.0 ** (exponents.float() - 127).repeat_interleave(MXFP4_GROUP, dim=1)


def int4_gemm(input, q_weight, scales, zeros, bias, **ignored):
    """In place of `cpu_gemm_wna16`, which needs AVX-512.

    q_weight: int32 [outputs / 16, inputs, 2], eight outputs to a word, each code plus 8.
    scales: [groups, outputs].
    """
    assert zeros is None
    groups, outputs = scales.shape
    words = q_weight.view(outputs // 16, -1, 2)
    codes = torch.stack([(words >> shift) & 0xF for shift in range(0, 32, 4)], dim=-1) - 8
    by_output = codes.flatten(2).transpose(1, 2).reshape(outputs, groups, -1)
    return F.linear(input, (by_output * scales.t()[..., None]).flatten(1), bias)


def static_fp8_quant(input, scale):
    """In place of `scaled_fp8_quant`, with which 0.24 gives fused layers one scale."""
    return (input.float() / scale).clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn), scale
