"""The arithmetic follows where a model trains, and not where its weights are at a send."""

import copy

import modelopt.torch.quantization as mtq
import peft
import pytest
import torch
from safetensors.torch import load_file

import qexport
from qexport.export.saved import verify_saved
from qexport.kernels import selfcheck
from qexport.sources import training_device
from tests.support.cuda import simulator
from tests.support.device_arithmetic import (
    SMALL,
    hard_model,
    harden,
    quantized_matrices,
    trained,
    wrong_values,
)
from tests.support.exports import PACKED_LAYOUTS, Recorder
from tests.support.models import tiny, tokens
from tests.support.ranks_checks import weight_only
from tests.support.sweeps import slow

CT = "compressed-tensors"
FP8 = weight_only(num_bits=(4, 3), axis=None)
gpu = pytest.mark.gpu


def assert_exports(model, expected, layout="folded"):
    export = qexport.export_for_rollout(model, layout=layout)
    assert wrong_values(export.plan, dict(export), expected) == {}


def step(model):
    ids = tokens(1, 2).to(model.device)
    model(input_ids=ids, labels=ids).loss.backward()


@gpu
@pytest.mark.parametrize("recipe", ["fp8", *slow(*sorted(PACKED_LAYOUTS.keys() - {"fp8"}))])
def test_every_way_out_of_an_export_made_before_the_offload(recipe, tmp_path):
    family = "qwen3_moe" if recipe == "nvfp4_experts" else "llama"
    wide = ("hidden_size", "head_dim", "intermediate_size") if "block" in recipe else ()
    sizes = dict.fromkeys(wide, 128)
    model = hard_model(recipe, family, **sizes)
    expected, export = trained(model), qexport.export_for_rollout(model, layout=CT)
    model.cpu()

    iterated, sender = dict(export), Recorder()
    export.send(sender, bucket_size=20_000)
    saved = load_file(next(export.save(tmp_path).glob("*.safetensors")))
    for tensors in (iterated, sender.tensors, saved):
        assert all(tensor.is_cpu for tensor in tensors.values())
        assert wrong_values(export.plan, tensors, expected) == {}
    for report in (export.verify(), verify_saved(tmp_path, model)):
        assert report.ok, report
        assert {layer.reference for layer in report.layers} == {"modelopt", "tensor"}
    assert all(tensor.is_cpu for tensor in model.state_dict().values())


@gpu
@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("layout", ["folded", CT])
def test_an_export_made_while_offloaded(layout, fused, monkeypatch):
    model = hard_model("nvfp4_w4a16")
    expected = trained(model)
    if not fused:
        monkeypatch.setattr(selfcheck, "agrees", lambda *arguments: False)
    assert_exports(qexport.recalibrate(model.cpu()), expected, layout)


@gpu
def test_a_quantizer_that_only_modelopt_computes():
    chained = weight_only(stages=[{"num_bits": 8, "axis": 1}, {"num_bits": (4, 3)}])
    model = tiny(**SMALL).cuda()
    qexport.quantize(model, chained)
    for layer in model.model.layers[0].mlp.children():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.data.view(-1)[:] = torch.linspace(-196, 196, layer.weight.numel()) / 2048
    qexport.recalibrate(model)
    layer, name = model.model.layers[0].mlp.up_proj, "model.layers.0.mlp.up_proj.weight"
    expected = layer.weight_quantizer(layer.weight).detach().cpu()
    model.cpu()
    assert not torch.equal(layer.weight_quantizer(layer.weight), expected)
    assert torch.equal(dict(qexport.export_for_rollout(model))[name], expected)


@gpu
def test_verify_sees_a_cpus_arithmetic(tmp_path):
    qexport.export_for_rollout(hard_model("fp8", device="cpu")).save(tmp_path)
    report = verify_saved(tmp_path, hard_model("fp8").cpu())
    assert "model.layers.0.mlp.down_proj.weight" in {it.name for it in report.layers if not it.ok}


@gpu
def test_it_follows_a_model_from_the_cpu_to_a_gpu_and_back_for_good():
    model = hard_model(FP8, device="cpu")
    export, on_cpu = qexport.export_for_rollout(model), trained(model)

    def differences(expected):
        tensors = {}
        for bucket in export.buckets(device="cuda"):
            tensors |= {name: tensor.clone() for name, tensor in bucket.tensors()}
        return wrong_values(export.plan, tensors, expected)

    assert differences(on_cpu) == {}
    step(model.cuda())
    on_gpu = trained(model)
    with torch.no_grad():
        model.cpu()(input_ids=tokens(1, 2))
    assert differences(on_gpu) == {}
    assert differences(on_cpu)
    assert_exports(copy.deepcopy(model), on_gpu)
    step(model)
    assert differences(on_cpu) == {}


@gpu
@pytest.mark.parametrize("calibrated_on", ["cuda", "cpu"])
def test_a_model_that_modelopt_quantized_and_qexport_first_meets_offloaded(calibrated_on):
    """Calibration leaves a trace of its device, and ModelOpt trains NVFP4 on no CPU."""
    blocks = {-1: 16, "type": "dynamic", "scale_bits": (4, 3)}
    config = FP8 if calibrated_on == "cuda" else weight_only(num_bits=(2, 1), block_sizes=blocks)
    model = mtq.quantize(tiny(**SMALL).to(calibrated_on), copy.deepcopy(config))
    harden(model)
    for _, weight, quantizer in quantized_matrices(model):
        quantizer.amax = weight.abs().max()
    expected = trained(model.cuda())
    assert_exports(model.cpu(), expected)


@gpu
def test_folding_while_offloaded():
    model = hard_model(FP8)
    expected = trained(model)
    with qexport.folded(model.cpu()):
        inside = {name: model.get_parameter(name).clone() for name in expected}
    for weights in (inside, qexport.fold_weights(model).state_dict()):
        assert all(torch.equal(weights[name], it.bfloat16()) for name, it in expected.items())


@gpu
def test_loras_product_is_computed_on_the_gpu():
    config = peft.LoraConfig(r=4, target_modules=["up_proj"], init_lora_weights=False)
    model = peft.get_peft_model(tiny(**SMALL), config).cuda()
    qexport.quantize(model, FP8)
    layer, seen = model.base_model.model.model.layers[0].mlp.up_proj, []
    layer.weight_quantizer.register_forward_hook(lambda *call: seen.append(call[-1].detach().cpu()))
    step(model)

    class Products(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func.__name__ in ("matmul", "__matmul__"):
                devices.append(args[0].device.type)
            return func(*args, **(kwargs or {}))

    export, devices = qexport.export_for_rollout(model.cpu()), []
    qexport.recalibrate(model)  # planning looks at each weight once, and keeps no value
    dict(export)
    with Products():
        qexport.recalibrate(model)
        tensors = dict(export)
    assert set(devices) == {"cuda"}
    assert torch.equal(tensors["model.layers.0.mlp.up_proj.weight"], seen[0])


@gpu
@pytest.mark.simulated
def test_only_a_buckets_weights_are_on_the_gpu_at_once():
    model = hard_model(FP8, num_hidden_layers=6, vocab_size=16, intermediate_size=128).cpu()
    export = qexport.export_for_rollout(model, layout=CT)
    size = sum(it.nbytes for it in model.parameters())
    export.send(Recorder(), bucket_size=10_000)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    simulator.counts.clear()
    export.send(Recorder(), bucket_size=10_000)
    assert torch.cuda.max_memory_allocated() - before < size / 3
    assert simulator.totals()["h2d"] < 1.2 * size
    assert torch.cuda.memory_allocated() - before < size / 10


@gpu
@pytest.mark.simulated
def test_a_model_that_never_was_on_a_gpu_does_not_touch_one():
    model = hard_model("nvfp4_w4a16", device="cpu")
    simulator.counts.clear()
    export = qexport.export_for_rollout(model, layout=CT)
    assert wrong_values(export.plan, dict(export), trained(model)) == {}
    assert export.verify().ok
    assert simulator.totals()["launch"] == simulator.totals()["h2d"] == 0


def test_a_compiled_pass_is_seen_and_not_compiled_again():
    model, last = tiny(**SMALL), training_device.LastDevice()
    model.register_forward_hook(last)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    for before, stance in ((None, "default"), (torch.device("cuda", 0), "fail_on_recompile")):
        last.device = before
        with torch.compiler.set_stance(stance):
            compiled(input_ids=tokens(1, 2), use_cache=False)
        assert last.device == torch.device("cpu")


@gpu
def test_recalibrating_on_a_gpu_shows_where_a_model_trains():
    model = qexport.quantize(tiny(**SMALL), "int4_w4a16").cuda()
    qexport.recalibrate(model)
    assert training_device.training_device(model.cpu()).type == "cuda"
