"""Quantization-aware GRPO with Megatron: torchrun --nproc-per-node 2 examples/grpo_megatron.py"""

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer.module import Float16Module
from rl import cli, megatron_model, objective, policy, rollouts
from rl.journal import Journal
from rl.task import Task

import qexport


def main(options) -> None:
    task, model = Task(options), megatron_model.load(options)
    if options.recipe:
        qexport.quantize(model, options.recipe, calibration=task.calibration)
    model, optimizer = distribute(model, options.lr)

    # Every rank makes every qexport call. The engine's names and config follow from the model.
    export = qexport.export_for_rollout(model, keep_attrs=True, layout=options.layout)
    # Megatron holds no tokenizer. `hf_config` brings it, for the checkpoint that people will use.
    final = policy.final_export(model, options, hf_config=options.model)

    with (
        rollouts.engine(export, task, options) as engine,
        Journal(engine, task, options) as journal,
    ):
        for step in range(options.steps):
            batch, rewards = rollouts.collect(engine, task, options, step)
            model.zero_grad_buffer()
            optimizer.zero_grad()
            logprobs = forward_backward(model, batch, objective.advantages(rewards))
            optimizer.step()

            if options.recipe:
                qexport.recalibrate(model)
            report = export.send(engine, delta=options.delta)
            journal.record(step, rewards, report, **rollouts.measures(batch, logprobs))

        journal.finish(final)


def distribute(model, lr: float):
    """Megatron's DDP and distributed optimizer, which keeps fp32 copies of bf16 weights."""
    config = model.config
    config.finalize_model_grads_func = finalize_model_grads
    sharing = {"use_distributed_optimizer": True, "overlap_param_gather": True}
    model = DistributedDataParallel(
        config,
        DistributedDataParallelConfig(
            grad_reduce_in_fp32=True, overlap_grad_reduce=True, **sharing
        ),
        Float16Module(config, model) if config.bf16 else model,
    )
    precision = {"bf16": config.bf16, "params_dtype": config.params_dtype}
    adam = OptimizerConfig(lr=lr, weight_decay=0.0, clip_grad=1.0, **precision, **sharing)
    return model, get_megatron_optimizer(adam, [model])


def forward_backward(model, batch: qexport.Rollouts, advantages: torch.Tensor) -> torch.Tensor:
    """This replica's share through every stage. Every rank gets the whole batch's log-probs."""
    share = len(batch) // parallel_state.get_data_parallel_world_size()
    start = parallel_state.get_data_parallel_rank() * share
    mine = slice(start, start + share)
    inputs, copies = batch[mine].inputs.unique(dim=0, return_inverse=True)
    rows, length = inputs.shape
    positions = torch.arange(length, device=inputs.device)
    future = (positions[None] > positions[:, None]).expand(rows, 1, -1, -1)

    def loss(logits):
        logprobs = batch[mine].score(logits[copies, -batch.width :])
        return objective.loss(logprobs, batch[mine], advantages[mine]), logprobs.detach()

    outputs = get_forward_backward_func()(
        forward_step_func=lambda _, stage: (
            stage(inputs, positions.expand(rows, -1), future),
            loss,
        ),
        data_iterator=None,
        model=[model],
        num_microbatches=1,
        seq_length=length,
        micro_batch_size=rows,
    )
    everyones = torch.zeros_like(batch.logprobs)
    if outputs and parallel_state.get_tensor_model_parallel_rank() == 0:  # the last stage has them
        everyones[mine] = outputs[0]
    dist.all_reduce(everyones)
    return everyones


if __name__ == "__main__":
    parser = cli.parser(__doc__)
    parser.add_argument("--tp", type=cli.at_least(1), default=1, help="tensor-parallel ranks")
    parser.add_argument("--pp", type=cli.at_least(1), default=2, help="pipeline stages")
    cli.run(main, parser, distributed=True)
