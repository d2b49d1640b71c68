# ruff: noqa: SLF001  (TRL's trainer keeps its step and its metrics private)
"""Rollouts for TRL's `GRPOTrainer`, from an engine that an export keeps up to date."""

import dataclasses
import itertools
import logging
import random
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from qexport.compat import fsdp1_hooks
from qexport.engines.distribution import Sampling
from qexport.engines.sampling import Completion
from qexport.errors import InputError, QExportError
from qexport.export.export import Export
from qexport.integrations.trl import models, settings
from qexport.integrations.trl.checkpoints import enable_checkpointing
from qexport.layouts import FOLDED
from qexport.mismatch.rollouts import Rollouts
from qexport.mismatch.sampling import sample
from qexport.training.guards import evaluating
from qexport.training.quantize import recalibrate
from qexport.wire.sender import Report

log = logging.getLogger(__name__)


class EngineRollouts:
    """A `rollout_func`. If the trainer has stepped it sends the export, and then it samples.

    It adds `qexport/mismatch_kl`, `/sync_seconds`, `/bytes_sent` and `/clipped` to TRL's logs, and
    calls `enable_checkpointing`.

    Args:
        export: Of the model that the trainer gets. With several processes, make it after
            `GRPOConfig`, which starts their group. With `recipe=`, only the rollouts are quantized.
        engine: A `LocalEngine`, or a connection to vLLM or SGLang servers. `None` on every process
            but the main one.
        refresh_ranges: Call `recalibrate` on a quantized trainer before each send.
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
        settings.require_release(settings.OLDEST, "EngineRollouts")
        enable_checkpointing()
        self.report: Report | None = None
        self.kl: float | None = None
        self._export, self._engine, self._send_options = export, engine, send_options
        self._refresh_ranges, self._measure_kl = refresh_ranges, measure_kl
        # Now, since a packed export has no plan between the trainer's adding LoRA and `_attach`.
        plan = export.plan
        self._holds_added_lora = plan.layout == FOLDED and not plan.activations
        self._is_quantized, self._trains_quantized = bool(plan.schemes or plan.activations), False
        self._step: int | None = None
        self._calls = 0
        self._warned = False

    def __call__(self, prompts: list[Any], trainer: Any) -> dict[str, list[Any]]:
        """One completion for each prompt, since TRL has repeated them already."""
        if getattr(getattr(trainer, "vllm_generation", None), "rollouts", None) is not self:
            self._attach(trainer)
        self._update(trainer)
        ids = settings.tokenize(prompts, trainer)
        completions, kl = self._complete(ids, trainer, self._measure_kl)
        if kl is not None:
            self.kl = float(kl)
            _log(trainer, mismatch_kl=float(trainer.accelerator.gather(kl[None].float()).mean()))
        return {
            "prompt_ids": ids,
            "completion_ids": [each.tokens for each in completions],
            "logprobs": [each.logprobs for each in completions],
        }

    def _attach(self, trainer: Any) -> None:
        """TRL calls nothing of a `rollout_func` before the first rollout."""
        settings.check(trainer)
        settings.drop_unusable_correction(trainer)
        self._trains_quantized = models.is_quantized(trainer.model)
        if self._is_quantized and not self._trains_quantized:
            settings.advise_correction(trainer)
        if not self._holds_added_lora:
            models.quantize_adapters(trainer.model)
        if trainer.args.cast_lm_head_to_fp32:
            models.round_head_on_export(trainer.model)
        if (reference := models.reference_of(trainer)) is not None:
            models.quantize_reference(reference, trainer.model, trainer.state.global_step > 0)
            fsdp1_hooks.install(reference)
        fsdp1_hooks.install(trainer.model)
        models.gather_head_for_backward(trainer.model)
        self._step = None
        # Its importance-sampling correction and its tool loop go by these.
        trainer.vllm_generation, trainer._last_loaded_step = _Generation(self, trainer), -1
        trainer.use_vllm, trainer.vllm_mode = True, "server"

    def _update(self, trainer: Any) -> None:
        if trainer.state.global_step == self._step:
            return
        if self._refresh_ranges and self._trains_quantized and self._export.plan.schemes:
            recalibrate(trainer.model)
            reference = models.reference_of(trainer)
            if reference is not None and (self._step is None or trainer.args.sync_ref_model):
                recalibrate(reference)
        self.report = report = self._export.send(self._engine, **self._send_options)
        _log(
            trainer,
            sync_seconds=report.seconds,
            bytes_sent=report.bytes_sent,
            clipped=report.clipped,
        )
        self._step, self._calls = trainer.state.global_step, 0

    def _complete(
        self, ids: list[list[int]], trainer: Any, measure: bool
    ) -> tuple[list[Completion], Tensor | None]:
        """Completions with log-probs that TRL can compare with its own, and the KL."""
        self._calls += 1
        completions, scoring, most = self._sample_for_all(ids, trainer)
        trls = Sampling(trainer.temperature)
        compares = settings.corrects(trainer) or trainer.args.off_policy_mask_threshold is not None
        converts = compares and scoring != trls
        if not measure and not converts:
            return completions, None
        if converts and scoring == Sampling() and not self._warned:
            self._warned = True
            log.warning(
                "The engine's log-probs leave the temperature out, so TRL corrects for the mismatch"
                " at temperature 1. Start vLLM with --logprobs-mode processed_logprobs."
            )
        # Under FSDP, a process that has no prompt in this turn must still run the model.
        rollouts = Rollouts.of(ids or [[0]], completions or [Completion([0], [0.0])], scoring)
        rollouts = rollouts.to(trainer.accelerator.device)
        scores = _score(rollouts, [scoring, trls] if converts else [scoring], most, trainer)
        if converts and ids:
            # TRL's ratio is then the trainer's probability over the engine's, under one `scoring`.
            logprobs = rollouts.logprobs - scores[0] + scores[1]
            completions = dataclasses.replace(rollouts, logprobs=logprobs).rows()
        return completions, rollouts.kl(scores[0]) if measure else None

    def _sample_for_all(
        self, ids: list[list[int]], trainer: Any
    ) -> tuple[list[Completion], Sampling, int]:
        """The main process samples for every process, and all share its errors.

        Also returns what the log-probs reflect, and the most prompts that any process has.
        """
        processes = trainer.accelerator
        if processes.num_processes == 1:
            return *self._sample(ids, trainer), len(ids)
        asked: list[Any] = [None] * processes.num_processes
        dist.all_gather_object(asked, ids)
        answer: list[Any] = [None]
        if processes.is_main_process:
            try:
                answer = [self._sample([row for rows in asked for row in rows], trainer)]
            except QExportError as error:
                answer = [error]
        dist.broadcast_object_list(answer)
        if isinstance(answer[0], QExportError):
            raise answer[0]
        (completions, scoring), first = answer[0], sum(map(len, asked[: processes.process_index]))
        return completions[first : first + len(ids)], scoring, max(map(len, asked))

    def _sample(self, ids: list[list[int]], trainer: Any) -> tuple[list[Completion], Sampling]:
        runs = {len(list(run)) for _, run in itertools.groupby(ids)}
        samples = runs.pop() if len(runs) == 1 else 1
        rollouts = sample(
            self._engine,
            ids[::samples],
            samples=samples,
            seed=random.Random(f"{trainer.args.seed}/{self._step}/{self._calls}").getrandbits(31),
            **settings.sample_options(trainer),
        )
        return rollouts.rows(), rollouts.scoring


@dataclasses.dataclass
class _Generation:
    """In the place of TRL's `VLLMGeneration`, which it asks for the turns after a tool call."""

    rollouts: EngineRollouts
    trainer: Any

    def sync_weights(self) -> None:
        self.rollouts._update(self.trainer)

    def generate(self, prompts: list[list[int]], images: Any, **_: Any) -> tuple[Any, ...]:
        if images and any(images):
            raise settings.no_images()
        completions, _kl = self.rollouts._complete(prompts, self.trainer, measure=False)
        logprobs = [[[each] for each in completion.logprobs] for completion in completions]
        return prompts, [completion.tokens for completion in completions], logprobs, None, None


def _score(rollouts: Rollouts, scorings: list[Sampling], most: int, trainer: Any) -> Tensor:
    """The trainer's log-probs: [scorings, rows, width]. All processes make as many passes."""
    size, scores = trainer.args.train_batch_size, []
    with evaluating(trainer.model), trainer.accelerator.autocast():
        for start in range(0, most, size):
            some = rollouts[start : start + size] if start < len(rollouts) else rollouts[:1]
            logits = trainer.model(some.inputs, logits_to_keep=some.width, use_cache=False).logits
            each = [dataclasses.replace(some, scoring=it).score(logits) for it in scorings]
            scores.append(torch.stack(each))
    return torch.cat(scores, dim=1)[:, : len(rollouts)]


def _log(trainer: Any, **values: float) -> None:
    metrics = trainer._metrics["train" if trainer.model.training else "eval"]
    for name, value in values.items():
        metrics[f"qexport/{name}"].append(value)
