"""The code of docs/resume.md. Each run has new processes, and the oracle is the unbroken run."""

import functools
import os
import re
from pathlib import Path
from types import SimpleNamespace

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from transformers import AutoModelForCausalLM

import qexport
from tests.sharded import test_deepspeed as zero
from tests.sharded import test_fsdp as fsdp2
from tests.sharded import test_fsdp1 as fsdp1
from tests.support import makers
from tests.support.models import tiny, tokens
from tests.support.ranks import run_ranks
from tests.support.ranks_checks import assert_same_tensors
from tests.support.sweeps import slow, slow_but

PAGE = (Path(__file__).parents[2] / "docs/resume.md").read_text()


def snippet(heading, **scope):
    scope |= {"torch": torch, "qexport": qexport, "AutoModelForCausalLM": AutoModelForCausalLM}
    exec(re.search(rf"## {heading}\n.*?```python\n(.*?)```", PAGE, re.DOTALL)[1], scope)
    return SimpleNamespace(**scope)


def adam(model):
    return torch.optim.AdamW([it for it in model.parameters() if it.requires_grad], lr=1e-2)


def step(model, optimizer, seed):
    ids = tokens(seed=seed)
    model.train()(input_ids=ids, labels=ids).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def assert_resumes(build, save, load, step=step, ranks=1, resumed_ranks=None, **options):
    """`build(data)` gives a model and its optimizer, and `load` those to go on with."""

    def go_on(model, optimizer):
        exports = [dict(qexport.export_for_rollout(model, **options))]
        step(model, optimizer, 2)
        return [*exports, dict(qexport.export_for_rollout(qexport.recalibrate(model), **options))]

    def unbroken():
        model, optimizer = build([tokens(seed=10)])
        step(model, optimizer, 0)
        qexport.recalibrate(model, calibration=[tokens(seed=11)])
        step(model, optimizer, 1)  # so no amax is one that the new run could measure
        save(model, optimizer)
        return go_on(model, optimizer)

    expected = run_ranks(ranks, unbroken)[0]
    found = run_ranks(resumed_ranks or ranks, lambda: go_on(*load(*build([tokens(seed=12)]))))
    assert any(not torch.equal(it, expected[1][name]) for name, it in expected[0].items())
    for exports in found:
        for pair in zip(exports, expected, strict=True):
            assert_same_tensors(*pair)


def by_the_page(heading, path):
    code = snippet(heading)

    def load(*both):
        code.load(*both, path / "checkpoint")
        return both

    return lambda *both: code.save(*both, path / "checkpoint"), load


def builder(folder, family, recipe, before=lambda model: model, after=lambda model: model):
    """`before` and `after` quantizing."""
    tiny(family, torch.float32, num_hidden_layers=1).save_pretrained(folder / "base")

    def build(data):
        model = before(AutoModelForCausalLM.from_pretrained(folder / "base"))
        model = after(qexport.quantize(model, recipe, calibration=data))
        return model, adam(model)

    return build


def with_lora(model):
    return peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))


# OLMo 2 keeps AWQ's scales on its input quantizers, and Llama in its norms.
MODELS = [("llama", "fp8_kv"), ("llama", "int4_awq"), ("olmo2", "int4_awq"), ("qwen3_moe", "nvfp4")]


@pytest.mark.parametrize(("family", "recipe"), slow_but(MODELS, ("olmo2",)))
def test_state_dicts(tmp_path, family, recipe):
    assert_resumes(builder(tmp_path, family, recipe), *by_the_page("State dicts", tmp_path))


@pytest.mark.gpu
def test_state_dicts_on_a_gpu(tmp_path):
    """In one process, since CUDA does not survive a fork."""
    code, exports = snippet("State dicts"), []
    for seed in range(2):
        model = tiny(seed=seed, num_hidden_layers=1).cuda()
        qexport.quantize(model, "fp8", calibration=[tokens(1, 4, seed)])
        (code.load if seed else code.save)(model, adam(model), tmp_path / "checkpoint")
        exports.append(dict(qexport.export_for_rollout(model, layout="fp8")))
    assert_same_tensors(*exports)


def test_lora(tmp_path):
    build = builder(tmp_path, "llama", "fp8", with_lora)
    assert_resumes(build, *by_the_page("LoRA", tmp_path))


@pytest.mark.slow
def test_an_adapter_on_a_quantized_base(tmp_path):
    build = builder(tmp_path, "llama", "fp8", after=with_lora)
    assert_resumes(build, *by_the_page("LoRA", tmp_path), adapter_only=True)


@pytest.mark.parametrize("kind", ["ct_nvfp4", *slow("int4_32", "fp8_block", "fp8_static")])
def test_a_makers_scales_that_have_grown(tmp_path, kind):
    release = makers.released(kind)

    def build(data):
        model = qexport.quantize(qexport.load_dequantized(release), release)
        return model, torch.optim.AdamW(model.parameters(), lr=0.2)

    assert_resumes(build, *by_the_page("State dicts", tmp_path))


@pytest.mark.slow
def test_a_plain_trainer_with_quantized_rollouts(tmp_path):
    """Its export is made before the checkpoint is loaded, and so has the first run's amax."""
    tiny(num_hidden_layers=1).save_pretrained(tmp_path / "base")
    code, path = snippet("State dicts"), tmp_path / "checkpoint"

    def run():
        model = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
        export = qexport.export_for_rollout(model, recipe="fp8", calibration=[tokens()])
        optimizer = adam(model)
        if path.exists():
            code.load(model, optimizer, path)
        else:
            step(model, optimizer, 0)
            code.save(model, optimizer, path)
        step(model, optimizer, 1)
        return dict(export)

    assert_same_tensors(*run_ranks(1, run), *run_ranks(1, run))


@pytest.mark.parametrize(("family", "recipe"), slow_but(MODELS, ("qwen3_moe",)))
def test_save_pretrained(tmp_path, family, recipe):
    code = snippet("`save_pretrained`")

    def save(model, optimizer):
        code.save(model, tmp_path / "saved")
        torch.save(optimizer.state_dict(), tmp_path / "optimizer.pt")

    def load(*_):
        model = code.load(tmp_path / "saved")
        optimizer = adam(model)
        optimizer.load_state_dict(torch.load(tmp_path / "optimizer.pt"))
        return model, optimizer

    assert_resumes(builder(tmp_path, family, recipe), save, load)


SHARDINGS = {
    "FSDP2": {"after": fsdp2.shard},
    "FSDP2 first": {"before": fsdp2.shard},
    "FSDP2 with LoRA": {"before": with_lora, "after": fsdp2.shard},
    "FSDP1": {"after": lambda model: fsdp1.wrap(model, buffer_dtype=torch.bfloat16)},
}


@pytest.mark.parametrize(
    ("sharding", "family", "recipe"),
    slow_but(
        [
            *[(name, *model) for name in ("FSDP2", "FSDP1") for model in MODELS],
            *[(name, "llama", "fp8") for name in ("FSDP2 first", "FSDP2 with LoRA")],
        ],
        ("FSDP2", "llama", "fp8_kv"),
    ),
)
def test_distributed_checkpoints(tmp_path, sharding, family, recipe):
    build = builder(tmp_path, family, recipe, **SHARDINGS[sharding])
    assert_resumes(build, *by_the_page("Distributed checkpoints", tmp_path), ranks=2)


@pytest.mark.slow
def test_a_distributed_checkpoint_on_fewer_ranks(tmp_path):
    """All ranks have the same batch, so their number does not change a step."""
    build = builder(tmp_path, "llama", "fp8", after=fsdp2.shard)
    code = by_the_page("Distributed checkpoints", tmp_path)
    assert_resumes(build, *code, ranks=2, resumed_ranks=1)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["int4_w4a16", "fp8"])
def test_tensor_parallelism(tmp_path, recipe):
    build = builder(
        tmp_path, "llama", recipe, lambda it: fsdp2.tensor_parallel(it, fsdp2.mesh(tp=2))
    )
    assert_resumes(build, *by_the_page("Tensor and expert parallelism", tmp_path), ranks=2)


@pytest.mark.parametrize(("family", "recipe"), slow_but(MODELS))
def test_deepspeed(tmp_path, deepspeed, family, recipe):
    plain = builder(tmp_path, family, recipe, torch.nn.Module.bfloat16)

    def build(data):
        os.environ["LOCAL_RANK"] = str(dist.get_rank())
        return zero.start(deepspeed, plain(data)[0]), None

    def zero3_step(engine, *_):
        zero.step(engine)

    assert_resumes(build, *by_the_page("DeepSpeed", tmp_path), zero3_step, ranks=2)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "tp"), [("llama", 1), ("llama", 2), ("qwen3_moe", 1)])
def test_megatron(tmp_path, family, tp):
    from tests.sources import test_megatron_trainer as megatron

    # Around torch's Adam, which stands in for Transformer Engine's, Megatron loads nothing before
    # a first step, and never the count of steps.
    def build(data):
        (chunk,) = megatron.plain_model(family, tp=tp)
        both = megatron.distribute(qexport.quantize(chunk, "fp8", calibration=data))
        megatron.step(*both, int(data[0].sum()))
        return both

    def counted_step(ddp, optimizer, count):
        for state in optimizer.optimizer.state.values():
            state["step"] = torch.tensor(count + 1.0)
        megatron.step(ddp, optimizer, count)

    assert_resumes(build, *by_the_page("Megatron-Core", tmp_path), counted_step, ranks=2)


@pytest.mark.parametrize(("family", "recipe"), slow_but(MODELS))
def test_trainer(tmp_path, family, recipe):
    build = builder(tmp_path, family, recipe)
    rows = [{"input_ids": ids, "labels": ids} for ids in tokens(rows=8)]

    def train(seed, checkpoint):
        model, _ = build([tokens(seed=seed)])
        if family == "qwen3_moe":
            snippet("`Trainer` and TRL", model=model, functools=functools)
        settings = {"max_steps": 2, "save_steps": 1, "per_device_train_batch_size": 2}
        arguments = transformers.TrainingArguments(
            tmp_path / f"run{seed}", learning_rate=1e-2, use_cpu=True, report_to="none", **settings
        )
        transformers.Trainer(model, arguments, train_dataset=rows).train(checkpoint)
        return dict(qexport.export_for_rollout(model))

    (expected,) = run_ranks(1, lambda: train(0, None))
    (found,) = run_ranks(1, lambda: train(1, str(tmp_path / "run0/checkpoint-1")))
    assert_same_tensors(found, expected)
