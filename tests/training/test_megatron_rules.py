"""One recipe chooses the same layers at every parallelism, and in Transformers."""

import logging

import modelopt.torch.opt as mto
import pytest
import torch

import qexport
from tests.support.megatron_families import SHARDINGS, plain_model
from tests.support.megatron_served import trained_logits
from tests.support.models import tiny
from tests.support.ranks import run_ranks
from tests.support.ranks_checks import weight_only

ATTENTION = [f"self_attn.{it}_proj" for it in "qkvo"]
EXPERTS = [f"mlp.experts.{n}.{it}_proj" for n in range(4) for it in ("gate", "up", "down")]
ALL = {f"{layer}.{name}" for layer in range(2) for name in (*ATTENTION, *EXPERTS)}
# A pattern, what it leaves out, and whether Transformers knows it too.
RULES = [
    ("*layers.0.*", lambda it: it[0] == "0", True),
    ("*layers.1.*", lambda it: it[0] == "1", True),
    ("*self_attn*", lambda it: "self_attn" in it, True),
    ("model.layers.1.self_attn.o_proj*", lambda it: it == "1.self_attn.o_proj", True),
    ("*experts.3.*", lambda it: "experts.3" in it, True),
    ("*layers.1.mlp.experts.2.down_proj*", lambda it: it == "1.mlp.experts.2.down_proj", True),
    ("*experts.down_proj*", lambda it: "down_proj" in it, True),
    ("*self_attention*", lambda it: "self_attn" in it, False),
    ("decoder.layers.1.*local_experts.3.*", lambda it: it.startswith("1.mlp.experts.3"), False),
]


def without(pattern):
    config = weight_only(num_bits=8, axis=0)
    config["quant_cfg"].append({"quantizer_name": pattern, "enable": False})
    return config


def quantized_layers(model, pattern):
    plan = qexport.export_for_rollout(qexport.quantize(model, without(pattern))).plan
    return {name.removeprefix("model.layers.").removesuffix(".weight") for name in plan.schemes}


@pytest.mark.parametrize("sizes", SHARDINGS[1:], ids=str)
def test_a_rule_leaves_out_the_same_layers_at_every_parallelism(sizes):
    def work():
        for pattern, left_out, _ in RULES:
            found = quantized_layers(plain_model("qwen3_moe", **sizes), pattern)
            assert found == {it for it in ALL if not left_out(it)}, pattern

    run_ranks(2, work)


@pytest.mark.parametrize(("pattern", "left_out"), [it[:2] for it in RULES if it[2]])
def test_and_in_transformers(pattern, left_out):
    assert quantized_layers(tiny("qwen3_moe"), pattern) == {it for it in ALL if not left_out(it)}


def test_a_rule_that_matches_on_no_stage_is_reported(caplog):
    def work():
        with caplog.at_level(logging.WARNING):
            qexport.quantize(plain_model("llama", pp=2), without("*layers.1.*"))
            assert "No layer matches" not in caplog.text
            qexport.quantize(plain_model("llama", pp=2), without("*self_atn*"))
        assert "No layer matches '*self_atn*'" in caplog.text

    run_ranks(2, work)


def test_a_rule_for_one_part_of_a_fused_layer_is_refused_on_every_stage():
    def work():
        with pytest.raises(qexport.UnsupportedError, match="one quantizer for both"):
            qexport.quantize(plain_model("llama", pp=2), without("*layers.1.*k_proj*"))

    run_ranks(2, work)


def test_down_proj_is_not_megatrons_name_for_q_a_proj():
    found = run_ranks(1, lambda: quantized_layers(plain_model("deepseek_v3"), "*down_proj*"))[0]
    assert found == quantized_layers(tiny("deepseek_v3"), "*down_proj*")
    assert "0.self_attn.q_a_proj" in found


def test_nor_is_it_before_a_character_class():
    rule = "*down_proj.[wi]*"
    found = run_ranks(1, lambda: quantized_layers(plain_model("deepseek_v3"), rule))[0]
    assert "0.self_attn.q_a_proj" in found
    assert "0.mlp.down_proj" not in found


def test_a_rule_by_the_checkpoints_name_changes_no_other_rule():
    config = without("*down_proj.weight_quantizer")  # the shared experts', in Transformers
    before = qexport.export_for_rollout(qexport.quantize(tiny("qwen2_moe"), config)).plan.schemes
    config["quant_cfg"].append({"quantizer_name": "*layers.0.mlp.experts.3.*", "enable": False})
    after = qexport.export_for_rollout(qexport.quantize(tiny("qwen2_moe"), config)).plan.schemes
    assert {*after} == {it for it in before if "layers.0.mlp.experts.3." not in it}


def test_modelopt_restores_a_chain_that_the_checkpoints_name_chose():
    config = weight_only(num_bits=8, axis=0)
    stages = [{"num_bits": 4, "block_sizes": {-1: 32}}, {"num_bits": (4, 3), "axis": None}]
    config["quant_cfg"].append({"quantizer_name": "*self_attn*weight_quantizer", "cfg": stages})

    def work():
        (chunk,), (fresh,) = plain_model("llama"), plain_model("llama")
        with pytest.warns(UserWarning, match="restore would lose such chains if pipeline"):
            qexport.quantize(chunk, config)
        mto.restore_from_modelopt_state(fresh, mto.modelopt_state(chunk))
        fresh.load_state_dict(chunk.state_dict())
        assert len(fresh.decoder.layers[0].self_attention.linear_qkv.weight_quantizer) == 2
        assert torch.equal(trained_logits([fresh]), trained_logits([chunk]))

    run_ranks(1, work)
