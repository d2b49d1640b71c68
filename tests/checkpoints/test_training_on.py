"""What becomes of a checkpoint's scales as a model is trained, saved and sharded."""

import copy

import modelopt.torch.opt as mto
import peft
import pytest
import torch
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from transformers import AutoModelForCausalLM

import qexport
from tests.support.makers import differing, original, read, released
from tests.support.models import tokens
from tests.support.ranks import run_ranks
from tests.support.sweeps import slow

UP = "model.layers.0.mlp.up_proj"


def quantized(kind, family="llama"):
    folder = released(kind, family)
    return qexport.quantize(qexport.load_dequantized(folder), folder), folder


def exported(model, folder):
    return dict(qexport.export_for_rollout(model, like=folder))


@torch.no_grad()
def outgrow(model, factor=20):
    weight = model.get_parameter(f"{UP}.weight")
    weight[0, 0] = weight.abs().max() * factor
    return model


@pytest.mark.parametrize("kind", ["int4_32", "modelopt_nvfp4", *slow("fp8_block", "ct_mxfp4")])
def test_slightly_moved_weights_keep_every_code_and_scale(kind):
    model, folder = quantized(kind)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if name.endswith("proj.weight") and "layers.0" in name:
                weight *= 1 + 0.01 * torch.randn_like(weight).sign()
    assert differing(exported(qexport.recalibrate(model), folder), read(folder)) == []


@pytest.mark.parametrize(
    "kind", ["fp8_block_ue8m0", "int4_32", *slow("fp8_block_bf16", "ct_mxfp4")]
)
def test_only_an_outgrown_block_gets_a_new_scale(kind):
    model, folder = quantized(kind)
    export, engine = qexport.export_for_rollout(model, like=folder), qexport.LocalEngine(folder)
    assert export.send(engine).clipped == 0
    outgrow(model)
    assert export.send(engine).clipped > 0
    qexport.recalibrate(model)
    assert export.send(engine).clipped == 0

    name = next(it for it in read(folder) if it.startswith(f"{UP}.weight_scale"))
    assert (dict(export)[name] != read(folder)[name]).nonzero().tolist() == [[0, 0]]
    assert all(it.startswith(UP) for it in differing(export, read(folder)))
    served, trained = (it.get_parameter(f"{UP}.weight")[0, 0] for it in (engine.model, model))
    assert served.item() == pytest.approx(trained.item(), rel=0.2 if "fp4" in kind else 0.07)
    assert export.verify(engine).ok


@pytest.mark.parametrize(
    ("kind", "scale", "ratio"),
    [("ct_nvfp4", "weight_global_scale", 1 / 4), ("fp8_static", "weight_scale", 4)],
)
def test_a_tensor_scale_doubles_in_all_fused_layers_and_keeps_the_values(kind, scale, ratio):
    model, folder = quantized(kind)
    export, engine = qexport.export_for_rollout(model, like=folder), qexport.LocalEngine(folder)
    gate = engine.model.model.layers[0].mlp.gate_proj.weight
    before = gate.clone()
    qexport.recalibrate(outgrow(model, 3.5))
    assert export.send(engine).clipped == 0
    for name in (f"{UP}.{scale}", f"{UP}.{scale}".replace("up_", "gate_")):
        assert dict(export)[name] == read(folder)[name] * ratio
    torch.testing.assert_close(gate, before, rtol=0, atol=before.abs().max().item() * 2**-14)
    assert export.verify(engine).ok


@pytest.mark.parametrize("kind", ["ct_nvfp4", *slow("int4_32")])
def test_a_plain_trainers_export_has_no_history(kind, caplog):
    folder = released(kind)
    model = qexport.load_dequantized(folder)
    export, state = (
        qexport.export_for_rollout(model, like=folder),
        copy.deepcopy(model.state_dict()),
    )
    for factor in (20, 3):
        outgrow(model, factor)
        assert (
            differing(export, exported(qexport.quantize(copy.deepcopy(model), folder), folder))
            == []
        )
        assert differing(export, read(folder))
        model.load_state_dict(state)
    assert differing(export, read(folder)) == []
    assert "do not fit the scales" in caplog.text


def test_calibration_data_replaces_the_scales_of_activations_only():
    model, folder = quantized("modelopt_nvfp4", "qwen3_moe")
    export = qexport.export_for_rollout(model, like=folder)
    qexport.recalibrate(model, calibration=[tokens(8)])
    scales = {it for it in read(folder) if it.endswith(("input_scale", "k_scale", "v_scale"))}
    assert set(differing(export, read(folder))) == scales
    engine = qexport.LocalEngine(folder)
    export.send(engine)
    assert export.verify(engine).ok


def test_nan_is_refused_and_changes_no_scale():
    model, _ = quantized("int4_32")
    before = copy.deepcopy(dict(model.named_buffers()))
    with pytest.raises(qexport.BadValueError, match=UP):
        qexport.recalibrate(outgrow(model, torch.inf))
    assert differing(model.named_buffers(), before) == []


@pytest.mark.parametrize("kind", ["modelopt_nvfp4", *slow("fp8_block")])
def test_grown_scales_survive_modelopt_and_a_state_dict(kind, tmp_path):
    model, folder = quantized(kind)
    expected = exported(qexport.recalibrate(outgrow(model)), folder)
    mto.save(model, tmp_path / "model.pth")
    restored = mto.restore(AutoModelForCausalLM.from_pretrained(original()), tmp_path / "model.pth")
    resumed, _ = quantized(kind)
    resumed.load_state_dict(model.state_dict())
    for other in (restored, resumed):
        assert torch.equal(other(tokens()).logits, model(tokens()).logits)
        assert differing(exported(qexport.recalibrate(other), folder), expected) == []


def test_a_cast_does_not_round_fp32_scales():
    model, folder = quantized("fp8_block")
    assert differing(exported(model.bfloat16(), folder), read(folder)) == []


def test_folding_and_quantizing_again():
    model, folder = quantized("ct_nvfp4")
    qexport.fold_weights(model)
    assert differing(exported(qexport.quantize(model, folder), folder), read(folder)) == []


def test_lora_starts_from_the_checkpoint():
    folder = released("int4_32", "qwen3_moe")
    config = peft.LoraConfig(r=4, target_modules="all-linear")
    model = qexport.quantize(peft.get_peft_model(qexport.load_dequantized(folder), config), folder)
    assert differing(exported(qexport.recalibrate(model), folder), read(folder)) == []
    with model.disable_adapter(), torch.no_grad():
        without = model(tokens()).logits
    assert torch.equal(without, qexport.LocalEngine(folder).model(tokens()).logits)


def test_quantized_on_the_meta_device_and_loaded_later():
    folder = released("modelopt_nvfp4")
    loaded = qexport.load_dequantized(folder)
    model = qexport.quantize(copy.deepcopy(loaded).to("meta"), folder).to_empty(device="cpu")
    model.load_state_dict(loaded.state_dict())
    assert differing(exported(model, folder), read(folder)) == []


def fsdp2(model):
    for module in (*model.model.layers, model):
        fully_shard(module, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    return model


@pytest.mark.parametrize(
    ("kind", "family", "order"),
    [
        pytest.param("fp8_block", "llama", "never", marks=pytest.mark.slow),
        pytest.param("fp8_block", "llama", "after", marks=pytest.mark.slow),
        ("ct_nvfp4_apart", "qwen3_moe", "before"),
        pytest.param("gpt_oss", "gpt_oss", "never", marks=pytest.mark.slow),
        pytest.param("modelopt_nvfp4", "qwen3_moe", "after", marks=pytest.mark.slow),
        pytest.param("int4_32", "qwen3_moe", "never", marks=pytest.mark.slow),
        pytest.param("gpt_oss", "gpt_oss", "before", marks=pytest.mark.slow),
    ],
)
def test_fsdp2(kind, family, order):
    """Three ranks, so that shards end inside blocks. `order` is when it is quantized."""
    folder = released(kind, family)
    plain = qexport.load_dequantized(folder)
    larger = copy.deepcopy(plain)
    for weight in larger.model.layers[0].mlp.parameters():
        weight.data *= 4
    expected = exported(larger, folder)

    def work():
        model = plain.float() if order == "before" else plain
        model = fsdp2(qexport.quantize(model, folder) if order == "before" else model)
        if order == "after":
            qexport.quantize(model, folder)
        model(tokens(), labels=tokens()).loss.backward()
        export = qexport.export_for_rollout(model, like=folder)
        assert differing(export, read(folder)) == []
        with torch.no_grad():
            for weight in model.model.layers[0].mlp.parameters():
                weight *= 4
        if order != "never":
            qexport.recalibrate(model)
        assert differing(export, expected) == []
        assert export.verify().ok

    run_ranks(3, work)


@pytest.mark.slow
@pytest.mark.parametrize("first", [True, False])
def test_fsdp1(first):
    folder = released("ct_nvfp4")
    plain = qexport.load_dequantized(folder)

    def work():
        model = qexport.quantize(plain, folder) if first else plain
        model = FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)
        model = model if first else qexport.quantize(model, folder)
        assert differing(exported(qexport.recalibrate(model), folder), read(folder)) == []

    run_ranks(3, work)
