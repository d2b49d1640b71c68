"""Saved exports, makers' quantized checkpoints and reward models, as a command's arguments."""

import contextlib
import json
import shutil

import modelopt.torch.opt as mto
import pytest
import torch
import transformers

import qexport
from tests.support.exports import by_modelopt, logits, quantized
from tests.support.makers import differing, original, read, released

CT = "compressed-tensors"
KINDS = [("fp8_block", "llama"), ("ct_nvfp4", "llama"), ("gpt_oss", "gpt_oss")]


def test_the_plan_of_a_saved_export_is_the_one_that_it_holds(run):
    run(f"export model out --recipe int4_w4a16 --layout {CT}")
    planned, stored = run("plan out --json"), read("out")
    assert {it["name"]: it["shape"] for it in planned["tensors"]} == {
        name: list(it.shape) for name, it in stored.items()
    }
    assert planned["unquantized"] == {"embedding or head": ["model.embed_tokens", "lm_head"]}
    assert qexport.Plan.from_json(json.dumps(planned)).layout == CT
    shown = run("plan out")
    assert shown.startswith(f"{CT} export")
    assert "2 unquantized, embedding or head: model.embed_tokens, lm_head" in shown
    assert "fp8 per row" in run("plan out --recipe fp8_channel --layout modelopt")


@pytest.mark.parametrize(("kind", "family"), KINDS)
def test_the_plan_of_a_quantized_checkpoint_has_its_tensors(kind, family, run):
    release = released(kind, family)
    expected = {name: list(it.shape) for name, it in read(release).items()}
    for line in (f"plan {release}", f"plan {original(family)}/config.json --like {release}"):
        assert {it["name"]: it["shape"] for it in run(f"{line} --json")["tensors"]} == expected


def test_a_plan_warns_of_quantization_that_it_leaves_out(run):
    assert run(f"plan {released(*KINDS[0])}/config.json").startswith("folded")
    assert "--like" in run.warnings


@pytest.mark.parametrize("recipe", ["fp8_kv", "nvfp4", "int4_w4a16"])
def test_a_plan_has_the_quantizers_that_a_model_was_saved_with(recipe, run):
    mto.enable_huggingface_checkpointing()
    model = quantized(recipe)
    model.save_pretrained("trained")
    planned = qexport.Plan.from_json(json.dumps(run(f"plan trained --layout {CT} --json")))
    assert qexport.export_for_rollout(model, layout=CT).plan.difference(planned) is None


@pytest.mark.parametrize(("kind", "family"), KINDS)
def test_a_quantized_checkpoint_is_exported_as_it_is(kind, family, run):
    release = released(kind, family)
    run(f"export {release} out")
    assert differing(read("out"), read(release)) == []
    assert run(f"verify out --model {release} --json")["ok"]


@pytest.mark.parametrize("options", ["--like {}", "--recipe {} --layout fp8"])
def test_the_original_is_quantized_as_its_release_was(options, run):
    options = options.format(release := released(*KINDS[0]))
    run(f"export {original('llama')} out {options}")
    assert differing(read("out"), read(release)) == []
    against = f"verify out {options.removesuffix(' --layout fp8')} --model"
    assert run(f"{against} {original('llama')} --json")["ok"]


def test_a_quantized_checkpoint_is_folded_or_quantized_again(run):
    release = released(*KINDS[0])
    run(f"export {release} folded --layout folded --no-keep-attrs")
    stored, name = read(release), "model.layers.0.self_attn.o_proj.weight"  # it is one block
    expected = (stored[name].float() * stored[f"{name}_scale_inv"]).bfloat16()
    assert torch.equal(read("folded")[name], expected)
    assert "int4" in run(f"export {release} out --recipe int4_w4a16 --layout {CT}")
    assert "rounded twice" in run.warnings
    for line in ("export folded out", "plan folded --layout folded"):
        run(line)
        assert "folded is a folded export" in run.warnings


def test_a_checkpoint_is_not_rounded_twice_by_its_own_scales(run):
    release = released(*KINDS[0])
    run(f"export {release} out --like {release}/")
    assert differing(read("out"), read(release)) == []
    assert not run.warnings


@pytest.mark.parametrize("command", ["export {} out", "plan {}"])
def test_a_dtype_that_a_checkpoint_overrides_is_reported(command, run):
    release = released(*KINDS[0])
    line = f"{command.format(release)} --dtype float16"
    assert run(line).startswith("fp8 export in bfloat16")
    assert "not in float16" in run.warnings
    assert run(f"{line} --recipe {release} --layout fp8").startswith("fp8 export in float16")
    assert not run.warnings


def test_a_checkpoint_may_be_called_as_a_recipe_is(run):
    shutil.copytree(release := released(*KINDS[0]), "nvfp4")
    for line in ("export nvfp4 out", f"export {original('llama')} out --like nvfp4"):
        run(line)
        assert differing(read("out"), read(release)) == []


def test_a_checkpoint_that_cannot_be_read_is_refused_with_the_cause(run, tmp_path):
    config = json.loads((tmp_path / "model/config.json").read_text())
    config["quantization_config"] = {"quant_method": "gptq", "bits": 4}
    shutil.copytree("model", "gptq")
    (tmp_path / "gptq/config.json").write_text(json.dumps(config))
    for line in ("export gptq out", "plan gptq", "export model out --like gptq"):
        assert "gptq" in run(line, 1).rpartition("qexport: gptq")[2]
    assert "not a quantized checkpoint" in run("export model out --like model", 1)
    release = released(*KINDS[0])
    assert "layout fp8, not modelopt" in run(f"plan model --like {release} --layout modelopt", 1)


@pytest.mark.parametrize("line", ["{release}", "{original} --like {release}"])
def test_send_updates_an_engine_that_was_started_from_a_release(line, run, monkeypatch):
    release = released(*KINDS[0])
    engine = qexport.LocalEngine(release)
    expected = logits(engine.model)
    engine.model.model.norm.weight.data.zero_()
    monkeypatch.setattr(qexport, "connect", lambda *_, **__: contextlib.nullcontext(engine))
    line = line.format(release=release, original=original("llama"))
    run(f"send {line} --engine vllm --url http://127.0.0.1:1 --bucket-size 50000")
    assert torch.equal(logits(engine.model), expected)


def test_a_reward_model_keeps_its_head(run):
    auto = transformers.AutoModelForSequenceClassification
    model = auto.from_pretrained("model", num_labels=1)
    model.save_pretrained("reward")
    shown = run(f"export reward out --recipe int4_w4a16 --layout {CT}")
    assert "outside the decoder layers: score" in shown
    assert torch.equal(read("out")["score.weight"], model.score.weight)


def test_a_reward_model_keeps_the_quantizers_that_it_was_saved_with(run):
    """The first release quantized `score`, as ModelOpt's recipes do."""
    mto.enable_huggingface_checkpointing()
    auto = transformers.AutoModelForSequenceClassification
    model = auto.from_pretrained("model", num_labels=1, pad_token_id=0)
    by_modelopt(model, "INT8_WEIGHT_ONLY_CFG").save_pretrained("trained")
    assert "15 weights: int8" in run("plan trained")
    run("export trained out")
    expected = model.score.weight_quantizer(model.score.weight)
    assert not torch.equal(expected, model.score.weight)
    assert torch.equal(read("out")["score.weight"], expected)
