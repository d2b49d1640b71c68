"""A small job for TRL's `GRPOTrainer`."""

import torch
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast
from trl import GRPOConfig, GRPOTrainer

import qexport
from qexport.integrations.trl import EngineRollouts
from tests.support.exports import calibrate
from tests.support.models import VOCABULARY, tiny

PROMPTS = [" ".join(map(str, range(10 + index, 12 + index + index % 3))) for index in range(32)]
GAP, RATIO = "sampling/sampling_logp_difference/max", "sampling/importance_sampling_ratio/mean"


def tokenizer():
    """The token for a number is that number."""
    words = Tokenizer(models.WordLevel({str(n): n for n in range(VOCABULARY)}, unk_token="0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = (
        "{% for m in messages %}3 {{ m.content }} {% endfor %}{{ '4' if add_generation_prompt }}"
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="0", eos_token="2", chat_template=template
    )


def small_numbers(completion_ids, **_):
    return [sum(token < VOCABULARY // 4 for token in ids) / len(ids) for ids in completion_ids]


def from_folder(folder, recipe, family="llama", dtype=torch.float32, **changes):
    """TRL loads the reference from where the policy came from."""
    tiny(family, dtype, **changes).save_pretrained(folder / "base")
    model = AutoModelForCausalLM.from_pretrained(folder / "base")
    return qexport.quantize(model, recipe, calibration=calibrate)


def make_config(folder, **changes):
    settings = {
        "max_steps": 2,
        "num_generations": 8,
        "per_device_train_batch_size": 32,
        "max_completion_length": 3,
        "learning_rate": 2e-3,
        "lr_scheduler_type": "constant",
        "logging_steps": 1,
        "bf16": False,
        "use_cpu": True,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    return GRPOConfig(output_dir=folder / "trl", **settings | changes)


def make_trainer(
    folder,
    model,
    prompts=PROMPTS,
    layout="compressed-tensors",
    trainer_options=None,
    config=None,
    kind=GRPOTrainer,
    export_options=None,
    **changes,
):
    config = config or make_config(folder, **changes)
    export = qexport.export_for_rollout(model, **{"layout": layout, **(export_options or {})})
    start = export.save(folder / "start")
    engine = qexport.LocalEngine(start) if config.process_index == 0 else None
    data = Dataset.from_dict({"prompt": prompts})
    rollouts = EngineRollouts(export, engine)
    options = {"processing_class": tokenizer(), "rollout_func": rollouts, **(trainer_options or {})}
    return kind(model, small_numbers, config, data, **options), engine


def logged(trainer, key):
    return [row[key] for row in trainer.state.log_history if key in row]
