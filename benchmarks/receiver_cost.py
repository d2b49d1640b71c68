"""qexport's cost for each tensor between the encoder and the engine's loader, in a steady send.

    python -m benchmarks.receiver_cost [--device cuda]

The model has Qwen3-30B-A3B's tensors, so tiny that all of the time counts as overhead. Buckets are
encoded beforehand, and every loader does nothing. Times are processor time. The peer is one
`copy_` of each tensor.

- Trainer: a connection, without its workers' time.
- Worker: a vLLM worker's messages, hash, checks and views. vLLM itself does not run.
- Layerwise: that with the plugin's routes, and the copy that vLLM's layerwise reload needs.
- Receiver: `qexport.Receiver`, given the same buffers each time.
- New buffers: that with a copy of each bucket, so that no view is kept. A GPU's never is.
- Entries: that with each bucket's entries as a list that came as JSON.
"""

import argparse
import json
import statistics
import time

import torch

import qexport
from benchmarks import shapes
from qexport.transport.base import WorkerInfo
from qexport.wire.bucket import with_data
from qexport.worker.handler import UpdateHandler
from qexport.worker.vllm.routes import Routes

COLUMNS = ("Trainer", "Worker", "Layerwise", "Receiver", "New buffers", "Entries", "Copy")


class Idle:
    def check(self, plan):
        return []

    def open(self):
        pass

    def load(self, tensors):
        pass

    def seal(self):
        pass


class Layerwise(Idle):
    keeps_tensors = True

    def check(self, plan):
        layers = {}
        for spec in plan.tensors:
            layer = spec.name.rpartition(".")[0].partition(".experts.")[0]
            layers.setdefault(layer, {})[spec.name] = None
        self._routes = Routes(plan, layers)
        return []

    def load(self, tensors):
        self._routes.find(tensors).split(tensors)


class Engine:
    """Has the methods of a `vllm.LLM`, around one real handler."""

    def __init__(self, loader, device):
        self.handler = UpdateHandler(loader, WorkerInfo(0, device), alone=True)
        self.seconds, self.version = 0.0, "default"

    def collective_rpc(self, method, args):
        start = time.process_time()
        reply = self.handler.handle(args[0])
        self.seconds += time.process_time() - start
        return [reply]

    def reset_prefix_cache(self, *flags):
        return True

    def wake_up(self, tags):
        return True

    def get_weight_version(self):
        return self.version

    def update_weight_version(self, version):
        self.version = version


def update(sender, plan, buckets):
    start = time.process_time()
    sender.begin(plan, 1)
    for bucket in buckets:
        sender.send(bucket)
    sender.commit()
    return time.process_time() - start


def through_a_connection(loader, plan, buckets, repeats):
    """The trainer's seconds and the worker's, for each update."""
    device = buckets[0].data.device
    engine, trainer, worker = Engine(loader, device), [], []
    with qexport.connect("vllm", engine, transport="direct", device=device) as connection:
        for _ in range(repeats):
            engine.seconds = 0.0
            trainer.append(update(connection, plan, buckets) - engine.seconds)
            worker.append(engine.seconds)
    return trainer, worker


def into_a_receiver(plan, make_buckets, repeats):
    receiver = qexport.Receiver(plan.to_json(), lambda tensors: None)
    return [update(receiver, plan, make_buckets()) for _ in range(repeats)]


def copies(buckets):
    sources = [tensor for bucket in buckets for _, tensor in bucket.tensors()]
    outs = [tensor.clone() for tensor in sources]
    for _ in range(5):
        start = time.process_time()
        list(map(torch.Tensor.copy_, outs, sources))
        if sources[0].is_cuda:
            torch.cuda.synchronize()
        yield time.process_time() - start


def measure(export, bucket_size, repeats):
    """The number of buckets, and the seconds of a steady update for each column."""
    plan, repeats = export.plan, repeats + 2
    buckets = [with_data(it, it.data.clone()) for it in export.buckets(bucket_size)]
    listed = [json.loads(json.dumps(it.entries)) for it in export.buckets(bucket_size)]

    def new_buffers():
        return [with_data(it, it.data.clone()) for it in buckets]

    def with_entries():
        return list(map(qexport.Bucket, (it.data for it in new_buffers()), listed))

    columns = [
        *through_a_connection(Idle(), plan, buckets, repeats),
        through_a_connection(Layerwise(), plan, buckets, repeats)[1],
        into_a_receiver(plan, lambda: buckets, repeats),
        into_a_receiver(plan, new_buffers, repeats),
        into_a_receiver(plan, with_entries, repeats),
        list(copies(buckets)),
    ]
    # The mean, since the garbage collector's rare long pauses are part of the cost.
    return len(buckets), [statistics.mean(times[2:]) for times in columns]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--recipes", nargs="+", default=["fp8", "int4_w4a16", "nvfp4_w4a16"])
    parser.add_argument("--layers", type=int, default=48)
    parser.add_argument("--buckets", type=int, nargs="+", default=[1, 64], help="about so many")
    parser.add_argument("--repeats", type=int, default=10)
    args = parser.parse_args()

    print("Each time is in µs a weight, and then in µs a tensor.\n")
    print(f"| Recipe | Weights | Tensors | Buckets | {' | '.join(COLUMNS)} |")
    print("|---" * (4 + len(COLUMNS)) + "|")
    for recipe in args.recipes:
        model = shapes.quantized(shapes.many_experts(args.layers, 32, args.device), recipe)
        export = qexport.export_for_rollout(model, layout="compressed-tensors")
        specs = export.plan.tensors
        weights = len({spec.weight for spec in specs if spec.role in ("values", "codes")})
        nbytes = sum(len(bucket.data) for bucket in export.buckets())
        for wanted in args.buckets:
            count, times = measure(export, -(-nbytes // wanted), args.repeats)
            cells = " | ".join(
                f"{it / weights * 1e6:.2f}, {it / len(specs) * 1e6:.2f}" for it in times
            )
            print(f"| {recipe} | {weights:,} | {len(specs):,} | {count} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
