"""The tokenizer and the stop tokens that an export is saved with, read back by Transformers."""

import json
import shutil

import pytest
import tokenizers
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import qexport
from tests.support.models import tiny

CHAT = [{"role": "user", "content": "b"}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A chat model's, whose generation config has a stop token that its config lacks."""
    folder = tmp_path_factory.mktemp("model")
    model = tiny(num_hidden_layers=1)
    model.generation_config = GenerationConfig(eos_token_id=[2, 3], do_sample=True, top_k=20)
    model.save_pretrained(folder)
    words = {word: at for at, word in enumerate(["?", "<s>", "</s>", "<turn>", "a", "b"])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="?"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    tokenizer.chat_template = {"default": "a", "tool_use": "b"}
    tokenizer.save_pretrained(folder)
    return folder


def trainers_tokenizer(folder, token="<done>"):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_special_tokens({"eos_token": token})
    tokenizer.chat_template = "{{ messages[0].content }}" + token
    return tokenizer


def assert_has(out, tokenizer):
    saved = AutoTokenizer.from_pretrained(out)
    assert saved.get_vocab() == tokenizer.get_vocab()
    assert (saved.chat_template, saved.eos_token) == (tokenizer.chat_template, tokenizer.eos_token)
    assert saved.apply_chat_template(CHAT) == tokenizer.apply_chat_template(CHAT)


def stops(out):
    return GenerationConfig.from_pretrained(out).eos_token_id


@pytest.mark.parametrize("given_to", ["save", "quantize", "export_for_rollout", "nothing"])
def test_the_trainers_tokenizer_is_saved_and_its_stop_token_too(given_to, folder, tmp_path):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), trainers_tokenizer(folder)

    def given(call):
        return {"tokenizer": tokenizer} if call == given_to else {}

    if given_to == "export_for_rollout":
        export = qexport.export_for_rollout(model, recipe="fp8_channel", **given(given_to))
    else:
        export = qexport.export_for_rollout(
            qexport.quantize(model, "fp8_channel", **given("quantize"))
        )
    tokenizer.add_tokens(["<later>"])
    export.save(tmp_path / "saved", **given("save"))
    export.send(qexport.VersionDirectory(tmp_path / "versions"))
    qexport.rebuild_version(tmp_path / "versions", tmp_path / "rebuilt")
    for out, without in (("saved", ["nothing"]), ("rebuilt", ["nothing", "save"])):
        is_trainers = given_to not in without
        assert_has(
            tmp_path / out, tokenizer if is_trainers else AutoTokenizer.from_pretrained(folder)
        )
        assert stops(tmp_path / out) == ([2, 3, 6] if is_trainers else [2, 3])
    assert model.generation_config.eos_token_id == [2, 3]


def test_the_one_given_to_save_comes_first(folder, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(folder)
    first, second = trainers_tokenizer(folder), AutoTokenizer.from_pretrained(folder)
    export = qexport.export_for_rollout(qexport.quantize(model, "fp8_channel", tokenizer=first))
    assert_has(export.save(tmp_path, second), second)
    assert stops(tmp_path) == [2, 3]
    assert_has(export.save(tmp_path), first)


def test_a_delta_does_not_save_the_tokenizer(folder, tmp_path, monkeypatch):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), trainers_tokenizer(folder)
    export = qexport.export_for_rollout(qexport.quantize(model, "fp8_channel", tokenizer=tokenizer))
    directory = qexport.VersionDirectory(tmp_path)
    export.send(directory, delta=True)
    monkeypatch.setattr(tokenizer, "save_pretrained", lambda folder: 1 / 0)
    export.send(directory, delta=True)
    with pytest.raises(qexport.InputError, match="could not be saved: division by zero"):
        export.send(directory)


def test_a_model_built_from_a_config_keeps_its_folders_stop_tokens(folder, tmp_path):
    model = AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
    export = qexport.export_for_rollout(model)
    saved = GenerationConfig.from_pretrained(export.save(tmp_path))
    assert (saved.eos_token_id, saved.do_sample, saved.top_k) == ([2, 3], True, 20)
    model.generation_config.eos_token_id = [5]
    saved = GenerationConfig.from_pretrained(export.save(tmp_path))
    assert (saved.eos_token_id, saved.top_k) == ([5], 20)


def test_a_processor_replaces_the_folders_and_a_tokenizer_leaves_it(folder, tmp_path):
    source = shutil.copytree(folder, tmp_path / "model")
    (source / "preprocessor_config.json").write_text('{"size": 1}')
    export = qexport.export_for_rollout(AutoModelForCausalLM.from_pretrained(source))
    tokenizer = trainers_tokenizer(folder)
    out = export.save(tmp_path / "out", tokenizer)
    assert json.loads((out / "preprocessor_config.json").read_text()) == {"size": 1}
    features = transformers.WhisperFeatureExtractor(feature_size=7)
    export.save(out, transformers.WhisperProcessor(features, tokenizer))
    assert transformers.WhisperProcessor.from_pretrained(out).feature_extractor.feature_size == 7
    assert stops(out) == [2, 3, 6]


@pytest.mark.parametrize(
    "wrong", ["a/name", 4096, transformers.LlamaConfig()], ids=["name", "number", "config"]
)
def test_what_is_no_tokenizer_is_refused(wrong, tmp_path):
    with pytest.raises(qexport.InputError, match="tokenizer must be one of Transformers'"):
        qexport.export_for_rollout(tiny(num_hidden_layers=1)).save(tmp_path / "out", wrong)
    assert not any(tmp_path.iterdir())


def test_a_generation_config_that_transformers_passed_over_stops_no_save(folder, tmp_path, caplog):
    source = shutil.copytree(folder, tmp_path / "model")
    (source / "generation_config.json").write_text('{"eos_token_id": [2, 3],}')
    export = qexport.export_for_rollout(AutoModelForCausalLM.from_pretrained(source))
    assert stops(export.save(tmp_path / "out")) == 2
    assert "generation_config.json is missing or damaged" in caplog.text


def test_a_users_sender_gets_plain_file_names_and_a_directory_all_templates(folder, tmp_path):
    class Sender:
        def take_companions(self, files):
            self.files = files | {}

        def begin(self, *arguments):
            pass

        send = commit = abort = begin

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.chat_template = {"default": "plain", "tools": "with tools"}
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    export = qexport.export_for_rollout(qexport.quantize(model, "int4_w4a16", tokenizer=tokenizer))
    export.send(sender := Sender())
    assert sender.files["chat_template.jinja"] == b"plain"
    assert all("/" not in name for name in sender.files)
    export.send(qexport.VersionDirectory(tmp_path / "versions"))
    qexport.rebuild_version(tmp_path / "versions", out := tmp_path / "out")
    assert (out / "additional_chat_templates/tools.jinja").read_text() == "with tools"
