"""An export has the names and the architecture of the maker's checkpoint, and no added head."""

import json
import shutil
import tempfile

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.core_model_loading import WeightRenaming

import qexport
from tests.support.exports import logits, served
from tests.support.families import family_model
from tests.support.models import FAMILIES, tiny, tiny_config

# How each maker's names differ from those that Transformers saves, and the maker's architecture.
MAKERS = {
    "kimi_k25": ({"language_model.model.blocks.": "language_model.model.layers."}, "KimiK25"),
    "kimi_linear": ({"layers.0.block_sparse_moe.": "layers.0.mlp."}, "KimiLinear"),
    "hy_v4": (
        {f"{it}.linear_gate.": f"{it}.gate_proj." for it in ("mlp", "shared_experts")},
        "HYV4",
    ),
}


def rename(folder, changes):
    tensors = load_file(folder / "model.safetensors")
    for wrong, right in changes.items():
        tensors = {name.replace(wrong, right): it for name, it in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return tensors


def assert_holds(export, tensors):
    found = dict(export)
    assert found.keys() == tensors.keys()
    assert all(torch.equal(found[name].to(it.dtype), it) for name, it in tensors.items())


@pytest.mark.parametrize("family", MAKERS)
def test_a_model_has_its_makers_names_however_it_was_made(family, tmp_path):
    built, (changes, maker) = family_model(family), MAKERS[family]
    built.save_pretrained(tmp_path / "resaved")
    folder = shutil.copytree(tmp_path / "resaved", tmp_path / "makers")
    tensors = rename(folder, changes)
    config = json.loads((folder / "config.json").read_text())
    config["architectures"] = [maker + "For" + config["architectures"][0].partition("For")[2]]
    (folder / "config.json").write_text(json.dumps(config))

    loaded = [type(built).from_pretrained(tmp_path / it) for it in ("makers", "resaved")]
    for model in (built, *loaded):
        export = qexport.export_for_rollout(model)
        assert_holds(export, tensors)
        assert export.config["architectures"] == config["architectures"]
    export = qexport.export_for_rollout(loaded[0])
    assert torch.equal(logits(served(export, tmp_path / "out").model), logits(loaded[0]))


def test_deepseek_v4_has_the_names_that_vllm_and_transformers_both_load(tmp_path):
    model = family_model("deepseek_v4", torch.float32)
    export = qexport.export_for_rollout(model)
    # Transformers saves these under names for which vLLM has no parameter.
    some = {"hc_head_fn", "layers.0.attn.kv_norm.weight", "layers.1.attn.indexer.compressor.ape"}
    assert some <= export.plan.by_name.keys()
    loaded, info = type(model).from_pretrained(export.save(tmp_path), output_loading_info=True)
    assert not any(info.values())
    again = qexport.export_for_rollout(loaded)
    assert_holds(again, dict(export))
    assert torch.equal(logits(qexport.LocalEngine(tmp_path).model), logits(model))


@pytest.mark.parametrize("sharded", [False, True])
def test_the_checkpoint_settles_a_renaming_that_cannot_be_reversed(sharded, tmp_path):
    """A rule of a family that no table knows: only the first layer's MLP is called `ffn`."""
    tiny().save_pretrained(tmp_path)
    tensors = rename(tmp_path, {"layers.0.mlp.": "layers.0.ffn."})
    if sharded:
        (tmp_path / "model.safetensors").rename(tmp_path / "part.safetensors")
        index = {"metadata": {}, "weight_map": dict.fromkeys(tensors, "part.safetensors")}
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    model = transformers.LlamaForCausalLM.from_pretrained(tmp_path, key_mapping={"ffn": "mlp"})
    assert any(isinstance(rule, WeightRenaming) for rule in model._weight_conversions)
    assert_holds(qexport.export_for_rollout(model), tensors)


@pytest.mark.parametrize("weight_map", ["[1, 2]", "[[]]", "null", "[" * 100_000], ids=range(4))
def test_an_index_that_was_damaged_after_loading_is_passed_over(weight_map, tmp_path):
    tiny().save_pretrained(tmp_path)
    tensors = rename(tmp_path, {".mlp.": ".ffn."})
    model = transformers.LlamaForCausalLM.from_pretrained(tmp_path, key_mapping={"ffn": "mlp"})
    (tmp_path / "model.safetensors.index.json").write_text(f'{{"weight_map": {weight_map}}}')
    assert_holds(qexport.export_for_rollout(model), tensors)


class Policy(transformers.LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.v_head = torch.nn.Linear(config.hidden_size, 1)

    def forward(self, **inputs):
        found = super().forward(**inputs, output_hidden_states=True)
        self.values = self.v_head(found.hidden_states[-1])
        return found


def resumed():
    """`save_pretrained` writes the class's name into the config."""
    model = Policy(tiny_config()).eval()
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
    return model


def with_a_critic():
    model = tiny()
    model.critic = torch.nn.Linear(FAMILIES["llama"]["hidden_size"], 1)
    return model


@pytest.mark.parametrize("layout", ["folded", "compressed-tensors"])
@pytest.mark.parametrize(
    ("build", "head"),
    [
        (with_a_critic, "critic"),
        (lambda: Policy(tiny_config()).eval(), "v_head"),
        (resumed, "v_head"),
    ],
)
def test_an_added_head_is_skipped_with_the_reason(build, head, layout, tmp_path):
    model = qexport.quantize(build().float(), "int4_w4a16")
    export = qexport.export_for_rollout(model, layout=layout)
    assert not any(head in spec.name for spec in export.plan.tensors)
    assert "LlamaForCausalLM does not have" in export.plan.skips[f"{head}.weight"]
    assert export.config["architectures"] == ["LlamaForCausalLM"]
    torch.testing.assert_close(logits(served(export, tmp_path).model), logits(model))


@pytest.mark.parametrize("through", ["forward", "a hook"])
def test_a_layer_that_the_logits_may_need_is_not_skipped(through, tmp_path):
    class Tempered(transformers.LlamaForCausalLM):
        def forward(self, **inputs):
            return self.temper(super().forward(**inputs).logits)

    model = Tempered(tiny_config()) if through == "forward" else tiny()
    if through == "a hook":
        model.lm_head.register_forward_hook(lambda _, __, out: model.temper(out))
    model.temper = torch.nn.Linear(256, 256, bias=False)
    with pytest.raises(qexport.UnsupportedError, match=r"temper\.weight, for which .* no place"):
        served(qexport.export_for_rollout(model), tmp_path)


def test_a_head_of_the_architecture_itself_is_sent():
    model = transformers.LlamaForSequenceClassification(tiny_config())
    assert "score.weight" in qexport.export_for_rollout(model).plan.by_name
