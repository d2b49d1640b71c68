import json

import modelopt.torch.quantization as mtq
import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import qexport
from tests.support.exports import by_modelopt, differences, quantized, rule, served, snapshot
from tests.support.models import tiny, tokens, train
from tests.support.ranks import run_ranks

PROMPTS = [[5, 77, 130, 41], [9, 201], [18, 64, 150]]
UP = "model.layers.1.mlp.up_proj"
LAYOUTS = ["folded", "compressed-tensors"]


def set_up(folder, recipe="int4_w4a16", family="llama", dtype=torch.float32, **options):
    model = quantized(recipe, family, dtype)
    export = qexport.export_for_rollout(model, **options)
    return model, export, served(export, folder / "start")


def find(model, export, engine, **options):
    return qexport.find_mismatch(model, export, engine, PROMPTS, **{"max_tokens": 6, **options})


def causes(report):
    return {layer.name: layer.cause for layer in report.suspects}


def step(model):
    train(model, lr=2e-3)
    qexport.recalibrate(model)


class Meddler:
    """A sender that changes tensors on their way to an engine."""

    def __init__(self, engine, change):
        self.engine, self.change = engine, change
        self.begin, self.commit, self.abort = engine.begin, engine.commit, engine.abort

    def send(self, bucket):
        self.change(dict(bucket.tensors()))
        self.engine.send(bucket)


@pytest.mark.parametrize(
    ("recipe", "family", "layout"),
    [
        ("int4_w4a16", "llama", "folded"),
        ("int4_awq", "llama", "compressed-tensors"),
        ("nvfp4_w4a16", "qwen3_moe", "modelopt"),
        ("nvfp4", "mixtral", "folded"),
        ("fp8", "qwen2", "fp8"),
        ("fp8_kv", "llama", "modelopt"),
        ("fp8_channel", "deepseek_v3", "compressed-tensors"),
    ],
)
def test_a_sound_engine_has_no_suspects(tmp_path, recipe, family, layout):
    model, export, engine = set_up(tmp_path, recipe, family, layout=layout)
    step(model)
    export.send(engine)
    report = find(model, export, engine)
    assert causes(report) == {}
    assert report.notes == ()
    assert {layer.differing for layer in report.layers if layer.name.endswith("weight")} == {0}
    assert report.kl < (1e-2 if export.plan.activations else 1e-9)
    assert "Nothing found" in str(report)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("recipe", ["int4_w4a16", "fp8_channel"])
def test_a_stale_weight_amax(tmp_path, recipe, layout):
    model, export, engine = set_up(tmp_path, recipe, layout=layout)
    weight = model.get_submodule(UP).weight.data
    weight[:7, 3] = 2 * weight.abs().max()
    export.send(engine)
    report = find(model, export, engine)
    assert causes(report) == {f"{UP}.weight": "stale range"}
    assert report.suspects[0].clipped == 7
    assert "recalibrate" in str(report)

    qexport.recalibrate(model)
    export.send(engine)
    assert causes(find(model, export, engine)) == {}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_activation_amax_that_the_engine_missed(tmp_path, layout):
    model, export, engine = set_up(tmp_path, "fp8", layout=layout)
    name = "model.layers.0.mlp.down_proj.input_quantizer"
    old = float(model.get_submodule(name).amax)
    model.get_submodule(name).amax *= 0.1
    report = find(model, export, engine)
    assert causes(report) == {f"{name}._amax": "stale range"}
    assert f"{old:.4g} in the engine, {old / 10:.4g} in the trainer" in str(report)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("trained_since", [False, True])
def test_a_swapped_pair_of_layers(tmp_path, layout, trained_since):
    model, export, engine = set_up(tmp_path, layout=layout)

    def swap(tensors):
        for name in [name for name in tensors if ".layers.0." in name]:
            first, second = tensors[name], tensors[name.replace(".0.", ".1.")]
            kept = first.clone()
            first.copy_(second)
            second.copy_(kept)

    export.send(Meddler(engine, swap))
    if trained_since:
        step(model)
    report = find(model, export, engine)
    partners = {
        f"model.layers.{layer}.{name}": f"holds model.layers.{1 - layer}.{name}"
        for layer in (0, 1)
        for name, _ in model.model.layers[0].named_parameters()
    }
    swapped = {it.name: it.findings[0].detail for it in report.suspects if it.cause == "swapped"}
    assert swapped == partners
    assert trained_since or causes(report).keys() == partners.keys()
    assert report.suspects[0].cause == "swapped"
    assert report.kl > 0.01


def test_a_swapped_pair_of_experts(tmp_path):
    model, export, engine = set_up(tmp_path, "nvfp4_experts", "qwen3_moe")
    stack = engine.model.model.layers[1].mlp.experts.down_proj.data
    stack[[0, 3]] = stack[[3, 0]]
    assert causes(find(model, export, engine)) == {
        f"model.layers.1.mlp.experts.{expert}.down_proj.weight": "swapped" for expert in (0, 3)
    }


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("module", [UP, "model.norm", "lm_head"])
def test_a_skipped_tensor(tmp_path, layout, module):
    model, export, engine = set_up(tmp_path, layout=layout)
    old = {name: tensor for name, tensor in export if name.startswith(f"{module}.")}
    before = engine.model.get_submodule(module).weight.clone()
    step(model)
    export.send(Meddler(engine, lambda tensors: [tensors[k].copy_(v) for k, v in old.items()]))
    report = find(model, export, engine)
    assert causes(report) == {f"{module}.weight": "other version"}
    assert report.notes == ()

    export.send(engine)
    after = engine.model.get_submodule(module).weight
    assert report.suspects[0].differing == (before != after).sum()


def test_a_skipped_norm_is_not_taken_for_an_untrained_one(tmp_path):
    model = tiny(dtype=torch.float32)
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.data.fill_(1)
    export = qexport.export_for_rollout(model)
    engine = served(export, tmp_path / "start")
    model.model.norm.weight.data += 0.01
    assert causes(find(model, export, engine)) == {"model.norm.weight": "other version"}


@pytest.mark.parametrize("value", [0.0, float("nan")])
def test_a_tensor_that_never_arrived(tmp_path, value):
    model, export, engine = set_up(tmp_path)
    engine.model.get_submodule(UP).weight.data.fill_(value)
    report = find(model, export, engine)
    assert causes(report) == {f"{UP}.weight": "other values"}
    assert not report.kl < 1e-4


def test_a_forgotten_send_and_another_engine_version(tmp_path):
    model, export, engine = set_up(tmp_path)
    step(model)
    report = find(model, export, engine)
    assert set(causes(report).values()) == {"other version"}
    assert "stepped since the last send" in str(report)
    assert str(report).count("other version:") == 20
    assert report.table(None).count("other version:") == len(report.suspects) == 21

    export.send(qexport.LocalEngine(tmp_path / "start"), version=5)
    report = find(model, export, engine)
    assert report.notes == ("engine holds version 0, and the export's last is 5.",)
    assert report.as_dict()["mismatch/replicas_at_other_version"] == 1


def test_activations_on_one_side(tmp_path):
    model, export, engine = set_up(tmp_path, "fp8_channel", keep_attrs=False)
    report = find(model, export, engine)
    linear = [name for name, _ in model.named_modules() if name.endswith("_proj")]
    assert causes(report) == {f"{it}.input_quantizer": "one-sided activations" for it in linear}
    assert "unquantized in the engine" in str(report)
    assert report.kl > 1e-5


def test_activations_that_only_the_engine_quantizes(tmp_path):
    model, export, engine = set_up(tmp_path, "fp8_channel")
    model.get_submodule(UP).input_quantizer.disable()
    report = find(model, export, engine)
    assert causes(report) == {f"{UP}.input_quantizer": "one-sided activations"}
    assert "unquantized in the trainer" in str(report)


SPELLINGS = {
    "ModelOpt's": mtq.FP8_PER_CHANNEL_PER_TOKEN_CFG["quant_cfg"],
    **{
        name: [
            rule("*proj.weight_quantizer", num_bits=(4, 3), axis=0),
            rule("*proj.input_quantizer", **{"num_bits": (4, 3), "type": "dynamic", **settings}),
        ]
        for name, settings in {
            "by axes": {"axis": (0, 1)},
            "counted from the front": {"block_sizes": {2: None}},
            "integers": {"block_sizes": {-1: None}, "num_bits": 8},
            "per tensor": {},
        }.items()
    },
}


@pytest.mark.parametrize("has_run", [False, True])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_one_scheme_in_modelopts_spellings_is_on_both_sides(spelling, has_run, tmp_path):
    """A first pass turns such `block_sizes` into an axis, on each side in its own time."""
    model = tiny(dtype=torch.float32, num_hidden_layers=1)
    rules = [rule("*"), *SPELLINGS[spelling]]
    model = (
        by_modelopt(model, rules)
        if has_run
        else mtq.quantize(model, {"quant_cfg": rules, "algorithm": "max"})
    )
    export = qexport.export_for_rollout(model)
    engine = served(export, tmp_path)
    for _ in range(2):
        report = find(model, export, engine, max_tokens=1)
        assert causes(report) == {}, str(report)


def test_scale_rounding(tmp_path):
    model = quantized("int4_w4a16", dtype=torch.float32)
    export = qexport.export_for_rollout(model, layout="compressed-tensors", dtype=torch.bfloat16)
    report = find(model, export, served(export, tmp_path / "start"))
    assert set(causes(report).values()) == {"scale rounding"}
    assert 2**-11 < report.as_dict()["mismatch/rounding"] <= 2**-8  # bf16 has eight bits
    assert "logits are float32, and the engine computes in bfloat16" in str(report)


@torch.no_grad()
def test_kl_and_gap_against_the_whole_distributions(tmp_path):
    model, export, engine = set_up(tmp_path)
    engine.model.lm_head.weight.mul_(1.3)
    ids = tokens(1)
    ours, theirs = (each(ids).logits[0, -1].log_softmax(-1) for each in (model, engine.model))
    report = qexport.find_mismatch(model, export, engine, ids, max_tokens=1, samples=1500)
    assert report.tokens == 1500
    assert report.kl == pytest.approx(float((theirs.exp() * (theirs - ours)).sum()), rel=0.15)
    assert (ours - theirs).abs().sub(report.max_gap).abs().min() < 1e-4
    assert report.max_gap > (ours - theirs).abs().quantile(0.9)


def test_the_dict_has_the_same_keys_whatever_is_found(tmp_path):
    model, export, engine = set_up(tmp_path)
    sound = find(model, export, engine).as_dict("m/", per_layer=True)
    engine.model.get_submodule(UP).weight.data[:64] += 1e-3
    faulty = find(model, export, engine).as_dict("m/", per_layer=True)
    assert json.loads(json.dumps(faulty)).keys() == sound.keys()
    assert (sound["m/layers/other_version"], faulty["m/layers/other_version"]) == (0, 1)
    assert faulty[f"m/{UP}.weight/differing"] == 64 / 256


def test_it_changes_neither_side(tmp_path):
    model, export, engine = set_up(tmp_path, "fp8")
    model.train()
    engine.model(tokens())  # ModelOpt notes the dtype of a quantizer's first input
    before = snapshot(model), snapshot(engine.model)
    find(model, export, engine)
    assert differences(before[0], snapshot(model)) == []
    assert differences(before[1], snapshot(engine.model)) == []


def test_bad_arguments(tmp_path):
    model, export, engine = set_up(tmp_path)
    for arguments, message in [
        ((model, engine, export), "export must come from"),
        (("model", export, engine), "model must be"),
        ((model, export, None), "Only a LocalEngine"),
        ((lambda ids: None, export, engine), "no logits"),
        ((lambda ids: model(ids).logits[0], export, engine), "The logits are"),
    ]:
        with pytest.raises(qexport.InputError, match=message):
            find(*arguments)


def test_every_fsdp_rank_gets_the_report_or_the_error(tmp_path):
    model = quantized("int4_w4a16", dtype=torch.float32)
    model.get_submodule(UP).weight.data[200:203, 0] = 1.0

    def work():
        for module in (*model.model.layers, model):
            fully_shard(module)
        export = qexport.export_for_rollout(model)
        folder = export.save(tmp_path / "start")
        engine = qexport.LocalEngine(folder) if dist.get_rank() == 1 else None
        with pytest.raises(qexport.InputError, match="max_tokens"):
            find(model, export, engine, max_tokens=0)
        for bad in (0, None):
            with pytest.raises(qexport.InputError, match="timeout must be"):
                find(model, export, engine, timeout=20 if engine else bad)
        with pytest.raises(qexport.InputError, match="No rank passed an engine"):
            find(model, export, None)
        if engine:
            engine.model.model.norm.weight.data += 0.01
        return find(model, export, engine)

    first, second = run_ranks(2, work)
    assert first == second
    assert causes(first) == {"model.norm.weight": "other version", f"{UP}.weight": "stale range"}
    assert first.suspects[1].clipped == 3
    assert 0 < first.kl < 1e-3
