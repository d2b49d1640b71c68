"""Checkpoints that qexport cannot continue, and the words for each."""

import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

import qexport
from qexport import InputError, UnsupportedError
from tests.support import makers
from tests.support.makers import original, read, released
from tests.support.models import tiny

INDEX, SHARD = "model.safetensors.index.json", "model-00002-of-00003.safetensors"
UP = "model.layers.0.mlp.up_proj"


def stating(**changes):
    def change(folder):
        config = json.loads((folder / "config.json").read_text())
        stated = config["quantization_config"]
        weights = stated["config_groups"]["group_0"]["weights"]
        for key, value in changes.items():
            (weights if key in (*weights, "actorder") else stated)[key] = value
        (folder / "config.json").write_text(json.dumps(config))

    return change


def copies(folder):
    return {name: tensor.clone() for name, tensor in read(folder).items()}


def holding(name, change):
    def rewrite(folder):
        tensors = copies(folder)
        if (changed := change(tensors.pop(name))) is not None:
            tensors[name] = changed
        makers.write(folder, tensors)

    return rewrite


def writing(file, content):
    return lambda folder: (folder / file).write_bytes(content((folder / file).read_bytes()))


SCALE = f"{UP}.weight_scale"
CASES = {
    "gptq": (stating(quant_method="gptq"), UnsupportedError, "quant_method 'gptq'"),
    "awq": (stating(quant_method="awq"), UnsupportedError, "quant_method 'awq'"),
    "asymmetric": (stating(symmetric=False), UnsupportedError, "asymmetric int4"),
    "actorder": (stating(actorder="group"), UnsupportedError, "reordered int4"),
    "3 bits": (stating(num_bits=3), UnsupportedError, "int3"),
    "INT8 cache": (
        stating(kv_cache_scheme={"type": "int", "num_bits": 8}),
        UnsupportedError,
        "KV cache in INT8",
    ),
    "other groups": (stating(group_size=64), InputError, r"weight_scale is bfloat16\[.*it is \d+"),
    "ignored": (stating(ignore=[UP]), InputError, f"{UP} has scales"),
    "wrong type": (stating(config_groups=[1]), InputError, "config is damaged"),
    "cut config": (writing("config.json", lambda it: it[:50]), InputError, "config.json is miss"),
    "list config": (writing("config.json", lambda _: b"[]"), InputError, "no JSON object"),
    "no config": (lambda it: (it / "config.json").unlink(), InputError, "config.json is missing"),
    "cut index": (writing(INDEX, lambda it: it[:50]), InputError, f"{INDEX} is missing or dam"),
    "index leads out": (
        writing(INDEX, lambda it: it.replace(b'"model-', b'"../model-')),
        InputError,
        "files in the same folder",
    ),
    "index of others": (
        writing(INDEX, lambda it: it.replace(b"00001-of", b"00002-of")),
        InputError,
        "which lacks it",
    ),
    "no index": (lambda it: (it / INDEX).unlink(), InputError, "has neither model.safetensors"),
    "no shard": (lambda it: (it / SHARD).unlink(), InputError, f"{SHARD} is missing"),
    "cut shard": (writing(SHARD, lambda it: it[:-9]), InputError, f"{SHARD} is missing or damaged"),
    "LFS pointer": (writing(SHARD, lambda _: b"version git-lfs"), InputError, "Download or copy"),
    "no scale": (holding(SCALE, lambda _: None), InputError, f"{UP}.weight_packed.*no scales"),
    "AWQ scale": (
        lambda it: makers.write(it, copies(it) | {f"{UP}.pre_quant_scale": torch.ones(128)}),
        UnsupportedError,
        f"{UP}.pre_quant_scale",
    ),
    "NaN scale": (holding(SCALE, lambda it: it * torch.nan), InputError, f"{SCALE} holds a neg"),
}


@pytest.fixture
def model():
    return AutoModelForCausalLM.from_pretrained(original())


@pytest.mark.parametrize("case", CASES)
def test_it_is_refused_and_the_model_stays_plain(case, model, tmp_path):
    spoil, kind, words = CASES[case]
    folder = shutil.copytree(released("int4_32"), tmp_path / "release")
    spoil(folder)
    with pytest.raises(kind, match=words):
        qexport.quantize(model, folder)
    with pytest.raises(kind, match=words):
        qexport.export_for_rollout(model, like=folder)
    assert not any("quantizer" in name for name, _ in model.named_modules())


def test_a_16_bit_checkpoint(model):
    with pytest.raises(InputError, match="not a quantized checkpoint"):
        qexport.quantize(model, original())
    with pytest.raises(InputError, match=r"not a saved export.*not a quantized checkpoint"):
        qexport.LocalEngine(original())


@pytest.mark.parametrize(
    ("like", "words"),
    [("fp8_block", "no folder named 'fp8_block'"), (3, "not 3"), (__file__, "is a file")],
    ids=["recipe", "number", "file"],
)
def test_like_is_no_folder(like, words, model):
    with pytest.raises(InputError, match=words):
        qexport.export_for_rollout(model, like=like)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"intermediate_size": 128}, r"gate_proj.weight is \[256, 128\] there, and \[128, 128\]"),
        ({"num_hidden_layers": 3}, "it has no model.layers.2"),
        ({"num_hidden_layers": 1}, "the model has no model.layers.1"),
        ({"vocab_size": 512}, r"embed_tokens.weight is \[256, 128\] there"),
    ],
)
def test_another_model(changes, words):
    other = tiny(num_key_value_heads=4, **changes)
    with pytest.raises(InputError, match=f"another model: .*{words}"):
        qexport.export_for_rollout(other, like=released("int4_32"))


@pytest.mark.parametrize("layout", ["fp8", "folded"])
def test_a_layout_that_contradicts_like(layout, model):
    with pytest.raises(InputError, match=f'layout="{layout}" contradicts.*"compressed-tensors"'):
        qexport.export_for_rollout(model, like=released("int4_32"), layout=layout)
    qexport.export_for_rollout(model, like=released("int4_32"), layout="compressed-tensors")


def test_a_model_that_was_loaded_compressed():
    folder = released("int4_32")
    with pytest.raises(InputError, match="load_dequantized"):
        qexport.quantize(AutoModelForCausalLM.from_pretrained(folder), folder)


def test_an_engine_of_another_release_refuses_the_update(model):
    export = qexport.export_for_rollout(model, like=released("int4_32"))
    with pytest.raises(UnsupportedError, match="groups of 128 in the engine"):
        export.send(qexport.LocalEngine(released("int4_128")))
