"""Which transport reaches an SGLang server."""

import os
from dataclasses import dataclass
from typing import Any

import torch

from qexport.engines.group import check_nccl, through_the_host
from qexport.engines.http import Server
from qexport.engines.sglang import processes
from qexport.errors import UnsupportedError
from qexport.transport.ipc_memory import why_not_shareable
from qexport.transport.process_group import gpu_uuid
from qexport.transport.shared_memory import shared_memory_free
from qexport.wire.bucket import DEFAULT_BUCKET_SIZE
from qexport.wire.plan import Plan

_CUMEM = "NCCL_CUMEM_ENABLE"
_NCCL_UNKNOWN = (
    "Without this release's plugin it tells neither its NCCL nor its GPUs. If it has the trainer's"
    ' NCCL and other GPUs, connect with transport="broadcast".'
)

Choice = tuple[str, torch.device, list[str]]
"""A transport, the device of its buckets, and notes for the report."""


def from_disk_only(info: dict[str, Any]) -> bool:
    return info.get("dp_size", 1) > 1 and not info.get("enable_dp_attention")


@dataclass(frozen=True)
class Reach:
    """Attributes:
    info: The server's `/server_info`.
    told: Each worker's environment, as far as the plugin tells it.
    device: The trainer's.
    """

    server: Server
    info: dict[str, Any]
    told: list[dict[str, Any]]
    device: torch.device

    def choose(self, plan: Plan, asked: str, last: str | None) -> Choice:
        """`last` is the transport of the last update, which may have its memory already."""
        info, host = self.info, torch.device("cpu")
        if asked == "directory":
            return asked, host, []
        if from_disk_only(info):
            raise UnsupportedError(
                "With data parallelism SGLang takes updates from disk only. Pass `directory`, or"
                " start each replica as a server of its own."
            )
        # A handle that SGLang cannot open ends its scheduler, so none is sent on a guess.
        local = info.get("nnodes", 1) == 1 and self.server.is_on_this_host()
        schedulers = processes.find() if local else []
        # The first pipeline stage answers before the next has read the bucket, whose memory is
        # then written again.
        one_stage = info.get("pp_size", 1) == 1
        near = bool(schedulers) and one_stage
        room = shared_memory_free() >= min(plan.total_bytes, 2 * DEFAULT_BUCKET_SIZE)
        on_gpu = info.get("device") == self.device.type == "cuda"
        gpu = self.device if on_gpu else host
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
                self._check_nccl()
            return asked, gpu if asked in ("cuda-ipc", "broadcast") else host, []
        if works.pop("cuda-ipc") and self._sees_our_gpu(schedulers):
            return "cuda-ipc", gpu, []
        works["shared-memory"] &= room or last == "shared-memory"
        name = next(name for name, holds in works.items() if holds)
        if not (on_gpu and one_stage):
            return name, host, []
        try:
            self._check_nccl()
        except UnsupportedError as error:
            return name, host, [through_the_host(self.server.name, name, str(error))]
        # SGLang connects at the first bucket, after the pause, when it is too late to fall back.
        if name == "shared-memory" and not all(it.get("gpu") for it in self.told):
            return name, host, [through_the_host(self.server.name, name, _NCCL_UNKNOWN)]
        return "broadcast", gpu, []

    def _sees_our_gpu(self, schedulers: list[Any]) -> bool:
        """A handle is opened on the GPU that it names, which every rank must be able to see."""
        ours = gpu_uuid(self.device)
        on_ours = all(each.get("gpu") == ours for each in self.told)
        return on_ours or all(map(processes.sees_our_gpus, schedulers))

    def _check_nccl(self) -> None:
        check_nccl(self.device, self.told)
        self._check_cumem()

    def _check_cumem(self) -> None:
        """Ranks on one host map each other's buffers, so NCCL must allocate them in one way."""
        if not self.server.is_on_this_host():
            return
        ours = os.environ.get(_CUMEM)
        if self.info.get("enable_symm_mem"):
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
