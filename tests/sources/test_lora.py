"""LoRA is merged as the forward pass merges it. Expected values are that pass's."""

import copy

import peft
import pytest
import torch

import qexport
from tests.support.exports import Recorder, logits, quantized, served, trained_weights
from tests.support.models import tiny, tokens, train
from tests.support.numbers import same_bits

BF16, FP32, ONE = torch.bfloat16, torch.float32, {"num_hidden_layers": 1}
TARGETS = ["q_proj", "up_proj", "down_proj"]


def adapted(model, **options):
    config = peft.LoraConfig(
        r=8, lora_alpha=3, target_modules=TARGETS, init_lora_weights=False, **options
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return peft.get_peft_model(model, config)


def lora_first(dtype):
    return qexport.quantize(adapted(tiny(dtype=dtype, **ONE)), "int8_w8a8")


def autocast(enabled=True):
    return torch.autocast("cpu", BF16, enabled=enabled)


def multiplied_by(model, enabled=True):
    """Of a copy, so that the model itself sees no pass."""
    with autocast(enabled):
        found = trained_weights(copy.deepcopy(model))
    return {name.removeprefix("base_model.model."): it for name, it in found.items()}


def assert_exported(export, expected):
    tensors = dict(export)
    for name, weight in expected.items():
        assert same_bits(tensors[name], weight.to(tensors[name].dtype)), name


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
@pytest.mark.parametrize("known_by", ["a pass", "the call", "dtype"])
def test_the_export_under_autocast(known_by, dtype):
    model = lora_first(dtype)
    expected, plain = multiplied_by(model), multiplied_by(model, enabled=False)
    assert any(not same_bits(expected[name], plain[name]) for name in plain)
    with autocast(known_by == "the call"):
        export = qexport.export_for_rollout(model, dtype=BF16 if known_by == "dtype" else None)
    if known_by == "a pass":
        with autocast():
            model(input_ids=tokens())
        logits(model)  # an evaluation outside it changes nothing
    assert_exported(export, expected)
    assert export.verify().ok


def test_an_evaluation_that_forgot_no_grad_is_not_taken_for_training():
    model = lora_first(FP32)
    expected = multiplied_by(model)
    with autocast():
        model.train()(input_ids=tokens())
    model.eval()(input_ids=tokens())
    assert_exported(qexport.export_for_rollout(model), expected)


def test_a_trainer_without_autocast_is_merged_without_whatever_the_engines_dtype():
    model = train(lora_first(FP32))
    export = qexport.export_for_rollout(model, dtype=BF16)
    expected = multiplied_by(model, enabled=False)
    with autocast():
        assert_exported(export, expected)


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_recalibrating_and_folding_under_autocast(dtype):
    model, seen = lora_first(dtype), []
    quantizer = model.get_base_model().model.layers[0].mlp.down_proj.weight_quantizer
    with quantizer.register_forward_pre_hook(lambda _, args: seen.append(args[0])), autocast():
        expected = model(input_ids=tokens()).logits
    with qexport.folded(model), autocast():
        assert torch.equal(model(input_ids=tokens()).logits, expected)
    qexport.recalibrate(model)
    assert torch.equal(quantizer.amax.flatten().float(), seen[0].abs().amax(1).float())
    with autocast():
        expected = model(input_ids=tokens()).logits
    qexport.fold_weights(model, keep_attrs=True)
    with autocast():
        assert torch.equal(model(input_ids=tokens()).logits, expected)


def test_dora_on_quantized_layers_is_not_told_to_merge():
    model = adapted(quantized("int4_w4a16", dtype=FP32, **ONE), use_dora=True)
    with pytest.raises(qexport.UnsupportedError, match="Train plain LoRA") as error:
        qexport.export_for_rollout(model)
    assert "merge_and_unload" not in str(error.value)


def test_where_merging_is_the_remedy_it_serves_what_was_trained(tmp_path):
    model = quantized("int4_w4a16", dtype=FP32, **ONE)
    for name, module in model.named_modules():
        if name.endswith(tuple(TARGETS)):
            module.weight_quantizer.disable()
    model = train(adapted(model, use_dora=True))
    with pytest.raises(qexport.UnsupportedError, match="merge_and_unload"):
        qexport.export_for_rollout(model)
    engine = served(qexport.export_for_rollout(copy.deepcopy(model).merge_and_unload()), tmp_path)
    torch.testing.assert_close(logits(engine.model), logits(model), atol=1e-4, rtol=0)


def test_lora_after_quantized_inputs_is_not_told_to_fold(caplog):
    model = adapted(quantized("fp8_channel", **ONE))
    with pytest.raises(qexport.UnsupportedError, match="Add LoRA before quantizing") as error:
        qexport.export_for_rollout(model, layout="compressed-tensors")
    assert "folded" not in str(error.value)
    caplog.clear()
    export = qexport.export_for_rollout(model)
    assert caplog.text.count("trains on unquantized inputs") == 1
    assert "trains on unquantized inputs" in export.send(Recorder()).notes[0]
    report = export.verify()
    assert {it.name.split(".")[-2] for it in report.activations if not it.ok} == set(TARGETS)
    assert not report.ok
    assert qexport.export_for_rollout(model, keep_attrs=False).verify().ok
