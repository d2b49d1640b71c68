"""Stand-ins for NCCL and CUDA IPC, for both ends of protocols that have no CPU form."""

import datetime
import functools
import hashlib
import os
import tempfile

import torch
import torch.distributed as dist


def new_id():
    descriptor, path = tempfile.mkstemp(prefix="gloo-")
    os.close(descriptor)
    return path.encode().ljust(128, b"\0")


class Gloo:
    def __init__(self, unique_id, rank, size):
        store = dist.FileStore(unique_id.rstrip(b"\0").decode(), size)
        options = dist.ProcessGroupGloo._Options()
        options._timeout = datetime.timedelta(seconds=60)
        options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        self.gloo = dist.ProcessGroupGloo(store, rank, size, options)

    def broadcast(self, tensor, src, stream=None):
        self.gloo.broadcast(tensor.reshape(-1).view(torch.uint8), src).wait()

    def destroy(self):
        self.gloo = None


class TrainerCommunicator:
    """In place of `qexport.transport.nccl.Communicator`."""

    unique_id = staticmethod(new_id)

    def __init__(self, device):
        self._group = None

    def join(self, unique_id, rank, size, seconds):
        self._group, self._rank = Gloo(unique_id, rank, size), rank

    def broadcast(self, pieces, seconds):
        for piece in pieces:
            self._group.broadcast(piece, self._rank)

    def close(self):
        self._group = None


def reduce_tensor(tensor):
    """A function and arguments, of which the seventh is the device, as for a CUDA tensor."""
    data = bytearray(tensor.view(torch.uint8).numpy())
    return functools.partial(_rebuild, data), (tensor.dtype, *[None] * 14)


def _rebuild(data, dtype, *ignored):
    return torch.frombuffer(data, dtype=dtype)


def describe(tensor):
    data = tensor.reshape(-1).view(torch.uint8).numpy().tobytes()
    return [str(tensor.dtype), list(tensor.shape), hashlib.sha256(data).hexdigest()]
