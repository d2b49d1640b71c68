"""Updates through vLLM's own `nccl` backend, for a server without qexport's plugin."""

import base64
import contextlib

from qexport.engines import checks, plain
from qexport.engines.base import EngineRoutes, Settings, Status
from qexport.engines.http import RefusedError
from qexport.engines.outgoing import OutgoingBucket, Transports
from qexport.engines.sampling import Sampler, SamplingRequest
from qexport.engines.vllm import inferred
from qexport.engines.vllm.control import ServerControl
from qexport.transport import nccl, pinned
from qexport.transport.broadcast import with_collective
from qexport.transport.deadline import Deadline
from qexport.wire.bucket import Bucket
from qexport.wire.config import (
    check_dtype,
    check_expert_dtype,
    check_no_activations,
    check_quantization,
)
from qexport.wire.plan import Plan
from qexport.worker.vllm import DRAFT_NOTE

_NAME = "vLLM without qexport's plugin"


class BuiltinNccl(EngineRoutes):
    transport_name = "broadcast"

    def __init__(
        self, control: ServerControl, settings: Settings, transports: Transports, deadline: Deadline
    ) -> None:
        super().__init__(settings, transports, deadline)
        plain.check_transport(settings, _NAME, ("broadcast",))
        self.name, self.device = control.name, transports.device
        self._control, self._server = control, control.server
        self._communicator: nccl.Communicator | None = None
        self._instance: object = None
        self._started = False
        self._plan: Plan | None = None
        self._inferred: list[str] = []

    def status(self) -> Status:
        return self._control.status()

    def prepare(self, plan: Plan) -> list[str]:
        check_no_activations(plan, _NAME)
        checks.check_layout(plan, "vLLM")
        self._control.check(plan)
        info = self._control.read_info()
        config = info["vllm_config"]
        model = config["model_config"]
        check_quantization(plan, model.get("quantization"))
        check_dtype(plan, model["dtype"])
        overrides = model.get("hf_overrides")
        notes = checks.check_folder(plan, [model["model"]], overrides)
        if "expert_dtype" in plan.config and (stored := checks.read_config(model["model"])):
            check_expert_dtype(plan, stored | (overrides if isinstance(overrides, dict) else {}))
        if plan is not self._plan or config["instance_id"] != self._instance:
            self._inferred = inferred.check_server(plan, info, self._control.release)
        self._plan = plan
        if self._communicator is None or config["instance_id"] != self._instance:
            with plain.nccl_advice(self.device):
                self._join()
            self._instance = config["instance_id"]
        draft = [DRAFT_NOTE] if config.get("speculative_config") else []
        return [
            *notes,
            *self._inferred,
            *draft,
            *self._control.wake_weights(),
            *self._control.notes(),
        ]

    def pause(self) -> list[str]:
        return self._control.pause()

    def start(self, version: int) -> None:
        self._started = False

    def load(self, outgoing: OutgoingBucket) -> None:
        communicator = self._communicator
        assert communicator is not None and self._plan is not None  # noqa: PT018
        bucket = plain.checkpoint_part(outgoing.bucket, self._plan)
        if not self._started:
            self._start_writing()
        if not bucket.entries:  # vLLM would take an empty list to mean the last one again
            return
        body = {"update_info": plain.manifest(bucket, "dtype_names")}
        pieces = plain.pieces(Bucket(pinned.moved(bucket.data, self.device), bucket.entries))
        seconds = self.deadline.left("the broadcast")
        with_collective(
            self.deadline,
            lambda: self._server.post("/update_weights", body),
            lambda: communicator.broadcast(pieces, seconds),
        )

    def finish(self) -> None:
        self._server.post("/finish_weight_update")

    def flush(self) -> None:
        self._control.flush()

    def set_version(self, version: int) -> None:
        self._control.set_label(str(version))

    def resume(self) -> None:
        self._control.resume()

    def cancel(self, maybe_written: bool) -> bool:
        if maybe_written:
            self._leave()
        return not maybe_written

    def close(self) -> None:
        with contextlib.closing(self._control):
            if self._communicator is not None:
                self._leave()
                self.claim()  # the workers' one communicator may be in another trainer's update
                try:
                    with contextlib.suppress(RefusedError):  # the route is there from vLLM 0.32
                        self._server.post("/shutdown_weight_transfer_engine")
                finally:
                    self.release()

    def sampler(self, request: SamplingRequest) -> Sampler:
        return self._control.sampler(request)

    def _start_writing(self) -> None:
        """vLLM's start already undoes the weights' repacking, so it counts as a write."""
        self._started = True
        self._control.set_label(plain.incomplete(plain.status_from(self._control.label)))
        try:
            self._server.post("/start_weight_update")
        except RefusedError as error:
            # An update that a failure left open takes every tensor again.
            if "already active" not in str(error):
                raise

    def _join(self) -> None:
        self._leave()
        communicator = nccl.Communicator(self.device)
        unique_id, size = communicator.unique_id(), self._control.world_size() + 1
        info = {
            "nccl_unique_id_b64": base64.b64encode(unique_id).decode(),
            "rank_offset": 1 - self._control.first_rank(),
            "world_size": size,
        }
        seconds = self.deadline.left("the rendezvous")
        try:
            with_collective(
                self.deadline,
                lambda: self._server.post("/init_weight_transfer_engine", {"init_info": info}),
                lambda: communicator.join(unique_id, 0, size, seconds),
            )
        except BaseException:
            communicator.close()
            raise
        self._communicator = communicator

    def _leave(self) -> None:
        communicator, self._communicator = self._communicator, None
        if communicator is not None:
            communicator.close()
