import json

import pytest
import torch
import transformers

import qexport
from tests.support.exports import logits, quantized
from tests.support.models import tiny

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LINEAR = {"rope_type": "linear", "factor": 8.0}
BY_LAYER = {
    "full_attention": {**LINEAR, "rope_theta": 2e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 2e4},
}
OLDER_KEYS = ("rope_theta", "rope_scaling", "rope_local_base_freq", "num_experts")


@pytest.mark.parametrize(
    ("family", "rope", "expected"),
    [
        ("llama", {"rope_type": "default", "rope_theta": 1e6}, {"rope_theta": 1e6}),
        (
            "qwen3_moe",
            {**YARN, "rope_theta": 5e5},
            {"rope_theta": 5e5, "rope_scaling": YARN, "num_experts": 4},
        ),
        (
            "gemma3_text",
            BY_LAYER,
            {"rope_theta": 2e6, "rope_scaling": LINEAR, "rope_local_base_freq": 2e4},
        ),
    ],
    ids=["llama", "qwen3_moe", "gemma3"],
)
def test_a_saved_config_has_the_keys_of_transformers_4_too(family, rope, expected, tmp_path):
    model = tiny(family, rope_parameters=json.loads(json.dumps(rope)))
    export = qexport.export_for_rollout(model)
    export.save(tmp_path)
    saved = json.loads((tmp_path / "config.json").read_text())
    assert {key: saved[key] for key in OLDER_KEYS if key in saved} == expected
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert loaded.config.rope_parameters == model.config.rope_parameters
    assert qexport.export_for_rollout(loaded).plan.fingerprint == export.plan.fingerprint


@pytest.mark.skipif(
    not hasattr(transformers.GenerationMixin, "_optimize_model_for_decode"),
    reason="this Transformers does not switch experts while it decodes",
)
def test_experts_stay_quantized_while_generate_decodes_on_a_gpu(monkeypatch):
    model, plain = quantized("int4_w4a16", "qwen3_moe"), tiny("qwen3_moe")
    plain.set_experts_implementation("grouped_mm")
    expected = logits(model)
    monkeypatch.setattr(type(model), "device", torch.device("cuda"))
    with model._optimize_model_for_decode(), plain._optimize_model_for_decode():
        monkeypatch.undo()
        assert plain.config._experts_implementation == "batched_mm"
        assert torch.equal(logits(model), expected)
