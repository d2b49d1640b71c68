"""Drives verl's Megatron engines on two gloo ranks, as its workers do, but without Ray and vLLM.

`python megatron_engines.py DIR` runs each job of DIR/jobs.json, a name with Hydra overrides, and
leaves its `result.pt`, its `log` and its checkpoint in DIR/<name>.
"""

import verl_megatron_cpu  # noqa: F401

# isort: split
import json
import multiprocessing
import os
import sys
import time
from multiprocessing.connection import wait
from pathlib import Path

import task
import torch
import torch.distributed as dist
from hydra import compose, initialize_config_module
from verl.utils import tensordict_utils
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.engine import EngineRegistry

import qexport

RANKS, UPDATES, TIMEOUT = 2, 3, 180
IDS = torch.randint(3, 96, (8, 24), generator=torch.Generator().manual_seed(0))


def build(config, role, kind="language_model"):
    model = omega_conf_to_dataclass(config.actor_rollout_ref.model)
    model.model_type = kind
    settings = omega_conf_to_dataclass(role.megatron)
    settings.use_remove_padding = model.use_remove_padding
    settings.use_fused_kernels = model.use_fused_kernels
    actor = config.actor_rollout_ref.actor
    optimizer, checkpoint = map(omega_conf_to_dataclass, (actor.optim, actor.checkpoint))
    engine = EngineRegistry.new(kind, "megatron", model, settings, optimizer, checkpoint)
    engine.initialize()
    return engine


def batch(ids):
    def nested(rows):
        return torch.nested.as_nested_tensor(list(rows), layout=torch.jagged)

    positions = torch.arange(ids.shape[1]).expand_as(ids)
    tensors = {"input_ids": ids, "position_ids": positions, "loss_mask": torch.ones_like(ids)}
    settings = {"temperature": 1.0, "use_dynamic_bsz": False, "micro_batch_size_per_gpu": 2}
    return tensordict_utils.get_tensordict({k: nested(v) for k, v in tensors.items()}, settings)


def forward(engine, output="log_probs"):
    """What Megatron's own pass gives for each token but the last."""
    with engine.eval_mode():
        outputs = engine.infer_batch(batch(IDS))
    found = [None]
    if outputs:
        found = [torch.stack(outputs["model_output"][output].unbind())[:, :-1].float()]
    dist.broadcast_object_list(found, src=RANKS - 1)  # the last stage
    return found[0]


def train(engine):
    def loss(model_output, **_):
        return -model_output["log_probs"].values().mean(), {}

    share = IDS.chunk(engine.get_data_parallel_size())[engine.get_data_parallel_rank()]
    with engine.train_mode():
        engine.train_batch(batch(share), loss)


def update(actor, rollout):
    """The rollout's log-probs after an update, and whether that began with the weights freed."""
    freed = not any(each.untyped_storage().nbytes() for each in actor.module[0].parameters())
    actor.send(rollout)
    if actor.is_param_offload_enabled:
        actor.to("cpu", model=True, optimizer=False, grad=False)
    if rollout is None:
        return {}
    with torch.no_grad():
        log_probs = rollout.model(IDS).logits[:, :-1].float().log_softmax(-1)
    return {"served": log_probs.gather(-1, IDS[:, 1:, None])[..., 0], "freed": freed}


def run(config, folder):
    """Updates with a step between them, and a checkpoint after the second."""
    result, roles = {"ids": IDS, "updates": []}, config.actor_rollout_ref
    if roles.actor.use_kl_loss:
        result["reference"] = forward(build(config, roles.ref))
    actor = build(config, roles.actor)
    if config.critic.enable:
        critic = build(config, roles.actor, "value_model")
        result["critic_modules"] = [name for name, _ in critic.module[0].named_modules()]
        result["values"] = forward(critic, "values")
    with actor.eval_mode():
        start = actor.export.save(folder / "start")
    rollout = qexport.LocalEngine(start) if dist.get_rank() == 0 else None
    if config.trainer.resume_from_path:
        actor.load_checkpoint(config.trainer.resume_from_path)
    for step in range(UPDATES):
        if step:
            train(actor)
        served = update(actor, rollout)
        if step == 1:
            actor.save_checkpoint(str(folder / "checkpoint"))
        result["updates"].append({**served, "trained": forward(actor)})
    return result


def rank_main(rank, config, folder):
    with (folder / "log").open("a") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANKS))
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    try:
        result = run(config, folder)
    except qexport.QExportError as error:
        result = {"error": f"{type(error).__name__}: {error}"}
    if rank == 0:
        torch.save(result, folder / "result.pt")
    dist.barrier()


def main(root):
    task.write(root / "task")
    fork = multiprocessing.get_context("fork")
    for name, overrides in json.loads((root / "jobs.json").read_text()).items():
        with initialize_config_module("verl.trainer.config", version_base=None):
            config = compose("ppo_trainer", overrides)
        (root / name).mkdir()
        print(time.strftime("%X"), name, flush=True)
        ranks = [
            fork.Process(target=rank_main, args=(rank, config, root / name))
            for rank in range(RANKS)
        ]
        for each in ranks:
            each.start()
        wait([each.sentinel for each in ranks], timeout=TIMEOUT)
        for each in ranks:
            each.join(5)
            each.kill()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
