"""A send beside the same send without the check that its weights stood still.

    python -m benchmarks.one_step_cost [--device cuda]

The buckets go to a sender that drops them, so the check's share is as large as it can be. `dense`
is the layer of `export_speed`, and `many` the model of `many_tensors`.
"""

import argparse
import contextlib
import functools
from unittest import mock

import torch

import qexport
from benchmarks import shapes
from benchmarks.export_speed import best_times
from benchmarks.many_tensors import Nowhere
from qexport.export.spots import SpotReader
from qexport.export.step_guard import StepGuard

SHAPES = {
    "dense": (lambda device: shapes.dense_8b(1, device), 2),
    "many": (lambda device: shapes.many_experts(48, 32, device), 64),
}


def unwatched(send):
    def nothing(*_, **__):
        return contextlib.nullcontext()

    with (
        mock.patch.object(StepGuard, "checking", nothing),
        mock.patch.object(SpotReader, "read", nothing),
    ):
        send()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=SHAPES)
    parser.add_argument("--recipes", nargs="+", default=["fp8", "int4_w4a16"])
    parser.add_argument("--repeats", type=int, default=15)
    args = parser.parse_args()

    print("| Shape | Recipe | Without, ms | With, ms | Ratio |\n" + "|---" * 5 + "|")
    for name in args.shapes:
        make, buckets = SHAPES[name]
        for recipe in args.recipes:
            model = shapes.quantized(make(args.device), recipe)
            export = qexport.export_for_rollout(model, layout="compressed-tensors")
            size = export.plan.total_bytes // buckets
            send = functools.partial(export.send, Nowhere(), bucket_size=size)
            send()
            runs = [functools.partial(unwatched, send), send]
            without, watched = best_times(runs, args.device, args.repeats)
            cells = f"{without * 1e3:.1f} | {watched * 1e3:.1f} | {watched / without:.2f}"
            print(f"| {name} | {recipe} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
