"""vLLM takes the packed export of a mixture whose checkpoint keeps its experts stacked."""

import pytest

import qexport
from tests.support.engines import held_vllm
from tests.support.engines.cases import (
    SMALL_BUCKETS,
    changed,
    distance,
    needs,
    needs_release,
    trainer_logprobs,
)
from tests.support.engines.processes import on_test_bed, vllm_release
from tests.support.engines.readings import cuda_readings
from tests.support.engines.servers import PROMPT
from tests.support.stacks import stacked
from tests.support.sweeps import slow_but

pytestmark = needs("vllm")

CT = "compressed-tensors"
# A CPU runs experts in block FP8, and GPT-OSS's.
SERVED = [
    ("granitemoe", "fp8_block", CT),
    ("llama4_text", "fp8_block", CT),
    ("gemma4_text", "fp8_block", "fp8"),
    ("gpt_oss", "mxfp4_experts", "mxfp4"),
]
# As in the real models, where vLLM needs that.
SETTINGS = {
    "llama4_text": {"moe_layers": None, "num_experts_per_tok": 1, "attn_temperature_tuning": False},
    "qwen3_vl_moe": {"text_config": {"norm_topk_prob": True}},
    "gemma4_text": {
        "enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 128
    },
}  # fmt: skip


def mixture(family, recipe):
    return stacked(family, recipe, **SETTINGS.get(family, {}))


@pytest.mark.parametrize(("family", "recipe", "layout"), slow_but(SERVED, ("granitemoe",)))
def test_vllm_starts_from_the_export_takes_an_update_and_follows_the_trainer(
    family, recipe, layout, tmp_path
):
    if on_test_bed("vllm"):
        needs_release(0, 35)
    first = mixture(family, recipe)
    models = first, changed(first)
    exports = [qexport.export_for_rollout(model, layout=layout) for model in models]
    with (
        held_vllm(exports[0].save(tmp_path / "start")) as engine,
        qexport.connect("vllm", engine) as connection,
    ):
        served = [engine.logprobs(PROMPT)]
        stale = exports[1].verify(connection)
        exports[1].send(connection, bucket_size=SMALL_BUCKETS)
        served.append(engine.logprobs(PROMPT))
        report = exports[1].verify(connection)
        exports[0].send(connection, bucket_size=SMALL_BUCKETS)
        assert engine.logprobs(PROMPT) == served[0]
    trained = [trainer_logprobs(model) for model in models]
    assert max(map(distance, served, trained)) < distance(*trained) / 3
    assert report.ok, str(report)
    read = [it for it in report.layers if ".experts." in it.name]
    assert {check.method for it in read for check in it.engine} == {"tensor"}
    assert not any(it.ok for it in stale.layers if ".experts." in it.name)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["fp8_channel", "mxfp4"])
def test_gpt2s_transposed_layers(recipe, tmp_path):
    model = mixture("gpt2", recipe)
    export, trained = qexport.export_for_rollout(model, layout=CT), trainer_logprobs(model)
    with held_vllm(export.save(tmp_path)) as engine, qexport.connect("vllm", engine) as connection:
        apart = distance(trained, trainer_logprobs(changed(model)))
        assert distance(engine.logprobs(PROMPT), trained) < apart / 3
        assert export.verify(connection).ok


@pytest.mark.slow
def test_vllms_gpu_loaders_take_every_expert(tmp_path):
    """They refuse a name that they do not know, and `verify` then finds where each one went."""
    if not on_test_bed("vllm"):
        pytest.skip("the GPU is pretended in the CPU engines' environment only")
    cases = [
        ("llama4_text", "fp8_channel", CT),
        ("llama4_text", "fp8", "modelopt"),
        ("gpt_oss", "mxfp4_experts", "mxfp4"),
    ]
    if vllm_release() < (0, 35):  # only that environment has what vLLM's vision models import
        cases += [(family, "fp8_block", "fp8") for family in ("qwen3_5_moe", "qwen3_vl_moe")]
    else:
        cases += [("granitemoe", "fp8_channel", CT)]
    requests = {}
    for family, recipe, layout in cases:
        export = qexport.export_for_rollout(mixture(family, recipe), layout=layout)
        requests[f"{family}-{recipe}"] = {
            "gpu": "hopper",
            "environment": {"VLLM_USE_DEEP_GEMM": "0"},
            "export": str(export.save(tmp_path / f"{family}-{recipe}")),
            "options": {"language_model_only": True},
        }
    for case, found in cuda_readings(tmp_path, requests).items():
        assert not isinstance(found, str), f"{case}: {found}"
        experts = [it for name, it in found[0].items() if ".experts." in name]
        assert experts, case
        assert all(ok for _, ok in experts), case
        assert "gpt_oss" in case or ["tensor", True] in experts, case
