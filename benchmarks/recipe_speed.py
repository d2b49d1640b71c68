"""A send with `recipe=`, beside `recalibrate` and a send from a quantized copy of the model.

    python -m benchmarks.recipe_speed [--device cuda] [--shapes dense] [--recipes fp8_block]

Both go to a sender that drops each bucket.
"""

import argparse
import copy
import gc
import time

import torch

import qexport
from benchmarks import shapes
from benchmarks.export_speed import best_times
from benchmarks.many_tensors import Nowhere

SHAPES = {
    "dense": lambda device: shapes.dense_8b(1, device),
    "experts": lambda device: shapes.experts_30b(1, device),
    "many": lambda device: shapes.many_experts(12, 128, device),
}
RECIPES = ["fp8", "fp8_channel", "fp8_block", "int4_w4a16", "nvfp4", "mxfp4"]


def timed(make):
    start = time.perf_counter()
    return make(), time.perf_counter() - start


def row(model, recipe, args):
    """Seconds to set each path up, milliseconds for a step of each, and the ratio of those."""
    data, trained = [torch.arange(3, 7, device=model.device)[None]], copy.deepcopy(model)

    def with_recipe():
        return qexport.export_for_rollout(
            model, recipe=recipe, calibration=data, layout=args.layout
        )

    def with_quantizers():
        qexport.quantize(trained, recipe, calibration=data)
        return qexport.export_for_rollout(trained, layout=args.layout)

    (theirs, their_start), (ours, our_start) = timed(with_quantizers), timed(with_recipe)

    def qat_step():
        qexport.recalibrate(trained)
        theirs.send(Nowhere())

    runs = [lambda: ours.send(Nowhere()), qat_step]
    best_times(runs, args.device, 1)  # the first pass compiles the kernels and plans the tables
    our_step, their_step = best_times(runs, args.device, args.repeats)
    steps = (f"{seconds * 1e3:.1f}" for seconds in (our_step, their_step))
    return [f"{our_start:.1f}", f"{their_start:.1f}", *steps, f"{our_step / their_step:.2f}"]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=SHAPES)
    parser.add_argument("--recipes", nargs="+", default=RECIPES)
    parser.add_argument("--layout", default="compressed-tensors")
    parser.add_argument("--repeats", type=int, default=20)
    args = parser.parse_args(argv)

    header = ["Shape", "Recipe", "Set-up with `recipe=`, s", "With QAT, s"]
    header += ["Step with `recipe=`, ms", "With QAT, ms", "Ratio"]
    print("| " + " | ".join(header) + " |")
    print("|---" * len(header) + "|")
    for shape in args.shapes:
        model = SHAPES[shape](args.device)
        for recipe in args.recipes:
            print("| " + " | ".join([shape, recipe, *row(model, recipe, args)]) + " |", flush=True)
            gc.collect()  # a quantized model has cycles


if __name__ == "__main__":
    main()
