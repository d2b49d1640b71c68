"""The trainer's side of the transports. Replicas share it, so a bucket is placed only once."""

import secrets
import threading
from collections.abc import Callable, Collection, Hashable, Sequence
from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch

from qexport.transport import gpu_memory
from qexport.transport.base import Handle, Transport
from qexport.transport.buffers import HostPool, Lease
from qexport.transport.room import NoRoomError, buffers_take
from qexport.wire.bucket import ALIGNMENT, Bucket, BucketLayout, digest_of, layout_of, with_data
from qexport.wire.digest import digest
from qexport.wire.messages import LayoutRef
from qexport.wire.plan import Plan

T = TypeVar("T")


class OutgoingBucket:
    """A bucket on its way to every replica."""

    def __init__(self, bucket: Bucket) -> None:
        self.bucket = with_data(bucket, bucket.data.detach())
        self._digest = digest_of(bucket)
        self._made: dict[Hashable, Any] = {}
        self._lock = threading.RLock()

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """What `make` returns, made by the first replica that asks."""
        with self._lock:
            if key not in self._made:
                self._made[key] = make()
            return self._made[key]

    def digest(self, known: Collection[str] = ()) -> str:
        if self._digest is not None and self._digest.partition(":")[0] in known:
            return self._digest
        return self.once(("digest", *known), lambda: digest(self.bucket.data, known))

    def handle(self, transport: Transport, readers: int) -> Handle:
        return transport.handle(
            self.once(transport, lambda: transport.place(self.bucket.data)), readers
        )


class LayoutRefs:
    """Says what a bucket holds, to workers that have `plan` and take a layout for entries."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._numbers = {spec.name: number for number, spec in enumerate(plan.tensors)}
        self._refs: WeakKeyDictionary[BucketLayout, LayoutRef | None] = WeakKeyDictionary()

    def find(self, bucket: Bucket) -> LayoutRef | None:
        """`None` for a bucket that is no run of the plan's tensors: it needs its entries."""
        layout = layout_of(bucket)
        if layout is None or not layout.specs:
            return None
        if layout not in self._refs:
            first, count = self._numbers.get(layout.specs[0].name, 0), len(layout.specs)
            planned = self._plan.tensors[first : first + count] == tuple(layout.specs)
            ref = LayoutRef(first=first, count=count, key=layout.key) if planned else None
            self._refs[layout] = ref
        return self._refs[layout]


class Transports:
    """Makes each transport when a replica first needs it.

    Attributes:
        device: The trainer's GPU, or the CPU.
        directory: A directory that the engines' hosts share with this one, if the user named one.
    """

    def __init__(self, device: torch.device, directory: Path | None) -> None:
        self.device, self.directory = device, directory
        self._made: dict[type[Transport], Transport] = {}
        self._probe: OutgoingBucket | None = None
        self._pool = HostPool()
        self._lease: Lease | None = None
        self._lock = threading.Lock()

    def allocate(self, nbytes: int, device: torch.device) -> torch.Tensor:
        """Private memory, for transports that have none of their own."""
        self._lease = self._lease or self._pool.lease(device, pinned=self.device.type == "cuda")
        return self._lease.allocate(nbytes)

    def reserve(self, sizes: Sequence[int], device: torch.device) -> None:
        """For `allocate` on a GPU, where torch's cache keeps them until then."""
        with self._lock:
            try:
                [gpu_memory.empty(size, device) for size in sizes]
            except torch.OutOfMemoryError:
                raise NoRoomError(
                    f"{buffers_take(sizes)} {device} has no room for them. Lower `bucket_size`, or"
                    ' connect with device="cpu".'
                ) from None

    def get(self, kind: type[Transport], *arguments: Any) -> Transport:
        with self._lock:
            if kind not in self._made:
                self._made[kind] = kind(*arguments)
            return self._made[kind]

    def probe(self) -> OutgoingBucket:
        """Random bytes. A transport works if a worker can read them through it."""
        with self._lock:
            if self._probe is None:
                noise = bytearray(secrets.token_bytes(ALIGNMENT))
                self._probe = OutgoingBucket(Bucket(torch.frombuffer(noise, dtype=torch.uint8), []))
            return self._probe

    def take_back(self) -> None:
        """For replicas that fell behind, whose buckets are copied into the update's buffers."""
        with self._lock:
            for transport in self._made.values():
                transport.take_back()

    def release(self) -> None:
        if self._lease is not None:
            self._lease.release()
        self._probe = self._lease = None
        for transport in self._made.values():
            transport.release()

    def close(self) -> None:
        self._pool, self._lease = HostPool(), None
        while self._made:
            self._made.popitem()[1].close()
