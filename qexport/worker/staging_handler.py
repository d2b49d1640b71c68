"""A worker's end of staged updates, which extend the protocol of `qexport.worker.handler`.

The trainer sends `stage`, a `load` for every bucket or patch, and `verify`, all while the engine
serves. Then it pauses the engine and sends `finish`, and `keep` once every worker has loaded. If
one has not, `undo` and then `restore` put the last version back.
"""

from torch import Tensor

from qexport.errors import TransferError
from qexport.transport.base import WorkerInfo
from qexport.wire.bucket import DEFAULT_BUCKET_SIZE, Bucket, bucket_layouts
from qexport.worker.handler import Loader, Message, Reply, UpdateHandler
from qexport.worker.host_copy import HostCopy
from qexport.worker.shared_copy import SharedHostCopy


class StagingEndpoint(UpdateHandler):
    """An endpoint that also takes staged updates. `alone`: it is its engine's only worker."""

    def __init__(self, loader: Loader, worker: WorkerInfo, *, alone: bool = False) -> None:
        super().__init__(loader, worker)
        self._alone = alone
        self._depot: SharedHostCopy | None = None
        self._staged: tuple[str, int] | None = None  # the update that the depot has open
        self._verified = False
        self._restorable = False  # the depot's last version is the one that the engine served

    @property
    def _host_copy(self) -> HostCopy | None:
        return self._depot.host_copy if self._depot else None

    def _status(self, message: Message) -> Reply:
        return super()._status(message) | {"held": self._host_copy and list(self._host_copy.held)}

    def _stage(self, message: Message) -> None:
        if message.version is None:
            raise TransferError("A staged update needs a version.")
        self._start(message)
        assert self._receiver is not None
        if self._depot is None:
            self._depot = SharedHostCopy(message.sender, alone=self._alone, seconds=message.seconds)
        restorable, self._restorable = self._restorable, False
        self._restorable = self._depot.open(self._receiver.plan) and restorable
        if self._host_copy:
            self._host_copy.begin(message.version, hashed=message.hashed)
        self._staged, self._verified = (message.sender, message.update), False

    def _load(self, message: Message) -> None:
        if not self._is_staged(message):
            return super()._load(message)
        self._current(message)
        data = self._fetch(message, self._limit)  # on every worker: a broadcast needs them all
        assert message.shipment is not None
        if self._host_copy and message.shipment.entries:
            self._host_copy.put(Bucket(data, message.shipment.entries))
        elif self._host_copy:
            self._host_copy.apply(data.to("cpu", copy=True).numpy())
        return None

    def _verify(self, message: Message) -> None:
        self._current(message)
        self._require_staged(message)
        if self._host_copy:
            self._host_copy.check(message.hash)
        self._verified = True

    def _finish(self, message: Message) -> None:
        if not self._is_staged(message):
            return super()._finish(message)
        self._current(message)
        if not self._verified:
            raise TransferError("The update has not been verified.")
        self._written_by = (message.sender, message.update)
        return self._load_image()

    def _keep(self, message: Message) -> None:
        self._current(message)
        self._require_staged(message)
        if self._host_copy:
            self._host_copy.keep()
        self._update = self._staged = None
        self._restorable = True

    def _cancel(self, message: Message) -> Reply:
        if self._host_copy and self._is_staged(message):
            self._host_copy.roll_back()
        return super()._cancel(message)

    def _undo(self, message: Message) -> None:
        self._cancel(message)
        self._require_staged(message)
        if not self._restorable or (self._host_copy and not self._host_copy.intact()):
            raise TransferError("The engine has no copy of the version that it served.")

    def _restore(self, message: Message) -> None:
        self._require_staged(message)
        if self._update is not None or not self._restorable:
            raise TransferError("The update has not been undone.")
        if self._written_by == (message.sender, message.update):
            self._load_image()
            self._written_by = None

    def _write(self, tensors: list[tuple[str, Tensor]]) -> None:
        """An update that is not staged leaves the depot behind, so that frees its memory."""
        if self._depot is not None:
            self._depot.empty()
        self._restorable = False
        super()._write(tensors)

    def _load_image(self) -> None:
        assert self._depot is not None
        buffer = self._depot.buffer()
        self.mixed = True
        self._loader.open()
        for layout in bucket_layouts(buffer.index.plan.tensors, DEFAULT_BUCKET_SIZE):
            self._loader.load(list(buffer.tensors(layout.specs)))
        self._loader.seal()
        self.mixed = False

    def _is_staged(self, message: Message) -> bool:
        return self._staged == (message.sender, message.update)

    def _require_staged(self, message: Message) -> None:
        if not self._is_staged(message):
            raise TransferError("This update is not staged, or is over.")
