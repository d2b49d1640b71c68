"""The overhead per tensor, and the time to plan, on a model with Qwen3-30B-A3B's tensors.

    python -m benchmarks.many_tensors [--device cuda]

The tensors are tiny, and all of a send's time counts as overhead. It goes to a sender that drops
each bucket. Times are per weight.
"""

import argparse
import functools
import statistics
import time

import torch

import qexport
from benchmarks import shapes
from benchmarks.export_speed import best_times
from qexport.wire.bucket import aligned


class Nowhere:
    def begin(self, plan, version):
        pass

    def send(self, bucket):
        pass

    def commit(self):
        pass

    def abort(self, error):
        pass


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--recipes", nargs="+", default=["fp8", "int4_w4a16", "nvfp4_w4a16"])
    parser.add_argument("--layers", type=int, nargs="+", default=[12, 48])
    parser.add_argument("--buckets", type=int, default=64, help="the real model has about as many")
    args = parser.parse_args()

    times = "Planning, µs | First send, µs | Steady send, µs | Copy, µs"
    print(f"| Recipe | Layout | Weights | Tensors sent | {times} |")
    print("|---" * 8 + "|")
    for recipe in args.recipes:
        for layers in args.layers:
            model = shapes.many_experts(layers, 32, args.device)
            weights = [tensor for _, tensor in qexport.export_for_rollout(model)]
            outs = [weight.clone() for weight in weights]
            shapes.quantized(model, recipe)
            for layout in ("compressed-tensors", "folded"):
                start = time.perf_counter()
                export = qexport.export_for_rollout(model, layout=layout)
                planning = time.perf_counter() - start
                size = sum(aligned(spec.nbytes) for spec in export.plan.tensors) // args.buckets
                send = functools.partial(export.send, Nowhere(), bucket_size=size)
                runs = [send, lambda o=outs, w=weights: list(map(torch.Tensor.copy_, o, w))]
                first = best_times([send], args.device, 1)
                # The mean, since the best would hide the garbage collector's pauses.
                steady = zip(*(best_times(runs, args.device, 1) for _ in range(10)), strict=True)
                times = (planning, *first, *map(statistics.mean, steady))
                cells = " | ".join(f"{seconds / len(weights) * 1e6:.1f}" for seconds in times)
                sent = len(export.plan.tensors)
                print(
                    f"| {recipe} | {layout} | {len(weights):,} | {sent:,} | {cells} |", flush=True
                )


if __name__ == "__main__":
    main()
