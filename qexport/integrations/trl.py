"""Rollouts for TRL's `GRPOTrainer`, from an engine that an export keeps up to date."""

import itertools
import random
from typing import Any

import torch
import torch.distributed as dist

from qexport.errors import InputError, QExportError, UnsupportedError
from qexport.export import Export
from qexport.mismatch.rollouts import Completion, Rollouts
from qexport.mismatch.sampling import sample
from qexport.sources import quantizers
from qexport.training.guards import evaluating
from qexport.training.quantize import recalibrate
from qexport.transfer.sender import Report

# The values of `GRPOConfig` under which TRL scores the distribution that the engine samples.
_SETTINGS: dict[str, tuple[Any, ...]] = {
    "use_vllm": (False,),
    "temperature": (1,),
    "top_p": (1,),
    "top_k": (0, None),
    "min_p": (None, 0),
    "repetition_penalty": (1,),
    "generation_kwargs": (None, {}),
}


class EngineRollouts:
    """A `rollout_func`. If the trainer has stepped it sends the export, and then it samples.

    It adds `qexport/mismatch_kl`, `/sync_seconds`, `/bytes_sent` and `/clipped` to TRL's logs.

    Args:
        export: Of the model that the trainer gets. With several processes, make it after
            `GRPOConfig`, which starts their group.
        engine: A `LocalEngine`, or a connection to vLLM or SGLang servers. `None` on every process
            but the main one.
        refresh_ranges: Call `recalibrate` before each send.
        measure_kl: Score the rollouts with the trainer, which costs one more forward pass.
        send_options: For `Export.send`.

    Attributes:
        report: Of the last send.
        kl: Of this process's last rollouts.
    """

    def __init__(
        self,
        export: Export,
        engine: Any,
        *,
        refresh_ranges: bool = True,
        measure_kl: bool = True,
        **send_options: Any,
    ) -> None:
        if not isinstance(export, Export):
            raise InputError(f"export must come from export_for_rollout, not be {export!r:.100}.")
        self.report: Report | None = None
        self.kl: float | None = None
        self._export, self._engine, self._send_options = export, engine, send_options
        self._refresh_ranges, self._measure_kl = refresh_ranges, measure_kl
        self._step: int | None = None
        self._calls = 0

    def __call__(self, prompts: list[Any], trainer: Any) -> dict[str, list[Any]]:
        """One completion for each prompt, since TRL has repeated them already."""
        if trainer.state.global_step != self._step:
            _check(trainer)
            self._send(trainer)
            self._step, self._calls = trainer.state.global_step, 0
        self._calls += 1
        ids = _tokenize(prompts, trainer)
        completions = self._complete_for_all(ids, trainer)
        if self._measure_kl:
            self.kl = _kl(Rollouts.of(ids, completions), trainer)
            trainer._log_metric("qexport/mismatch_kl", self.kl)
        return {
            "prompt_ids": ids,
            "completion_ids": [each.tokens for each in completions],
            "logprobs": [each.logprobs for each in completions],
        }

    def _send(self, trainer: Any) -> None:
        if self._refresh_ranges and self._export.plan.schemes:
            recalibrate(trainer.model)
        self.report = self._export.send(self._engine, **self._send_options)
        trainer._log_metric("qexport/sync_seconds", self.report.seconds)
        trainer._log_metric("qexport/bytes_sent", self.report.bytes_sent)
        trainer._log_metric("qexport/clipped", self.report.clipped)

    def _complete_for_all(self, ids: list[list[int]], trainer: Any) -> list[Completion]:
        """The main process samples for every process, and all share its errors."""
        processes = trainer.accelerator
        if processes.num_processes == 1:
            return self._complete(ids, trainer)
        asked: list[Any] = [None] * processes.num_processes
        dist.all_gather_object(asked, ids)
        answer: list[Any] = [None]
        if processes.is_main_process:
            try:
                answer = [self._complete([row for rows in asked for row in rows], trainer)]
            except QExportError as error:
                answer = [error]
        dist.broadcast_object_list(answer)
        if isinstance(answer[0], QExportError):
            raise answer[0]
        first = sum(map(len, asked[: processes.process_index]))
        return list(answer[0][first : first + len(ids)])

    def _complete(self, ids: list[list[int]], trainer: Any) -> list[Completion]:
        runs = {len(list(run)) for _, run in itertools.groupby(ids)}
        samples = runs.pop() if len(runs) == 1 else 1
        rollouts = sample(
            self._engine,
            ids[::samples],
            max_tokens=trainer.args.max_completion_length,
            samples=samples,
            seed=random.Random(f"{trainer.args.seed}/{self._step}/{self._calls}").getrandbits(31),
        )
        return rollouts.rows()


def _check(trainer: Any) -> None:
    for name, allowed in _SETTINGS.items():
        if (value := getattr(trainer.args, name)) not in allowed:
            raise UnsupportedError(
                f"GRPOConfig has {name}={value!r}, and EngineRollouts samples from its own engine's"
                f" unaltered distribution. Leave it at {allowed[0]!r}."
            )
    if trainer.args.max_completion_length is None:
        raise UnsupportedError("EngineRollouts needs GRPOConfig's max_completion_length.")
    if trainer.tools:
        raise UnsupportedError("EngineRollouts samples single turns, so it takes no tools.")
    head = getattr(trainer.model.get_output_embeddings(), "weight_quantizer", None)
    if head is not None and quantizers.changes_values(head):
        raise UnsupportedError(
            "TRL multiplies by the LM head's weight without its quantizer, so it would train"
            " another head than the engine serves. Leave the head unquantized."
        )


def _tokenize(prompts: list[Any], trainer: Any) -> list[list[int]]:
    tokenizer = trainer.processing_class
    if isinstance(prompts[0], str):
        return list(tokenizer(text=prompts)["input_ids"])
    for message in itertools.chain.from_iterable(prompts):
        content = message.get("content") or ""
        if not isinstance(content, str) and any(part["type"] != "text" for part in content):
            raise UnsupportedError("EngineRollouts takes prompts of text only.")
    encoded = tokenizer.apply_chat_template(
        prompts,
        chat_template=trainer.chat_template,
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        **trainer.chat_template_kwargs,
    )
    return list(encoded["input_ids"])


def _kl(rollouts: Rollouts, trainer: Any) -> float:
    rollouts, size = rollouts.to(trainer.accelerator.device), trainer.args.train_batch_size
    scores = []
    with evaluating(trainer.model), trainer.accelerator.autocast():
        for start in range(0, len(rollouts), size):
            some = rollouts[start : start + size]
            output = trainer.model(some.inputs, logits_to_keep=some.width, use_cache=False)
            scores.append(some.score(output.logits))
    return float(rollouts.kl(torch.cat(scores)))
