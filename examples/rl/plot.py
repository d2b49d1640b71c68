"""Reward and KL by step."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

SMALLEST_KL = 1e-14  # where a logarithmic axis draws zero


def plot(groups: dict[str, list[list[dict]]], path: Path) -> None:
    """Each group of runs has a colour, and each run a line."""
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    reward, mismatch = figure.subplots(1, 2)
    for index, (label, runs) in enumerate(groups.items()):
        for rows in runs:
            steps = [row["step"] for row in rows]
            style = {"color": f"C{index}", "alpha": 0.8, "label": label if rows is runs[0] else ""}
            reward.plot(steps, [row["reward"] for row in rows], **style)
            mismatch.plot(steps, [max(row["mismatch_kl"], SMALLEST_KL) for row in rows], **style)
    reward.set(title="Mean reward")
    mismatch.set(title="KL between engine and trainer, per token", yscale="log")
    for axes in (reward, mismatch):
        axes.set_xlabel("step")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(alpha=0.25)
    if any(groups):
        reward.legend(loc="lower right", fontsize="small")
    figure.savefig(path, dpi=100)
