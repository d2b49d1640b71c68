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
from tests.support.engines.processes import on_test_bed
from tests.support.engines.servers import PROMPT
from tests.support.shrink import shrunk

pytestmark = needs("vllm")

TEXT_ONLY = {"language_model_only": True}
# What each maker's own quantized release has, where a CPU can run that.
SERVED = {
    "qwen3_vl_moe": ("fp8_block", "fp8", TEXT_ONLY),
    "qwen3_5_moe": ("fp8_block", "fp8", TEXT_ONLY),
    "gemma4": ("fp8_block", "compressed-tensors", TEXT_ONLY),
    "granitemoe": ("fp8_block", "compressed-tensors", {}),
    "llama4_text": ("fp8_block", "compressed-tensors", {}),
    "gpt_oss": ("mxfp4_experts", "mxfp4", {}),
}


@pytest.mark.parametrize("family", list(SERVED))
def test_vllm_starts_from_the_export_takes_an_update_and_follows_the_trainer(family, tmp_path):
    if on_test_bed("vllm"):
        needs_release(0, 35)
    recipe, layout, options = SERVED[family]
    first = qexport.quantize(shrunk(family, converted=family != "qwen3_5_moe"), recipe)
    models = first, changed(first)
    exports = [qexport.export_for_rollout(model, layout=layout) for model in models]
    with (
        held_vllm(exports[0].save(tmp_path / "start"), **options) as engine,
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
    print(family, distance(*trained), list(map(distance, served, trained)))
    assert max(map(distance, served, trained)) < distance(*trained) / 3
    assert report.ok, str(report)
    read = [it for it in report.layers if ".experts." in it.name]
    assert {check.method for it in read for check in it.engine} == {"tensor"}
    assert not any(it.ok for it in stale.layers if ".experts." in it.name)
