"""The list of checks, and running each where a crash or a hang does not stop the rest."""

import importlib
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from qexport.doctor.child import Child, ChildError, serve
from qexport.doctor.findings import CheckResult, DoctorOptions, failed, not_run, sentence
from qexport.errors import LONGEST_TRACEBACK, QExportError, printable, safe_to_show

RECIPES = (
    "fp8",
    "fp8_channel",
    "fp8_block",
    "fp8_block_ue8m0",
    "int8_w8a8",
    "int4_w4a16",
    "nvfp4",
    "mxfp4",
    "mxfp8",
)
"""Between them, they use every kernel."""

_REINSTALL = "Install the library that the message names again, in a release that suits this torch."
_DRIVER = "Check that nvidia-smi works, and that its CUDA version is no older than torch's."
_NVCC = "Put the nvcc of torch's CUDA version on PATH, or set CUDA_HOME, and have a C++ compiler."
_KERNELS = (
    "Run again with --verbose, and with a longer --timeout if ModelOpt is building its extensions."
    " After a build was killed, delete its `lock` under ~/.cache/torch_extensions."
)
_SHARED_MEMORY = (
    "Make /dev/shm writable and larger (docker run --shm-size=2g), or connect with"
    ' transport="broadcast".'
)
_IPC = (
    "Set the GPU's compute mode to Default, and give a container --ipc=host and --pid=host. Or"
    ' connect with transport="broadcast" or "shared-memory".'
)
_NCCL = (
    "Run again with NCCL_DEBUG=INFO and --verbose. NCCL_SOCKET_IFNAME chooses the interface, and"
    " NCCL_P2P_DISABLE=1 avoids peer access that does not work."
)
_GLOO = "Allow TCP connections on the loopback interface, and check GLOO_SOCKET_IFNAME."
_UPDATE = "Repair what failed above. If nothing did, report this with the output of --verbose."
_ENGINE = "Check --engine and --url, and start the server as qexport's manual shows for it."
_ROUTE = (
    "Let the engine's workers open TCP connections to this host, or name a --directory that both"
    " see under one path."
)


class Check(NamedTuple):
    """`function` is a dotted name. It takes the options and `arguments`.

    Attributes:
        remedy: For a failure that it does not explain itself: an exception, a crash or a hang.
        needs: Earlier checks without which it cannot run.
    """

    name: str
    function: str
    remedy: str
    arguments: Sequence[str] = ()
    needs: Sequence[str] = ()


def checks_for(options: DoctorOptions, urls: Sequence[str]) -> list[Check]:
    device = ("device",)
    model = (*device, "recipe") if options.recipe else device
    checks = [
        Check("versions", ".machine.versions", _REINSTALL),
        Check("device", ".machine.device", _DRIVER),
    ]
    if options.recipe:
        checks.append(Check("recipe", ".model.recipe", "`qexport recipes` lists qexport's own."))
    checks.append(Check("nvcc", ".model.nvcc", _NVCC, needs=model))
    checks += [
        Check(f"kernels for {recipe}", ".model.kernels", _KERNELS, [recipe], model)
        for recipe in ([options.recipe] if options.recipe else RECIPES)
    ]
    checks += [
        Check("update", ".model.update", _UPDATE, needs=model),
        Check("shared memory", ".transports.shared_memory", _SHARED_MEMORY),
        Check("gloo", ".transports.gloo", _GLOO),
        Check("CUDA IPC", ".transports.cuda_ipc", _IPC, needs=device),
        Check("NCCL", ".transports.nccl", _NCCL, needs=device),
    ]
    for url in urls:
        name = f"{options.engine} at {_without_secrets(url)}"
        checks += [
            Check(name, ".engine.contact", _ENGINE, [url]),
            Check(f"{name}, NCCL", ".engine.nccl", _ENGINE, [url], (*device, name)),
            Check(f"{name}, transport", ".engine.transport", _ROUTE, [url], (*device, name)),
        ]
    return checks


def run_checks(
    checks: Sequence[Check],
    options: DoctorOptions,
    *,
    verbose: bool = False,
    stage: Callable[[str], AbstractContextManager[object]] = nullcontext,
) -> Iterator[tuple[str, CheckResult]]:
    """They share a child process until one fails, which may have left CUDA unusable there.

    An interrupt fails the check that is running, so that the earlier findings are not lost.
    """
    child, found, interrupted = None, dict[str, CheckResult](), False
    try:
        for check in checks:
            unmet = [it for it in check.needs if found[it].status == "failed"]
            if interrupted or unmet:
                why = "It was interrupted." if interrupted else f'The check "{unmet[0]}" failed.'
                found[check.name] = not_run(why)
            else:
                child = child or Child("qexport.doctor.checks", verbose=verbose, own_group=True)
                try:
                    with stage(f"Checking {check.name}"):
                        found[check.name] = CheckResult(
                            *child.ask([check, options], options.timeout)
                        )
                except ChildError as error:
                    found[check.name] = failed(str(error), check.remedy)
                except KeyboardInterrupt:
                    found[check.name], interrupted = (
                        failed("It was interrupted.", "Run again."),
                        True,
                    )
                if found[check.name].status == "failed":
                    child.close(interrupt=interrupted)
                    child = None
            yield check.name, found[check.name]
    finally:
        if child is not None:
            child.close()


def run_here(check: Check, options: DoctorOptions) -> CheckResult:
    module, _, function = check.function.rpartition(".")
    try:
        run = getattr(importlib.import_module(module, "qexport.doctor"), function)
        status, detail, remedy = run(options, *check.arguments)
        return CheckResult(status, safe_to_show(detail), safe_to_show(remedy))
    except Exception as error:  # noqa: BLE001  (it is the finding)
        print(safe_to_show(traceback.format_exc(), LONGEST_TRACEBACK), file=sys.stderr)
        kind = "" if isinstance(error, QExportError) else f"{type(error).__name__}: "
        remedy = _REINSTALL if isinstance(error, ImportError) else check.remedy
        return failed(sentence(kind + safe_to_show(error, 2000)), remedy)


def _without_secrets(url: str) -> str:
    """Also of one that is malformed, where a password may hold any character."""
    bare = re.split(r"\?\w+=", url)[0]
    bare = re.sub(r"^(\w+://)?.*@", r"\1", bare, flags=re.DOTALL)
    return printable(re.split("[?#]", bare)[0], 300)


def _answer(request: list[Any]) -> CheckResult:
    return run_here(Check(*request[0]), DoctorOptions(*request[1]))


if __name__ == "__main__":
    serve(_answer)
