"""vLLM, started from a maker's checkpoint that has no plan of qexport's, takes the updates."""

import pytest

import qexport
from tests.support.engines import held_vllm
from tests.support.engines.cases import changed, distance, needs, needs_release, trainer_logprobs
from tests.support.engines.pretend import Case, run_cases, save_versions
from tests.support.engines.processes import on_test_bed
from tests.support.engines.servers import PROMPT
from tests.support.makers import deepseek_release, released
from tests.support.sweeps import slow_but

pytestmark = needs("vllm")

PROBLEMS = ("no_start", "failed", "refused")
CASES = [
    ("int4_32", "llama"),
    ("fp8_block", "llama"),
    ("fp8_block_bf16", "llama"),
    ("exported_nvfp4", "llama"),
    ("gpt_oss", "gpt_oss"),
]


@pytest.mark.parametrize(("kind", "family"), slow_but(CASES, ("int4_32",)))
def test_step_zero_changes_nothing_and_later_steps_arrive(kind, family):
    folder = released(kind, family)
    first = qexport.quantize(qexport.load_dequantized(folder), folder)
    later = changed(first)
    with held_vllm(folder) as engine, qexport.connect("vllm", engine) as sender:
        cold, served = engine.logprobs(PROMPT), []
        for model in (first, later, first):
            export = qexport.export_for_rollout(model, like=folder)
            export.send(sender)
            served.append(engine.logprobs(PROMPT))
        assert export.verify(sender).ok
    assert served[0] == served[2] == cold
    trained = [trainer_logprobs(model) for model in (first, later)]
    assert distance(served[1], trained[1]) < distance(*trained) / 3


@pytest.mark.slow
@pytest.mark.skipif(not on_test_bed("vllm"), reason="the stand-ins are for the CPU's vLLM")
def test_deepseek_v32s_indexer_is_updated_from_fp8(tmp_path):
    """On Hopper's branches, as in `test_vllm_cuda.py`. vLLM keeps `indexer.wk` dequantized."""
    needs_release(0, 35)
    release = deepseek_release("fp8_block_ue8m0", "deepseek_v32", tmp_path)
    model = qexport.quantize(qexport.load_dequantized(release), release)
    folders = [release, *save_versions([model, changed(model)], tmp_path, like=release)]
    options = {"enforce_eager": True}
    cases = [
        Case("hopper", lambda _: folders, options, {"VLLM_USE_DEEP_GEMM": "0", **mode})
        for mode in ({}, {"VLLM_RELOAD_MODE": "layerwise"})
    ]
    for result in run_cases(cases, tmp_path).values():
        assert not (problem := [result[it] for it in PROBLEMS if it in result]), problem[0]
        assert (result["updates"], result["moved"]) == (2, True)
        assert result["differ"] == result["stale"] == []
        assert "indexer.wk, and runs it without" in result["notes"][0]
