"""Quantization-aware GRPO with FSDP2: torchrun --nproc-per-node 2 examples/grpo_fsdp.py"""

import torch
import torch.distributed as dist
from rl import cli, objective, rollouts, task
from rl.journal import Journal
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer

import qexport


def main(options) -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    if options.prompts * options.samples % ranks:
        raise qexport.InputError(f"--prompts times --samples must divide among {ranks} ranks.")

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    precision = MixedPrecisionPolicy(param_dtype=options.dtype, reduce_dtype=torch.float32)
    for module in (*model.model.layers, model):
        fully_shard(module, mp_policy=precision)  # it moves each shard to its device
    if options.recipe:
        qexport.quantize(model, options.recipe, calibration=task.CALIBRATION, tokenizer=tokenizer)
    optimizer = objective.optimizer(model, options.lr)

    # Every rank makes every qexport call. Each encodes its own shards, and packed bytes travel.
    export = qexport.export_for_rollout(model, layout=options.layout)
    final = qexport.export_for_rollout(model, layout=options.packed_layout, dtype=torch.bfloat16)

    with rollouts.engine(export, options) as engine, Journal(engine, tokenizer, options) as journal:
        for step in range(options.steps):
            batch, rewards = rollouts.collect(engine, tokenizer, options, step)
            share = len(batch) // ranks
            mine = slice(rank * share, (rank + 1) * share)
            logprobs = objective.logprobs(model, batch[mine])
            objective.loss(logprobs, batch[mine], objective.advantages(rewards)[mine]).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()

            if options.recipe:
                qexport.recalibrate(model)
            report = export.send(engine, delta=options.delta)
            everyones = torch.empty_like(batch.logprobs)
            dist.all_gather_into_tensor(everyones, logprobs.detach())
            gap = rollouts.gap(batch, everyones)
            journal.record(step, rewards, batch.kl(everyones), report, gap)

    journal.score(final.save(options.out / "final"))


if __name__ == "__main__":
    cli.run(main, cli.parser(__doc__), distributed=True)
