"""Reads a weight or an amax back from its tensors on the wire, as an engine does."""

from collections.abc import Mapping

import torch
from torch import Tensor

from qexport.formats import FORMATS, Encoded, decode
from qexport.layouts import PACKED
from qexport.layouts.transposed import is_transposed_linear
from qexport.wire.plan import Plan, Role


def decode_weight(plan: Plan, name: str, tensors: Mapping[Role, Tensor]) -> Tensor:
    """The values of what the plan's tensors call their `weight`, from those tensors by role.

    A packed weight comes back in fp32. So does the amax behind a scale of activations.
    """
    if "codes" in tensors and PACKED[plan.layout].stacks_of:
        return _unpack_stack(plan, name, tensors)
    if "codes" in tensors and is_transposed_linear(name, plan.config):
        codes = tensors["codes"].mT.contiguous() if name in plan.by_name else tensors["codes"]
        return _unpack(plan, name, {**tensors, "codes": codes}).mT
    if "codes" in tensors:
        return _unpack(plan, name, tensors)
    ((role, tensor),) = tensors.items()
    if role not in ("input_scale", "kv_scale"):
        return tensor
    scheme = plan.activations[name.rpartition(".")[0]].scheme
    assert scheme is not None
    inverted = role == "input_scale" and PACKED[plan.layout].input_field(scheme).inverted
    span = FORMATS[scheme.format].span
    return (span / tensor.double() if inverted else tensor.double() * span).float().reshape(())


def _unpack_stack(plan: Plan, name: str, tensors: Mapping[Role, Tensor]) -> Tensor:
    """[experts, input, output], as GPT-OSS has it in 16 bits."""
    experts, rows = tensors["codes"].shape[:2]
    matrix = {role: tensor.reshape(experts * rows, -1) for role, tensor in tensors.items()}
    return _unpack(plan, name, matrix).view(experts, rows, -1).mT


def _unpack(plan: Plan, name: str, tensors: Mapping[Role, Tensor]) -> Tensor:
    scheme, codes = plan.schemes[name], tensors["codes"].view(torch.uint8)
    assert scheme is not None
    rows, cols = codes.shape[0], codes.shape[1] * 8 // FORMATS[scheme.format].bits
    global_scale = tensors.get("global_scale")
    if global_scale is not None:
        field = PACKED[plan.layout].weight_fields(scheme, rows, cols, torch.float32)[2]
        global_scale = (global_scale.reciprocal() if field.inverted else global_scale).reshape(())
    scales = tensors["scales"].reshape(scheme.grid(rows, cols))
    return decode(Encoded(codes, scales, global_scale), scheme)
