"""A whole export into buckets, beside a plain copy of the same weights and beside other exporters.

    python -m benchmarks.export_speed [--device cuda] [--shapes dense] [--recipes fp8 mxfp4]

On a CPU the other exporters take nearly all of the time; `--peer-repeats 0` leaves them out.
"""

import argparse
import collections
import copy
import gc
import time
import traceback

import torch

import qexport
from benchmarks import shapes
from benchmarks.peers import COMPRESSED_TENSORS, PEERS, linear_layers

SHAPES = {"dense": shapes.dense_8b, "experts": shapes.experts_30b}


def best_times(runs, device, repeats):
    """The best time of each function. They take turns, so that all see the same machine."""
    best = [float("inf")] * len(runs)
    for _ in range(repeats):
        for index, run in enumerate(runs):
            if device.type == "cuda":
                torch.cuda.synchronize(device)
            elif torch.get_num_threads() > 1:
                time.sleep(0.02)  # torch's threads spin for a while after a copy, on the same cores
            start = time.perf_counter()
            run()
            if device.type == "cuda":
                torch.cuda.synchronize(device)
            best[index] = min(best[index], time.perf_counter() - start)
    return best


def into_buckets(export):
    return lambda: collections.deque(export.buckets(), maxlen=0)


def plain_copy(model):
    """Into memory that is already mapped: the fastest that an unquantized export could be."""
    pairs = [(parameter.data.clone(), parameter.data) for parameter in model.parameters()]
    return lambda: [out.copy_(source) for out, source in pairs]


def times_slower(make, recipe, layers, folded, ours, args):
    """One cell for a peer. A peer that breaks on this machine does not cost the whole table."""
    try:
        run = args.peer_repeats and make(recipe, layers, folded)
        if not run:
            return "-"
        if args.device.type == "cuda":
            run()  # it may compile its kernels, and it fills torch's allocator
        return f"{best_times([run], args.device, args.peer_repeats)[0] / ours:.1f}"
    except Exception:
        traceback.print_exc()
        return "failed"


def rows(model, recipe, args):
    layers, copying = linear_layers(model), plain_copy(model)
    for layout in ("compressed-tensors", "folded"):
        exporting = into_buckets(qexport.export_for_rollout(model, layout=layout))
        exporting()  # the first pass compiles the kernels and maps the buckets
        for threads in args.threads:
            torch.set_num_threads(threads)
            ours, copied = best_times([exporting, copying], args.device, args.repeats)
            peers = [
                times_slower(make, recipe, layers, layout == "folded", ours, args)
                for make in PEERS.values()
            ]
            yield [layout, str(threads), f"{ours * 1e3:.2f}", f"{ours / copied:.2f}", *peers]


@torch.no_grad()
def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=SHAPES)
    parser.add_argument("--layers", type=int, default=1, help="of 386 MB, or 1,246 with experts")
    parser.add_argument("--threads", type=int, nargs="+", help="1 and 2 on a CPU")
    parser.add_argument(
        "--recipes", nargs="+", choices=COMPRESSED_TENSORS, default=COMPRESSED_TENSORS
    )
    parser.add_argument("--repeats", type=int, default=40)
    parser.add_argument("--peer-repeats", type=int, default=1, help="0 leaves the peers out")
    args = parser.parse_args(argv)
    args.threads = args.threads or ([1, 2] if args.device.type == "cpu" else [1])

    header = ["Shape", "Recipe", "Layout", "Threads", "ms", "Copies"]
    header += [f"{peer}, times slower" for peer in PEERS]
    print("| " + " | ".join(header) + " |")
    print("|---" * len(header) + "|")
    for shape in args.shapes:
        base = SHAPES[shape](args.layers, args.device)
        for recipe in args.recipes:
            for row in rows(shapes.quantized(copy.deepcopy(base), recipe), recipe, args):
                print("| " + " | ".join([shape, recipe, *row]) + " |", flush=True)
            gc.collect()  # a quantized model has cycles, and several of them fill a GPU


if __name__ == "__main__":
    main()
