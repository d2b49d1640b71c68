"""verl's own `main_ppo` with the plug-in. The mismatch is verl's own metric, too."""

import json
import os
import statistics
import subprocess
from http import HTTPStatus
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import qexport
from tests.support import makers
from tests.support.models import smollm_folder
from tests.support.verl import ACTOR, MEGATRON, MODEL, REF, ROLLOUT, VERL, plugin, run_job, task

pytestmark = [
    pytest.mark.verl,
    pytest.mark.skipif(not (VERL / ".installed").is_file(), reason="run `make test-verl`"),
]

KL = "rollout_corr/k3_kl"
INT4_DELTAS = plugin(recipe="int4_w4a16", layout="compressed-tensors", delta=True)
# Between bf16's own mismatch, 2e-4, and that of unquantized weights, 0.1.
SMALL = 1e-3


def column(steps, name):
    return [step[name] for step in steps]


def show(job, steps):
    print(f"\n{job}: {KL} = {', '.join(f'{each:.2g}' for each in column(steps, KL))}")


def update_routes(folder):
    routes = json.loads((folder / "home/routes.json").read_text())
    assert routes.pop("/health") == HTTPStatus.OK
    return set(routes.values())


def weights(checkpoints, step):
    (file,) = (checkpoints / f"global_step_{step}/actor/quantized").glob("model*.safetensors")
    return file


def example(**variables):
    """The arguments that the example gives verl."""
    script = Path(__file__).parents[2] / "examples/verl/grpo.sh"
    environment = {**os.environ, **variables, "PYTHON": "echo"}
    printed = subprocess.check_output(script, env=environment, text=True)
    assert printed.startswith("-m verl.trainer.main_ppo ")
    return printed.split()[2:]


def merge(checkpoint, folder):
    command = ["-m", "verl.model_merger", "merge", "--backend", "fsdp", "--target_dir", folder]
    subprocess.run([VERL / "bin/python", *command, "--local_dir", checkpoint], check=True)


def stored(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


def test_two_steps(tmp_path):
    steps = run_job(tmp_path, INT4_DELTAS, steps=2)

    assert max(column(steps, KL)) < SMALL
    assert min(column(steps, "actor/grad_norm")) > 0
    assert column(steps, "actor/qexport/version") == [1, 2]
    whole, delta = column(steps, "actor/qexport/bytes_sent")
    assert 0 < delta < whole
    assert update_routes(tmp_path) == {HTTPStatus.NOT_FOUND}


@pytest.fixture(scope="module")
def unquantized(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unquantized")
    steps = run_job(folder, {}, steps=3)
    show("verl alone", steps)
    assert update_routes(folder) == {HTTPStatus.METHOD_NOT_ALLOWED}  # the test bed opens them
    return statistics.mean(column(steps, KL))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "ranks"),
    [
        pytest.param(INT4_DELTAS, {}, id="int4-deltas-fsdp2-tp2"),
        pytest.param(
            plugin(recipe="mxfp4", layout="compressed-tensors"),
            {"strategy": "fsdp", "tp": 1},
            id="mxfp4-fsdp-two-replicas",
        ),
    ],
)
def test_the_mismatch_is_that_of_an_unquantized_job(
    overrides, ranks, unquantized, tmp_path, request
):
    steps = run_job(tmp_path, overrides, steps=3, **ranks)
    show(request.node.callspec.id, steps)
    assert len(steps) == 3
    assert max(column(steps, KL)) <= 3 * unquantized


@pytest.mark.slow
def test_unquantized_weights_are_far_from_the_trainer(unquantized, tmp_path):
    steps = run_job(tmp_path, {f"{MODEL}.external_lib": "unquantized_rollout"}, steps=3)
    show("control", steps)
    assert min(column(steps, KL)) >= 100 * unquantized


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["fsdp2", "fsdp"])
def test_a_reference_policy_offloading_and_resuming(strategy, tmp_path):
    saved = tmp_path / "checkpoints"
    overrides = {
        **INT4_DELTAS,
        f"{ACTOR}.use_kl_loss": True,
        f"{ACTOR}.fsdp_config.param_offload": True,
        f"{ACTOR}.fsdp_config.optimizer_offload": True,
        f"{REF}.fsdp_config.param_offload": True,
        "trainer.save_freq": 1,
        "trainer.default_local_dir": saved,
    }
    whole = run_job(tmp_path / "whole", overrides, steps=2, strategy=strategy)
    assert max(column(whole, KL)) < SMALL
    first, second = column(whole, "actor/kl_loss")
    assert first < 1e-6 < second  # the reference is quantized as the actor was

    # At a rate of 0, the resumed job must end with the weights that it began with.
    overrides |= {
        "trainer.resume_mode": "resume_path",
        "trainer.resume_from_path": saved / "global_step_1",
        "trainer.default_local_dir": tmp_path / "again",
        f"{ACTOR}.checkpoint.load_contents": "[model]",
        f"{ACTOR}.optim.lr": 0,
    }
    (resumed,) = run_job(tmp_path / "resumed", overrides, steps=2, strategy=strategy)
    assert resumed[KL] < SMALL
    assert resumed["actor/kl_loss"] > 1e-6
    before, after, trained = weights(saved, 1), weights(tmp_path / "again", 2), weights(saved, 2)
    assert before.read_bytes() == after.read_bytes() != trained.read_bytes()
    with qexport.LocalEngine(before.parent) as engine:
        assert engine.model(torch.tensor([[1, 2]])).logits.isfinite().all()

    # verl's own merger gives the unquantized model.
    merge(before.parents[1], tmp_path)
    original = load_file(tmp_path / "whole/task/model/model.safetensors")
    assert load_file(tmp_path / "model.safetensors").keys() == original.keys()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("strategy", "recipe", "layout"),
    [
        ("fsdp2", "fp8_block", "fp8"),
        ("fsdp", "fp8", "folded"),
        ("megatron", "int4_w4a16", "compressed-tensors"),
    ],
)
def test_only_the_rollouts_are_quantized(strategy, recipe, layout, tmp_path):
    saved, data = tmp_path / "checkpoints", tmp_path / "task/prompts.parquet"
    overrides = {
        **plugin(calibration=data),
        f"{ACTOR}.use_kl_loss": True,
        "trainer.save_freq": 2,
        "trainer.default_local_dir": saved,
    }
    arguments = example(ROLLOUT_ONLY="1", RECIPE=recipe, LAYOUT=layout)
    ours = [each for each in arguments if "qexport" in each or "correction" in each]
    steps = run_job(tmp_path, overrides, steps=2, strategy=strategy, before=ours)
    show(f"rollout-only-{strategy}", steps)
    # Above bf16's own mismatch, and below that of an engine that is a step behind.
    first, second = column(steps, KL)
    assert 3 * SMALL < first < 0.3
    assert second < 2 * first
    assert min(column(steps, "rollout_corr/rollout_is_max")) > 1.1
    assert steps[0]["actor/kl_loss"] < 1e-6 < steps[1]["actor/kl_loss"]

    # verl's checkpoint is the plain model, and its export is that model quantized.
    export = weights(saved, 2)
    merged = export.parents[1] / "model/huggingface"
    if strategy != "megatron":
        merge(export.parents[1], merged := tmp_path / "merged")
    model = AutoModelForCausalLM.from_pretrained(merged)
    assert stored(merged).keys() == stored(tmp_path / "task/model").keys()
    qexport.quantize(model, recipe, calibration=[torch.tensor([[1, 2]])])
    found = load_file(export)
    for name, tensor in qexport.export_for_rollout(model, False, layout=layout):
        assert found[name].view(torch.uint8).equal(tensor.view(torch.uint8)), name


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "rollout_only"), [("int4_128", False), ("fp8_block_bf16", True)])
def test_a_makers_checkpoint_is_the_recipe(kind, rollout_only, tmp_path):
    """At a rate of 0, the job ends with the release's own tensors."""
    task.write(tmp_path / "maker")
    release = makers.release(kind, tmp_path / "maker/model", tmp_path / "release")
    qexport.load_dequantized(release).save_pretrained(tmp_path / "start")
    AutoTokenizer.from_pretrained(release).save_pretrained(tmp_path / "start")
    overrides = {
        **plugin(recipe=release, rollout_only=rollout_only),
        f"{MODEL}.path": tmp_path / "start",
        f"{ACTOR}.optim.lr": 0,
        "trainer.save_freq": 1,
        "trainer.default_local_dir": tmp_path / "checkpoints",
    }
    (step,) = run_job(tmp_path / "job", overrides, steps=1, tp=1)
    show(f"release-{kind}", [step])
    assert step[KL] < (30 * SMALL if rollout_only else SMALL)  # that release quantizes activations
    found, expected = load_file(weights(tmp_path / "checkpoints", 1)), stored(release)
    assert {name: it.dtype for name, it in found.items()} == {
        name: it.dtype for name, it in expected.items()
    }
    # By value, since even that step turns some weights from -0 to 0.
    assert [
        name for name, it in found.items() if not it.double().equal(expected[name].double())
    ] == []


@pytest.mark.slow
@pytest.mark.parametrize(("split", "tp"), [("tensor", 2), ("pipeline", 1)])
def test_megatron(split, tp, tmp_path):
    saved = tmp_path / "checkpoints"
    overrides = {
        **INT4_DELTAS,
        f"{MEGATRON}.{split}_model_parallel_size": 2,
        f"{MEGATRON}.param_offload": True,
        f"{MEGATRON}.optimizer_offload": True,
        f"{ACTOR}.use_kl_loss": True,
        "trainer.save_freq": 1,
        "trainer.default_local_dir": saved,
    }
    steps = run_job(tmp_path, overrides, steps=3, tp=tp, strategy="megatron")
    show(f"megatron-{split}", steps)
    assert max(column(steps, KL)) < SMALL
    assert column(steps, "actor/qexport/version") == [1, 2, 3]
    first, second, _ = column(steps, "actor/kl_loss")
    assert first < 1e-6 < second  # the reference is quantized as the actor was
    assert weights(saved, 1).read_bytes() != weights(saved, 2).read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["fsdp2", "fsdp"])
def test_lora_with_calibrated_activations_in_a_folded_export(strategy, tmp_path):
    overrides = {
        **plugin(recipe="fp8", calibration=tmp_path / "task/prompts.parquet"),
        f"{MODEL}.use_fused_kernels": strategy == "fsdp",  # verl's fail on FSDP2's untied head
        f"{MODEL}.lora_rank": 8,
        f"{MODEL}.lora.merge": True,
        f"{ACTOR}.optim.lr": 1e-2,
        "trainer.save_freq": 1,
        "trainer.default_local_dir": tmp_path / "checkpoints",
    }
    steps = run_job(tmp_path, overrides, steps=2, strategy=strategy)
    show(f"lora-{strategy}", steps)
    assert max(column(steps, KL)) < 15 * SMALL  # FP8 activations magnify bf16's own mismatch
    first, second = (load_file(weights(tmp_path / "checkpoints", step)) for step in (1, 2))
    assert not [name for name in first if "lora" in name]
    name = "model.layers.0.mlp.down_proj.weight"
    assert not first[name].equal(second[name])


@pytest.mark.slow
def test_a_mixture_of_experts_with_validation_first(tmp_path):
    overrides = {
        **plugin(recipe="int4_w4a16"),
        f"{MODEL}.path": tmp_path / "task/mixture",
        "trainer.val_before_train": True,
        "data.val_max_samples": 8,
    }
    _, *steps = run_job(tmp_path, overrides, steps=2, tp=1)
    show("mixture", steps)
    assert len(steps) == 2
    assert max(column(steps, KL)) < SMALL


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "remedy"),
    [
        ({f"{ROLLOUT}.data_parallel_size": 2}, "data_parallel_size=1"),
        ({f"{MODEL}.lora_rank": 8}, "lora.merge=True"),
    ],
)
def test_what_is_refused_at_the_start(overrides, remedy, tmp_path):
    with pytest.raises(RuntimeError, match=f"UnsupportedError: .*{remedy}"):
        run_job(tmp_path, INT4_DELTAS | overrides, steps=1, tp=1)


@pytest.mark.slow
def test_a_packed_model_path_is_refused(tmp_path):
    task.write(tmp_path / "maker")
    release = makers.release("int4_128", tmp_path / "maker/model", tmp_path / "release")
    with pytest.raises(RuntimeError, match=r"UnsupportedError: .*load_dequantized"):
        run_job(tmp_path / "job", {**plugin(recipe=release), f"{MODEL}.path": release}, steps=1)


@pytest.mark.slow
def test_the_example_with_a_real_model(tmp_path):
    smaller = {
        f"{MODEL}.path": smollm_folder(),
        f"{ACTOR}.optim.lr": 1e-6,
        f"{ROLLOUT}.max_model_len": 128,
        f"{ROLLOUT}.checkpoint_engine.update_weights_bucket_megabytes": 128,
        "data.max_prompt_length": 48,
        "data.train_batch_size": 4,
        f"{ACTOR}.ppo_mini_batch_size": 4,
        "trainer.save_freq": -1,
    }
    arguments = example()
    options = {"steps": 2, "ranks": 1, "tp": 1}
    steps = run_job(tmp_path / "int4", smaller, before=arguments, **options)
    without = [each for each in arguments if "qexport" not in each]
    plain = run_job(tmp_path / "plain", smaller, before=without, **options)
    show("SmolLM2, verl alone", plain)
    show("SmolLM2, int4", steps)
    assert column(steps, "actor/qexport/version") == [1, 2]
    # Some 250 tokens a step make a noisy estimate.
    assert statistics.mean(column(steps, KL)) <= 5 * statistics.mean(column(plain, KL))
