"""Tabulate and plot finished runs: python examples/compare.py runs/* --plot comparison.png"""

import argparse
import json
import statistics
from pathlib import Path

from rl.plot import plot

LAST_STEPS = 5


def main(folders: list[Path], picture: Path | None) -> None:
    groups: dict[str, list[list[dict]]] = {}
    print(f"| Set-up | Seed | First reward | Last {LAST_STEPS} | Held out | Mean KL | Largest KL |")
    print("|---" * 7 + "|")
    for folder in folders:
        summary = json.loads((folder / "summary.json").read_text())
        rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
        rewards, kl = ([row[key] for row in rows] for key in ("reward", "mismatch_kl"))
        options = summary["options"]
        groups.setdefault(label(options), []).append(rows)
        print(
            f"| {label(options)} | {options['seed']} | {rewards[0]:.2f}"
            f" | {statistics.mean(rewards[-LAST_STEPS:]):.2f}"
            f" | {summary['held_out_before']:.2f} to {summary['held_out_after']:.2f}"
            f" | {statistics.mean(kl):.1e} | {max(kl):.1e} |"
        )
    if picture:
        plot(groups, picture)


def label(options: dict) -> str:
    alone = options.get("rollouts_only") or options.get("full_precision_trainer")
    if options["recipe"]:
        name = f"{options['recipe']}, {'rollouts only' if alone else 'QAT'}"
    else:
        name = {"torch.bfloat16": "bf16", "torch.float32": "fp32"}[options["dtype"]]
    return name if options["engine"] == "local" else f"{name} ({options['engine']})"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, help="the --out folder of each run")
    parser.add_argument("--plot", type=Path, help="where to save the picture")
    arguments = parser.parse_args()
    for run in arguments.runs:
        if not (run / "summary.json").is_file():
            parser.error(f"{run} is no finished run: it has no summary.json")
    main(arguments.runs, arguments.plot)
