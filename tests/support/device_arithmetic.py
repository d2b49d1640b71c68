"""Weights on which a CPU's and a GPU's arithmetic differ, and what ModelOpt makes of them."""

import collections
import contextlib
from unittest import mock

import torch
from modelopt.torch.quantization.nn import TensorQuantizer

import qexport
from qexport.wire.decode import decode_weight
from tests.support.models import tiny, tokens

EVERY_MANTISSA = range(128, 256)
TELLING = (196, 245, 147, 252, 138, 184, 192, 240)
"""The mantissas for which `448 / amax` and `448 * (1 / amax)` round bf16 weights differently."""

SMALL = {
    "num_hidden_layers": 1,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 32,
}


def quantized_matrices(model):
    """Each weight that has a quantizer: its names in a checkpoint, itself and that quantizer."""
    for name, module in model.named_modules():
        for e, quantizer in enumerate(getattr(module, "gate_up_proj_weight_quantizers", ())):
            gate, up, down = (f"{name}.{e}.{it}_proj.weight" for it in ("gate", "up", "down"))
            yield (gate, up), module.gate_up_proj.data[e], quantizer
            yield (down,), module.down_proj.data[e], module.down_proj_weight_quantizers[e]
        if getattr(getattr(module, "weight_quantizer", None), "is_enabled", False):
            yield (f"{name}.weight",), module.weight.data, module.weight_quantizer


def hard_weight(rows, cols, mantissa):
    """Row `r` peaks at the mantissa `128 + r % 128` in every 16 columns, but never above the one
    given, which every 128th row has. The rest has every bf16 of two binades, in both signs, and
    zeros and values that round to zero.
    """
    index = torch.arange(rows * cols).view(rows, cols)
    index = index + index // 256  # so that the peaks do not always hide the same values
    weight = (128 + index % 128) / (128 << (index // 128 % 2))
    weight = torch.where(index % 37 == 0, 0.0, torch.where(index % 41 == 0, 1e-9, weight))
    weight = torch.where(index % 3 == 0, -weight, weight)
    weight[:, ::16] = ((127 + torch.arange(rows)) % 128 + 128).clamp(max=mantissa)[:, None] / 64
    return weight / 32


def hard_model(recipe, family="llama", mantissas=TELLING, device="cuda", **sizes):
    """Its quantized matrices peak at `mantissas` in turn, counting from the last."""
    model = tiny(family, **SMALL | sizes).to(device)
    qexport.quantize(model, recipe, calibration=[tokens(1, 4).to(device) % 16])
    harden(model, mantissas)
    return qexport.recalibrate(model)


def harden(model, mantissas=TELLING):
    for number, (_, weight, _) in enumerate(reversed(list(quantized_matrices(model)))):
        weight.copy_(hard_weight(*weight.shape, mantissas[number % len(mantissas)]))


@torch.no_grad()
def trained(model):
    """By checkpoint name, on the host: what each quantizer gives, before it is rounded to 16 bits.

    ModelOpt's kernels compute in fp32, whatever they are given.
    """
    found = {}
    for names, weight, quantizer in quantized_matrices(model):
        found |= zip(names, quantizer(weight.float()).cpu().chunk(len(names)), strict=True)
    assert found
    return found


def wrong_values(plan, tensors, expected):
    """For each weight that is not the `expected` one, how many of its elements differ."""
    by_role = collections.defaultdict(dict)
    for spec in plan.tensors:
        by_role[spec.weight][spec.role] = tensors[spec.name].cpu()
    wrong = {}
    for name, values in expected.items():
        served = decode_weight(plan, name, by_role[name])
        if "codes" not in by_role[name]:
            same = served == values.to(served.dtype)
        else:  # only a stored scale is rounded, by far less than one code's step
            narrow = by_role[name]["scales"].dtype == torch.bfloat16
            same = torch.isclose(served, values, rtol=2**-8 if narrow else 2**-20, atol=0)
        wrong[name] = int((~same).sum())
    return {name: count for name, count in wrong.items() if count}


@contextlib.contextmanager
def without_fallback():
    """Inside, an export fails if it asks the trainer's quantizer in place of a fused kernel."""
    fail = mock.Mock(side_effect=AssertionError("the export fell back on the trainer's quantizer"))
    with mock.patch.object(TensorQuantizer, "forward", fail):
        yield
