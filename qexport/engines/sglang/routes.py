"""Updates for an SGLang server, through its own routes. Its workers may run qexport's plugin."""

import contextlib
import functools
import secrets
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch

from qexport.engines import checks, plain
from qexport.engines.base import EngineRoutes, Settings, Status
from qexport.engines.http import RefusedError, Server
from qexport.engines.lease import RenewedLease, UpdateLease
from qexport.engines.outgoing import OutgoingBucket, Transports
from qexport.engines.sampling import Sampler, SamplingRequest
from qexport.engines.sglang import plugin, processes, sampling, unaided
from qexport.engines.sglang.checkpoints import Checkpoints
from qexport.engines.sglang.choice import Reach, from_disk_only
from qexport.engines.sglang.group import SGLangGroup
from qexport.engines.sglang.handles import TorchSharedMemory, pickled_view
from qexport.engines.sglang.layers import activation_notes, kinds
from qexport.engines.sglang.leftovers import Links
from qexport.engines.sglang.pause import Pause
from qexport.errors import TransferError, UnsupportedError
from qexport.formats.dtypes import dtype_named
from qexport.transport.base import Slot
from qexport.transport.cuda_ipc import CudaIpc
from qexport.transport.deadline import Deadline
from qexport.transport.room import NoRoomError
from qexport.wire.bucket import Bucket, Entry
from qexport.wire.config import check_config, check_dtype, check_no_activations, check_quantization
from qexport.wire.plan import Plan
from qexport.worker.sglang import MARK
from qexport.worker.sglang.handshake import RequestMark

TRANSPORTS = ("cuda-ipc", "shared-memory", "broadcast", "directory", "http")
_LAST_WAIT = 2.0
_TARGET = {"selector": "target"}  # by default, SGLang also loads into a speculative draft
_STORED_PREFIXES = (
    "SGLang's flush leaves the prefixes in its HiCache storage, which the old weights computed."
    " Start it without --hicache-storage-backend."
)


class SGLang(EngineRoutes):
    def __init__(
        self, url: object, settings: Settings, transports: Transports, deadline: Deadline
    ) -> None:
        super().__init__(settings, transports, deadline)
        plain.check_transport(settings, "SGLang", TRANSPORTS)
        self._server = Server(url, settings.api_key, deadline)
        self.name = self._server.name
        self.staged = settings.transport == "directory"
        self._group = SGLangGroup(self._server, settings)
        self._links, self._sender = Links(self.name), secrets.token_hex(8)
        self._checkpoints: Checkpoints | None = None
        self._model: dict[str, Any] = {}
        self._label = self._found = ""  # as last read, and as this update found it
        self._tokenizer_workers: int | None = None
        self._unanswered: Slot | None = None
        self._marked = self._has_plugin = self._repacked_twice = False

    def status(self) -> Status:
        self._model = self._server.get("/model_info")
        if not isinstance(self._model, dict) or "model_path" not in self._model:
            raise UnsupportedError("It does not answer as SGLang does.")
        self._label = self._label_of(self._server, self._model)
        return plain.status_from(self._label)

    def new_lease(self) -> UpdateLease:
        self._server.guard = None
        workers, _ = plugin.ask(self._server)
        if not workers or not all(each.leases for each in workers):
            return super().new_lease()
        tell = functools.partial(plugin.tell, self._server)
        lease = RenewedLease(tell, self._sender, self.deadline)
        self._server.guard = lease.confirm
        return lease

    def prepare(self, plan: Plan) -> list[str]:
        checks.check_layout(plan, "SGLang")
        check_no_activations(plan, "SGLang")
        info = self._server.get("/server_info")
        notes = self._check_model(plan, info) + self._check_workers(plan, info)
        notes += activation_notes(plan)
        self._plan, self._ranks = plan, info["tp_size"] * info.get("pp_size", 1)
        self._tokenizer_workers = info.get("tokenizer_worker_num", 1)
        self._found, self._started = self._label, str(info.get("startup_time"))
        self._pause = Pause(
            self._server, self.settings, self._request_mark(), from_disk=from_disk_only(info)
        )
        reach = Reach(self._server, info, self._told, self.transports.device)
        name, device, slower = reach.choose(plan, self.settings.transport, self.transport_name)
        self._use(name, device)
        notes += slower
        if info.get("speculative_algorithm"):
            notes.append("SGLang's draft model was not updated.")
        if info.get("hicache_storage_backend") and self.settings.flush_cache:
            notes.append(_STORED_PREFIXES)
        return notes

    def reserve(self, buffers: Sequence[int] | None) -> list[str]:
        notes: list[str] = []
        while True:
            try:
                return notes + super().reserve(buffers)
            except NoRoomError as error:
                if self.settings.transport != "auto":
                    raise
                name = "shared-memory" if self.transport_name == "cuda-ipc" else "broadcast"
                notes.append(f"The weights go to {self.name} by {name}, which is slower. {error}")
            self._use(name, torch.device("cpu"))  # NCCL may be what `prepare` passed over

    def pause(self) -> None:
        self._pause.take(half_written=plain.status_from(self._found).halted)

    def start(self, version: int) -> None:
        self._marked = self._repacked_twice = False
        if self._checkpoints is not None:
            self._checkpoints.start(self._plan)
            return
        self._mark()
        self._links.sweep()  # the schedulers have answered, so they are past any earlier request
        body = {**_TARGET, **self._for_plugin()}
        try:
            self._server.post("/begin_weight_update", body)
        except RefusedError as error:
            if "already open" not in str(error):
                raise
            if self._leaves_sessions_open():
                return
            self._repacked_twice = bool(kinds(self._plan))  # by the end of another client's
            self._end_session()
            self._server.post("/begin_weight_update", body)

    def load(self, outgoing: OutgoingBucket) -> None:
        bucket = plain.checkpoint_part(outgoing.bucket, self._plan)
        common = {
            "load_format": "flattened_bucket",
            "flush_cache": False,
            **_TARGET,
            **self._fence(),
        }
        if not bucket.entries:
            return
        if self._checkpoints is not None:
            self._checkpoints.add(bucket)
            return
        entries = bucket.entries
        entries = plain.derived(entries, _renamed, lambda: _renamed(self._plan, entries))
        bucket = Bucket(bucket.data, entries)
        if self.transport_name == "broadcast":
            packed = outgoing.once("without gaps", lambda: plain.without_gaps(bucket))
            body = {**plain.manifest(packed), "group_name": self._group.name, **common}
            route = "/update_weights_from_distributed"
            with plain.nccl_advice(self.device, untried=not self._group.is_tried):
                self._group.broadcast(lambda: self._server.post(route, body), packed.data)
            self._group.is_tried = True
        else:
            payloads = [self._payload(outgoing, bucket)] * self._ranks
            body = {"serialized_named_tensors": payloads, **common}
            try:
                self._server.post("/update_weights_from_tensor", body)
            except RefusedError as error:
                self._unanswered = None
                if error.status == 400:  # any other may be a proxy's
                    self._links.remove()
                raise
            self._unanswered = None
            self._links.remove()

    def verify(self, expected: str | None) -> None:
        if self._checkpoints is not None:  # a full disk shows before the pause
            self._folder = self._checkpoints.finish()

    def finish(self) -> None:
        if self._checkpoints is None:
            self._server.post("/end_weight_update", self._fence())
            return
        self._mark()
        self._end_session()
        body = {"model_path": str(self._folder), "flush_cache": False}
        self._server.post("/update_weights_from_disk", body | self._for_plugin())
        self._checkpoints.keep()

    def flush(self) -> None:
        self._server.post("/flush_cache")

    def set_version(self, version: int) -> None:
        self._set_label(str(version))

    def resume(self) -> None:
        self._pause.resume()

    def cancel(self, maybe_written: bool) -> bool:
        if self._checkpoints is not None:
            self._checkpoints.discard()
        if maybe_written or self._repacked_twice:
            return False
        if not self.staged and not self._leaves_sessions_open():
            self._end_session()
        elif not self.staged and unaided.begin_changes_layers(self._plan, self._launch):
            return False
        if self._marked:
            self._set_label(self._found)
        return True

    def close(self) -> None:
        self._unanswered = None
        with contextlib.closing(self._server):
            self._remove_links()
            if self._checkpoints is not None:
                self._checkpoints.close()
            self._group.close()

    def sampler(self, request: SamplingRequest) -> Sampler:
        server = self._server.within(request.timeout)

        def version() -> int | None:
            return plain.status_from(self._label_of(server, server.get("/model_info"))).version

        return sampling.sampler(server, request.sampling)._replace(version=version)

    def _label_of(self, server: Server, model: dict[str, Any]) -> str:
        """A tokenizer worker knows only the labels set through it. A scheduler gets them all."""
        if self._tokenizer_workers != 1:
            with contextlib.suppress(RefusedError):  # as by a gateway that is only sampled
                info = server.get("/server_info")
                self._tokenizer_workers = info.get("tokenizer_worker_num", 1)
                if self._tokenizer_workers != 1:
                    model = model | (info.get("internal_states") or [{}])[0]
        return str(model.get("weight_version"))

    def _check_model(self, plan: Plan, info: dict[str, Any]) -> list[str]:
        check_config(plan, {**plan.config, "model_type": self._model.get("model_type")})
        if info.get("quantization"):
            check_quantization(plan, info["quantization"])
        if info.get("dtype", "auto") != "auto":
            check_dtype(plan, info["dtype"])
        # After a load from disk, `model_path` names a temporary folder that may be gone.
        folders = (self._model["model_path"], info.get("model_path"))
        notes = checks.check_folder(plan, folders, info.get("json_model_override_args"))
        if info.get("dtype") == "auto" and (config := checks.read_config(info.get("model_path"))):
            dtype = config.get("dtype") or config.get("torch_dtype") or "float32"
            check_dtype(plan, "float16" if dtype == "float32" else dtype)  # SGLang's rule
        return notes

    def _check_workers(self, plan: Plan, info: dict[str, Any]) -> list[str]:
        workers, why_absent = plugin.ask(self._server, **self._fence())
        self._has_plugin = bool(workers)
        self._groups = workers[0].groups if workers and self._fence() else None
        self._told = [getattr(each, "environment", None) or {} for each in workers] or [{}]
        if workers:
            return plugin.check(plan, workers)
        if self.staged and info.get("speculative_algorithm") not in (None, "NGRAM"):
            raise UnsupportedError(
                "From disk, SGLang would load this checkpoint into its draft model too."
                f" {why_absent}, or connect without `directory`."
            )
        self._launch = unaided.Launch(info, self._environment(info) if kinds(plan) else {})
        return unaided.check(plan, self._launch, why_absent)

    def _environment(self, info: dict[str, Any]) -> dict[str, str]:
        """What the server tells of it, or else what all servers on this host have in common."""
        if told := (info.get("internal_states") or [{}])[0].get("env_vars"):
            return told
        schedulers = processes.find() if self._server.is_on_this_host() else []
        found = [set((processes.environment(each) or {}).items()) for each in schedulers]
        return dict(set.intersection(*found)) if found else {}

    def _for_plugin(self) -> dict[str, str]:
        return self._fence() or ({"rid": MARK} if self._has_plugin else {})

    def _fence(self) -> dict[str, str]:
        """With this, the plugin refuses a request that arrives after its lease has ended."""
        mark = self._request_mark()
        return {"rid": mark.rid} if mark else {}

    def _request_mark(self) -> RequestMark | None:
        token = self.lease.token
        seconds = max(self.deadline.remaining(), 1.0)
        return (
            None
            if token is None
            else RequestMark(sender=self._sender, lease=token, seconds=seconds)
        )

    def _leaves_sessions_open(self) -> bool:
        """SGLang repacks at a session's end, whether or not anything was loaded.

        That would swizzle NVFP4's scales twice. It serves with a session open, so one that loaded
        nothing is left for the next update.
        """
        return not self._has_plugin and bool(kinds(self._plan))

    def _payload(self, outgoing: OutgoingBucket, bucket: Bucket) -> str:
        offset = 0
        if self.transport is None:
            data: object = outgoing.once("inline", lambda: bucket.data.to("cpu", copy=True))
        else:
            transport = self.transport
            place = transport.place_and_wait if isinstance(transport, CudaIpc) else transport.place
            slot, offset = outgoing.once(transport, lambda: place(bucket.data))
            data = pickled_view(slot, self._links)
            if slot.memory.is_cuda:  # a late request must still find it, or the scheduler ends
                self._unanswered = slot
        entries = bucket.entries
        metadata = plain.derived(entries, (_metadata, offset), lambda: _metadata(entries, offset))
        return plain.pickled({"flattened_tensor": data, "metadata": metadata})

    def _use(self, name: str, device: torch.device) -> None:
        self.transport_name, self.device, self.transport = name, device, None
        if name == "cuda-ipc":
            self.transport = self.transports.get(CudaIpc, self.transports.device)
        elif name == "shared-memory":
            self.transport = self.transports.get(TorchSharedMemory)
        elif name == "broadcast":
            self._join()
        elif name == "directory" and self._checkpoints is None:
            assert self.transports.directory is not None
            self._checkpoints = Checkpoints(self.transports.directory)

    def _join(self) -> None:
        self._group.keep_joined(
            self._ranks, self.device, self._started, self._groups, self._fence()
        )

    def _remove_links(self) -> None:
        """Unless a request that names one may still be waiting for its scheduler."""
        if self._links.unanswered:
            server = self._server.within(_LAST_WAIT)
            with contextlib.suppress(TransferError):
                server.get("/server_info")
            if server.deadline.remaining() > 0:
                self._links.remove()

    def _end_session(self) -> None:
        try:
            self._server.post("/end_weight_update", self._fence())
        except RefusedError as error:
            if error.status != 400:  # no session was open, or it was of half a model
                raise

    def _mark(self) -> None:
        self._marked = True
        self._set_label(plain.incomplete(plain.status_from(self._found)))

    def _set_label(self, label: str) -> None:
        body = {"new_version": label, "abort_all_requests": False}
        self._server.post("/update_weight_version", body)


def _renamed(plan: Plan, entries: list[Entry]) -> plain.Listing:
    return plain.Listing({**it, "name": model_name(plan, it["name"])} for it in entries)


def _metadata(entries: list[Entry], offset: int) -> list[SimpleNamespace]:
    size = functools.cache(torch.Size)  # pickle then writes each shape once
    return [
        SimpleNamespace(
            name=entry["name"],
            shape=size(tuple(entry["shape"])),
            dtype=dtype_named(entry["dtype"]),
            start_idx=offset + entry["offset"],
            end_idx=offset + entry["offset"] + entry["nbytes"],
            numel=entry["nbytes"],
        )
        for entry in entries
    ]


def model_name(plan: Plan, name: str) -> str:
    """What SGLang's checkpoint loader hands to the model. Its other routes do not rename."""
    mxfp8 = (plan.config.get("quantization_config") or {}).get("quant_algo") == "MXFP8"
    return f"{name}_inv" if mxfp8 and name.endswith(".weight_scale") else name
