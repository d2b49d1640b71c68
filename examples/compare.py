"""Tabulate and plot finished runs: python examples/compare.py runs/* --plot comparison.png"""

import argparse
import json
import statistics
from pathlib import Path

from rl.plot import plot

LAST_STEPS = 5


def main(folders: list[Path], picture: Path | None) -> None:
    summaries = [json.loads((folder / "summary.json").read_text()) for folder in folders]
    engines = {summary["options"]["engine"] for summary in summaries}
    groups: dict[str, list[list[dict]]] = {}
    print(f"| Set-up | Seed | First reward | Last {LAST_STEPS} | Held out | Mean KL | Largest KL |")
    print("|---" * 7 + "|")
    for folder, summary in zip(folders, summaries, strict=True):
        rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
        rewards, kl = ([row[key] for row in rows] for key in ("reward", "mismatch_kl"))
        options = summary["options"]
        name = label(options) + f" ({options['engine']})" * (len(engines) > 1)
        groups.setdefault(name, []).append(rows)
        print(
            f"| {name} | {options['seed']} | {rewards[0]:.2f}"
            f" | {statistics.mean(rewards[-LAST_STEPS:]):.2f}"
            f" | {summary['held_out_before']:.2f} to {summary['held_out_after']:.2f}"
            f" | {statistics.mean(kl):.1e} | {max(kl):.1e} |"
        )
    if picture:
        plot(groups, picture)


def label(options: dict) -> str:
    if not options["recipe"]:
        return {"torch.bfloat16": "bf16", "torch.float32": "fp32"}[options["dtype"]]
    alone = options.get("rollouts_only") or options.get("full_precision_trainer")
    return f"{options['recipe']}, {'rollouts only' if alone else 'QAT'}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, help="the --out folder of each run")
    parser.add_argument("--plot", type=Path, help="where to save the picture")
    arguments = parser.parse_args()
    for run in arguments.runs:
        if not (run / "summary.json").is_file():
            parser.error(f"{run} is no finished run: it has no summary.json")
    main(arguments.runs, arguments.plot)
