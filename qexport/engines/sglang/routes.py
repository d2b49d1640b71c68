"""Updates for an SGLang server, through its own routes. Its workers may run qexport's plugin."""

import contextlib
import functools
import os
from types import SimpleNamespace
from typing import Any

import torch

from qexport.engines import checks, plain
from qexport.engines.base import EngineRoutes, Settings, Status
from qexport.engines.group import WeightUpdateGroup, check_nccl, through_the_host
from qexport.engines.http import RefusedError, Server
from qexport.engines.outgoing import OutgoingBucket, Transports
from qexport.engines.sampling import Sampler, SamplingRequest
from qexport.engines.sglang import plugin, processes, sampling, unaided
from qexport.engines.sglang.checkpoints import Checkpoints
from qexport.engines.sglang.handles import TorchSharedMemory, pickled_view
from qexport.engines.sglang.layers import activation_notes, kinds
from qexport.engines.sglang.pause import Pause, resume
from qexport.errors import UnsupportedError
from qexport.formats.dtypes import dtype_named
from qexport.transport.base import Slot
from qexport.transport.cuda_ipc import CudaIpc
from qexport.transport.deadline import Deadline
from qexport.transport.ipc_memory import why_not_shareable
from qexport.transport.process_group import gpu_uuid
from qexport.transport.shared_memory import shared_memory_free
from qexport.wire.bucket import DEFAULT_BUCKET_SIZE, Bucket, Entry
from qexport.wire.config import check_config, check_dtype, check_no_activations, check_quantization
from qexport.wire.plan import Plan
from qexport.worker.sglang import MARK

TRANSPORTS = ("cuda-ipc", "shared-memory", "broadcast", "directory", "http")
_CUMEM = "NCCL_CUMEM_ENABLE"
_TARGET = {"selector": "target"}  # by default, SGLang also loads into a speculative draft
_NCCL_UNKNOWN = (
    "Without this release's plugin it tells neither its NCCL nor its GPUs. If it has the trainer's"
    ' NCCL and other GPUs, connect with transport="broadcast".'
)
_STORED_PREFIXES = (
    "SGLang's flush leaves the prefixes in its HiCache storage, which the old weights computed."
    " Start it without --hicache-storage-backend."
)

_Choice = tuple[str, torch.device, list[str]]
"""A transport, the device of its buckets, and notes for the report."""


class SGLang(EngineRoutes):
    def __init__(
        self, url: object, settings: Settings, transports: Transports, deadline: Deadline
    ) -> None:
        super().__init__(settings, transports, deadline)
        plain.check_transport(settings, "SGLang", TRANSPORTS)
        self._server = Server(url, settings.api_key, deadline)
        self.name = self._server.name
        self.staged = settings.transport == "directory"
        self._group = WeightUpdateGroup.of(self._server, settings, deadline)
        self._checkpoints: Checkpoints | None = None
        self._model: dict[str, Any] = {}
        self._label, self._joined = "", ("", self.device)
        self._unanswered: Slot | None = None
        self._marked = self._has_broadcast = self._has_plugin = self._repacked_twice = False

    def status(self) -> Status:
        self._model = self._server.get("/model_info")
        if not isinstance(self._model, dict) or "model_path" not in self._model:
            raise UnsupportedError("It does not answer as SGLang does.")
        self._label = str(self._model.get("weight_version"))
        return plain.status_from(self._label)

    def prepare(self, plan: Plan) -> list[str]:
        checks.check_layout(plan, "SGLang")
        check_no_activations(plan, "SGLang")
        info = self._server.get("/server_info")
        notes = self._check_model(plan, info) + self._check_workers(plan, info)
        notes += activation_notes(plan)
        self._from_disk_only = info.get("dp_size", 1) > 1 and not info.get("enable_dp_attention")
        self._plan, self._ranks = plan, info["tp_size"] * info.get("pp_size", 1)
        self.transport_name, self.device, slower = self._choose_transport(plan, info)
        self.transport, notes = None, notes + slower
        if self.transport_name == "cuda-ipc":
            self.transport = self.transports.get(CudaIpc, self.transports.device)
        elif self.transport_name == "shared-memory":
            self.transport = self.transports.get(TorchSharedMemory)
        elif self.transport_name == "broadcast":
            self._join(str(info.get("startup_time")))
        elif self.transport_name == "directory" and self._checkpoints is None:
            assert self.transports.directory is not None
            self._checkpoints = Checkpoints(self.transports.directory)
        if info.get("speculative_algorithm"):
            notes.append("SGLang's draft model was not updated.")
        if info.get("hicache_storage_backend") and self.settings.flush_cache:
            notes.append(_STORED_PREFIXES)
        return notes

    def pause(self) -> None:
        pause = Pause(
            self._server,
            self.settings,
            plugin_drains=self._plugin_drains,
            from_disk=self._from_disk_only,
        )
        pause.take(half_written=plain.status_from(self._label).halted)

    def start(self, version: int) -> None:
        self._marked = self._repacked_twice = False
        if self._checkpoints is not None:
            self._checkpoints.start(self._plan)
            return
        self._mark()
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
        common = {"load_format": "flattened_bucket", "flush_cache": False, **_TARGET}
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
            with plain.nccl_advice(self.device, untried=not self._has_broadcast):
                self._group.broadcast(lambda: self._server.post(route, body), packed.data)
            self._has_broadcast = True
        else:
            if isinstance(self.transport, CudaIpc):
                payloads = [self._payload(outgoing, bucket)] * self._ranks
            else:
                payloads = [self._payload(outgoing, bucket) for _ in range(self._ranks)]
            body = {"serialized_named_tensors": payloads, **common}
            try:
                self._server.post("/update_weights_from_tensor", body)
            except RefusedError:
                self._unanswered = None
                raise
            self._unanswered = None

    def finish(self) -> None:
        if self._checkpoints is None:
            self._server.post("/end_weight_update")
            return
        self._mark()
        self._end_session()
        body = {"model_path": str(self._checkpoints.finish()), "flush_cache": False}
        self._server.post("/update_weights_from_disk", body | self._for_plugin())
        self._checkpoints.keep()

    def flush(self) -> None:
        self._server.post("/flush_cache")

    def set_version(self, version: int) -> None:
        self._set_label(str(version))

    def resume(self) -> None:
        resume(self._server)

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
            self._set_label(self._label)
        return True

    def close(self) -> None:
        self._unanswered = None
        with contextlib.closing(self._server):
            if self._checkpoints is not None:
                self._checkpoints.close()
            self._group.close()

    def sampler(self, request: SamplingRequest) -> Sampler:
        return sampling.sampler(self._server.within(request.timeout), request.sampling)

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
        workers, why_absent = plugin.ask(self._server)
        self._has_plugin = bool(workers)
        self._plugin_drains = self._has_plugin and all(each.drains for each in workers)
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
        return {"rid": MARK} if self._has_plugin else {}

    def _leaves_sessions_open(self) -> bool:
        """SGLang repacks at a session's end, whether or not anything was loaded.

        That would swizzle NVFP4's scales twice. It serves with a session open, so one that loaded
        nothing is left for the next update.
        """
        return not self._has_plugin and bool(kinds(self._plan))

    def _choose_transport(self, plan: Plan, info: dict[str, Any]) -> _Choice:
        asked, host = self.settings.transport, torch.device("cpu")
        if asked == "directory":
            return asked, host, []
        if self._from_disk_only:
            raise UnsupportedError(
                "With data parallelism SGLang takes updates from disk only. Pass `directory`, or"
                " start each replica as a server of its own."
            )
        # A handle that SGLang cannot open ends its scheduler, so none is sent on a guess.
        local = info.get("nnodes", 1) == 1 and self._server.is_on_this_host()
        schedulers = processes.find() if local else []
        # The first pipeline stage answers before the next has read the bucket, whose memory is
        # then written again.
        one_stage = info.get("pp_size", 1) == 1
        near = bool(schedulers) and one_stage
        room = shared_memory_free() >= min(plan.total_bytes, 2 * DEFAULT_BUCKET_SIZE)
        on_gpu = info.get("device") == self.transports.device.type == "cuda"
        gpu = self.transports.device if on_gpu else host
        works = {
            "cuda-ipc": near and on_gpu and not why_not_shareable(),
            "shared-memory": near,
            "broadcast": one_stage,
            "http": True,
        }
        if asked != "auto":
            if not works[asked]:
                able = ", ".join(name for name, holds in works.items() if holds)
                raise UnsupportedError(f"{asked} does not reach this SGLang. Use one of: {able}.")
            if asked == "broadcast" and on_gpu:
                self._check_nccl(info)
            return asked, gpu if asked in ("cuda-ipc", "broadcast") else host, []
        if works.pop("cuda-ipc") and self._sees_our_gpu(schedulers):
            return "cuda-ipc", gpu, []
        works["shared-memory"] &= room or self.transport_name == "shared-memory"
        name = next(name for name, holds in works.items() if holds)
        if not (on_gpu and one_stage):
            return name, host, []
        try:
            self._check_nccl(info)
        except UnsupportedError as error:
            return name, host, [through_the_host(self.name, name, str(error))]
        # SGLang connects at the first bucket, after the pause, when it is too late to fall back.
        if name == "shared-memory" and not all(it.get("gpu") for it in self._told):
            return name, host, [through_the_host(self.name, name, _NCCL_UNKNOWN)]
        return "broadcast", gpu, []

    def _sees_our_gpu(self, schedulers: list[Any]) -> bool:
        """A handle is opened on the GPU that it names, which every rank must be able to see."""
        ours = gpu_uuid(self.transports.device)
        on_ours = all(each.get("gpu") == ours for each in self._told)
        return on_ours or all(map(processes.sees_our_gpus, schedulers))

    def _check_nccl(self, info: dict[str, Any]) -> None:
        check_nccl(self.transports.device, self._told)
        self._check_cumem(info)

    def _check_cumem(self, info: dict[str, Any]) -> None:
        """Ranks on one host map each other's buffers, so NCCL must allocate them in one way."""
        if not self._server.is_on_this_host():
            return
        ours = os.environ.get(_CUMEM)
        if info.get("enable_symm_mem"):
            theirs = {"1"}
        else:
            launchers = filter(None, map(processes.environment, processes.find()))
            theirs = {each.get(_CUMEM, "0") for each in launchers}
        if not theirs:  # its environment cannot be read, so the trainer's is taken on trust
            if ours:
                return
            raise UnsupportedError(
                f"A broadcast needs one {_CUMEM} on both sides, and SGLang's cannot be read. Start"
                f" the trainer with {_CUMEM}=0, SGLang's default, or with what SGLang was given."
            )
        if (ours or "1") not in theirs:  # left to itself, NCCL uses cuMem and SGLang does not
            raise UnsupportedError(
                f"SGLang runs NCCL with {_CUMEM}={min(theirs)} and the trainer does not, so a"
                f" broadcast would fail. Start the trainer with {_CUMEM}={min(theirs)}, or give"
                " both the same setting."
            )

    def _payload(self, outgoing: OutgoingBucket, bucket: Bucket) -> str:
        """One rank's pickle. Each counts as one reader of the shared memory that it names."""
        offset = 0
        if self.transport is None:
            data: object = outgoing.once("inline", lambda: bucket.data.to("cpu", copy=True))
        else:
            transport = self.transport
            place = transport.place_and_wait if isinstance(transport, CudaIpc) else transport.place
            slot, offset = outgoing.once(transport, lambda: place(bucket.data))
            data = pickled_view(slot)
            if slot.memory.is_cuda:  # a late request must still find it, or the scheduler ends
                self._unanswered = slot
        entries = bucket.entries
        metadata = plain.derived(entries, (_metadata, offset), lambda: _metadata(entries, offset))
        return plain.pickled({"flattened_tensor": data, "metadata": metadata})

    def _join(self, started: str) -> None:
        """`started` tells a restarted server, which has forgotten the group, from the old one."""
        if not self._group.is_open or (started, self.device) != self._joined:
            self._joined, self._has_broadcast = (started, self.device), False
            self._group.join(self._ranks, self.device)

    def _end_session(self) -> None:
        try:
            self._server.post("/end_weight_update")
        except RefusedError as error:
            if error.status != 400:  # no session was open, or it was of half a model
                raise

    def _mark(self) -> None:
        self._marked = True
        self._set_label(plain.incomplete(plain.status_from(self._label)))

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
