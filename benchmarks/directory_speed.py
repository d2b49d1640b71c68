"""What a directory's size adds to a send.

    python -m benchmarks.directory_speed [--folder FOLDER]

The model is tiny, so that all of a send's time is overhead. Times are medians.
"""

import argparse
import functools
import itertools
import statistics
import tempfile
import time
from pathlib import Path

import torch
import transformers

import qexport


def model():
    sizes = {"hidden_size": 32, "intermediate_size": 128, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(vocab_size=256, num_attention_heads=4, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def compare(runs, repeats):
    """They take turns, and the first is the peer."""
    times = {name: [] for name in runs}
    for _, (name, run) in itertools.product(range(repeats), runs.items()):
        start = time.perf_counter()
        run()
        times[name].append(time.perf_counter() - start)
    medians = {name: statistics.median(seconds) for name, seconds in times.items()}
    for name, seconds in medians.items():
        print(f"| {name} | {seconds * 1e3:.1f} | {seconds / next(iter(medians.values())):.2f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", help="on the disk to measure")
    parser.add_argument("--versions", type=int, default=1000)
    args = parser.parse_args()
    print("| | ms | Times the peer |\n|---|---|---|")
    with tempfile.TemporaryDirectory(dir=args.folder) as name:
        folder, sends = Path(name), {}
        for count in (1, args.versions):
            export = qexport.export_for_rollout(model())
            directory = qexport.VersionDirectory(folder / str(count))
            send = functools.partial(export.send, directory, delta=True)
            for _ in range(count):
                send()
            sends[f"A delta, with {count:,} in the directory"] = send
        compare(sends, 50)


if __name__ == "__main__":
    main()
