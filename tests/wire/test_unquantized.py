"""A plan says which layers are unquantized, and why."""

import dataclasses
import json

import pytest
import torch
import transformers

import qexport
from qexport.wire.unquantized import unquantized_layers
from tests.first_release import lines
from tests.support.exports import by_modelopt, rule
from tests.support.models import tiny
from tests.support.shrink import shrunk

INT8 = {"num_bits": 8, "axis": 0}


def reasons(plan):
    found = (line.partition(" unquantized, ") for line in plan.summary().splitlines())
    return {
        rest.split(": ")[0]: (int(count.replace(",", "")), rest.split(": ")[1])
        for count, _, rest in found
        if rest
    }


@pytest.mark.parametrize("layout", ["folded", "compressed-tensors"])
def test_each_reason_of_a_multimodal_hybrid_mixture(layout):
    model = qexport.quantize(shrunk("qwen3_5_moe"), "fp8_channel")
    plan, layers = qexport.export_for_rollout(model, layout=layout).plan, model.get_decoder().layers
    linear = sum(hasattr(layer, "linear_attn") for layer in layers)
    tower = sum(it.dim() > 1 for it in model.model.visual.parameters())
    each = "model.language_model.layers.*"
    assert reasons(plan) == {
        "embedding or head": (2, "model.language_model.embed_tokens, lm_head"),
        "outside the decoder layers": (tower, "model.visual.*"),
        "router or shared expert's gate": (
            2 * len(layers),
            f"{each}.mlp.{{gate,shared_expert_gate}}",
        ),
        "convolution": (linear, f"{each}.linear_attn.conv1d"),
        "not covered by the recipe": (2 * linear, f"{each}.linear_attn.{{in_proj_b,in_proj_a}}"),
    }
    assert plan.summary() in str(plan)


def test_layers_that_vllm_cannot_quantize_are_told_from_the_recipes_choice():
    model = qexport.quantize(shrunk("glm_moe_dsa"), "fp8_channel")
    count, names = reasons(qexport.export_for_rollout(model).plan)["vLLM keeps it in 16 bits"]
    assert names == "model.layers.*.self_attn.indexer.{wk,weights_proj}"
    assert count == 2 * sum(name.endswith(".indexer") for name, _ in model.named_modules())


@pytest.mark.parametrize(
    ("family", "names"),
    [("dbrx", ".*.ffn.experts.mlp.{w1,v1,w2}"), ("deepseek_v4", ".*.attn.wo_a")],
)
def test_weights_that_get_no_quantizer_are_told_from_the_recipes_choice(family, names):
    if family == "dbrx":
        attention = {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}
        experts = {"ffn_hidden_size": 32, "moe_num_experts": 2}
        config = transformers.DbrxConfig(
            d_model=32, n_heads=2, n_layers=2, attn_config=attention, ffn_config=experts
        )
        model = transformers.AutoModelForCausalLM.from_config(config)
    else:
        model = shrunk(family)
    plan = qexport.export_for_rollout(qexport.quantize(model, "fp8_channel")).plan
    assert reasons(plan)["ModelOpt has no quantizer for it"][1].endswith(names)


def test_it_is_brief_for_as_many_layers_and_experts_as_a_30b_mixture_has():
    config = transformers.Qwen3MoeConfig(num_hidden_layers=48, num_experts=128)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    plain = qexport.export_for_rollout(model).plan
    attention = {it.name: None for it in plain.tensors if ".self_attn." in it.name}
    assert reasons(dataclasses.replace(plain, schemes=attention)) == {
        "embedding or head": (2, "model.embed_tokens, lm_head"),
        "router or shared expert's gate": (48, "model.layers.*.mlp.gate"),
        "not covered by the recipe": (
            48 * 128 * 3,
            "model.layers.*.mlp.experts.*.{gate_proj,up_proj,down_proj}",
        ),
    }


def test_single_layers_and_a_tied_head_are_named():
    rules = [rule("*layers*weight_quantizer", **INT8), rule("*layers.[0124].mlp.down_proj*")]
    model = by_modelopt(tiny(num_hidden_layers=6, tie_word_embeddings=True), rules)
    assert reasons(qexport.export_for_rollout(model).plan) == {
        "embedding or head": (2, "model.embed_tokens, lm_head"),
        "not covered by the recipe": (4, "model.layers.{0..2,4}.mlp.down_proj"),
    }


def test_the_decoder_is_not_taken_for_a_tower_if_only_the_tower_is_quantized():
    model = by_modelopt(shrunk("gemma3"), [rule("*vision*mlp*weight_quantizer", **INT8)])
    found = unquantized_layers(qexport.export_for_rollout(model).plan)
    assert len(found["not covered by the recipe"]) == 7 * len(model.get_decoder().layers)
    assert all("language_model" not in name for name in found["outside the decoder layers"])


def test_a_plain_model_lists_nothing():
    assert len(qexport.export_for_rollout(tiny()).plan.summary().splitlines()) == 1


def test_a_plan_of_the_first_release_is_explained_too():
    line = next(it for it in lines("plans.jsonl") if it["recipe"] == "nvfp4_experts")
    found = reasons(qexport.Plan.from_json(json.dumps(line["plan"])))
    assert found["router or shared expert's gate"] == (1, "model.layers.*.mlp.gate")
    assert found["not covered by the recipe"][0] == 4
