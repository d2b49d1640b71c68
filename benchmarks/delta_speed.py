"""Deltas beside full updates: what changes, and the bytes, time and pause that it takes.

python -m benchmarks.delta_speed [finding] [overhead] [changes] [worst] [link] [exact] [--threads 2]

`finding` and `overhead` take `--device cuda`, and download nothing.

The engine here copies the packed tensors into memory of its own, as a server's loader does.
"""

import argparse
import collections
import copy
import itertools
import json
import socket
import statistics
import threading
import time
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import torch
import transformers

import qexport
from benchmarks import shapes
from benchmarks.export_speed import best_times, plain_copy
from qexport.engines.local.in_process import InProcessEngine
from qexport.export.baseline import Baseline
from qexport.wire.bucket import Bucket, with_data
from qexport.wire.patch import Patch
from qexport.wire.target import SenderTarget, Target
from qexport.worker.staged import StagedWeights

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
FORMATS = {
    "FP8": {"num_bits": (4, 3), "axis": 0},
    "INT4": {"num_bits": 4, "block_sizes": {-1: 32, "type": "static"}},
}
GIGABIT = 1e9 / 8  # bytes a second


class CopyingEngine(InProcessEngine):
    def __init__(self, export):
        self.weights = dict(export)
        super().__init__(export.plan, self.weights.items())

    def _check(self, tensors):
        """It takes any values."""

    def _load(self, tensors):
        for name, tensor in tensors.items():
            self.weights[name].copy_(tensor)

    def receiver(self):
        """The same engine without staging: it is paused for the whole update."""
        return qexport.Receiver(self.plan, lambda tensors: self._load(dict(tensors)))


class Link(Target):
    """Passes buckets and patches to `engine` through a loopback socket, at a limited rate."""

    def __init__(self, engine, rate):
        self._engine = engine if isinstance(engine, Target) else SenderTarget(engine)
        self._rate = rate
        with socket.create_server(("127.0.0.1", 0)) as server:
            self._near = socket.create_connection(server.getsockname())
            self._far = server.accept()[0]
        self._near.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def begin_update(self, plan, version, base):
        return self._engine.begin_update(plan, version, base)

    def send(self, bucket):
        entries = self._carry(np.frombuffer(json.dumps(bucket.entries).encode(), np.uint8))
        data = torch.from_numpy(self._carry(bucket.data.numpy()))
        self._engine.send(Bucket(data, json.loads(entries.tobytes())))

    def send_patch(self, patch):
        self._engine.send_patch(Patch(self._carry(patch.data)))

    def commit_update(self, expected=None, replay=None):
        return self._engine.commit_update(expected, replay)

    def abort(self, error):
        self._engine.abort(error)

    def _carry(self, data):
        arrived = np.empty_like(data)
        reader = threading.Thread(
            target=self._far.recv_into, args=(arrived.data, len(data), socket.MSG_WAITALL)
        )
        reader.start()
        start, step = time.perf_counter(), 1 << 18
        for sent in range(0, len(data), step):
            due = start + min(sent + step, len(data)) / self._rate
            time.sleep(max(0, due - time.perf_counter()))
            self._near.sendall(data[sent : sent + step].data)
        reader.join()
        return arrived


def master(kind):
    """fp32 master weights: SmolLM2's own, or its shapes at the deviation of larger models'."""
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    if kind != "SmolLM2":
        torch.manual_seed(0)
        for parameter in model.parameters():
            if parameter.ndim == 2:
                parameter.data.normal_(std=0.02)
    return model


def sharing_weights(model, number_format, amax="static"):
    """A quantized model on the same master weights, so that one training run serves them all."""
    shared = {id(parameter): parameter for parameter in model.parameters()}
    settings = FORMATS[number_format] | ({"type": "dynamic"} if amax == "dynamic" else {})
    rules = [
        {"quantizer_name": "*", "enable": False},
        {"quantizer_name": "*layers*weight_quantizer", "cfg": settings},
    ]
    return qexport.quantize(copy.deepcopy(model, shared), {"quant_cfg": rules, "algorithm": "max"})


def packed(model):
    return qexport.export_for_rollout(model, layout="compressed-tensors", dtype=torch.bfloat16)


def training(model, lr, steps, length=64):
    """Yields after each AdamW step on a new piece of prose."""
    text = " ".join((Path(__file__).parents[1] / "LICENSE").read_text().split())
    ids = transformers.AutoTokenizer.from_pretrained(SMOLLM)(text, return_tensors="pt").input_ids
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr, fused=True)
    for batch in ids.split(length, dim=1)[:steps]:
        model(input_ids=batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield


def medians(rows):
    return [statistics.median(column) for column in zip(*rows, strict=True)]


def row(*cells):
    print("| " + " | ".join(cells) + " |", flush=True)


def table(*names):
    print("\n| " + " | ".join(names) + " |\n" + "|---" * len(names) + "|")


def stepped(model, size):
    """Each weight before and after its fp32 master moves by `size`, up or down."""
    pairs = []
    for parameter in (each for each in model.parameters() if each.ndim == 2):
        master = torch.randn_like(parameter, dtype=torch.float32).mul_(0.02)
        step = torch.empty_like(parameter, dtype=torch.bool).random_()
        pairs.append((master.bfloat16(), torch.where(step, size, -size).add_(master).bfloat16()))
    return list(zip(*pairs, strict=True))


def assign(model, weights):
    matrices = [each for each in model.parameters() if each.ndim == 2]
    torch._foreach_copy_(matrices, weights)


def buckets_of(export, model, weights):
    assign(model, weights)
    return [with_data(bucket, bucket.data.clone()) for bucket in export.buckets()]


class Alternating:
    """Each call finds the delta to the other of two versions, whose buckets are ready."""

    def __init__(self, plan, versions):
        self._baseline, self._versions = Baseline(plan), itertools.cycle(versions)
        self()

    def __call__(self):
        baseline = self._baseline
        found = [baseline.diff(it, 0, listing=True) for it in next(self._versions)]
        self.changed, self.nbytes = baseline.finish(0), sum(len(it.data) for it in found)
        self.why_on_host = baseline.gpu.why_not


@torch.no_grad()
def finding(args):
    """To compare, hash and compress, beside a plain copy of the bf16 weights on their device."""
    table(
        *("Step", "bf16 weights changed", "Recipe", "Layout", "Codes changed"),
        *("Delta, of the export", "ms", "Copies"),
    )
    torch.manual_seed(0)
    base = shapes.dense_8b(args.layers, args.device)
    copying = plain_copy(base)
    for size in args.sizes:
        versions = stepped(base, size)
        differing = sum(int((old != new).sum()) for old, new in zip(*versions, strict=True))
        share = differing / sum(weight.numel() for weight in versions[0])
        for recipe in args.recipes:
            model = copy.deepcopy(base)
            assign(model, versions[0])
            model = shapes.quantized(model, recipe)
            for layout in ("compressed-tensors", "folded"):
                export = qexport.export_for_rollout(model, layout=layout)
                run = Alternating(export.plan, [buckets_of(export, model, it) for it in versions])
                ours, theirs = best_times([run, copying], args.device, args.repeats)
                row(
                    *(f"{size:.0e}", f"{share:.2%}", recipe, layout, f"{run.changed:.3%}"),
                    f"1/{export.plan.total_bytes / run.nbytes:,.0f}",
                    f"{ours * 1e3:.1f}" + (" (on the host)" if run.why_on_host else ""),
                    f"{ours / theirs:.2f}",
                )


@torch.no_grad()
def overhead(args):
    """What a delta costs for each tensor, where the tensors are many and tiny."""
    table("Tensors", "Finding, µs a tensor", "Applying and checking, µs a tensor")
    model = shapes.many_experts(12 * args.layers, 32, args.device)
    export = qexport.export_for_rollout(model)
    versions = [buckets_of(export, model, weights) for weights in stepped(model, 2e-7)]
    plan, turns = export.plan, itertools.cycle(versions)
    baseline, staged = Baseline(plan), StagedWeights(Mock(), device=args.device)
    spent = []
    for version in range(2 + args.repeats):
        start = time.perf_counter()
        listing = version > 0
        payloads = [baseline.diff(bucket, version, listing=listing) for bucket in next(turns)]
        baseline.finish(version)
        found = time.perf_counter()
        staged.stage(plan, version, hashed=True)
        for payload in payloads:
            staged.put(payload)
        staged.verify(baseline.held.hash)
        staged.load()
        staged.keep()
        spent.append((found - start, time.perf_counter() - found))
    each = (min(column) / len(plan.tensors) for column in zip(*spent[2:], strict=True))
    row(f"{len(plan.tensors):,}", *(f"{seconds * 1e6:.1f}" for seconds in each))


def changes(args):
    table(
        *("Weights", "Rate", "Format", "Amax", "Codes changed", "Delta, kB", "Of the export"),
        *("Update, ms", "Pause, ms", "Full update, ms"),
    )
    for kind, lr in itertools.product(args.weights, args.rates):
        model = master(kind)
        cells = list(itertools.product(FORMATS, ("static", "dynamic")))
        models = [sharing_weights(model, *cell) for cell in cells]
        runs = [(export := packed(each), CopyingEngine(export)) for each in models]
        rows = collections.defaultdict(list)
        for export, engine in runs:
            export.send(engine, delta=True)
        for _ in training(models[0], lr, args.steps):
            for cell, (export, engine) in zip(cells, runs, strict=True):
                report, full = export.send(engine, delta=True), export.send(engine.receiver())
                times = (report.seconds, report.paused_seconds, full.seconds)
                rows[cell].append((report.changed, report.bytes_sent, *times))
        for cell, (export, *_) in zip(cells, runs, strict=True):
            changed, nbytes, *rest = medians(rows[cell])
            row(
                *(kind, f"{lr:.0e}", *cell, f"{changed:.4%}", f"{nbytes / 1e3:,.0f}"),
                f"1/{export.plan.total_bytes / nbytes:,.0f}",
                *(f"{seconds * 1e3:.0f}" for seconds in rest),
            )


@torch.no_grad()
def worst(args):
    """Every weight changes its sign, and the buckets go whole."""
    table("Format", "Engine", "Delta, ms", "Times a staged full update", "Times an unstaged one")
    model = master("SmolLM2").to(torch.bfloat16)
    places = {
        "In this process": lambda engine: engine,
        "Over 10 Gbit/s": lambda engine: Link(engine, 10 * GIGABIT),
    }
    for name, (place, reach) in itertools.product(FORMATS, places.items()):
        export = packed(sharing_weights(model, name))
        engine = CopyingEngine(export)
        senders = [reach(each) for each in (CopyingEngine(export), engine, engine.receiver())]
        export.send(senders[0], delta=True)
        rows = []
        for _ in range(2 * args.steps):
            for parameter in model.parameters():
                parameter.neg_()
            rows.append([export.send(it, delta=it is senders[0]).seconds for it in senders])
        ours, *fulls = map(min, zip(*rows, strict=True))
        row(name, place, f"{ours * 1e3:.0f}", *(f"{ours / full:.2f}" for full in fulls))


def exact(args):
    """After each of 50 steps, compare the engine's tensors with a full export's."""
    table("Export", "Steps after which every byte was equal", "Largest delta, of the export")
    model = master("SmolLM2")
    models = {name: sharing_weights(model, name) for name in FORMATS}
    exports = {name: packed(quantized) for name, quantized in models.items()}
    exports["FP8, folded"] = qexport.export_for_rollout(models["FP8"], dtype=torch.bfloat16)
    engines = {name: CopyingEngine(export) for name, export in exports.items()}
    equal, largest = collections.Counter(), collections.Counter()
    for name, export in exports.items():
        export.send(engines[name], delta=True)
    for _ in training(models["FP8"], 1e-6, 50, length=16):
        for name, export in exports.items():
            largest[name] = max(largest[name], export.send(engines[name], delta=True).bytes_sent)
            held = engines[name].weights
            equal[name] += all(np.array_equal(raw(held[key]), raw(it)) for key, it in export)
    for name, export in exports.items():
        row(name, str(equal[name]), f"1/{export.plan.total_bytes / largest[name]:,.0f}")


def raw(tensor):
    return tensor.reshape(-1).view(torch.uint8).numpy()


def link(args):
    table("Format", "Full, ms", "Delta, ms", "Times faster")
    model = master("SmolLM2")
    models = {name: sharing_weights(model, name) for name in FORMATS}
    runs, rows = {}, collections.defaultdict(list)
    for name, quantized in models.items():
        export = packed(quantized)
        engine = CopyingEngine(export)
        runs[name] = export, Link(engine, GIGABIT), Link(engine.receiver(), GIGABIT)
        export.send(runs[name][1], delta=True)
    for _ in training(models["FP8"], 1e-6, args.steps):
        for name, (export, staged, plain) in runs.items():
            delta = export.send(staged, delta=True)
            rows[name].append((export.send(plain, bucket_size=16 << 20).seconds, delta.seconds))
    for name in runs:
        full, delta = medians(rows[name])
        row(name, f"{full * 1e3:.0f}", f"{delta * 1e3:.0f}", f"{full / delta:.1f}")


def main():
    parts = {part.__name__: part for part in (finding, overhead, changes, worst, link, exact)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--rates", type=float, nargs="+", default=[1e-6, 1e-5])
    parser.add_argument("--weights", nargs="+", default=["SmolLM2", "Deviation 0.02"])
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--layers", type=int, default=1, help="of 386 MB each")
    parser.add_argument("--recipes", nargs="+", default=["fp8", "int4_w4a16"])
    parser.add_argument(
        "--sizes", type=float, nargs="+", default=[2e-8, 2e-7, 1e-6], help="of a step, in `finding`"
    )
    parser.add_argument("--repeats", type=int, default=20)
    args = parser.parse_args()
    if unknown := set(args.parts) - set(parts):
        parser.error(f"there is no part {unknown.pop()!r}")
    torch.set_num_threads(args.threads)
    transformers.logging.disable_progress_bar()
    for name in args.parts:
        parts[name](args)


if __name__ == "__main__":
    main()
