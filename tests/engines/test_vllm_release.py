"""vLLM, started from a maker's checkpoint that has no plan of qexport's, takes the updates."""

import pytest

import qexport
from tests.support.engines import held_vllm
from tests.support.engines.cases import changed, distance, needs, trainer_logprobs
from tests.support.engines.servers import PROMPT
from tests.support.makers import released
from tests.support.sweeps import slow_but

pytestmark = needs("vllm")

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
