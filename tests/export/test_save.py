import json
import os

import pytest
import torch
import transformers
from safetensors.torch import load_file

import qexport
from tests.support.exports import quantized, trained_weights
from tests.support.models import smollm, smollm_folder, tiny
from tests.support.numbers import same_bits


def files(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def test_transformers_loads_a_folded_export_with_its_tokenizer(tmp_path):
    model = qexport.quantize(smollm(layers=2), "nvfp4_w4a16")
    qexport.export_for_rollout(model).save(tmp_path / "new/rollout", shard_size=4 << 20)
    folder = tmp_path / "new/rollout"
    assert len(list(folder.glob("model-*.safetensors"))) > 2
    loaded, info = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(info.values())
    state = loaded.state_dict()
    assert all(same_bits(state[name], it) for name, it in trained_weights(model).items())
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    chat = [{"role": "user", "content": "Hello"}]
    theirs, ours = map(transformers.AutoTokenizer.from_pretrained, (smollm_folder(), folder))
    assert ours.apply_chat_template(chat) == theirs.apply_chat_template(chat)


def test_attributes_and_the_plan_are_in_files_of_their_own(tmp_path):
    model = quantized("fp8_kv")
    export = qexport.export_for_rollout(model)
    export.save(tmp_path)
    attributes = load_file(tmp_path / "qexport/attrs.safetensors")
    assert attributes.keys() == {name for name in model.state_dict() if "quantizer" in name}
    (shard,) = tmp_path.glob("*.safetensors")
    assert load_file(shard).keys() == tiny().state_dict().keys()
    assert json.loads((tmp_path / "config.json").read_text()) == export.config
    assert qexport.Plan.from_json((tmp_path / "qexport/plan.json").read_text()) == export.plan
    assert shard.stat().st_mode == (tmp_path / "config.json").stat().st_mode


def test_a_failed_save_leaves_nothing_new_and_the_earlier_export_whole(tmp_path):
    model = quantized("fp8")
    export = qexport.export_for_rollout(model)
    export.save(tmp_path / "old")
    before = files(tmp_path)
    model.lm_head.weight.data[0, 0] = torch.nan
    for name in ("old", "new"):
        with pytest.raises(qexport.BadValueError):
            export.save(tmp_path / name, shard_size=100_000)
    assert files(tmp_path) == before
    assert [path.name for path in tmp_path.iterdir()] == ["old"]


def test_saving_again_replaces_the_shards_and_keeps_the_users_files(tmp_path):
    qexport.export_for_rollout(quantized("fp8")).save(tmp_path, shard_size=100_000)
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/run.txt").write_text("mine")
    qexport.export_for_rollout(tiny()).save(tmp_path)
    assert sorted(files(tmp_path)) == [
        "config.json",
        "generation_config.json",
        "model-00001-of-00001.safetensors",
        "model.safetensors.index.json",
        "notes/run.txt",
        "qexport/files.json",
        "qexport/plan.json",
    ]


def test_another_folder_or_a_file_is_never_overwritten(tmp_path):
    model = tiny()
    model.save_pretrained(tmp_path)
    before, export = files(tmp_path), qexport.export_for_rollout(model)
    with pytest.raises(qexport.InputError, match="is not an earlier export"):
        export.save(tmp_path)
    with pytest.raises(qexport.InputError, match="could not be written"):
        export.save(tmp_path / "config.json")
    assert files(tmp_path) == before


def test_saving_into_the_working_directory_does_not_pull_it_away(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        qexport.export_for_rollout(tiny()).save(".")
    assert "config.json" in os.listdir()
