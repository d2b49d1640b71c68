"""What a run shows and leaves behind: progress, metrics.jsonl, a plot and summary.json."""

import json
import time
from argparse import Namespace
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from rich.progress import MofNCompleteColumn, Progress
from torch import Tensor

import qexport
from rl.rollouts import held_out_reward, is_first_rank

SMALLEST_KL = 1e-14  # where a logarithmic axis draws zero


class Journal:
    """A context manager around the loop. It does nothing on other ranks than the first."""

    def __init__(self, engine, tokenizer, options: Namespace) -> None:
        self._tokenizer, self._options = tokenizer, options
        self._rows: list[dict] = []
        self._started = time.monotonic()
        self._before = held_out_reward(engine, tokenizer) if is_first_rank() else None
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        self._progress = Progress(*columns, transient=True, disable=not is_first_rank())
        self._bar = self._progress.add_task("GRPO", total=options.steps)

    def __enter__(self) -> "Journal":
        if is_first_rank():
            (self._options.out / "metrics.jsonl").write_text("")
            (self._options.out / "summary.json").unlink(missing_ok=True)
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
        kl: float,
        report: qexport.Report,
        gap: float | None = None,
    ) -> None:
        if not is_first_rank():
            return
        row = {
            "step": step,
            "reward": rewards.mean().item(),
            "mismatch_kl": float(kl),
            "logprob_gap": gap,
            "sync_seconds": report.seconds,
            "bytes_sent": report.bytes_sent,
        }
        self._rows.append(row)
        with (self._options.out / "metrics.jsonl").open("a") as file:
            print(json.dumps(row), file=file)
        shown_gap = "" if gap is None else f"  log-prob gap {gap:.1e}"
        print(
            f"step {step:3}  reward {row['reward']:.2f}  mismatch KL {row['mismatch_kl']:.1e}"
            f"{shown_gap}  sent {report.bytes_sent / 1e6:,.1f} MB in {report.seconds:.2f} s",
            flush=True,
        )
        self._progress.advance(self._bar)

    def score(self, checkpoint: Path) -> None:
        """Load the saved files afresh, and try them on prompts that were never trained on."""
        if not is_first_rank():
            return
        deployed = qexport.LocalEngine(checkpoint, device=self._options.device)
        after = held_out_reward(deployed, self._tokenizer)
        summary = {
            "held_out_before": self._before,
            "held_out_after": after,
            "checkpoint_bytes": deployed.plan.total_bytes,
            "seconds": time.monotonic() - self._started,
            "options": vars(self._options) | {"url": None},  # a URL may hold a password
        }
        (self._options.out / "summary.json").write_text(json.dumps(summary, indent=2, default=str))
        print(
            f"Saved {checkpoint} ({deployed.plan.total_bytes / 1e6:,.0f} MB)."
            f" Reward on held-out prompts: {self._before:.2f} before, {after:.2f} after."
        )


def plot(groups: dict[str, list[list[dict]]], path: Path) -> None:
    """Reward and mismatch by step. Each group of runs has a colour, and each run a line."""
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    reward, mismatch = figure.subplots(1, 2)
    for index, (label, runs) in enumerate(groups.items()):
        for rows in runs:
            steps = [row["step"] for row in rows]
            style = {"color": f"C{index}", "alpha": 0.8, "label": label if rows is runs[0] else ""}
            reward.plot(steps, [row["reward"] for row in rows], **style)
            mismatch.plot(steps, [max(row["mismatch_kl"], SMALLEST_KL) for row in rows], **style)
    reward.set(title="Mean reward", ylim=(0, 1.02))
    mismatch.set(title="KL between engine and trainer", yscale="log")
    for axes in (reward, mismatch):
        axes.set_xlabel("step")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    if any(groups):
        reward.legend(loc="lower right", fontsize="small")
    figure.savefig(path, dpi=90)
