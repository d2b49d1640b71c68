"""A whole export into buckets, beside a plain copy of the same weights and beside other exporters.

python -m benchmarks.export_speed [--device cuda] [--threads 1 2] [--recipes fp8 mxfp4]
"""

import argparse
import collections
import copy
import time

import torch

import qexport
from benchmarks import shapes
from benchmarks.peers import COMPRESSED_TENSORS, PEERS


def best_times(runs, device, repeats):
    """The best time of each function. They take turns, so that all see the same machine."""
    best = [float("inf")] * len(runs)
    for _ in range(repeats):
        for index, run in enumerate(runs):
            if device.type == "cuda":
                torch.cuda.synchronize(device)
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


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--layers", type=int, default=1, help="of 386 MB each")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument(
        "--recipes", nargs="+", choices=COMPRESSED_TENSORS, default=COMPRESSED_TENSORS
    )
    parser.add_argument("--repeats", type=int, default=40)
    parser.add_argument("--peer-repeats", type=int, default=1, help="0 leaves the peers out")
    args = parser.parse_args()

    base = shapes.dense_8b(args.layers, args.device)
    print(
        "| Recipe | Layout | Threads | ms | Copies | "
        + " | ".join(f"{p}, times slower" for p in PEERS)
        + " |"
    )
    print("|---" * (5 + len(PEERS)) + "|")
    for recipe in args.recipes:
        model = shapes.quantized(copy.deepcopy(base), recipe)
        layers = [m for m in model.model.layers.modules() if isinstance(m, torch.nn.Linear)]
        for layout in ("compressed-tensors", "folded"):
            runs = [
                into_buckets(qexport.export_for_rollout(model, layout=layout)),
                plain_copy(model),
            ]
            peers = [
                args.peer_repeats and make(recipe, layers, layout == "folded")
                for make in PEERS.values()
            ]
            for threads in args.threads:
                torch.set_num_threads(threads)
                ours, copying = best_times(runs, args.device, args.repeats)
                cells = [
                    f"{best_times([peer], args.device, args.peer_repeats)[0] / ours:.0f}"
                    if peer
                    else "-"
                    for peer in peers
                ]
                row = [
                    recipe,
                    layout,
                    str(threads),
                    f"{ours * 1e3:.1f}",
                    f"{ours / copying:.2f}",
                    *cells,
                ]
                print("| " + " | ".join(row) + " |", flush=True)


if __name__ == "__main__":
    main()
