"""`adapter_only=True` into `LocalEngine` and onto disk. Expected values are peft's own pass."""

import copy

import modelopt.torch.quantization as mtq
import peft
import pytest
import torch
import transformers

import qexport
from qexport.export.saved import open_saved
from tests.support.adapters import EXPERTS, stepped, with_lora
from tests.support.exports import (
    by_modelopt,
    calibrate,
    differences,
    logits,
    quantized,
    served,
    snapshot,
)
from tests.support.models import tiny, tokens, train
from tests.support.shrink import shrunk

pytestmark = pytest.mark.filterwarnings("error:Found missing adapter keys")

FP32, CT = torch.float32, "compressed-tensors"


def int4(**changes):
    return quantized("int4_w4a16", dtype=FP32, **changes)


def adapter_of(model, **options):
    return qexport.export_for_rollout(model, adapter_only=True, **options)


def assert_same_outputs(found, model, atol=5e-4):
    torch.testing.assert_close(logits(found), logits(model), atol=atol, rtol=0)


def assert_served_and_saved(model, base, tmp_path):
    """`base` is a plain model with the base's weights, for peft to load the saved adapter onto."""
    export = adapter_of(model)
    engine = served(export.base, tmp_path / "base")
    assert (logits(engine.model) - logits(model)).abs().max() > 0.01
    export.send(engine)
    assert_same_outputs(engine.model, model)
    assert_same_outputs(peft.PeftModel.from_pretrained(base, export.save(tmp_path / "lora")), model)
    return export


@pytest.mark.parametrize("layout", ["folded", CT])
def test_every_step_reaches_an_engine_that_holds_the_quantized_base(layout, tmp_path):
    model = with_lora(int4())
    export = adapter_of(model, layout=layout)
    engine = served(export.base, tmp_path)
    with model.disable_adapter():
        assert_same_outputs(engine.model, model)
    assert not export.verify(engine).ok
    for step in (1, 2, 3):
        before = snapshot(train(model, seed=step))
        report = export.send(engine, delta=step > 1)
        assert not differences(before, snapshot(model))
        assert report.version == engine.version == step
        assert_same_outputs(engine.model, model)
    trainable = sum(it.nbytes for it in model.parameters() if it.requires_grad)
    assert export.plan.total_bytes == trainable
    report = export.verify(engine)
    assert report.ok
    assert report.unchecked is None
    assert {it.name for it in report.layers} > {*export.plan.by_name, *export.base.plan.schemes}
    assert not adapter_of(stepped(model, 9), layout=layout).verify(engine).ok


def test_the_adapter_gets_the_input_unquantized(tmp_path):
    model = with_lora(quantized("fp8", dtype=FP32))
    export = adapter_of(model)
    engine = served(export.base, tmp_path)
    assert export.send(engine).notes == ()
    assert export.verify(engine).ok
    layers = (it.model.layers[0].mlp.up_proj for it in (engine.model, model.get_base_model()))
    inputs = torch.randn(3, 128, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(*(layer(inputs) for layer in layers), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    "options",
    [
        {"use_rslora": True},
        {
            "rank_pattern": {"q_proj": 2, r"layers\.1\.mlp\.up_proj": 8},
            "alpha_pattern": {"v_proj": 1},
        },
        {"targets": ["embed_tokens", "lm_head"]},
    ],
    ids=["rslora", "patterns", "vocabulary"],
)
def test_scaling_and_targets(options, tmp_path):
    assert_served_and_saved(with_lora(tiny(dtype=FP32), **options), tiny(dtype=FP32), tmp_path)


def test_several_active_adapters_become_one(tmp_path):
    model = with_lora(tiny(dtype=FP32), ["q_proj", "o_proj"])
    for name in ("other", "idle"):
        model.add_adapter(name, peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"]))
    model.base_model.set_adapter(["default", "other"])
    export = assert_served_and_saved(stepped(model, 1), tiny(dtype=FP32), tmp_path)
    assert export.config["r"] == 6


@pytest.mark.parametrize(
    ("family", "options", "name"),
    [
        ("qwen3_moe", {}, "model.layers.0.mlp.experts.3.up_proj"),
        ("mixtral", {}, "model.layers.0.block_sparse_moe.experts.3.w3"),
        ("gpt_oss", {"target_parameters": EXPERTS}, "model.layers.0.mlp.experts.base_layer"),
        ("qwen3_5_moe_text", {"target_parameters": EXPERTS}, "layers.0.mlp.experts.base_layer"),
        ("qwen3_vl_moe", {"target_parameters": EXPERTS}, "language_model.layers.0.mlp.experts"),
        ("gemma3", {}, "language_model.model.layers.0.self_attn.q_proj"),
        ("qwen2_5_vl", {}, "model.visual.blocks.0.attn.qkv"),
        ("granitemoe", {"target_parameters": EXPERTS}, "layers.0.block_sparse_moe.experts"),
        ("gpt2", {}, "transformer.h.0.attn.c_attn"),
    ],
)
def test_families_have_their_checkpoints_names(family, options, name, tmp_path):
    model = with_lora(shrunk(family).float(), **options)
    export = assert_served_and_saved(model, shrunk(family).float(), tmp_path)
    assert any(it.endswith(f"{name}.lora_A.weight") for it in export.plan.by_name)


@pytest.mark.parametrize(
    ("family", "recipe", "layout", "options"),
    [
        ("qwen3_moe", "int4_w4a16", CT, {}),
        ("gpt_oss", "mxfp4_experts", "mxfp4", {"target_parameters": EXPERTS}),
    ],
)
def test_all_linear_on_a_quantized_mixture(family, recipe, layout, options, tmp_path):
    base = qexport.quantize(shrunk(family).float(), recipe)
    plain = qexport.fold_weights(copy.deepcopy(base))
    model = with_lora(base, **options)
    if family == "qwen3_moe":  # peft's own sum, on weights that are Q(W)
        assert_same_outputs(with_lora(plain), model)
    export = adapter_of(model, layout=layout)
    engine = served(export.base, tmp_path)
    qexport.recalibrate(train(model))
    export.send(engine)
    assert_same_outputs(engine.model, model)
    report = export.verify(engine)
    assert report.ok
    assert report.unchecked is None


def test_a_folded_base_is_served_but_cannot_be_compared_with_a_packed_one(tmp_path):
    model = int4()
    engine = served(qexport.export_for_rollout(model, layout=CT), tmp_path)
    model = with_lora(qexport.fold_weights(model, keep_attrs=True))
    export = adapter_of(model)
    assert export.send(engine).notes == ()
    assert_same_outputs(engine.model, model)
    report = export.verify(engine)
    assert report.ok
    assert "The base was not compared" in str(report).splitlines()[0]


def test_a_plain_trainer_with_a_recipe_for_the_engines_base(tmp_path):
    model = with_lora(tiny(dtype=FP32))
    export = adapter_of(model, recipe="int4_w4a16", layout=CT)
    engine = served(export.base, tmp_path)
    (note,) = export.send(engine).notes
    assert "base is quantized and the trainer's is not" in note
    assert_same_outputs(engine.model, with_lora(int4()))


def test_a_base_that_was_loaded_from_a_packed_checkpoint(tmp_path):
    export = qexport.export_for_rollout(int4(), layout=CT)
    engine = served(export, tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=FP32)
    logits(model)  # peft wraps these layers only once a pass has decompressed them
    model = with_lora(model)
    (note,) = adapter_of(model).send(engine).notes
    assert "were not compared" in note
    assert_same_outputs(engine.model, model)


def test_a_base_that_modelopt_has_compressed(tmp_path):
    base = by_modelopt(tiny(dtype=FP32), "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG")
    engine = served(qexport.export_for_rollout(base), tmp_path)
    mtq.compress(base)
    model = with_lora(base)
    adapter_of(model).send(engine)
    assert_same_outputs(engine.model, model, atol=1e-3)


def test_a_whole_update_takes_the_adapter_off(tmp_path):
    model = with_lora(int4())
    export = adapter_of(model)
    engine = served(export.base, tmp_path)
    export.send(engine)
    export.base.send(engine)
    with model.disable_adapter():
        assert_same_outputs(engine.model, model)
    assert export.send(engine).version == 3
    assert_same_outputs(engine.model, model)


def test_a_bad_value_leaves_the_last_adapter(tmp_path):
    model = with_lora(tiny(dtype=FP32))
    export = adapter_of(model)
    engine = served(export.base, tmp_path)
    export.send(engine)
    expected = logits(model)
    layer = stepped(model, 1).get_base_model().model.layers[1].mlp.down_proj
    layer.lora_B["default"].weight.data[0, 0] = torch.nan
    with pytest.raises(qexport.BadValueError, match="down_proj"):
        export.send(engine, bucket_size=4096)
    assert engine.version == 1
    torch.testing.assert_close(logits(engine.model), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: qexport.quantize(tiny(dtype=FP32, seed=1), "int4_w4a16"), "is not the trainer's"),
        (lambda: tiny(dtype=FP32), "is not the trainer's"),
        (lambda: quantized("nvfp4_w4a16", dtype=FP32), "is not the trainer's"),
        (lambda: with_lora(int4()), "is not the trainer's"),
        (lambda: int4(num_hidden_layers=1), "num_hidden_layers"),
    ],
    ids=["weights", "unquantized", "format", "merged", "config"],
)
def test_an_engine_with_another_base_is_refused(other, message, tmp_path):
    engine = served(qexport.export_for_rollout(other()), tmp_path)
    with pytest.raises(qexport.UnsupportedError, match=rf"{message}.*export\.base\.save"):
        adapter_of(with_lora(int4())).send(engine)
    assert engine.version == 0


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: qexport.quantize(with_lora(tiny()), "fp8", calibration=calibrate), "before peft"),
        (
            lambda: qexport.quantize(
                with_lora(tiny("qwen3_moe"), ["up_proj", "gate_proj"]), "int4_w4a16"
            ),
            "before peft",
        ),
        (lambda: with_lora(tiny(), modules_to_save=["lm_head"]), "lm_head is in peft's modules_to"),
        (lambda: with_lora(tiny()).requires_grad_(), "embed_tokens.weight is trainable"),
        (lambda: with_lora(tiny("qwen2"), bias="all"), "bias is trainable"),
        (lambda: with_lora(tiny(), use_dora=True), "DoRA"),
        (tiny, "has none"),
    ],
    ids=["before", "experts", "modules_to_save", "trainable", "bias", "dora", "none"],
)
def test_what_an_adapter_cannot_express_is_refused(make, message):
    with pytest.raises(qexport.QExportError, match=message):
        adapter_of(make())


def test_a_base_that_is_unfrozen_later_is_refused():
    model = with_lora(tiny())
    export = adapter_of(model)
    model.get_base_model().model.norm.requires_grad_()
    with pytest.raises(qexport.UnsupportedError, match=r"norm\.weight is trainable"):
        dict(export)


def test_a_saved_adapter_is_sent_without_a_trainer(tmp_path):
    model = with_lora(tiny(dtype=FP32))
    export = adapter_of(model)
    engine = served(export.base, tmp_path / "base")
    open_saved(export.save(tmp_path / "lora")).send(engine)
    assert_same_outputs(engine.model, model)


def test_a_directory_of_versions_gives_an_adapter_back(tmp_path):
    model = with_lora(tiny(dtype=FP32))
    export, versions = adapter_of(model), qexport.VersionDirectory(tmp_path / "versions")
    for step in (1, 2):
        stepped(model, step)
        export.send(versions, delta=True)
    qexport.rebuild_version(tmp_path / "versions", tmp_path / "lora")
    assert_same_outputs(peft.PeftModel.from_pretrained(tiny(dtype=FP32), tmp_path / "lora"), model)


def test_an_adapter_and_its_base_keep_to_their_own_folders(tmp_path):
    export = adapter_of(with_lora(tiny()))
    base, adapter = export.base.save(tmp_path / "base"), export.save(tmp_path / "lora")
    export.save(adapter)
    with pytest.raises(qexport.InputError, match="holds a whole model"):
        export.save(base)
    with pytest.raises(qexport.InputError, match="holds an adapter"):
        export.base.save(adapter)
    with pytest.raises(qexport.InputError, match=r"holds an adapter.*export\.base"):
        qexport.LocalEngine(adapter)


def test_sample_answers_from_the_adapter(tmp_path):
    model = with_lora(int4())
    export = adapter_of(model)
    engine = served(export.base, tmp_path)
    export.send(engine)
    assert qexport.find_mismatch(model, export, engine, tokens(2, 4), max_tokens=4).max_gap < 1e-4


@pytest.mark.gpu
def test_on_a_gpu(tmp_path):
    sizes = {"num_hidden_layers": 1, "hidden_size": 32, "moe_intermediate_size": 32, "head_dim": 8}
    model = with_lora(tiny("qwen3_moe", FP32, num_experts=2, **sizes))
    expected, ids = logits(model), tokens(seed=5).cuda()
    adapter, merged = adapter_of(model.cuda()), qexport.export_for_rollout(model)
    engine = qexport.LocalEngine(adapter.base.save(tmp_path), device="cuda")
    engine.model.set_experts_implementation("eager")  # the others ask for the GPU's clock
    for export in (adapter, merged):
        export.send(engine)
        found = engine.model(input_ids=ids).logits.cpu()
        torch.testing.assert_close(found, expected, atol=5e-4, rtol=0)
