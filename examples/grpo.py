"""GRPO with quantized rollouts: python examples/grpo.py, or under torchrun for FSDP2"""

import torch
from rl import cli, objective, policy, rollouts
from rl.checkpoints import Checkpoints
from rl.journal import Journal
from rl.task import Task

import qexport


def main(options) -> None:
    task, model = Task(options), policy.load(options)
    recipe = {"recipe": options.recipe, "calibration": task.calibration}
    qat = options.recipe and not options.rollouts_only
    if qat:
        qexport.quantize(model, **recipe)
    optimizer = objective.optimizer(model, options.lr)

    # Both are views of the live model. With `recipe=`, they quantize its weights on their way out.
    arguments = {"tokenizer": task.tokenizer} | recipe if options.rollouts_only else {}
    export = qexport.export_for_rollout(
        model, layout=options.layout, dtype=options.dtype, **arguments
    )
    final = policy.final_export(model, options, **arguments)

    checkpoints = Checkpoints(model, optimizer, task, options)
    first_step = checkpoints.restore()
    with (
        rollouts.engine(export, task, options) as engine,
        Journal(engine, task, options, first_step) as journal,
    ):
        for step in range(first_step, options.steps):
            batch, rewards = rollouts.collect(engine, task, options, step)
            logprobs = objective.backward(model, batch, objective.advantages(rewards), options)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()

            if qat:
                qexport.recalibrate(model)  # so that weights that grew are not clipped
            report = export.send(engine, delta=options.delta)
            journal.record(step, rewards, report, **rollouts.measures(batch, logprobs))
            checkpoints.save_if_due(step + 1)

        journal.finish(final)


if __name__ == "__main__":
    cli.run(main, cli.with_trainer_options(cli.parser(__doc__)))
