# ruff: noqa: SLF001  (torch shares memory by name through private calls only)
"""Memory that SGLang's unpickler maps, and the pickles that name it."""

import torch
from torch import Tensor
from torch.multiprocessing import reductions

from qexport.engines import plain
from qexport.errors import TransferError
from qexport.transport.base import BufferTransport, Slot
from qexport.transport.cuda_ipc import for_older_torch, shareable, uncounted
from qexport.transport.page_lock import PageLock
from qexport.transport.shared_memory import SHARED_MEMORY, shared_memory_free


class TorchSharedMemory(BufferTransport):
    """torch's own segments, the one kind that SGLang's unpickler maps by name.

    They are private to the user, and torch's manager process removes them after a crash.
    """

    name = "shared-memory"

    def _new(self, nbytes: int) -> Slot:
        if nbytes > shared_memory_free():
            raise TransferError(
                f"/dev/shm has no room for a bucket of {nbytes:,} bytes."
                ' Enlarge it, lower `bucket_size`, or connect with transport="broadcast".'
            )
        storage = torch.UntypedStorage._new_using_filename_cpu(nbytes)
        # torch counts readers, and a request that fails would leave its count too high. With one
        # count that is never returned, removing the segment is always left to `_free`.
        storage._shared_incref()
        path = SHARED_MEMORY / storage._share_filename_cpu_()[1].decode().lstrip("/")
        memory = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
        return Slot(memory, path, PageLock(memory))


def pickled_view(slot: Slot) -> plain.PickledCall:
    """What unpickles, in SGLang, as a view of the slot. In host memory, it is for one reader."""
    memory = slot.memory
    if memory.is_cuda:
        # SGLang numbers GPUs in its own way, and its `rebuild_cuda_tensor` takes a UUID.
        reduce = getattr(reductions, "_reduce_tensor_original", reductions.reduce_tensor)
        rebuild, arguments = reduce(shareable(slot))
        arguments = for_older_torch(uncounted(arguments))
        uuid = str(torch.cuda.get_device_properties(memory.device).uuid)
        return plain.PickledCall(rebuild, *arguments[:6], uuid, *arguments[7:])
    storage = memory.untyped_storage()
    name = storage._share_filename_cpu_()
    storage._shared_incref()  # the reader takes this count over
    mapped = plain.PickledCall(reductions.rebuild_storage_filename, torch.UntypedStorage, *name)
    typed = plain.PickledCall(reductions.rebuild_typed_storage, mapped, torch.uint8)
    return plain.PickledCall(
        reductions.rebuild_tensor, Tensor, typed, (0, memory.shape, (1,), False)
    )
