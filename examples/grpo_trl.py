"""Quantized GRPO with TRL's own trainer: python examples/grpo_trl.py"""

import torch
from datasets import Dataset
from rl import cli, policy, rollouts
from rl.journal import Journal
from rl.task import Task
from trl import GRPOConfig, GRPOTrainer

import qexport
from qexport.integrations.trl import EngineRollouts


def main(options) -> None:
    config = GRPOConfig(
        output_dir=options.out / "trl",
        max_steps=options.steps,
        num_generations=options.samples,
        per_device_train_batch_size=options.prompts * options.samples,
        max_completion_length=options.max_tokens,
        chat_template_kwargs=options.template_options,
        learning_rate=options.lr,
        lr_scheduler_type="constant",
        vllm_importance_sampling_mode="token_truncate",
        seed=options.seed,
        bf16=options.dtype == torch.bfloat16,
        use_cpu=options.device.type == "cpu",
        gradient_checkpointing=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    task, model = Task(options), policy.pretrained(options.model, torch.float32).to(options.device)
    recipe = {"recipe": options.recipe, "calibration": task.calibration}
    qat = options.recipe and not options.rollouts_only
    if qat:
        qexport.quantize(model, **recipe)
    arguments = {"tokenizer": task.tokenizer} | recipe if options.rollouts_only else {}
    export = qexport.export_for_rollout(
        model, layout=options.layout, dtype=options.dtype, **arguments
    )
    final = policy.final_export(model, options, **arguments)

    with (
        rollouts.engine(export, task, options) as engine,
        Journal(engine, task, options) as journal,
    ):
        from_engine = EngineRollouts(export, engine, delta=options.delta)

        def reward(completion_ids, index, trainer_state, **_):
            # TRL passes on no finish reasons, and a model's stop token need not be a special one.
            special, most = task.tokenizer.all_special_ids, options.max_tokens
            rewards = [
                task.reward(task.train[row], ids, len(ids) < most or ids[-1] in special)
                for row, ids in zip(index, completion_ids, strict=True)
            ]
            step = trainer_state.global_step
            journal.record(step, torch.tensor(rewards), from_engine.report, from_engine.kl)
            return rewards

        rows = [{"prompt": it.prompt, "index": index} for index, it in enumerate(task.train)]
        trainer = GRPOTrainer(
            model,
            reward,
            config,
            Dataset.from_list(rows),
            processing_class=task.tokenizer,
            rollout_func=from_engine,
        )
        trainer.train()

        if qat:
            qexport.recalibrate(model)
        export.send(engine, delta=options.delta)  # TRL asks for no rollouts after its last step
        journal.finish(final)


if __name__ == "__main__":
    parser = cli.parser(__doc__)
    parser.add_argument(
        "--rollouts-only", action="store_true", help="leave the trainer unquantized"
    )
    cli.run(main, parser)
