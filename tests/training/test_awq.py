import modelopt.torch.quantization as mtq
import peft
import pytest
import torch
from torch import nn

import qexport
from qexport.training.loaders.recipes import load_recipe
from tests.support.models import tiny, tokens

SHARED_EXPERT = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
    "shared_expert_intermediate_size": 128,
}


def scaled(model):
    return {name.split(".")[-3] for name in model.state_dict() if name.endswith("_pre_quant_scale")}


def assert_same_function(model, inputs, expected):
    mtq.disable_quantizer(model, "*")
    torch.testing.assert_close(model(inputs)[0], expected[0], atol=3e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("family", "changes", "left"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}, set()),
        ("qwen3_moe", {}, set()),
        ("deepseek_v3", {}, set()),  # latent attention; a router reads the shared expert's input
        ("qwen2_moe", SHARED_EXPERT, set()),
        ("gemma2", {"head_dim": 32}, set()),  # its norms multiply by 1 + weight
        ("phi3", {"pad_token_id": 0}, set()),  # fused qkv and gate_up
        ("olmo2", {}, {"q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"}),  # norms come after
        ("gpt_neox", {}, {"dense", "dense_4h_to_h"}),  # interleaved qkv; GELU between the layers
    ],
)
def test_scales_fold_wherever_the_function_stays_the_same(family, changes, left, caplog):
    model, plain = (tiny(family, torch.float32, **changes) for _ in range(2))
    qexport.quantize(model, "int4_awq", calibration=tokens())
    assert scaled(model) == left
    assert ("can take its AWQ scale" in caplog.text) == bool(left)
    layers = [each for each in model.modules() if isinstance(each, nn.Linear)]
    for layer in layers:
        if layer.weight_quantizer.is_enabled:
            amax = layer.weight.view(-1, 32).abs().amax(1, keepdim=True)
            assert torch.equal(layer.weight_quantizer.amax, amax)
    first = next(each for each in plain.modules() if isinstance(each, nn.Linear))
    assert not torch.allclose(layers[0].weight, first.weight)
    assert_same_function(model, tokens(seed=1), plain(tokens(seed=1)))


class Block(nn.Module):
    def __init__(self, leak):
        super().__init__()
        self.leak, self.norm, self.layer = leak, nn.LayerNorm(64), nn.Linear(64, 64)
        self.norm.bias.data.normal_()

    def forward(self, inputs):
        normed = self.norm(inputs)
        return self.layer(normed) + self.leak * normed


@pytest.mark.parametrize(("leak", "left"), [(0, set()), (1e-3, {"layer"})])
def test_a_norm_whose_output_also_goes_elsewhere_takes_no_scale(leak, left):
    torch.manual_seed(0)
    model, inputs = Block(leak), torch.randn(1, 64, 64) * torch.rand(64) ** 4
    expected = model(inputs)
    qexport.quantize(model, "int4_awq", calibration=lambda model: model(inputs))
    assert scaled(model) == left
    assert_same_function(model, inputs, expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_folded_scales_keep_the_gain_of_modelopts_own(family, dtype):
    def outliers():
        model = tiny(family, dtype, head_dim=32)
        for name, parameter in model.named_parameters():
            if "layernorm" in name:
                parameter.data[::16] = 8
        return model

    def error(model):
        return (model(tokens(seed=1)).logits - expected).float().norm()

    def loop(model):
        model.generate(tokens(4, 32), max_new_tokens=1)  # so the replayed call has a cache

    expected = outliers()(tokens(seed=1)).logits
    ours = qexport.quantize(outliers(), "int4_awq", calibration=loop)
    recipe = load_recipe("int4_awq")
    theirs = {"quant_cfg": recipe.rules, "algorithm": recipe.algorithm}
    assert scaled(ours) == set()
    assert error(ours) < 1.25 * error(mtq.quantize(outliers(), theirs, loop))
    assert error(ours) < error(qexport.quantize(outliers(), "int4_w4a16"))


def test_scales_are_kept_where_activations_are_quantized():
    model = qexport.quantize(tiny(), mtq.W4A8_AWQ_BETA_CFG, calibration=tokens())
    assert len(scaled(model)) == 7


def test_awq_under_lora_is_refused():
    model = peft.get_peft_model(tiny(), peft.LoraConfig(r=4, target_modules=["q_proj"]))
    with pytest.raises(qexport.UnsupportedError, match=r"LoRA.*int4_w4a16"):
        qexport.quantize(model, "int4_awq", calibration=tokens())
