"""The export holds the numbers that the trainer's forward pass uses."""

import copy
from contextlib import nullcontext

import modelopt.torch.quantization as mtq
import pytest
import torch

import qexport
from qexport.kernels import selfcheck
from qexport.kernels.batch import Batch
from qexport.sources import quantizers
from tests.support.exports import (
    PACKED_LAYOUTS,
    Recorder,
    by_modelopt,
    calibrate,
    logits,
    quantized,
    rule,
    served,
    trained_experts,
    trained_weights,
)
from tests.support.models import smollm, tiny, tokens, train
from tests.support.numbers import same_bits
from tests.support.sweeps import slow

Q_PROJ = "model.layers.0.self_attn.q_proj"


def assert_folded_as_trained(model, **options):
    export = qexport.export_for_rollout(model, **options)
    tensors, trained = dict(export), trained_weights(model) | trained_experts(model)
    assert trained
    assert {name for name in trained if not same_bits(tensors[name], trained[name])} == set()
    assert export.verify().ok
    return tensors


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("recipe", PACKED_LAYOUTS)
def test_folded_weights_are_the_trainers(recipe, dtype):
    model = quantized(recipe, "qwen3_moe", dtype)
    for parameter in model.parameters():
        parameter.data *= 1.03  # each amax is now stale
    assert_folded_as_trained(model)


@pytest.mark.parametrize("recipe", ["nvfp4_w4a16", *slow("fp8_channel", "int8_w8a8", "int4_w4a16")])
def test_real_weights_after_training_steps(recipe):
    model = train(qexport.quantize(smollm(layers=3), recipe), steps=2, lr=1e-4)
    assert_folded_as_trained(model)
    assert qexport.export_for_rollout(model, layout="compressed-tensors").verify().ok


@pytest.mark.parametrize(
    "settings",
    [
        {"num_bits": (4, 3), "axis": None},
        {"num_bits": (4, 3), "axis": None, "type": "dynamic"},
        {"num_bits": (4, 3), "axis": 0, "type": "dynamic"},
        {"num_bits": (4, 3), "block_sizes": {-1: 128, -2: 128}},
        {"num_bits": (4, 3), "block_sizes": {-1: 64, -2: 48}},
        {"num_bits": 8, "axis": 1},
        {"num_bits": 8, "axis": 0, "narrow_range": True},
        {"num_bits": 4, "block_sizes": {-1: 48}},
        {"num_bits": 4, "block_sizes": {-2: 32}},
        {"num_bits": 3, "block_sizes": {-1: 32}},
        [{"num_bits": 4, "block_sizes": {-1: 64}}, {"num_bits": (4, 3), "axis": None}],
    ],
    ids=str,
)
def test_any_modelopt_quantizer_folds(settings):
    rules = [{"quantizer_name": "*layers*weight_quantizer*", "cfg": settings}]
    assert_folded_as_trained(train(by_modelopt(tiny("qwen3_moe"), rules)))


def test_a_model_without_quantizers_exports_as_it_is():
    model = tiny()
    for layout in ("folded", "compressed-tensors"):
        export = qexport.export_for_rollout(model, layout=layout)
        tensors, state = dict(export), model.state_dict()
        assert list(tensors) == list(state)
        assert all(same_bits(tensors[name], state[name]) for name in state)
        assert "quantization_config" not in export.config


@pytest.mark.parametrize(
    ("stored", "asked"), [(torch.bfloat16, None), (torch.float32, torch.bfloat16)]
)
def test_a_router_bias_stays_in_fp32(stored, asked, tmp_path):
    model = quantized("fp8_channel", "deepseek_v3", stored)
    bias = torch.tensor([1.0, 1.001, 0, 0])
    model.model.layers[1].mlp.gate.e_score_correction_bias = bias.clone()
    export = qexport.export_for_rollout(model, dtype=asked)
    assert same_bits(dict(export)["model.layers.1.mlp.gate.e_score_correction_bias"], bias)
    gate = served(export, tmp_path).model.model.layers[1].mlp.gate
    assert same_bits(gate.e_score_correction_bias, bias)


def test_fp32_masters_under_autocast_are_quantized_in_fp32():
    model = quantized("int8_w8a8", dtype=torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        export = qexport.export_for_rollout(model)
        trained = trained_weights(model)[f"{Q_PROJ}.weight"]
    assert export.config["dtype"] == "bfloat16"
    assert same_bits(dict(export)[f"{Q_PROJ}.weight"], trained.bfloat16())
    cast_first = trained_weights(copy.deepcopy(model).bfloat16())[f"{Q_PROJ}.weight"]
    assert not torch.equal(cast_first, trained.bfloat16())


def test_a_changed_amax_is_used_and_clipping_is_reported():
    model = quantized("fp8_channel")
    export, layer = qexport.export_for_rollout(model), model.get_submodule(Q_PROJ)
    assert export.send(Recorder()).clipped == 0
    layer.weight_quantizer.amax = layer.weight_quantizer.amax / 2
    sender = Recorder()
    report = export.send(sender)
    trained = trained_weights(model)
    assert same_bits(sender.tensors[f"{Q_PROJ}.weight"], trained[f"{Q_PROJ}.weight"])
    beyond = int((layer.weight.abs() > layer.weight_quantizer.amax).sum())
    assert beyond > 0
    assert report.clipped == beyond / sum(weight.numel() for weight in trained.values())


def test_it_follows_quantizers_that_change_after_it_was_made():
    model = tiny()
    export = qexport.export_for_rollout(model)
    qexport.quantize(model, "int4_w4a16")
    assert same_bits(dict(export)[f"{Q_PROJ}.weight"], trained_weights(model)[f"{Q_PROJ}.weight"])
    model.get_submodule(Q_PROJ).weight_quantizer.disable()
    assert same_bits(dict(export)[f"{Q_PROJ}.weight"], model.get_submodule(Q_PROJ).weight)


def test_it_finds_moved_storage_and_refuses_freed_storage():
    model = quantized("int4_w4a16")
    export, weight = qexport.export_for_rollout(model), model.get_submodule(Q_PROJ).weight
    weight.data = weight.data.flip(0).t().contiguous().t()
    assert same_bits(dict(export)[f"{Q_PROJ}.weight"], trained_weights(model)[f"{Q_PROJ}.weight"])
    weight.untyped_storage().resize_(0)
    sender = Recorder()
    with pytest.raises(qexport.UnsupportedError, match=f"{Q_PROJ}.weight has no storage"):
        export.send(sender)
    assert sender.calls == []


def svdquant(dtype):
    config = copy.deepcopy(mtq.INT8_DEFAULT_CFG) | {
        "algorithm": {"method": "svdquant", "lowrank": 4}
    }
    model = mtq.quantize(tiny(dtype=dtype, num_hidden_layers=1), config, calibrate)
    for buffer in model.buffers():  # a matrix product sums in an order that depends on strides
        buffer.data = buffer.data.contiguous()
    return model


ALGORITHMS = {
    "smoothquant": lambda dtype: by_modelopt(tiny(dtype=dtype), "INT8_SMOOTHQUANT_CFG"),
    "awq": lambda dtype: by_modelopt(tiny(dtype=dtype), "INT4_AWQ_CFG"),
    "w4a8": lambda dtype: by_modelopt(tiny(dtype=dtype), "W4A8_AWQ_BETA_CFG"),
    "svdquant": svdquant,
}


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_keep_attrs_both_ways(algorithm, tmp_path):
    model = ALGORITHMS[algorithm](torch.float32)
    kept = qexport.export_for_rollout(model, keep_attrs=True)
    tensors, state = dict(kept), model.state_dict()
    assert tensors.keys() == state.keys()
    assert f"{Q_PROJ}.input_quantizer._pre_quant_scale" in tensors
    assert all(torch.equal(tensors[name], state[name]) for name in state if "quantizer" in name)
    assert torch.equal(logits(served(kept, tmp_path / "kept").model), logits(model))

    plain = qexport.export_for_rollout(model, keep_attrs=False)
    assert not any("quantizer" in name for name, _ in plain)
    assert plain.plan.skips.keys() == state.keys() - dict(plain).keys()
    for name, module in model.named_modules():
        if name.endswith("input_quantizer"):
            module.disable()
    engine = served(plain, tmp_path / "plain")
    torch.testing.assert_close(logits(engine.model), logits(model), atol=2e-5, rtol=0)


@pytest.mark.parametrize("keep_attrs", [True, False])
def test_low_rank_terms_beside_static_blocks_are_not_lost(keep_attrs, tmp_path):
    config = copy.deepcopy(mtq.INT4_BLOCKWISE_WEIGHT_ONLY_CFG) | {
        "algorithm": {"method": "svdquant", "lowrank": 4}
    }
    model = mtq.quantize(tiny(dtype=torch.float32, num_hidden_layers=1), config, calibrate)
    engine = served(qexport.export_for_rollout(model, keep_attrs), tmp_path)
    torch.testing.assert_close(logits(engine.model), logits(model), atol=2e-5, rtol=0)


def test_each_expert_keeps_its_own_attributes():
    model = quantized("fp8_channel", "qwen3_moe")
    tensors, experts = dict(qexport.export_for_rollout(model)), model.model.layers[1].mlp.experts
    for e in range(4):
        gate, up = experts.gate_up_proj[e].abs().amax(1, keepdim=True).float().chunk(2)
        name = f"model.layers.1.mlp.experts.{e}.{{}}_proj.weight_quantizer._amax"
        assert torch.equal(tensors[name.format("gate")], gate)
        assert torch.equal(tensors[name.format("up")], up)
    names = list(tensors)
    weight = names.index("model.layers.1.mlp.experts.2.up_proj.weight")
    assert names[weight + 1] == "model.layers.1.mlp.experts.2.up_proj.weight_quantizer._amax"
    assert not any("quantizer" in n for n, _ in qexport.export_for_rollout(model, keep_attrs=False))


def test_a_rotation_that_no_weight_can_absorb_is_refused():
    model = tiny()
    by_modelopt(model, [rule("*q_proj.weight_quantizer", num_bits=8)])
    model.get_submodule(Q_PROJ).input_quantizer.set_from_attribute_config({"rotate": True})
    with pytest.raises(qexport.UnsupportedError, match=r"q_proj\.input_quantizer rotates"):
        qexport.export_for_rollout(model, keep_attrs=False)


@pytest.mark.parametrize("layout", ["folded", "compressed-tensors"])
@pytest.mark.parametrize("recipe", ["fp8_channel", "int4_w4a16", "nvfp4_w4a16"])
def test_a_wrong_kernel_is_caught_and_replaced(recipe, layout, monkeypatch):
    export = qexport.export_for_rollout(quantized(recipe), layout=layout)
    right = dict(export)

    class Faulty(Batch):
        def quantize(self, slot, source, *args, **kwargs):
            super().quantize(slot, source * 1.01, *args, **kwargs)

    monkeypatch.setattr(selfcheck, "_verdicts", {})
    for module in ("qexport.kernels.selfcheck", "qexport.export.encoder"):
        monkeypatch.setattr(f"{module}.new_batch", Faulty)
    with pytest.warns(UserWarning, match="uses the output of the trainer's quantizer"):
        tensors = dict(export)
    assert all(same_bits(tensors[name], right[name]) for name in right)


@pytest.mark.parametrize(
    ("layout", "spoiled", "found"),
    [
        ("folded", "weight", "1 of 16,384 values and 0 scales"),
        ("compressed-tensors", "weight_packed", "1 of 16,384 values and 0 scales"),
        ("compressed-tensors", "weight_scale", "0 of 16,384 values and 1 scales"),
    ],
)
def test_verify_sees_one_wrong_bit(layout, spoiled, found, monkeypatch):
    export = qexport.export_for_rollout(quantized("int4_w4a16"), layout=layout)
    tensors = qexport.Bucket.tensors

    def spoil(bucket):
        for name, tensor in tensors(bucket):
            if name == f"{Q_PROJ}.{spoiled}":
                tensor.view(torch.uint8)[0, 0] ^= 1
            yield name, tensor

    monkeypatch.setattr(qexport.Bucket, "tensors", spoil)
    report = export.verify()
    assert not report.ok
    assert f"{Q_PROJ}.weight: {found} differ" in str(report)


def test_verify_reports_the_rounding_of_stored_scales():
    def rounding(dtype):
        model = quantized("int4_w4a16", dtype=dtype)
        return qexport.export_for_rollout(model, layout="compressed-tensors").verify().rounding

    assert 2**-11 < rounding(torch.bfloat16) <= 2**-8
    assert rounding(torch.float32) < 2**-22


def test_without_a_gpu_weights_fold_without_modelopts_cuda_kernels(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    model = quantized("nvfp4_w4a16")
    expected = trained_weights(model)
    for module in model.modules():
        if quantizers.is_quantizer(module):
            module.backend = None
    export = qexport.export_for_rollout(model)
    assert same_bits(dict(export)[f"{Q_PROJ}.weight"], expected[f"{Q_PROJ}.weight"])
    assert export.verify().ok


@pytest.mark.gpu
@pytest.mark.parametrize(
    "recipe", ["fp8_channel", *slow(*sorted(PACKED_LAYOUTS.keys() - {"fp8_channel"}))]
)
def test_on_a_gpu_the_export_is_what_modelopts_kernels_give(recipe):
    model = tiny("qwen3_moe", num_hidden_layers=1, num_experts=2).cuda()
    qexport.quantize(model, recipe, calibration=[tokens().cuda()])
    for layout in ("folded", *PACKED_LAYOUTS[recipe][: recipe != "int4_awq"]):
        export = qexport.export_for_rollout(model, layout=layout)
        assert export.verify().ok
        on_device = [bucket.data.cpu() for bucket in export.buckets(100_000)]
        on_host = [bucket.data.clone() for bucket in export.buckets(100_000, device="cpu")]
        assert all(map(torch.equal, on_device, on_host))


@pytest.mark.parametrize(("weight", "refused"), [(60000, True), (50000, False)])
def test_a_weight_that_mx_folds_beyond_fp16_is_refused(weight, refused):
    model = qexport.quantize(tiny(num_hidden_layers=1).half(), "mxfp4")
    layer = model.get_submodule(Q_PROJ)
    layer.weight.data[0, 0] = weight
    assert layer.weight_quantizer(layer.weight).isinf().any() == refused
    with (
        pytest.raises(qexport.BadValueError, match=r"q_proj.* infinity")
        if refused
        else nullcontext()
    ):
        dict(qexport.export_for_rollout(model))
