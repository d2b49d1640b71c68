"""An engine whose one worker is a real handler in a second process, on a GPU."""

import contextlib
import hashlib
import json
import multiprocessing
import threading

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from qexport.transport.base import WorkerInfo
from qexport.worker.handler import UpdateHandler
from tests.support.cuda import simulator
from tests.support.engines.workers import Workers


@contextlib.contextmanager
def side_stream():
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        yield
    torch.cuda.current_stream().wait_stream(stream)


def fingerprint(tensor):
    raw = tensor.detach().contiguous().reshape(-1).view(torch.uint8)
    return hashlib.sha256(raw.cpu().numpy()).hexdigest()


class _Model:
    def __init__(self):
        self.weights = {}

    def check(self, plan):
        return []

    def open(self):
        self.weights = {}

    def load(self, tensors):
        self.weights |= {name: fingerprint(tensor) for name, tensor in tensors}

    def seal(self):
        pass


def _serve(pipe, index):
    torch.cuda.set_device(index)
    model, mappings, open_handle = _Model(), [], torch.UntypedStorage._new_shared_cuda

    def noted(*handle):
        storage = open_handle(*handle)
        mappings.append(StorageWeakRef(storage))
        return storage

    torch.UntypedStorage._new_shared_cuda = staticmethod(noted)
    handler = UpdateHandler(model, WorkerInfo(0, torch.device("cuda", index)), alone=True)
    while True:
        if (text := pipe.recv()) is not None:
            pipe.send(handler.handle(text))
        else:
            mapped = sum(not each.expired() for each in mappings)
            pipe.send({"weights": model.weights, "opened": len(mappings), "mapped": mapped})


class GpuWorker(Workers):
    """`tamper` may change each message on its way, and `told` overrides the worker's status."""

    is_remote = True

    def __init__(self, index, tamper=lambda message: None, **told):
        self.version, self.tamper, self.told = "default", tamper, told
        context = multiprocessing.get_context("fork" if simulator.installed() else "spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, index), daemon=True)
        self._process.start()
        theirs.close()
        self._lock = threading.RLock()

    def collective_rpc(self, method, args):
        message = json.loads(args[0])
        with self._lock:  # as an engine takes its calls in turn
            self.tamper(message)
            reply = self._ask(json.dumps(message))
        return [reply | self.told if message["op"] == "status" else reply]

    def state(self):
        """Its `weights`, the GPU buffers that it has `opened`, and those still `mapped`."""
        return self._ask(None)

    def kill(self):
        self._process.kill()
        self._process.join()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.kill()

    def _ask(self, text):
        with self._lock:
            self._pipe.send(text)
            return self._pipe.recv()
