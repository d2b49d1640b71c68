"""Quantization-aware GRPO in one process: python examples/grpo.py"""

import contextlib

import torch
from rl import cli, objective, rollouts, task
from rl.journal import Journal
from transformers import AutoModelForCausalLM, AutoTokenizer

import qexport


def main(options) -> None:
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    model.to(options.device)
    if options.recipe:
        qexport.quantize(model, options.recipe, calibration=task.CALIBRATION, tokenizer=tokenizer)
    optimizer = objective.optimizer(model, options.lr)
    autocast = torch.autocast(options.device.type, torch.bfloat16, options.dtype == torch.bfloat16)

    # Both are views of the live model. Planning the second now refuses early what cannot be packed.
    export = qexport.export_for_rollout(model, layout=options.layout, dtype=options.dtype)
    final = qexport.export_for_rollout(model, layout=options.packed_layout, dtype=torch.bfloat16)

    with rollouts.engine(export, options) as engine, Journal(engine, tokenizer, options) as journal:
        for step in range(options.steps):
            batch, rewards = rollouts.collect(engine, tokenizer, options, step)
            with autocast, unquantized(model, options.full_precision_trainer):
                logprobs = objective.logprobs(model, batch)
            objective.loss(logprobs, batch, objective.advantages(rewards)).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()

            if options.recipe:
                qexport.recalibrate(model)  # so that weights that grew are not clipped
            report = export.send(engine, delta=options.delta)
            journal.record(step, rewards, batch.kl(logprobs), report, rollouts.gap(batch, logprobs))

    journal.score(final.save(options.out / "final"))


@contextlib.contextmanager
def unquantized(model, wanted: bool):
    """For comparison only: the trainer ignores the quantization that the engine applies."""
    from modelopt.torch.quantization.nn import TensorQuantizer

    with contextlib.ExitStack() as undo:
        for module in model.modules() if wanted else ():
            if isinstance(module, TensorQuantizer) and module.is_enabled:
                module.disable()
                undo.callback(module.enable)
        yield


if __name__ == "__main__":
    parser = cli.parser(__doc__)
    parser.add_argument(
        "--full-precision-trainer", action="store_true", help="quantize only the engine's weights"
    )
    cli.run(main, parser)
