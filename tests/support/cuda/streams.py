"""Streams and events.

Every operation runs at once. Vector clocks record what a GPU would have been free to reorder, so a
race is reported on every run rather than on an unlucky one.
"""

import functools
import threading
import time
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
    """Its `clock` says how much of each stream's work is certain to precede it."""

    def __init__(self, enable_timing: bool = False, *args: Any, **kwargs: Any) -> None:
        self.clock: dict[Stream, int] = {}
        self.timed, self.time = enable_timing, 0.0

    def learn(self, other: "Event") -> None:
        with _lock:
            self.clock |= {s: n for s, n in other.clock.items() if n > self.clock.get(s, 0)}

    def follows(self, stream: "Stream", tick: int) -> bool:
        """Whether work enqueued here now must follow that operation of `stream`."""
        return self.clock.get(stream, 0) >= tick or HOST.clock.get(stream, 0) >= tick

    def record(self, stream: "Stream | None" = None) -> "Event":
        self.clock, self.time = dict((stream or current_stream()).clock), time.perf_counter()
        return self

    def wait(self, stream: "Stream | None" = None) -> None:
        (stream or current_stream()).learn(self)

    def query(self) -> bool:
        """Work that the host has not waited for is unfinished the first time that it asks."""
        with _lock:
            done = all(_POLLED.follows(*each) for each in self.clock.items())
            (HOST if done else _POLLED).learn(self)
        count("poll", not done)
        return done

    def synchronize(self) -> None:
        if local.sync_is_error:
            raise RuntimeError("called a synchronizing CUDA operation")
        count("sync")
        HOST.learn(self)

    def elapsed_time(self, end: "Event") -> float:
        """The host's milliseconds, which say nothing of a GPU's."""
        if not (self.timed and end.timed):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if not all(HOST.follows(*each) for each in end.clock.items()):
            raise RuntimeError("Both events must be completed before calculating elapsed time.")
        return 1000 * (end.time - self.time)


class Stream(Event):
    """A queue of work. NCCL's is of this class: its tensors are kept alive for it."""

    wait_event = wait_stream = Event.learn
    needs_recording = False

    def __init__(self, device: Any = None, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        self.device, self.cuda_stream = resolve(device), id(self)
        self.freed: list[tuple[Stream, int, str]] = []
        streams.append(self)

    def record_event(self, event: Event | None = None) -> Event:
        return (event or Event()).record(self)

    def is_capturing(self) -> bool:
        return False

    def use(self, reads: Iterable[Tensor], writes: Iterable[Tensor]) -> None:
        """Enqueue one operation. Raises if it may overlap an earlier one that conflicts."""
        self.touch([(memory(t), False) for t in reads] + [(memory(t), True) for t in writes])

    def touch(self, uses: Iterable[tuple[Memory, bool]]) -> None:
        if not (uses := [each for each in uses if each[0] is not PAGEABLE]):
            return
        here = caller()
        with _lock:
            tick = self.clock[self] = self.clock.get(self, 0) + 1
            for mark, writing in uses:
                for (other, wrote), (when, there) in mark.uses.items():
                    if other is not self and (writing or wrote) and not self.follows(other, when):
                        first, second = ("write" if it else "read" for it in (wrote, writing))
                        raise RaceError(f"The {second} at {here} races the {first} at {there}.")
                mark.uses[self, writing] = tick, here

    def allocating(self) -> None:
        """torch gives a stream its own freed blocks again at once, whoever still uses them."""
        while self.freed:
            other, when, there = self.freed.pop()
            if not self.follows(other, when):
                self.freed.clear()
                raise RaceError(
                    f"The allocation at {caller()} may reuse memory that was freed while another"
                    f" stream used it, at {there}, with no record_stream and no wait."
                )


class TorchStream(Stream):
    """`torch.cuda.Stream`."""

    needs_recording = True

    def __enter__(self) -> "TorchStream":
        local.entered.append((local.streams, local.index))
        set_stream(self)
        return self

    def __exit__(self, *error: Any) -> None:
        local.streams, local.index = local.entered.pop()


streams: list[Stream] = []
HOST, _POLLED = Stream(CPU), Event()


@functools.cache
def default_stream(device: Any) -> TorchStream:
    stream = TorchStream(device)
    stream.cuda_stream = 0
    return stream


def current_stream(device: Any = None) -> TorchStream:
    device = resolve(device)
    return local.streams.get(device) or default_stream(device)


def set_stream(stream: Stream | None) -> None:
    if stream is not None:
        local.streams, local.index = local.streams | {stream.device: stream}, stream.device.index


def finish_everything() -> None:
    """Between tests, so that none is blamed for what another left running."""
    for stream in streams:
        HOST.learn(stream)
