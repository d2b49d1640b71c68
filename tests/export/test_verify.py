"""`verify` has a reference that is not the kernel under test, and can read a `LocalEngine`."""

import functools
import itertools

import pytest
import torch
import torch.distributed as dist
from modelopt.torch.quantization.nn import TensorQuantizer
from safetensors.torch import load_file, save_file
from torch.distributed.fsdp import fully_shard

import qexport
from qexport.cli import main
from qexport.export.saved import open_saved
from qexport.export.verification import EngineCheck, LayerCheck, Verification
from qexport.kernels import amax, batch, fake
from qexport.kernels.cpu import loops
from qexport.kernels.cpu.batch import CpuBatch
from tests.support.exports import (
    PACKED_LAYOUTS,
    Recorder,
    calibrate,
    differences,
    quantized,
    rule,
    served,
    snapshot,
)
from tests.support.faults import spoil, without_tables
from tests.support.megatron import to_megatron
from tests.support.models import tiny
from tests.support.ranks import run_ranks
from tests.support.ranks_checks import with_recipe
from tests.support.sweeps import slow, slow_but

pytestmark = pytest.mark.filterwarnings("ignore:qexport's kernel")

CT = "compressed-tensors"
Q, UP = "model.layers.0.self_attn.q_proj.weight", "model.layers.0.mlp.up_proj.weight"
REFERENCES = {
    **dict.fromkeys(("fp8", "fp8_channel", "fp8_block", "fp8_block_ue8m0"), "modelopt"),
    **dict.fromkeys(("int8_w8a8", "int4_w4a16"), "modelopt"),
    **dict.fromkeys(("nvfp4", "mxfp4", "mxfp8"), "definition"),
}
small = functools.partial(quantized, num_hidden_layers=1, num_key_value_heads=4)


def layer(report, name):
    return next(each for each in report.layers if each.name == name)


def failing(checks):
    return [each.name for each in checks if not each.ok]


@pytest.mark.parametrize(
    ("recipe", "form", "self_check"),
    slow_but(
        itertools.product(REFERENCES, ("folded", "packed"), ("checked", "bypassed")),
        *((recipe, "packed", "bypassed") for recipe in REFERENCES),
        ("fp8", "folded", "bypassed"),
        ("nvfp4", "folded", "checked"),
        ("int4_w4a16", "packed", "checked"),
    ),
)
def test_a_wrong_kernel_fails_it(recipe, form, self_check, monkeypatch):
    layout = PACKED_LAYOUTS[recipe][0] if form == "packed" else "folded"
    export = qexport.export_for_rollout(small(recipe), layout=layout)
    report = export.verify()
    assert report.ok
    assert layer(report, UP).reference == REFERENCES[recipe]
    assert layer(report, "model.norm.weight").reference == "tensor"
    spoil(monkeypatch, CpuBatch, self_check=self_check == "checked")
    report = export.verify()
    assert failing(report.layers) == list(export.plan.schemes)
    assert layer(report, UP).wrong_values or layer(report, UP).wrong_scales
    assert f"{Q} first" in str(report)


@pytest.mark.parametrize(
    "recipe", ["fp8", "nvfp4", *slow(*sorted({*REFERENCES} - {"fp8", "nvfp4"}))]
)
def test_a_wrong_trainer_fails_it_though_the_export_is_right(recipe, monkeypatch):
    export = qexport.export_for_rollout(small(recipe), layout=PACKED_LAYOUTS[recipe][0])
    spoil(monkeypatch, CpuBatch, self_check=False, when=lambda source, scales: scales is None)
    report = export.verify()
    found = layer(report, UP)
    assert (found.wrong_values, found.wrong_scales, found.ok) == (0, 0, False)
    assert found.wrong_trained > found.elements / 10
    assert "the trainer's own kernel" in str(report)


@pytest.mark.parametrize(
    "recipe", ["fp8_kv", "fp8_block_ue8m0", *slow("int8_w8a8", "nvfp4"), "mxfp8"]
)
def test_a_kernel_that_is_wrong_for_activations_alone_fails_it(recipe, monkeypatch):
    model = small(recipe)
    export, fold = qexport.export_for_rollout(model), fake.fake_quantize
    assert {it.reference for it in export.verify().activations} <= {"modelopt", "definition"}
    forward = TensorQuantizer.forward

    def wrong_for_tokens(self, inputs):
        kernel = (lambda x, *rest: fold(x * 1.1, *rest)) if inputs.ndim > 2 else fold
        monkeypatch.setattr("qexport.training.backend.fake_quantize", kernel)
        return forward(self, inputs)

    monkeypatch.setattr(TensorQuantizer, "forward", wrong_for_tokens)
    report = export.verify()
    assert not failing(report.layers)
    assert failing(report.activations) == list(export.plan.activations) != []
    assert not report.ok


@pytest.mark.parametrize("recipe", ["fp8_block", "nvfp4", *slow("fp8", "int4_w4a16")])
@pytest.mark.parametrize(("module", "name"), [(amax, "measure_amax"), (batch, "tensor_amax")])
def test_a_wrong_amax_kernel_fails_it(recipe, module, name, monkeypatch):
    export, right = qexport.export_for_rollout(small(recipe)), getattr(module, name)
    monkeypatch.setattr(module, name, lambda *arguments: right(*arguments) * 1.1)
    assert layer(export.verify(), UP).wrong_amax
    assert not export.verify().ok


def test_a_wrong_copy_fails_it(monkeypatch):
    copy = CpuBatch.copy
    without_tables(monkeypatch)
    monkeypatch.setattr(CpuBatch, "copy", lambda self, slot, x, out: copy(self, slot, x * 2, out))
    assert not any(each.ok for each in qexport.export_for_rollout(tiny()).verify().layers)


def test_a_chain_that_the_trainers_own_quantizer_folds_has_a_reference_too(monkeypatch):
    stages = [{"num_bits": 4, "block_sizes": {-1: 32}}, {"num_bits": (4, 3), "axis": None}]
    rules = [rule("*"), {"quantizer_name": "*proj.weight_quantizer", "cfg": stages}]
    model = qexport.quantize(tiny(), {"quant_cfg": rules, "algorithm": "max"})
    export = qexport.export_for_rollout(model)
    assert export.plan.schemes[UP] is None
    assert export.verify().ok
    spoil(monkeypatch, CpuBatch)
    assert layer(export.verify(), UP).wrong_values


@pytest.mark.parametrize("layout", ["folded", CT])
def test_it_says_where_the_definition_also_wrote_the_export(layout, monkeypatch):
    monkeypatch.setattr(loops, "usable", lambda: False)
    report = qexport.export_for_rollout(small("mxfp4"), layout=layout).verify()
    assert {layer(report, UP).reference, *(it.reference for it in report.activations)} == {"none"}
    assert "7 not checked independently" in str(report)
    assert "But 7 had no independent reference" in repr(report)
    report = qexport.export_for_rollout(small("fp8"), layout=layout).verify()
    assert "7 compared with ModelOpt's own arithmetic" in str(report)


def test_the_sign_of_a_zero_does_not_count(monkeypatch):
    export, finish, outs = qexport.export_for_rollout(small("int4_w4a16")), CpuBatch.finish, []
    before, quantize = dict(export)[UP], CpuBatch.quantize

    def noting(self, slot, source, scheme, amax, out, scales=None, **options):
        outs.extend([out] if scales is None else [])
        quantize(self, slot, source, scheme, amax, out, scales, **options)

    def flipping(self):
        tally = finish(self)
        while outs:
            out = outs.pop()
            out[out == 0] *= -1
        return tally

    without_tables(monkeypatch)
    monkeypatch.setattr(CpuBatch, "quantize", noting)
    monkeypatch.setattr(CpuBatch, "finish", flipping)
    assert not torch.equal(dict(export)[UP].signbit(), before.signbit())
    assert export.verify().ok


@pytest.mark.parametrize("trainer", ["fsdp2", *slow("megatron")])
def test_a_kernel_that_is_wrong_on_one_rank_fails_it_on_all(trainer):
    def work():
        for recipe in ("fp8_channel", "nvfp4"):
            model, options = tiny(num_hidden_layers=1), {}
            if trainer == "megatron":
                options = {"hf_config": model.config}
                model = with_recipe(to_megatron(model, tp=2), recipe)
            else:
                model = fully_shard(with_recipe(model, recipe))
            for layout in ("folded", CT):
                export = qexport.export_for_rollout(model, layout=layout, **options)
                assert layer(export.verify(), UP).reference == REFERENCES[recipe]
                assert export.verify().ok
                with pytest.MonkeyPatch.context() as patch:
                    if dist.get_rank() == 1:
                        spoil(patch, CpuBatch, self_check=False)
                    report = export.verify()
                assert failing(report.layers) == list(export.plan.schemes)
                assert all(layer(report, name).wrong_trained for name in export.plan.schemes)
                assert failing(report.activations) == list(export.plan.activations)

    run_ranks(2, work)


@pytest.mark.parametrize(
    ("recipe", "family", "layout"),
    [
        ("fp8_kv", "llama", "folded"),
        pytest.param("fp8_kv", "qwen2", "modelopt", marks=pytest.mark.slow),
        ("nvfp4", "qwen3_moe", CT),
        pytest.param("int4_w4a16", "mixtral", CT, marks=pytest.mark.slow),
    ],
)
def test_a_local_engine_is_compared_layer_by_layer(recipe, family, layout, tmp_path):
    model = quantized(recipe, family)
    export = qexport.export_for_rollout(model, layout=layout)
    engine = served(export, tmp_path)
    before = snapshot(engine.model)
    report = export.verify(engine)
    assert report.ok
    assert layer(report, Q).engine[0].method == "tensor"
    assert differences(before, snapshot(engine.model)) == []

    name = "model.layers.1.self_attn.o_proj.weight"
    engine.model.get_parameter(name).data[3, 5] += 1
    engine.model.lm_head.weight.data *= 2
    report = export.verify(engine)
    assert failing(report.layers) == [name, "lm_head.weight"]
    assert (report.first_difference, layer(report, name).engine[0].wrong_values) == (name, 1)
    assert "2 times the export's" in str(report)
    export.send(engine)
    assert export.verify(engine).ok

    model.model.norm.weight.data += 0.5
    assert export.verify(engine).first_difference == "model.norm.weight"
    assert export.verify().ok


def test_a_local_engines_amax_is_compared(tmp_path):
    export = qexport.export_for_rollout(small("fp8_kv"), layout=CT)
    engine = served(export, tmp_path)
    engine.model.model.layers[0].self_attn.k_bmm_quantizer._amax *= 2
    (name,) = failing(export.verify(engine).layers)
    assert "k_bmm_quantizer" in name


def test_the_first_line_says_what_was_not_seen_in_the_engine():
    ways = [("tensor", "kernel"), ("tensor", "none"), ("outputs", "none"), ("outputs", "outputs")]
    layers = [
        LayerCheck(str(index), 1, engine=tuple(map(EngineCheck, "ab", each)))
        for index, each in enumerate(ways)
    ]
    assert "But" not in repr(Verification(tuple(layers[:1])))
    assert repr(Verification(tuple(layers))).endswith(
        "But 2 could not be read in the engine, and 1 were compared in the engine only roughly.>"
    )


def test_other_senders_and_other_plans_are_refused(tmp_path):
    export = qexport.export_for_rollout(small("fp8"))
    for other in (Recorder(), qexport.VersionDirectory(tmp_path / "versions"), "http://engine"):
        with pytest.raises(qexport.UnsupportedError, match=r"cannot read what a.*LocalEngine"):
            export.verify(other)
    engine = served(qexport.export_for_rollout(small("fp8"), layout=CT), tmp_path / "packed")
    with pytest.raises(qexport.UnsupportedError, match="layout"):
        export.verify(engine)


def test_every_rank_learns_what_one_ranks_engine_holds(tmp_path):
    model = small("fp8_channel")
    saved = qexport.export_for_rollout(model, layout=CT).save(tmp_path)

    def work():
        engine = qexport.LocalEngine(saved) if dist.get_rank() == 1 else None
        export = qexport.export_for_rollout(fully_shard(model), layout=CT)
        assert export.verify(engine).ok
        if engine is not None:
            engine.model.get_parameter(UP).data[0] = 0
        assert failing(export.verify(engine).layers) == [UP]
        both = export.verify(engine or qexport.LocalEngine(saved))
        assert [it.ok for it in layer(both, UP).engine] == [True, False]
        with pytest.raises(qexport.QExportError, match="cannot read what a Recorder"):
            export.verify(engine and Recorder())
        assert export.verify().ok

    run_ranks(2, work)


def rewrite(folder, name, value):
    (path,) = folder.glob("*.safetensors")
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    tensors[name].view(-1)[0] = value
    (folder / "qexport/files.json").unlink(missing_ok=True)  # as in the first release
    save_file(tensors, path)


@pytest.mark.parametrize("value", [-torch.inf, *slow(torch.inf)])
@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("qwen2", "model.layers.0.self_attn.q_proj.bias"),
        ("mamba", "backbone.layers.0.mixer.A_log"),
        ("deepseek_v3", "model.layers.1.mlp.gate.e_score_correction_bias"),  # a buffer
    ],
)
def test_an_infinity_is_refused_whatever_its_tensor_is_called(
    family, name, value, tmp_path, capsys
):
    model = tiny(family)
    tensor = model.state_dict()[name]
    tensor.copy_(torch.rand(tensor.shape))
    export = qexport.export_for_rollout(model)
    rewrite(export.save(tmp_path), name, value)
    assert main(["verify", str(tmp_path)]) == 1
    assert f"{name} holds infinity" in capsys.readouterr().err
    tensor.view(-1)[0] = value
    for source in (lambda: open_saved(tmp_path), lambda: export):
        sender = Recorder()
        with pytest.raises(qexport.BadValueError, match=f"{name} holds infinity"):
            source().send(sender)
        assert "commit" not in sender.calls


def test_a_mask_and_a_bound_may_be_infinite_whatever_they_are_called(tmp_path):
    model = qexport.quantize(tiny(), "fp8", calibration=calibrate)
    model.mask = torch.nn.Module()
    model.mask.register_buffer("weight", torch.full((4, 4), -torch.inf).triu(1))
    model.mask.register_buffer("input_max", torch.tensor(torch.inf))
    saved = qexport.export_for_rollout(model).save(tmp_path)
    assert main(["verify", str(saved)]) == 0
    assert dict(open_saved(saved))["mask.weight"].isinf().sum() == 6
