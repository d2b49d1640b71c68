"""An engine of several workers in this process: real handlers around models that only record."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import torch

from qexport.transport.base import WorkerInfo
from qexport.wire.bucket import bucket_layouts
from qexport.wire.plan import Plan, TensorSpec
from qexport.worker.handler import UpdateHandler

PLAN = Plan(
    layout="folded",
    keep_attrs=True,
    dtype="float32",
    config={},
    tensors=tuple(TensorSpec(f"w{i}", (1024,), "float32", "", f"w{i}", i) for i in range(3)),
)


class Model:
    def __init__(self, delay=0.0):
        self.weights, self.events, self.delay = {}, [], delay

    def check(self, plan):
        return []

    def open(self):
        self.events.append("open")

    def load(self, tensors):
        time.sleep(self.delay)
        self.weights |= {name: tensor.clone() for name, tensor in tensors}

    def seal(self):
        self.events.append("seal")

    def values(self):
        return [tensor.unique().tolist() for tensor in self.weights.values()]


class Workers:
    """Has the methods of a `vllm.LLM`. `tamper` may change each message on its way.

    Without `layouts`, the workers ask for every bucket's entries, as the first release's do.
    """

    def __init__(self, *delays, tamper=lambda message: None, layouts=True):
        self.models = [Model(delay) for delay in delays or (0,)]
        infos = [WorkerInfo(rank, torch.device("cpu")) for rank in range(len(self.models))]
        self.handlers = list(map(UpdateHandler, self.models, infos))
        self.version, self.tamper = "default", tamper
        self.layouts = layouts

    def collective_rpc(self, method, args):
        message = json.loads(args[0])
        self.tamper(message)
        with ThreadPoolExecutor(len(self.handlers)) as pool:
            replies = list(pool.map(lambda each: each.handle(json.dumps(message)), self.handlers))
        if not self.layouts:
            for reply in replies:
                reply.pop("layouts", None)
        return replies

    def reset_prefix_cache(self, *flags):
        return True

    def wake_up(self, tags):
        return True

    def get_weight_version(self):
        return self.version

    def update_weight_version(self, version):
        self.version = version


def send(sender, first=1.0, version=1):
    """One update of three buckets through one buffer, each filled with the next number."""
    sender.begin(PLAN, version)
    buffer = sender.allocate(4096)
    for index, layout in enumerate(bucket_layouts(PLAN.tensors, 4096)):
        layout.open(buffer)[0].fill_(first + index)
        sender.send(layout.bucket(buffer))
    return sender.commit()
