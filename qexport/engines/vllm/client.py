"""Updates for a vLLM that has qexport's plugin."""

import contextlib
import json
import logging
import secrets
from collections.abc import Iterator
from typing import Any

import httpx
import torch

from qexport.engines import plain
from qexport.engines.outgoing import OutgoingBucket, Transports
from qexport.engines.replica import EngineRoutes, Settings, Status
from qexport.engines.vllm.builtin import BuiltinNccl
from qexport.engines.vllm.control import Control, HeldControl, ServerControl
from qexport.errors import TransferError, UnsupportedError
from qexport.transport.base import Handle, Transport
from qexport.transport.broadcast import BroadcastRoot, nccl_version
from qexport.transport.cuda_ipc import CudaIpc
from qexport.transport.deadline import Deadline
from qexport.transport.direct import Direct
from qexport.transport.files import Directory, SharedMemory, shared_memory_free
from qexport.wire.bucket import DEFAULT_BUCKET_SIZE
from qexport.wire.plan import Plan
from qexport.worker.handler import PROTOCOL_VERSION, READERS, Reply
from qexport.worker.vllm import BACKEND, LABEL_METHOD, WORKER_METHOD

log = logging.getLogger(__name__)

_START = """Start it with weight_transfer_config {"backend": "qexport"}"""
# Before 0.30, vLLM's own backend meets a trainer through pickles in a store.
_OLDEST: dict[str | None, tuple[int, int]] = {BACKEND: (0, 24), "nccl": (0, 30)}


def open_engine(
    target: Any,
    settings: Settings,
    transports: Transports,
    deadline: Deadline,
    plugin: "type[Plugin]",
) -> EngineRoutes:
    if not isinstance(target, str | httpx.URL):
        return plugin(HeldControl(target, deadline), settings, transports, deadline)
    control = ServerControl(target, settings, deadline)
    backend = (control.config.get("weight_transfer_config") or {}).get("backend")
    kinds: dict[str | None, Any] = {BACKEND: plugin, "nccl": BuiltinNccl}
    if backend not in kinds:
        problem = f'has the weight-transfer backend {backend!r}. {_START}, or "nccl".'
    elif control.release and control.release < _OLDEST[backend]:
        problem = (
            "is vLLM {}.{}. Updates through the backend {!r} take vLLM {}.{} or later.".format(
                *control.release, backend, *_OLDEST[backend]
            )
        )
        if control.release >= _OLDEST[BACKEND]:
            problem += f" With qexport installed beside it, this one will do. {_START}."
    else:
        return kinds[backend](control, settings, transports, deadline)
    control.close()
    raise UnsupportedError(f"{control.name} {problem}")


class Plugin(EngineRoutes):
    """Speaks the protocol of `qexport.worker.handler` to every worker."""

    def __init__(
        self, control: Control, settings: Settings, transports: Transports, deadline: Deadline
    ) -> None:
        super().__init__(settings, transports, deadline)
        plain.check_transport(settings, "vLLM", tuple(READERS))
        self.name, self.pausable = control.name, control.pausable
        self._control = control
        self._sender, self._update = secrets.token_hex(8), 0
        self._workers: list[Reply] = []
        self._checked: tuple[Plan, list[str]] | None = None
        self._group: BroadcastRoot | None = None
        self._readers = 0

    def status(self) -> Status:
        try:
            status = self._control.status()
            self._workers = self._ask("status")
        except TransferError as error:
            if WORKER_METHOD not in str(error) and LABEL_METHOD not in str(error):
                raise
            raise UnsupportedError(f"It does not run qexport's plugin. {_START}.") from error
        return Status(status.version, status.halted or self._any("mixed"))

    def prepare(self, plan: Plan) -> list[str]:
        if self._checked is None or self._checked[0] is not plan or not self._every("known"):
            replies = self._ask("check", plan=plan.to_json())
            self._checked = plan, [note for reply in replies for note in reply["notes"]]
        broken = self._group is not None and not self._group.is_open
        if broken or self.transport_name is None or not self._every("attached"):
            self._attach(plan)
        return [*self._checked[1], *self._control.wake_weights()]

    def pause(self) -> None:
        self._control.pause()

    def start(self, version: int) -> None:
        self._update += 1
        self._ask("start")

    def load(self, outgoing: OutgoingBucket) -> None:
        if self._group is None:
            self._ask("load", shipment=self._shipment(outgoing, self.transport))
            return
        shipment = self._shipment(outgoing, None)
        self._group.send(
            self.deadline, lambda: self._ask("load", shipment=shipment), outgoing.bucket.data
        )

    def finish(self) -> None:
        self._ask("finish")

    def flush(self) -> None:
        assert self._checked is not None
        config = self._checked[0].config
        self._control.flush(multimodal="vision_config" in config or "audio_config" in config)

    def set_version(self, version: int) -> None:
        self._control.set_label(str(version))

    def resume(self) -> None:
        self._control.resume()

    def cancel(self, maybe_written: bool) -> bool:
        replies = self._ask("cancel")
        # An engine that an earlier update left mixed was found halted, and is not resumed.
        return not any(reply["written"] for reply in replies)

    def close(self) -> None:
        with contextlib.closing(self._control):
            self._leave()
            if self._checked is not None:
                self._ask("detach")

    def _attach(self, plan: Plan) -> None:
        """Take the first transport through which every worker can read."""
        self._leave()
        self._readers = self._control.world_size(len(self._workers))
        on_gpu = self.transports.device.type == "cuda" == self._workers[0]["device"]
        self.device = self.transports.device if on_gpu else torch.device("cpu")
        names = list(self._candidates(plan, on_gpu))
        for name in names:
            try:
                self._attach_by(name)
            except (TransferError, RuntimeError) as error:
                if name == names[-1]:
                    raise TransferError(
                        f"The {name} transport does not reach it: {error}"
                    ) from error
                log.info("%s cannot use %s: %s", self.name, name, error)
            else:
                self.transport_name = name
                return

    def _candidates(self, plan: Plan, on_gpu: bool) -> Iterator[str]:
        if self.settings.transport != "auto":
            yield self.settings.transport
            return
        if isinstance(self._control, HeldControl) and not self._control.is_remote:
            yield "direct"
        if on_gpu:
            yield "cuda-ipc"
        if shared_memory_free() >= min(2 * plan.total_bytes, 3 * DEFAULT_BUCKET_SIZE):
            yield "shared-memory"
        yield "broadcast"

    def _attach_by(self, name: str) -> None:
        if name == "broadcast":
            self._check_nccl()
            address = self.settings.address or self._control.own_address()
            seconds = self.deadline.left("the invitation")
            self._group = BroadcastRoot(
                address, self.settings.port, self._readers, self.device, seconds
            )
            outgoing = self.transports.probe()
            fields = {"transport": name, "shipment": self._shipment(outgoing, None)}
            self._group.gather(
                self.deadline,
                lambda ticket: self._ask("attach", address=ticket, **fields),
                outgoing.bucket.data,
            )
            return
        if name == "cuda-ipc" and self.transports.device.type != "cuda":
            raise UnsupportedError("cuda-ipc needs the trainer on a GPU. Pass `device`.")
        media: dict[str, Any] = {
            "direct": (Direct,),
            "cuda-ipc": (CudaIpc, self.transports.device),
            "shared-memory": (SharedMemory,),
            "directory": (Directory, self.transports.directory),
        }
        transport = self.transports.transport(*media[name])
        probe = self._shipment(self.transports.probe(), transport)
        self._ask("attach", transport=name, address=transport.address(), shipment=probe)
        self.transport = transport

    def _check_nccl(self) -> None:
        ours, theirs = nccl_version(self.device), self._workers[0].get("nccl")
        if ours and theirs and ours != theirs:
            raise UnsupportedError(
                f"It has NCCL {theirs} and the trainer {ours}, and a broadcast needs the same on"
                ' both sides. Install the same torch, or connect with device="cpu" to use gloo.'
            )

    def _leave(self) -> None:
        if self._group is not None:
            self._group.close()
        self._group = self.transport = self.transport_name = None

    def _shipment(self, outgoing: OutgoingBucket, transport: Transport | None) -> Handle:
        return {
            "ticket": {} if transport is None else outgoing.ticket(transport, self._readers),
            "nbytes": outgoing.bucket.data.numel(),
            "hash": outgoing.digest(),
            "entries": outgoing.bucket.entries,
        }

    def _ask(self, op: str, **fields: Any) -> list[Reply]:
        message = {
            "protocol": PROTOCOL_VERSION,
            "op": op,
            "sender": self._sender,
            "update": self._update,
            "seconds": self.deadline.left(op),
            **fields,
        }
        replies = self._control.call_workers(WORKER_METHOD, json.dumps(message))
        for rank, reply in enumerate(replies):
            if "error" in reply:
                worker = f"Worker {rank}: " if len(replies) > 1 else ""
                raise (UnsupportedError if reply["refused"] else TransferError)(
                    worker + reply["error"]
                )
        return replies

    def _every(self, key: str) -> bool:
        return all(reply[key] for reply in self._workers)

    def _any(self, key: str) -> bool:
        return any(reply[key] for reply in self._workers)
