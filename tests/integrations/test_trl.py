import copy
import os

import pytest
import torch
import torch.distributed as dist
import trl
from packaging.version import Version
from peft import LoraConfig
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import GRPOConfig, chat_template_utils

import qexport
from qexport.integrations.trl import EngineRollouts
from qexport.integrations.trl.settings import OLDEST_FOR_TOOLS
from tests.support.engines import serve_vllm, why_missing
from tests.support.exports import by_modelopt, logits, quantized, rule
from tests.support.grpo import GAP, PROMPTS, RATIO, from_folder, logged, make_trainer
from tests.support.models import smollm_folder, tiny
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.usefixtures("unpatched_peft", "fresh_accelerate")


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
    trainer.evaluate(trainer.train_dataset.select(range(2)))
    assert engine.version == 3
    (kl,) = logged(trainer, "eval_qexport/mismatch_kl")
    assert kl < 1e-9
    assert trainer.rollout_func(chats[3:4], trainer)["prompt_ids"] == [[3, 13, 14, 4]]
    with pytest.raises(qexport.UnsupportedError, match="text only"):
        trainer.rollout_func([[{"role": "user", "content": [{"type": "image"}]}]], trainer)


@pytest.mark.parametrize(
    "change",
    [
        {"temperature": 0.7, "top_p": 0.9, "top_k": 50, "min_p": 0.05, "repetition_penalty": 1.2},
        {"temperature": 1.3, "generation_kwargs": {"temperature": 0.6, "max_new_tokens": 2}},
    ],
)
def test_the_correction_is_1_for_an_exact_engine_whatever_the_sampling(tmp_path, model, change):
    trainer, _ = make_trainer(tmp_path, model, **change)
    trainer.train()
    assert max(logged(trainer, "qexport/mismatch_kl")) < 1e-9
    assert max(logged(trainer, GAP)) < 1e-4
    assert logged(trainer, RATIO) == pytest.approx([1, 1], abs=1e-4)
    assert logged(trainer, "completions/max_length") == [3 - ("generation_kwargs" in change)] * 2


def test_the_engine_samples_as_trl_itself_would(tmp_path, model):
    change = {"top_k": 1, "repetition_penalty": 3.0, "max_completion_length": 8}
    trainer, _ = make_trainer(tmp_path, model, **change)
    ids = torch.tensor([[13, 14]])
    expected = model.generate(ids, generation_config=trainer.generation_config)[:, 2:].tolist()
    assert trainer.rollout_func(["13 14"], trainer)["completion_ids"] == expected
    trainer.args.generation_kwargs = {"eos_token_id": expected[0][1]}
    assert trainer.rollout_func(["13 14"], trainer)["completion_ids"] == [expected[0][:2]]


def test_the_correction_weighs_the_rollouts_of_an_engine_that_lags(tmp_path, model):
    norms = []
    for corrects in (True, False):
        change = {"vllm_importance_sampling_correction": corrects, "temperature": 0.8}
        trainer, engine = make_trainer(tmp_path, copy.deepcopy(model), **change)
        engine._load = lambda tensors: None
        trainer.train()
        norms.append(logged(trainer, "grad_norm"))
        assert [gap > 0.01 for gap in logged(trainer, GAP)] == [False, True] * corrects
    assert norms[0][0] == pytest.approx(norms[1][0], rel=1e-3)
    assert norms[0][1] != pytest.approx(norms[1][1], rel=1e-2)


@pytest.mark.skipif(not hasattr(GRPOConfig, "vespo_k_pos"), reason="TRL is too old")
@pytest.mark.parametrize(("mode", "corrected"), [("sequence_mask", 0), ("token_truncate", 1)])
def test_vespo_is_corrected_by_token_only(tmp_path, model, caplog, mode, corrected):
    change = {"loss_type": "vespo", "vllm_importance_sampling_mode": mode, "max_steps": 1}
    trainer, _ = make_trainer(tmp_path, model, **change)
    trainer.train()
    assert len(logged(trainer, RATIO)) == corrected
    assert ("correction is off" in caplog.text) != corrected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"generation_kwargs": {"num_beams": 2}}, "has num_beams=2.*It takes temperature"),
        ({"use_vllm": True}, "Leave it at False.*importance_sampling settings apply"),
    ],
)
def test_what_an_engine_cannot_do_is_refused(tmp_path, model, change, message):
    trainer, engine = make_trainer(tmp_path, model)
    vars(trainer.args).update(change)
    with pytest.raises(qexport.UnsupportedError, match=message):
        trainer.train()
    assert engine.version == 0


def test_a_trl_that_would_ignore_it_is_refused(model, monkeypatch):
    monkeypatch.setattr("trl.__version__", "0.27.0")
    with pytest.raises(qexport.UnsupportedError, match=r"TRL 0\.29\.1 or later.*is 0\.27\.0"):
        EngineRollouts(qexport.export_for_rollout(model), None)


@pytest.mark.parametrize(
    ("recipe", "family"),
    [
        ("fp8", "llama"),
        ("int4_awq", "llama"),
        pytest.param("nvfp4_w4a16", "qwen3_moe", marks=pytest.mark.slow),
    ],
)
def test_the_reference_is_the_quantized_policy_of_step_0(tmp_path, recipe, family):
    model = from_folder(tmp_path, recipe, family)
    start = logits(model)
    trainer, _ = make_trainer(tmp_path, model, beta=0.04)
    trainer.train()
    first, second = logged(trainer, "kl")
    assert first < 1e-9 < 1e-4 < second
    assert (logits(trainer.ref_model) - start).abs().max() < 1e-4

    trainer.save_model(tmp_path / "saved")
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    assert torch.equal(logits(loaded), logits(model.eval()))


@pytest.mark.parametrize("lora", [False, True])
def test_a_resumed_run_ends_as_an_unbroken_one(tmp_path, lora):
    ends = []
    for checkpoint in (None, tmp_path / "trl/checkpoint-1"):
        trainer, _ = make_trainer(
            tmp_path,
            from_folder(tmp_path, "fp8"),
            trainer_options={"peft_config": LoraConfig(target_modules="all-linear")}
            if lora
            else {},
            beta=0.04,
            save_strategy="steps",
            save_steps=1,
        )
        trainer.train(checkpoint and str(checkpoint))
        ends.append((logged(trainer, "kl"), logits(trainer.model.eval())))
    assert ends[0][0][-1] > 1e-5
    assert ends[0][0] == ends[1][0]
    assert torch.equal(ends[0][1], ends[1][1])


def test_resuming_needs_the_reference_that_a_search_made(tmp_path):
    trainer, _ = make_trainer(tmp_path, from_folder(tmp_path, "int4_awq"), beta=0.04)
    trainer.state.global_step = 1
    with pytest.raises(qexport.UnsupportedError, match="save the model right after `quantize`"):
        trainer.rollout_func(PROMPTS[:1], trainer)
    trainer.model.save_pretrained(tmp_path / "awq")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "awq")
    trainer, _ = make_trainer(tmp_path, model, beta=0.04)
    trainer.state.global_step = 1
    trainer.rollout_func(PROMPTS[:1], trainer)
    assert torch.equal(logits(trainer.ref_model), logits(model.eval()))


@pytest.mark.parametrize("layout", ["compressed-tensors", "folded"])
def test_peft_config(tmp_path, model, layout):
    lora = {"peft_config": LoraConfig(target_modules=["q_proj", "down_proj"])}
    start = logits(model)
    trainer, engine = make_trainer(
        tmp_path, model, layout=layout, trainer_options=lora, beta=0.04, learning_rate=0.02
    )
    trainer.train()
    first, second = logged(trainer, "kl")
    assert first < 1e-9 < 1e-4 < second
    assert max(logged(trainer, "qexport/mismatch_kl")) < 1e-9
    assert (logits(engine.model) - start).abs().max() > 0.01


@pytest.mark.parametrize("lora", [False, True])
def test_only_the_rollouts_are_quantized(tmp_path, lora):
    tiny(dtype=torch.float32).save_pretrained(tmp_path / "base")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    names, start = model.state_dict().keys(), logits(model)
    adapter = {"peft_config": LoraConfig(target_modules="all-linear")} if lora else {}
    options = {"export_options": {"recipe": "int4_w4a16"}, "trainer_options": adapter}
    trainer, engine = make_trainer(
        tmp_path, model, beta=0.04, vllm_importance_sampling_mode="token_truncate", **options
    )
    trainer.train()
    assert logged(trainer, "kl")[0] < 1e-9
    assert min(logged(trainer, "qexport/mismatch_kl")) > 1e-3
    assert min(logged(trainer, GAP)) > 0.05
    assert not [name for name, _ in trainer.model.named_modules() if "quantizer" in name]

    trainer.rollout_func(PROMPTS[:1], trainer)
    plain = trainer.model.merge_and_unload() if lora else model
    plain.save_pretrained(tmp_path / "saved")
    assert load_file(tmp_path / "saved/model.safetensors").keys() == names
    assert not (tmp_path / "saved/modelopt_state.pth").exists()
    assert (logits(plain.eval()) - start).abs().max() > 0.01
    expected = logits(qexport.quantize(plain, "int4_w4a16"))
    assert (logits(engine.model) - expected).abs().max() < 1e-4


@pytest.mark.parametrize("corrects", [False, True])
def test_quantized_rollouts_without_the_correction_bring_a_warning(tmp_path, caplog, corrects):
    trainer, _ = make_trainer(
        tmp_path,
        tiny(dtype=torch.float32),
        export_options={"recipe": "fp8_channel"},
        vllm_importance_sampling_correction=corrects,
    )
    trainer.rollout_func(PROMPTS[:1], trainer)
    assert ("off-policy" in caplog.text) != corrects


@pytest.mark.parametrize("tied", [False, True])
def test_a_head_in_fp32(tmp_path, tied):
    model = from_folder(tmp_path, "int4_w4a16", dtype=torch.bfloat16, tie_word_embeddings=tied)
    reference = {"beta": 0.04, "model_init_kwargs": {"dtype": "bfloat16"}}
    trainer, engine = make_trainer(tmp_path, model, cast_lm_head_to_fp32=True, **reference)
    trainer.train()
    assert logged(trainer, "kl")[0] < 1e-9
    assert max(logged(trainer, "qexport/mismatch_kl")) < 1e-3
    trainer.rollout_func._export.send(engine)
    assert model.lm_head.weight.dtype == torch.float32
    assert torch.equal(engine.model.lm_head.weight, model.lm_head.weight.bfloat16())


@pytest.mark.skipif(Version(trl.__version__) < OLDEST_FOR_TOOLS, reason="TRL is too old")
def test_the_turn_after_a_tool_call_comes_from_the_engine(tmp_path, monkeypatch):
    def double(number: int) -> int:
        """Doubles a number.

        Args:
            number: The number.
        """
        return 2 * number

    def with_a_call(tokenizer, ids, **options):
        """A random model writes no tool call, so each completion that starts low is read as one."""
        call = {"type": "function", "function": {"name": "double", "arguments": {"number": 21}}}
        calls = {"tool_calls": [call]} if ids[0] < 20_000 else {}
        return {"role": "assistant", "content": "", **calls}

    words = AutoTokenizer.from_pretrained(smollm_folder())
    words.chat_template = chat_template_utils.qwen3_chat_template
    monkeypatch.setattr("trl.trainer.grpo_trainer.parse_response", with_a_call)
    model = quantized(
        "int4_w4a16",
        dtype=torch.float32,
        vocab_size=len(words),
        max_position_embeddings=512,
        num_hidden_layers=1,
    )
    model.generation_config.eos_token_id = list(range(0, len(words), 2))
    trainer, engine = make_trainer(
        tmp_path,
        model,
        [[{"role": "user", "content": "Double 21."}]] * 4,
        trainer_options={"tools": [double], "processing_class": words},
        max_steps=1,
        per_device_train_batch_size=8,
        max_completion_length=64,
        max_tool_calling_iterations=1,
        temperature=0.7,
    )
    prompts = []
    embedding = engine.model.get_input_embeddings()
    embedding.register_forward_pre_hook(lambda _, args: prompts.extend(args[0].tolist()))
    trainer.train()
    assert 0 < logged(trainer, "tools/call_frequency")[0] < 1
    assert "Doubles a number" in words.decode(prompts[0])
    assert any("<tool_response>\n42" in words.decode(prompt) for prompt in prompts)
    assert max(logged(trainer, GAP)) < 1e-4


@pytest.mark.slow
@pytest.mark.engine
@pytest.mark.skipif(why_missing("vllm") is not None, reason="needs vLLM; run `make engines`")
def test_with_a_vllm_server(tmp_path, model):
    trainer, _ = make_trainer(
        tmp_path, model, layout="folded", temperature=0.7, top_p=0.9, top_k=20
    )
    with (
        serve_vllm(tmp_path / "start", logprobs_mode="processed_logprobs") as server,
        qexport.connect("vllm", server.url) as engine,
    ):
        trainer.rollout_func = EngineRollouts(qexport.export_for_rollout(model), engine)
        trainer.train()
        assert server.version == "2"
    assert logged(trainer, RATIO) == pytest.approx([1, 1], abs=1e-2)


def test_a_quantized_head_is_refused(tmp_path):
    int4 = rule("lm_head.weight*", num_bits=4, block_sizes={-1: 32})
    model = by_modelopt(tiny(dtype=torch.float32), [int4])
    trainer, _ = make_trainer(tmp_path, model)
    with pytest.raises(qexport.UnsupportedError, match="Leave the head unquantized"):
        trainer.train()


def test_two_processes_share_one_engine(tmp_path, model):
    hotter = {"generation_kwargs": {"temperature": 1.5}}

    def work():
        rank = str(dist.get_rank())
        os.environ |= {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
        os.environ |= {"MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "1"}
        trainer, _ = make_trainer(tmp_path, model, per_device_train_batch_size=12, **hotter)
        trainer.train()
        # As in a turn after tool calls, which only some processes have.
        own = [[5, 6, 7]] * 13 * dist.get_rank()
        assert len(trainer.vllm_generation.generate(own, None)[1]) == len(own)
        trainer.args.max_completion_length = 0
        with pytest.raises(qexport.InputError, match="max_tokens"):
            trainer.rollout_func(PROMPTS[:1], trainer)
        return trainer.accelerator.num_processes, logged(trainer, "qexport/mismatch_kl")

    for processes, kl in run_ranks(2, work):
        assert (processes, len(kl)) == (2, 2)
        assert max(kl) < 1e-9
