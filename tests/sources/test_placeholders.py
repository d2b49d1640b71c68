"""Tensors of size 0."""

import peft
import pytest
import torch
from torch import nn

import qexport
from tests.support.exports import Recorder, logits, quantized, served
from tests.support.models import tiny

ONE = {"num_hidden_layers": 1}


@pytest.mark.parametrize(
    ("family", "name", "shape"),
    [
        ("qwen2", "model.layers.0.self_attn.q_proj.weight", (0,)),
        ("qwen2", "model.layers.0.self_attn.q_proj.weight", (0, 128)),
        ("qwen2", "model.layers.0.self_attn.q_proj.bias", (0,)),
        ("qwen2", "model.norm.weight", (0,)),
        ("qwen2", "model.embed_tokens.weight", (0, 0)),
        ("qwen3_moe", "model.layers.0.mlp.experts.down_proj", (0, 128, 128)),
    ],
)
def test_a_placeholder_is_refused_until_it_is_filled(family, name, shape):
    model = quantized("int4_w4a16", family, **ONE)
    export, parameter = qexport.export_for_rollout(model), model.get_parameter(name)
    values, parameter.data = parameter.data, parameter.data.new_empty(shape)
    for use in (lambda: export.send(Recorder()), lambda: qexport.export_for_rollout(model)):
        with pytest.raises(qexport.UnsupportedError, match=f"{name} has the shape .* placeholder"):
            use()
    parameter.data = values
    assert export.verify().ok


def test_an_emptied_adapter_is_refused():
    model = peft.get_peft_model(tiny(**ONE), peft.LoraConfig(r=4, target_modules=["q_proj"]))
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.data = torch.empty(0)
    with pytest.raises(qexport.UnsupportedError, match=r"q_proj.weight's adapter .* placeholder"):
        qexport.export_for_rollout(model)


def test_a_model_with_no_shared_expert_is_served(tmp_path):
    model = qexport.quantize(tiny("deepseek_v3", n_shared_experts=0), "nvfp4_experts")
    export = qexport.export_for_rollout(model)
    assert dict(export)["model.layers.1.mlp.shared_experts.up_proj.weight"].shape == (0, 128)
    assert torch.equal(logits(served(export, tmp_path).model), logits(model))


def test_an_empty_parameter_of_the_users_own_is_exported():
    model = tiny(**ONE)
    model.model.device_tracker = nn.Parameter(torch.empty(0, dtype=torch.bfloat16))
    export = qexport.export_for_rollout(model)
    export.send(sender := Recorder())
    assert sender.tensors["model.device_tracker"].shape == (0,)
    assert export.verify().ok
