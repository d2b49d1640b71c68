"""Quantization-aware GRPO with TRL's own trainer: python examples/grpo_trl.py"""

import torch
from datasets import Dataset
from rl import cli, rollouts, task
from rl.journal import Journal
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import GRPOConfig, GRPOTrainer

import qexport
from qexport.integrations.trl import EngineRollouts


def main(options) -> None:
    config = GRPOConfig(
        output_dir=options.out / "trl",
        max_steps=options.steps,
        num_generations=options.samples,
        per_device_train_batch_size=options.prompts * options.samples,
        max_completion_length=task.MAX_TOKENS,
        learning_rate=options.lr,
        lr_scheduler_type="constant",
        seed=options.seed,
        bf16=options.dtype == torch.bfloat16,
        use_cpu=options.device.type == "cpu",
        gradient_checkpointing=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    model.to(options.device)
    if options.recipe:
        qexport.quantize(model, options.recipe, calibration=task.CALIBRATION, tokenizer=tokenizer)
    export = qexport.export_for_rollout(model, layout=options.layout, dtype=options.dtype)
    final = qexport.export_for_rollout(model, layout=options.packed_layout, dtype=torch.bfloat16)

    with rollouts.engine(export, options) as engine, Journal(engine, tokenizer, options) as journal:
        from_engine = EngineRollouts(export, engine, delta=options.delta)

        def reward(completions, answer, trainer_state, **_):
            rewards = list(map(task.reward, completions, answer))
            step = trainer_state.global_step
            journal.record(step, torch.tensor(rewards), from_engine.kl, from_engine.report)
            return rewards

        trainer = GRPOTrainer(
            model,
            reward,
            config,
            Dataset.from_list([problem._asdict() for problem in task.TRAIN]),
            processing_class=tokenizer,
            rollout_func=from_engine,
        )
        trainer.train()

    if options.recipe:
        qexport.recalibrate(model)
    journal.score(final.save(options.out / "final"))


if __name__ == "__main__":
    cli.run(main, cli.parser(__doc__))
