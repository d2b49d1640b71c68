"""`LocalEngine` and `sample` on checkpoints whose config, names or arguments are unusual."""

import json
import math

import peft
import pytest
import torch
import transformers

import qexport
from qexport.wire.checkpoint import stored_names
from qexport.wire.config import check_config
from tests.support.exports import calibrate, logits, served
from tests.support.shrink import shrunk, shrunk_folder

PROMPTS = [[5, 6, 7, 8, 9, 10, 11], [12, 13, 14]]


def assert_served(model, folder):
    export = qexport.export_for_rollout(model)
    engine = served(export, folder)
    assert torch.equal(logits(engine.model), logits(model))
    for parameter in model.parameters():
        parameter.data *= 1.25
    export.send(engine)
    assert torch.equal(logits(engine.model), logits(model))
    return export, engine


@pytest.mark.parametrize("family", ["nemotron_h", "falcon_h1", "mamba2"])
def test_a_config_that_holds_infinity(family, tmp_path):
    export, engine = assert_served(shrunk(family, time_step_limit=[0.0, math.inf]), tmp_path)

    assert engine.model.config.time_step_limit[1] == math.inf
    json.dumps(export.config, allow_nan=False)
    started_from = transformers.AutoConfig.from_pretrained(tmp_path).to_dict()
    assert started_from["time_step_limit"][1] == math.inf
    check_config(export.plan, started_from)
    with pytest.raises(qexport.UnsupportedError, match="time_step_limit"):
        check_config(export.plan, started_from | {"time_step_limit": [0.0, 100.0]})


@pytest.mark.parametrize("family", ["gemma3", "mistral3", "internvl", "kimi_k25"])
def test_a_multimodal_model_with_a_tied_head(family, tmp_path):
    _, engine = assert_served(shrunk(family, tied=True), tmp_path)

    assert engine.model.get_output_embeddings().weight is engine.model.get_input_embeddings().weight
    assert not [name for name in stored_names(tmp_path) if "lm_head" in name]


@pytest.mark.parametrize("family", ["qwen3_5_moe", "gemma3"])
def test_a_checkpoint_that_loads_without_the_familys_conversions(family, tmp_path):
    """Qwen3.5-MoE's release keeps its experts stacked, and Transformers saves them one by one."""
    assert_served(shrunk(family, converted=False), tmp_path)

    assert set(stored_names(tmp_path)) == set(stored_names(shrunk_folder(family, converted=False)))


@pytest.mark.parametrize("family", ["granitemoe", "step3p7"])
def test_a_stack_that_is_called_weight_keeps_each_experts_amax(family, tmp_path):
    model = qexport.quantize(shrunk(family), "fp8", calibration=calibrate)
    export, _ = assert_served(model, tmp_path)

    held = {float(it) for name, it in model.state_dict().items() if name.endswith("_amax")}
    assert {float(it) for name, it in export if name.endswith("_amax")} == held


def test_the_language_model_of_a_multimodal_checkpoint(tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(shrunk_folder("qwen3_5"))
    assert_served(model, tmp_path)


@pytest.mark.parametrize(
    "family", ["gemma3", "mistral3", "minimax_m3_vl", "qwen2_5_vl", "exaone4_5", "granite4_vision"]
)
@torch.no_grad()
def test_an_image_text_model_samples_from_text(family, tmp_path):
    model = shrunk(family, torch.float32)
    engine = served(qexport.export_for_rollout(model), tmp_path)

    for samples in (1, 3, 2):  # M-RoPE keeps an offset for each row of the last call
        rollouts = qexport.sample(engine, PROMPTS, max_tokens=2, samples=samples, seed=0)
        scores = rollouts.score(model(input_ids=rollouts.inputs).logits)
        torch.testing.assert_close(scores, rollouts.logprobs, atol=1e-3, rtol=0)


def test_an_image_text_model_is_calibrated_and_scored_on_text(tmp_path):
    config = peft.LoraConfig(r=2, target_modules=r".*language_model.*q_proj")
    model = peft.get_peft_model(shrunk("mistral3", torch.float32), config)
    qexport.quantize(model, "fp8", calibration=[torch.tensor(PROMPTS[:1])])
    export = qexport.export_for_rollout(model)

    report = qexport.find_mismatch(model, export, served(export, tmp_path), PROMPTS, max_tokens=1)

    assert report.max_gap < 1e-3


@pytest.mark.gpu
def test_a_table_that_no_checkpoint_holds_reaches_the_gpu(tmp_path):
    model = shrunk("gptj")
    engine = qexport.LocalEngine(qexport.export_for_rollout(model).save(tmp_path), device="cuda")

    held, loaded = (next(it.buffers()) for it in (engine.model, model))
    assert held.is_cuda
    assert torch.equal(held.cpu(), loaded)
