"""The extra memory of one `send`, beside the promised bound and beside holding the whole export.

    python -m benchmarks.export_memory [--device cuda]

On a CPU it is the growth of the process's peak resident size, which needs Linux.
"""

import argparse
import collections
import ctypes
import re
from pathlib import Path

import torch
import transformers

import qexport
from benchmarks import shapes

BUCKET_SIZE = 16 << 20


def peak_growth(run, device):
    """How far memory rises above what is in use now, in bytes."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        run()
        return torch.cuda.max_memory_allocated(device) - before

    def peak():
        return int(re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) << 10

    ctypes.CDLL(None).malloc_trim(0)  # so that freed memory cannot hide new use
    Path("/proc/self/clear_refs").write_text("5")
    before = peak()
    run()
    return peak() - before


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--recipe", default="int4_w4a16")
    args = parser.parse_args()

    print("| Layout | Layers | A send, MB | The bound, MB | The whole export, MB |")
    print("|---" * 5 + "|")
    for layers in (4, 40):
        config = transformers.Qwen3Config(
            vocab_size=256,
            hidden_size=1536,
            intermediate_size=4096,
            num_hidden_layers=layers,
            num_attention_heads=12,
            num_key_value_heads=4,
        )
        model = shapes.quantized(shapes.filled(config, args.device), args.recipe)
        for layout in ("compressed-tensors", "folded"):
            collections.deque(
                qexport.export_for_rollout(model, layout=layout), maxlen=0
            )  # compiles
            export = qexport.export_for_rollout(model, layout=layout)
            receiver = qexport.Receiver(export.plan, lambda tensors: None)
            group = max(
                len(b.data) for b in qexport.export_for_rollout(model, layout=layout).buckets(1)
            )
            sizes = (
                peak_growth(
                    lambda e=export, r=receiver: e.send(r, bucket_size=BUCKET_SIZE), args.device
                ),
                2 * BUCKET_SIZE + group,
                peak_growth(lambda e=export: dict(e), args.device),
            )
            print(f"| {layout} | {layers} | " + " | ".join(f"{n / 1e6:.0f}" for n in sizes) + " |")


if __name__ == "__main__":
    main()
