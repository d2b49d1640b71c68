import math
import threading

import pytest
import torch

import qexport
from qexport.engines.distribution import Sampling
from qexport.engines.sampling import Completion
from tests.support.exports import served
from tests.support.models import VOCABULARY, tiny

PROMPTS = [[5, 77, 130, 41, 8], [9], [18, 64, 150]]


@pytest.fixture(scope="module")
def model():
    return tiny(dtype=torch.float32)


@pytest.fixture
def engine(model, tmp_path):
    return served(qexport.export_for_rollout(model), tmp_path / "start")


@torch.no_grad()
def test_logprobs_are_those_of_each_sequence_run_alone(model, engine):
    stops = list(range(0, VOCABULARY, 4))
    engine.model.generation_config.eos_token_id = stops
    rollouts = qexport.sample(engine, PROMPTS, max_tokens=5, samples=4, seed=1)
    assert len({len(each) for each in rollouts.completions}) > 2
    for row, completion in enumerate(rollouts.completions):
        assert not set(completion[:-1]) & set(stops)
        assert len(completion) == 5 or completion[-1] in stops
        prompt = PROMPTS[row // 4]
        alone = model(torch.tensor([prompt + completion])).logits[0].log_softmax(-1)
        expected = alone[len(prompt) - 1 : -1].gather(1, torch.tensor(completion)[:, None])[:, 0]
        torch.testing.assert_close(rollouts.logprobs[row][rollouts.mask[row]], expected)
    torch.testing.assert_close(rollouts.score(model(rollouts.inputs).logits), rollouts.logprobs)


@pytest.mark.parametrize(
    "settings", [{"top_k": 3}, {"top_p": 0.2}, {"min_p": 0.6}, {"top_k": 40, "top_p": 0.5}]
)
@torch.no_grad()
def test_tokens_come_from_the_distribution_that_transformers_samples(model, engine, settings):
    options = {"temperature": 0.3, **settings}
    prompt = torch.tensor(PROMPTS[:1])
    expected = model.generate(
        prompt,
        do_sample=True,
        max_new_tokens=1,
        output_scores=True,
        return_dict_in_generate=True,
        **{"top_k": 0} | options,
    )
    chances = expected.scores[0][0].softmax(-1)
    rollouts = qexport.sample(engine, prompt, max_tokens=1, samples=2000, seed=0, **options)
    shares = rollouts.tokens[:, -1].bincount(minlength=VOCABULARY) / 2000
    assert torch.equal(shares > 0, chances > 0)
    assert (shares - chances).abs().max() < 0.04
    whole = (model(prompt).logits[0, -1] / 0.3).log_softmax(-1)
    torch.testing.assert_close(rollouts.logprobs[:, 0], whole[rollouts.tokens[:, -1]])
    torch.testing.assert_close(
        rollouts[:4].score(model(prompt).logits.expand(4, -1, -1)), rollouts.logprobs[:4]
    )


def test_the_penalty_and_stop_tokens_are_those_of_generate(model, engine):
    options = {"max_tokens": 12, "top_k": 1, "repetition_penalty": 1.5}
    found = qexport.sample(engine, PROMPTS, **options).completions
    for prompt, completion in zip(PROMPTS, found, strict=True):
        expected = model.generate(torch.tensor([prompt]), max_new_tokens=12, repetition_penalty=1.5)
        assert completion == expected[0, len(prompt) :].tolist()
    assert found != qexport.sample(engine, PROMPTS, max_tokens=12, top_k=1).completions
    stopped = qexport.sample(engine, PROMPTS, stop_token_ids=[found[0][2]], **options)
    assert stopped.completions[0] == found[0][:3]


def test_scores_of_a_cut_distribution_by_arithmetic():
    completions = [Completion([0], [0.0]), Completion([2], [0.0])]
    rollouts = qexport.Rollouts.of([[3], [3]], completions, Sampling(temperature=0.5, top_k=2))
    logits = torch.tensor([4.0, 3.0, 2.0, 1.0]).log().expand(2, 1, 4)
    # The second row's token lies beyond the cut, as rounding may leave it.
    assert rollouts.score(logits).exp().flatten().tolist() == pytest.approx([16 / 25, 4 / 29])


@torch.no_grad()
def test_a_model_whose_second_argument_is_no_attention_mask(tmp_path):
    model = tiny("gpt2", torch.float32)
    engine = served(qexport.export_for_rollout(model), tmp_path)
    rollouts = qexport.sample(engine, PROMPTS, max_tokens=3, samples=2, seed=0)
    torch.testing.assert_close(rollouts.score(model(rollouts.inputs).logits), rollouts.logprobs)


def test_the_seed_alone_decides(engine):
    state = torch.get_rng_state()
    draws = [qexport.sample(engine, PROMPTS, seed=it).completions for it in (1, 1, 2, None, None)]
    assert draws[0] == draws[1]
    assert len({str(each) for each in draws}) == 4
    assert torch.equal(state, torch.get_rng_state())


def test_an_update_waits_until_sampling_ends(model, engine):
    update = threading.Thread(target=qexport.export_for_rollout(model).send, args=(engine,))
    versions = []

    def after_a_pass(*_):
        if not versions:
            update.start()
            update.join(1)
        versions.append(engine.version)

    engine.model.register_forward_hook(after_a_pass)
    qexport.sample(engine, PROMPTS, max_tokens=3, seed=0)
    update.join()
    assert (versions, engine.version) == ([0, 0, 0], 1)


def test_kl_by_arithmetic():
    half, quarter = math.log(0.5), math.log(0.25)
    completions = [Completion([3], [half]), Completion([4, 5], [half, half])]
    rollouts = qexport.Rollouts.of([[1], [1, 2]], completions)
    assert rollouts.tokens.tolist() == [[1, 3, 0, 0], [1, 2, 4, 5]]
    trainer = torch.tensor([[quarter, 9.0, 9.0], [9.0, half, half]])
    assert rollouts.kl(trainer) == pytest.approx((0.5 - 1 + math.log(2)) / 3)


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ("hello", {}, "list of lists"),
        (["hello"], {}, "tokenizer"),
        ([1, 2], {}, "Prompt 0"),
        (torch.tensor([1, 2]), {}, "list of lists"),
        (torch.ones(2, 2), {}, "Prompt 0"),
        ([], {}, "no prompts"),
        ([[1], []], {}, "Prompt 1"),
        ([[-1]], {}, "Prompt 0"),
        ([[VOCABULARY]], {}, "the model knows 256"),
        (PROMPTS, {"samples": 0}, "samples"),
        (PROMPTS, {"max_tokens": 1.5}, "max_tokens"),
        (PROMPTS, {"seed": -1}, "seed"),
        (PROMPTS, {"temperature": 0}, "use top_k=1"),
        (PROMPTS, {"temperature": "0.7"}, "temperature"),
        (PROMPTS, {"top_k": 2.5}, "top_k"),
        (PROMPTS, {"top_p": 0}, "top_p"),
        (PROMPTS, {"min_p": math.nan}, "min_p"),
        (PROMPTS, {"repetition_penalty": 0}, "repetition_penalty"),
        (PROMPTS, {"stop_token_ids": 2}, "stop_token_ids"),
        (PROMPTS, {"timeout": math.nan}, "timeout"),
    ],
)
def test_bad_input(engine, prompts, options, message):
    with pytest.raises(qexport.InputError, match=message):
        qexport.sample(engine, prompts, **options)


def test_the_checkpoints_generation_config_gives_only_its_stop_tokens(engine):
    expected = qexport.sample(engine, PROMPTS, samples=2, seed=0).rows()
    config = engine.model.generation_config
    config.repetition_penalty, config.suppress_tokens = 5.0, list(range(128))
    assert qexport.sample(engine, PROMPTS, samples=2, seed=0).rows() == expected
    assert engine.model.generation_config is config


def test_a_prompt_is_read_once_for_all_its_samples(engine):
    shapes = []
    embedding = engine.model.get_input_embeddings()
    embedding.register_forward_hook(lambda _, args, __: shapes.append(tuple(args[0].shape)))
    qexport.sample(engine, PROMPTS, max_tokens=2, samples=4, seed=0)
    assert shapes == [(3, 4), (12, 1), (12, 1)]
