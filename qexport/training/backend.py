"""The fake-quant backend: qexport's kernels behind ModelOpt's quantizers."""

from typing import Any

import torch
from modelopt.torch.quantization.nn import is_registered_quant_backend, register_quant_backend
from torch import Tensor

from qexport.compat.modelopt_modes import after_every_conversion
from qexport.compat.peft import allow_further_adapters, quantize_adapted_stacks
from qexport.compat.transformers import keep_experts_quantized
from qexport.errors import UnsupportedError
from qexport.formats import Scheme, StoredScheme
from qexport.kernels.fake import fake_quantize
from qexport.sources import quantizers
from qexport.sources.extensions import missing_kernel_of
from qexport.sources.quantizers import BACKEND, Quantizer
from qexport.sources.walk import QuantizerRef
from qexport.training.megatron import hook_restored


def register_backend() -> None:
    """Let ModelOpt run quantizers that name qexport's backend.

    `quantize` does this. Call it yourself before restoring a checkpoint in a new process.
    """
    if not is_registered_quant_backend(BACKEND):
        register_quant_backend(BACKEND, _fake_quantize)
        keep_experts_quantized()
        quantize_adapted_stacks()
        allow_further_adapters()
        after_every_conversion(hook_restored)


def install(quantizer: Quantizer, device: torch.device, *, is_weight: bool) -> None:
    """Give the backend a quantizer that lives on `device`, if ModelOpt does not serve it well."""
    register_backend()
    for stage in quantizers.stages(quantizer):
        quantizers.check_extra_args(stage)
        if not is_weight and (size := quantizers.dynamic_group_size(stage)) is not None:
            quantizers.use_backend(stage, group_size=size)
        elif quantizers.has_format(stage) and (
            device.type != "cuda" or quantizers.loses_small_blocks(stage)
        ):
            quantizers.use_backend(stage)


def require_kernels(recipe: str, refs: list[QuantizerRef], device: torch.device) -> None:
    """Refuse a format for which ModelOpt has no kernel on this GPU, before the first step."""
    for ref in refs if device.type == "cuda" else ():
        for stage in filter(quantizers.is_enabled_stage, quantizers.stages(ref.quantizer)):
            if not ref.is_in_attention_kernel and (problem := missing_kernel_of(stage)):
                raise UnsupportedError(f"{recipe}: {ref.name} cannot run on {device}. {problem}.")


def _fake_quantize(inputs: Tensor, quantizer: Quantizer) -> Tensor:
    found = None
    own = quantizers.needs_backend(quantizer) or quantizers.loses_small_blocks(quantizer)
    if own or not inputs.is_cuda:
        found = quantizers.as_matrix(quantizer, inputs)
    if found is None:
        # The model may have been quantized on the CPU, where nothing needs nvcc.
        checks = inputs.is_cuda and not torch.compiler.is_compiling()
        if checks and (problem := missing_kernel_of(quantizer)):
            raise UnsupportedError(f"A quantizer cannot run on {inputs.device}. {problem}.")
        return quantizers.without_backend(quantizer, inputs)
    matrix, scheme, amax = found
    if torch.is_grad_enabled() and inputs.requires_grad:
        inside = None
        clips = not quantizers.passes_gradient(quantizer) and not isinstance(scheme, StoredScheme)
        if amax is not None and clips:
            inside = inputs.detach().abs() <= amax
        return _StraightThrough.apply(inputs, matrix.detach(), scheme, amax, inside)
    return fake_quantize(matrix, scheme, amax).view(inputs.shape)


class _StraightThrough(torch.autograd.Function):
    """The gradient passes unchanged, or only where `inside` holds."""

    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,
        matrix: Tensor,
        scheme: Scheme,
        amax: Tensor | None,
        inside: Tensor | None,
    ) -> Tensor:
        ctx.save_for_backward(inside)
        # Autograd forbids changing a view made here in place, so return a tensor that is none.
        return fake_quantize(matrix, scheme, amax).view(inputs.shape).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (inside,) = ctx.saved_tensors
        return gradient if inside is None else gradient * inside, None, None, None, None
