"""Streams and events.

Every operation runs at once. Vector clocks record what a GPU would have been free to reorder, so a
race is reported on every run rather than on an unlucky one.
"""

import functools
import threading
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from tests.support.cuda.counting import caller, count
from tests.support.cuda.memory import PAGEABLE, Memory, memory
from tests.support.cuda.state import CPU, local, resolve

_lock = threading.RLock()


class RaceError(RuntimeError):
    """Two uses of one storage, at least one a write, that nothing puts in order."""


class Event:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.clock: dict[Event, int] = {}

    def learn(self, other: "Event") -> None:
        with _lock:
            self.clock |= {s: n for s, n in other.clock.items() if n > self.clock.get(s, 0)}

    def record(self, stream: "Stream | None" = None) -> "Event":
        self.clock = dict((stream or current_stream()).clock)
        return self

    def wait(self, stream: "Stream | None" = None) -> None:
        (stream or current_stream()).learn(self)

    def query(self) -> bool:
        HOST.learn(self)
        return True

    def synchronize(self) -> None:
        if local.sync_is_error:
            raise RuntimeError("called a synchronizing CUDA operation")
        count("sync")
        HOST.learn(self)


class Stream(Event):
    """Its `clock` says how much of each stream's work is certain to precede its next operation."""

    wait_event = wait_stream = Event.learn
    cuda_stream = 0

    def __init__(self, device: Any = None, **kwargs: Any) -> None:
        self.device, self.clock = resolve(device), {}
        streams.append(self)

    def record_event(self, event: Event | None = None) -> Event:
        return (event or Event()).record(self)

    def is_capturing(self) -> bool:
        return False

    def use(self, reads: Iterable[Tensor], writes: Iterable[Tensor]) -> None:
        """Enqueue one operation. Raises if it may overlap an earlier one that conflicts."""
        self.touch([(memory(t), False) for t in reads] + [(memory(t), True) for t in writes])

    def touch(self, uses: Iterable[tuple[Memory, bool]]) -> None:
        with _lock:
            self.learn(HOST)
            tick = self.clock[self] = self.clock.get(self, 0) + 1
            for mark, writing in ((mark, w) for mark, w in uses if mark is not PAGEABLE):
                here = caller()
                for (other, wrote), (when, there) in mark.uses.items():
                    if (writing or wrote) and self.clock.get(other, 0) < when:
                        first, second = ("write" if it else "read" for it in (wrote, writing))
                        raise RaceError(f"The {second} at {here} races the {first} at {there}.")
                mark.uses[self, writing] = tick, here


streams: list[Stream] = []
HOST = Stream(CPU)
default_stream = functools.cache(Stream)


def current_stream(device: Any = None) -> Stream:
    device = resolve(device)
    return local.streams.get(device) or default_stream(device)
