"""Mixtures whose stacks of experts the first release quantized or sent in another way."""

import modelopt.torch.opt as mto
import pytest
import torch
import transformers
from safetensors.torch import load_file

import qexport
from qexport.cli import main
from tests.first_release import FILES

STACKS, RECIPE = FILES / "stacks", FILES / "recipes/fp8_channel.yaml"


def built(family):
    config = transformers.AutoConfig.from_pretrained(STACKS / family)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def state_dict(family):
    return torch.load(STACKS / family / "modelopt.pth", weights_only=False)["model_state_dict"]


@torch.no_grad()
def logits(model):
    return model(input_ids=torch.arange(3, 11)[None]).logits


def assert_computes_as_then(model, family):
    then = load_file(STACKS / f"{family}.safetensors")["logits"]
    torch.testing.assert_close(logits(model), then, rtol=0, atol=0.01)


@pytest.mark.parametrize("family", ["jetmoe", "gpt_oss"])
def test_a_modelopt_checkpoint_keeps_its_own_quantizers_and_so_does_a_new_one(family, tmp_path):
    new = qexport.quantize(built(family), RECIPE)
    mto.save(new, tmp_path / "new.pth")
    old = mto.restore(built(family), STACKS / family / "modelopt.pth")
    torch.testing.assert_close(old.state_dict(), state_dict(family), rtol=0, atol=0)
    assert_computes_as_then(old, family)
    assert qexport.export_for_rollout(old, layout="compressed-tensors").verify().ok
    assert torch.equal(logits(mto.restore(built(family), tmp_path / "new.pth")), logits(new))


def test_a_state_dict_with_one_amax_for_each_expert_rounds_as_it_did():
    old = mto.restore(built("gpt_oss"), STACKS / "gpt_oss/modelopt.pth")
    model = qexport.quantize(built("gpt_oss"), RECIPE)
    model.load_state_dict(state_dict("gpt_oss"))
    assert torch.equal(logits(model), logits(old))
    assert qexport.export_for_rollout(model, layout="compressed-tensors").verify().ok


def test_a_state_dict_without_expert_quantizers_lacks_only_their_amax():
    model = qexport.quantize(built("jetmoe"), RECIPE)
    missing, unexpected = model.load_state_dict(state_dict("jetmoe"), strict=False)
    assert not unexpected
    assert all("_linear.weight_quantizers." in name for name in missing)
    stack = qexport.recalibrate(model).model.layers[0].mlp.input_linear
    assert torch.equal(stack.weight_quantizers[1].amax[:, 0], stack.weight[1].abs().amax(dim=1))


def test_an_export_with_qwen3_vl_moes_stacks_as_transformers_holds_them_is_served():
    assert_computes_as_then(qexport.LocalEngine(STACKS / "qwen3_vl_moe").model, "qwen3_vl_moe")
    assert main(["verify", str(STACKS / "qwen3_vl_moe")]) == 0
