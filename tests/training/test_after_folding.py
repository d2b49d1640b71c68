"""A folded model is packed after `quantize`, or refused; and training it on is noticed."""

import copy
import logging

import modelopt.torch.opt as mto
import modelopt.torch.quantization as mtq
import peft
import pytest
import torch
import transformers

import qexport
from qexport.cli import main
from qexport.integrations.trl import enable_checkpointing
from tests.support.exports import (
    Recorder,
    by_modelopt,
    calibrate,
    differences,
    logits,
    quantized,
    served,
    snapshot,
)
from tests.support.models import tiny, train
from tests.support.numbers import same_bits

CT = "compressed-tensors"
LORA = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False)


def packed(model):
    return dict(qexport.export_for_rollout(model, layout=CT))


def restored(model, tmp_path, family="llama"):
    mto.save(model, tmp_path / "saved.pt")
    return mto.restore(tiny(family, next(model.parameters()).dtype, seed=1), tmp_path / "saved.pt")


def assert_unchanged(model, before):
    """A failed `quantize` writes each amax back, which counts as a new version of it."""
    assert [it for it in differences(before, snapshot(model)) if not it.endswith(" is")] == []


def warnings_of(caplog):
    found = [it.getMessage() for it in caplog.records if it.levelno == logging.WARNING]
    caplog.clear()
    return [each for each in found if "fold_weights" in each]


@pytest.mark.parametrize("keep_attrs", [False, True])
@pytest.mark.parametrize("recipe", ["int4_w4a16", "fp8", "nvfp4"])
def test_packing_is_refused_and_both_remedies_work(recipe, keep_attrs, tmp_path):
    model = quantized(recipe, dtype=torch.float32)
    model = restored(qexport.fold_weights(model, keep_attrs), tmp_path)
    with pytest.raises(qexport.UnsupportedError, match=r"fold_weights.*qexport\.quantize") as error:
        packed(model)
    assert "input_quantizer" not in str(error.value)
    engine = served(qexport.export_for_rollout(model), tmp_path / "folded")
    assert torch.equal(logits(engine.model), logits(model))

    qexport.recalibrate(qexport.quantize(model, recipe, calibration=calibrate))
    export = qexport.export_for_rollout(model, layout=CT)
    assert len(export.plan.schemes) == 14
    assert export.verify().ok


@pytest.mark.parametrize(
    ("recipe", "data"),
    [("int4_awq", None), ("nvfp4", None), ("fp8_kv", None), ("fp8_kv", calibrate)],
)
def test_its_own_recipe_goes_on_from_the_kept_amax(recipe, data, tmp_path):
    model = train(quantized(recipe, "qwen3_moe"), lr=5e-3)  # so that the amax is stale
    expected = {name: it for name, it in packed(model).items() if ".weight" in name}
    before = logits(model)
    model = restored(qexport.fold_weights(model, keep_attrs=True), tmp_path, "qwen3_moe")
    found = packed(qexport.quantize(model, recipe, calibration=data))
    decoded = [name for name, it in expected.items() if it.dtype != torch.uint8]  # -0 in NVFP4
    assert [name for name in decoded if not same_bits(found[name], expected[name])] == []
    assert torch.equal(logits(model), before) == (data is None)


@pytest.mark.parametrize(
    ("first", "keep_attrs", "then"),
    [("int4_w4a16", False, "fp8_kv"), ("fp8_block", True, "int4_awq"), ("fp8_kv", True, "mxfp8")],
)
def test_another_recipe_gives_what_it_gives_a_plain_model(first, then, keep_attrs, tmp_path):
    model = qexport.fold_weights(train(quantized(first, "qwen3_moe")), keep_attrs)
    plain = tiny("qwen3_moe")
    plain.load_state_dict({k: v for k, v in model.state_dict().items() if "quantizer" not in k})
    for each in (model, plain):
        qexport.quantize(each, then, calibration=calibrate)
    assert torch.equal(logits(model), logits(plain))
    assert torch.equal(logits(restored(model, tmp_path, "qwen3_moe")), logits(plain))
    ours, theirs = packed(model), packed(plain)
    assert ours.keys() == theirs.keys()
    assert all(same_bits(ours[name], theirs[name]) for name in ours)


def test_scales_that_the_weights_depend_on_must_be_folded_first(tmp_path):
    model = by_modelopt(tiny(dtype=torch.float32), "W4A8_AWQ_BETA_CFG")
    qexport.fold_weights(model, keep_attrs=True)
    before = snapshot(model)
    with pytest.raises(qexport.InputError, match=r"holds a scale.*qexport\.fold_weights\(model\)"):
        qexport.quantize(model, "int8_w8a8")
    assert_unchanged(model, before)
    expected = logits(qexport.fold_weights(model))
    qexport.quantize(model, "int8_w8a8")
    assert 0 < (logits(model) - expected).abs().max() < 0.1
    assert torch.equal(logits(restored(model, tmp_path)), logits(model))  # it had chains


def test_a_failed_quantize_leaves_it_folded():
    model = qexport.fold_weights(quantized("fp8"), keep_attrs=True)
    before = snapshot(model)
    for recipe in ("fp8", "nvfp4"):
        with pytest.raises(ZeroDivisionError):
            qexport.quantize(model, recipe, calibration=lambda _: 1 / 0)
        assert_unchanged(model, before)


@pytest.mark.parametrize("keep_attrs", [False, True])
def test_a_model_that_modelopt_folded_is_known_too(keep_attrs):
    model = by_modelopt(tiny(), "FP8_DEFAULT_CFG")
    mtq.fold_weight(model, keep_attrs=keep_attrs)
    with pytest.raises(qexport.UnsupportedError, match="fold_weights"):
        packed(model)
    qexport.quantize(model, "fp8", calibration=calibrate)
    assert packed(model)["model.layers.0.mlp.up_proj.weight"].dtype == torch.float8_e4m3fn


@pytest.mark.parametrize(
    ("kind", "keep_attrs"),
    [("dense", True), ("experts", True), ("restored", False), ("lora", False)],
)
def test_training_on_brings_one_warning(kind, keep_attrs, tmp_path, caplog):
    if kind == "lora":
        model = qexport.quantize(peft.get_peft_model(tiny(), LORA), "int4_w4a16")
    else:
        model = quantized("nvfp4_experts", "qwen3_moe") if kind == "experts" else quantized("fp8")
    qexport.fold_weights(model, keep_attrs)
    model = restored(model, tmp_path) if kind == "restored" else model
    export = qexport.export_for_rollout(model)
    export.send(Recorder())
    assert warnings_of(caplog) == []
    train(model, lr=1e-6)
    for _ in range(2):
        export.send(Recorder())
    (message,) = warnings_of(caplog)
    assert "without weight quantization" in message
    train(qexport.quantize(model, "nvfp4_w4a16"))
    export.send(Recorder())
    assert warnings_of(caplog) == []


def test_an_adapter_beside_folded_weights_trains_as_before(caplog):
    model = qexport.fold_weights(peft.get_peft_model(quantized("mxfp4"), LORA), keep_attrs=True)
    qexport.export_for_rollout(train(model)).send(Recorder())
    assert warnings_of(caplog) == []


def test_layers_that_were_switched_on_by_hand_are_packed(caplog):
    model = qexport.fold_weights(quantized("int4_w4a16"), keep_attrs=True)
    mtq.enable_quantizer(model, "*self_attn*weight_quantizer")
    export = qexport.export_for_rollout(train(model), layout="compressed-tensors")
    assert {name.split(".")[3] for name in export.plan.schemes} == {"self_attn"}
    assert "has changed since fold_weights" in caplog.text


def test_another_recipe_after_an_adapter_was_added():
    model = qexport.fold_weights(quantized("int4_w4a16"))
    plain = tiny()
    plain.load_state_dict(model.state_dict())
    expected = peft.get_peft_model(qexport.quantize(plain, "fp8_channel"), LORA)
    model = qexport.quantize(peft.get_peft_model(model, LORA), "fp8_channel")
    factors = {name: it for name, it in expected.state_dict().items() if "lora_" in name}
    model.load_state_dict(factors, strict=False)
    assert torch.equal(logits(model), logits(expected))


@pytest.mark.parametrize("was_folded", [False, True])
def test_a_plain_model_is_not_called_packed(was_folded, caplog):
    model = tiny()
    if was_folded:  # with no record, and no quantizer left on
        mtq.fold_weight(qexport.quantize(model, "int4_w4a16"))
    export = qexport.export_for_rollout(model, layout="fp8")
    assert "nothing to pack" in caplog.text
    assert export.plan.summary().startswith("folded export in bfloat16")
    assert "quantization_config" not in export.config


def test_the_command_line_quantizes_a_folded_checkpoint(tmp_path, capsys):
    enable_checkpointing()
    qexport.fold_weights(quantized("int4_w4a16")).save_pretrained(tmp_path / "in")
    line = ["export", str(tmp_path / "in"), str(tmp_path / "out"), "--layout", CT]
    assert main(line) != 0
    assert "fold_weights" in capsys.readouterr().err
    assert main([*line, "--recipe", "fp8_channel"]) == 0
    config = transformers.AutoConfig.from_pretrained(tmp_path / "out").quantization_config
    assert config["format"] == "float-quantized"


def test_save_pretrained_inside_folded_writes_the_trainer(tmp_path):
    enable_checkpointing()
    model = train(quantized("fp8"))
    before = snapshot(model)
    with qexport.folded(model):
        inside = model.lm_head.weight, model.model.layers[0].mlp.up_proj.weight
        model.save_pretrained(tmp_path / "inside")
        assert model.model.layers[0].mlp.up_proj.weight is inside[1]
        clone = copy.deepcopy(model)
    assert differences(before, snapshot(model)) == []
    assert "save_pretrained" not in vars(model)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "inside")
    state = loaded.state_dict()
    assert all(torch.equal(state[name], it) for name, it in model.state_dict().items())
    assert torch.equal(logits(loaded), logits(model))

    clone.save_pretrained(tmp_path / "clone")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "clone")
    assert torch.equal(loaded.model.layers[0].mlp.up_proj.weight, inside[1])
    with pytest.raises(qexport.UnsupportedError, match="copied or saved there"):
        packed(loaded)
    assert torch.equal(logits(qexport.quantize(loaded, "fp8")), logits(model))


def test_an_adapter_saved_inside_folded_is_whole(tmp_path):
    model = qexport.quantize(peft.get_peft_model(tiny(), LORA), "int4_w4a16")
    with qexport.folded(model):
        model.save_pretrained(tmp_path)
    saved = peft.load_peft_weights(str(tmp_path))
    factors = [it for name, it in saved.items() if name.endswith("lora_B.weight")]
    assert len(factors) == 4
    assert all(each.any() for each in factors)
