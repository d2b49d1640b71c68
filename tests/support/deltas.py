"""A trainer of plain tensors and an engine that copies them, for quick tests of deltas."""

import collections
import os
import signal

import torch

from qexport.engines.local.in_process import InProcessEngine
from qexport.export.export import state_of
from qexport.export.saved import export_of
from qexport.formats import Scheme
from qexport.formats.dtypes import dtype_named
from qexport.wire.bucket import bucket_layouts
from qexport.wire.plan import Plan, TensorSpec
from tests.support.cuda import simulator
from tests.support.numbers import same_bits

# name, shape, dtype, group, role. `embed` spans three blocks.
TENSORS = [
    ("embed", (1100, 1000), "bfloat16", 0, "values"),
    ("q", (64, 100), "float8_e4m3fn", 1, "codes"),
    ("q_scale", (), "float32", 1, "scales"),
    ("k", (33, 7), "int32", 1, "codes"),
    ("empty", (0, 4), "float32", 2, "values"),
    ("norm", (3,), "bfloat16", 3, "values"),
    ("up", (300, 301), "bfloat16", 4, "values"),
    ("down", (301, 100), "float32", 5, "values"),
]
SCHEMES = {"q": Scheme("fp8"), "k": Scheme("int4", (1, 8)), "up": Scheme("fp8"), "down": None}
SMALL = [("embed", (70, 1000), "bfloat16", 0, "values"), *TENSORS[1:]]  # for Triton's interpreter
BUCKET_SIZE = 150_000  # four buckets


def plan_of(tensors=TENSORS):
    specs = [
        TensorSpec(name, shape, dtype, name, name, *rest) for name, shape, dtype, *rest in tensors
    ]
    return Plan("folded", True, "bfloat16", {"model_type": "toy"}, tuple(specs), SCHEMES)


class Trainer:
    """Its weights are random bytes. `history` has a copy of each version that it tried to send."""

    def __init__(self, seed=0, plan=None, device="cpu"):
        self.device = device
        self.plan, self.version, self.history = plan or plan_of(), 0, {}
        self.restart()
        self._random = torch.Generator().manual_seed(seed)
        self.raw = {spec.name: self._bytes(spec.nbytes, 0) for spec in self.plan.tensors}
        self.history[0] = self.weights()

    def restart(self):
        """A new export. Its buckets are made here, since an encoder refuses bytes that are NaN."""
        self.export = export_of(self.plan, lambda spec: self.weights()[spec.name])
        state_of(self.export).stream.buckets = lambda _, __, size, *more, **how: self.buckets(size)

    def weights(self):
        return {
            spec.name: torch.empty(spec.shape, dtype=dtype_named(spec.dtype))
            if not spec.nbytes
            else self.raw[spec.name].clone().view(dtype_named(spec.dtype)).view(spec.shape)
            for spec in self.plan.tensors
        }

    def step(self, share=0.001, names=None):
        """Change about this share of the bytes, and at least one in each tensor."""
        for name in names or self.raw:
            raw = self.raw[name]
            if share == 1:
                raw ^= self._bytes(len(raw), 1)
            elif len(raw):
                at = torch.randint(len(raw), (1 + int(share * len(raw)),), generator=self._random)
                raw[at] ^= self._bytes(len(at), 1)
        return self

    def buckets(self, bucket_size=BUCKET_SIZE):
        weights = self.weights()
        for layout in bucket_layouts(self.plan.tensors, bucket_size):
            buffer = torch.full((layout.nbytes,), 0xAA, dtype=torch.uint8)
            for out, spec in zip(layout.open(buffer), layout.specs, strict=True):
                out.copy_(weights[spec.name])
            yield layout.bucket(buffer.to(self.device))

    def send(self, sender, *, delta=True, bucket_size=BUCKET_SIZE, version=None, timeout=30):
        self.version = self.version + 1 if version is None else version
        self.history[self.version] = self.weights()
        options = {"bucket_size": bucket_size, "timeout": timeout, "delta": delta}
        return self.export.send(sender, version=self.version, **options)

    def _bytes(self, count, least):
        return torch.randint(least, 256, (count,), dtype=torch.uint8, generator=self._random)


class Engine(InProcessEngine):
    """`on_load(name)` is called before each tensor is copied."""

    def __init__(self, trainer, device="cpu"):
        self.weights = {name: it.to(device) for name, it in trainer.weights().items()}
        self.on_load = lambda name: None
        super().__init__(trainer.plan, trainer.weights().items(), torch.device(device))

    def served(self):
        with self._serving():
            return {name: tensor.cpu() for name, tensor in self.weights.items()}

    def host_copy(self):
        return self._staged._kept.host_copy

    def _check(self, tensors):
        """It takes any values."""

    def _load(self, tensors):
        for name, tensor in tensors.items():
            self.on_load(name)
            self.weights[name].copy_(tensor)
        if any(tensor.is_cuda for tensor in self.weights.values()):
            torch.cuda.synchronize()


def same(left, right):
    left, right = dict(left), dict(right)
    return left.keys() == right.keys() and all(
        left[name].shape == right[name].shape
        and (not left[name].numel() or same_bits(left[name], right[name]))
        for name in left
    )


def costs(*modules):
    """What the simulator has charged to qexport, or to these modules, since the last call."""
    found, prefixes = collections.Counter(), modules or ("qexport.",)
    for (kind, line), amount in simulator.counts.items():
        found[kind] += amount * line.startswith(prefixes)
    simulator.counts.clear()
    return found


def is_full(receipt):
    return any(note.startswith("Sent in full") for note in receipt.notes)


def in_child(work):
    """The exit code of `work` in a forked process: 0 if it returns."""
    if not (pid := os.fork()):
        try:
            torch.set_num_threads(1)
            work()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def die():
    os.kill(os.getpid(), signal.SIGKILL)
