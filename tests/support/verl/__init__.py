"""Runs verl's own `main_ppo` on the CPU: GRPO on a tiny Llama, with Ray, gloo and real vLLM."""

import json
import os
import subprocess
from pathlib import Path

import torch

from tests.support.engines.processes import INSTALLED

HERE = Path(__file__).parent
VERL = INSTALLED / "verl"
TIMEOUT = 900
MODEL, ACTOR, REF, ROLLOUT = (
    f"actor_rollout_ref.{part}" for part in ("model", "actor", "ref", "rollout")
)
MEGATRON = f"{ACTOR}.megatron"
_MEGATRON = {
    "model_engine": "megatron",
    f"{MEGATRON}.override_transformer_config.attention_backend": "unfused",
    **{
        f"+{MEGATRON}.override_transformer_config.{kernel}_fusion": False
        for kernel in ("gradient_accumulation", "masked_softmax", "apply_rope", "moe_permute")
    },
}


def _fsdp(strategy):
    return {
        f"{ACTOR}.strategy": strategy,
        f"{ACTOR}.fsdp_config.use_torch_compile": False,
        f"{REF}.strategy": strategy,
    }


def plugin(**settings):
    """The overrides that switch qexport on."""
    given = {f"+{MODEL}.override_config.qexport_{name}": it for name, it in settings.items()}
    return {f"{MODEL}.external_lib": "qexport.integrations.verl", **given}


def run_job(folder, overrides, *, steps, ranks=2, tp=2, strategy="fsdp2", before=()):
    """verl's metrics for each step. What a CPU needs overrides the arguments `before`."""
    task = folder / "task"
    settings = {
        "algorithm.adv_estimator": "grpo",
        "data.train_files": task / "prompts.parquet",
        "data.val_files": task / "prompts.parquet",
        "data.train_batch_size": 8,
        "data.max_prompt_length": 32,
        "data.max_response_length": 16,
        "data.dataloader_num_workers": 0,
        "data.filter_overlong_prompts": False,
        "reward.custom_reward_function.path": HERE / "task.py",
        "reward.num_workers": 1,
        f"{MODEL}.path": task / "model",
        f"{MODEL}.use_remove_padding": strategy == "megatron",
        f"+{MODEL}.override_config.attn_implementation": "sdpa",
        **(_MEGATRON if strategy == "megatron" else _fsdp(strategy)),
        f"{ACTOR}.optim.lr": 3e-4,
        f"{ACTOR}.ppo_mini_batch_size": 8,
        f"{ACTOR}.ppo_micro_batch_size_per_gpu": 16,
        f"{ACTOR}.use_torch_compile": False,
        f"{REF}.log_prob_micro_batch_size_per_gpu": 16,
        f"{ROLLOUT}.name": "vllm",
        f"{ROLLOUT}.n": 4,
        f"{ROLLOUT}.tensor_model_parallel_size": tp,
        f"{ROLLOUT}.log_prob_micro_batch_size_per_gpu": 16,
        f"{ROLLOUT}.agent.num_workers": 1,
        f"{ROLLOUT}.enforce_eager": True,
        f"+{ROLLOUT}.enable_sleep_mode": False,
        f"{ROLLOUT}.max_num_seqs": 32,
        f"{ROLLOUT}.max_num_batched_tokens": 256,
        f"{ROLLOUT}.gpu_memory_utilization": 0.02,
        f"+{ROLLOUT}.engine_kwargs.vllm.kv_cache_memory_bytes": 32 << 20,
        f"{ROLLOUT}.checkpoint_engine.update_weights_bucket_megabytes": 8,
        "transfer_queue.backend.SimpleStorage.num_data_storage_units": 1,
        "trainer.device": "cpu",
        "trainer.nnodes": 1,
        "trainer.n_gpus_per_node": ranks,
        "+ray_kwargs.ray_init.num_gpus": ranks,
        "trainer.total_training_steps": steps,
        "trainer.val_before_train": False,
        "trainer.logger": "[console,file]",
        "trainer.resume_mode": "disable",
        **overrides,
    }
    arguments = (f"{key}={it}" for key, it in settings.items())
    _run([HERE / "run", VERL, folder, *before, *arguments], folder)
    return [json.loads(line)["data"] for line in (folder / "metrics.jsonl").open()]


def run_megatron_engines(folder, jobs):
    """Runs megatron_engines.py. Each job is a name with its overrides."""
    common = {
        **_MEGATRON,
        f"{MODEL}.path": folder / "task/model",
        f"{ACTOR}.optim.lr": 3e-4,
        f"{ACTOR}.optim.total_training_steps": 8,
    }
    arguments = {
        name: [f"{key}={it}" for key, it in (common | overrides).items()]
        for name, overrides in jobs.items()
    }
    (folder / "jobs.json").write_text(json.dumps(arguments))
    environment = {
        "PYTHONPATH": f"{HERE.parents[2]}:{VERL / 'megatron'}",
        "VERL_USE_EXTERNAL_MODULES": "verl_cpu",
        "VERL_PLATFORM": "cpu",
        "VERL_ENGINE_DEVICE": "cuda",
        "GLOO_SOCKET_IFNAME": "lo",
        "HF_HUB_OFFLINE": "1",
        "NUMBA_CACHE_DIR": str(VERL / "cache/numba"),
    }
    command = [VERL / "bin/python", "-W", "ignore", HERE / "megatron_engines.py", folder]
    _run(command, folder, env=os.environ | environment)


def megatron_result(folder):
    """What the job in that folder left."""
    if not (folder / "result.pt").is_file():
        raise _failure(folder / "log")
    return torch.load(folder / "result.pt")


def _run(command, folder, **options):
    folder.mkdir(exist_ok=True)
    with (folder / "log").open("w") as output:
        ended = subprocess.run(command, stdout=output, stderr=output, timeout=TIMEOUT, **options)
    if ended.returncode:
        raise _failure(folder / "log")


def _failure(log):
    return RuntimeError(f"The job failed. {log} ends:\n{log.read_text()[-12000:]}")
