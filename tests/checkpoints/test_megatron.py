"""A Megatron model gets a release's names and dtypes by `like=`, and its scales from a recipe."""

import pytest

import qexport
from tests.support import makers
from tests.support.megatron import to_megatron
from tests.support.models import tiny
from tests.support.ranks import run_ranks

WIDE = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 128, "num_hidden_layers": 1}


@pytest.mark.parametrize(
    ("family", "sizes"),
    [("llama", {"tp": 2}), pytest.param("qwen3_moe", {"ep": 2}, marks=pytest.mark.slow)],
    ids=["llama", "qwen3_moe"],
)
def test_a_recipe_with_the_makers_rule_gives_its_release(family, sizes, tmp_path):
    model = tiny(family, **WIDE, **{"moe_intermediate_size": 128} if "ep" in sizes else {})
    model.save_pretrained(tmp_path / "bf16")
    folder = makers.release("fp8_block_ue8m0", tmp_path / "bf16", tmp_path / "release")
    options = {"hf_config": model.config, "like": folder}

    def work():
        chunks = to_megatron(model, **sizes)
        with pytest.raises(qexport.UnsupportedError, match=r"Transformers model only.*a recipe"):
            qexport.export_for_rollout(chunks, **options)
        plain = qexport.export_for_rollout(chunks, recipe="fp8_block_ue8m0", **options)
        assert makers.differing(plain, makers.read(folder)) == []
        qexport.quantize(chunks, "fp8_block_ue8m0")
        export = qexport.export_for_rollout(chunks, **options)
        assert makers.differing(export, makers.read(folder)) == []

    run_ranks(2, work)
