import copy

import peft
import pytest
import torch

import qexport
from tests.support.exports import (
    by_modelopt,
    differences,
    logits,
    quantized,
    rule,
    snapshot,
    trained_experts,
    trained_weights,
)
from tests.support.models import tiny, train
from tests.support.numbers import same_bits

LORA = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
HEAD = rule("lm_head.weight_quantizer", num_bits=4, block_sizes={-1: 32})
MODELS = {
    "dense": lambda: quantized("fp8_kv", dtype=torch.float32),
    "experts": lambda: quantized("nvfp4", "qwen3_moe", torch.float32),
    "one quantizer for a stack": lambda: quantized(
        "int4_w4a16", "gpt_oss", torch.float32, num_local_experts=4, head_dim=32
    ),
    "awq": lambda: by_modelopt(tiny(dtype=torch.float32), "INT4_AWQ_CFG"),
    "w4a8": lambda: by_modelopt(tiny(dtype=torch.float32), "W4A8_AWQ_BETA_CFG"),
    "tied head": lambda: by_modelopt(tiny(dtype=torch.float32, tie_word_embeddings=True), [HEAD]),
    "lora first": lambda: qexport.quantize(
        peft.get_peft_model(tiny(dtype=torch.float32), LORA), "int4_w4a16"
    ),
    "lora last": lambda: peft.get_peft_model(quantized("mxfp4", dtype=torch.float32), LORA),
}


def assert_same_logits(model, expected):
    torch.testing.assert_close(logits(model), expected, atol=2e-5, rtol=0)


def weight_quantizers_in_use(model):
    modules = model.named_modules()
    return [n for n, m in modules if "weight_quantizer" in n and getattr(m, "is_enabled", False)]


@pytest.mark.parametrize("kind", MODELS)
def test_keeping_attributes_keeps_the_function_and_the_amax(kind):
    model = MODELS[kind]()
    expected = logits(model)
    attributes = {name: it for name, it in model.state_dict().items() if "quantizer" in name}
    assert qexport.fold_weights(model, keep_attrs=True) is model
    assert weight_quantizers_in_use(model) == []
    assert_same_logits(model, expected)
    state = model.state_dict()
    assert all(same_bits(state[name], it) for name, it in attributes.items())


@pytest.mark.parametrize("kind", MODELS)
def test_dropping_attributes_leaves_a_plain_model(kind):
    model = MODELS[kind]()
    reference = copy.deepcopy(model)
    for name, module in reference.named_modules():
        if name.endswith(("input_quantizer", "bmm_quantizer")):
            module.disable()
    qexport.fold_weights(model)
    assert not any("quantizer" in name for name in model.state_dict())
    assert_same_logits(model, logits(reference))


def test_the_weights_are_the_trainers_and_stay_where_they_were():
    model = train(quantized("int4_w4a16", "qwen3_moe"))
    expected = trained_weights(model) | trained_experts(model)
    addresses = [parameter.data_ptr() for parameter in model.parameters()]
    qexport.fold_weights(model)
    tensors = dict(qexport.export_for_rollout(model))
    assert all(same_bits(tensors[name], weight) for name, weight in expected.items())
    assert [parameter.data_ptr() for parameter in model.parameters()] == addresses


def test_a_tied_head_is_untied_for_good():
    model = MODELS["tied head"]()
    embedding = model.model.embed_tokens.weight.clone()
    qexport.fold_weights(model).tie_weights()
    assert torch.equal(model.model.embed_tokens.weight, embedding)
    assert not torch.equal(model.lm_head.weight, embedding)


def test_a_bad_value_stops_it_before_the_first_weight():
    model = quantized("fp8_channel")
    model.model.layers[1].mlp.down_proj.weight.data[0, 0] = torch.inf
    before = snapshot(model)
    with pytest.raises(qexport.BadValueError, match=r"layers\.1\.mlp\.down_proj"):
        qexport.fold_weights(model)
    assert differences(before, snapshot(model)) == []


@pytest.mark.parametrize("kind", MODELS)
def test_folded_computes_the_same_and_restores_everything(kind):
    model = train(MODELS[kind]())
    expected, before = logits(model), snapshot(model)
    with qexport.folded(model):
        assert weight_quantizers_in_use(model) == []
        assert_same_logits(model, expected)
    with pytest.raises(KeyError), qexport.folded(model):
        raise KeyError
    assert differences(before, snapshot(model)) == []
    assert not torch.equal(logits(train(model)), expected)


def test_an_export_after_folded_is_what_it_was_before():
    model = quantized("int4_w4a16")
    export = qexport.export_for_rollout(model, layout="compressed-tensors")
    expected = dict(export)
    with qexport.folded(model), pytest.raises(qexport.UnsupportedError, match="outside the block"):
        dict(export)
    assert all(same_bits(it, expected[name]) for name, it in export)
