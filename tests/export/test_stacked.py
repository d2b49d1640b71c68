"""Checkpoints that keep their experts stacked pack under the names of quantized releases."""

import logging
import re

import pytest
import torch
import transformers

import qexport
from qexport.export.encoder import Encoder
from qexport.wire.comparison import by_weight
from qexport.wire.decode import decode_weight
from tests.export.test_tables import Nowhere
from tests.support.cuda import simulator
from tests.support.exports import PACKED_LAYOUTS, by_modelopt, logits, rule, served
from tests.support.models import tokens, train
from tests.support.shrink import load
from tests.support.stacks import stacked, trained_stacks
from tests.support.sweeps import slow, slow_but

CT, FP8 = "compressed-tensors", (4, 3)
# Where engines' loaders look for each family's experts.
EXPERTS = {
    "qwen3_5_moe": "model.language_model.layers.1.mlp.experts",
    "qwen3_vl_moe": "model.language_model.layers.1.mlp.experts",
    "gemma4": "model.language_model.layers.1.experts",
    "granitemoe": "model.layers.1.block_sparse_moe.experts",
    "llama4": "language_model.model.layers.1.feed_forward.experts",
    "aria": "language_model.model.layers.1.mlp.experts",
    "jetmoe": "model.layers.1.mlp.experts",
}
FORMATS = [it for it in PACKED_LAYOUTS if it not in ("int4_awq", "fp8_kv")]


def sent_stacks(export):
    """[experts, output, input] for each stack that the trainer has, decoded."""
    plan, found = export.plan, {}
    sources = {spec.weight: spec.source for spec in plan.tensors}
    for name, tensors in by_weight(plan, dict(export)).items():
        if "codes" in tensors and (match := re.fullmatch(r"(.*)\[(\d+)\]", sources[name])):
            experts = found.setdefault(match[1], {})
            experts.setdefault(int(match[2]), []).append(decode_weight(plan, name, tensors))
    return [torch.stack([torch.cat(it[e]) for e in sorted(it)]) for it in found.values()]


def assert_sends_the_trained_stacks(export, model):
    sent, trained = sent_stacks(export), trained_stacks(model)
    assert len(sent) == len(trained) >= 2
    for ours, theirs in zip(sent, trained, strict=True):  # stored scales are rounded
        torch.testing.assert_close(ours, theirs.float(), rtol=2**-6, atol=0)


@pytest.mark.parametrize("family", [*list(EXPERTS)[:5], *slow("aria", "jetmoe")])
def test_each_expert_is_packed_under_its_own_name_and_served(family, tmp_path):
    model = stacked(family, "fp8_block_ue8m0")
    if family == "aria" and not trained_stacks(model):
        pytest.skip("this Transformers builds Aria's experts as ModelOpt cannot quantize them")
    export = qexport.export_for_rollout(model, layout="fp8")
    names = {spec.name for spec in export.plan.tensors if spec.name.startswith(EXPERTS[family])}
    assert names == {
        f"{EXPERTS[family]}.{expert}.{projection}_proj.{leaf}"
        for expert in range(4)
        for projection in ("gate", "up", "down")
        for leaf in ("weight", "weight_scale_inv")
    }
    assert_sends_the_trained_stacks(export, model)
    engine = served(export, tmp_path)
    assert torch.equal(logits(engine.model), logits(model))
    assert export.verify(engine).ok
    folded = qexport.export_for_rollout(model).plan  # with the amax of each expert
    assert not any(".experts.0." in spec.name for spec in folded.tensors)


@pytest.mark.parametrize(
    ("family", "recipe"),
    slow_but(
        [(family, recipe) for family in ("llama4_text", "granitemoe") for recipe in FORMATS],
        *(("llama4_text", it) for it in ("fp8", "fp8_channel", "int4_w4a16", "nvfp4")),
    ),
)
def test_every_layout_follows_training_and_reads_no_part(family, recipe, monkeypatch):
    model = stacked(family)
    if recipe == "nvfp4_experts" and not hasattr(model.model.layers[1], "feed_forward"):
        recipe = "nvfp4_w4a16"  # older Transformers do not call Granite's experts so
    qexport.quantize(model, recipe, calibration=[tokens()])
    exports = [qexport.export_for_rollout(model, layout=it) for it in PACKED_LAYOUTS[recipe]]
    exports[0].send(Nowhere())
    qexport.recalibrate(train(model, lr=0.01))
    for export in exports:
        assert_sends_the_trained_stacks(export, model)
    assert exports[0].verify().ok
    monkeypatch.setattr(Encoder, "encode", None)
    assert exports[0].send(Nowhere()).bytes_sent >= exports[0].plan.total_bytes


@pytest.mark.parametrize("family", ["nemotron_h", "jetmoe"])
def test_experts_that_modelopt_may_pass_over_train_through_their_quantizers(family):
    model, plain = stacked(family, "mxfp4"), stacked(family)
    stacks = [it for name, it in plain.named_parameters() if it.ndim == 3 and "conv" not in name]
    weights = dict(qexport.export_for_rollout(model, keep_attrs=False))
    for name, weight in plain.named_parameters():
        weight.data = weights.get(name, weights.get(name.replace("model", "backbone"), weight.data))
    for stack, trained in zip(stacks, trained_stacks(model), strict=True):
        stack.data = trained
    plain.config._experts_implementation = model.config._experts_implementation
    assert torch.equal(logits(model), logits(plain))
    train(model)
    assert all(it.grad.any() for it in model.parameters() if it.shape == stacks[0].shape)
    assert qexport.export_for_rollout(model, layout=CT).verify().ok


def test_a_transposed_stack_gets_a_scale_for_each_output():
    model = stacked("llama4_text", "fp8_channel", intermediate_size=128)  # so that it is square
    stack = model.model.layers[1].feed_forward.experts.down_proj  # it multiplies as `x @ stack[e]`
    tensors = dict(qexport.export_for_rollout(model, layout=CT))
    scales = tensors["model.layers.1.feed_forward.experts.2.down_proj.weight_scale"]
    torch.testing.assert_close(scales[:, 0], stack[2].detach().float().abs().amax(dim=0) / 448)


@pytest.mark.parametrize("kind", ["static", "dynamic"])
def test_modelopts_one_amax_for_each_expert_is_a_scale_for_each_tensor(kind):
    rules = [rule("*.experts.*weight_quantizer", num_bits=FP8, axis=0, type=kind)]
    model = by_modelopt(stacked("llama4_text"), rules)
    export = qexport.export_for_rollout(model, layout=CT)
    assert dict(export)["model.layers.1.feed_forward.experts.2.up_proj.weight_scale"].numel() == 1
    assert_sends_the_trained_stacks(export, model)


def test_a_model_without_quantizers_and_fp32_masters_give_the_same_bytes():
    expected = dict(qexport.export_for_rollout(stacked("llama4_text", "mxfp4"), layout=CT))
    for model in (stacked("llama4_text"), stacked("llama4_text").float()):
        export = qexport.export_for_rollout(model, layout=CT, recipe="mxfp4", dtype=torch.bfloat16)
        found = dict(export)
        assert all(torch.equal(found[name], it) for name, it in expected.items() if "exp" in name)


def test_a_layer_that_is_left_out_has_per_expert_names_too(tmp_path):
    model = stacked("llama4_text", "mxfp4")
    for name in ("gate_up_proj", "down_proj"):
        getattr(model.model.layers[0].feed_forward.experts, f"{name}_weight_quantizer").disable()
    export = qexport.export_for_rollout(model, layout=CT)
    up = "model.layers.0.feed_forward.experts.3.up_proj"
    stack = model.model.layers[0].feed_forward.experts.gate_up_proj
    assert torch.equal(dict(export)[f"{up}.weight"], stack[3].chunk(2, dim=1)[1].T)
    assert up in export.config["quantization_config"]["ignore"]
    assert torch.equal(logits(served(export, tmp_path).model), logits(model))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"axis": None, "type": "dynamic"}, "one amax over all the experts"),
        ({"axis": 2}, "follows other axes"),
    ],
)
def test_a_quantizer_that_mixes_a_stacks_experts_is_refused(settings, cause):
    rules = [rule("*.experts.*weight_quantizer", num_bits=FP8, **settings)]
    model = by_modelopt(stacked("llama4_text"), rules)
    with pytest.raises(qexport.UnsupportedError, match=f"experts.0.gate_proj.*{cause}"):
        qexport.export_for_rollout(model, layout=CT)


@pytest.mark.parametrize("recipe", [None, "mxfp4"])
def test_qwen3_vl_moe_folds_with_its_stacks_transposed_as_engines_read_them(recipe, tmp_path):
    model = stacked("qwen3_vl_moe", recipe, text_config={"moe_intermediate_size": 32})
    name = "model.language_model.layers.0.mlp.experts.gate_up_proj"
    export = qexport.export_for_rollout(model, keep_attrs=False)
    held = trained_stacks(model)[0] if recipe else model.get_parameter(name)
    assert torch.equal(dict(export)[name], held.mT)
    engine = served(export, tmp_path)
    assert export.verify(engine).ok
    assert all(torch.equal(logits(it), logits(model)) for it in (engine.model, load(tmp_path)))


def test_experts_that_get_no_quantizer_are_named(caplog):
    model = stacked("granitemoe")
    for layer in model.model.layers:  # a class that neither ModelOpt nor qexport knows
        holder = layer.block_sparse_moe.extra = torch.nn.Module()
        holder.up_proj, holder.num_experts = torch.nn.Parameter(torch.zeros(4, 32, 32)), 4
    with caplog.at_level(logging.WARNING):
        qexport.quantize(model, "mxfp4")
    assert "model.layers.0.block_sparse_moe.extra.up_proj and 1 more stacks" in caplog.text


def test_gpt_oss_is_what_transformers_reads_as_its_release(tmp_path):
    model = stacked("gpt_oss", "mxfp4_experts")
    export = qexport.export_for_rollout(model, layout="mxfp4")
    experts = "model.layers.0.mlp.experts."
    shapes = {it.name: it.shape for it in export.plan.tensors if it.name.startswith(experts)}
    assert {name.removeprefix(experts): shape for name, shape in shapes.items()} == {
        "gate_up_proj_blocks": (4, 512, 4, 16),
        "gate_up_proj_scales": (4, 512, 4),
        "gate_up_proj_bias": (4, 512),
        "down_proj_blocks": (4, 128, 8, 16),
        "down_proj_scales": (4, 128, 8),
        "down_proj_bias": (4, 128),
    }
    engine = served(export, tmp_path)
    theirs = load(tmp_path, quantization_config=transformers.Mxfp4Config(dequantize=True))
    stacks = [it.mT for it in theirs.parameters() if it.ndim == 3]
    assert len(stacks) >= 4
    assert all(map(torch.equal, stacks, trained_stacks(model)))
    assert torch.equal(logits(engine.model), logits(model))


@pytest.mark.parametrize(
    ("family", "recipe", "layout"),
    [("gpt_oss", "mxfp4_experts", "mxfp4"), ("qwen3_5_moe", "mxfp4", CT)],
)
def test_deltas_and_the_checks_of_an_engine(family, recipe, layout, tmp_path):
    model = stacked(family, recipe)
    export = qexport.export_for_rollout(model, layout=layout)
    engine = served(export, tmp_path)
    export.send(engine, delta=True)
    train(model, lr=1e-4)
    assert any(".experts." in it.name and not it.ok for it in export.verify(engine).layers)
    report = export.send(engine, delta=True)
    assert report.changed > 0
    assert report.bytes_sent < export.plan.total_bytes / 2
    assert torch.equal(logits(engine.model), logits(model))
    assert export.verify(engine).ok


@pytest.mark.parametrize(
    ("family", "recipe", "message"),
    [
        ("gpt_oss", "mxfp4", r"q_proj.*in 16 bits.*mxfp4_experts"),
        ("gpt_oss", "nvfp4_experts", "Layouts that work: folded, compressed-tensors, modelopt"),
        ("llama4_text", "mxfp4_experts", "gpt_oss only"),
    ],
)
def test_what_the_mxfp4_layout_refuses(family, recipe, message):
    with pytest.raises(qexport.UnsupportedError, match=message):
        qexport.export_for_rollout(stacked(family, recipe), layout="mxfp4")


def test_gpt_oss_in_another_layout_is_for_the_local_engine_only(caplog):
    with caplog.at_level(logging.WARNING):
        qexport.export_for_rollout(stacked("gpt_oss", "mxfp4"), layout=CT)
    assert re.search(r'vLLM cannot serve.*mxfp4_experts.*layout="mxfp4"', caplog.text)


@pytest.mark.gpu
@pytest.mark.simulated
def test_transposed_experts_on_a_gpu_take_the_same_launches_however_many():
    def launches(experts):
        sizes = {"num_local_experts": experts, "intermediate_size": 32}
        model = stacked("gpt_oss", "mxfp4_experts", **sizes)
        expected = dict(qexport.export_for_rollout(model, layout="mxfp4"))
        export = qexport.export_for_rollout(model.cuda(), layout="mxfp4")
        assert all(torch.equal(it.cpu(), expected[name]) for name, it in export)
        export.send(Nowhere())
        simulator.counts.clear()
        export.send(Nowhere())
        return simulator.totals()["launch"]

    assert launches(2) == launches(8) > 0
