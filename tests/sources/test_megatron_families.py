"""The plain call on qexport's own families. The oracle is Megatron's forward pass."""

import pytest

import qexport
from qexport.sources.megatron.families import FAMILIES
from tests.support.megatron_families import CONFIGS, SHARDINGS, SPARSE, config_of, model_of
from tests.support.megatron_served import assert_serves
from tests.support.ranks import run_ranks


def test_every_family_is_tested():
    assert CONFIGS.keys() == FAMILIES.keys()


@pytest.mark.parametrize("sizes", SHARDINGS, ids=str)
def test_the_plain_call_serves_the_trainers_logits(sizes):
    def work():
        for family in SPARSE if "ep" in sizes else CONFIGS:
            try:
                chunks = model_of(family, **sizes)
                found = assert_serves(chunks).config["model_type"]
                assert found == family.replace("mimo", "qwen2")
                layout = "folded" if family == "mimo" else "compressed-tensors"
                given = assert_serves(chunks, layout, hf_config=config_of(family)[1])
                assert given.config["model_type"] == family
                assert given.plan.schemes
            except Exception as failure:
                failure.add_note(family)
                raise

    run_ranks(2 if sizes else 1, work)


@pytest.mark.parametrize("sizes", [{"tp": 2}, {"ep": 2}], ids=str)
def test_mbridge_supplies_the_names(sizes):
    mbridge = pytest.importorskip("mbridge")  # it cannot import Megatron-Core 0.21

    def work():
        for family in ("qwen3_moe", "mixtral") if "ep" in sizes else ("qwen2", "qwen2_moe"):
            chunks = model_of(family, **sizes)
            config = config_of(family)[0]
            config.rope_theta = config.rope_parameters["rope_theta"]  # as in Transformers 4
            assert_serves(
                chunks, "compressed-tensors", bridge=mbridge.AutoBridge.from_config(config)
            )

    run_ranks(2, work)


def test_a_family_that_only_mbridge_knows_is_held_to_what_that_builds(monkeypatch):
    mbridge, config = pytest.importorskip("mbridge"), config_of("qwen3")[0]
    config.rope_theta = config.rope_parameters["rope_theta"]
    monkeypatch.delitem(FAMILIES, "qwen3")

    def work():
        chunks, bridge = model_of("qwen3", tp=2), mbridge.AutoBridge.from_config(config)
        assert_serves(chunks, bridge=bridge)
        with pytest.raises(qexport.InputError, match="bridge's config has layernorm_epsilon"):
            qexport.export_for_rollout(model_of("qwen3", layernorm_epsilon=0.1), bridge=bridge)

    run_ranks(2, work)
