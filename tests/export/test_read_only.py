"""An export changes nothing in the trainer, whether it succeeds or fails."""

import peft
import pytest
import torch

import qexport
from tests.support.exports import (
    PACKED_LAYOUTS,
    Recorder,
    by_modelopt,
    differences,
    quantized,
    rule,
    snapshot,
)
from tests.support.models import smollm, tiny, train
from tests.support.numbers import same_bits


def fail_at(count):
    seen = []

    def on_send(bucket):
        seen.append(bucket)
        if len(seen) == count:
            raise RuntimeError("the engine is out of memory")

    return Recorder(on_send)


def use_in_every_way(model, layout, folder, bucket_size=50_000):
    export = qexport.export_for_rollout(model, layout=layout)
    dict(export)
    export.verify()
    export.save(folder)
    export.send(Recorder(), bucket_size=bucket_size)
    with pytest.raises(qexport.TransferError):
        export.send(fail_at(2), bucket_size=bucket_size)


@pytest.mark.parametrize("recipe", PACKED_LAYOUTS)
def test_every_recipe(recipe, tmp_path):
    model = train(quantized(recipe, "llama" if recipe == "int4_awq" else "qwen3_moe").train())
    before = snapshot(model)
    for layout in ("folded", PACKED_LAYOUTS[recipe][0]):
        use_in_every_way(model, layout, tmp_path)
    assert differences(before, snapshot(model)) == []


def test_real_weights(tmp_path):
    model = train(qexport.quantize(smollm(layers=2), "int4_w4a16"))
    before = snapshot(model)
    use_in_every_way(model, "compressed-tensors", tmp_path, 1 << 20)
    assert differences(before, snapshot(model)) == []


def test_a_quantizer_that_never_ran_or_is_calibrating_learns_nothing():
    settings = {"num_bits": 3, "block_sizes": {-1: 32}}
    model = by_modelopt(tiny(), [])
    for layer in model.model.layers:
        layer.mlp.up_proj.weight_quantizer.set_from_attribute_config(settings | {"enable": True})
        layer.mlp.up_proj.weight_quantizer.enable_calib()
    before = snapshot(model)
    dict(qexport.export_for_rollout(model))
    assert differences(before, snapshot(model)) == []
    assert model.model.layers[0].mlp.up_proj.weight_quantizer._calibrator.compute_amax() is None


@pytest.mark.parametrize("lora_first", [True, False])
def test_a_hundred_exports_of_a_bf16_lora_layer(lora_first):
    def adapt(model):
        config = peft.LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights=False)
        return peft.get_peft_model(model, config, autocast_adapter_dtype=False)

    def quantize(model):
        return by_modelopt(model, [rule("*q_proj.weight_quantizer", num_bits=8, axis=0)])

    model = tiny(num_hidden_layers=1)
    model = quantize(adapt(model)) if lora_first else adapt(quantize(model))
    export = qexport.export_for_rollout(model)
    before, first = snapshot(model), dict(export)
    for step in range(100):
        if step == 50:
            with pytest.raises(qexport.TransferError):
                export.send(fail_at(2), bucket_size=50_000)
        export.send(sender := Recorder())
        assert all(same_bits(sender.tensors[name], first[name]) for name in first)
    assert differences(before, snapshot(model)) == []


def test_yielded_tensors_are_the_callers():
    model = quantized("fp8")
    export, before = qexport.export_for_rollout(model), snapshot(model)
    tensors = dict(export)
    for tensor in tensors.values():
        assert not tensor.requires_grad
        tensor.fill_(7)
    dict(export)
    list(export.buckets())
    assert all((tensor == 7).all() for tensor in tensors.values())
    assert differences(before, snapshot(model)) == []
    assert torch.is_grad_enabled()


def test_a_paused_iteration_leaves_the_grad_mode_alone():
    export = qexport.export_for_rollout(quantized("fp8"))
    for stream in (iter(export), export.buckets(1000)):
        next(stream)
        assert torch.is_grad_enabled()


def test_it_works_in_inference_mode_and_after_it():
    model = quantized("int4_w4a16", "qwen3_moe")
    with torch.inference_mode():
        export = qexport.export_for_rollout(model, layout="compressed-tensors")
        export.send(inside := Recorder())
    export.send(outside := Recorder())
    assert all(same_bits(inside.tensors[name], it) for name, it in outside.tensors.items())
