"""What an engine's layers could not hold is refused, and each remedy works."""

import logging
import re

import pytest
import torch
import yaml

import qexport
from qexport import UnsupportedError
from qexport.engines.checks import check_layout
from qexport.wire import layers
from tests.support.exports import by_modelopt, logits, quantized, rule, served
from tests.support.families import SETTINGS, family_model
from tests.support.models import tiny, train

CT = "compressed-tensors"
INT4 = {"num_bits": 4, "block_sizes": {-1: 32}}
QKV = ("q_proj", "k_proj", "v_proj")
# What vLLM loads into one layer, by the checkpoint's names.
GROUPS = {
    "deepseek_v4": ("layers.0.attn", ("wq_a", "wkv")),
    "glm5_next": ("layers.0.self_attn", (*QKV, "b_proj", "f_a_proj", "g_a_proj")),
    "kimi_linear": ("layers.0.self_attn", (*QKV, "b_proj", "f_a_proj")),
    "minimax_m3_vl": ("layers.1.self_attn", (*QKV, "index_q_proj", "index_k_proj")),
    "olmo_hybrid": ("layers.0.linear_attn", (*QKV, "g_proj")),
}


def global_scales(export, parent, leaves):
    names = tuple(f"{parent}.{leaf}.weight_scale_2" for leaf in leaves)
    found = [tensor.item() for name, tensor in export if name.endswith(names)]
    assert len(found) == len(leaves)
    return set(found)


@pytest.mark.parametrize("family", GROUPS)
def test_a_familys_fused_layers_get_one_scale(family):
    model, (parent, leaves) = qexport.quantize(family_model(family), "nvfp4_w4a16"), GROUPS[family]
    export = qexport.export_for_rollout(model, layout="modelopt")
    (before,) = global_scales(export, parent, leaves)
    for name, weight in model.named_parameters():
        if re.search(r"\.(k_proj|kv_proj)\.weight", name):
            weight.data *= 4
    qexport.recalibrate(model)
    (after,) = global_scales(export, parent, leaves)
    assert after > 2 * before


def test_a_familys_group_with_two_scales_is_refused_until_it_is_recalibrated():
    model = qexport.quantize(family_model("kimi_linear"), "nvfp4_w4a16")
    model.model.layers[0].self_attn.forget_gate.f_a_proj.weight_quantizer._amax /= 2
    with pytest.raises(UnsupportedError, match=r"f_a_proj\.weight has .*recalibrate"):
        qexport.export_for_rollout(model, layout="modelopt")
    export = qexport.export_for_rollout(qexport.recalibrate(model), layout="modelopt")
    assert len(global_scales(export, *GROUPS["kimi_linear"])) == 1


def test_a_group_that_the_tables_lack_is_refused_until_it_is_declared(tmp_path):
    model = quantized("nvfp4_w4a16")
    model.model.layers[0].self_attn.o_proj.weight.data *= 2
    export = qexport.export_for_rollout(qexport.recalibrate(model), layout="modelopt")
    group = [f"model.layers.0.self_attn.{leaf}" for leaf in ("o_proj", "v_proj")]
    with pytest.raises(UnsupportedError, match="one scale") as refusal:
        layers.check_fused(export.plan, [group])
    assert len(global_scales(export, "layers.0.self_attn", (*QKV, "o_proj"))) == 2
    remedy = re.search(r"Set (.*) and call (\S*),", str(refusal.value))
    exec("\n".join(remedy.groups()), {"model": model, "qexport": qexport})
    layers.check_fused(export.plan, [group])
    qexport.recalibrate(train(model))
    assert len(global_scales(export, "layers.0.self_attn", (*QKV, "o_proj"))) == 1
    assert torch.equal(logits(served(export, tmp_path).model), logits(model))


@pytest.mark.parametrize("declared", ["q_proj", ["q_proj", "o_proj"], [["o_proj"]], [["a.b", "c"]]])
def test_a_malformed_declaration_is_refused(declared):
    model = quantized("nvfp4_w4a16")
    model.config.qexport_fused = declared
    with pytest.raises(qexport.InputError, match=r"config\.qexport_fused must list"):
        qexport.recalibrate(model)


def assert_only_servers_refuse(model, layout, cause, caplog, tmp_path, engines=("vLLM", "SGLang")):
    with caplog.at_level(logging.WARNING, "qexport"):
        export = qexport.export_for_rollout(model, layout=layout)
    assert re.search(f"vLLM cannot serve .*{cause}", caplog.text)
    torch.testing.assert_close(logits(served(export, tmp_path).model), logits(model))
    for engine in engines:
        with pytest.raises(UnsupportedError, match=cause) as refusal:
            check_layout(export.plan, engine)
    check_layout(qexport.export_for_rollout(model).plan, "vLLM")
    return str(refusal.value)


def test_a_partly_quantized_group(caplog, tmp_path):
    rules = [rule("*proj.weight_quantizer", **INT4), rule("*attn.[ab]_proj*")]
    model = by_modelopt(
        family_model("olmo_hybrid", torch.float32), rules, rule("*linear_attn.g_proj*")
    )
    cause = r"q_proj and \S*g_proj as one layer.*no quantizer\. Quantize them alike"
    assert_only_servers_refuse(qexport.recalibrate(model), CT, cause, caplog, tmp_path)
    alike = qexport.recalibrate(by_modelopt(family_model("olmo_hybrid", torch.float32), rules))
    check_layout(qexport.export_for_rollout(alike, layout=CT).plan, "vLLM")


@pytest.mark.parametrize("family", sorted(SETTINGS.keys() - {"hy_v4"}))  # its experts are stacked
def test_shipped_recipes_pack_only_what_vllm_has_parameters_for(family, caplog):
    model = qexport.quantize(family_model(family), "nvfp4_w4a16")
    plan = qexport.export_for_rollout(model, layout="modelopt").plan
    assert plan.schemes
    assert not [it for it in plan.schemes if re.search(r"weights_proj|indexer\.wk|compressor", it)]
    check_layout(plan, "vLLM")
    assert "cannot serve" not in caplog.text


def test_a_layer_that_vllm_keeps_in_16_bits(caplog, tmp_path):
    rules = [rule(f"*{it}.weight_quantizer", **INT4) for it in ("weights_proj", "o_proj")]
    model, cause = (
        by_modelopt(family_model("glm_moe_dsa", torch.float32), rules),
        "weights_proj in 16 bits",
    )
    message = assert_only_servers_refuse(model, CT, cause, caplog, tmp_path, ["vLLM"])
    remedy = yaml.safe_load(re.search("Add (.*) to the recipe", message)[1])
    model = by_modelopt(family_model("glm_moe_dsa", torch.float32), rules, remedy)
    check_layout(qexport.export_for_rollout(model, layout=CT).plan, "vLLM")


def test_an_engines_own_answer_is_checked():
    plan = qexport.export_for_rollout(quantized("int4_w4a16"), layout=CT).plan
    layers.check_unquantized(plan, ["lm_head"])
    layers.check_known(plan, [])
    with pytest.raises(UnsupportedError, match="o_proj in 16 bits"):
        layers.check_known(plan, ["model.layers.0.self_attn.o_proj.weight_scale"])
    with pytest.raises(UnsupportedError, match=r"no parameter for model\.norm\.weight"):
        layers.check_known(plan, ["model.norm.weight"])


@pytest.mark.parametrize("layout", ["fp8", CT])
def test_blocks_that_end_inside_a_fused_layer(layout, caplog, tmp_path):
    cause = "k_proj and .*64 rows.*fp8_channel"
    model = quantized("fp8_block", dtype=torch.float32)
    assert_only_servers_refuse(model, layout, cause, caplog, tmp_path)
    check_layout(qexport.export_for_rollout(quantized("fp8_channel"), layout=CT).plan, "vLLM")


def test_the_last_part_of_a_fused_layer_may_end_inside_a_block():
    model = quantized("fp8_block", "deepseek_v3")
    assert model.model.layers[0].self_attn.kv_a_proj_with_mqa.out_features % 128
    check_layout(qexport.export_for_rollout(model, layout="fp8").plan, "vLLM")


@pytest.mark.parametrize("recipe", ["fp8_channel", "fp8_block"])
def test_experts_that_modelopts_loaders_lack(recipe, caplog, tmp_path):
    model = quantized(recipe, "qwen3_moe", torch.float32, num_key_value_heads=4)
    cause = 'has no experts in .*layout="compressed-tensors"'
    assert_only_servers_refuse(model, "modelopt", cause, caplog, tmp_path, ["vLLM"])
    check_layout(qexport.export_for_rollout(model, layout=CT).plan, "vLLM")


def test_a_kv_cache_that_would_ignore_its_scales(caplog):
    plan = qexport.export_for_rollout(quantized("fp8_kv"), layout="fp8").plan
    assert "--kv-cache-dtype fp8_e4m3" in caplog.text
    for dtype in ("auto", torch.bfloat16, "fp8_e5m2"):
        with pytest.raises(UnsupportedError, match="--kv-cache-dtype fp8_e4m3"):
            layers.check_kv_cache(plan, dtype)
    layers.check_kv_cache(plan, "fp8_e4m3")
    layers.check_kv_cache(qexport.export_for_rollout(tiny()).plan, "auto")
