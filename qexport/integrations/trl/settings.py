# ruff: noqa: SLF001  (TRL tokenizes prompts in a private method)
"""What a `GRPOTrainer` asks of its rollouts, and what of that an engine cannot do."""

import dataclasses
import itertools
import logging
from typing import Any

from packaging.version import Version

from qexport.engines.distribution import Sampling
from qexport.errors import UnsupportedError
from qexport.sources import quantizers

log = logging.getLogger(__name__)

OLDEST = Version("0.29.1")
"""Before it, TRL ignores a `rollout_func` unless it runs vLLM itself."""

OLDEST_FOR_TOOLS = Version("1.17.1")

_SAMPLING = [field.name for field in dataclasses.fields(Sampling)]
_VLLM_SPELLINGS = {"max_new_tokens": "max_tokens", "eos_token_id": "stop_token_ids"}
_WITHOUT_EFFECT = {"pad_token_id", "bos_token_id", "use_cache", "cache_implementation"}


def require_release(oldest: Version, what: str) -> None:
    import trl

    if Version(trl.__version__).release < oldest.release:
        raise UnsupportedError(
            f"{what} needs TRL {oldest} or later, and this is {trl.__version__}. Upgrade TRL."
        )


def check(trainer: Any) -> None:
    if trainer.args.use_vllm:
        raise UnsupportedError(
            "GRPOConfig has use_vllm=True, with which TRL sends vLLM the unquantized weights. Leave"
            ' it at False, and give EngineRollouts qexport.connect("vllm", url). The'
            " vllm_importance_sampling settings apply all the same."
        )
    if getattr(trainer.args, "vllm_structured_outputs_regex", None):
        raise UnsupportedError(
            "GRPOConfig has vllm_structured_outputs_regex, and EngineRollouts samples without a"
            " grammar. Leave it at None."
        )
    if trainer.tools:
        require_release(OLDEST_FOR_TOOLS, "EngineRollouts with tools")
    head = getattr(trainer.model.get_output_embeddings(), "weight_quantizer", None)
    if head is not None and quantizers.changes_values(head):
        raise UnsupportedError(
            "TRL multiplies by the LM head's weight without its quantizer, so it would train"
            " another head than the engine serves. Leave the head unquantized."
        )
    sample_options(trainer)


def drop_unusable_correction(trainer: Any) -> None:
    """TRL's default mode is by sequence, which it refuses beside VESPO only under `use_vllm`."""
    token_level = trainer.vllm_importance_sampling_mode.startswith("token")
    if trainer.loss_type == "vespo" and corrects(trainer) and not token_level:
        trainer.vllm_importance_sampling_correction = False
        log.warning(
            "The importance-sampling correction is off, since TRL's VESPO loss corrects by token."
            " For it, set vllm_importance_sampling_mode to 'token_truncate' or 'token_mask'."
        )


def advise_correction(trainer: Any) -> None:
    if not corrects(trainer):
        log.warning(
            "The rollouts are quantized and the trainer is not, so they are off-policy. Set"
            " vllm_importance_sampling_correction=True and"
            " vllm_importance_sampling_mode='token_truncate'."
        )


def corrects(trainer: Any) -> bool:
    return bool(trainer.vllm_importance_sampling_correction)


def sample_options(trainer: Any) -> dict[str, Any]:
    """For `qexport.sample`. As in TRL, `generation_kwargs` override the other settings."""
    args = trainer.args
    options = {name: getattr(args, name) for name in _SAMPLING}
    options["max_tokens"] = args.max_completion_length
    options["stop_token_ids"] = trainer.generation_config.eos_token_id
    for key, value in (args.generation_kwargs or {}).items():
        if (name := _VLLM_SPELLINGS.get(key, key)) in options:
            options[name] = value
        elif key not in _WITHOUT_EFFECT and (key, value) != ("do_sample", True):
            raise UnsupportedError(
                f"GRPOConfig's generation_kwargs has {key}={value!r:.100}, which EngineRollouts"
                f" cannot ask of an engine. It takes {', '.join([*_SAMPLING, *_VLLM_SPELLINGS])}."
            )
    if options["max_tokens"] is None:
        raise UnsupportedError("EngineRollouts needs GRPOConfig's max_completion_length.")
    if options["top_k"] == -1:  # vLLM's word for all
        options["top_k"] = 0
    if isinstance(options["stop_token_ids"], int):
        options["stop_token_ids"] = [options["stop_token_ids"]]
    return {name: value for name, value in options.items() if value is not None}


def tokenize(prompts: list[Any], trainer: Any) -> list[list[int]]:
    if not isinstance(prompts[0], str):
        for message in itertools.chain.from_iterable(prompts):
            content = message.get("content") or ""
            if not isinstance(content, str) and any(part["type"] != "text" for part in content):
                raise no_images()
    return [list(row) for row in trainer._tokenize_prompts(prompts)[0]]


def no_images() -> UnsupportedError:
    return UnsupportedError("EngineRollouts takes prompts and tool results of text only.")
