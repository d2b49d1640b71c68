"""A mixture's plan and buckets without a model, and a reader of buckets that is not qexport's."""

import gc
import sys

import torch

from qexport.wire.bucket import bucket_layouts
from qexport.wire.plan import Plan, TensorSpec


def mixture(experts=4, layers=2):
    specs, group = [], 0
    for layer in range(layers):
        name, group = f"layers.{layer}.norm.weight", group + 1
        specs.append(TensorSpec(name, (8,), "bfloat16", name, name, group))
        for expert in range(experts):
            group += 1
            for part, rows, cols in (("gate", 4, 8), ("up", 4, 8), ("down", 8, 4)):
                name = f"layers.{layer}.experts.{expert}.{part}.weight"
                specs += [
                    TensorSpec(f"{name}_packed", (rows, cols), "uint8", name, name, group, "codes"),
                    TensorSpec(f"{name}_scale", (rows, 1), "int16", name, name, group, "scales"),
                    TensorSpec(f"{name}_2", (), "int32", name, name, group, "global_scale"),
                ]
    return Plan("folded", True, "bfloat16", {}, tuple(specs))


def random_buckets(plan, bucket_size=1 << 20, device="cpu", seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [
        it.bucket(torch.randint(1, 64, (it.nbytes,), generator=generator).to(device, torch.uint8))
        for it in bucket_layouts(plan.tensors, bucket_size)
    ]


def described(tensors):
    return {
        name: (str(it.dtype), list(it.shape), bytes(it.cpu().flatten().view(torch.uint8).tolist()))
        for name, it in tensors
    }


def contents(plan, buckets):
    """What `described` must give. Tensors follow each other at multiples of 64 bytes."""
    data, found, start = b"".join(bytes(it.data.tolist()) for it in buckets), {}, 0
    for spec in plan.tensors:
        found[spec.name] = f"torch.{spec.dtype}", list(spec.shape), data[start:][: spec.nbytes]
        start += spec.nbytes + -spec.nbytes % 64
    return found


def update(sender, plan, buckets, version=1):
    sender.begin(plan, version)
    for bucket in buckets:
        sender.send(bucket)
    sender.commit()


def lines_run(call):
    """How many lines of qexport's `call` runs on this thread."""
    lines = 0

    def trace(frame, event, argument):
        nonlocal lines
        lines += event == "line"
        return trace if frame.f_globals.get("__name__", "").startswith("qexport.") else None

    before = sys.gettrace()
    gc.disable()  # or other objects' finalizers would count
    sys.settrace(trace)
    try:
        call()
    finally:
        sys.settrace(before)
        gc.enable()
    return lines
