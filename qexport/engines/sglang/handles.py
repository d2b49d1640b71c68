"""Memory that SGLang's unpickler maps, and the pickles that name it."""

import torch
from torch import Tensor
from torch.multiprocessing import reductions

from qexport.engines import plain
from qexport.engines.sglang.leftovers import Links
from qexport.transport.base import Slot
from qexport.transport.cuda_ipc import for_older_torch, shareable, uncounted
from qexport.transport.shared_memory import SharedMemory

_HEADER = 64
_READERS = 1 << 30


class TorchSharedMemory(SharedMemory):
    """Laid out as torch's own segments, the one kind that SGLang's unpickler maps by name.

    Their header counts readers, and the last removes the segment. This count never runs out.
    """

    def _new(self, nbytes: int) -> Slot:
        slot = super()._new(_HEADER + nbytes)
        slot.memory[:_HEADER].view(torch.int32)[0] = _READERS
        return slot._replace(memory=slot.memory[_HEADER:])


def pickled_view(slot: Slot, links: Links) -> plain.PickledCall:
    """What unpickles, in SGLang, as a view of the slot."""
    memory = slot.memory
    if memory.is_cuda:
        # SGLang numbers GPUs in its own way, and its `rebuild_cuda_tensor` takes a UUID.
        reduce = getattr(reductions, "_reduce_tensor_original", reductions.reduce_tensor)
        rebuild, arguments = reduce(shareable(slot))
        arguments = for_older_torch(uncounted(arguments))
        uuid = str(torch.cuda.get_device_properties(memory.device).uuid)
        return plain.PickledCall(rebuild, *arguments[:6], uuid, *arguments[7:])
    assert slot.path is not None
    # With no manager named, a scheduler uses its own. It would keep a trainer's alive for good.
    segment = b"", links.add(slot.path).encode(), len(memory)
    mapped = plain.PickledCall(reductions.rebuild_storage_filename, torch.UntypedStorage, *segment)
    typed = plain.PickledCall(reductions.rebuild_typed_storage, mapped, torch.uint8)
    return plain.PickledCall(
        reductions.rebuild_tensor, Tensor, typed, (0, memory.shape, (1,), False)
    )
