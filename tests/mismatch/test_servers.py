import pytest
import torch

import qexport
from tests.support.engines import serve_vllm
from tests.support.engines.cases import needs
from tests.support.models import tiny
from tests.support.sampling import assert_samples_as_asked

pytestmark = needs("vllm")


@pytest.mark.parametrize(
    "mode", ["processed_logprobs", pytest.param("raw_logprobs", marks=pytest.mark.slow)]
)
def test_vllms_logprobs_are_scored_alike(tmp_path, mode):
    model = tiny(dtype=torch.float32)
    with (
        serve_vllm(qexport.export_for_rollout(model).save(tmp_path), logprobs_mode=mode) as server,
        qexport.connect("vllm", server.url) as engine,
    ):
        assert_samples_as_asked(engine, model, tolerance=1e-3, repetition_penalty=1.2)
