"""TRL from a maker's checkpoint, and with LoRA. The oracle is the trainer's forward pass."""

import peft
import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM
from trl import GRPOTrainer

import qexport
from qexport.integrations.trl import EngineRollouts
from tests.support import examples, makers
from tests.support.exports import logits
from tests.support.grpo import PROMPTS, logged, make_config, make_trainer, small_numbers, tokenizer
from tests.support.models import tiny
from tests.support.sweeps import slow_but

pytestmark = pytest.mark.usefixtures("unpatched_peft", "fresh_accelerate")

KL = "qexport/mismatch_kl"


@pytest.mark.parametrize(
    ("kind", "trains_quantized", "saved"),
    slow_but(
        [
            ("int4_32", True, False),
            ("int4_32", True, True),
            ("fp8_block", True, False),
            ("fp8_block", False, False),
            ("modelopt_nvfp4", True, True),
        ],
        ("int4_32", True, False),
    ),
)
def test_from_a_makers_checkpoint(tmp_path, kind, trains_quantized, saved):
    """TRL loads the reference from the release, or from the folder with its `saved` weights."""
    release = makers.released(kind)
    model = qexport.load_dequantized(release)
    if saved:
        model.save_pretrained(tmp_path / "base")
        model = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    if trains_quantized:
        qexport.quantize(model, release)
    options = {"like": release, "layout": qexport.LocalEngine(release).plan.layout}
    reference = {"beta": 0.04, "model_init_kwargs": {"dtype": "bfloat16"}}
    trainer, _ = make_trainer(tmp_path, model, export_options=options, **reference)
    engine = trainer.rollout_func._engine = qexport.LocalEngine(release)
    start = logits(engine.model)
    trainer.train()
    first, second = logged(trainer, "kl")
    assert first < 1e-9 < 1e-4 < second
    assert max(logged(trainer, KL)) < (1e-9 if trains_quantized else 5e-3)
    assert (logits(engine.model) - start).abs().max() > 0.1


def mixture(folder):
    tiny("qwen3_moe", torch.float32, num_hidden_layers=1).save_pretrained(folder / "base")
    return AutoModelForCausalLM.from_pretrained(folder / "base")


def all_linear():
    return peft.LoraConfig(target_modules="all-linear")


def assert_experts_learned(trainer):
    factors = dict(trainer.model.named_parameters())
    experts = [it for name, it in factors.items() if "experts" in name and "lora_B.default" in name]
    assert len(experts) == 2
    assert all(each.any() for each in experts)


@pytest.mark.parametrize(
    ("order", "layout"),
    slow_but(
        [(it, layout) for it in ("TRL's", "first") for layout in ("compressed-tensors", "folded")],
        ("TRL's", "compressed-tensors"),
    ),
)
def test_lora_on_all_of_a_mixture(tmp_path, order, layout):
    model, options = mixture(tmp_path), {"peft_config": all_linear()}
    if order == "first":
        model = peft.get_peft_model(model, options.pop("peft_config"))
    qexport.quantize(model, "int4_w4a16")
    start = logits(model)
    trainer, engine = make_trainer(
        tmp_path, model, layout=layout, trainer_options=options, beta=0.04, learning_rate=0.02
    )
    trainer.train()
    assert_experts_learned(trainer)
    first, second = logged(trainer, "kl")
    assert first < 1e-9 < 1e-4 < second
    assert max(logged(trainer, KL)) < 1e-9
    assert (logits(engine.model) - start).abs().max() > 0.01


@pytest.mark.slow
def test_lora_on_a_plain_mixture_with_quantized_rollouts(tmp_path):
    options = {"export_options": {"recipe": "int4_w4a16"}, "learning_rate": 0.02}
    trainer, engine = make_trainer(
        tmp_path, mixture(tmp_path), trainer_options={"peft_config": all_linear()}, **options
    )
    trainer.train()
    assert_experts_learned(trainer)
    trainer.rollout_func(PROMPTS[:1], trainer)
    expected = qexport.quantize(trainer.model.merge_and_unload().eval(), "int4_w4a16")
    assert (logits(engine.model) - logits(expected)).abs().max() < 1e-4


@pytest.mark.parametrize(
    ("family", "recipe"),
    slow_but([("llama", "fp8_channel"), ("qwen3_moe", "int4_w4a16")], ("llama",)),
)
def test_the_adapter_alone(tmp_path, family, recipe):
    model = qexport.quantize(tiny(family, torch.float32, num_hidden_layers=1), recipe)
    base = qexport.export_for_rollout(model).save(tmp_path / "base")
    if family == "qwen3_moe":
        qexport.fold_weights(model, keep_attrs=True)
    model = peft.get_peft_model(model, all_linear())
    export, engine = qexport.export_for_rollout(model, adapter_only=True), qexport.LocalEngine(base)
    trainer = GRPOTrainer(
        model,
        small_numbers,
        make_config(tmp_path, beta=0.04, learning_rate=0.02),
        Dataset.from_dict({"prompt": PROMPTS}),
        processing_class=tokenizer(),
        rollout_func=EngineRollouts(export, engine),
    )
    trainer.train()
    first, second = logged(trainer, "kl")
    assert first < 1e-9 < 1e-4 < second
    assert max(logged(trainer, KL)) < 1e-6
    whole = export.base.plan.total_bytes
    assert max(logged(trainer, "qexport/bytes_sent")) < whole / 4


@pytest.mark.slow
def test_the_example_with_a_plain_trainer(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(examples.EXAMPLES)
    model = examples.digit_model(tmp_path / "model", "qwen3")
    flags = "--recipe=int4_w4a16", "--rollouts-only"
    rows = examples.train("grpo_trl.py", model, tmp_path / "out", *flags, ranks=1)
    assert min(examples.column(rows, "mismatch_kl")) > 1e-6
    assert qexport.LocalEngine(tmp_path / "out/final").plan.schemes
