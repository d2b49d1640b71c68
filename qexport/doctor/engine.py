"""Checks of a running engine. None pauses it, writes to it or takes it from its trainer."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from typing import Any, NamedTuple, cast

import torch

from qexport.arguments import user_path
from qexport.doctor.findings import (
    CheckResult,
    DoctorOptions,
    failed,
    not_run,
    passed,
    sentence,
    warning,
)
from qexport.doctor.machine import chosen_device
from qexport.doctor.transports import ROOM, describe_nccl
from qexport.engines.base import Settings
from qexport.engines.connect import connect
from qexport.engines.group import WeightUpdateGroup
from qexport.engines.http import Server
from qexport.engines.outgoing import Transports
from qexport.engines.sglang import plugin
from qexport.engines.vllm.control import ServerControl
from qexport.engines.vllm.plugin_routes import START_WITH_PLUGIN
from qexport.errors import QExportError, TransferError, UnsupportedError
from qexport.transport.base import Address, Transport
from qexport.transport.cuda_ipc import CudaIpc
from qexport.transport.deadline import Deadline
from qexport.transport.directory import Directory
from qexport.transport.shared_memory import SharedMemory, shared_memory_free
from qexport.wire import messages
from qexport.worker.diagnosis import Environment, environment
from qexport.worker.vllm import BACKEND, WORKER_METHOD

_CONTACT_SECONDS = 60.0
_PROBE_SECONDS = 30.0  # a worker generates nothing while it waits for a broadcast
_UPGRADE = "Install this release of qexport in the engine's environment, and restart it."
_SAME_HOST = (
    "Run both sides as one user, with the same GPUs in view. Give containers --ipc=host and"
    " --pid=host."
)
_CPU = torch.device("cpu")
_CUMEM = "NCCL_CUMEM_ENABLE"
# Each rank of a communicator lays its work out by these, and NCCL does not compare them.
_MUST_AGREE = tuple(
    f"NCCL_{name}"
    for name in ("ALGO", "PROTO", "NTHREADS", "BUFFSIZE", "MIN_NCHANNELS", "MAX_NCHANNELS", "NET")
)


class _Told(NamedTuple):
    """What an engine's workers tell of themselves, or why they tell nothing."""

    workers: list[Environment]
    on_this_host: bool = False
    why_not: str = ""
    remedy: str = ""


def contact(options: DoctorOptions, url: str) -> CheckResult:
    seconds = min(options.timeout, _CONTACT_SECONDS)
    with connect(options.engine, url, device="cpu", timeout=seconds) as connection:
        version = connection.version
    detail = "It has the routes for updates."
    detail += "" if version is None else f" It holds version {version}."
    told = _ask_workers(options, url)
    if not told.workers:
        detail += f" {told.why_not}"
        return warning(detail, told.remedy) if told.remedy else passed(detail)
    sides = dict.fromkeys(map(_describe, told.workers))
    detail += f" Its workers run {'; '.join(sides)}."
    ours = environment(_CPU)["versions"].get("qexport")
    if ours and any(it["versions"].get("qexport", ours) != ours for it in told.workers):
        return warning(f"{detail} This is qexport {ours}.", _UPGRADE)
    return passed(detail)


def nccl(options: DoctorOptions, url: str) -> CheckResult:
    ours, told = environment(chosen_device(options)), _ask_workers(options, url)
    if not told.workers:
        return not_run(told.why_not, told.remedy)
    if not _on_gpus(ours, told):
        return not_run("A broadcast goes over gloo, unless both sides are on GPUs.")
    theirs = "; ".join(dict.fromkeys(map(describe_nccl, told.workers)))
    detail = f"This side has {describe_nccl(ours)}, and the engine {theirs}."
    if not (remedy := _nccl_remedy(ours, told)):
        return passed(detail)
    shares = any(it.get("gpu") == ours["gpu"] for it in told.workers)
    if shares and options.transport != "broadcast":
        return not_run(f"{detail} They share a GPU, which CUDA IPC serves and NCCL does not.")
    if options.transport == "broadcast" or (options.transport == "auto" and not told.on_this_host):
        return failed(f"{detail} A broadcast would fail or hang.", remedy)
    return warning(f"{detail} A broadcast would fail or hang; other transports work.", remedy)


def transport(options: DoctorOptions, url: str) -> CheckResult:
    """Tries what `connect` would, in its order, up to the first through which all workers read."""
    if options.engine != "vllm":
        return not_run(
            "This engine reads through a transport only during an update, and may end or hang if"
            " that fails.",
            "While no trainer uses it, `qexport send` the checkpoint that it serves.",
        )
    told = _ask_workers(options, url)
    if not told.workers:
        return not_run(told.why_not, told.remedy)
    device = chosen_device(options)
    ours, problems = environment(device), []
    on_gpus = _on_gpus(ours, told)
    with _vllm(options, url) as control:
        if control.status().halted:
            return not_run("It is paused, asleep or being updated.", "Run again once it serves.")
        for name, where in _candidates(options, device if on_gpus else _CPU, told.on_this_host):
            label = name
            if name == "broadcast":
                label += " (NCCL)" if where.type == "cuda" else " (gloo)"
            if name == "broadcast" and where.type == "cuda" and _nccl_remedy(ours, told):
                problems.append(f"{label}: not tried, since it would fail or hang.")
                continue
            try:
                _probe(control, name, where, options)
            except (QExportError, RuntimeError) as error:
                problems.append(f"{label}: {sentence(error)}")
                continue
            detail = f"Every worker read a probe through {label}."
            if not problems:
                return passed(detail)
            return warning(
                f"{detail} A faster transport failed. {' '.join(problems)}",
                _SAME_HOST
                if told.on_this_host
                else "Repair NCCL: see the check above, and run both sides with NCCL_DEBUG=INFO.",
            )
    detail = f"No transport reaches it. {' '.join(problems)}"
    if options.transport in ("cuda-ipc", "shared-memory"):
        return failed(detail, _SAME_HOST)
    raise TransferError(detail)


def _describe(side: Environment) -> str:
    listed = ", ".join(f"{name} {version}" for name, version in side["versions"].items())
    return f"{listed} on {side['device']}"


def _on_gpus(ours: Environment, told: _Told) -> bool:
    return all(side["device"] == "cuda" for side in (ours, *told.workers))


def _nccl_remedy(ours: Environment, told: _Told) -> str:
    """Empty if the two sides can share a communicator."""
    remedies = []
    # Ranks on one host map each other's buffers. Left to itself, NCCL allocates them with cuMem.
    defaults = dict.fromkeys(_MUST_AGREE) | ({_CUMEM: "1"} if told.on_this_host else {})
    for theirs in told.workers:
        if theirs["nccl"] != ours["nccl"]:
            remedies.append('Install the same torch on both sides, or connect with device="cpu".')
        if ours["gpu"] and theirs.get("gpu") == ours["gpu"]:
            remedies.append("NCCL takes one rank on each GPU, so broadcast from another GPU.")
        for name, default in defaults.items():
            mine, value = (side["settings"].get(name, default) for side in (ours, theirs))
            if mine != value:
                how = f"without {name}" if value is None else f"with {name}={value}"
                remedies.append(f"Start the trainer {how}.")
    return " ".join(dict.fromkeys(remedies))


def _candidates(
    options: DoctorOptions, device: torch.device, on_this_host: bool
) -> Iterator[tuple[str, torch.device]]:
    """Each transport, with the device of its bytes."""
    if options.transport != "auto":
        yield options.transport, device
        return
    if device.type == "cuda":
        if on_this_host:
            yield "cuda-ipc", device
        yield "broadcast", device
    if on_this_host and shared_memory_free() >= ROOM:
        yield "shared-memory", _CPU
    yield "broadcast", _CPU


def _ask_workers(options: DoctorOptions, url: str) -> _Told:
    older = _Told([], why_not="Its plugin is from an older qexport.", remedy=_UPGRADE)
    if options.engine == "vllm":
        with _vllm(options, url) as control:
            if (control.config.get("weight_transfer_config") or {}).get("backend") != BACKEND:
                why = "Without qexport's plugin, its workers tell nothing and take no probe."
                return _Told([], why_not=why, remedy=f"{START_WITH_PLUGIN}.")
            if not all(reply.get("probes") for reply in _ask(control, messages.StatusMessage)):
                return older
            found: list[Any] = [it["environment"] for it in _ask(control, messages.ProbeMessage)]
            return _Told(found, control.server.is_on_this_host())
    if options.engine == "sglang":
        with contextlib.closing(Server(url, _api_key(), _deadline(options))) as server:
            workers, why_absent = plugin.ask(server)
            if not workers:
                why, _, remedy = why_absent.rpartition(". ")
                return _Told([], why_not=f"{why}.", remedy=f"{remedy}.")
            if refusal := next((it.refusal for it in workers if it.refusal), None):
                raise UnsupportedError(f"SGLang takes no update now. {refusal}")
            found = [worker.environment for worker in workers]
            return _Told(found, server.is_on_this_host()) if all(found) else older
    return _Told([], why_not="It tells neither its versions nor its settings.")


def _probe(control: ServerControl, name: str, device: torch.device, options: DoctorOptions) -> None:
    directory = None if options.directory is None else user_path(options.directory)
    kinds: dict[str, Any] = {
        "cuda-ipc": (CudaIpc, device),
        "shared-memory": (SharedMemory,),
        "directory": (Directory, directory),
    }
    if name == "cuda-ipc" and device.type != "cuda":
        raise UnsupportedError("It needs a GPU on both sides.")
    transports, deadline = Transports(device, directory), control.server.deadline
    probe = transports.probe()
    deadline.restart(min(options.timeout, _PROBE_SECONDS))
    readers = control.world_size()

    def ask_to_read(address: Address, way: Transport | None = None) -> None:
        handle = {} if way is None else probe.handle(way, readers)
        nbytes = probe.bucket.data.numel()
        bucket = messages.BucketRef(handle=handle, nbytes=nbytes, hash=probe.digest())
        _ask(control, messages.ProbeMessage, transport=name, address=address, probe=bucket)

    group = WeightUpdateGroup(Settings(), deadline, control.own_address, ask_to_read)
    try:
        if name == "broadcast":
            group.join(readers, device, probe.bucket.data)
        else:
            way = transports.get(*kinds[name])
            ask_to_read(way.address(), way)
    finally:
        deadline.restart(min(options.timeout, _PROBE_SECONDS))
        with contextlib.suppress(QExportError):
            _ask(control, messages.ProbeMessage)  # closes the workers' readers
        group.close()
        transports.close()


def _ask(control: ServerControl, kind: Any, **fields: Any) -> list[messages.Reply]:
    seconds = control.server.deadline.left("the engine")
    message = kind(sender=secrets.token_hex(8), seconds=seconds, **fields)
    replies = cast("list[messages.Reply]", control.call_workers(WORKER_METHOD, message.to_json()))
    for rank, reply in enumerate(replies):
        if "error" in reply:
            raise TransferError(f"Worker {rank}: {reply['error']}")
    return replies


@contextlib.contextmanager
def _vllm(options: DoctorOptions, url: str) -> Iterator[ServerControl]:
    control = ServerControl(url, Settings(api_key=_api_key()), _deadline(options))
    with contextlib.closing(control):
        yield control


def _deadline(options: DoctorOptions) -> Deadline:
    return Deadline(min(options.timeout, _CONTACT_SECONDS))


def _api_key() -> str | None:
    """`contact` has checked it."""
    return os.environ.get("QEXPORT_API_KEY", "").strip() or None
