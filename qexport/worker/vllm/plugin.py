"""The `qexport` weight-transfer backend. It runs in each of vLLM's workers.

vLLM's update routes return nothing from the workers, and an exception in one worker leaves the
others' answers unread. So the trainer calls one added worker method through `collective_rpc`,
which drives the worker's own start, update and finish and reports what happened.
"""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from vllm.config import set_current_vllm_config
from vllm.distributed.weight_transfer.base import (
    WeightTransferEngine,
    WeightTransferInitInfo,
    WeightTransferUpdateInfo,
)
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.v1.worker.worker_base import WorkerBase

from qexport.errors import TransferError, UnsupportedError
from qexport.transport.base import WorkerInfo
from qexport.wire import checkpoint
from qexport.wire.config import (
    check_config,
    check_dtype,
    check_expert_dtype,
    check_no_activations,
    check_quantization,
    check_same_plan,
)
from qexport.wire.messages import Reply
from qexport.wire.plan import Plan
from qexport.worker.handler import UpdateHandler
from qexport.worker.loader import ByKind
from qexport.worker.vllm import (
    BACKEND,
    DRAFT_NOTE,
    LABEL_METHOD,
    PLAN_OPTION,
    VERIFY_METHOD,
    WORKER_METHOD,
    checks,
    extend_engine,
    mismatches,
    releases,
)
from qexport.worker.vllm.activations import Activations, applies_quantizers
from qexport.worker.vllm.adapter import AdapterLoader, AdapterSlot
from qexport.worker.vllm.dry_run import Destinations, find_destinations
from qexport.worker.vllm.humming import HummingLayers
from qexport.worker.vllm.kv_scales import KvScales
from qexport.worker.vllm.reload import Reload
from qexport.worker.vllm.routes import BucketRoute, Routes


@dataclass
class InitInfo(WeightTransferInitInfo):
    pass


@dataclass
class UpdateInfo(WeightTransferUpdateInfo):
    """Only the handler can fill this in: no request carries tensors."""

    tensors: "_Checked"


class _Checked(list[tuple[str, Tensor]]):
    """Tensors that passed the receiver."""

    def __init__(self, tensors: list[tuple[str, Tensor]], route: BucketRoute) -> None:
        super().__init__(tensors)
        self.route = route


class Backend(WeightTransferEngine):
    """Attributes:
    started_from: The plan of the saved export that vLLM loaded, if it loaded one.
    label: The `weight_version`, for a vLLM before 0.27, which keeps none.
    """

    init_info_cls, update_info_cls = InitInfo, UpdateInfo
    supports_draft_weight_update = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not hasattr(self, "vllm_config"):
            worker = releases.calling_worker()
            self.vllm_config, self.device = worker.vllm_config, worker.device
            self.model_config = worker.model_config
        self.label = "default"
        self.handler: UpdateHandler | None = None
        self.verifier: UpdateHandler | None = None
        self.started_from: Plan | None = None
        self.activations: Activations | None = None
        self.adapter = AdapterSlot(self.model)
        self._guards: list[Any] = []
        self.hf_config = releases.config_as_built(self.model, self.model_config)
        self.kv_scales = KvScales(self.model, self.vllm_config)
        self.humming = HummingLayers(self.model)
        if self.humming:
            releases.reload_layerwise(self.model)
        self.reload = Reload(self.model, self.model_config, self.device)
        self._asked: tuple[str, Destinations] | None = None
        folder, extra = Path(self.model_config.model), self.vllm_config.additional_config
        extra = extra if isinstance(extra, dict) else {}  # it keys vLLM's cache of graphs
        if PLAN_OPTION in extra:
            self.started_from = Plan.from_json(Path(extra.pop(PLAN_OPTION)).read_bytes())
        elif (folder / checkpoint.PLAN_FILE).is_file():
            self.started_from = checkpoint.read_plan(folder)
        if (plan := self.started_from) is not None and applies_quantizers(plan):
            # Now, before vLLM compiles the model and captures its graphs.
            self.activations = Activations(self.model, plan, self.device)
            extra[BACKEND] = plan.fingerprint
            if self.vllm_config.load_config.load_format != "dummy":
                needed = tuple(spec for spec in plan.tensors if spec.role == "attr")
                only = dataclasses.replace(plan, tensors=needed)
                self.activations.load(list(checkpoint.read_tensors(folder, only)))

    @property
    def is_half_updated(self) -> bool:
        return bool(self._guards)

    def destinations(self, plan: Plan) -> Destinations:
        if self._asked is None or self._asked[0] != plan.fingerprint:
            found = find_destinations(self.model, plan)
            checks.check_lora(found, self.model, self.vllm_config.lora_config is not None)
            dummy = self.vllm_config.load_config.load_format == "dummy"
            if found.unknown and self.started_from is not None and not dummy:
                # vLLM has loaded these very tensors, so the dry run is at fault.
                found = Destinations(failure=f"its twin lacks {found.unknown}")
            self._asked = plan.fingerprint, found
        return self._asked[1]

    def init_transfer_engine(self, init_info: InitInfo) -> None:
        """The trainer attaches through the worker method."""

    def start_weight_update(self) -> None:
        if not self._guards:
            # A CUDA graph replays the model without its hooks, but logits are computed outside it.
            heads = [each for each in self.model.modules() if isinstance(each, LogitsProcessor)]
            self._guards = [
                each.register_forward_pre_hook(_refuse) for each in (self.model, *heads)
            ]
        self.reload.start()

    def update_weights(self, update_info: dict[str, Any]) -> None:
        self.receive_weights(self.parse_update_info(update_info))
        if self.device.type not in ("cpu", "cuda"):  # the handler waits for a GPU where it must
            torch.accelerator.synchronize()

    def receive_weights(self, update_info: UpdateInfo, load_weights: object = None) -> None:
        if not isinstance(update_info.tensors, _Checked):
            raise TransferError("The qexport backend takes weights from qexport.connect only.")
        self.reload.load(update_info.tensors, update_info.tensors.route.layers)

    def finish_weight_update(self) -> None:
        self.reload.finish()
        self.humming.check_unchanged()
        self.kv_scales.refresh()
        self.adapter.switch_off()  # a whole update has any adapter merged into it
        while self._guards:
            self._guards.pop().remove()

    def shutdown(self) -> None:
        for handler in filter(None, (self.handler, self.verifier)):
            handler.close()

    @staticmethod
    def trainer_send_weights(iterator: object, trainer_args: object) -> None:
        """Abstract up to vLLM 0.27."""
        raise UnsupportedError("Send to the qexport backend with qexport.connect and Export.send.")


class _WorkerLoader:
    """A vLLM worker, as the `Loader` of a handler."""

    def __init__(self, worker: Any) -> None:
        self._backend: Backend = worker.weight_transfer_engine
        self._worker = worker if releases.WORKER_CALLS_BACKEND else self._backend
        self.keeps_tensors = not releases.reloads_directly(self._backend.model)

    def check_plan(self, plan: Plan) -> None:
        """Refuse a plan for another model or format, whatever its kernels would make of it."""
        backend = self._backend
        config = backend.model_config
        if problem := releases.why_too_old(plan.config.get("quantization_config")):
            raise UnsupportedError(problem)
        check_quantization(plan, config.quantization)
        check_dtype(plan, config.dtype)
        if backend.started_from is not None:
            check_same_plan(_served(backend.started_from), _served(plan))
        else:
            check_no_activations(plan, "A vLLM that was not started from `Export.save`")
        check_config(plan, backend.hf_config)  # flags may override a saved export's
        check_expert_dtype(plan, backend.hf_config)

    def check(self, plan: Plan) -> list[str]:
        self.check_plan(plan)
        backend, notes = self._backend, self._check_layers(plan)
        self._check_memory()
        self._plan, self._destinations = plan, backend.destinations(plan)
        layers: Any = self._destinations.layers
        built_last = set(filter(releases.is_built_last, layers))
        self._routes = Routes(plan, layers if self.keeps_tensors else None, built_last)
        return [*notes, DRAFT_NOTE] if backend.vllm_config.speculative_config else notes

    def open(self) -> None:
        self._backend.kv_scales.expect(self._plan)
        self._backend.reload.expect(self._destinations)
        try:
            self._worker.start_weight_update()
        except RuntimeError as error:
            if "already active" not in str(error):
                raise
            try:  # an update that fails is the one way to make a worker drop an open one
                self._worker.update_weights({"tensors": None})
            except TransferError:
                self._worker.start_weight_update()

    @torch.no_grad()
    def load(self, tensors: list[tuple[str, Tensor]]) -> None:
        route = self._routes.find(tensors)
        weights, attributes = route.split(tensors)
        if self._backend.activations is not None:
            self._backend.activations.load(attributes)
        self._worker.update_weights({"tensors": _Checked(weights, route)})

    def seal(self) -> None:
        self._worker.finish_weight_update()
        if self._backend.device.type != "cpu":
            torch.accelerator.synchronize()

    def _check_layers(self, plan: Plan) -> list[str]:
        backend, config = self._backend, self._backend.vllm_config
        if config.parallel_config.enable_eplb:
            raise mismatches.balances_experts()
        if config.load_config.load_format == "dummy":
            backend.humming.check_dummy_start({it.format for it in plan.schemes.values() if it})
        destinations = backend.destinations(plan)
        notes = checks.check_parameters(plan, destinations)
        problems, kernel_notes = checks.check_kernels(plan, destinations, backend.model)
        kv_problems, kv_notes = backend.kv_scales.check(plan)
        notes += mismatches.refuse_unless_allowed(problems + kv_problems, config.additional_config)
        return [*notes, *kernel_notes, *kv_notes]

    def _check_memory(self) -> None:
        """A layerwise reload builds a second copy of each layer in turn."""
        model, device = self._backend.model, self._backend.device
        lends = getattr(self._worker, "_kv_cache_reclaimable", False)
        if device.type != "cuda" or lends or releases.reloads_directly(model):
            return
        sizes = (sum(it.nbytes for it in layer.parameters(False)) for layer in model.modules())
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        needed, free = max(sizes), torch.cuda.mem_get_info(device)[0] + cached
        if needed > free:
            raise UnsupportedError(
                f"Reloading its largest layer takes {needed >> 20:,} MiB of GPU memory, and"
                f" {free >> 20:,} MiB are free. Start it with a lower --gpu-memory-utilization."
            )


def _served(plan: Plan) -> Plan:
    """The plan without the attributes that the engine does not need."""
    return dataclasses.replace(plan, tensors=tuple(s for s in plan.tensors if s.role != "baked"))


def _refuse(module: object, arguments: object) -> None:
    raise TransferError(
        "The model holds part of an update, so it must not run. Send a whole update first."
    )


def _backend_of(worker: Any) -> Backend:
    if not isinstance(worker.weight_transfer_engine, Backend):
        raise UnsupportedError(f"{WORKER_METHOD} needs the weight-transfer backend {BACKEND!r}.")
    return worker.weight_transfer_engine


def _label(worker: Any, label: str) -> str:
    """Sets the version unless `label` is empty, and returns it."""
    backend = _backend_of(worker)
    backend.label = label or backend.label
    return backend.label


def _update(worker: Any, message: str, engine: int = 0) -> dict[str, Any]:
    """`engine` is this one's place among the data-parallel engines that the call reaches.

    The reply's `drains` says that a `wait` pause finishes preempted requests too.
    """
    backend, parallel = _backend_of(worker), worker.vllm_config.parallel_config
    if backend.handler is None:
        served = getattr(backend.model_config.hf_config, "quantization_config", None)
        if problem := releases.why_too_old(served) or releases.why_no_reload(backend.model):
            return {"error": problem, "refused": True}
        rank = engine * parallel.world_size + parallel.rank
        if parallel.distributed_executor_backend == "external_launcher":
            rank = 0  # each trainer rank drives the one worker in its own process
        alone = parallel.world_size == parallel.data_parallel_size == 1
        info = WorkerInfo(rank, torch.device(backend.device), releases.unpinned_nccl_env)
        loader = ByKind(_WorkerLoader(worker), AdapterLoader(backend))
        backend.handler = UpdateHandler(loader, info, alone=alone)
    with set_current_vllm_config(worker.vllm_config):  # a worker's own methods do so from 0.27
        return {**backend.handler.handle(message), "drains": extend_engine()}


def _verify(worker: Any, message: str, engine: int = 0) -> Reply:
    from qexport.worker.vllm import verify

    check = _WorkerLoader(worker).check_plan
    with set_current_vllm_config(worker.vllm_config):
        return verify.handle(_backend_of(worker), check, message, engine)


setattr(WorkerBase, WORKER_METHOD, _update)
setattr(WorkerBase, VERIFY_METHOD, _verify)
setattr(WorkerBase, LABEL_METHOD, _label)
