"""What each of SGLang's workers tells the trainer before an update.

SGLang has no route for a plugin's messages. But `/weights_checker` gathers a text from every
rank, and a rank without the plugin joins that gather too, so none is left waiting for it.
The lease's messages go the same way, as a second name in `skip_tensor_list`.
"""

from typing import Any, Literal

import pydantic

from qexport.wire.messages import Message
from qexport.wire.versioned import read_versioned
from qexport.worker.sglang import MARK

PROTOCOL = 1

ROUTE = "/weights_checker"
REQUEST = {"action": "raw_checksum", "names": [], "selector": "target", "skip_tensor_list": [MARK]}


class RequestMark(Message):
    """The `rid` of a request that is sent under the lease. With the op "drain", a pause only holds
    new requests back."""

    op: Literal["update", "drain"] = "update"
    seconds: float = 1.0

    @property
    def rid(self) -> str:
        return f"{MARK} {self.to_json()}"

    @classmethod
    def read(cls, rid: object) -> "RequestMark | None":
        if not isinstance(rid, str) or not rid.startswith(f"{MARK} "):
            return None
        try:
            return cls.model_validate_json(rid.removeprefix(MARK))
        except ValueError:  # another client's
            return None


class PackedKernel(pydantic.BaseModel, frozen=True):
    """How SGLang runs some packed layers.

    Attributes:
        method: SGLang's class for them.
        codes: The dtype of their codes in a checkpoint.
        requantizes: It rounds block FP8 weights again, to power-of-two scales.
        power_of_two_inputs: It gives block FP8 activations such scales.
        narrows_global_scale: It keeps NVFP4's global scale in 16 bits.
        absorbed_in_fp8: It is MLA's `kv_b_proj`, which decoding takes in FP8 under one scale.
    """

    method: str
    codes: str
    experts: bool
    quantizes_inputs: bool
    requantizes: bool
    power_of_two_inputs: bool
    narrows_global_scale: bool
    absorbed_in_fp8: bool


class WorkerState(pydantic.BaseModel):
    """Attributes:
    problem: Why the plugin cannot reload this worker's model.
    refusal: Why SGLang takes no update now.
    never_loaded: A weight or scale that SGLang's loader passed over when it started.
    kernels: By the name of the first layer that has each.
    kv_cache_dtype: In SGLang's words, or `None` if the cache is not quantized.
    has_kv_scales: Whether its attention layers have a place for the cache's scales.
    fuses_shared_expert: A packed layer holds the shared expert among the routed ones.
    environment: For `qexport doctor`.
    leases: It keeps a lease and reads a `RequestMark`, which the first release does not.
    groups: Those that it has joined with trainers that had the lease.
    """

    problem: str | None = None
    refusal: str | None = None
    never_loaded: str | None = None
    kernels: dict[str, PackedKernel] = {}
    kv_cache_dtype: str | None = None
    has_kv_scales: bool = False
    fuses_shared_expert: bool = False
    environment: dict[str, Any] | None = None
    leases: bool = False
    groups: list[str] = []


class Greeting(pydantic.BaseModel):
    """Attributes:
    stages: This worker's state, then its peer's in each other pipeline stage, or `None` for one
        without the plugin.
    """

    protocol: int = PROTOCOL
    stages: list[WorkerState | None]

    @classmethod
    def read(cls, text: str | bytes) -> "Greeting":
        return read_versioned(text, cls.model_validate, PROTOCOL, "protocol")
