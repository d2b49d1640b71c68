import json
import shutil
import socket
import subprocess
import sys

import modelopt.torch.opt as mto
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import qexport
from qexport.cli import commands
from qexport.export.saved import open_saved
from qexport.layouts import LAYOUTS
from tests.support.exports import PACKED_LAYOUTS, logits, quantized
from tests.support.models import SMOLLM, smollm_folder, tiny, tiny_config, train
from tests.support.numbers import same_bits

CT = "compressed-tensors"


def saved_tensors(folder):
    return dict(open_saved(folder))


def test_help_is_quick_and_has_examples():
    probe = (
        "import sys; from qexport.cli import main\n"
        "for line in (['--help'], ['export', '--help'], ['recipes'], ['--version']): main(line)\n"
        "print('heavy:', sorted({'torch', 'numpy', 'transformers'} & set(sys.modules)))"
    )
    out = subprocess.run(
        [sys.executable, "-c", probe], capture_output=True, text=True, check=True
    ).stdout
    assert "qexport export Qwen" in out
    assert out.endswith("heavy: []\n")


def test_every_command_has_examples_and_every_layout_is_offered(run):
    for command in commands.app.registered_commands:
        name = command.callback.__name__
        assert f"  qexport {name}" in run(f"{name} --help")
    assert tuple(commands.Layout) == LAYOUTS


def test_recipes(run):
    assert run("recipes --json").keys() == {*PACKED_LAYOUTS, "mxfp4_experts"}


def test_export_gives_what_the_library_gives(run, tmp_path):
    result = run(f"export model out --recipe int4_w4a16 --layout {CT} --json")
    expected = dict(qexport.export_for_rollout(quantized("int4_w4a16"), layout=CT))
    found = load_file(next((tmp_path / "out").glob("*.safetensors")))
    assert found.keys() == expected.keys()
    assert all(same_bits(found[name], expected[name]) for name in found)
    assert result["bytes"] == sum(tensor.nbytes for tensor in found.values())


def test_export_calibrates_on_texts_with_the_models_tokenizer(run, tmp_path):
    tiny(vocab_size=49152, num_hidden_layers=1).save_pretrained("model")
    transformers.AutoTokenizer.from_pretrained(smollm_folder()).save_pretrained("model")
    (tmp_path / "texts.jsonl").write_text('{"text": "Rivers run to the sea."}\n')
    options = "--recipe fp8_kv --calibration texts.jsonl"
    assert "Saved to out" in run(f"export model out --layout fp8 {options}")
    assert "model.layers.0.self_attn.k_scale" in saved_tensors(tmp_path / "out")
    assert (tmp_path / "out/tokenizer.json").is_file()
    assert run(f"verify out --model model {options} --json")["ok"]


@pytest.mark.parametrize(("recipe", "family"), [("nvfp4", "qwen3_moe"), ("fp8_kv", "llama")])
def test_a_checkpoint_with_modelopt_state_exports_as_it_was_trained(recipe, family, run, tmp_path):
    model = train(quantized(recipe, family))
    mto.enable_huggingface_checkpointing()
    model.save_pretrained("trained")
    run("export trained out")
    assert torch.equal(logits(qexport.LocalEngine("out").model), logits(model))
    assert "quantized already" in run("export trained out --recipe fp8_channel", 1)
    (tmp_path / "trained/modelopt_state.pth").unlink()
    assert "no modelopt_state.pth" in run("export trained out", 1)


def test_verify_finds_a_changed_code_a_nan_and_another_recipe(run, tmp_path):
    run(f"export model out --recipe int8_w8a8 --layout {CT}")
    against = "verify out --model model --recipe"
    assert "all equal" in run(f"{against} int8_w8a8")
    assert "another model or recipe" in run(f"{against} fp8_channel", 1)
    shard, name = (
        next((tmp_path / "out").glob("*.safetensors")),
        "model.layers.1.mlp.up_proj.weight",
    )
    tensors = {key: tensor.clone() for key, tensor in load_file(shard).items()}
    tensors[name][0, 0] ^= 1
    save_file(tensors, shard)
    assert run("verify out --json", 1)["changed_files"] == [shard.name]
    (wrong,) = run(f"{against} int8_w8a8 --json", 1)["wrong"]
    assert (wrong["name"], wrong["wrong_values"]) == (name, 1)
    tensors[f"{name}_scale"][0] = torch.nan
    save_file(tensors, shard)
    assert f"{name}_scale holds NaN" in run("verify out", 1)


@pytest.mark.parametrize("recipe", PACKED_LAYOUTS)
def test_a_plan_from_the_config_is_the_plan_of_the_real_model(recipe, run):
    family = "llama" if recipe == "int4_awq" else "deepseek_v3"
    tiny_config(family, dtype="bfloat16").save_pretrained("bare")
    for layout in ("folded", PACKED_LAYOUTS[recipe][-1]):
        planned = run(f"plan bare/config.json --recipe {recipe} --layout {layout} --json")
        real = qexport.export_for_rollout(quantized(recipe, family), layout=layout).plan
        assert real.difference(qexport.Plan.from_json(json.dumps(planned))) is None


def test_plan_takes_a_hub_name_and_groups_its_lines(run):
    smollm_folder()
    out = run(f"plan {SMOLLM} --recipe int4_w4a16 --layout {CT}")
    (line,) = [line for line in out.splitlines() if "down_proj.weight_packed" in line]
    assert line.split()[1:] == ["30", "int32", "[576,", "192]", f"{30 * 576 * 1536 // 2:,}"]
    assert "alias lm_head.weight" in out


def test_a_saved_export_is_sent_as_it_was_saved(tmp_path):
    model = quantized("nvfp4", "qwen3_moe")
    export = qexport.export_for_rollout(model)
    engine = qexport.LocalEngine(export.save(tmp_path / "first"))
    train(model)
    open_saved(export.save(tmp_path / "second", shard_size=100_000)).send(
        engine, bucket_size=50_000
    )
    assert torch.equal(logits(engine.model), logits(model))


def test_versions_rebuild_and_prune(run, tmp_path):
    model = quantized("int4_w4a16")
    export, history, kept = (
        qexport.export_for_rollout(model, layout=CT),
        qexport.VersionDirectory("updates"),
        {},
    )
    for _ in range(4):
        train(model, lr=1e-4)
        kept[export.send(history, delta=True).version] = dict(export)
    assert [row["kind"] for row in run("versions updates --json")] == ["snapshot", *["delta"] * 3]
    assert run("prune updates --keep 2 --json") == {"deleted": [1, 2]}
    for version in (3, 4):
        run(f"rebuild updates out --version {version}")
        assert all(
            same_bits(it, kept[version][n]) for n, it in saved_tensors(tmp_path / "out").items()
        )
    assert "qexport: " in run("rebuild updates out --version 1", 1)


@pytest.mark.parametrize(
    ("line", "code", "message"),
    [
        ("exprot model out", 2, "export"),
        ("export model", 2, "OUT"),
        ("export model out --layout gguf", 2, CT),
        ("send model --url http://127.0.0.1:1", 2, "--engine"),
        ("export ./nowhere out", 1, "does not exist"),
        ("export empty out", 1, "no config.json"),
        ("export cut out", 1, "could not be loaded"),
        ("export partial out", 1, "lacks 1 of the model's tensors"),
        ("export model model", 1, "not an earlier export"),
        ("export model out --recipe int4_w4a61", 1, "int4_w4a16"),
        ("export model out --recipe fp8", 1, "needs calibration data"),
        ("export model out --recipe fp8 --calibration no.jsonl", 1, "no.jsonl does not exist"),
        ("export model out --device nowhere", 1, "device 'nowhere'"),
        ("plan model --recipe int8_w8a8 --layout fp8", 1, f"that work: folded, {CT}"),
        ("plan garbled.json", 1, "could not be loaded"),
        ("verify model", 1, "not a saved export"),
        ("verify model --recipe fp8", 1, "--model"),
        ("rebuild nowhere out", 1, "nowhere"),
    ],
)
def test_a_mistake_gets_one_line(line, code, message, run, tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "garbled.json").write_text('{"model_type": "llama", ')
    for name in ("cut", "partial"):
        shutil.copytree("model", name)
    (tmp_path / "cut/model.safetensors").write_bytes(b"\x08" + bytes(20))
    tensors = load_file("model/model.safetensors")
    del tensors["model.norm.weight"]
    save_file(tensors, "partial/model.safetensors", {"format": "pt"})
    (said,) = [text for text in run(line, code).splitlines() if text.startswith("qexport: ")]
    assert message in said
    assert not (tmp_path / "out").exists()


def test_an_engine_that_is_not_there_is_an_error_in_json_too(run):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unheard.getsockname()[1]}"
        result = run(f"send model --engine vllm --url {url} --timeout 1 --json", 1)
    assert result["kind"] == "TransferError"
    assert url in result["error"]


def test_a_real_process_prints_nothing_but_its_one_line(run):
    command = [sys.executable, "-m", "qexport", "export", "model", "out", "--recipe", "fp8"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.count("\n") == 1, done.stderr
