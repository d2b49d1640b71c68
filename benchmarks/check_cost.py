"""What the checks of exactness add to a steady send.

    python -m benchmarks.check_cost [--engines vllm sglang] [--device cuda]

The checks are timed inside each send, and compared with the rest of that send. Without an engine
the buckets go nowhere, so the send is as short as it can be. SGLang's handshake is timed with
them. vLLM's workers check within the requests that any update starts with, so for it the whole
`begin` stage is counted too.
"""

import argparse
import contextlib
import statistics
import tempfile
import time
from timeit import timeit
from unittest import mock

import torch

import qexport
from benchmarks import shapes
from benchmarks.many_tensors import Nowhere
from qexport.engines import checks
from qexport.engines.sglang import routes
from qexport.engines.sglang.routes import SGLang
from qexport.sources import peaks
from qexport.sources.passes.watch import Watch
from tests.support.engines import serve_sglang, serve_vllm
from tests.support.models import smollm, tokens

CHECKS = ((Watch, "changed"), (Watch, "watch_next"), (Watch, "bypasses"), (peaks, "outgrown"))
CHECKS += ((SGLang, "_check_model"), (SGLang, "_check_workers"))
CHECKS += ((routes, "activation_notes"), (routes, "check_no_activations"), (checks, "check_layout"))
MODELS = {
    "A layer of Qwen3-8B": lambda device: shapes.dense_8b(1, device),
    "SmolLM2-135M": lambda device: smollm().to(device),
    "4,719 tiny weights": lambda device: shapes.many_experts(12, 32, device),
}
SERVERS = {"vllm": serve_vllm, "sglang": serve_sglang}


@contextlib.contextmanager
def timing_checks():
    """Yields a list that gets the seconds of each call."""
    seconds = []

    def timed(check):
        def run(*args):
            start = time.perf_counter()
            result = check(*args)
            seconds.append(time.perf_counter() - start)
            return result

        return run

    with contextlib.ExitStack() as stack:
        for owner, name in CHECKS:
            stack.enter_context(mock.patch.object(owner, name, timed(getattr(owner, name))))
        yield seconds


def measure(label, model, export, sender, repeats, with_begin=False):
    """A pass in training mode comes first, so that there is something to check."""
    model.train()(input_ids=tokens(1, 8).to(model.device))
    rows = []
    for _ in range(repeats + 2):
        with timing_checks() as seconds:
            report = export.send(sender)
        checking = sum(seconds) + (report.stages["begin"] if with_begin else 0)
        rows.append((report.seconds, checking / (report.seconds - checking)))
    send, added = map(statistics.median, zip(*rows[2:], strict=True))
    print(f"| {label} | {send * 1e3:.0f} | {added:.1%} |", flush=True)


def watched_pass(model, repeats):
    """The seconds of a forward pass that is watched, and of the next, which is not."""
    watch, ids, rows = Watch(model.train()), tokens(1, 16).to(model.device), []

    def run():
        model(input_ids=ids).logits.sum().item()

    for _ in range(repeats + 4):  # the first passes are all watched
        watch.watch_next()
        rows.append([timeit(run, number=1), timeit(run, number=1)])
    return map(statistics.median, zip(*rows[4:], strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--recipes", nargs="+", default=["fp8", "int4_w4a16"])
    parser.add_argument("--engines", nargs="*", default=[], choices=SERVERS)
    parser.add_argument("--repeats", type=int, default=15)
    parser.add_argument("--device", type=torch.device, default="cpu")
    options = parser.parse_args()
    print("| Send | ms | The checks add |\n|---|---|---|")
    for name, make in MODELS.items():
        for recipe in options.recipes:
            model = shapes.quantized(make(options.device), recipe)
            export = qexport.export_for_rollout(model, layout="compressed-tensors")
            measure(f"{name}, `{recipe}`", model, export, Nowhere(), options.repeats)
    for engine in options.engines:
        model = shapes.quantized(smollm().to(options.device), "fp8")
        export = qexport.export_for_rollout(model, layout="modelopt")
        with contextlib.ExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            server = stack.enter_context(SERVERS[engine](export.save(f"{folder}/export")))
            keys = {"api_key": server.key} if engine == "sglang" else {}
            sender = stack.enter_context(qexport.connect(engine, server.url, **keys))
            label = f"SmolLM2-135M, `fp8`, into {engine}"
            measure(label, model, export, sender, options.repeats, with_begin=engine == "vllm")
    model = shapes.quantized(smollm().to(options.device), "fp8")
    watched, plain = watched_pass(model, options.repeats)
    print(f"A pass of SmolLM2-135M: {plain * 1e3:.0f} ms, and {watched * 1e3:.0f} ms if watched.")


if __name__ == "__main__":
    main()
