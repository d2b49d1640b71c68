"""What a send looks at before it encodes: whether the model has changed, and has its weights."""

import sys

import pytest
import torch
from modelopt.torch.quantization.nn import TensorQuantizer
from torch import nn

from qexport.errors import UnsupportedError
from qexport.sources import read_source
from qexport.sources.source import ReadOptions
from tests.support.exports import quantized
from tests.support.models import train


def cast(parameter, to):
    parameter.data = to(parameter.data)


CHANGES = {
    "disabled": lambda it: it.mlp.up_proj.weight_quantizer.disable(),
    "enabled": lambda it: it.mlp.up_proj.output_quantizer.enable(),
    "bits": lambda it: setattr(it.mlp.up_proj.weight_quantizer, "num_bits", 8),
    "constant amax": lambda it: vars(it.mlp.up_proj.input_quantizer).update(
        _use_constant_amax=True
    ),
    "lost amax": lambda it: it.mlp.up_proj.weight_quantizer.reset_amax(),
    "other buffers": lambda it: vars(it.mlp.up_proj.weight_quantizer).update(_buffers={}),
    "quantizer": lambda it: setattr(it.mlp.up_proj, "output_quantizer", TensorQuantizer()),
    "quantizer's class": lambda it: setattr(
        it.mlp.up_proj.input_quantizer, "__class__", type("Other", (TensorQuantizer,), {})
    ),
    "class": lambda it: setattr(it.mlp.act_fn, "__class__", nn.Identity),
    "child of a leaf": lambda it: it.input_layernorm.add_module("extra", nn.Identity()),
    "other children": lambda it: vars(it.mlp).update(_modules={}),
    "bias": lambda it: setattr(it.mlp.up_proj, "bias", nn.Parameter(torch.zeros(1))),
    "parameter": lambda it: it.mlp.register_parameter("extra", nn.Parameter(torch.zeros(1))),
    "buffer": lambda it: it.mlp.register_buffer("extra", torch.zeros(1)),
    "dtype": lambda it: cast(it.input_layernorm.weight, torch.Tensor.float),
    "shape": lambda it: cast(it.input_layernorm.weight, lambda data: data[1:]),
    "axes": lambda it: cast(it.input_layernorm.weight, lambda data: data[None]),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_noticed(change):
    model = quantized("fp8")
    source = read_source(model, ReadOptions())
    assert not source.changed()
    CHANGES[change](model.model.layers[1])
    assert source.changed()


def test_training_a_cache_and_a_change_that_was_undone_are_none():
    model = quantized("fp8")
    source = read_source(model, ReadOptions())
    train(model)
    model.model.rotary_emb.register_buffer("cache", torch.zeros(3), persistent=False)
    model.model.layers[0].mlp.up_proj.weight_quantizer.disable()
    assert source.changed()
    model.model.layers[0].mlp.up_proj.weight_quantizer.enable()
    assert not source.changed()


def test_a_view_into_a_freed_buffer_is_refused():
    """As Megatron's parameters are. Its address is then its offset, and not zero."""
    model = quantized("fp8")
    source, weight = read_source(model, ReadOptions()), model.model.norm.weight
    weight.data = weight.data.repeat(2)[len(weight) :]
    source.require_storage()
    weight.untyped_storage().resize_(0)
    with pytest.raises(UnsupportedError, match=r"model\.norm\.weight has no storage"):
        source.require_storage()


def lines_run(work):
    lines = []

    def trace(frame, event, _):
        lines.append(event)
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(before)
    return len(lines)


@pytest.mark.parametrize(
    ("family", "size"), [("qwen3_moe", "num_experts"), ("llama", "num_hidden_layers")]
)
def test_no_python_runs_for_each_weight(family, size):
    def lines(count):
        source = read_source(quantized("int4_w4a16", family, **{size: count}), ReadOptions())
        passes = source.passes
        steps = source.changed, source.require_storage, source.deferred, source.tensors
        steps += source.trained.tensors, passes.watch_next, passes.bypasses
        return [lines_run(step) for step in steps]

    assert lines(2) == lines(6)
