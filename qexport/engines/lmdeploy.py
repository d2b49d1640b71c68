"""Updates for an unmodified LMDeploy server with the PyTorch backend.

LMDeploy has no pause. It is put to sleep, which also drops its cache, and woken in two steps.
"""

import contextlib
import functools
import itertools
import math
import time
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing import reductions

from qexport.engines import checks, plain
from qexport.engines.base import EngineRoutes, Settings, Status
from qexport.engines.group import WeightUpdateGroup
from qexport.engines.http import RefusedError, Server
from qexport.engines.outgoing import OutgoingBucket, Transports
from qexport.errors import UnsupportedError
from qexport.formats.dtypes import dtype_named
from qexport.transport import cuda_ipc, pinned
from qexport.transport.base import Slot
from qexport.transport.cuda_ipc import CudaIpc
from qexport.transport.deadline import Deadline
from qexport.transport.process_group import gpu_uuid
from qexport.wire.bucket import Bucket, Entry
from qexport.wire.config import check_no_activations
from qexport.wire.plan import Plan

TRANSPORTS = ("cuda-ipc", "broadcast")
DEVICE_TYPE = "cuda"
_RUNNING = "lmdeploy:num_requests_running"


class LMDeploy(EngineRoutes):
    def __init__(
        self, url: object, settings: Settings, transports: Transports, deadline: Deadline
    ) -> None:
        super().__init__(settings, transports, deadline)
        plain.check_transport(settings, "LMDeploy", TRANSPORTS)
        if settings.pause and (settings.in_flight == "keep" or not settings.flush_cache):
            raise UnsupportedError(
                "LMDeploy is paused by sleeping, which ends its requests and drops its cache."
                ' It has neither in_flight="keep" nor flush_cache=False.'
            )
        self._server = Server(url, settings.api_key, deadline)
        self.name, self.device = self._server.name, transports.device
        self._group = WeightUpdateGroup.of(self._server, settings, deadline)
        self._state: dict[str, Any] = {}
        self._version: int | None = None
        self._weights_ready = False
        self._unanswered: Slot | None = None

    def status(self) -> Status:
        self._state = self._server.get("/update_weights_from_ipc")
        if self._state.get("backend") != "pytorch":
            raise UnsupportedError(
                f"Its {self._state.get('backend')} backend takes weights only once. Start it with"
                " --backend pytorch."
            )
        self._check_executor()
        # LMDeploy keeps no version, so this connection does.
        return Status(self._version, bool(self._state.get("is_sleeping")))

    def prepare(self, plan: Plan) -> list[str]:
        checks.check_layout(plan, "LMDeploy")
        check_no_activations(plan, "LMDeploy")
        models = self._server.get("/v1/models")["data"]
        self._plan, notes = plan, checks.check_folder(plan, [each["id"] for each in models])
        self._weights_ready = "weights" not in self._state["sleeping_tags"]
        if not self.settings.pause and not self._weights_ready:
            raise UnsupportedError("Its weights are asleep. POST /wakeup?tags=weights first.")
        waits = self.settings.pause and self.settings.in_flight == "wait"
        if waits and not self._state["is_sleeping"] and self._server.gauge(_RUNNING) is None:
            notes.append("LMDeploy has no /metrics to wait on, so running requests were ended.")
        self._ranks = len(self._state["worker_ranks"])
        self.transport_name = self._choose_transport()
        if self.transport_name == "broadcast":
            self._join()
        shares = self.transport_name == "cuda-ipc" and self.device.type == "cuda"
        self.transport = self.transports.get(CudaIpc, self.device) if shares else None
        return notes

    def reserve(self, buffers: Sequence[int] | None) -> list[str]:
        """One more, since a bucket is sorted by dtype and then copied."""
        return super().reserve(buffers and [*buffers, max(buffers)])

    def pause(self) -> None:
        if not self._state["is_sleeping"]:
            while self.settings.in_flight == "wait" and self._server.gauge(_RUNNING):
                time.sleep(min(0.1, self.deadline.left("the running requests")))
            self._server.post("/sleep", level=1)
        elif self._weights_ready:
            return
        else:
            # An engine started empty says that it sleeps, but cannot be woken until it has slept.
            self._server.post("/sleep", level=2)
        self._weights_ready = False
        self._server.post("/wakeup", tags="weights")
        self._weights_ready = True

    def start(self, version: int) -> None:
        """LMDeploy has no such step."""

    def load(self, outgoing: OutgoingBucket) -> None:
        bucket = plain.checkpoint_part(outgoing.bucket, self._plan)
        if not bucket.entries:
            return
        packed = outgoing.once("by dtype", lambda: _by_dtype(bucket, self.device))
        if self.transport_name == "broadcast":
            for part in _runs(packed.data, packed.entries):
                self._broadcast(part)
            return
        slot, offset = Slot(packed.data), 0
        if isinstance(transport := self.transport, CudaIpc):
            slot, offset = outgoing.once(transport, lambda: transport.place_and_wait(packed.data))
        self._unanswered = slot  # a request that arrives late must still find it
        try:
            for payload in _payloads(slot, offset, packed.entries):
                self._post_tensors([payload] * self._ranks, finished=False)
        except RefusedError:
            self._unanswered = None
            raise
        self._unanswered = None

    def finish(self) -> None:
        if self.transport_name == "cuda-ipc":
            self._post_tensors(plain.pickled({"metadata": []}), finished=True)
        else:
            self._post_manifest(Bucket(torch.empty(0), []), finished=True)

    def flush(self) -> None:
        """Sleeping dropped the cache."""

    def set_version(self, version: int) -> None:
        self._version = version

    def resume(self) -> None:
        self._server.post("/wakeup", **({"tags": "kv_cache"} if self._weights_ready else {}))

    def cancel(self, maybe_written: bool) -> bool:
        return not maybe_written

    def close(self) -> None:
        self._unanswered = None
        with contextlib.closing(self._server):
            self._group.close()

    def _check_executor(self) -> None:
        """Only Ray's takes weights. Asked to end a group that never was, the others crash."""
        try:
            self._server.post("/destroy_weights_update_group", {"group_name": "qexport-none"})
        except RefusedError as error:
            if error.status == 500:
                raise UnsupportedError(
                    "Its executor has no weight updates. Start it with"
                    " --distributed-executor-backend ray."
                ) from None
            if error.status != 400:
                raise

    def _choose_transport(self) -> str:
        if self.device.type != DEVICE_TYPE:
            raise UnsupportedError(
                f"LMDeploy takes weights from a GPU only, and the trainer is on {self.device}."
                " Pass `device`."
            )
        if self.settings.transport != "auto":
            return self.settings.transport
        # NCCL refuses two ranks on one GPU, and a shared GPU proves a shared host.
        shared = f"GPU-{gpu_uuid(self.device)}" in self._state["device_uuids"]
        return "cuda-ipc" if shared else "broadcast"

    def _broadcast(self, part: Bucket) -> None:
        request = functools.partial(self._post_manifest, part, finished=False)
        with plain.nccl_advice(self.device, untried=self._version is None):
            self._group.broadcast(request, part.data)

    def _post_tensors(self, payloads: str | list[str], finished: bool) -> None:
        body = {"load_format": "flattened_bucket", "finished": finished}
        self._server.post("/update_weights", {"serialized_named_tensors": payloads, **body})

    def _post_manifest(self, part: Bucket, finished: bool) -> None:
        body = {
            "load_format": "flattened_bucket",
            "finished": finished,
            "group_name": self._group.name,
        }
        self._server.post("/update_weights_from_distributed", {**plain.manifest(part), **body})

    def _join(self) -> None:
        if self._group.is_open:
            with contextlib.suppress(RefusedError):
                # An empty bucket loads nothing, and is refused by a server that has restarted.
                self._post_manifest(Bucket(torch.empty(0), []), finished=False)
                return
        self._group.join(self._ranks, self.device)


def _by_dtype(bucket: Bucket, device: torch.device) -> Bucket:
    """Each dtype's tensors together, with no gaps. The widest come first, so all are aligned."""

    def order() -> plain.Listing:
        ranked = sorted(bucket.entries, key=lambda it: it["dtype"])
        return plain.Listing(sorted(ranked, key=lambda it: -dtype_named(it["dtype"]).itemsize))

    entries = plain.derived(bucket.entries, _by_dtype, order)
    return plain.without_gaps(Bucket(pinned.moved(bucket.data, device), entries))


def _runs(data: Tensor, entries: list[Entry]) -> Iterator[Bucket]:
    """LMDeploy's buckets hold one dtype each."""

    def split() -> Iterator[tuple[slice, plain.Listing]]:
        for _, members in itertools.groupby(entries, lambda entry: entry["dtype"]):
            run = list(members)
            start, end = run[0]["offset"], run[-1]["offset"] + run[-1]["nbytes"]
            moved = plain.Listing({**it, "offset": it["offset"] - start} for it in run)
            yield slice(start, end), moved

    for span, run in plain.derived(entries, _runs, lambda: list(split())):
        yield Bucket(data[span], run)


def _payloads(slot: Slot, offset: int, entries: list[Entry]) -> list[str]:
    memory = cuda_ipc.shareable(slot) if slot.memory.is_cuda else slot.memory
    return [_payload(part) for part in _runs(memory[offset:], entries)]


def _metadata(part: Bucket, dtype: torch.dtype) -> list[SimpleNamespace]:
    return [
        SimpleNamespace(
            name=entry["name"],
            shape=torch.Size(entry["shape"]),
            dtype=dtype,
            start_idx=entry["offset"] // dtype.itemsize,
            end_idx=(entry["offset"] + entry["nbytes"]) // dtype.itemsize,
            numel=math.prod(entry["shape"]),
        )
        for entry in part.entries
    ]


def _payload(part: Bucket) -> str:
    """A pickle for any rank. Its offsets count elements."""
    data = part.data.view(dtype_named(part.entries[0]["dtype"]))
    metadata = plain.derived(part.entries, _metadata, lambda: _metadata(part, data.dtype))
    rebuild, arguments = reductions.reduce_tensor(data)
    if data.is_cuda:
        arguments = cuda_ipc.uncounted(arguments)
    handle = (rebuild, cuda_ipc.for_older_torch(arguments))
    return plain.pickled({"flattened_tensor": handle, "metadata": metadata})
