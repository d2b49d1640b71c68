"""Pins host memory that torch did not allocate, so that a GPU copies straight into it."""

import logging
import weakref

import torch
from torch import Tensor

from qexport.transport.deadline import in_background

log = logging.getLogger(__name__)

_FOR_EVERY_GPU = 1  # cudaHostRegisterPortable


class PageLock:
    """`memory`, flat bytes, is pinned while this lives, if the process uses a GPU."""

    def __init__(self, memory: Tensor) -> None:
        if not torch.cuda.is_initialized():
            return
        register, where = torch.cuda.cudart().cudaHostRegister, memory.data_ptr()
        # CUDA keeps each thread's last error, and torch would raise it at the next kernel.
        code = int(in_background(register, where, len(memory), _FOR_EVERY_GPU).result())
        if code:
            log.warning(
                "Shared memory cannot be pinned (CUDA error %d), so copies from the GPU will be"
                " several times slower. Raise `ulimit -l`, or lower `bucket_size`.",
                code,
            )
        else:
            # It holds the mapping too: CUDA would take a later one at that address for this one.
            weakref.finalize(self, _unlock, memory).atexit = False


def _unlock(memory: Tensor) -> None:
    if torch.cuda.is_initialized():  # it is not in a fork
        torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())
