"""What transports have in common."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from qexport.errors import TransferError
from qexport.transport import pinned
from qexport.transport.room import NoRoomError, buffers_take

_SPARE = 0

Handle = dict[str, Any]
"""JSON that tells a worker where to find one bucket."""
Address = dict[str, Any]
"""JSON that a worker gets once, before its first handle."""


class Transport(ABC):
    """A place where the trainer leaves a bucket for any number of readers."""

    name: ClassVar[str]

    def reserve(self, sizes: Sequence[int]) -> None:  # noqa: B027
        """Take the room for an update with buffers of these sizes, or raise `NoRoomError`."""

    @abstractmethod
    def place(self, data: Tensor) -> Any:
        """Make `data` readable until the next call, and say where it is."""

    def handle(self, place: Any, readers: int) -> Handle:
        return dict(place)

    def address(self) -> Address:
        return {}

    def take_back(self) -> None:  # noqa: B027
        """Nothing more is encoded into its memory in this update, so `place` may use that."""

    @abstractmethod
    def release(self) -> None:
        """The update is over, and no reader needs its buckets."""

    def close(self) -> None:
        self.release()


class Slot(NamedTuple):
    """A buffer. Its `owner` is what must live as long as it does."""

    memory: Tensor
    path: Path | None = None
    owner: object = None


class BufferTransport(Transport):
    """A transport through buffers that readers map. They are kept from one update to the next."""

    def __init__(self) -> None:
        self._slots: dict[int, Slot] = {}
        self._allocated = 0
        self._lock = threading.Lock()  # replicas reserve and probe side by side

    @abstractmethod
    def _new(self, nbytes: int) -> Slot: ...

    def _free(self, slot: Slot) -> None:
        if slot.path is not None:
            slot.path.unlink(missing_ok=True)

    def reserve(self, sizes: Sequence[int]) -> None:
        """`allocate` hands them out in this order. `place` copies into one that it has not."""
        with self._lock:
            kept = bool(self._slots.keys() - {_SPARE})  # they may be larger than is needed
            problem = self._take_all(sizes)
            if problem and kept:
                problem = self._take_all(sizes)
        if problem:
            raise NoRoomError(f"{buffers_take(sizes)} {problem}")

    def allocate(self, nbytes: int) -> Tensor:
        """Memory to encode a bucket into, which `place` takes without a copy."""
        self._allocated += 1
        return self._slot(self._allocated, nbytes).memory[:nbytes]

    def place(self, data: Tensor) -> tuple[Slot, int]:
        """The slot that holds `data`, and the offset in it. A spare one takes other data."""
        for slot in self.slots():
            offset = data.data_ptr() - slot.memory.data_ptr()
            if slot.memory.device == data.device and 0 <= offset <= len(slot.memory) - len(data):
                return slot, offset
        with self._lock:
            idle = (slot for _, slot in sorted(self._slots.items()) if self._is_spare(slot))
            fitting = next((slot for slot in idle if len(slot.memory) >= len(data)), None)
            slot = fitting or self._slot(_SPARE, len(data))
        if data.is_cpu and slot.memory.is_cuda:
            pinned.upload(data, slot.memory[: len(data)])
        else:
            slot.memory[: len(data)].copy_(data)
        return slot, 0

    def slots(self) -> list[Slot]:
        """All that a reader may have mapped."""
        return list(self._slots.values())

    def take_back(self) -> None:
        self._allocated = 0

    def release(self) -> None:
        self.take_back()

    def close(self) -> None:
        self._allocated = 0
        while self._slots:
            self._free(self._slots.popitem()[1])

    def _is_spare(self, slot: Slot) -> bool:
        return all(slot is not self._slots.get(it) for it in range(1, self._allocated + 1))

    def _take_all(self, sizes: Sequence[int]) -> str | None:
        """Or none, and then it returns why."""
        try:
            for index, nbytes in enumerate(sizes, 1):
                self._move_best_fit(index, nbytes)
                self._slot(index, nbytes)
        except TransferError as error:
            for index in self._slots.keys() - {_SPARE}:
                self._free(self._slots.pop(index))
            return str(error)
        return None

    def _move_best_fit(self, index: int, nbytes: int) -> None:
        """From a later place, or a delta or a replay would grow the first beside a large last."""
        sizes = sorted((len(slot.memory), at) for at, slot in self._slots.items() if at >= index)
        best = next((at for size, at in sizes if size >= nbytes), None)
        if best is not None and index in self._slots:
            self._slots[index], self._slots[best] = self._slots[best], self._slots[index]

    def _slot(self, index: int, nbytes: int) -> Slot:
        if index in self._slots and len(self._slots[index].memory) < nbytes:
            self._free(self._slots.pop(index))
        if index not in self._slots:
            with torch.inference_mode(False):  # or it could not be written outside that mode
                self._slots[index] = self._new(max(nbytes, 1))
        return self._slots[index]


class Reader(ABC):
    """A worker's end of a transport. It is made from the trainer's address."""

    @abstractmethod
    def fetch(self, handle: Handle, nbytes: int, seconds: float) -> Tensor:
        """The bucket's bytes. They stay valid until the worker answers."""

    def reserve(self, nbytes: int) -> None:  # noqa: B027
        """Raise unless there is room to fetch a bucket of that size."""

    def prefetch(self, handle: Handle, nbytes: int, seconds: float) -> None:  # noqa: B027
        """Start on the next `fetch` on another thread, if that would have to wait for a network."""

    def greet(self, seconds: float) -> None:  # noqa: B027
        """Start to show the trainer, on another thread, that the link between them is up."""

    def is_busy(self) -> bool:
        """Whether that other thread is still at work. Raises if its work has failed."""
        return False

    def release(self) -> None:  # noqa: B027
        """The update is over. Most readers hold nothing between buckets."""

    def close(self) -> None:
        self.release()


class WorkerInfo(NamedTuple):
    """A worker's place in its engine. It joins a trainer's group inside `joining`."""

    rank: int
    device: torch.device
    joining: Callable[[], AbstractContextManager[object]] = nullcontext
