"""`recipe=` in one process. The reference is the export of a quantized copy, or arithmetic."""

import copy
import random
import weakref

import modelopt.torch.quantization as mtq
import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import qexport
from qexport.training import twin
from tests.support.cuda import simulator
from tests.support.exports import PACKED_LAYOUTS, Recorder, logits
from tests.support.makers import released
from tests.support.models import tiny, tokens, train
from tests.support.ranks_checks import assert_same_tensors, weight_only
from tests.support.rollout_only import DATA, of_a_copy, untouched
from tests.support.shrink import load, shrunk, shrunk_folder
from tests.support.sweeps import slow_but
from tests.test_manual import blocks

CT = "compressed-tensors"
ONE = {"num_hidden_layers": 1}
RECIPES = [it for it in PACKED_LAYOUTS if it != "int4_awq"]


def export_of(model, recipe, **options):
    return qexport.export_for_rollout(model, recipe=recipe, calibration=DATA, **options)


def assert_as_a_copy(export, model, recipe, **options):
    expected = of_a_copy(model, recipe, **options)
    assert_same_tensors(dict(export), dict(expected))
    assert export.plan == expected.plan


@torch.no_grad()
def grow(model, factor=3):
    """A stale amax would clip one matrix of a fused pair, and be too wide for another."""
    for name, parameter in model.named_parameters():
        parameter.mul_(factor if "up_proj" in name else 1 / factor if "o_proj" in name else 1)


@pytest.mark.parametrize(
    ("recipe", "layout"),
    slow_but(
        [(it, layout) for it in RECIPES for layout in ("folded", *PACKED_LAYOUTS[it])],
        ("fp8", "folded"),
        ("fp8_block", "fp8"),
        ("fp8_kv", CT),
        ("nvfp4", "modelopt"),
        ("int4_w4a16", CT),
        ("mxfp4", CT),
    ),
)
def test_every_pass_is_that_of_a_quantized_copy(recipe, layout):
    model = shrunk("qwen3_moe")
    with untouched(model):
        export = export_of(model, recipe, layout=layout)
        assert_as_a_copy(export, model, recipe, layout=layout)
    train(model)
    grow(model)
    with untouched(model):
        stale = dict(export)
        export.recalibrate()
        fresh = dict(export)
    assert_as_a_copy(export, model, recipe, layout=layout)
    of_activations = ("input_", "bmm_", "k_scale", "v_scale")
    changed = [name for name in fresh if not torch.equal(fresh[name].float(), stale[name].float())]
    assert all(any(word in name for word in of_activations) for name in changed)
    assert bool(changed) == (recipe in ("fp8", "fp8_kv", "nvfp4"))


def test_fused_layers_share_the_largest_current_weight():
    model = tiny(**ONE)
    export, mlp = export_of(model, "fp8", layout="modelopt"), model.model.layers[0].mlp
    for largest in (7.0, 3.5):
        mlp.up_proj.weight.data[3, 5] = -largest
        sent = dict(export)
        for name in ("gate_proj", "up_proj"):
            assert sent[f"model.layers.0.mlp.{name}.weight_scale"].item() == largest / 448


def test_the_trainer_trains_and_saves_as_if_there_were_no_export(tmp_path):
    model, other = tiny("qwen3_moe", **ONE), tiny("qwen3_moe", **ONE)
    export = export_of(model, "nvfp4", layout=CT)
    for seed in range(2):
        train(model, seed=seed)
        train(other, seed=seed)
        export.send(Recorder())
    assert torch.equal(logits(model), logits(other))
    for name, each in (("with", model), ("without", other)):
        each.save_pretrained(tmp_path / name)
    files = [{it.name: it.read_bytes() for it in folder.iterdir()} for folder in tmp_path.iterdir()]
    assert files[0] == files[1]
    assert not mtq.utils.is_quantized(model)
    qexport.quantize(model, "fp8_channel")
    with pytest.raises(qexport.InputError, match="recipe= is for a model without quantizers"):
        export.send(Recorder())


def test_every_way_out_reads_the_current_weights(tmp_path):
    model = shrunk("llama")
    export = qexport.export_for_rollout(model, recipe="int4_w4a16", layout=CT)
    engine = qexport.LocalEngine(export.save(tmp_path / "first"))

    def sent():
        export.send(recorder := Recorder())
        return recorder.tensors

    ways = (
        sent,
        lambda: {name: it.clone() for bucket in export.buckets() for name, it in bucket.tensors()},
        lambda: dict(export.as_weight_source()),
        lambda: load_file(*export.save(tmp_path / "next").glob("*.safetensors")),
    )
    for way in ways:
        grow(model, 1.5)
        found, expected = way(), dict(of_a_copy(model, "int4_w4a16", layout=CT))
        assert_same_tensors({name: found[name] for name in expected}, expected)

    whole = export.send(engine, delta=True)
    model.model.layers[0].mlp.down_proj.weight.data[0, 0] = 9
    assert 0 < export.send(engine, delta=True).bytes_sent < whole.bytes_sent / 50
    assert of_a_copy(model, "int4_w4a16", layout=CT).verify(engine).ok
    report = export.verify(engine)
    assert report.ok
    assert report.recipe == "int4_w4a16"
    assert "The trainer computes unquantized" in repr(report)
    assert report.forward_pass is None
    grow(model)
    assert not export.verify(engine).ok


def test_it_follows_replaced_tensors_and_keeps_none_alive():
    model = tiny(dtype=torch.float32, **ONE)
    export = export_of(model, "fp8_channel", layout=CT)
    export.send(Recorder())
    old = [weakref.ref(it.untyped_storage()) for it in model.parameters()]
    model.load_state_dict(tiny(dtype=torch.float32, seed=1, **ONE).state_dict(), assign=True)
    assert [it for it in old if it() is not None] == []
    assert_as_a_copy(export, model, "fp8_channel", layout=CT)

    mlp = model.model.layers[0].mlp
    changes = (
        lambda: setattr(mlp.up_proj.weight, "data", mlp.up_proj.weight.data * 2),
        lambda: setattr(mlp, "down_proj", torch.nn.Linear(256, 128, bias=False)),
        lambda: vars(mlp.up_proj).update(_parameters=dict(mlp.gate_proj._parameters)),
        lambda: model.to(torch.bfloat16),
    )
    for change in changes:
        change()
        assert_as_a_copy(export, model, "fp8_channel", layout=CT)


def test_a_model_that_is_loaded_later():
    loaded = tiny(**ONE)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(loaded.config, dtype=loaded.dtype)
    export = export_of(model, "fp8", layout=CT)
    assert export.plan == of_a_copy(loaded, "fp8", layout=CT).plan
    with pytest.raises(qexport.UnsupportedError, match="on the meta device"):
        export.send(Recorder())
    model.to_empty(device="cpu").model.norm.float().weight.data.fill_(torch.nan)
    assert export.config  # it plans again, and must not calibrate yet
    model.model.norm.bfloat16()
    model.load_state_dict(loaded.state_dict())
    model.model.rotary_emb = loaded.model.rotary_emb
    assert_as_a_copy(export, loaded, "fp8", layout=CT)


def test_storage_that_is_freed_between_steps():
    model, loaded = tiny(**ONE), tiny(**ONE)
    for parameter in model.parameters():
        parameter.untyped_storage().resize_(0)
    export = export_of(model, "fp8", layout=CT)
    with pytest.raises(qexport.UnsupportedError, match="has no storage"):
        export.send(Recorder())
    for parameter in model.parameters():
        parameter.untyped_storage().resize_(parameter.nbytes)
    model.load_state_dict(loaded.state_dict())
    assert_as_a_copy(export, loaded, "fp8", layout=CT)


def test_weights_that_accelerate_offloads(tmp_path):
    folder = shrunk_folder("llama")
    places = {"model.embed_tokens": "cpu", "model.norm": "cpu", "model.rotary_emb": "cpu"}
    places |= {"model.layers": "disk", "lm_head": "cpu"}
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, device_map=places, offload_folder=tmp_path
    )
    before = logits(model)
    with untouched(model):
        found = dict(export_of(model, "fp8", layout=CT))
    assert_same_tensors(found, dict(of_a_copy(load(folder), "fp8", layout=CT)))
    assert torch.equal(logits(model), before)


def test_lora_is_merged_before_it_is_rounded():
    model = tiny(**ONE)
    export = export_of(model, "fp8_channel", layout=CT)
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    adapted = peft.get_peft_model(model, config)
    train(adapted)
    assert_as_a_copy(export, adapted, "fp8_channel", layout=CT)

    layer = model.model.layers[0].mlp.down_proj
    with untouched(adapted):
        export = export_of(adapted, "fp8_channel", layout=CT)
    layer.set_scale("default", 0.5)
    a, b = layer.lora_A["default"].weight, layer.lora_B["default"].weight
    merged = layer.base_layer.weight + (layer.scaling["default"] * b @ a).bfloat16()
    scale = dict(export)["model.layers.0.mlp.down_proj.weight_scale"]
    assert torch.allclose(scale * 448, merged.abs().amax(1, keepdim=True).float(), 1e-6, 0)
    with adapted.disable_adapter():
        assert_same_tensors(dict(export), dict(of_a_copy(tiny(**ONE), "fp8_channel", layout=CT)))


@pytest.mark.parametrize("family", ["gpt2", "mamba2", "gpt_oss"])
def test_layers_that_are_transposed_or_never_called(family):
    model = shrunk(family)
    with untouched(model):
        export = export_of(model, "fp8_channel")
    for parameter in model.parameters():
        parameter.data = parameter.data * 1.5
    assert_as_a_copy(export, model, "fp8_channel")


def test_gpt_oss_in_mxfp4_with_its_stacks_replaced():
    model = shrunk("gpt_oss", **ONE, layer_types=["full_attention"])
    with untouched(model):
        export = export_of(model, "mxfp4_experts", layout="mxfp4")
        export.send(Recorder())
    model.load_state_dict({name: it * 3 for name, it in model.state_dict().items()}, assign=True)
    assert_as_a_copy(export, model, "mxfp4_experts", layout="mxfp4")


def test_an_autocast_around_the_forward_pass_sets_the_dtype():
    model = tiny(dtype=torch.float32, **ONE)
    model.forward = torch.autocast("cpu", torch.bfloat16)(model.forward)
    export = export_of(model, "fp8_channel", layout=CT)
    assert export.config["dtype"] == "bfloat16"
    expected = of_a_copy(
        tiny(dtype=torch.float32, **ONE), "fp8_channel", layout=CT, dtype=torch.bfloat16
    )
    assert_same_tensors(dict(export), dict(expected))


def test_a_search_for_the_amax_is_run_for_every_pass():
    model, recipe = tiny(**ONE), weight_only(num_bits=4, axis=0)
    by_max = dict(export_of(model, recipe))
    export = export_of(model, recipe := recipe | {"algorithm": "mse"})
    name = "model.layers.0.mlp.down_proj.weight"
    assert not torch.equal(dict(export)[name], by_max[name])
    grow(model)
    with torch.inference_mode():
        found = dict(export)
    assert_same_tensors(found, dict(of_a_copy(model, recipe)))


def test_new_data_replaces_the_old_unless_it_fails():
    model, other = tiny(**ONE), [tokens(1, 4, seed=9)]
    export = qexport.export_for_rollout(model, recipe="fp8", calibration=iter(DATA))
    with pytest.raises(qexport.InputError, match="outside the model's vocabulary"):
        export.recalibrate([[10**6]])
    assert_as_a_copy(export, model, "fp8")
    export.recalibrate(other)
    assert_as_a_copy(export, model, "fp8", calibration=other)
    with pytest.raises(qexport.InputError, match=r"qexport.recalibrate\(model"):
        qexport.export_for_rollout(model).recalibrate(other)


def test_data_replaces_a_checkpoints_input_scales_once_asked():
    release, name = released("fp8_static"), "model.layers.0.self_attn.q_proj.input_scale"
    model, inputs = qexport.load_dequantized(release), []
    export = qexport.export_for_rollout(model, like=release, calibration=DATA)
    shards = map(load_file, release.glob("*.safetensors"))
    makers = next(shard[name] for shard in shards if name in shard)
    assert torch.equal(dict(export)[name], makers)
    model.model.layers[0].input_layernorm.weight.data *= 8
    with untouched(model):
        export.recalibrate()
    layer = model.model.layers[0].self_attn.q_proj
    layer.register_forward_pre_hook(lambda _, args: inputs.extend(args))
    model(*DATA)
    found = dict(export)[name].item()
    assert found == pytest.approx(inputs[0].abs().max().item() / 448, rel=0.01)
    assert found > 2 * makers.item()


def test_a_config_that_is_edited_later():
    model, recipe = tiny(**ONE), weight_only(num_bits=4, axis=0)
    export = export_of(model, recipe)
    recipe.update(weight_only(num_bits=8, axis=0))
    export.recalibrate()
    assert_as_a_copy(export, model, weight_only(num_bits=4, axis=0))


@pytest.mark.parametrize("in_place", [True, False])
def test_calibration_compiles_nothing(in_place):
    model, graphs = tiny(**ONE), []
    layer, x = model.model.layers[0], torch.ones(1, 128, dtype=model.dtype)
    options = {"backend": lambda graph, _: graphs.append(graph) or graph.forward}
    torch.compiler.reset()
    if in_place:
        layer.mlp.compile(**options, fullgraph=True)
    else:
        layer.mlp = torch.compile(layer.mlp, **options)
    before, expected = layer.mlp(x), dict(of_a_copy(tiny(**ONE), "fp8", layout=CT))
    with untouched(model):
        assert_same_tensors(dict(export_of(model, "fp8", layout=CT)), expected)
    assert torch.equal(layer.mlp(x), before)
    qexport.recalibrate(qexport.quantize(model, "fp8", calibration=DATA), calibration=DATA)
    assert_same_tensors(dict(qexport.export_for_rollout(model, layout=CT)), expected)
    assert len(graphs) == 1


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_a_failure_leaves_the_trainer_alone(error):
    model = tiny("qwen3_moe", **ONE).train()

    def loop(_):
        model(input_ids=tokens())
        torch.rand(1), random.random(), np.random.rand()
        raise error

    with untouched(model), pytest.raises(error):
        qexport.export_for_rollout(model, recipe="fp8_kv", calibration=loop)


def test_ctrl_c_while_the_trainer_is_put_back(monkeypatch):
    def interrupt(_):
        monkeypatch.undo()
        raise KeyboardInterrupt

    model = tiny(**ONE)
    monkeypatch.setattr(twin._Lent, "end", interrupt)
    with untouched(model), pytest.raises(KeyboardInterrupt):
        export_of(model, "fp8_channel")


def test_nan_is_refused_before_the_engine_hears_of_it():
    model, sender = tiny(**ONE), Recorder()
    export, good = export_of(model, "fp8_block"), copy.deepcopy(model.state_dict())
    model.model.layers[0].mlp.up_proj.weight.data[0, 0] = torch.nan
    with pytest.raises(qexport.BadValueError, match=r"up_proj.*NaN"):
        export.send(sender)
    assert sender.calls == []
    model.load_state_dict(good)
    assert_as_a_copy(export, model, "fp8_block")


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"recipe": "int4_awq", "calibration": DATA}, qexport.UnsupportedError, "qexport.quantize"),
        ({"recipe": mtq.INT8_SMOOTHQUANT_CFG}, qexport.UnsupportedError, "smoothquant changes"),
        ({"recipe": "fp8"}, qexport.InputError, "needs calibration data"),
        ({"recipe": "fp8_chanel"}, qexport.InputError, "Did you mean 'fp8_channel'"),
        ({"recipe": "mxfp4", "layout": "fp8"}, qexport.UnsupportedError, "cannot be packed"),
        ({"calibration": DATA}, qexport.InputError, "are for recipe="),
    ],
)
def test_refusals(options, error, words):
    model = tiny(**ONE)
    with untouched(model), pytest.raises(error, match=words):
        qexport.export_for_rollout(model, **options)


@pytest.mark.gpu
def test_a_trainer_that_moves_to_a_gpu_and_is_offloaded():
    model = tiny(**ONE)
    export = export_of(model, "fp8_channel", layout=CT)
    export.send(Recorder())
    grow(model.cuda())
    expected = dict(of_a_copy(model, "fp8_channel", layout=CT))
    with untouched(model):
        assert_same_tensors(dict(export), expected)
    model.cpu()
    assert_same_tensors(dict(export), {name: it.cpu() for name, it in expected.items()})


@pytest.mark.gpu
@pytest.mark.simulated
def test_a_send_launches_and_waits_no_more_than_a_quantized_trainers_step():
    model = tiny(**ONE).cuda()
    trained = qexport.quantize(copy.deepcopy(model), "fp8_channel")
    ours = export_of(model, "fp8_channel", layout=CT)
    theirs = qexport.export_for_rollout(trained, layout=CT)

    def counted(step):
        step()  # the first plans the tables
        simulator.counts.clear()
        step()
        return simulator.totals()

    found = counted(lambda: ours.send(Recorder()))
    assert found <= counted(lambda: (qexport.recalibrate(trained), theirs.send(Recorder())))
    assert found["launch"] > 0


def test_the_manuals_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = blocks("docs/rollout-only.md", "python")[0]
    names = {"name": shrunk_folder("llama"), "batches": range(2)}
    names["train_step"] = lambda model, seed: train(model, seed=seed)
    exec(code, names)
    assert of_a_copy(names["model"], "fp8_channel", layout=CT).verify(names["engine"]).ok


def test_lora_on_stacks_of_experts():
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(shrunk("qwen3_moe"), config)
    with untouched(model):
        export = export_of(model, "fp8_channel", layout=CT)
        export.send(Recorder())
    train(model)
    assert_as_a_copy(export, model, "fp8_channel", layout=CT)
