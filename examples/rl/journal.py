"""What a run shows and leaves behind: progress, metrics, held-out answers, a plot and a summary."""

import json
import os
import statistics
import time
from argparse import Namespace
from pathlib import Path

from rich.progress import MofNCompleteColumn, Progress
from torch import Tensor

import qexport
from rl import checkpoints
from rl.plot import plot
from rl.ranks import from_first_rank, is_first_rank
from rl.rollouts import attempt
from rl.task import Task

PRIVATE = ("url", "server_options")  # they may hold a password


class Journal:
    """A context manager around the loop. Every rank makes every call, and the first one writes."""

    def __init__(self, engine, task: Task, options: Namespace, first_step: int = 0) -> None:
        self._engine, self._task, self._options = engine, task, options
        self._first_step, self._metrics = first_step, options.out / "metrics.jsonl"
        self._rows: list[dict] = []
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        self._progress = Progress(*columns, transient=True, disable=not is_first_rank())
        self._bar = self._progress.add_task("GRPO", total=options.steps, completed=first_step)

    def __enter__(self) -> "Journal":
        from_first_rank(self._resume if self._first_step else self._begin)
        self._clock = time.monotonic()
        if is_first_rank():
            self._progress.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if is_first_rank():
            self._progress.stop()
            plot({"": [self._rows]}, self._options.out / "metrics.png")

    def record(
        self,
        step: int,
        rewards: Tensor,
        report: qexport.Report,
        mismatch_kl: float,
        logprob_gap: float | None = None,
        completion_tokens: float | None = None,
    ) -> None:
        if not is_first_rank():
            return
        began, self._clock = self._clock, time.monotonic()
        row = {
            "step": step,
            "reward": rewards.mean().item(),
            "mismatch_kl": float(mismatch_kl),
            "logprob_gap": logprob_gap,
            "sync_seconds": report.seconds,
            "bytes_sent": report.bytes_sent,
            "completion_tokens": completion_tokens,
            "seconds": self._clock - began,
        }
        self._rows.append(row)
        _write(self._metrics, [row], "a")
        length = "" if completion_tokens is None else f"  {completion_tokens:.1f} tokens"
        print(
            f"step {step:3}  reward {row['reward']:.2f}{length}  mismatch KL {mismatch_kl:.1e}"
            f"  {row['seconds']:.1f} s, sent {report.bytes_sent / 1e6:,.1f} MB"
            f" in {report.seconds:.2f} s",
            flush=True,
        )
        self._progress.advance(self._bar)

    def finish(self, final: qexport.Export) -> None:
        """Save `final/`, and try the engine on the prompts that were never trained on."""
        folder, size = final.save(self._options.out / "final"), final.plan.total_bytes
        from_first_rank(lambda: self._summarize(folder, size))

    def _begin(self) -> None:
        checkpoints.clear(self._options.out)
        self._forget_the_end()
        _write(self._metrics, [])
        self._before = self._evaluate("before")

    def _resume(self) -> None:
        """Steps after the checkpoint are taken again, so their rows go."""
        out = self._options.out
        try:
            lines = self._metrics.read_bytes().splitlines(keepends=True)[: self._first_step]
            self._rows = list(map(json.loads, lines))
            before = (out / "held_out_before.jsonl").read_bytes().splitlines()
            self._before = statistics.mean(json.loads(line)["reward"] for line in before)
        except (OSError, ValueError) as error:
            raise qexport.InputError(
                f"--resume needs metrics.jsonl and held_out_before.jsonl in {out}: {error}"
            ) from error
        self._forget_the_end()
        os.truncate(self._metrics, sum(map(len, lines)))
        print(f"Resuming {out} at step {self._first_step}", flush=True)

    def _forget_the_end(self) -> None:
        for name in ("summary.json", "held_out_after.jsonl"):
            (self._options.out / name).unlink(missing_ok=True)

    def _evaluate(self, when: str) -> float:
        """One sample for each held-out prompt, no more at a time than a step has."""
        task, size, rows = self._task, self._options.prompts * self._options.samples, []
        for start in range(0, len(task.held_out), size):
            problems = task.held_out[start : start + size]
            found, rewards = attempt(self._engine, task, problems, self._options, 1, seed=start)
            answers = zip(problems, found.completions, rewards.flatten().tolist(), strict=True)
            rows += [
                {"prompt": problem.prompt, "completion": task.text(tokens), "reward": reward}
                for problem, tokens, reward in answers
            ]
        _write(self._options.out / f"held_out_{when}.jsonl", rows)
        return statistics.mean(row["reward"] for row in rows)

    def _summarize(self, folder: Path, size: int) -> None:
        after = self._evaluate("after")
        summary = {
            "held_out_before": self._before,
            "held_out_after": after,
            "checkpoint_bytes": size,
            "seconds": sum(row["seconds"] for row in self._rows),
            "options": vars(self._options) | dict.fromkeys(PRIVATE),
        }
        draft = self._options.out / "summary.partial"  # the real name says that the run is over
        draft.write_text(json.dumps(summary, indent=2, default=str))
        draft.replace(draft.with_suffix(".json"))
        print(
            f"Saved {folder} ({size / 1e6:,.0f} MB)."
            f" Reward on held-out prompts: {self._before:.2f} before, {after:.2f} after."
        )


def _write(path: Path, rows: list[dict], mode: str = "w") -> None:
    """They reach the disk before any checkpoint that counts on them."""
    with path.open(mode) as file:
        file.writelines(json.dumps(row, default=str) + "\n" for row in rows)
        file.flush()
        os.fsync(file.fileno())
