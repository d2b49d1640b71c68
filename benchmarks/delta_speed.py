"""Deltas beside full updates: what changes, and the bytes, time and pause that it takes.

python -m benchmarks.delta_speed [changes] [worst] [link] [--threads 2]

The engine here copies the packed tensors into memory of its own, as a server's loader does.
"""

import argparse
import collections
import copy
import json
import socket
import statistics
import threading
import time
from pathlib import Path

import numpy as np
import torch
import transformers

import qexport
from qexport.delta.sender import Deltas
from qexport.delta.staged import StagedEngine
from qexport.transfer.bucket import DEFAULT_BUCKET_SIZE, Bucket
from qexport.transfer.sender import Receipt

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
FORMATS = {
    "FP8": {"num_bits": (4, 3), "axis": 0},
    "INT4": {"num_bits": 4, "block_sizes": {-1: 32, "type": "static"}},
}
GIGABIT = 1e9 / 8  # bytes a second


class CopyingEngine(StagedEngine):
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


class Discard:
    """Takes deltas and does nothing with them, which leaves the trainer's work alone to time."""

    def __init__(self):
        self.deltas = Deltas()

    def begin(self, plan, version): ...
    def send(self, bucket): ...
    def commit(self): ...
    def abort(self, error): ...
    def why_no_deltas(self): ...
    def send_patch(self, patch): ...

    def begin_delta(self, plan, version, base):
        return None if base.hash else "it is the first"

    def commit_delta(self, expected, replay):
        return Receipt()


class Link:
    """Passes buckets and patches to `engine` through a loopback socket, at a limited rate."""

    def __init__(self, engine, rate):
        self._engine, self._rate = engine, rate
        with socket.create_server(("127.0.0.1", 0)) as server:
            self._near = socket.create_connection(server.getsockname())
            self._far = server.accept()[0]
        self._near.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def __getattr__(self, name):
        return getattr(self._engine, name)

    def send(self, bucket):
        entries = self._carry(np.frombuffer(json.dumps(bucket.entries).encode(), np.uint8))
        data = torch.from_numpy(self._carry(bucket.data.numpy()))
        self._engine.send(Bucket(data, json.loads(entries.tobytes())))

    def send_patch(self, patch):
        self._engine.send_patch(self._carry(patch))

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


def twin(model, number_format, ranges="static"):
    """A quantized model on the same master weights, so that one training run serves them all."""
    shared = {id(parameter): parameter for parameter in model.parameters()}
    settings = FORMATS[number_format] | ({"type": "dynamic"} if ranges == "dynamic" else {})
    rules = [
        {"quantizer_name": "*", "enable": False},
        {"quantizer_name": "*layers*weight_quantizer", "cfg": settings},
    ]
    return qexport.quantize(copy.deepcopy(model, shared), {"quant_cfg": rules, "algorithm": "max"})


def packed(model):
    return qexport.export_for_rollout(model, layout="compressed-tensors", dtype=torch.bfloat16)


def training(model, lr, steps):
    """Yields after each AdamW step on a new piece of prose."""
    text = " ".join((Path(__file__).parents[1] / "LICENSE").read_text().split())
    ids = transformers.AutoTokenizer.from_pretrained(SMOLLM)(text, return_tensors="pt").input_ids
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr, fused=True)
    for batch in ids.split(64, dim=1)[:steps]:
        model(input_ids=batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield


def processor_seconds(call, *arguments):
    start = time.process_time()
    call(*arguments)
    return time.process_time() - start


def finding(export, target, bucket_size):
    """The processor time that it takes to find, hash and compress a delta."""
    sender = target.deltas.wrap(target, bucket_size)
    sender.begin(export.plan, 0)
    total = sum(processor_seconds(sender.send, bucket) for bucket in export.buckets(bucket_size))
    sender.commit()
    return total


def medians(rows):
    return [statistics.median(column) for column in zip(*rows, strict=True)]


def table(*names):
    print("\n| " + " | ".join(names) + " |\n" + "|---" * len(names) + "|")


def changes(args):
    table(
        *("Weights", "Rate", "Format", "Ranges", "Codes changed", "Delta, kB", "Of the model"),
        *("Finding, copies", "In 4 MiB buckets", "Update, ms", "Pause, ms", "Full update, ms"),
    )
    spare, sizes = (
        torch.ones(2, DEFAULT_BUCKET_SIZE, dtype=torch.uint8),
        (DEFAULT_BUCKET_SIZE, 4 << 20),
    )
    for kind in args.weights:
        for lr in args.rates:
            model = master(kind)
            cells = [(name, ranges) for name in FORMATS for ranges in ("static", "dynamic")]
            twins = [twin(model, *cell) for cell in cells]
            runs = [(e := packed(each), CopyingEngine(e), Discard(), Discard()) for each in twins]
            rows = collections.defaultdict(list)
            for export, engine, *targets in runs:
                export.send(engine, delta=True)
                for target in targets:
                    finding(export, target, DEFAULT_BUCKET_SIZE)
            for _ in training(twins[0], lr, args.steps):
                for cell, (export, engine, *targets) in zip(cells, runs, strict=True):
                    report, full = export.send(engine, delta=True), export.send(engine.receiver())
                    times = (report.seconds, report.paused_seconds, full.seconds)
                    found = [finding(export, *pair) for pair in zip(targets, sizes, strict=True)]
                    out, source = spare[:, : export.plan.total_bytes]
                    one_copy = processor_seconds(out.copy_, source)
                    copies = [each / one_copy for each in found]
                    rows[cell].append((report.changed, report.bytes_sent, *copies, *times))
            for cell, (export, *_) in zip(cells, runs, strict=True):
                changed, nbytes, copies, cached, *times = medians(rows[cell])
                print(
                    f"| {kind} | {lr:.0e} | {' | '.join(cell)} | {changed:.4%}"
                    f" | {nbytes / 1e3:,.0f} | 1/{export.plan.total_bytes / nbytes:,.0f}"
                    f" | {copies:.2f} | {cached:.2f} | "
                    + " | ".join(f"{each * 1e3:.0f}" for each in times)
                    + " |",
                    flush=True,
                )


@torch.no_grad()
def worst(args):
    """Every weight changes, and the buckets go whole."""
    table("Format", "Receiver", "Codes changed", "Full, ms", "Delta, ms", "Ratio")
    model = master("SmolLM2").to(torch.bfloat16)
    for name in FORMATS:
        export = packed(twin(model, name))
        engines = {
            "In this process": (lambda engine: engine, 7),
            "Over 10 Gbit/s": (lambda engine: Link(engine, 10 * GIGABIT), 5),
        }
        for place, (reach, repeats) in engines.items():
            full, delta = (reach(CopyingEngine(export)) for _ in range(2))
            export.send(delta, delta=True)
            rows = []
            for _ in range(repeats):
                for parameter in model.parameters():
                    parameter.neg_()
                report = export.send(delta, delta=True)
                rows.append((report.changed, export.send(full).seconds, report.seconds))
            changed, plain, ours = map(min, zip(*rows, strict=True))
            print(
                f"| {name} | {place} | {changed:.0%} | {plain * 1e3:.0f} | {ours * 1e3:.0f}"
                f" | {ours / plain:.2f} |",
                flush=True,
            )


def link(args):
    table("Format", "Full, ms", "Delta, ms", "Times faster")
    model = master("SmolLM2")
    twins = {name: twin(model, name) for name in FORMATS}
    runs, rows = {}, collections.defaultdict(list)
    for name, quantized in twins.items():
        export = packed(quantized)
        engine = CopyingEngine(export)
        runs[name] = export, Link(engine, GIGABIT), Link(engine.receiver(), GIGABIT)
        export.send(runs[name][1], delta=True)
    for _ in training(twins["FP8"], 1e-6, args.steps):
        for name, (export, staged, plain) in runs.items():
            delta = export.send(staged, delta=True)
            rows[name].append((export.send(plain, bucket_size=16 << 20).seconds, delta.seconds))
    for name in runs:
        full, delta = medians(rows[name])
        print(f"| {name} | {full * 1e3:.0f} | {delta * 1e3:.0f} | {full / delta:.1f} |", flush=True)


def main():
    parts = {part.__name__: part for part in (changes, worst, link)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--rates", type=float, nargs="+", default=[1e-6, 1e-5])
    parser.add_argument("--weights", nargs="+", default=["SmolLM2", "Deviation 0.02"])
    args = parser.parse_args()
    if unknown := set(args.parts) - set(parts):
        parser.error(f"there is no part {unknown.pop()!r}")
    torch.set_num_threads(args.threads)
    for name in args.parts:
        parts[name](args)


if __name__ == "__main__":
    main()
