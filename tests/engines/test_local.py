import json
import threading

import modelopt.torch.quantization as mtq
import pytest
import torch

import qexport
from tests.support.exports import PACKED_LAYOUTS, by_modelopt, logits, quantized, served
from tests.support.models import tiny, tokens, train
from tests.support.sweeps import slow

CELLS = [(recipe, layout) for recipe, layouts in PACKED_LAYOUTS.items() for layout in layouts]


def family_for(recipe):
    return "qwen3_moe" if recipe == "nvfp4_experts" else "llama"


@pytest.mark.parametrize("family", [*slow("llama"), "qwen3_moe"])
@pytest.mark.parametrize("recipe", [r for r in PACKED_LAYOUTS if r != "nvfp4_experts"])
def test_folded_engine_gives_the_trainers_logits(recipe, family, tmp_path):
    model = quantized(recipe, family)
    export = qexport.export_for_rollout(model)
    engine = served(export, tmp_path)
    before = logits(model)
    assert torch.equal(logits(engine.model), before)
    train(model)
    assert export.send(engine, bucket_size=100_000).version == engine.version == 1
    assert torch.equal(logits(engine.model), logits(model))
    assert not torch.equal(logits(model), before)


@pytest.mark.parametrize(("recipe", "layout"), CELLS)
def test_packed_engine_follows_the_trainer(recipe, layout, tmp_path):
    model = quantized(recipe, family_for(recipe), torch.float32)
    export = qexport.export_for_rollout(model, layout=layout)
    engine = served(export, tmp_path)
    train(model, lr=3e-3)
    stale = (logits(engine.model) - logits(model)).abs()
    export.send(engine)
    # A last-bit difference in a scale can move an activation to the next code.
    gap = (logits(engine.model) - logits(model)).abs()
    assert gap.max() < 1e-4 if not export.plan.activations else gap.mean() < stale.mean() / 20
    assert gap.amax(-1).min() < 1e-4


@pytest.mark.parametrize(
    ("config", "rules"),
    [
        ("INT8_SMOOTHQUANT_CFG", []),
        ("INT4_AWQ_CFG", []),
        ("W4A8_AWQ_BETA_CFG", []),
        ("FP8_DEFAULT_CFG", mtq.FP8_AFFINE_KV_CFG["quant_cfg"]),
    ],
)
def test_attributes_of_modelopts_own_configs_reach_the_engine(config, rules, tmp_path):
    model = by_modelopt(tiny(), config, *rules)
    engine = served(qexport.export_for_rollout(model), tmp_path)
    assert torch.equal(logits(engine.model), logits(model))


def test_a_b_a_equals_cold_loads(tmp_path):
    a, b = quantized("fp8_kv"), train(quantized("fp8_kv"))
    qexport.recalibrate(b, calibration=[tokens(seed=9)])
    exports = [qexport.export_for_rollout(model, layout="modelopt") for model in (a, b)]
    cold = [logits(served(e, tmp_path / str(i)).model) for i, e in enumerate(exports)]
    engine = qexport.LocalEngine(tmp_path / "0")
    for index in (1, 0, 1):
        exports[index].send(engine)
        assert torch.equal(logits(engine.model), cold[index])
    assert engine.version == 3
    assert not torch.equal(*cold)


def test_a_failed_update_leaves_the_old_version_and_a_retry_works(tmp_path):
    model = quantized("int8_w8a8")
    export = qexport.export_for_rollout(model, layout="compressed-tensors")
    engine = served(export, tmp_path)
    before = logits(engine.model)
    train(model)
    model.lm_head.weight.data[0, 0] = torch.nan
    with pytest.raises(qexport.BadValueError, match=r"lm_head\.weight holds NaN"):
        export.send(engine, bucket_size=10_000)
    assert engine.version == 0
    assert torch.equal(logits(engine.model), before)
    model.lm_head.weight.data[0, 0] = 0
    assert export.send(engine).version == 1
    assert not torch.equal(logits(engine.model), before)


@pytest.mark.parametrize(
    ("other", "layout", "named"),
    [
        (lambda: quantized("fp8_channel"), "compressed-tensors", "format of model.layers.0"),
        (lambda: quantized("int8_w8a8"), "folded", "the layout"),
        (lambda: quantized("int8_w8a8", "qwen2"), "compressed-tensors", "model type"),
        (lambda: quantized("int8_w8a8", vocab_size=512), "compressed-tensors", "embed_tokens"),
        (lambda: quantized("int8_w8a8", rope_theta=5e5), "compressed-tensors", "rope_parameters"),
    ],
)
def test_another_model_or_format_is_refused(other, layout, named, tmp_path):
    export = qexport.export_for_rollout(quantized("int8_w8a8"), layout="compressed-tensors")
    engine = served(export, tmp_path)
    with pytest.raises(qexport.UnsupportedError, match=named):
        qexport.export_for_rollout(other(), layout=layout).send(engine)
    assert engine.version == 0


def test_a_commit_waits_for_the_forward_pass_and_never_lands_after_its_deadline(tmp_path):
    model = tiny()
    export = qexport.export_for_rollout(model)
    engine = served(export, tmp_path)
    before, results = logits(engine.model), []
    inside, go_on = threading.Event(), threading.Event()

    def hold(*_):
        inside.set()
        go_on.wait(30)

    hook = engine.model.model.layers[0].register_forward_hook(hold)
    reader = threading.Thread(target=lambda: results.append(logits(engine.model)))
    reader.start()
    inside.wait(30)
    train(model)
    with pytest.raises(qexport.TransferError, match="did not answer the commit"):
        export.send(engine, timeout=0.5)
    go_on.set()
    reader.join()
    hook.remove()
    for thread in threading.enumerate():
        if thread.name == "qexport-commit":
            thread.join(30)
    assert torch.equal(results[0], before)
    assert torch.equal(logits(engine.model), before)


def test_it_generates_and_leaves_the_random_state_alone(tmp_path):
    model = quantized("nvfp4_w4a16")
    state = torch.get_rng_state()
    engine = served(qexport.export_for_rollout(model), tmp_path)
    assert torch.equal(torch.get_rng_state(), state)
    options = {"input_ids": tokens(1), "max_new_tokens": 6, "do_sample": False}
    assert torch.equal(engine.model.generate(**options), model.generate(**options))


def test_a_parameter_that_the_architecture_lacks_is_named(tmp_path):
    model = tiny()
    model.model.layers[0].extra = torch.nn.Linear(128, 1, bias=False)
    with pytest.raises(qexport.UnsupportedError, match=r"layers\.0\.extra\.weight"):
        served(qexport.export_for_rollout(model), tmp_path)


def cut_shard(folder):
    shard = next(folder.glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-100])


def leave_folder(folder):
    index = folder / "model.safetensors.index.json"
    index.write_text(index.read_text().replace('"model-', '"../model-'))


def future_plan(folder):
    plan = folder / "qexport/plan.json"
    plan.write_text(json.dumps(json.loads(plan.read_text()) | {"format_version": 99}))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (cut_shard, "safetensors is missing or damaged"),
        (leave_folder, "same folder"),
        (future_plan, "format version 99"),
        (lambda folder: (folder / "qexport/plan.json").unlink(), "not a saved export"),
        (lambda folder: (folder / "qexport/attrs.safetensors").unlink(), "attrs.safetensors"),
    ],
)
def test_a_damaged_folder_is_a_named_error(damage, message, tmp_path):
    qexport.export_for_rollout(quantized("fp8")).save(tmp_path)
    damage(tmp_path)
    with pytest.raises(qexport.InputError, match=message):
        qexport.LocalEngine(tmp_path)
