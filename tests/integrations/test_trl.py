import os

import pytest
import torch
import torch.distributed as dist
from accelerate.state import AcceleratorState
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from trl import GRPOConfig, GRPOTrainer

import qexport
from qexport.integrations.trl import EngineRollouts
from tests.support.exports import by_modelopt, quantized, rule
from tests.support.models import VOCABULARY, tiny
from tests.support.ranks import run_ranks

PROMPTS = [" ".join(map(str, range(10 + index, 12 + index + index % 3))) for index in range(32)]


@pytest.fixture(autouse=True)
def fresh_accelerate(monkeypatch):
    """Accelerate keeps its state in the process and in the environment."""
    monkeypatch.setattr(os, "environ", {**os.environ, "TRL_EXPERIMENTAL_SILENCE": "1"})
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def tokenizer():
    """The token for a number is that number."""
    words = Tokenizer(models.WordLevel({str(n): n for n in range(VOCABULARY)}, unk_token="0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = (
        "{% for m in messages %}3 {{ m.content }} {% endfor %}{{ '4' if add_generation_prompt }}"
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="0", eos_token="2", chat_template=template
    )


def small_numbers(completion_ids, **_):
    return [sum(token < VOCABULARY // 4 for token in ids) / len(ids) for ids in completion_ids]


def make_trainer(folder, model, prompts=PROMPTS, **changes):
    settings = {
        "max_steps": 2,
        "num_generations": 8,
        "per_device_train_batch_size": 32,
        "max_completion_length": 3,
        "learning_rate": 2e-3,
        "lr_scheduler_type": "constant",
        "logging_steps": 1,
        "bf16": False,
        "use_cpu": True,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    config = GRPOConfig(output_dir=folder / "trl", **settings | changes)
    export = qexport.export_for_rollout(model, layout="compressed-tensors")
    start = export.save(folder / "start")
    engine = qexport.LocalEngine(start) if config.process_index == 0 else None
    data = Dataset.from_dict({"prompt": prompts})
    rollouts = EngineRollouts(export, engine)
    trainer = GRPOTrainer(
        model, small_numbers, config, data, processing_class=tokenizer(), rollout_func=rollouts
    )
    return trainer, engine


def logged(trainer, key):
    return [row[key] for row in trainer.state.log_history if key in row]


@pytest.fixture
def model():
    return quantized("int4_w4a16", dtype=torch.float32)


def test_it_trains_on_the_engines_rollouts(tmp_path, model):
    trainer, engine = make_trainer(tmp_path, model, max_steps=15)
    trainer.train()
    rewards = logged(trainer, "reward")
    assert rewards[0] < 0.4
    assert rewards[-1] > 0.8
    assert engine.version == 15
    assert len(logged(trainer, "qexport/mismatch_kl")) == 15
    assert max(logged(trainer, "qexport/mismatch_kl")) < 1e-9
    assert set(logged(trainer, "qexport/clipped")) == {0}
    assert min(logged(trainer, "qexport/bytes_sent")) >= engine.plan.total_bytes


def test_the_logged_kl_shows_an_engine_that_lags(tmp_path, model):
    trainer, engine = make_trainer(tmp_path, model)
    engine._load = lambda tensors: None
    trainer.train()
    first, second = logged(trainer, "qexport/mismatch_kl")
    assert first < 1e-9 < 1e-3 < second


def test_conversations_accumulation_and_evaluation(tmp_path, model):
    chats = [[{"role": "user", "content": prompt}] for prompt in PROMPTS]
    trainer, engine = make_trainer(
        tmp_path, model, chats, gradient_accumulation_steps=2, per_device_train_batch_size=8
    )
    trainer.train()
    assert engine.version == 2
    results = trainer.evaluate(trainer.train_dataset.select(range(2)))
    assert engine.version == 3
    assert results["eval_qexport/mismatch_kl"] < 1e-9
    assert trainer.rollout_func(chats[3:4], trainer)["prompt_ids"] == [[3, 13, 14, 4]]
    with pytest.raises(qexport.UnsupportedError, match="text only"):
        trainer.rollout_func([[{"role": "user", "content": [{"type": "image"}]}]], trainer)


@pytest.mark.parametrize("change", [{"temperature": 0.7}, {"top_p": 0.9}, {"top_k": 5}])
def test_other_sampling_is_refused(tmp_path, model, change):
    trainer, engine = make_trainer(tmp_path, model, **change)
    with pytest.raises(qexport.UnsupportedError, match=f"has {next(iter(change))}="):
        trainer.train()
    assert engine.version == 0


def test_a_quantized_head_is_refused(tmp_path):
    int4 = rule("lm_head.weight*", num_bits=4, block_sizes={-1: 32})
    model = by_modelopt(tiny(dtype=torch.float32), [int4])
    trainer, _ = make_trainer(tmp_path, model)
    with pytest.raises(qexport.UnsupportedError, match="Leave the head unquantized"):
        trainer.train()


def test_two_processes_share_one_engine(tmp_path, model):
    def work():
        rank = str(dist.get_rank())
        os.environ |= {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
        os.environ |= {"MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "1"}
        trainer, _ = make_trainer(tmp_path, model, per_device_train_batch_size=12)
        trainer.train()
        trainer.args.max_completion_length = 0
        with pytest.raises(qexport.InputError, match="max_tokens"):
            trainer.rollout_func(PROMPTS[:1], trainer)
        return trainer.accelerator.num_processes, logged(trainer, "qexport/mismatch_kl")

    for processes, kl in run_ranks(2, work):
        assert (processes, len(kl)) == (2, 2)
        assert max(kl) < 1e-9
