"""Updates for ms-swift's rollout server, `swift rollout`.

Its workers and the trainer share a vLLM `StatelessProcessGroup` that their first rank serves. The
trainer is the last rank.
"""

import contextlib
import pickletools
import re
import socket
from datetime import timedelta
from typing import TypeVar

import torch.distributed as dist

from qexport.engines import checks, plain
from qexport.engines.base import EngineRoutes, Settings, Status
from qexport.engines.http import Server
from qexport.engines.outgoing import OutgoingBucket, Transports
from qexport.engines.vllm.control import has_encoder
from qexport.errors import TransferError, UnsupportedError
from qexport.transport import nccl, pinned
from qexport.transport.deadline import Deadline, in_background
from qexport.wire.bucket import Bucket
from qexport.wire.config import RESTART, check_no_activations, other_model
from qexport.wire.plan import Plan

T = TypeVar("T")
DEFAULT_PORT = 51216
_NO_PAUSE = "ms-swift has no pause: send it no request during an update."
_EPLB_UNKNOWN = (
    "ms-swift does not tell whether vLLM balances the experts' load. If it does (enable_eplb), an"
    " update scrambles them."
)
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")
# As in `weight_scale_inv`, `w13_weight_scale`, `weight_global_scale` and `w2_qweight`.
_OF_PACKED_LAYERS = re.compile(r"(weight_\w*scale\w*|weight_packed|qweight)$")


class Swift(EngineRoutes):
    pausable = False
    transport_name = "broadcast"

    def __init__(
        self, url: object, settings: Settings, transports: Transports, deadline: Deadline
    ) -> None:
        super().__init__(settings, transports, deadline)
        plain.check_transport(settings, "ms-swift", ("broadcast",))
        self._server = Server(url, settings.api_key, deadline)
        self.name, self.device = self._server.name, transports.device
        self._communicator: nccl.Communicator | None = None
        self._version: int | None = None

    def status(self) -> Status:
        self._rank = int(self._server.get("/get_world_size/")["world_size"])
        return Status(self._version)

    def prepare(self, plan: Plan) -> list[str]:
        checks.check_layout(plan, "ms-swift")
        check_no_activations(plan, "ms-swift")
        _check_parameters(plan, self._server.get("/get_model_state_keys/")["keys"])
        self._plan = plan
        if self._communicator is None:
            try:
                with plain.nccl_advice(self.device):
                    self._join()
            except BaseException:
                self._leave()
                raise
        notes = [_NO_PAUSE] if self.settings.pause else []
        mixture = any(plan.text_config.get(key) for key in _EXPERT_COUNTS)
        return [*notes, _EPLB_UNKNOWN] if mixture else notes

    def pause(self) -> None:
        raise UnsupportedError("ms-swift has no pause.")

    def start(self, version: int) -> None:
        """ms-swift has no such step."""

    def load(self, outgoing: OutgoingBucket) -> None:
        bucket = plain.checkpoint_part(outgoing.bucket, self._plan)
        if not bucket.entries:
            return
        assert self._communicator is not None
        metadata = plain.derived(bucket.entries, _metadata, lambda: _metadata(bucket))
        self._server.post("/update_flattened_params/", {"metadatas": metadata})
        end = bucket.entries[-1]["offset"] + bucket.entries[-1]["nbytes"]
        data = pinned.moved(bucket.data[:end], self.device)
        seconds = self.deadline.left("the broadcast")
        sent = in_background(self._communicator.broadcast, [data], seconds)
        self.deadline.wait(sent, "the broadcast")
        self.deadline.wait(in_background(self._barrier), "the barrier")

    def finish(self) -> None:
        self._server.post("/process_weights_after_loading/")

    def flush(self) -> None:
        if str(self._server.post("/reset_prefix_cache/")["message"]).endswith("False"):
            raise TransferError("Its prefix cache was not flushed: a request is still running.")
        if has_encoder(self._plan):
            # Its answer says "False" either way, since vLLM's method returns nothing.
            self._server.post("/reset_encoder_cache/")

    def set_version(self, version: int) -> None:
        self._version = version

    def resume(self) -> None:
        raise UnsupportedError("ms-swift has no pause.")

    def cancel(self, maybe_written: bool) -> bool:
        if maybe_written:
            self._leave()
        return not maybe_written

    def close(self) -> None:
        with contextlib.closing(self._server):
            if self._communicator is not None:
                self._leave()
                self.claim()  # the workers' one communicator may be in another trainer's update
                try:
                    self._server.post("/close_communicator/")
                finally:
                    self.release()

    def _join(self) -> None:
        self._communicator = communicator = nccl.Communicator(self.device)
        # A worker that still has an earlier trainer's communicator ignores the rendezvous.
        self._server.post("/close_communicator/")
        host = socket.getaddrinfo(self._server.host, None, type=socket.SOCK_STREAM)[0][4][0]
        port = self.settings.port or DEFAULT_PORT
        body = {"host": host, "port": port, "world_size": self._rank + 1}
        self._server.get("/get_model_state_keys/")  # answered once the old store is closed
        self._server.post("/init_communicator/", body)
        seconds = self.deadline.left("the rendezvous")

        def join() -> None:
            timeout = timedelta(seconds=seconds)
            self._store = dist.TCPStore(str(host), port, self._rank + 1, timeout=timeout)
            self._received = 0
            unique_id = self._next_from_first_rank(bytes, nccl.UNIQUE_ID_BYTES)
            communicator.join(unique_id, self._rank, self._rank + 1, seconds)

        self.deadline.wait(in_background(join), "the rendezvous")

    def _leave(self) -> None:
        communicator, self._communicator = self._communicator, None
        if communicator is not None:
            communicator.close()

    def _barrier(self) -> None:
        self._store.set_timeout(timedelta(seconds=self.deadline.left("the barrier")))
        name = self._next_from_first_rank(str, len("barrier_") + 36)
        self._store.set(f"arrival_{name}_{self._rank}", "1")
        self._store.wait([f"arrival_{name}_{rank}" for rank in range(self._rank)])
        self._store.set(f"departure_{name}_{self._rank}", "1")

    def _next_from_first_rank(self, kind: type[T], length: int) -> T:
        """The one value of that kind in its next pickle. The pickle is read, never run."""
        data = self._store.get(f"broadcast_from/0/{self._received}")
        self._received += 1
        for _, value, _ in pickletools.genops(data):
            if isinstance(value, kind) and len(value) == length:  # type: ignore[arg-type]
                return value
        raise TransferError("Its workers sent a handshake that qexport does not know.")


def _metadata(bucket: Bucket) -> list[dict[str, object]]:
    return [
        {
            "name": entry["name"],
            "shape": entry["shape"],
            "dtype": f"torch.{entry['dtype']}",
            "start_idx": entry["offset"],
            "end_idx": entry["offset"] + entry["nbytes"],
            "numel": entry["nbytes"],
        }
        for entry in bucket.entries
    ]


def _check_parameters(plan: Plan, names: list[str]) -> None:
    """The server tells only its parameters' names, and keeps a failed load to itself."""
    if packed := next(filter(_OF_PACKED_LAYERS.search, names), None):
        raise UnsupportedError(
            f"The server is quantized: it has {packed}, and a folded update would corrupt that"
            f" layer. {RESTART} Leave --vllm_quantization out."
        )

    def depth(names: list[str]) -> int:
        numbers = (name.partition("layers.")[2].partition(".")[0] for name in names)
        return max((int(each) + 1 for each in numbers if each.isdecimal()), default=0)

    layers = plan.text_config.get("num_hidden_layers")
    if layers and depth(names) and depth(names) != layers and "vision_config" not in plan.config:
        raise other_model("num_hidden_layers", depth(names), layers)
