"""Quantization-aware GRPO with Megatron: torchrun --nproc-per-node 2 examples/grpo_megatron.py"""

import torch
import torch.distributed as dist
from megatron.core.pipeline_parallel import get_forward_backward_func
from rl import cli, megatron_model, objective, rollouts, task
from rl.journal import Journal
from transformers import AutoTokenizer

import qexport


def main(options) -> None:
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model, hf_config = megatron_model.load(options)
    if options.recipe:
        qexport.quantize(model, options.recipe, calibration=task.CALIBRATION, tokenizer=tokenizer)
    optimizer = objective.optimizer(model, options.lr)

    # Every rank makes every qexport call. `hf_config` gives the engine's names and shapes.
    export = qexport.export_for_rollout(
        model, layout=options.layout, hf_config=hf_config, dtype=options.dtype
    )
    final = qexport.export_for_rollout(
        model, layout=options.packed_layout, hf_config=hf_config, dtype=torch.bfloat16
    )

    with rollouts.engine(export, options) as engine, Journal(engine, tokenizer, options) as journal:
        for step in range(options.steps):
            batch, rewards = rollouts.collect(engine, tokenizer, options, step)
            kl = forward_backward(model, batch, objective.advantages(rewards))
            finish_gradients(model)
            optimizer.step()
            optimizer.zero_grad()

            if options.recipe:
                qexport.recalibrate(model)
            report = export.send(engine, delta=options.delta)
            journal.record(step, rewards, kl, report)

    journal.score(final.save(options.out / "final"))


def forward_backward(model, batch: qexport.Rollouts, advantages: torch.Tensor) -> torch.Tensor:
    """The batch through every stage. Returns the last stage's KL on every rank."""
    inputs, copies = batch.inputs.unique(dim=0, return_inverse=True)
    rows, length = inputs.shape
    positions = torch.arange(length, device=inputs.device)
    future = (positions[None] > positions[:, None]).expand(rows, 1, -1, -1)

    def loss(logits):
        logprobs = batch.score(logits[copies, -batch.width :])
        return objective.loss(logprobs, batch, advantages), {"kl": batch.kl(logprobs)}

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
    kl = outputs[0]["kl"] if outputs else advantages.new_zeros((), dtype=torch.float64)
    dist.broadcast(kl, dist.get_world_size() - 1)
    return kl


def finish_gradients(model) -> None:
    """What Megatron's own optimizer would do: sum the partial gradients, and clip."""
    groups = model.pg_collection
    tied = model.shared_embedding_or_output_weight()
    if model.share_embeddings_and_output_weights and groups.pp.size() > 1 and tied is not None:
        dist.all_reduce(tied.grad, group=groups.embd)
    counted = []
    for name, parameter in model.named_parameters():
        if name.endswith(("q_layernorm.weight", "k_layernorm.weight")):
            dist.all_reduce(parameter.grad, group=groups.tp)
        is_copy = groups.tp.rank() > 0 and "layernorm" in name
        if not is_copy and not getattr(parameter, "shared", False):
            counted.append(parameter.grad)
    squares = torch.nn.utils.get_total_norm(counted).square()
    dist.all_reduce(squares)
    torch.nn.utils.clip_grads_with_norm_(model.parameters(), 1.0, squares.sqrt())


if __name__ == "__main__":
    parser = cli.parser(__doc__)
    parser.add_argument("--tp", type=int, default=1, help="tensor-parallel ranks")
    parser.add_argument("--pp", type=int, default=2, help="pipeline stages")
    cli.run(main, parser, distributed=True)
