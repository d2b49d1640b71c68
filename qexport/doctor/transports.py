"""Checks of the transports: each carries a small update to a worker in another process."""

import functools

import torch

from qexport.doctor.findings import CheckResult, DoctorOptions, not_run, passed, warning
from qexport.doctor.machine import chosen_device
from qexport.doctor.peer import PeerEngine, hashes
from qexport.engines.connect import connect
from qexport.errors import TransferError
from qexport.transport.shared_memory import SHARED_MEMORY, shared_memory_free
from qexport.wire.bucket import DEFAULT_BUCKET_SIZE, bucket_layouts
from qexport.wire.plan import Plan, TensorSpec
from qexport.worker.diagnosis import Environment, environment

ROOM = 3 * DEFAULT_BUCKET_SIZE
"""The free shared memory below which `auto` chooses another transport for a large model."""

_CPU = torch.device("cpu")
_BUCKET_SIZE = 1 << 18
_PLAN = Plan(
    layout="folded",
    keep_attrs=True,
    dtype="float32",
    config={},
    tensors=tuple(
        TensorSpec(f"w{i}", (_BUCKET_SIZE // 4,), "float32", "", f"w{i}", i) for i in range(3)
    ),
)


def shared_memory(options: DoctorOptions) -> CheckResult:
    _carry("shared-memory", _CPU, _CPU, options)
    free = shared_memory_free()
    detail = f"An update reached another process. {SHARED_MEMORY} has {free >> 20:,} MiB free."
    if free < ROOM:
        return warning(
            f"{detail} Updates of a large model take {ROOM >> 20} MiB, and will go a slower way.",
            "Enlarge it, as with docker run --shm-size=2g.",
        )
    return passed(detail)


def gloo(options: DoctorOptions) -> CheckResult:
    _carry("broadcast", _CPU, _CPU, options)
    return passed("A broadcast reached another process.")


def cuda_ipc(options: DoctorOptions) -> CheckResult:
    device = chosen_device(options)
    if device.type != "cuda":
        return not_run("It needs a GPU.")
    _carry("cuda-ipc", device, device, options)
    return passed(f"An update reached another process on {device}.")


def nccl(options: DoctorOptions) -> CheckResult:
    device = chosen_device(options)
    if device.type != "cuda":
        return not_run("It needs a GPU.")
    ours, count = describe_nccl(environment(device)), torch.cuda.device_count()
    if count < 2:
        return not_run(f"This is {ours}. A broadcast needs a second GPU.")
    other = torch.device("cuda", (device.index + 1) % count)
    _carry("broadcast", device, other, options)
    return passed(f"{ours}. A broadcast from {device} reached another process on {other}.")


def describe_nccl(side: Environment) -> str:
    settings = " ".join(f"{name}={value}" for name, value in side["settings"].items())
    return f"NCCL {side['nccl']} with {settings or 'no NCCL_* setting'}"


def _carry(
    transport: str, ours: torch.device, theirs: torch.device, options: DoctorOptions
) -> None:
    """Three buckets of noise through one buffer, so that stale bytes would show."""
    peer, sent = _peer(theirs, options.timeout), dict[str, str]()
    # Well within the check's own time, so that the transport's error is the one reported.
    seconds = min(options.timeout / 2, 120)
    with connect("vllm", peer, transport=transport, device=ours, timeout=seconds) as sender:
        sender.begin(_PLAN, 1)
        buffer = sender.allocate(_BUCKET_SIZE)
        for layout in bucket_layouts(_PLAN.tensors, _BUCKET_SIZE):
            bucket = layout.bucket(buffer)
            noise = {name: torch.randn(view.shape) for name, view in bucket.tensors()}
            for name, view in bucket.tensors():
                view.copy_(noise[name])
            sent |= hashes(noise.items())
            sender.send(bucket)
        sender.commit()
    if peer.loaded() != sent:
        raise TransferError("The other process received other bytes than were sent.")


_peer = functools.cache(PeerEngine)
