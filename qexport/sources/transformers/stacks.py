"""What a parameter that holds all of a layer's experts is made of.

Its module says so, or else the table here. A shape cannot: a square matrix may be transposed.
"""

import dataclasses
from typing import NamedTuple

from torch import nn

from qexport.compat.modelopt_experts import expert_quantizer, stack_axes
from qexport.formats import FORMATS, WHOLE
from qexport.sources import quantizers
from qexport.sources.layer import EXPORT_FOLDED, LayerWeight
from qexport.sources.quantizers import Quantizer
from qexport.sources.sharded import ShardedParam
from qexport.sources.walk import Param


class ExpertStack(NamedTuple):
    """Attributes:
    projections: Each takes an equal share of an expert's outputs, in this order.
    transposed: An expert is stored as [input, output].
    """

    projections: tuple[str, ...]
    transposed: bool = False


_GATE_UP, _DOWN = ("gate_proj", "up_proj"), ("down_proj",)
_BY_PARAMETER = {"gate_up_proj": _GATE_UP, "up_proj": ("up_proj",), "down_proj": _DOWN}
# By how the parameter's name ends, where the module does not have Transformers' usual form.
_BY_NAME = {
    ".self_attention.experts.input_linear.weight": ExpertStack(("q_proj",)),  # JetMoE
    ".self_attention.experts.output_linear.weight": ExpertStack(("o_proj",)),
    ".input_linear.weight": ExpertStack(_GATE_UP),  # JetMoE, and Granite in Transformers 5.9
    ".output_linear.weight": ExpertStack(_DOWN),
    ".experts.fc1.weight": ExpertStack(_GATE_UP, transposed=True),  # Aria in Transformers 5.9
    ".experts.fc2.weight": ExpertStack(_DOWN, transposed=True),
}
_TRANSPOSED_CLASSES = ("Llama4TextExperts",)


def stack_of(param: Param) -> ExpertStack | None:
    if len(param.shape) != 3 or param.is_buffer:
        return None
    module = param.module
    if param.attr not in _BY_PARAMETER or not hasattr(module, "num_experts"):
        return next((it for end, it in _BY_NAME.items() if param.name.endswith(end)), None)
    # Gate and up may take turns row by row, as GPT-OSS's do, and then stay one projection.
    whole = not getattr(module, "is_concatenated", True)
    return ExpertStack((param.attr,) if whole else _BY_PARAMETER[param.attr], is_transposed(module))


def is_transposed(experts: nn.Module) -> bool:
    named = any(kind.__name__ in _TRANSPOSED_CLASSES for kind in type(experts).__mro__)
    return named or bool(getattr(experts, "is_transposed", False))


def quantized_shape(param: Param) -> tuple[int, ...]:
    """As stored, of what this rank's quantizer sees."""
    return param.shard.unsharded_shape if isinstance(param, ShardedParam) else param.shape


def _by_expert(param: Param) -> Param:
    """A stack under one quantizer, as if each expert had that for its own."""
    if param.stacked:
        return param
    return dataclasses.replace(param, stacked=True, weight_refs=param.weight_refs * param.shape[0])


def expert_layer(param: Param, expert: int, transposed: bool) -> LayerWeight:
    """One expert as an [output, input] matrix, with a quantizer of its own."""
    layer = _by_expert(param).layer(expert)
    layer = layer.swapped() if transposed else layer
    if not param.stacked and quantizers.is_stage(layer.weight_quantizer):
        experts = quantized_shape(param)[0]
        own = expert_quantizer(layer.weight_quantizer, expert, experts, layer.shape[1])
        _keep_tensor_scales(own, expert * layer.shape[0], layer.shape[0])
        layer = dataclasses.replace(layer, weight_quantizer=own, in_stack=experts > 1)
    return layer


def _keep_tensor_scales(own: Quantizer, first: int, rows: int) -> None:
    """Of the per-tensor scales that a checkpoint gave a stack, those of one expert's rows."""
    if (stored := quantizers.stored_scheme(own)) is None:
        return
    later = [(row - first, it) for row, it in stored.tensor_scales if first < row < first + rows]
    extra, scales = own.backend_extra_args, [*stored.at_row(first).tensor_scales, *later]
    fields = {**extra[quantizers.STORED], "tensor_scales": scales}
    own.backend_extra_args = {**extra, quantizers.STORED: fields}


def why_not_by_expert(param: Param) -> str | None:
    """Why the quantizer of a whole stack does not give each expert scales that engines take."""
    if param.stacked or not param.changes(absorb=False):
        return None
    quantizer = param.weight_refs[0].quantizer
    if not quantizers.is_stage(quantizer):
        return None  # no chain packs
    if (stack_axes(quantizer) or set()) - {0} and not quantizers.stored_scheme(quantizer):
        return (
            f"the amax of {param.name} follows other axes than its experts. Use qexport.quantize"
            f" with axis: 0, which gives it one for each output, or {EXPORT_FOLDED}"
        )
    scheme = quantizers.weight_scheme(quantizer)
    if isinstance(scheme, str) or not scheme.dynamic or 0 in (stack_axes(quantizer) or ()):
        return None
    if scheme.block[0] == WHOLE or FORMATS[scheme.format].has_global_scale:
        return (
            f"every pass measures one amax over all the experts of {param.name}. Give it a static"
            f" amax, or {EXPORT_FOLDED}"
        )
    return None
