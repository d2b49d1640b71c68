"""verl's own Megatron engines with the plug-in, on two ranks.

The expected log-probs are those of Megatron's forward pass, as verl runs it.
"""

import os
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import qexport
from tests.support.verl import (
    ACTOR,
    MEGATRON,
    MODEL,
    VERL,
    megatron_result,
    plugin,
    run_megatron_engines,
)

pytestmark = [
    pytest.mark.verl,
    pytest.mark.skipif(not (VERL / "megatron/.installed").is_file(), reason="run `make oldest`"),
]

INT4 = plugin(recipe="int4_w4a16", layout="compressed-tensors")
TP, PP, EP = (
    {f"{MEGATRON}.{split}_model_parallel_size": 2} for split in ("tensor", "pipeline", "expert")
)
OFFLOAD = {f"{MEGATRON}.param_offload": True, f"{MEGATRON}.optimizer_offload": True}
REFERENCE, CRITIC = {f"{ACTOR}.use_kl_loss": True}, {"critic.enable": True}
OVERLAP = {
    f"+{MEGATRON}.override_ddp_config.overlap_{what}": True
    for what in ("param_gather", "grad_reduce")
}
# Mean distances between log-probs. bf16 alone makes 0.01, INT4 0.4 and a step 1.2.
NEAR, FAR = 0.03, 0.15

REFUSED = {
    "qat": ({f"{MEGATRON}.qat.enable": True}, "qat.enable=False"),
    "lora": ({f"{MODEL}.lora.rank": 8}, "lora.rank=0"),
    "megatron-fsdp": ({f"{MEGATRON}.use_megatron_fsdp": True}, "use_megatron_fsdp=False"),
    "fp8-training": ({f"+{MEGATRON}.override_transformer_config.fp8": "e4m3"}, "config.fp8."),
    "awq": (plugin(recipe="int4_awq"), "whose algorithm is max"),
}
RECIPE_WITH_HEAD = """\
algorithm: max
quant_cfg:
  - {quantizer_name: "*", enable: false}
  - {quantizer_name: "*output_layer.weight_quantizer", cfg: {num_bits: 8, axis: 0}}
"""


def resuming(folder):
    return {"trainer.resume_from_path": folder / "checkpoint"}


def calibrated_fp8(folder):
    return plugin(recipe="fp8", calibration=folder / "task/prompts.parquet")


def example(folder):
    """The example's own arguments, but for its model and its rate."""
    script = Path(__file__).parents[2] / "examples/verl/grpo.sh"
    given = {"PYTHON": "echo", "TRAINER": "megatron", "MODEL": str(folder / "task/model")}
    _, _, *arguments = subprocess.check_output(script, env=os.environ | given, text=True).split()
    return dict(each.split("=", 1) for each in arguments) | {f"{ACTOR}.optim.lr": 3e-4}


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("megatron")
    (folder / "head.yaml").write_text(RECIPE_WITH_HEAD)
    fused = {f"{MODEL}.use_fused_kernels": True}
    tp, pp = INT4 | TP | OFFLOAD, calibrated_fp8(folder) | PP
    overrides = {
        "tp": tp | REFERENCE | CRITIC,
        "tp-resumed": tp | resuming(folder / "tp"),
        "pp": pp | plugin(quantize_reference=False) | REFERENCE,
        "pp-resumed": pp | resuming(folder / "pp"),
        "unquantized": plugin(recipe="null") | PP,
        "rollout-only": pp | plugin(rollout_only=True) | REFERENCE | OFFLOAD,
        "fused-head": plugin(recipe=folder / "head.yaml") | PP | fused,
        **{name: INT4 | given for name, (given, _) in REFUSED.items()},
    }
    run_megatron_engines(folder, overrides)
    return folder


@pytest.fixture(scope="module")
def more_jobs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("megatron")
    mixture = {f"{MODEL}.path": folder / "task/mixture"}
    overrides = {
        "example": example(folder),
        "ep": INT4 | EP | mixture,
        "overlap": INT4 | OVERLAP | OFFLOAD,
        "mbridge": INT4 | TP | {f"{MEGATRON}.vanilla_mbridge": True},
        "nvfp4": plugin(recipe="nvfp4_w4a16", layout="modelopt") | TP,
        "unquantized": plugin(recipe="null") | TP,
        "from-unquantized": INT4 | TP | resuming(folder / "unquantized"),
        "to-unquantized": plugin(recipe="null") | TP | resuming(folder / "nvfp4"),
    }
    run_megatron_engines(folder, overrides)
    return folder


def updates(folder, key):
    result = megatron_result(folder)
    assert "error" not in result, result["error"]
    return [each[key] for each in result["updates"]]


def distance(first, second):
    return (first - second).abs().mean().item()


def check_follows(folder):
    served, trained = updates(folder, "served"), updates(folder, "trained")
    distances = list(map(distance, served, trained))
    print(f"\n{folder.name}: {', '.join(f'{each:.2g}' for each in distances)}")
    assert max(distances) < NEAR
    assert min(map(distance, trained, trained[1:])) > FAR


@pytest.mark.parametrize("job", ["tp", "pp", "tp-resumed", "pp-resumed", "unquantized"])
def test_the_rollout_follows_the_actor(jobs, job):
    check_follows(jobs / job)


@pytest.mark.slow
@pytest.mark.parametrize(
    "job", ["example", "ep", "overlap", "mbridge", "nvfp4", "from-unquantized", "to-unquantized"]
)
def test_the_rollout_follows_other_actors(more_jobs, job):
    check_follows(more_jobs / job)


def test_the_actor_is_quantized(jobs):
    quantized, plain = updates(jobs / "tp", "trained"), updates(jobs / "unquantized", "trained")
    print(f"\nINT4 against unquantized: {distance(quantized[0], plain[0]):.2g}")
    assert distance(quantized[0], plain[0]) > FAR


def test_only_the_rollout_can_be_quantized(jobs):
    """The actor is that of an unquantized job, and the rollout starts as a quantized job's does."""
    job = jobs / "rollout-only"
    trained, served = updates(job, "trained"), updates(job, "served")
    assert torch.equal(torch.stack(trained), torch.stack(updates(jobs / "unquantized", "trained")))
    assert megatron_result(job)["reference"].equal(trained[0])
    assert served[0].equal(updates(jobs / "pp", "served")[0])
    for step, each in enumerate(served):
        distances = [distance(each, it) for it in trained]
        assert NEAR < distances[step] == min(distances)


def test_an_update_loads_offloaded_weights(jobs):
    assert all(updates(jobs / "tp", "freed"))


def test_the_reference_is_quantized_as_the_actor_was(jobs):
    assert megatron_result(jobs / "tp")["reference"].equal(updates(jobs / "tp", "trained")[0])


def test_the_reference_can_stay_unquantized(jobs):
    reference = megatron_result(jobs / "pp")["reference"]
    assert reference.equal(updates(jobs / "unquantized", "trained")[0])
    assert not reference.equal(updates(jobs / "pp", "trained")[0])


def test_the_critic_is_left_alone(jobs):
    result = megatron_result(jobs / "tp")
    assert not [name for name in result["critic_modules"] if "quantizer" in name]
    assert result["values"].isfinite().all()


@pytest.mark.parametrize("job", ["tp", "pp"])
def test_a_resumed_job_goes_on_bit_for_bit(jobs, job):
    for key in ("trained", "served"):
        whole, resumed = updates(jobs / job, key), updates(jobs / f"{job}-resumed", key)
        assert torch.equal(torch.stack(whole[1:]), torch.stack(resumed[:-1]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("job", "source"), [("from-unquantized", "unquantized"), ("to-unquantized", "nvfp4")]
)
def test_a_checkpoint_serves_the_other_kind_of_job(more_jobs, job, source):
    resumed = updates(more_jobs / job, "trained")[0]
    before, saved, after = (distance(resumed, it) for it in updates(more_jobs / source, "trained"))
    assert saved < min(before, after)


@pytest.mark.parametrize("job", ["tp", "pp", "rollout-only"])
def test_a_checkpoint_holds_the_plain_model(jobs, job):
    files = (jobs / job / "checkpoint/model").rglob("*.safetensors")
    names = {name for file in files for name in load_file(file)}
    assert names == load_file(jobs / "task/model/model.safetensors").keys()


def test_an_engine_starts_from_a_checkpoints_export(jobs):
    ids = megatron_result(jobs / "tp")["ids"]
    with qexport.LocalEngine(jobs / "tp/checkpoint/quantized") as engine, torch.no_grad():
        log_probs = engine.model(ids).logits[:, :-1].float().log_softmax(-1)
    served = log_probs.gather(-1, ids[:, 1:, None])[..., 0]
    assert distance(served, updates(jobs / "tp", "trained")[1]) < NEAR


@pytest.mark.parametrize(
    ("job", "remedy"),
    [
        *((name, remedy) for name, (_, remedy) in REFUSED.items()),
        ("fused-head", "use_fused_kernels=False"),
    ],
)
def test_what_is_refused_at_the_start(jobs, job, remedy):
    error = megatron_result(jobs / job)["error"]
    assert error.startswith("UnsupportedError: ")
    assert remedy in error
