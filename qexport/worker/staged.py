"""An update that is put together and verified in host memory while the engine serves."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from qexport.errors import TransferError
from qexport.transport import gpu_memory, pinned
from qexport.wire.bucket import Bucket
from qexport.wire.index import PlanIndex
from qexport.wire.patch import Patch
from qexport.wire.plan import Plan
from qexport.wire.sender import Held
from qexport.worker.double_buffer import DoubleBuffer, NamedTensors
from qexport.worker.gpu_copy import GpuCopy, where_memory_allows
from qexport.worker.host_copy import HostCopy
from qexport.worker.loader import Loader
from qexport.worker.shared_copy import CopyFolder

_ROOM_TO_LOAD = 4  # times a bucket: a loader copies it, and builds a layer from that


@dataclass(frozen=True, eq=False)
class _Copy:
    """A worker that is not the writer has no `host_copy`, and maps `file` when it loads."""

    index: PlanIndex
    file: Path | None
    host_copy: HostCopy | None

    def buffer(self) -> DoubleBuffer:
        if self.host_copy is not None:
            return self.host_copy.buffer
        return DoubleBuffer(self.index, self.file, writer=False)

    def views(self) -> list[NamedTensors]:
        """Its tensors, a bucket at a time. They are valid until it is next written."""
        return list(map(self.buffer().views, range(len(self.index.loads))))

    def uploaded(self, device: torch.device) -> Iterator[NamedTensors]:
        """The same in memory of their own on a GPU, without a wait. Not where that is short."""
        buffer = self.buffer()
        for number, (groups, layout) in enumerate(self.index.loads):
            data = None
            if gpu_memory.available(device) >= _ROOM_TO_LOAD * layout.nbytes:
                with contextlib.suppress(torch.OutOfMemoryError):
                    data = gpu_memory.empty(layout.nbytes, device)
            if data is None:
                yield buffer.views(number)
                continue
            for start, run in buffer.runs(np.arange(groups.start, groups.stop)):
                pinned.upload(run, data[start - self.index.bounds[groups.start] :][: len(run)])
            yield layout.view_maker.named(data)

    def remove(self) -> None:
        if self.host_copy is not None and self.file is not None:
            self.file.unlink(missing_ok=True)


class StagedWeights:
    """An update is `stage`, `put` for each bucket or patch, `verify`, `load`, and `keep`.

    Before `keep`, `roll_back` gives it up. If it was loaded, `undo` and `restore` put the last
    version back. It is for one thread at a time.

    Args:
        folder: Where the engine's workers share their copy. Without one, it is this process's.
        device: The engine's. If it is a GPU, the loader gets its tensors there.
    """

    def __init__(
        self, loader: Loader, folder: CopyFolder | None = None, device: torch.device | None = None
    ) -> None:
        self._loader, self._folder = loader, folder
        self._device = device if device is not None and device.type == "cuda" else None
        self._gpu = self._device
        self._gpu_copy: GpuCopy | None = None
        self._is_writer = folder is None or folder.is_writer
        self._kept: _Copy | None = None  # has the version that the engine serves
        self._next: _Copy | None = None  # the same, unless the update orders its tensors otherwise
        self._verified = False
        self._incoming = Held(None)
        self._views: list[NamedTensors] = []  # made by the writer, ahead of the pause

    @property
    def held(self) -> Held | None:
        """The version that patches must be made against. Only the writer knows."""
        if self._kept is not None and self._kept.host_copy is not None:
            return self._kept.host_copy.held
        return Held(None) if self._is_writer else None

    def stage(self, plan: Plan, version: int, *, hashed: bool) -> None:
        """Start afresh. Unless `hashed`, the update takes no patch and cannot be a delta's base."""
        self.roll_back()
        self._gpu = None if plan.is_adapter else self._device  # engines keep those on the host
        fits = self._kept is not None and self._kept.index.fits(plan)
        self._next = self._kept if fits else self._new_copy(PlanIndex(plan))
        if host_copy := self._open().host_copy:
            host_copy.begin(version, hashed=hashed)
        self._incoming = Held(version)
        if not (fits and hashed):
            self._gpu_copy = None
        if self._gpu is not None and hashed:
            self._gpu_copy = where_memory_allows(self._gpu_copy, self._open().index, self._gpu)
        if self._gpu_copy is not None:
            self._gpu_copy.begin()

    def put(self, payload: Bucket | Patch) -> None:
        host_copy, gpu_copy = self._open().host_copy, self._gpu_copy
        if gpu_copy is not None and not isinstance(payload, Patch) and _is_on_gpu(payload):
            self._put_from_gpu(payload, host_copy, gpu_copy)
            return
        if host_copy is not None:
            host_copy.put(payload)
        if gpu_copy is not None:
            gpu_copy.put(payload)

    def put_all(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        if host_copy := self._open().host_copy:
            host_copy.put_all(tensors)

    def verify(self, expected: str | None) -> None:
        """Refuse an update that is incomplete, or whose bytes do not have the hash `expected`."""
        if host_copy := self._open().host_copy:
            host_copy.check(expected)
            self._views = self._open().views()
        if self._gpu_copy is not None:
            self._gpu_copy.complete(self._open().buffer())
        self._verified, self._incoming = True, Held(self._incoming.version, expected)

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """The writer's views of the verified update."""
        return itertools.chain.from_iterable(self._views)

    def require_verified(self) -> None:
        if not self._verified:
            raise TransferError("This update was given up, or has not been verified.")

    def load(self) -> None:
        self.require_verified()
        if self._gpu_copy is not None:
            try:
                self._load(self._gpu_copy.views())
            finally:
                self._gpu_copy.wait()
        elif self._gpu is not None:
            self._load(self._open().uploaded(self._gpu))
        else:
            self._load(self._views or self._open().views())

    def keep(self) -> None:
        self.require_verified()
        copy = self._open()
        if copy.host_copy is not None:
            copy.host_copy.keep()
        if self._gpu_copy is not None:
            self._gpu_copy.keep(self._incoming)
        if self._kept is not None and self._kept is not copy:
            self._kept.remove()
        self._kept, self._next, self._verified, self._views = copy, None, False, []

    def roll_back(self) -> None:
        """Give up the open update, if there is one."""
        copy, self._next, self._verified, self._views = self._next, None, False, []
        if copy is not None and copy is not self._kept:
            copy.remove()
        elif copy is not None and copy.host_copy is not None:
            copy.host_copy.roll_back()
        if copy is not None and self._gpu_copy is not None:
            gpu_copy, self._gpu_copy = self._gpu_copy, None
            gpu_copy.wait()

    def undo(self) -> None:
        """Roll back, and raise unless `restore` would load the last version intact."""
        self.roll_back()
        host_copy = self._require_kept().host_copy
        if host_copy is not None and not host_copy.intact():
            raise _no_copy()

    def restore(self) -> None:
        """From host memory, since the GPU's may be what the update ran out of."""
        self._load(self._require_kept().views())

    def drop(self) -> None:
        """Free the copy, since the engine is getting weights that pass it by."""
        self.roll_back()
        copy, self._kept, self._gpu_copy = self._kept, None, None
        if copy is not None:
            copy.remove()

    def _put_from_gpu(self, bucket: Bucket, host_copy: HostCopy | None, gpu_copy: GpuCopy) -> None:
        """The bucket is its sender's again after one wait: the download's, if there is one."""
        if host_copy is None:
            gpu_copy.put(bucket)
            gpu_copy.wait()
            return
        host_copy.check_bucket(bucket)
        try:
            gpu_copy.put(bucket)  # on the stream that then downloads it
            host_copy.put(bucket)
        except BaseException:
            self._gpu_copy = None  # it has taken what the host copy refused
            gpu_copy.wait()
            raise

    def _new_copy(self, index: PlanIndex) -> _Copy:
        file = None if self._folder is None else self._folder.path / f"weights-{index.key.hex()}"
        if not self._is_writer:
            return _Copy(index, file, None)
        if file is not None:
            file.unlink(missing_ok=True)  # one that a full disk cut short
        return _Copy(index, file, HostCopy(index, file))

    def _load(self, buckets: Iterable[NamedTensors]) -> None:
        self._loader.open()
        for tensors in buckets:
            self._loader.load(list(tensors))
        self._loader.seal()

    def _open(self) -> _Copy:
        if self._next is None:
            raise TransferError("This update was given up, or never started.")
        return self._next

    def _require_kept(self) -> _Copy:
        if self._kept is None:
            raise _no_copy()
        return self._kept


def _is_on_gpu(bucket: Bucket) -> bool:
    """Its data may be anything, since it has not been checked."""
    return isinstance(bucket.data, Tensor) and bucket.data.is_cuda


def _no_copy() -> TransferError:
    return TransferError("The engine has no copy of the version that it served.")
