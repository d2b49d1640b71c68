"""Reports show activations that have outgrown their static amax."""

import copy
import io

import modelopt.torch.opt as mto
import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.utils._python_dispatch import TorchDispatchMode

import qexport
from qexport.sources import peaks
from tests.support.cuda import simulator
from tests.support.exports import Recorder, by_modelopt, calibrate, quantized
from tests.support.megatron import to_megatron
from tests.support.models import tiny
from tests.support.ranks import run_ranks
from tests.support.ranks_checks import with_recipe

Q = "model.layers.0.self_attn.q_proj.input_quantizer"


def grow(model, factor=2.0):
    """The first layer's inputs are its norm's weight times something that stays the same."""
    model.model.layers[0].input_layernorm.weight.data *= factor


def ratios(export):
    return {each.name: each.outgrown for each in export.verify().activations}


@pytest.mark.parametrize("layout", ["folded", "modelopt"])
def test_inputs_and_the_kv_cache_are_reported_until_they_are_recalibrated(layout):
    model = quantized("fp8_kv")
    grow(model)
    seen = {}
    for name, module in model.named_modules():
        if name.endswith(("input_quantizer", "bmm_quantizer")) and module.is_enabled:
            module.register_forward_hook(
                lambda it, args, _, key=name: seen.update(
                    {key: args[0].abs().max().item() / it.amax.item()}
                )
            )
    calibrate(model.train())  # before there is an export
    export = qexport.export_for_rollout(model, layout=layout)
    assert ratios(export) == pytest.approx(seen)
    assert seen[Q] == pytest.approx(2)
    assert seen["model.layers.0.self_attn.v_bmm_quantizer"] > 1.5

    found, report = export.verify(), export.send(Recorder())
    assert found.ok
    assert "outgrown their static amax" in str(found)
    assert report.as_dict()["outgrown"] == found.outgrown == pytest.approx(max(seen.values()))
    assert seen[report.most_outgrown] == max(seen.values())
    assert f"{report.outgrown:.2f} times their amax ({report.most_outgrown})" in str(report)

    qexport.recalibrate(model)
    assert export.verify().outgrown == found.outgrown
    qexport.recalibrate(model, calibration=calibrate)
    assert "outgrown" not in export.send(Recorder()).as_dict()
    calibrate(model)
    assert ratios(export)[Q] == 1


def test_a_dynamic_amax_is_never_outgrown():
    model = quantized("fp8_channel")
    calibrate(model)
    assert not model.get_submodule(Q)._forward_pre_hooks
    assert qexport.export_for_rollout(model).send(Recorder()).outgrown is None


def test_a_model_of_modelopts_own_is_observed_from_its_export_on():
    model = by_modelopt(tiny(), "INT8_SMOOTHQUANT_CFG")
    export = qexport.export_for_rollout(model)
    assert export.verify().outgrown is None
    grow(model)
    calibrate(model)
    assert ratios(export)[Q] == pytest.approx(2, rel=0.02)  # after its pre-quant scale


def test_nothing_is_saved_and_a_copy_has_peaks_of_its_own():
    model = quantized("fp8")
    with torch.inference_mode():
        calibrate(model)
    assert model.state_dict().keys() == by_modelopt(tiny(), "FP8_DEFAULT_CFG").state_dict().keys()
    torch.save(mto.modelopt_state(model), saved := io.BytesIO())
    assert b"peaks" not in saved.getvalue()
    other = copy.deepcopy(model)
    grow(other)
    calibrate(other)
    assert [ratios(qexport.export_for_rollout(it))[Q] for it in (model, other)] == [1, 2]


def test_the_hook_reads_no_value_on_the_host():
    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            called.append(function.__name__)
            return function(*args, **(kwargs or {}))

    called, quantizer = [], quantized("fp8").get_submodule(Q)
    with Recording():
        peaks.Peak(torch.device("cpu"))(quantizer, (torch.ones(4, 8),))
    assert "fmax.default" in called
    assert not [name for name in called if "local_scalar" in name or "nonzero" in name]


@pytest.mark.parametrize("checkpointed", [pytest.param(False, marks=pytest.mark.slow), True])
def test_compiled_layers_are_observed_and_share_one_graph(checkpointed):
    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    def call(mlp, inputs):
        if checkpointed:
            return torch.utils.checkpoint.checkpoint(mlp, inputs, use_reentrant=False)
        return mlp(inputs)

    torch._dynamo.reset()
    model, graphs, counts = quantized("fp8").train(), [], []
    for each in model.model.layers:
        inputs = torch.full((2, 4, 128), 4 * each.mlp.up_proj.input_quantizer.amax.item())
        torch.compile(call, backend=backend)(each.mlp, inputs.bfloat16()).sum().backward()
        counts.append(len(graphs))
    assert counts[0] == counts[1] > 0
    found = ratios(qexport.export_for_rollout(model))
    assert [found[f"model.layers.{i}.mlp.up_proj.input_quantizer"] for i in (0, 1)] == [4, 4]


@pytest.mark.parametrize("trainer", ["fsdp2", pytest.param("megatron", marks=pytest.mark.slow)])
def test_every_rank_reports_what_one_has_seen(trainer):
    def work():
        model, options, rank = tiny(), {}, dist.get_rank()
        if trainer == "megatron":
            options = {"hf_config": model.config}
            model = with_recipe(to_megatron(model, pp=2), "fp8")
            quantizer = model[0].decoder.layers[0].mlp.linear_fc2.input_quantizer
        else:
            model = fully_shard(with_recipe(model, "fp8"))
            quantizer = model.model.layers[1].mlp.down_proj.input_quantizer
        export = qexport.export_for_rollout(model, **options)
        if rank == 1:
            quantizer(quantizer.amax.expand(2, 32) * -8)
        report = export.send(None if rank else Recorder())
        return report.outgrown, report.most_outgrown, export.verify().outgrown

    assert run_ranks(2, work) == [(8, "model.layers.1.mlp.down_proj.input_quantizer", 8)] * 2


@pytest.mark.gpu
@pytest.mark.simulated
def test_a_send_reads_any_number_of_peaks_with_one_wait():
    model = quantized("fp8").cuda()
    named = {
        name: module
        for name, module in model.named_modules()
        if name.endswith("input_quantizer") and module.is_enabled
    }
    for factor, quantizer in enumerate(named.values()):
        peaks.watch_one(quantizer, model.device)
        quantizer(quantizer.amax.expand(1, 32) * 2.0**factor)

    def cost(count):
        some = dict(list(named.items())[:count])
        peaks.outgrown(some)
        before = simulator.totals()
        assert list(peaks.outgrown(some).values()) == [2**factor for factor in range(count)]
        spent = simulator.totals() - before
        return spent["launch"], spent["sync"]

    assert cost(4) == cost(len(named))
    assert cost(4)[1] == 1
