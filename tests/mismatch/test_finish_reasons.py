"""A completion that was cut off never passes for a whole one."""

import pytest
import torch

import qexport
from qexport.engines.distribution import Sampling
from qexport.engines.sampling import Answer, SamplingRequest, complete_in_turn
from qexport.engines.sglang.sampling import sampler as sglang_sampler
from qexport.engines.vllm.sampling import sampler as vllm_sampler
from tests.support.exports import served
from tests.support.shrink import shrunk

LONG, SHORT = list(range(10, 36)), [5, 6, 7]


def endless(model, folder):
    engine = served(qexport.export_for_rollout(model), folder)
    engine.model.generation_config.eos_token_id = None
    return engine


@pytest.mark.parametrize(
    ("family", "setting"), [("llama", "max_position_embeddings"), ("gpt2", "n_positions")]
)
@torch.no_grad()
def test_the_context_cuts_only_the_rows_that_reach_it(family, setting, tmp_path, caplog):
    model = shrunk(family, torch.float32, **{setting: 32})
    engine = endless(model, tmp_path)

    rollouts = qexport.sample(engine, [SHORT, LONG, SHORT], max_tokens=8, samples=2, seed=0)

    assert [len(each) for each in rollouts.completions] == [8, 8, 6, 6, 8, 8]
    assert rollouts.finish_reasons == ("length",) * 6
    assert "2 of 6 completions were cut off, one after 6 of 8 tokens" in caplog.text
    torch.testing.assert_close(rollouts.score(model(rollouts.inputs).logits), rollouts.logprobs)
    with pytest.raises(qexport.InputError, match=r"Prompt 1 has 32 tokens.* holds 32"):
        qexport.sample(engine, [SHORT, [5] * 32])


def test_rope_scaling_lengthens_the_context(tmp_path):
    yarn = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 16}
    engine = endless(shrunk("llama", max_position_embeddings=16, rope_parameters=yarn), tmp_path)
    assert len(qexport.sample(engine, [LONG], max_tokens=8).completions[0]) == 6


def test_reasons_follow_their_rows(tmp_path, caplog):
    engine, stops = endless(shrunk("llama"), tmp_path), list(range(0, 384, 4))
    rollouts = qexport.sample(
        engine, [SHORT], max_tokens=3, samples=24, seed=0, stop_token_ids=stops
    )

    assert {(len(it), it[-1] in stops) for it in rollouts.completions} >= {(3, True), (3, False)}
    assert "cut off" not in caplog.text
    for some in (rollouts, rollouts[5:], rollouts[torch.tensor([9, 0, 4])].to("cpu")):
        assert some.truncated.tolist() == [it[-1] not in stops for it in some.completions]
    assert set(rollouts[~rollouts.truncated].finish_reasons) == {"stop"}
    tokens, logprobs = rollouts.rows()[0]
    assert len(tokens) == len(logprobs)


class Aborting:
    """A server that gives a request up after two tokens, in vLLM's and in SGLang's words."""

    name = "the server"

    def __init__(self, sampler):
        self.sampler = sampler(self)

    def get(self, route):
        return {"weight_version": "1"}

    def post(self, route, body):
        if route == "/generate":
            drawn = [[-1.0, 7, None], [-2.0, 8, None]]
            return {
                "meta_info": {"output_token_logprobs": drawn, "finish_reason": {"type": "abort"}}
            }
        choice = {"token_ids": [7, 8], "logprobs": {"token_logprobs": [-1.0, -2.0]}}
        return {"choices": [choice | {"finish_reason": "abort"}]}

    def complete(self, prompts, request: SamplingRequest):
        return complete_in_turn([self.sampler], prompts, request)

    def versions(self):
        return {}


@pytest.mark.parametrize(
    "sampler",
    [
        lambda server: vllm_sampler(server, "raw_logprobs", Sampling()),
        lambda server: sglang_sampler(server, Sampling()),
    ],
    ids=["vllm", "sglang"],
)
def test_a_request_that_is_always_aborted_is_marked(sampler, caplog):
    rollouts = qexport.sample(Aborting(sampler), [SHORT], max_tokens=8)

    assert (rollouts.completions, rollouts.finish_reasons) == ([[7, 8]], ("abort",))
    assert rollouts.truncated.tolist() == [True]
    assert "the engine aborted them" in caplog.text


@pytest.mark.gpu
def test_rows_on_a_gpu_are_chosen_by_their_reasons():
    answers = [Answer([7], [-1.0], "length"), Answer([2], [-1.0], "stop")]
    rollouts = qexport.Rollouts.of([SHORT, SHORT], answers).to("cuda")

    whole = rollouts[~rollouts.truncated]

    assert (whole.completions, whole.finish_reasons) == ([[2]], ("stop",))
